"""A test double with the interface of guided-diffusion's family, in eager torch.

The formulas are from Ho et al. (2020), Nichol and Dhariwal (2021), and Song et al. (2021) for DDIM. As in the
libraries, the arrays are float64 and each coefficient is rounded to float32 when it is looked up.
The adapter finds the class by its name and by this module's.
"""

import enum
import math
from types import SimpleNamespace

import numpy as np
import torch

ModelMeanType = enum.Enum("ModelMeanType", "PREVIOUS_X START_X EPSILON")
ModelVarType = enum.Enum("ModelVarType", "LEARNED FIXED_SMALL FIXED_LARGE LEARNED_RANGE")
LossType = enum.Enum("LossType", "MSE RESCALED_MSE KL RESCALED_KL")


def compute_gaussian_kl(mean_q, log_var_q, mean_p, log_var_p):
    log_ratio = log_var_q - log_var_p
    return (log_ratio.expm1() - log_ratio + (mean_q - mean_p).square() / log_var_p.exp()) / 2


def compute_bin_log_prob(x, mean, log_var):
    """The mass on the bin of x, among 256 in [-1, 1], under the tanh approximation of the normal CDF."""

    def compute_cdf(edge):
        z = (edge - mean).double() / (log_var / 2).exp()
        return torch.sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))

    upper = torch.where(x > 0.999, 1.0, compute_cdf(x + 1 / 255))
    lower = torch.where(x < -0.999, 0.0, compute_cdf(x - 1 / 255))
    return (upper - lower).log().to(mean.dtype)


def compute_sample_mean(x):
    return x.flatten(1).mean(1)


class _WrappedModel:
    def __init__(self, model, convert_timesteps):
        self.model, self.convert_timesteps = model, convert_timesteps

    def __call__(self, x, t, **kwargs):
        return self.model(x, self.convert_timesteps(t), **kwargs)


class _Process:
    """What the variants share. With `is_dit`: coefficients are dense, and two enum members have another meaning."""

    is_dit = False

    def __init__(self, *, betas, model_mean_type, model_var_type, loss_type, rescale_timesteps=False):
        self.model_mean_type, self.model_var_type, self.loss_type = model_mean_type, model_var_type, loss_type
        self.betas, self.num_timesteps, self.rescale_timesteps = np.array(betas), len(betas), rescale_timesteps
        self.alphas_cumprod = signal = np.cumprod(1 - self.betas)
        self.alphas_cumprod_prev = prev_signal = np.concatenate([[1.0], signal[:-1]])
        self.sqrt_alphas_cumprod, self.sqrt_one_minus_alphas_cumprod = signal**0.5, (1 - signal) ** 0.5
        self.sqrt_recip_alphas_cumprod = signal**-0.5
        self.sqrt_recipm1_alphas_cumprod = ((1 - signal) / signal) ** 0.5
        self.posterior_mean_coef1 = prev_signal**0.5 * self.betas / (1 - signal)
        self.posterior_mean_coef2 = (1 - self.betas) ** 0.5 * (1 - prev_signal) / (1 - signal)
        self.posterior_variance = (1 - prev_signal) / (1 - signal) * self.betas
        self.posterior_log_variance_clipped = np.log(self.posterior_variance[[1, *range(1, len(betas))]])

    def look_up(self, array, t, like):
        values = torch.from_numpy(array)[t].float().reshape(*t.shape, *[1] * (like.ndim - t.ndim)).expand(like.shape)
        return values.contiguous() if self.is_dit else values

    def _scale_timesteps(self, t):
        return t.float() * (1000 / self.num_timesteps) if self.rescale_timesteps else t

    def q_sample(self, x_start, t, noise=None):
        noise = torch.randn_like(x_start) if noise is None else noise
        signal = self.look_up(self.sqrt_alphas_cumprod, t, x_start) * x_start
        return signal + self.look_up(self.sqrt_one_minus_alphas_cumprod, t, x_start) * noise

    def compute_posterior_mean(self, x0, x_t, t):
        x0_term = self.look_up(self.posterior_mean_coef1, t, x_t) * x0
        return x0_term + self.look_up(self.posterior_mean_coef2, t, x_t) * x_t

    def _predict_xstart_from_eps(self, x_t, t, eps):
        scaled = self.look_up(self.sqrt_recip_alphas_cumprod, t, x_t) * x_t
        return scaled - self.look_up(self.sqrt_recipm1_alphas_cumprod, t, x_t) * eps

    def _predict_eps_from_xstart(self, x_t, t, pred_xstart):
        scaled = self.look_up(self.sqrt_recip_alphas_cumprod, t, x_t) * x_t
        return (scaled - pred_xstart) / self.look_up(self.sqrt_recipm1_alphas_cumprod, t, x_t)

    def call_model(self, model, x, t, model_kwargs):
        """The prediction, and the variance channels or None."""
        output = model(x, self._scale_timesteps(t), **(model_kwargs or {}))
        return output.chunk(2, 1) if "LEARNED" in self.model_var_type.name else (output, None)

    def compute_reverse_step(self, output, v, x, t, clip_denoised, denoised_fn=None):
        """The mean, log-variance and x0 of p(x_{t-1} | x_t)."""
        small = self.look_up(self.posterior_log_variance_clipped, t, x)
        large = self.look_up(np.log(self.betas), t, x)
        if self.model_var_type.name == "LEARNED" and not self.is_dit:
            log_var = v
        elif v is not None:
            log_var = small + (v.float() + 1) / 2 * (large - small)
        elif self.model_var_type.name == "FIXED_LARGE":
            log_var = self.look_up(np.log([self.posterior_variance[1], *self.betas[1:]]), t, x)
        else:
            log_var = small
        predicts_mean = self.model_mean_type.name == "PREVIOUS_X" and not self.is_dit
        if predicts_mean:
            x0 = self._predict_xstart_from_xprev(x, t, output)
        else:
            x0 = output if self.model_mean_type.name == "START_X" else self._predict_xstart_from_eps(x, t, output)
        x0 = denoised_fn(x0) if denoised_fn else x0
        x0 = x0.clamp(-1, 1) if clip_denoised else x0
        return output if predicts_mean else self.compute_posterior_mean(x0, x, t), log_var, x0

    def run_ddpm_step(self, model, x, t, clip_denoised, denoised_fn, cond_fn, model_kwargs, temperature=1.0):
        output, v = self.call_model(model, x, t, model_kwargs)
        mean, log_var, x0 = self.compute_reverse_step(output, v, x, t, clip_denoised, denoised_fn)
        if cond_fn:
            mean = mean + log_var.exp() * cond_fn(x, t)
        std = (t != 0).reshape(-1, *[1] * (x.ndim - 1)) * (log_var.float() / 2).exp()
        return {"sample": mean + std * torch.randn_like(x) * temperature, "pred_xstart": x0}

    def run_ddim_step(self, model, x, t, clip_denoised, denoised_fn, cond_fn, model_kwargs, eta):
        output, v = self.call_model(model, x, t, model_kwargs)
        x0 = self.compute_reverse_step(output, v, x, t, clip_denoised, denoised_fn)[2]
        signal, prev_signal = self.look_up(self.alphas_cumprod, t, x), self.look_up(self.alphas_cumprod_prev, t, x)
        eps = self._predict_eps_from_xstart(x, t, x0)
        if cond_fn:
            eps = eps - (1 - signal).sqrt() * cond_fn(x, t)
            x0 = self._predict_xstart_from_eps(x, t, eps)
        sigma = eta * ((1 - prev_signal) / (1 - signal)).sqrt() * (1 - signal / prev_signal).sqrt()
        mean = x0 * prev_signal.sqrt() + (1 - prev_signal - sigma**2).sqrt() * eps
        return {"sample": mean + sigma * torch.randn_like(x), "pred_xstart": x0}

    def run_loop(self, step, model, shape, noise=None, **options):
        x = torch.randn(shape) if noise is None else noise
        with torch.no_grad():
            for t in reversed(range(self.num_timesteps)):
                x = step(model, x, torch.full(shape[:1], t), **options)["sample"]
        return x

    def p_sample_loop(self, *args, **options):
        return self.run_loop(self.p_sample, *args, **options)

    def ddim_sample_loop(self, *args, **options):
        return self.run_loop(self.ddim_sample, *args, **options)

    def compute_bits(self, output, v, x_start, x_t, t, clip_denoised):
        mean, log_var, x0 = self.compute_reverse_step(output, v, x_t, t, clip_denoised)
        true_log_var = self.look_up(self.posterior_log_variance_clipped, t, x_t)
        nats = compute_gaussian_kl(self.compute_posterior_mean(x_start, x_t, t), true_log_var, mean, log_var)
        is_first = t == 0  # selected first, since the bin's mass may underflow in the other samples
        nats[is_first] = -compute_bin_log_prob(x_start[is_first], mean[is_first], log_var[is_first])
        return compute_sample_mean(nats) / math.log(2), x0

    def _vb_terms_bpd(self, model, x_start, x_t, t, clip_denoised=True, model_kwargs=None):
        bits, x0 = self.compute_bits(*self.call_model(model, x_t, t, model_kwargs), x_start, x_t, t, clip_denoised)
        return {"output": bits, "pred_xstart": x0}

    def training_losses(self, model, x_start, t, model_kwargs=None, noise=None):
        noise = torch.randn_like(x_start) if noise is None else noise
        x_t, is_rescaled = self.q_sample(x_start, t, noise), "RESCALED" in self.loss_type.name
        output, v = self.call_model(model, x_t, t, model_kwargs)
        if "KL" in self.loss_type.name:
            bits = self.compute_bits(output, v, x_start, x_t, t, False)[0]
            return {"loss": bits * self.num_timesteps if is_rescaled else bits}
        targets = {"EPSILON": noise, "START_X": x_start, "PREVIOUS_X": self.compute_posterior_mean(x_start, x_t, t)}
        mse = compute_sample_mean((targets[self.model_mean_type.name] - output).square())
        if v is None:
            return {"mse": mse, "loss": mse}
        bits = self.compute_bits(output.detach(), v, x_start, x_t, t, False)[0]  # it trains only the variance
        bits = bits * (self.num_timesteps / 1000) if is_rescaled else bits
        return {"vb": bits, "mse": mse, "loss": mse + bits}

    def _prior_bpd(self, x_start):
        signal, zero = self.alphas_cumprod[-1], torch.zeros(())
        nats = compute_gaussian_kl(x_start * signal**0.5, zero + math.log(1 - signal), zero, zero)
        return compute_sample_mean(nats) / math.log(2)

    def calc_bpd_loop(self, model, x_start, clip_denoised=True, model_kwargs=None):
        rows = []
        for step in reversed(range(self.num_timesteps)):
            t, noise = torch.full(x_start.shape[:1], step), torch.randn_like(x_start)
            x_t = self.q_sample(x_start, t, noise)
            with torch.no_grad():
                bits, x0 = self._vb_terms_bpd(model, x_start, x_t, t, clip_denoised, model_kwargs).values()
            errors = (x0 - x_start, self._predict_eps_from_xstart(x_t, t, x0) - noise)
            rows.append((bits, *(compute_sample_mean(error.square()) for error in errors)))
        vb, x0_mse, mse = (torch.stack(column, 1) for column in zip(*rows, strict=True))
        prior = self._prior_bpd(x_start)
        return {"total_bpd": vb.sum(1) + prior, "prior_bpd": prior, "vb": vb, "xstart_mse": x0_mse, "mse": mse}


class _Guidable(_Process):
    def p_sample(self, model, x, t, clip_denoised=True, denoised_fn=None, cond_fn=None, model_kwargs=None):
        return self.run_ddpm_step(model, x, t, clip_denoised, denoised_fn, cond_fn, model_kwargs)

    def ddim_sample(self, model, x, t, clip_denoised=True, denoised_fn=None, cond_fn=None, model_kwargs=None, eta=0.0):
        return self.run_ddim_step(model, x, t, clip_denoised, denoised_fn, cond_fn, model_kwargs, eta)


class _Guided(_Guidable):
    def _predict_xstart_from_xprev(self, x_t, t, xprev):
        scaled = self.look_up(1 / self.posterior_mean_coef1, t, x_t) * xprev
        return scaled - self.look_up(self.posterior_mean_coef2 / self.posterior_mean_coef1, t, x_t) * x_t


class _Improved(_Guided):
    def p_sample(self, model, x, t, clip_denoised=True, denoised_fn=None, model_kwargs=None):
        return self.run_ddpm_step(model, x, t, clip_denoised, denoised_fn, None, model_kwargs)

    def ddim_sample(self, model, x, t, clip_denoised=True, denoised_fn=None, model_kwargs=None, eta=0.0):
        return self.run_ddim_step(model, x, t, clip_denoised, denoised_fn, None, model_kwargs, eta)


class _Mar(_Guidable):
    is_dit = True

    def p_sample(
        self, model, x, t, clip_denoised=True, denoised_fn=None, cond_fn=None, model_kwargs=None, temperature=1.0
    ):
        return self.run_ddpm_step(model, x, t, clip_denoised, denoised_fn, cond_fn, model_kwargs, temperature)


class _Respacing:
    """The process that visits only `use_timesteps` of a longer one, and gives the model their original numbers."""

    def __init__(self, use_timesteps, *, betas, **options):
        self.timestep_map, self.original_num_steps = sorted(use_timesteps), len(betas)
        signal = np.cumprod(1 - betas)[self.timestep_map]
        super().__init__(betas=1 - signal / np.concatenate([[1.0], signal[:-1]]), **options)

    def _wrap_model(self, model):
        def convert_timesteps(t):
            t = torch.tensor(self.timestep_map)[t]
            return t.float() * (1000 / self.original_num_steps) if self.rescale_timesteps else t

        return _WrappedModel(model, convert_timesteps)

    def _scale_timesteps(self, t):
        return t

    def call_model(self, model, *args):
        return super().call_model(self._wrap_model(model), *args)


def space_timesteps(total, counts):
    return np.linspace(0, total - 1, counts[0]).round().astype(int).tolist()


def make_library(name, variant):
    """The modules of the package `name`."""
    base = type("GaussianDiffusion", (variant,), {"__module__": __name__})
    spaced = type("SpacedDiffusion", (_Respacing, base), {"__module__": __name__})
    enums = {cls.__name__: cls for cls in (ModelMeanType, ModelVarType, LossType)}
    return SimpleNamespace(
        __name__=name,
        gaussian_diffusion=SimpleNamespace(GaussianDiffusion=base, **enums),
        respace=SimpleNamespace(SpacedDiffusion=spaced, space_timesteps=space_timesteps),
    )


LIBRARIES = {
    "fake-guided": make_library("guided_diffusion", _Guided),
    "fake-improved": make_library("improved_diffusion", _Improved),
    "fake-MAR": make_library("diffusion", _Mar),
}
# Every definition of a method, for a test to register as the original source.
METHODS = [
    function
    for cls in (_WrappedModel, _Process, _Guidable, _Guided, _Improved, _Mar, _Respacing)
    for function in vars(cls).values()
    if callable(function)
]
