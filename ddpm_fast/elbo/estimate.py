"""The whole chain's bound, from every timestep or from an unbiased sample of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpm_fast.checks import check_floating_tensor, check_positive_int
from ddpm_fast.elbo.ddpm import prior_term, vlb_term
from ddpm_fast.engine import Clip
from ddpm_fast.ops import q_sample
from ddpm_fast.sampling.conditioning import select_samples
from ddpm_fast.schedules.schedule import Schedule


class ChainBound(NamedTuple):
    """An upper bound on -log p(x0) and its parts, in float64 nats per sample, on the CPU."""

    total: Tensor  # (batch,): prior + rate + distortion
    prior: Tensor  # (batch,): `prior_term`
    rate: Tensor  # (batch,): the steps' KLs, summed
    distortion: Tensor  # (batch,): the decoder's -log p(x0 | x_t)
    terms: Tensor  # (batch, n): `vlb_term` at each of `timesteps`
    timesteps: Tensor  # (batch, n), ascending


@torch.no_grad()
def chain_bound(
    model: Callable[..., Tensor | Sequence[Tensor]],
    schedule: Schedule,
    x0: Tensor,
    prediction: str = "epsilon",
    variance: str = "fixed_small",
    clip: Clip = None,
    *,
    cond: Mapping[str, object] | None = None,
    timesteps: int | None = None,
    batch: int = 32,
    generator: torch.Generator | Sequence[torch.Generator] | None = None,
    callback: Callable[[int], object] | None = None,
    decoder: str = "discretized",
    bin_width: float | None = None,
) -> ChainBound:
    """The variational bound of each sample in x0: `prior_term`, plus `vlb_term` summed over the schedule's steps.

    Args:
        model: called as `model(x_t, t, **cond)`. It returns a tensor, or something whose first item is one.
        x0: the clean data, (batch, ...).
        prediction: as for `vlb_term`, as are `variance`, `clip`, `decoder` and `bin_width`.
        cond: at any depth of nesting, a tensor, array or list of strings with one row per sample follows its sample.
            Anything else is passed unchanged.
        timesteps: estimate the sum, without bias, from this many terms per sample. By default all are evaluated.
        batch: how many terms the model is given at a time. It doesn't change the draws.
        generator: one, or one per sample.
        callback: called with the number of terms just evaluated, as `tqdm.update` takes it.
    """
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule, got {type(schedule).__name__}: see Schedule.from_scheduler")
    if not check_floating_tensor("x0", x0).ndim or not len(x0):
        raise ValueError(f"x0 must be a batch of at least one sample, got shape {tuple(x0.shape)}")
    batch = check_positive_int("batch", batch)
    edges = compute_strata(
        schedule.steps, schedule.steps if timesteps is None else check_positive_int("timesteps", timesteps)
    )
    if generator is None:  # seeded from the global one, since a draw per term needs an explicit generator
        generator = torch.Generator(x0.device).manual_seed(int(torch.randint(2**62, (), device="cpu")))
    generators = [generator] * len(x0) if isinstance(generator, torch.Generator) else list(generator)
    if len(generators) != len(x0):
        raise ValueError(f"got {len(generators)} generators for {len(x0)} samples")

    ascending = torch.tensor(schedule.timesteps, device="cpu").flip(0)
    sampled_timesteps = ascending[torch.stack([sample_strata(edges, item) for item in generators])]
    sample_indices = torch.arange(len(x0), device="cpu").repeat_interleave(sampled_timesteps.shape[1])
    prior, nats = prior_term(schedule, x0), []
    for samples, t in zip(sample_indices.split(batch), sampled_timesteps.flatten().split(batch), strict=True):
        data = x0[samples]
        x_t = q_sample(schedule, data, t, generator=[generators[i] for i in samples.tolist()])
        # Copies, since the model may modify its arguments in place.
        output = model(x_t.clone(), t.to(x0.device, copy=True), **select_samples(cond or {}, samples, len(x0)))
        output = output if isinstance(output, Tensor) else output[0]
        nats.append(
            vlb_term(schedule, output, data, x_t, t, prediction, variance, clip, decoder=decoder, bin_width=bin_width)
        )
        if callback is not None:
            callback(len(t))
    prior, terms = prior.cpu().double(), torch.cat(nats).cpu().double().view_as(sampled_timesteps)
    rate, distortion = (terms * edges.diff())[:, 1:].sum(1), terms[:, 0]
    return ChainBound(prior + rate + distortion, prior, rate, distortion, terms, sampled_timesteps)


def compute_strata(total: int, count: int) -> Tensor:
    """Edges of `count` strata that partition 0 ... total - 1. The first holds only the decoder's term.

    The strata grow geometrically, since the terms decrease steeply with t. One uniform draw from each,
    times its length, is an unbiased estimate of the sum.
    """
    if count >= total:
        return torch.arange(total + 1, device="cpu")
    if count < 2:
        raise ValueError(f"a sample needs at least 2 timesteps, got {count}")
    edges = [0, 1]
    for remaining in range(count - 1, 0, -1):
        edges.append(max(edges[-1] + 1, round(edges[-1] * np.power(total / edges[-1], 1 / remaining))))
    return torch.tensor(edges, device="cpu")


def sample_strata(edges: Tensor, generator: torch.Generator) -> Tensor:
    """One uniform draw from each stratum."""
    dtype = torch.float32 if generator.device.type == "mps" else torch.float64
    uniform = torch.rand(len(edges) - 1, dtype=dtype, device=generator.device, generator=generator)
    return edges[:-1] + (uniform.cpu().double() * edges.diff()).long()
