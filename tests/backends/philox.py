"""A fake CUDA generator, so that the GPU backends draw on the host as they would on a small GPU."""

import ctypes

from ddpm_fast import _native

RESIDENT_BLOCKS = 6  # so that small tensors use every lane and several rounds


class State(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 2), ("seed", ctypes.c_uint64), ("offset", ctypes.c_uint64))


class Impl(ctypes.Structure):
    """at::CUDAGeneratorImpl on x86-64 Linux. test_generators.py checks the native copy against torch's headers."""

    _fields_ = (
        ("header", ctypes.c_uint64 * 2),
        ("mutex", ctypes.c_uint64 * 5),
        ("device_type", ctypes.c_int8),
        ("rest", ctypes.c_uint64 * 2),
        ("state", ctypes.POINTER(State)),
    )


class PhiloxGenerator:
    def __init__(self, seed, offset):
        self.state = State(seed=seed, offset=offset)
        self.impl = Impl(device_type=1, state=ctypes.pointer(self.state))
        self._cdata = ctypes.addressof(self.impl)


def make_small_gpu_launcher(generator, backend, device, draws):
    return _native.Launcher(backend, generator=generator, resident_blocks=RESIDENT_BLOCKS)
