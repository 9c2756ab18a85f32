"""What the DDPM and DDIM schedulers of diffusers and MONAI share. Both derive each coefficient from ᾱ, in float32.

`variance` is one of `rows.VARIANCES`, "linear_range" for MONAI's form of "learned_range", or None for DDIM.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, float32, float64
from torch.compiler import is_compiling

import ddpm_fast.engine as engine
from ddpm_fast._torch import count_dispatch_modes, has_no_value, is_capturing, is_copy_on_write, is_traced
from ddpm_fast.checks import Timestep
from ddpm_fast.engine import Chain, Clip, Draw, Threshold
from ddpm_fast.integrations.adapters import conventions
from ddpm_fast.integrations.adapters.adapter import ChainClip, FusionFallback
from ddpm_fast.integrations.adapters.process import ForwardProcess, check_integer_timesteps, recover_betas
from ddpm_fast.integrations.adapters.table_builder import Arrays, TableBuilder
from ddpm_fast.integrations.patching.state import get_cached_array
from ddpm_fast.tables import columns, rows
from ddpm_fast.tables.table import AnyTable, Table

_LINEAR_VARIANCES = ("learned", "linear_range")  # the model predicts a variance, not its logarithm
_LEARNED_VARIANCES = (*_LINEAR_VARIANCES, "learned_range")


class Scheduler(Protocol):
    alphas_cumprod: Tensor
    betas: Tensor
    timesteps: Tensor


def build_noising_rows(arrays: Arrays, is_float64: bool, velocity: bool) -> Tensor:
    signal = arrays["alphas_cumprod"].to(float64 if is_float64 else float32).repeat(2)
    return conventions.build_mix_rows(signal.sqrt(), (1 - signal).sqrt() * (-1 if velocity else 1))


def compute_levels(signal: Tensor, final: Tensor, previous: Tensor, kept: Tensor | None = None) -> rows.NoiseLevels:
    """From each signed timestep to its `previous` one. Below zero, ᾱ is `final`.

    Trailing spacing may append t = -1, which the libraries wrap to the last ᾱ. Here it has no noise: the step keeps x.
    """
    signal = signal if signal.dtype is float64 else signal.float()
    prev_signal = torch.where(previous >= 0, signal[previous.clamp(0, signal.shape[0] - 1)], final.to(signal.dtype))
    t = conventions.get_signed_timesteps(signal)
    return rows.NoiseLevels.from_alpha_bars(torch.where(t == -1, 1.0, signal.repeat(2)), prev_signal, t <= 0, kept)


def find_previous_timesteps(arrays: Arrays) -> tuple[Tensor, Tensor | None]:
    """For each signed timestep: the entry after its first occurrence in "timesteps", or -1, and whether it has a step.

    Without that array, every timestep steps to t - 1.
    """
    if "timesteps" not in arrays:
        return conventions.get_signed_timesteps(arrays["alphas_cumprod"]) - 1, None
    timesteps = arrays["timesteps"].long()
    total, count = arrays["alphas_cumprod"].shape[0], timesteps.shape[0]
    row = torch.where((timesteps >= -total) & (timesteps < total), timesteps + total, 2 * total)
    indices = torch.arange(count, device=row.device)
    index = row.new_full((2 * total + 1,), count).scatter_reduce(0, row, indices, "amin")[:-1]
    previous = torch.cat([timesteps, row.new_full((2,), -1)])[index + 1]
    return previous, (index < count) & (previous < total)


def build_ddpm_rows(levels: rows.NoiseLevels, prediction: str, variance: str, clipped: rows.ClipOptions) -> Tensor:
    conventions.require_choice("prediction_type", prediction, rows.PREDICTIONS)
    small, is_noiseless = levels.posterior_variance, levels.last | (levels.noise == 0)
    if variance in _LINEAR_VARIANCES:  # v itself, or `small` at v = -1 and beta at v = 1
        offset, slope, origin = (0.0, 1.0, 0.0) if variance == "learned" else (small, (levels.beta - small) / 2, -1.0)
        noise: rows.Columns = {
            columns.STD_FACTOR: ~is_noiseless * 1.0,
            columns.VARIANCE_OFFSET: torch.where(is_noiseless, 1.0, offset),
            columns.VARIANCE_SLOPE: ~is_noiseless * slope,
            columns.VARIANCE_ORIGIN: origin,
        }
    else:
        noise = rows.build_variance_columns(variance, small.clamp(min=1e-20), levels.beta, is_noiseless)
    return rows.assemble(levels, {**rows.p_mean(levels, prediction, clipped), **noise})


def build_ddim_rows(
    arrays: Arrays, stride: int, prediction: str, eta: float, clipped: rows.ClipOptions, recompute: bool = False
) -> Tensor:
    conventions.require_choice("prediction_type", prediction, rows.PREDICTIONS)
    signal = arrays["alphas_cumprod"]
    levels = compute_levels(signal, arrays["final_alpha_cumprod"], conventions.get_signed_timesteps(signal) - stride)
    return rows.ddim_step(levels, prediction, eta, clipped, recompute)


def mix(scheduler: Scheduler, builder: TableBuilder, x: Tensor, noise: Tensor, t: Timestep, velocity: bool) -> Tensor:
    if not isinstance(x, Tensor):
        raise FusionFallback(f"the data is a {type(x).__name__}")
    table = builder.get_table(scheduler, x.dtype is float64, velocity)
    if not x.is_cpu and type(table) is Table and type(t) is Tensor and is_copy_on_write(t):
        t = t.clone()  # a view into `timesteps`: the kernel's taking its address would invalidate the host copy
    result = conventions.mix(table, x, noise, t, velocity=velocity)
    signal = scheduler.alphas_cumprod
    # The libraries leave ᾱ on the data's device, and training scripts index it there.
    if not (x.is_cpu and signal.is_cpu) and signal.device != x.device and not x.is_meta:
        convert_alphas_cumprod(scheduler, x.device)
    return result


def convert_alphas_cumprod(scheduler: Scheduler, target: torch.device | torch.dtype) -> None:
    if is_traced():
        scheduler.alphas_cumprod = scheduler.alphas_cumprod.to(target)
        return
    with torch.inference_mode(False):  # so that it has a version counter
        scheduler.alphas_cumprod = scheduler.alphas_cumprod.to(target)
    get_cached_array(scheduler, "alphas_cumprod")


def read_timestep(scheduler: object, t: Timestep, *, traced: bool, synchronize: bool) -> Any:
    """A single timestep as a number, if that needs no sync or `synchronize` allows one. Otherwise the tensor."""
    if traced and is_compiling():
        return t if isinstance(t, (int, torch.SymInt)) else torch.as_tensor(t)
    if type(t) is not Tensor:
        return t.item() if isinstance(t, (np.integer, np.ndarray)) and t.size == 1 else t
    if t.numel() != 1 or has_no_value(t):
        return t
    if t.is_cpu:
        return t.item()
    if t.is_meta or is_capturing(t.device):
        return t
    # A pipeline's loop passes views into `timesteps`.
    cached = None if traced else get_cached_array(scheduler, "timesteps")
    value = None if cached is None else cached.get_element(t)
    return value if value is not None else t.item() if synchronize else t


def step(
    scheduler: Scheduler,
    table: AnyTable,
    output: Tensor,
    timestep: Timestep,
    sample: Tensor,
    clip: Clip,
    prediction: str,
    draw: Draw | None,
    *,
    variance: str | None = None,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(x_prev, x0), in the dtypes and layouts of the libraries' results.

    A DDPM step draws unless its timestep is known to be 0 or less. Those rows add no noise either way.
    """
    t: Any = timestep
    dtype, traced = None, type(table) is not Table
    if type(timestep) is Tensor and not (traced or timestep.ndim or count_dispatch_modes()) and timestep.is_cpu:
        t = timestep.item()  # fast path for a pipeline's loop on the CPU
    elif type(timestep) is not int:
        t = read_timestep(scheduler, timestep, traced=traced, synchronize=variance is not None)
        if isinstance(timestep, Tensor) and timestep.ndim and timestep.numel() == 1:
            dtype = conventions.promote_dtype(sample, output)
    if variance and draw:
        if isinstance(t, int):
            draw = draw if t > 0 else None
        elif draw[0] is not None and is_compiling() and isinstance(t, Tensor) and t.numel() == 1:
            draw = draw if t > 0 else None  # a generator breaks the graph anyway
    thresholded = type(clip) is Threshold
    pair: tuple[Tensor, Tensor] = engine.step(
        table,
        output,
        sample.contiguous() if thresholded else sample,
        t,
        clip=clip,
        noise=noise,
        draw=draw,
        return_x0=True,
        learned=variance in _LEARNED_VARIANCES,
        v_is_variance=variance != "learned_range",
        dtype=dtype,
    )
    if prediction == "sample":
        prev, x0 = pair[0], pair[1].to(output.dtype)
        if thresholded:
            return prev, x0
        return conventions.match_layout(prev, output), conventions.match_layout(x0, output)
    if noise is not None and dtype is None:
        return pair[0], pair[1].to(torch.promote_types(sample.dtype, output.dtype))
    return pair


def get_process(scheduler: Scheduler, times: Iterable[float] | None = None) -> ForwardProcess:
    """`times` overrides the scheduler's timesteps."""
    signal, attributes = scheduler.alphas_cumprod, vars(scheduler)
    times = torch.as_tensor(scheduler.timesteps).tolist() if times is None else times
    timesteps, final = check_integer_timesteps(scheduler, times), 1.0
    if "final_alpha_cumprod" in attributes:  # DDIM's last step has the same stride as the others, and may end above 0
        end = timesteps[-1] - len(signal) // (attributes.get("num_inference_steps") or len(signal))
        final = float(signal[end] if end >= 0 else attributes["final_alpha_cumprod"])
    return ForwardProcess(recover_betas(signal, scheduler.betas), timesteps, final)


def uses_configured_clip(scheduler: object, clip: ChainClip) -> bool:
    """Whether `clip` requests the scheduler's own setting. The only other valid value is None."""
    if clip is not None and clip != "default":
        raise ValueError(f"clip={clip!r} can't be given with a {type(scheduler).__name__}, which has its own setting")
    return clip is not None


def build_chain(
    scheduler: Scheduler, table: AnyTable, noising: TableBuilder, clip: Clip, variance: str | None, eta: float
) -> Chain:
    timesteps = torch.as_tensor(scheduler.timesteps).tolist()
    if not all(type(t) is int for t in timesteps):
        raise FusionFallback(f"its timesteps are not integers: {timesteps[:3]}")
    is_float64 = velocity = False
    draws = [t > 0 if variance else eta > 0 for t in timesteps]
    chain = conventions.build_chain(table, noising.get_table(scheduler, is_float64, velocity), timesteps, draws, clip)
    return replace(chain, learned=variance in _LEARNED_VARIANCES, v_is_variance=variance in _LINEAR_VARIANCES)
