"""Fused Triton, CUDA and CPU kernels for diffusion models."""

from ddpm_fast import layers, reference, serialization
from ddpm_fast.backends import set_backend, use_backend
from ddpm_fast.bench.comparison import benchmark
from ddpm_fast.elbo.ddpm import prior_term, step_log_prob, vlb_term
from ddpm_fast.elbo.estimate import ChainBound, chain_bound
from ddpm_fast.elbo.gaussian import discretized_log_prob, gaussian_kl, gaussian_log_prob, gaussian_sample
from ddpm_fast.elbo.mhvae import MHVAE, Bound
from ddpm_fast.engine import Threshold
from ddpm_fast.integrations.patching.api import patch, report, unpatch
from ddpm_fast.integrations.patching.graph_patch import free_graphs
from ddpm_fast.losses import hybrid_loss, mse_loss
from ddpm_fast.ops import ddim_step, p_step, q_sample, q_step, training_pair
from ddpm_fast.sampling.inversion import invert
from ddpm_fast.sampling.loop import sample
from ddpm_fast.schedules.edm import EDM
from ddpm_fast.schedules.flow import Flow, euler_step
from ddpm_fast.schedules.schedule import Schedule
from ddpm_fast.schedules.sigma import SigmaSchedule
from ddpm_fast.tables.table import TimestepError

__version__ = "0.3.0"

__all__ = [
    "EDM",
    "MHVAE",
    "Bound",
    "ChainBound",
    "Flow",
    "Schedule",
    "SigmaSchedule",
    "Threshold",
    "TimestepError",
    "benchmark",
    "chain_bound",
    "ddim_step",
    "discretized_log_prob",
    "euler_step",
    "free_graphs",
    "gaussian_kl",
    "gaussian_log_prob",
    "gaussian_sample",
    "hybrid_loss",
    "invert",
    "layers",
    "mse_loss",
    "p_step",
    "patch",
    "prior_term",
    "q_sample",
    "q_step",
    "reference",
    "report",
    "sample",
    "set_backend",
    "step_log_prob",
    "training_pair",
    "unpatch",
    "use_backend",
    "vlb_term",
]

serialization.register_pickle_names()
