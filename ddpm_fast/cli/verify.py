"""Every op against the reference, and drawn noise against torch.randn, for whichever backend is active."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ddpm_fast as df
import ddpm_fast.engine as engine
import ddpm_fast.reference as reference
from ddpm_fast.engine.selection import compute_abs_quantile
from ddpm_fast.tables import combination
from ddpm_fast.tables.combination import Clamp, Weights
from ddpm_fast.tables.table import Table

# Sizes that cover the vectorized and strided kernels, and single- and multi-chunk sums.
SHAPES = ((4, 2, 8, 8), (4, 3, 37, 41))
TIMESTEPS = [0, 1, 500, 999]
FRAMES = np.array([[0, 1, 2, 3], [3, 2, 0, 1], [1, 1, 3, 0]])  # indices into TIMESTEPS, per frame and sample
# These have no fused backward, so with gradients they would run the torch formula instead of the kernel.
FORWARD_ONLY = ("p_step, thresholded", "any scheduler's step")

OpCall = Callable[..., Any]


def _build_calls(t: Any) -> dict[str, OpCall]:
    """Each call takes a module, `df` or `reference`, and then that module's array type."""
    schedule, learned = df.Schedule.linear(), {"variance": "learned_range"}
    respaced, threshold = schedule.respace(TIMESTEPS), df.Threshold(0.9, 3.0)
    return {
        "q_step": lambda lib, x, z: lib.q_step(schedule, x, t, noise=z),
        "training_pair": lambda lib, x, z: lib.training_pair(schedule, x, t, "v_prediction", noise=z),
        "p_step": lambda lib, both, x, z: lib.p_step(
            schedule, both, x, t, "v_prediction", clip=1.0, noise=z, return_x0=True, **learned
        ),
        "p_step, thresholded": lambda lib, m, x, z: lib.p_step(
            schedule, m, x, t, "v_prediction", clip=threshold, noise=z
        ),
        "ddim_step": lambda lib, m, x, y, z: lib.ddim_step(
            respaced, m, x, t, 0.5, uncond=y, guidance_scale=3.0, noise=z
        ),
        "ddim_step, rescaled": lambda lib, m, x, y, z: lib.ddim_step(
            respaced, m, x, t, 0.5, uncond=y, guidance_scale=3.0, guidance_rescale=0.7, noise=z
        ),
        "q_sample, per frame": lambda lib, x, z: lib.q_sample(schedule, x, t[FRAMES[: x.shape[1]]].T, noise=z),
        "flow": lambda lib, x, z: (
            df.training_pair(df.Flow(), x, t / 999, noise=z)
            if lib is df
            else lib.flow_training_pair(x, t / 999, noise=z)
        ),
        "any scheduler's step": _run_combination,
        "vlb_term": lambda lib, both, image, x: lib.vlb_term(schedule, both, image, x, t, **learned),
        "prior_term": lambda lib, image: lib.prior_term(schedule, image),
        "mse_loss": lambda lib, m, z: lib.mse_loss(schedule, m, z, t, weights="min_snr", reduction="none"),
        "hybrid_loss": lambda lib, both, z, image, x: lib.hybrid_loss(schedule, both, z, image, x, t, reduction="none"),
        "step_log_prob": lambda lib, m, x, y: lib.step_log_prob(schedule, m, x, y, t),
        "gaussian_sample": lambda lib, x, m, z: lib.gaussian_sample(x, m, noise=z),
        "gaussian_log_prob": lambda lib, x, m, z: lib.gaussian_log_prob(x, m, z),
        "discretized_log_prob": lambda lib, image, m, z: lib.discretized_log_prob(image, m, z),
        "gaussian_kl": lambda lib, x, m, y, z: lib.gaussian_kl(x, m, y, z),
    }


def _run_combination(lib: Any, x: Any, m: Any, y: Any, z: Any) -> Any:
    clamp = Clamp(Weights([1.5, -0.5]), low=-1.0, high=1.0)
    sums = [Weights([0.5, 0.0, 0.25], noise=0.3, clamped=0.7), Weights([0.2, -2.0])]
    if lib is reference:
        return reference.combine([x, m, y], sums, clamp=clamp, noise=z)
    return engine.combine(
        Table.from_rows([combination.build_row(sums, clamp)]), [x, m, y], 0, outputs=[x.dtype] * 2, noise=z
    )


def find_mismatches(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, str | None]]:
    """Yield (comparison name, error message or None)."""
    generator, epsilon = torch.Generator().manual_seed(0), torch.finfo(dtype).eps
    t = torch.tensor(TIMESTEPS)
    for name, fused, baseline in zip(
        _build_calls(t), _build_calls(t.to(device)).values(), _build_calls(t.numpy()).values(), strict=True
    ):
        error_messages = []
        for shape in SHAPES:
            kinds = fused.__code__.co_varnames[1 : fused.__code__.co_argcount]
            inputs = [_make_input(kind, shape, generator).to(dtype) for kind in kinds]
            leaves = [x.to(device, copy=True).requires_grad_(name not in FORWARD_ONLY) for x in inputs]
            results = _as_tuple(fused(df, *leaves))
            for result, expected in zip(
                results, _as_tuple(baseline(reference, *(x.double().numpy() for x in inputs))), strict=True
            ):
                error_messages.append(
                    find_mismatch(result, torch.from_numpy(np.asarray(expected)), epsilon if result.ndim > 1 else 0)
                )
            if leaves[0].requires_grad and dtype is not torch.float16:  # whose gradients overflow on these inputs
                float64_inputs = [
                    x.double().requires_grad_() for x in inputs
                ]  # float64 uses autograd on the torch formulas
                pairs = zip(
                    _compute_gradients(results, leaves),
                    _compute_gradients(_as_tuple(_build_calls(t)[name](df, *float64_inputs)), float64_inputs),
                    strict=True,
                )
                error_messages += [find_mismatch(a, b, epsilon) for a, b in pairs]
        yield name, next(filter(None, error_messages), None)
    yield "inpainting", _find_inpainting_error(device, dtype)
    yield "EDM", _find_edm_error(device, dtype)
    yield "a step's own log-probability", _find_log_prob_error(device, dtype)
    if dtype is torch.float32:  # a threshold is selected in float32, whatever the data
        yield "selection", _find_quantile_error(device)
    yield "noise", _find_noise_error(device, dtype)


def _make_input(kind: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if kind == "image":
        return torch.randint(0, 256, shape, generator=generator) / 127.5 - 1
    return torch.randn((shape[0], 2 * shape[1], *shape[2:]) if kind == "both" else shape, generator=generator)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _compute_gradients(results: tuple[Tensor, ...], leaves: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results], materialize_grads=True)


def find_mismatch(result: Tensor, expected: Tensor, epsilon: float) -> str | None:
    """Within `epsilon`, relative, plus 1e-5 of the largest value in the sample."""
    error, size = (result.detach().cpu().double() - expected).abs(), expected.abs()
    largest = size.flatten(1).amax(1).reshape(-1, *[1] * (size.ndim - 1)) if size.ndim > 1 else size
    errors = error[~(error <= epsilon * size + 1e-5 * largest)]
    return (
        f"{len(errors)} of {error.numel()} values are off, by up to {float(errors.max()):.3g}" if len(errors) else None
    )


def _find_inpainting_error(device: torch.device, dtype: torch.dtype) -> str | None:
    """`masked_step` and `masked_combine`, in two steps of a model whose output is constant."""
    generator, schedule = torch.Generator().manual_seed(0), df.SigmaSchedule([2.0, 1.0, 0.0])
    for shape, sampler in itertools.product(SHAPES, ("euler", "dpmpp_2m")):
        x0, image, noise = torch.randn(3, *shape, generator=generator).to(device, dtype)
        mask, states = x0[:, :1] > 0, list[Tensor]()
        options: dict[str, Any] = {"image": image, "mask": mask, "noise": noise, "sampler": sampler}
        df.sample(lambda x, t, x0: x0, schedule, cond={"x0": x0}, callback=lambda _, t, x: states.append(x), **options)  # noqa: B023
        for x, sigma in zip(states, (1.0, 0.0), strict=True):
            expected = torch.where(mask, (1 - sigma / 2) * x0.double(), image.double()) + sigma * noise.double()
            if error_message := find_mismatch(x, expected.cpu(), torch.finfo(dtype).eps):
                return error_message
    return None


def _find_edm_error(device: torch.device, dtype: torch.dtype) -> str | None:
    generator, sigma = torch.Generator().manual_seed(0), torch.tensor([0.002, 0.5, 3.0, 80.0], device="cpu")
    for shape in SHAPES:
        x0, noise = torch.randn(2, *shape, generator=generator).to(dtype)
        results = df.training_pair(df.EDM(), x0.to(device), sigma, noise=noise.to(device))
        expected = reference.edm_training_pair(
            x0.double().numpy(), sigma.double().numpy(), noise=noise.double().numpy()
        )
        for result, values in zip(results, expected, strict=True):
            if error_message := find_mismatch(result, torch.from_numpy(values), torch.finfo(dtype).eps):
                return error_message
    return None


def _find_log_prob_error(device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare with `step_log_prob`: the result depends on the rounded sample, which the reference lacks."""
    schedule, generator = df.Schedule.linear(), torch.Generator(device).manual_seed(0)
    m, x = torch.randn(2, *SHAPES[1], dtype=dtype, device=device, generator=generator)
    x_prev, log_prob = df.p_step(schedule, m, x, 500, generator=generator, return_log_prob=True)
    return find_mismatch(log_prob, df.step_log_prob(schedule, m, x, x_prev, 500).cpu().double(), epsilon=0)


def _find_quantile_error(device: torch.device) -> str | None:
    """Tests a sample long enough to span several blocks. The thresholded step covers short ones."""
    x = torch.randn(2, 70_001, generator=torch.Generator().manual_seed(0))
    expected = np.quantile(x.abs().double().numpy(), 0.995, axis=1)
    return find_mismatch(compute_abs_quantile(x.to(device), 0.995), torch.from_numpy(expected), epsilon=0)


def _find_noise_error(device: torch.device, dtype: torch.dtype) -> str | None:
    schedule = df.Schedule.linear()
    fused, baseline = (torch.Generator(device).manual_seed(2**40 + 1) for _ in range(2))
    for count in (1, 17, 1024, 4099, 100_000, *(1_300_001, 2_500_000) * (device.type != "cpu")):
        x = torch.zeros(count, dtype=dtype, device=device)
        noise = df.training_pair(schedule, x, 500, generator=fused)[1].float()
        expected = torch.randn(count, dtype=dtype, device=device, generator=baseline).float()
        if not ((noise - expected).abs() <= 1e-5 + torch.finfo(dtype).eps * expected.abs()).all():
            return f"{count} values differ from torch.randn's"
        if not torch.equal(fused.get_state(), baseline.get_state()):
            return f"after {count} values the generator state differs from torch.randn's"
    return None
