"""Hand-optimized torch baselines, for a linear schedule of 1000 steps.

Coefficients are precomputed. The `_in_place` variants minimize allocations; torch.compile gets the others. `m` is the
model output, `x` the sample and `z` the noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Normal, kl_divergence

T = 500  # the timestep of the cases that share one
GUIDANCE, RESCALE, NOISE_SCALE, NOISE_OFFSET, GAMMA = 7.5, 0.7, 0.9, 0.1, 5.0


class Baselines:
    def __init__(self, device: torch.device, dtype: torch.dtype, rank: int) -> None:
        beta = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
        signal = (1 - beta).cumprod(0)
        prev = torch.cat([signal.new_ones(1), signal[:-1]])
        posterior_variance = beta * (1 - prev) / (1 - signal)
        values = {
            "sqrt_alpha": (1 - beta).sqrt(),
            "sqrt_beta": beta.sqrt(),
            "signal": signal.sqrt(),
            "noise": (1 - signal).sqrt(),
            "x0_scale": signal.rsqrt(),
            "mean_x0_weight": prev.sqrt() * beta / (1 - signal),
            "mean_x_weight": (1 - beta).sqrt() * (1 - prev) / (1 - signal),
            "sigma": posterior_variance.sqrt(),
            "prev_signal": prev.sqrt(),
            "prev_noise": (1 - prev).sqrt(),
            "log_small": torch.cat([posterior_variance[1:2], posterior_variance[1:]]).log(),
            "log_large": beta.log(),
            "min_snr": (GAMMA * (1 - signal) / signal).clamp(max=1),
        }
        shape = (1000,) + (1,) * (rank - 1)
        self.scalars = {name: float(value[T]) for name, value in values.items()}
        self.float32_tables = {name: value.float().reshape(shape).to(device) for name, value in values.items()}
        self.dtype_tables = {name: value.to(dtype) for name, value in self.float32_tables.items()}
        self.last_signal = float(signal[-1])

    def q_step(self, x: Tensor) -> Tensor:
        return self.scalars["sqrt_alpha"] * x + self.scalars["sqrt_beta"] * _draw_randn(x)

    def q_step_in_place(self, x: Tensor) -> Tensor:
        return _draw_randn(x, self.scalars["sqrt_beta"]).add_(x, alpha=self.scalars["sqrt_alpha"])

    def q_sample(self, x: Tensor, t: Tensor, z: Tensor | None = None) -> Tensor:
        return (
            self.float32_tables["signal"][t] * x
            + self.float32_tables["noise"][t] * (_draw_randn(x) if z is None else z)
        ).to(x.dtype)

    def q_sample_in_place(self, x: Tensor, t: Tensor, z: Tensor | None = None) -> Tensor:
        scale = self.dtype_tables["noise"].index_select(0, t)
        return (_draw_randn(x).mul_(scale) if z is None else z * scale).addcmul_(
            x, self.dtype_tables["signal"].index_select(0, t)
        )

    def q_sample_frames(self, x: Tensor, t: Tensor, z: Tensor | None = None) -> Tensor:
        signal, noise = (self.float32_tables[name][t].squeeze(-1) for name in ("signal", "noise"))
        return (signal * x + noise * (_draw_randn(x) if z is None else z)).to(x.dtype)

    def q_sample_frames_in_place(self, x: Tensor, t: Tensor, z: Tensor | None = None) -> Tensor:
        signal, noise = (self.dtype_tables[name][t].squeeze(-1) for name in ("signal", "noise"))
        return (_draw_randn(x).mul_(noise) if z is None else z * noise).addcmul_(x, signal)

    def training_pair(self, x: Tensor, t: Tensor, offset: float = 0.0) -> tuple[Tensor, Tensor]:
        signal, noise, z = (
            self.float32_tables["signal"][t],
            self.float32_tables["noise"][t],
            draw_offset_noise(x, offset),
        )
        return (signal * x + noise * z).to(x.dtype), (signal * z - noise * x).to(x.dtype)

    def training_pair_in_place(self, x: Tensor, t: Tensor, offset: float = 0.0) -> tuple[Tensor, Tensor]:
        signal, noise = self.dtype_tables["signal"].index_select(0, t), self.dtype_tables["noise"].index_select(0, t)
        z = draw_offset_noise(x, offset)
        return (x * signal).addcmul_(z, noise), z.mul_(signal).addcmul_(x, noise, value=-1)

    def p_step(self, m: Tensor, x: Tensor, noise_scale: float = 1.0) -> Tensor:
        scalars, sigma = self.scalars, noise_scale * self.scalars["sigma"]
        return (
            scalars["mean_x0_weight"] * (scalars["x0_scale"] * (x - scalars["noise"] * m)).clamp(-1, 1)
            + scalars["mean_x_weight"] * x
            + sigma * _draw_randn(x)
        )

    def p_step_in_place(self, m: Tensor, x: Tensor, noise_scale: float = 1.0) -> Tensor:
        scalars = self.scalars
        x0 = torch.add(x, m, alpha=-scalars["noise"]).clamp_(
            -scalars["signal"], scalars["signal"]
        )  # x0_scale is applied below
        return (
            _draw_randn(x, noise_scale * scalars["sigma"])
            .add_(x0, alpha=scalars["mean_x0_weight"] * scalars["x0_scale"])
            .add_(x, alpha=scalars["mean_x_weight"])
        )

    def p_step_given(self, m: Tensor, x: Tensor, t: Tensor, z: Tensor) -> Tensor:
        k, noise, c, d, sigma = (
            self.float32_tables[name][t] for name in ("x0_scale", "noise", "mean_x0_weight", "mean_x_weight", "sigma")
        )
        return (c * (k * (x - noise * m)).clamp(-1, 1) + d * x + sigma * z).to(x.dtype)

    def p_step_given_in_place(self, m: Tensor, x: Tensor, t: Tensor, z: Tensor) -> Tensor:
        k, noise, c, d, sigma = (
            self.dtype_tables[name].index_select(0, t)
            for name in ("x0_scale", "noise", "mean_x0_weight", "mean_x_weight", "sigma")
        )
        return torch.addcmul(x, m, noise, value=-1).mul_(k).clamp_(-1, 1).mul_(c).addcmul_(x, d).addcmul_(z, sigma)

    def p_step_learned(self, output_with_variance: Tensor, x: Tensor) -> Tensor:
        scalars, (m, v) = self.scalars, output_with_variance.chunk(2, 1)
        sigma = (scalars["log_small"] / 2 + (v + 1) * ((scalars["log_large"] - scalars["log_small"]) / 4)).exp()
        return (
            scalars["mean_x0_weight"] * (scalars["x0_scale"] * (x - scalars["noise"] * m)).clamp(-1, 1)
            + scalars["mean_x_weight"] * x
            + sigma * _draw_randn(x)
        )

    def p_step_threshold(self, m: Tensor, x: Tensor) -> Tensor:
        scalars = self.scalars
        x0 = scalars["x0_scale"] * (x.float() - scalars["noise"] * m.float())
        size = x0[0].numel()
        rank = 0.995 * (size - 1)
        top = x0.flatten(1).abs().topk(size - int(rank)).values  # several times quicker than quantile's sort
        s = top[:, -1].lerp(top[:, -min(2, top.shape[1])], rank % 1).clamp(1, 4).reshape(-1, *[1] * (x.ndim - 1))
        return (
            scalars["mean_x0_weight"] / s * x0.clamp(-s, s)
            + scalars["mean_x_weight"] * x
            + scalars["sigma"] * _draw_randn(x)
        ).to(x.dtype)

    def ddim_guided(self, m: Tensor, uncond: Tensor, x: Tensor) -> Tensor:
        scale = self.scalars["prev_signal"] * self.scalars["x0_scale"]
        return scale * x + (self.scalars["prev_noise"] - scale * self.scalars["noise"]) * (
            uncond + GUIDANCE * (m - uncond)
        )

    def ddim_guided_in_place(self, m: Tensor, uncond: Tensor, x: Tensor) -> Tensor:
        scale = self.scalars["prev_signal"] * self.scalars["x0_scale"]
        weight = self.scalars["prev_noise"] - scale * self.scalars["noise"]
        return (x * scale).add_(m, alpha=weight * GUIDANCE).add_(uncond, alpha=weight * (1 - GUIDANCE))

    def ddim(self, m: Tensor, x: Tensor) -> Tensor:
        scale = self.scalars["prev_signal"] * self.scalars["x0_scale"]
        return (x * scale).add_(m, alpha=self.scalars["prev_noise"] - scale * self.scalars["noise"])

    def ddim_scales(self, m: Tensor, uncond: Tensor, x: Tensor, scales: Tensor) -> Tensor:
        return self.ddim(uncond.lerp(m, scales.to(m.dtype).view(-1, *[1] * (x.ndim - 1))), x)

    def ddim_rescaled(self, m: Tensor, uncond: Tensor, x: Tensor) -> Tensor:
        return self.ddim(rescale_guidance(m, uncond), x)

    def p_step_with_log_prob(self, m: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        scalars = self.scalars
        mean = (x.float() * (scalars["mean_x0_weight"] * scalars["x0_scale"] + scalars["mean_x_weight"])).add_(
            m, alpha=-scalars["mean_x0_weight"] * scalars["x0_scale"] * scalars["noise"]
        )
        x_prev = torch.add(mean, _draw_randn(x), alpha=scalars["sigma"]).to(x.dtype)
        constant = x[0].numel() * math.log(scalars["sigma"] * math.sqrt(2 * math.pi))
        return x_prev, _sum_per_sample(mean.sub_(x_prev).square_()) * (-0.5 / scalars["sigma"] ** 2) - constant

    def run_trainer(self, x0: Tensor, t: Tensor, m: Tensor) -> tuple[Tensor, Tensor]:
        z = _draw_randn(x0)
        return self.mse_loss(m, z, t), self.q_sample(x0, t, z)

    def vlb_term(self, output_with_variance: Tensor, x0: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """guided-diffusion's formula: both branches for every sample, with its tanh CDF."""
        k, noise, c, d, low, high = (
            self.float32_tables[n][t]
            for n in ("x0_scale", "noise", "mean_x0_weight", "mean_x_weight", "log_small", "log_large")
        )
        m, v = output_with_variance.chunk(2, 1)
        log_var = low + (v + 1) / 2 * (high - low)
        mean = c * (k * (x - noise * m)) + d * x
        kl = (log_var - low - 1 + (low - log_var).exp() + (c * x0 + d * x - mean) ** 2 * (-log_var).exp()) / 2
        return torch.where(
            t == 0, -_sum_per_sample(_compute_bin_log_prob(x0, mean, log_var, _compute_tanh_cdf)), _sum_per_sample(kl)
        )

    def prior_term(self, x0: Tensor) -> Tensor:
        signal = self.last_signal
        return _sum_per_sample(x0.float() ** 2 * (signal / 2) + (-math.log1p(-signal) - signal) / 2)

    def mse_loss(self, m: Tensor, target: Tensor, t: Tensor, scales: Tensor | None = None) -> Tensor:
        errors = torch.nn.functional.mse_loss(m.float(), target.float(), reduction="none")
        losses = errors.flatten(1).mean(1) * self.float32_tables["min_snr"][t].flatten()
        return (losses if scales is None else losses * scales).mean()

    def hybrid_loss(self, output_with_variance: Tensor, target: Tensor, x0: Tensor, x: Tensor, t: Tensor) -> Tensor:
        m, v = output_with_variance.chunk(2, 1)
        nats = self.vlb_term(torch.cat([m.detach(), v], 1), x0, x, t)
        return torch.nn.functional.mse_loss(m.float(), target.float()) + nats.sum() / (x.numel() * math.log(2))

    def step_log_prob(self, m: Tensor, x: Tensor, x_prev: Tensor) -> Tensor:
        scalars = self.scalars
        mean = (
            scalars["mean_x0_weight"] * scalars["x0_scale"] * (x.float() - scalars["noise"] * m.float())
            + scalars["mean_x_weight"] * x.float()
        )
        return _sum_per_sample(
            (x_prev - mean) ** 2 * (-0.5 / scalars["sigma"] ** 2) - math.log(scalars["sigma"] * math.sqrt(2 * math.pi))
        )


def draw_offset_noise(x: Tensor, offset: float) -> Tensor:
    z = _draw_randn(x)
    return z.add_(_draw_randn(x.new_empty(*x.shape[:2], *[1] * (x.ndim - 2))), alpha=offset) if offset else z


def rescale_guidance(m: Tensor, uncond: Tensor) -> Tensor:
    guided, dims = uncond.lerp(m, GUIDANCE), list(range(1, m.ndim))
    ratio = m.std(dims, keepdim=True) / guided.std(dims, keepdim=True)
    return guided.mul_(RESCALE * ratio + (1 - RESCALE))


def gaussian_sample(mean: Tensor, log_var: Tensor) -> tuple[Tensor, Tensor]:
    q = _make_normal(mean, log_var)
    z = q.rsample()
    return z, _sum_per_sample(q.log_prob(z))


def gaussian_log_prob(x: Tensor, mean: Tensor, log_var: Tensor) -> Tensor:
    return _sum_per_sample(_make_normal(mean, log_var).log_prob(x))


def gaussian_kl(mean_q: Tensor, log_var_q: Tensor, mean_p: Tensor, log_var_p: Tensor) -> Tensor:
    return _sum_per_sample(kl_divergence(_make_normal(mean_q, log_var_q), _make_normal(mean_p, log_var_p)))


def discretized_log_prob(x: Tensor, mean: Tensor, log_var: Tensor) -> Tensor:
    standard = Normal(x.new_zeros((), dtype=torch.float32), x.new_ones((), dtype=torch.float32), validate_args=False)
    return _sum_per_sample(_compute_bin_log_prob(x.float(), mean.float(), log_var.float(), standard.cdf))


def flow_pair(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    velocity = _draw_randn(x) - x
    return (x + t.view(-1, *[1] * (x.ndim - 1)) * velocity).to(x.dtype), velocity


def flow_pair_in_place(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    velocity = _draw_randn(x).sub_(x)
    return x.addcmul(t.to(x.dtype).view(-1, *[1] * (x.ndim - 1)), velocity), velocity


def flow_loss(m: Tensor, target: Tensor, t: Tensor) -> Tensor:
    return torch.nn.functional.mse_loss(m.float(), target.float())


def euler_guided(v: Tensor, uncond: Tensor, x: Tensor, dt: float) -> Tensor:
    return (x + dt * (uncond + GUIDANCE * (v - uncond))).to(x.dtype)


def euler_guided_in_place(v: Tensor, uncond: Tensor, x: Tensor, dt: float) -> Tensor:
    return x.add(v, alpha=dt * GUIDANCE).add_(uncond, alpha=dt * (1 - GUIDANCE))


def _draw_randn(x: Tensor, scale: float = 1.0) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.randn(x.shape, dtype=x.dtype, device=x.device)
    return torch.empty_like(x, memory_format=torch.contiguous_format).normal_(0, scale)


def _make_normal(mean: Tensor, log_var: Tensor) -> Normal:
    return Normal(mean, (log_var / 2).exp(), validate_args=False)


def _sum_per_sample(x: Tensor) -> Tensor:
    return x.flatten(1).sum(1, dtype=torch.float32)


def _compute_tanh_cdf(x: Tensor) -> Tensor:
    return (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2


def _compute_bin_log_prob(x: Tensor, mean: Tensor, log_var: Tensor, cdf: Callable[[Tensor], Tensor]) -> Tensor:
    inv_scale = (-log_var / 2).exp()
    upper = torch.where(x > 0.999, 1.0, cdf((x - mean + 1 / 255) * inv_scale))
    lower = torch.where(x < -0.999, 0.0, cdf((x - mean - 1 / 255) * inv_scale))
    return (upper - lower).clamp(min=1e-12).log()
