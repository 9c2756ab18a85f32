"""Accuracy checks: before an implementation is timed, its output is compared with the same op in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddpm_fast.bench.cases import COMPILED, FUSED, Case, Function

# Relative tolerances. Some roundings in the narrowest input dtype are added to them.
FUSED_TOLERANCE, BASELINE_TOLERANCE = 5e-5, 1e-3  # baselines lose precision in their KLs and CDFs
ROUNDINGS = 2
COMPILED_ROUNDINGS = 16  # it stores half-precision intermediates for its backward
# A gradient is discontinuous at a clamp's edge, so elements within a rounding error of it may differ.
MAX_CLAMP_EDGE_FRACTION = 1e-5
MAX_BASELINE_ELEMENTS = 500_000
CPU_BLOCK_SIZE = 1 << 16  # elements compared at a time on a CPU, where large temporaries cost more than the timing


def check_accuracy(case: Case, name: str, implementation: Function, inputs: Sequence[Tensor]) -> None:
    """Raise unless `implementation` matches the case's float64 result, from the same seed.

    An eager baseline rounds every step in half precision, which would hide a wrong formula, so it gets the same values
    in float32, and only the first samples of a large batch. torch.compile has its own noise stream, so for a case that
    draws noise only its uncompiled formula is compared.
    """
    inputs = tuple(inputs)
    epsilon = max(torch.finfo(x.dtype).eps for x in inputs if x.is_floating_point())
    if name == FUSED or (name == COMPILED and not case.draws):
        tolerance = (
            FUSED_TOLERANCE + ROUNDINGS * epsilon
            if name == FUSED
            else BASELINE_TOLERANCE + COMPILED_ROUNDINGS * epsilon
        )
        _compare_results(
            case, name, _call_with_seed(implementation, inputs), _compute_reference_cached(case, inputs), tolerance
        )
    if name == FUSED:
        return
    implementation(*inputs)  # initialize any lazy state with the real inputs
    if name == COMPILED:
        implementation = replace(case, in_place=None).get_implementation("eager")
    if case.grad_input_indices and epsilon == torch.finfo(torch.float32).eps:
        _compare_results(
            case,
            name,
            _call_with_seed(implementation, inputs),
            _compute_reference_cached(case, inputs),
            BASELINE_TOLERANCE,
        )
        return
    # The gradients passed to a backward have a fixed shape, so its batch can't be truncated.
    samples = len(inputs[0]) if case.grad_input_indices else max(1, MAX_BASELINE_ELEMENTS // inputs[0][0].numel())
    inputs = _convert_inputs(
        tuple(x[:samples] if x.shape[:1] == inputs[0].shape[:1] else x for x in inputs), torch.float32
    )
    _compare_results(
        case,
        name,
        _call_with_seed(implementation, inputs),
        _compute_reference(case, inputs),
        BASELINE_TOLERANCE + ROUNDINGS * epsilon,
    )


def _compare_results(
    case: Case, name: str, results: list[Tensor], expected: list[tuple[Tensor, Tensor]], tolerance: float
) -> None:
    for result, (exact, typical_magnitude) in zip(results, expected, strict=True):
        if result.shape != exact.shape:
            raise RuntimeError(f"{name} disagrees with float64: shape {tuple(result.shape)} for {tuple(exact.shape)}")
        relative_tolerance = (
            tolerance if name != FUSED or result.dtype.itemsize == 2 or case.reads_result else FUSED_TOLERANCE
        )
        columns = max(1, CPU_BLOCK_SIZE // len(typical_magnitude)) if exact.is_cpu else exact.numel()
        blocks = (x.to(exact.device).reshape(len(typical_magnitude), -1).split(columns, 1) for x in (result, exact))
        mismatches = torch.cat(
            [
                _find_mismatches(actual, expected, typical_magnitude, relative_tolerance)
                for actual, expected in zip(*blocks, strict=True)
            ]
        )
        if len(mismatches) > (round(MAX_CLAMP_EDGE_FRACTION * exact.numel()) if case.grad_input_indices else 0):
            example = "{:.6g} for {:.6g}".format(*mismatches[0].tolist())
            raise RuntimeError(
                f"{name} disagrees with float64 in {len(mismatches)} of {exact.numel()} elements: {example}"
            )


def _find_mismatches(result: Tensor, exact: Tensor, typical_magnitude: Tensor, relative_tolerance: float) -> Tensor:
    """A row of (result, exact) for each element whose relative error exceeds `relative_tolerance`."""
    limits = torch.finfo(result.dtype)
    close = (result - exact).abs_() <= exact.abs().add_(typical_magnitude).mul_(relative_tolerance).add_(
        limits.tiny * limits.eps
    )
    where = (~close & (result != exact.to(result.dtype))).nonzero(as_tuple=True)  # float16 may overflow
    return torch.stack([result[where].double(), exact[where]], 1)


def _compute_reference(case: Case, inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor]]:
    """Each float64 result with its samples' typical magnitudes, which the tolerance includes because terms cancel."""
    data = [x for x in inputs if x.ndim == inputs[0].ndim and x.shape[-1] == inputs[0].shape[-1]]  # not times or scales
    device, noise_dtype = inputs[0].device, reduce(torch.promote_types, (x.dtype for x in data))
    with _NoiseDtypeMode(noise_dtype, device):  # MPS has no float64
        reference_inputs = tuple(x.cpu() for x in inputs) if device.type == "mps" else inputs
        results = _call_with_seed(case.get_implementation(FUSED), _convert_inputs(reference_inputs, torch.float64))
    pairs = []
    for exact in results:
        samples = exact.reshape(len(exact) if exact.ndim else 1, -1)
        mean = torch.linalg.vector_norm(samples, 1, dim=1, keepdim=True) / samples.shape[1]
        pairs.append((exact, mean + mean.median()))
    return pairs


_compute_reference_cached = lru_cache(maxsize=1)(_compute_reference)  # shared by a case's implementations


def _convert_inputs(inputs: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs)


def _call_with_seed(function: Function, inputs: tuple[Tensor, ...]) -> list[Tensor]:
    torch.manual_seed(2020)  # differs from the inputs' seed, or the noise would equal an input
    results = function(*inputs)
    return [x.detach() for x in (results if isinstance(results, tuple) else (results,))]


class _NoiseDtypeMode(TorchFunctionMode):
    """Draws `torch.randn` in `dtype` and converts it, because float64 has a different noise stream."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.randn_options: dict[str, Any] = {"dtype": dtype, "device": device}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn:
            return func(*args, **kwargs | self.randn_options).to(kwargs.get("device")).double()
        return func(*args, **kwargs)
