"""Noising with a timestep per sample, as in training.

Such calls never repeat, so a plan for each would cost more than it saves. But each sample's weights depend only on its
timestep. So one call is traced with a sample for each of the scheduler's timesteps, and later calls index its rows.

A trace is wasted if the schedule changes before it is reused, as with new sigmas per batch. So tracing has a budget,
which the time saved refills. While it is empty, a new schedule runs the library's code.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ddpm_fast._torch import is_capturing
from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryObject
from ddpm_fast.integrations.patching.state import is_base_tensor
from ddpm_fast.integrations.tracing.cache import MAX_TRACE_BUDGET, PlanCache
from ddpm_fast.integrations.tracing.degenerate import find_start_index
from ddpm_fast.integrations.tracing.plan import CAPTURING_REASON

_UNLISTED_TIMESTEPS_REASON = "its timesteps differ by sample, and are not among the scheduler's"

# In units of the library's time to noise one sample, which is also about the time to trace one.
_TRACE_OVERHEAD = 16
_FUSED_CALL_COST = 4
_REFILL_PER_FUSED_SAMPLE = 0.5
_REFILL_PER_SAMPLE = 1 / 32  # so that an empty budget recovers


def add_noise(plans: PlanCache, scheduler: LibraryObject, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Also for `scale_noise` and `get_velocity`."""
    tensors = [item for item in (*args, *kwargs.values()) if is_base_tensor(item)]
    data, vectors = [item for item in tensors if item.ndim > 1], [item for item in tensors if item.ndim == 1]
    sample_count = len(data[0]) if data else 0
    plans.trace_budget = min(plans.trace_budget + _REFILL_PER_SAMPLE * sample_count, MAX_TRACE_BUDGET)
    refill = _REFILL_PER_FUSED_SAMPLE * max(sample_count - _FUSED_CALL_COST, 0)
    is_per_sample = len(vectors) == 1 and len(vectors[0]) == sample_count
    if not (is_per_sample and (timesteps := _read_nonuniform_timesteps(vectors[0]))):
        if len(vectors) == 1 and (index := find_start_index(scheduler, vectors[0])) is not None:
            scheduler = copy.copy(scheduler)
            scheduler._begin_index = index
        plan, pool = plans.find_plan(scheduler, args, kwargs, trace_cost=_TRACE_OVERHEAD + sample_count)
        plans.trace_budget += refill
        return plan.run(pool, scheduler.__dict__)

    t, all_timesteps = vectors[0], scheduler.__dict__.get("timesteps")
    if not (type(all_timesteps) is Tensor and all_timesteps.ndim == 1) or t.requires_grad:
        raise FusionFallback(_UNLISTED_TIMESTEPS_REASON)
    proxies = {id(x): x.new_empty((len(all_timesteps), *[1] * (x.ndim - 1))) for x in data}
    proxies[id(t)] = all_timesteps.to(t.dtype)
    plan, pool = plans.find_plan(
        scheduler,
        tuple(proxies.get(id(item), item) for item in args),
        {name: proxies.get(id(item), item) for name, item in kwargs.items()},
        synchronize=True,
        trace_cost=_TRACE_OVERHEAD + min(len(all_timesteps), MAX_TRACE_BUDGET / 2),
    )
    plans.trace_budget += refill
    launch = plan.launch
    if launch is None or launch.draws or plan.attribute_updates or plan.list_updates:
        raise FusionFallback("with a timestep per sample, it does more than mix the data with noise")
    if launch.row_by_timestep is None:
        launch.row_by_timestep = {value: row for row, value in enumerate(proxies[id(t)].tolist())}
    rows = list(map(launch.row_by_timestep.get, timesteps))
    if None in rows:
        raise FusionFallback(_UNLISTED_TIMESTEPS_REASON)
    data_by_proxy = {id(proxies[id(x)]): x for x in data}
    pool = [data_by_proxy.get(id(leaf), leaf) for leaf in pool]
    row_indices = torch.tensor(rows, device=data[0].device) if len(launch.rows) > 1 else None
    return plan.run(pool, scheduler.__dict__, launch.run(pool, row_indices))


def _read_nonuniform_timesteps(t: Tensor) -> list[float] | None:
    """The timesteps, unless they are all the same."""
    if len(t) < 2 or t.is_meta:
        return None
    if is_capturing(t.device):
        raise FusionFallback(CAPTURING_REASON)
    timesteps: list[float] = t.tolist()
    return timesteps if timesteps.count(timesteps[0]) < len(timesteps) else None
