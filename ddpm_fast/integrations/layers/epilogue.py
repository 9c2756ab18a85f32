"""A linear layer and GELU's tanh approximation as one matrix product, through cuBLASLt's epilogue."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpm_fast._torch import addmm_activation, is_capturing, is_intercepted

_SELF_TEST_SIZE = 64
_self_test_results: dict[tuple[torch.device, torch.dtype], bool] = {}


def supports_gelu_epilogue(x: Tensor) -> bool:
    """Only in half precision, since the epilogue's tanh is approximate. On a CPU torch's op is the exact GELU."""
    key = x.device, x.dtype
    if key not in _self_test_results:
        if addmm_activation is None or x.element_size() != 2 or not x.is_cuda:
            return addmm_activation is not None and x.element_size() == 2 and x.is_meta
        if is_capturing(x.device) or is_intercepted():  # the self-test reads a value from the GPU
            return False
        _self_test_results[key] = run_self_test(*key)
    return _self_test_results[key]


def apply_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    output: Tensor = addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t(), use_gelu=True)
    return output.view(*x.shape[:-1], weight.shape[0])


def run_self_test(device: torch.device, dtype: torch.dtype) -> bool:
    """It runs in the calling thread, because another thread would keep a cuBLAS workspace of its own."""
    generator = torch.Generator().manual_seed(0)
    shape = (2, _SELF_TEST_SIZE, _SELF_TEST_SIZE)
    x, weight = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").mul(0.5).to(dtype)
    expected = F.gelu(F.linear(x.double(), weight.double(), weight[0].double()), approximate="tanh")
    x, weight = x.to(device), weight.to(device)
    try:
        error = (apply_linear_gelu(x, weight, weight[0]).cpu() - expected).abs()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return bool((error <= torch.finfo(dtype).eps * (1 + expected.abs())).all())
