"""The same maths in float64 NumPy, as the papers write it. It shares no code with what it checks.

A `schedule` is anything with `betas` and `timesteps`, such as a `ddpm_fast.Schedule`. Nothing is
drawn here: ops take `noise`.
"""

from ddpm_fast.reference import layers
from ddpm_fast.reference.bound import (
    discretized_log_prob,
    gaussian_kl,
    gaussian_log_prob,
    gaussian_sample,
    hybrid_loss,
    mse_loss,
    prior_term,
    step_log_prob,
    vlb_term,
)
from ddpm_fast.reference.combination import combine
from ddpm_fast.reference.editing import inpaint, invert_ddim
from ddpm_fast.reference.flow import euler_step, flow_mse_loss, flow_timesteps, flow_training_pair
from ddpm_fast.reference.mhvae import bernoulli_log_prob, mhvae_elbo, mhvae_log_joint, mhvae_log_posterior, mhvae_sample
from ddpm_fast.reference.multistep import dpmpp_2m
from ddpm_fast.reference.sigma import edm_loss, edm_training_pair, karras_sigmas, sample_euler, sample_heun
from ddpm_fast.reference.steps import ddim_step, p_step, q_sample, q_step, training_pair

__all__ = [
    "bernoulli_log_prob",
    "combine",
    "ddim_step",
    "discretized_log_prob",
    "dpmpp_2m",
    "edm_loss",
    "edm_training_pair",
    "euler_step",
    "flow_mse_loss",
    "flow_timesteps",
    "flow_training_pair",
    "gaussian_kl",
    "gaussian_log_prob",
    "gaussian_sample",
    "hybrid_loss",
    "inpaint",
    "invert_ddim",
    "karras_sigmas",
    "layers",
    "mhvae_elbo",
    "mhvae_log_joint",
    "mhvae_log_posterior",
    "mhvae_sample",
    "mse_loss",
    "p_step",
    "prior_term",
    "q_sample",
    "q_step",
    "sample_euler",
    "sample_heun",
    "step_log_prob",
    "training_pair",
    "vlb_term",
]
