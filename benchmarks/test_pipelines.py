"""Whole pipelines at batch 1: unpatched, patched, graphed, with fused layers, and under `mode="reduce-overhead"`.

An implementation's warm-up is how much longer its first three runs take than three later ones. Without a GPU there is
only a smoke test at tiny sizes, with `--suite quick`.
"""

import time
from functools import lru_cache

import pytest
import torch

import ddpm_fast as df
from benchmarks.pipelines import STEPS, build_policy_unet, build_sdxl_1024
from benchmarks.suite import DEVICE
from ddpm_fast.graphs.external_state import track_external_reads
from ddpm_fast.graphs.snapshot import StateSnapshot

PATCHED, GRAPHED, LAYERS, COMPILED = "ddpm_fast[patched]", "ddpm_fast", "ddpm_fast[layers]", "torch.compile"
TINY = DEVICE.type != "cuda"
WARM_UPS = 3

# Compiling takes minutes, so it comes last: a run that times out still has all other results.
ORDER = [(case, implementation) for case in STEPS for implementation in ("stock", PATCHED, GRAPHED, LAYERS)]
ORDER.remove((build_policy_unet, LAYERS))  # it has no diffusers layers
ORDER += [(case, COMPILED) for case in STEPS]


@lru_cache(maxsize=1)
def build_case(case):
    torch.manual_seed(0)
    obj, denoiser, run = case(DEVICE, TINY)
    run(2)  # so that no implementation's warm-up includes loading the kernels
    return obj, denoiser, run


def call_with_seed(run, steps):
    torch.manual_seed(0)
    return run(steps)


@pytest.mark.benchmark(max_time=0.1 if TINY else 1, min_rounds=1 if TINY else 3)
@pytest.mark.parametrize(("case", "implementation"), ORDER)
@torch.no_grad()
def test_pipeline(benchmark, request, monkeypatch, case, implementation):
    if TINY and request.config.getoption("suite") != "quick":
        pytest.skip("needs a GPU")
    if implementation == COMPILED and request.config.getoption("no_compile"):
        pytest.skip("--no-compile")
    (obj, denoiser, run), steps = build_case(case), 2 if TINY else STEPS[case]
    request.addfinalizer(lambda: df.unpatch(obj))
    is_graphed = implementation in (GRAPHED, LAYERS)
    if is_graphed:
        df.patch(obj, layers=implementation == LAYERS)
        expected, repeated = call_with_seed(run, steps), call_with_seed(run, steps)
    if implementation == COMPILED:
        request.addfinalizer(torch.compiler.reset)
        options = {"backend": "eager"} if TINY else {"mode": "reduce-overhead"}
        monkeypatch.setitem(vars(obj), denoiser, torch.compile(getattr(obj, denoiser), **options))
    elif implementation != "stock":
        df.patch(obj, graph=is_graphed)

    start = time.perf_counter()
    for _ in range(WARM_UPS):
        result = call_with_seed(run, steps)
    first_runs_seconds = time.perf_counter() - start
    if is_graphed:
        assert TINY or df.report(obj)[f"{denoiser}.forward"].replayed >= (WARM_UPS - 1) * steps, df.report(obj)
        if torch.equal(expected, repeated):  # the kernels are deterministic
            torch.testing.assert_close(result, expected, rtol=0, atol=0)
    benchmark.group = f"{case.__name__.removeprefix('build_')} {'tiny, ' * TINY}{steps} steps"
    benchmark.extra_info.update(section="pipelines", contender=implementation)
    benchmark(run, steps)
    benchmark.extra_info["warm_up_seconds"] = max(first_runs_seconds - WARM_UPS * benchmark.stats["median"], 0.0)


@pytest.mark.benchmark(timer=time.thread_time)
@torch.no_grad()
def test_snapshot_check(benchmark):
    """The check before each replay of SDXL's UNet. It reads no weight's values, so each weight has one element."""
    unet = build_sdxl_1024(torch.device("meta"), tiny=False)[0].unet.float()
    with torch.device("meta"):
        added_conditions = {"text_embeds": torch.empty(1, 1280), "time_ids": torch.empty(1, 6)}
        arguments = torch.empty(1, 4, 8, 8), torch.empty(()), torch.empty(1, 77, 2048)
    unet(*arguments, added_cond_kwargs=added_conditions)  # the warm-up run
    snapshot = StateSnapshot([], torch.empty(0, device=DEVICE).device)
    with track_external_reads(snapshot) as fallback_reasons:
        unet(*arguments, added_cond_kwargs=added_conditions)
    for module in unet.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty([1] * weight.ndim, device=DEVICE)))
    snapshot.add_objects([("unet", unet)])
    benchmark.group = "snapshot_check SDXL"
    benchmark.extra_info.update(section="graphs", contender=GRAPHED)
    assert benchmark(snapshot.find_change) is None and not fallback_reasons
