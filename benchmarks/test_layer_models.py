"""One call of each model in `layer_models.py` on a GPU: unpatched, with fused layers, and under `torch.compile`.

An implementation's warm-up is how much longer its first four calls take than four later ones.
"""

import time
from functools import lru_cache

import pytest
import torch

import ddpm_fast as df
from benchmarks.layer_models import MODELS
from benchmarks.suite import DEVICE

UNPATCHED, COMPILED = "stock", "torch.compile"
PATCH_OPTIONS = {"ddpm_fast[layers]": {"layers": True}, "ddpm_fast": {"layers": True, "graph": True}}
WARM_UP_COUNT = 4

# Compiling takes minutes, so it comes last: a run that is cut off still has all the rest.
CASES = [(name, item) for name in MODELS for item in (UNPATCHED, *PATCH_OPTIONS)] + [(n, COMPILED) for n in MODELS]


@lru_cache(maxsize=1)
def build_call(name):
    torch.manual_seed(0)
    call = MODELS[name](DEVICE)
    return call, call.run()  # so that no warm-up includes loading torch's kernels


def run_synchronized(call):
    result = call.run()
    torch.cuda.synchronize()
    return result


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.benchmark(max_time=0.5, min_rounds=3)
@pytest.mark.parametrize(("name", "implementation"), CASES)
@torch.no_grad()
def test_model(benchmark, request, name, implementation):
    if implementation == COMPILED and request.config.getoption("no_compile"):
        pytest.skip("--no-compile")
    call, expected = build_call(name)
    if implementation == COMPILED:
        request.addfinalizer(torch.compiler.reset)
        call = call._replace(model=torch.compile(call.model, mode="reduce-overhead"))
    elif implementation in PATCH_OPTIONS:
        request.addfinalizer(lambda: df.unpatch(call.model))
        df.patch(call.model, **PATCH_OPTIONS[implementation])

    start = time.perf_counter()
    for _ in range(WARM_UP_COUNT):
        result = run_synchronized(call).float()
    warm_up_seconds = time.perf_counter() - start
    if implementation in PATCH_OPTIONS:
        assert not df.report(call.model)["layers"].fell_back
    relative_error = ((result - expected).norm() / expected.float().norm()).item()
    benchmark.group = f"{name}, one call"
    benchmark.extra_info.update(section="pipelines", contender=implementation, relative_error=relative_error)
    benchmark(run_synchronized, call)
    benchmark.extra_info["warm_up_seconds"] = max(warm_up_seconds - WARM_UP_COUNT * benchmark.stats["median"], 0.0)
