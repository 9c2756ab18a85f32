"""Ports of `FlowMatchEulerDiscreteScheduler`'s methods. Each returns None to leave the call to the tracer.

Its `mu` changes with the resolution, and its step is so short that tracing one takes as long as running fifteen.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ddpm_fast.engine as engine
from ddpm_fast._torch import is_capturing
from ddpm_fast.integrations.adapters.adapter import LibraryObject
from ddpm_fast.integrations.adapters.conventions import build_mix_rows
from ddpm_fast.integrations.adapters.table_builder import TableBuilder
from ddpm_fast.integrations.patching.state import get_cached_array, is_base_tensor
from ddpm_fast.integrations.tracing.trace import make_output_builder
from ddpm_fast.tables import columns
from ddpm_fast.tables.table import Table

_MODULE = "diffusers.schedulers.scheduling_flow_match_euler_discrete"
# Row i is for sample + (sigmas[i + 1] - sigmas[i]) * model_output.
_STEPS = TableBuilder(
    lambda arrays: build_mix_rows(torch.ones_like(arrays["sigmas"][1:]), arrays["sigmas"].diff()),
    "sigmas",
    signed=False,
)
# Rows for sigma = 0 and 1, which the kernel interpolates: sigma * noise + (1 - sigma) * sample.
_NOISING = Table.from_rows(
    np.eye(columns.WIDTH)[[columns.NOISED_NOISE_WEIGHT, columns.NOISED_X0_WEIGHT]], continuous=True
)


def step(
    scheduler: LibraryObject, model_output: Tensor, timestep: Any, sample: Tensor, *args: object, **options: object
) -> object:
    attributes, return_dict = scheduler.__dict__, options.pop("return_dict", True)
    if args or options.keys() - {"generator"} or attributes["_internal_dict"].stochastic_sampling:
        return None
    if not (type(model_output) is type(sample) is Tensor and is_base_tensor(timestep)):
        return None
    if sample.ndim < 2 or sample.shape != model_output.shape or (sample.is_cuda and is_capturing(sample.device)):
        return None
    index, sigmas = attributes["_step_index"], attributes["sigmas"]
    if index is None and attributes.keys().isdisjoint(("_init_step_index", "index_for_timestep")):
        index = attributes["_begin_index"]
        if index is None and timestep.numel() == 1 and (timesteps := get_cached_array(scheduler, "timesteps")):
            index = timesteps.find_index(timestep)
    is_in_range = type(index) is int and is_base_tensor(sigmas) and 0 <= index < sigmas.numel() - 1
    if not (is_in_range and timestep.dtype.is_floating_point):
        return None
    result = (engine.mix(_STEPS.get_table(scheduler), sample, model_output, index, dtype=model_output.dtype),)
    attributes["_step_index"] = index + 1
    if not return_dict:
        return result
    return make_output_builder(sys.modules[_MODULE].FlowMatchEulerDiscreteSchedulerOutput, ("prev_sample",))(result)


def scale_noise(scheduler: LibraryObject, sample: Tensor, timestep: Tensor, noise: Any = None) -> Tensor | None:
    attributes = vars(scheduler)
    sigmas, timesteps = attributes["sigmas"], attributes["timesteps"]
    if attributes.get("_begin_index") is not None or "index_for_timestep" in attributes:
        return None
    if not all(map(is_base_tensor, (sample, timestep, noise, sigmas, timesteps))) or timestep.is_meta or sample.is_meta:
        return None
    is_per_sample = sample.ndim > 1 and timestep.shape == sample.shape[:1] and noise.shape == sample.shape
    if not is_per_sample or sigmas.requires_grad or sample.dtype is torch.float64 or is_capturing(sample.device):
        return None
    matches = (timesteps == timestep.to(timesteps.device)[:, None]).nonzero()
    if not len(matches) or matches[:, 0].tolist() != list(range(len(sample))):  # a timestep is missing or repeated
        return None
    sigma = sigmas[matches[:, 1].to(sigmas.device)].to(sample.device, sample.dtype).float()
    if not all(0 <= item <= 1 for item in sigma.tolist()):
        return None
    return engine.mix(_NOISING, noise, sample, sigma)
