"""`df.benchmark`. Its clock is replaced by one that the work advances, so that no test depends on real time."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast.bench import clock as clock_module
from ddpm_fast.bench import comparison
from ddpm_fast.graphs.cache import find_cache
from ddpm_fast.integrations.patching import method_patch
from tests.graphs.support import Model, count_replays, make_inputs, patch_with_graph

diffusers = pytest.importorskip("diffusers")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(clock_module, "read_synchronized_clock", lambda cuda_devices: clock.now)
    return clock


def make_policy(device="cpu"):
    return SimpleNamespace(model=Model().to(device).eval(), scheduler=diffusers.DDPMScheduler(4), device=device)


def run_policy(policy):
    x = torch.randn(3, 4, device=policy.device) * random.random() * np.random.rand()
    for t in policy.scheduler.timesteps:
        x = policy.scheduler.step(policy.model(x), t, x).prev_sample
    return {"action": x}


def test_variants_are_timed_round_robin_from_one_seed(gpu, clock, capsys):
    subject, order = make_policy(gpu.device), []

    def run():
        before, result = gpu.replays, run_policy(subject)
        order.append(
            "graphed" if gpu.replays > before else "patched" if method_patch.is_patched(subject.scheduler) else "stock"
        )
        clock.now += {"stock": 0.8, "patched": 0.4, "graphed": 0.1}[order[-1]]
        return result

    result = df.benchmark(subject, run, rounds=2)
    assert order[:-1] == ["stock", "patched", "graphed"] * 3
    assert [result.speedup(item) for item in result.timings] == pytest.approx([1, 2, 8])
    assert result.timings["stock"].difference == 0
    assert result.timings["graphed"].difference == result.timings["patched"].difference < 1e-5
    assert result.report["model.forward"].replayed == 8 and result.report["scheduler.step"].fused == 16
    printed = capsys.readouterr().out
    assert "df.patch(obj, graph=True) makes this 8.00x as fast" in printed and "800.00 ms" in printed
    assert "Nothing" not in printed


@pytest.mark.parametrize(
    ("unpatched_seconds", "share", "best"),
    [([2, 2], 0.6, "patched"), ([2, 2], 0.01, "stock"), ([0.9, 3], 0.6, "stock")],
)
def test_best_requires_a_consistent_speedup_and_a_scheduler_share(unpatched_seconds, share, best):
    timings = {"stock": comparison.Timing(unpatched_seconds, 1, 0), "patched": comparison.Timing([1, 1], 1, 0)}
    report = df.reports.Report(step=df.reports.Calls(fused=1))
    assert comparison.Comparison(timings, share, report).best == best


def test_nothing_to_gain_and_what_fell_back(clock, capsys):
    subject = make_policy()

    def run():
        clock.now += 1 if method_patch.is_patched(subject.scheduler) else 1.01
        return run_policy(subject)

    assert df.benchmark(subject, run).best == "stock"
    printed = capsys.readouterr().out
    assert "Nothing to gain" in printed and "20 x the data is on cpu" in printed and "Nothing was replayed" in printed


def test_the_schedulers_share(clock):
    class Slow(diffusers.DDPMScheduler):
        def step(self, *args, **kwargs):
            clock.now += 1
            return super().step(*args, **kwargs)

    subject = make_policy()
    subject.scheduler = Slow(4)
    subject.model.register_forward_hook(lambda *_: setattr(clock, "now", clock.now + 3))
    step = vars(df.unpatch(df.patch(subject.scheduler)).__class__)["step"]
    assert df.benchmark(subject, lambda: run_policy(subject), rounds=1).scheduler_share == 0.25
    assert vars(Slow)["step"] is step


@pytest.mark.parametrize("scheduler_class", ["DDPMScheduler", "EulerDiscreteScheduler", "UniPCMultistepScheduler"])
def test_sample_calls_no_patched_method_so_the_scheduler_has_no_share(scheduler_class, capsys):
    scheduler = getattr(diffusers, scheduler_class)()
    scheduler.set_timesteps(3)
    result = df.benchmark(scheduler, lambda: df.sample(lambda x, t: x / 2, scheduler, (1, 4), device="cpu"), rounds=1)
    printed = capsys.readouterr().out
    assert result.scheduler_share == 0 and result.best == "stock"
    assert "called nothing that is patched" in printed and "The scheduler takes" not in printed


def test_timing_the_scheduler_does_not_change_how_sample_runs():
    scheduler, results = diffusers.EulerDiscreteScheduler(), []

    def run():
        scheduler.set_timesteps(3)
        scheduler.add_noise(torch.ones(1, 4), torch.ones(1, 4), scheduler.timesteps[:1])
        results.append(df.sample(lambda x, t: x / 2, scheduler, (1, 64), device="cpu"))

    assert df.benchmark(scheduler, run, rounds=1).scheduler_share > 0
    assert all(torch.equal(item, results[0]) for item in results)


def test_every_gpu_in_use_is_synchronized_and_no_other(monkeypatch):
    synchronized = []
    fake_cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 3,
        current_device=lambda: 1,
        memory_reserved=lambda index: (0, 0, 512)[index],
        synchronize=synchronized.append,
    )
    monkeypatch.setattr(clock_module, "torch", SimpleNamespace(cuda=fake_cuda, backends=torch.backends))
    clock_module.read_synchronized_clock(clock_module.find_cuda_devices())
    assert synchronized == [1, 2]


@pytest.mark.gpu
def test_the_clock_waits_for_the_last_gpu():
    """With several GPUs, that isn't the current device."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    model, finished = df.patch(Model().to(device).eval(), graph=True), []

    def run():
        assert all(event.query() for event in finished)
        with torch.cuda.device(device):
            torch.cuda._sleep(20_000_000)
            finished.append(torch.cuda.current_stream().record_event())

    df.benchmark(model, run, rounds=2)
    assert finished[-1].query()


@pytest.mark.parametrize("kind", ["tensor", "array", "image"])
def test_a_difference_is_found(kind):
    scheduler = diffusers.DDPMScheduler()
    convert = {"tensor": torch.from_numpy, "array": np.array, "image": pytest.importorskip("PIL.Image").fromarray}[kind]

    def run():
        return (["text", convert(np.full((2, 2), 3 if method_patch.is_patched(scheduler) else 10, np.uint8))],)

    assert df.benchmark(scheduler, run, rounds=1).timings["patched"].difference == 7


def test_a_run_that_varies_or_returns_nothing_is_reported(capsys):
    scheduler, generator = diffusers.DDPMScheduler(), torch.Generator()
    df.benchmark(scheduler, lambda: torch.rand(2, generator=generator), rounds=1)
    assert "varies from run to run" in capsys.readouterr().out
    assert df.benchmark(scheduler, lambda: None, rounds=1).timings["patched"].difference is None
    assert "called nothing that is patched" in capsys.readouterr().out


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("before", ["stock", "patched", "graphed"])
def test_patches_counts_graphs_and_random_states_are_restored(gpu, before, fails):
    subject, runs = make_policy(gpu.device), iter(range(4 if fails else 99))
    if before != "stock":
        df.patch(subject, graph=before == "graphed")
    run_policy(subject)

    def snapshot_state():
        attributes = [sorted(vars(item)) for item in (subject.model, subject.scheduler)]
        states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return attributes, states, before == "stock" or repr(df.report(subject)), find_cache(subject.model)

    expected = snapshot_state()
    with pytest.raises(StopIteration) if fails else nullcontext():
        df.benchmark(subject, lambda: (next(runs), run_policy(subject)), rounds=1)
    assert snapshot_state() == expected
    captures = gpu.captures
    run_policy(subject)
    assert gpu.captures == captures and (before != "graphed" or count_replays(subject) == 5)


def test_a_bare_module_of_one_call_is_warmed_up_first(gpu):
    model = patch_with_graph(torch.nn.Linear(4, 4), gpu)
    result = df.benchmark(model, lambda: model(make_inputs(gpu)), rounds=2)
    assert list(result.timings) == ["stock", "graphed"] and result.scheduler_share is None
    assert result.report["forward"] == df.reports.Replays(2, {})
    model(make_inputs(gpu))
    assert sum(df.report(model)["forward"].fell_back.values()) == 1


@pytest.mark.parametrize(
    ("obj", "run", "options", "message"),
    [
        (Model(), torch.ones(1), {}, "run must be a function"),
        (Model(), print, {"rounds": 0}, "rounds .* got 0"),
        (Model(), print, {"seed": -1}, "seed .* got -1"),
        ("pipe", print, {}, "can't patch a str"),
    ],
)
def test_bad_arguments(obj, run, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        df.benchmark(obj, run, **options)


@pytest.mark.parametrize(("fused_count", "recommendation"), [(1, "layers=True, graph=True"), (0, "graph=True")])
def test_layers_are_recommended_only_if_any_was_fused(fused_count, recommendation):
    seconds = {"stock": 4, "graphed": 2, "layers": 1}
    timings = {variant: comparison.Timing([item], item, 0) for variant, item in seconds.items()}
    report = df.reports.Report(forward=df.reports.Replays(1), layers=df.reports.Calls(fused_count))
    assert f"df.patch(obj, {recommendation}) makes" in str(comparison.Comparison(timings, None, report))
