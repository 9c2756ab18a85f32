"""`patch`, `unpatch` and `report` on instances: discovery, copies, pickles and subclasses."""

import copy
import functools
import logging
import pickle
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.integrations.adapters.registry import get_chain
from ddpm_fast.integrations.patching.method_patch import is_patched
from ddpm_fast.reports import Calls
from tests.integrations.compare import ToyModel, assert_same, assert_same_result, count_fused_calls, make_pair, randn

diffusers = pytest.importorskip("diffusers")
DDPM, DDIM = diffusers.DDPMScheduler, diffusers.DDIMScheduler

X, OUTPUT = randn(2, 3, 12, 12), randn(2, 3, 12, 12, seed=1)


def step(scheduler):
    return scheduler.step(OUTPUT, 500, X)


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.diffusion = ToyModel()
        self.diffusion.noise_scheduler = DDPM()

    def forward(self, x, noise, t):
        return (self.diffusion(self.diffusion.noise_scheduler.add_noise(x, noise, t), t) - noise).square().mean()


class NoisedDataset(torch.utils.data.Dataset):
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return self.scheduler.add_noise(X, OUTPUT, torch.tensor([i, 500])), count_fused_calls(self.scheduler)


def test_importing_the_package_imports_no_patched_library():
    libraries = {"diffusers", "monai", "denoising_diffusion_pytorch", "guided_diffusion"}
    subprocess.run(
        [sys.executable, "-c", f"import ddpm_fast, sys; assert not {libraries} & set(sys.modules)"], check=True
    )


def test_patch_is_in_place_repeatable_and_undone():
    scheduler, other = DDPM(), DDPM()
    attributes = set(vars(scheduler))
    assert df.patch(scheduler) is scheduler
    step(scheduler)
    assert df.report(df.patch(scheduler))["step"] == Calls(1, {})
    assert type(scheduler) is DDPM and repr(scheduler) == repr(other)
    assert not is_patched(other) and not is_patched(scheduler.from_config(scheduler.config))
    assert df.unpatch(df.unpatch(scheduler)) is scheduler
    assert type(scheduler) is DDPM and set(vars(scheduler)) == attributes
    with pytest.raises(ValueError, match="nothing in this DDPMScheduler is patched"):
        df.report(scheduler)


def test_schedulers_are_found_at_any_depth():
    holder = SimpleNamespace(policies=torch.nn.ModuleList([Policy()]), spare={"eval": (DDIM(),)})
    holder.itself, holder.log = holder, logging.Logger("trainer")
    holder.log.unrelated = DDPM()
    paths = {path.rpartition(".")[0] for path in df.report(df.patch(holder))}
    assert paths == {"policies.0.diffusion.noise_scheduler", "spare['eval'][0]"}
    assert not is_patched(holder.log.unrelated)


def test_an_unsupported_object_raises_with_the_supported_classes():
    with pytest.raises(TypeError, match=r"can't patch a Linear.* diffusers.*DiT.*denoising-diffusion-pytorch.*MONAI"):
        df.patch(torch.nn.Linear(1, 1))


def test_an_old_release_is_rejected_and_nothing_is_patched(monkeypatch):
    monkeypatch.setattr(sys.modules["diffusers"], "__version__", "0.27.2")
    scheduler = DDPM()
    with pytest.raises(TypeError, match=r"0\.35 and later, but this is 0\.27\.2"):
        df.patch([scheduler])
    assert not is_patched(scheduler)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, *(lambda s, p=p: pickle.loads(pickle.dumps(s, p)) for p in (0, 2, 5))],
    ids=["copy", "deepcopy", "pickle 0", "pickle 2", "pickle 5"],
)
def test_a_duplicate_is_patched_and_only_a_copy_shares_the_counts(duplicate):
    is_copy = duplicate in (copy.copy, copy.deepcopy)
    original, patched = make_pair(DDPM())
    step(patched)
    second = duplicate(patched)
    assert count_fused_calls(second) == is_copy
    changed = DDPM()
    for scheduler in (changed, second):
        scheduler.set_timesteps(10)
    assert_same_result((changed, second), step)
    df.unpatch(second)
    assert_same_result((original, patched), step)
    assert count_fused_calls(patched) == 2 + is_copy


def test_unpickled_schedulers_count_separately_and_include_their_copies():
    first, second = pickle.loads(pickle.dumps(df.patch([DDPM(), DDPM()])))
    step(copy.deepcopy(copy.deepcopy(first)))
    assert (count_fused_calls(first), count_fused_calls(second)) == (1, 0)


STEP_CONFIGS = [
    (DDPM, {}),
    (DDPM, {"clip_sample": False}),
    (DDPM, {"thresholding": True, "sample_max_value": 2.0}),
    (DDPM, {"variance_type": "learned_range"}),
    (DDIM, {}),
    (DDIM, {"clip_sample": False, "prediction_type": "v_prediction"}),
    (diffusers.DDIMParallelScheduler, {}),
    (diffusers.DPMSolverMultistepScheduler, {}),
]


@pytest.mark.parametrize("source", ["overwritten", "inference"])
@pytest.mark.parametrize(("cls", "config"), STEP_CONFIGS, ids=lambda value: getattr(value, "__name__", str(value)))
def test_a_gradient_does_not_depend_on_the_callers_tensors(cls, config, source):
    def compute_gradient(scheduler):
        scheduler.set_timesteps(10)
        with torch.inference_mode(source == "inference"):
            sample = X.clone()
        leaf = (torch.cat([OUTPUT, X / 4], 1) if "variance_type" in config else OUTPUT.clone()).requires_grad_()
        output = leaf.clone()
        previous = scheduler.step(output, scheduler.timesteps[7], sample).prev_sample
        if source == "overwritten":
            sample.zero_(), output.detach().zero_()
        return torch.autograd.grad(previous, leaf, X)

    assert_same_result(make_pair(cls(**config)), compute_gradient, tolerance=2e-5)


def test_an_unclipped_step_saves_no_tensor():
    saved, scheduler = [], df.patch(DDPM(clip_sample=False))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        assert scheduler.step(OUTPUT.clone().requires_grad_(), 500, X).prev_sample.requires_grad
    assert not saved and count_fused_calls(scheduler) == 1


def test_saved_config_and_state_dict_are_unchanged(tmp_path):
    for name, scheduler in zip("ab", make_pair(DDPM(beta_schedule="sigmoid")), strict=True):
        scheduler.save_pretrained(tmp_path / name)
    assert (tmp_path / "a/scheduler_config.json").read_text() == (tmp_path / "b/scheduler_config.json").read_text()
    assert b"ddpm_fast" not in pickle.dumps(df.patch(Policy()).state_dict())


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(start):
    original, patched = make_pair(DDPM())
    NoisedDataset(patched)[0]
    loader = torch.utils.data.DataLoader(NoisedDataset(patched), None, num_workers=1, multiprocessing_context=start)
    for i, (noised, count) in enumerate(loader):
        assert_same(noised, original.add_noise(X, OUTPUT, torch.tensor([i, 500])))
        assert count > i
    assert i == 1


def test_to_and_distributed_data_parallel():
    def call(policy):
        policy(X.double(), OUTPUT.double(), torch.tensor([4, 600])).backward()
        return policy.module.diffusion.gain.grad

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_same_result(
            [torch.nn.parallel.DistributedDataParallel(p.to(torch.float64)) for p in make_pair(Policy())], call
        )
    finally:
        torch.distributed.destroy_process_group()


class LowVariance(DDPM):
    def _get_variance(self, t, predicted_variance=None, variance_type=None):
        return super()._get_variance(t) / 4


class Doubled(DDPM):
    def step(self, model_output, timestep, sample, factor=2):
        return super().step(model_output, timestep, sample).prev_sample * factor


class Replaced(DDPM):
    def step(self, model_output, timestep, sample):
        return sample - model_output


class Named(DDPM):
    label = "no new maths"


def test_subclasses_keep_their_overrides():
    assert_same_result(make_pair(Named()), step)
    assert_same_result(make_pair(Doubled()), step)
    assert_same_result(make_pair(Replaced()), step, 0, falls_back="Replaced.step differs")
    pair = make_pair(LowVariance())
    assert_same_result(pair, lambda s: s.add_noise(X, OUTPUT, torch.tensor([1, 2])))
    assert_same_result(pair, step, 0, falls_back="LowVariance._get_variance differs")
    assert str(df.report(pair[1])).splitlines()[:3] == [
        "step: 0 fused, 1 fell back",
        "    1 x LowVariance._get_variance differs from the library's",
        "add_noise: 1 fused, 0 fell back",
    ]
    with pytest.raises(ValueError, match=r"LowVariance\._get_variance differs"):
        get_chain(pair[0])


def test_methods_replaced_after_the_patch_are_called(monkeypatch):
    pair = make_pair(DDPM())
    assert_same_result(pair, step)
    for scheduler in pair:
        scheduler.previous_timestep = lambda t: t - 100
    assert_same_result(pair, step, 0, falls_back="previous_timestep is replaced")

    pair = make_pair(DDPM())
    monkeypatch.setattr(DDPM, "previous_timestep", lambda self, t: t - 100)
    assert_same_result(pair, step, 0, falls_back="DDPMScheduler.previous_timestep differs")
    monkeypatch.undo()
    assert_same_result(make_pair(DDPM()), step)


def test_an_object_that_moves_to_another_class_follows_it():
    patched = df.patch(DDPM())
    step(patched)
    patched.__class__ = Named
    assert_same_result((DDPM(), patched), step)
    patched.__class__ = LowVariance
    assert_same_result((LowVariance(), patched), step, 0, falls_back="LowVariance._get_variance differs")


def test_a_call_through_super_is_counted_once():
    df.patch(DDPM())
    scheduler = df.patch(Doubled())
    step(scheduler)
    assert df.report(scheduler)["step"] == Calls(1, {})


def test_a_wrapper_put_on_the_class_later_runs(monkeypatch):
    pair, inner = make_pair(DDPM()), DDPM.step
    monkeypatch.setattr(DDPM, "step", functools.wraps(inner)(lambda *args: inner(*args).prev_sample * 2))
    assert_same_result(pair, step, 0, falls_back="DDPMScheduler.step differs")


def test_an_unpatched_object_runs_the_librarys_code():
    df.patch(DDPM())
    zero, one = torch.zeros(1, 4, dtype=torch.bfloat16), torch.ones(1, 4, dtype=torch.bfloat16)
    assert not DDPM().add_noise(zero, one, torch.tensor([0])).any()  # a patched one adds 0.01


def test_swapping_the_dict_keeps_the_patch_and_its_counts():
    """As diffusers' panorama pipeline does."""
    original, patched = make_pair(DDPM())
    step(patched)
    patched.__dict__.update(copy.deepcopy(patched.__dict__))
    for scheduler in (original, patched):
        scheduler.set_timesteps(10)
    assert_same_result((original, patched), step)
    assert count_fused_calls(patched) == 2


def test_a_patched_object_is_freed_at_once_with_its_state():
    scheduler = df.patch(DDPM())
    step(scheduler)
    left = weakref.ref(scheduler), weakref.ref(scheduler.alphas_cumprod)
    del scheduler
    assert [item() for item in left] == [None, None]


@pytest.mark.parametrize("bug", [TypeError, AttributeError, ValueError])
def test_a_bug_in_a_fused_method_propagates(bug, monkeypatch):
    def raise_bug(*args, **kwargs):
        raise bug("a bug")

    monkeypatch.setattr(df.engine, "step", raise_bug)
    with pytest.raises(bug, match="a bug"):
        step(df.patch(DDPM()))


def test_the_report_does_not_grow_without_bound():
    scheduler = df.patch(DDPM())
    for size in range(2, 40):
        scheduler.step(torch.zeros(1, 1), 0, torch.zeros(size, 1))
    counts = df.report(scheduler)["step"].fell_back
    assert sum(counts.values()) == 38 and len(counts) < 20
