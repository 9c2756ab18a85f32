import os
import sys
from functools import partial
from importlib import import_module

import pytest
import torch
from hypothesis import HealthCheck, settings

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined

from ddpm_fast import _native, backends  # noqa: E402
from ddpm_fast.backends import cuda, gpu  # noqa: E402
from ddpm_fast.backends.signatures import DTYPES  # noqa: E402
from tests import toolchain  # noqa: E402
from tests.backends.philox import make_small_gpu_launcher  # noqa: E402

if not hasattr(torch.jit, "interface"):  # removed in torch 2.16, and used by MONAI 1.6 at import
    try:
        import_module("monai")
    except (AttributeError, ImportError):
        sys.modules["monai"] = None  # now `importorskip` skips its tests, and the summary names it

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton", "torch-gpu")]
ON_CPU = [*(f"cpu-{name}" for name in _native.list_instruction_sets()), "torch"]
EMULATED_BACKENDS = [] if GPU else ["cuda-on-host", pytest.param("triton-interpreted", marks=pytest.mark.slow)]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def _activate_backend(name, monkeypatch):
    """Forces a backend, and yields its device. If its self-test fails, it raises instead of falling back."""
    backend = name.split("-")[0]
    if name == "cuda-on-host":
        monkeypatch.setattr(cuda, "import_cuda_module", toolchain.build_cuda_on_host)
        monkeypatch.setattr(cuda, "get_unsupported_reason", lambda device: None)
        monkeypatch.setitem(backends.PREFERENCE, "cpu", ("cuda",))
    elif backend == "cpu":
        _native.use_instruction_set(name.split("-")[1])
    elif name == "triton-interpreted" and backends.get_unsupported_reason("triton", torch.device("cpu")):
        toolchain.report_missing_tool("triton")
    with backends.use_backend(backend):
        yield torch.device("cuda", 0) if name in ("cuda", "triton", "torch-gpu") else torch.device("cpu")
    _native.use_instruction_set(_native.list_instruction_sets()[-1])


@pytest.fixture(params=ON_CPU + EMULATED_BACKENDS + ON_GPU)
def device(request, monkeypatch):
    """Once for every backend, with that backend forced."""
    yield from _activate_backend(request.param, monkeypatch)


@pytest.fixture(params=ON_CPU + ON_GPU)
def fast_device(request, monkeypatch):
    """`device` without the slow emulated GPU backends."""
    yield from _activate_backend(request.param, monkeypatch)


@pytest.fixture(params=EMULATED_BACKENDS)
def emulated_gpu_backend(request, monkeypatch):
    """A GPU backend on the CPU. Call it with a `PhiloxGenerator` as the default one, and it draws as on a small GPU."""

    def register_launcher(generator):
        monkeypatch.setattr(gpu, "make_launcher", partial(make_small_gpu_launcher, generator))
        launcher = backends.load_backend(name).make_launcher(torch.device("cpu"), draws=True)
        for dtype in DTYPES:  # skips the self-test, since this isn't the CPU's noise stream
            backends._choices[torch.device("cpu"), dtype] = backends.BackendChoice(name, launcher, fuses_noise=True)
            launcher.register(torch.empty(1, dtype=dtype))
        return launcher

    name = request.param.split("-")[0]
    for _ in _activate_backend(request.param, monkeypatch):
        yield register_launcher


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def any_device(request):
    """With the automatic choice of backend."""
    return torch.device(request.param)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=lambda dtype: str(dtype)[6:])
def dtype(request):
    return request.param


@pytest.fixture
def threads():
    """Sets the number of threads for one test."""
    thread_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(thread_count)
