"""`patch` on a class: every instance is patched until `unpatch`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.reports import Calls
from tests.integrations.compare import assert_same, randn

diffusers = pytest.importorskip("diffusers")
DDIM, UNIPC = diffusers.DDIMScheduler, diffusers.UniPCMultistepScheduler

X = randn(2, 3, 8, 8)
STEP_COUNT = 4


@pytest.fixture(autouse=True)
def unpatch_classes():
    yield
    df.unpatch(DDIM), df.unpatch(UNIPC)


def run_loop(scheduler):
    scheduler.set_timesteps(STEP_COUNT)
    x = X
    for t in scheduler.timesteps:
        x = scheduler.step(x.sin(), t, x).prev_sample
    return x


def is_fused(scheduler):
    """Only the fused `add_noise` adds noise to bfloat16 data at t = 0."""
    ones = torch.ones(1, 4, dtype=torch.bfloat16)
    return bool(scheduler.add_noise(0 * ones, ones, torch.tensor([0])).any())


@pytest.mark.parametrize("cls", [DDIM, UNIPC])
def test_existing_and_future_instances_are_patched_until_unpatch(cls):
    existing, expected = cls(), run_loop(cls())
    assert df.patch(cls) is cls
    assert_same(run_loop(existing), expected, 1e-4)
    df.patch(cls)  # keeps the counts
    assert_same(run_loop(cls.from_config(existing.config)), expected, 1e-4)
    assert df.report(cls)["step"] == Calls(2 * STEP_COUNT)
    assert df.report(SimpleNamespace(scheduler=existing))["scheduler.step"] == Calls(2 * STEP_COUNT)
    assert df.unpatch(cls) is cls
    assert torch.equal(run_loop(existing), expected)
    for obj in (cls, existing):
        with pytest.raises(ValueError, match=f"nothing in .* {cls.__name__} is patched"):
            df.report(obj)
    run_loop(df.patch(cls)())
    assert df.report(cls)["step"] == Calls(STEP_COUNT)


def test_subclasses_are_patched_and_keep_their_overrides():
    df.patch(DDIM)

    class Halved(DDIM):
        def step(self, model_output, *args):
            return super().step(model_output / 2, *args)

    class Noiseless(DDIM):
        def _get_variance(self, *args):
            return torch.tensor(0.0)

    actual = [run_loop(cls()) for cls in (Halved, Noiseless)]
    reason = "Noiseless._get_variance differs from the library's"
    assert df.report(DDIM)["step"] == df.report(Halved)["step"] == Calls(STEP_COUNT, {reason: STEP_COUNT})
    df.unpatch(DDIM)
    assert not is_fused(Halved())
    assert_same(actual, [run_loop(cls()) for cls in (Halved, Noiseless)], 1e-4)


def test_patching_a_subclass_does_not_patch_its_base_or_siblings():
    child, sibling = type("Child", (DDIM,), {}), type("Sibling", (DDIM,), {})
    df.patch(child)
    assert [is_fused(cls()) for cls in (child, sibling, DDIM)] == [True, False, False]
    df.unpatch(child)
    assert not is_fused(child())


def test_copies_and_pickles_follow_the_class_and_store_no_patch():
    scheduler = df.patch(DDIM)()
    run_loop(scheduler)
    data = pickle.dumps(scheduler)
    duplicates = [copy.copy(scheduler), copy.deepcopy(scheduler), pickle.loads(data)]
    assert b"ddpm_fast" not in data and all(map(is_fused, duplicates))
    df.unpatch(DDIM)
    assert not any(map(is_fused, duplicates))


def test_an_instance_patch_has_its_own_counts_and_outlasts_the_class_patch():
    scheduler = df.patch(df.patch(DDIM)())
    run_loop(scheduler)
    assert (df.report(scheduler)["step"], df.report(DDIM)["step"]) == (Calls(STEP_COUNT), Calls(0))
    df.unpatch(DDIM)
    assert is_fused(scheduler)


def test_unpatch_and_benchmark_reject_an_object_whose_class_is_patched():
    scheduler, subclass = df.patch(df.patch(DDIM)()), type("Child", (DDIM,), {})
    for obj in (scheduler, [DDIM()], subclass):
        with pytest.raises(ValueError, match=r"call ddpm_fast\.unpatch\(DDIMScheduler\) first"):
            df.unpatch(obj)
    with pytest.raises(ValueError, match="every DDIMScheduler is patched"):
        df.benchmark(scheduler, lambda: run_loop(scheduler))
    df.unpatch(DDIM)
    assert is_fused(scheduler)


@pytest.mark.parametrize("cls", [DDIM, UNIPC])
def test_threads_share_the_patch_and_the_counts(cls):
    expected, subclass = run_loop(cls()), type("Child", (cls,), {})
    df.patch(cls)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda _: run_loop(subclass()), range(8)))
    assert_same(results, [expected] * 8, 1e-4)
    assert df.report(cls)["step"] == Calls(8 * STEP_COUNT)


def test_a_compiled_function_follows_patch_and_unpatch():
    torch.compiler.reset()
    scheduler, ones, t = df.patch(DDIM)(), torch.ones(1, 4, dtype=torch.bfloat16), torch.tensor([0])
    add_noise = torch.compile(lambda: scheduler.add_noise(0 * ones, ones, t), backend="eager", fullgraph=True)
    assert add_noise().any()
    df.unpatch(DDIM)
    assert not add_noise().any()
    df.patch(DDIM)
    assert add_noise().any()


def test_unsupported_classes_and_options_are_rejected():
    for cls in (torch.nn.Linear, diffusers.SchedulerMixin, diffusers.DDPMPipeline):
        with pytest.raises(TypeError, match=f"can't patch the class {cls.__name__}"):
            df.patch(cls)
        assert df.unpatch(cls) is cls
    for option in ("graph", "layers"):
        with pytest.raises(TypeError, match="need an instance"):
            df.patch(DDIM, **{option: True})
    assert not is_fused(DDIM())
