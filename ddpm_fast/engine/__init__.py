"""The kernels as typed functions over any table. The public ops and the patched libraries both build on these."""

from ddpm_fast.backends.signatures import Draw
from ddpm_fast.checks import OperandError
from ddpm_fast.engine.chain import Chain
from ddpm_fast.engine.clipping import Clip, Threshold, get_clip_bounds, get_clip_options
from ddpm_fast.engine.dispatch import discard_noise
from ddpm_fast.engine.guidance import check_guidance
from ddpm_fast.engine.kernels import (
    KeptRegion,
    Likelihood,
    combine,
    density,
    edm_pair,
    error,
    kl,
    log_prob,
    mix,
    mix_pair,
    reparameterize,
    step,
    step_with_log_prob,
    vlb_loss,
)

__all__ = [
    "Chain",
    "Clip",
    "Draw",
    "KeptRegion",
    "Likelihood",
    "OperandError",
    "Threshold",
    "check_guidance",
    "combine",
    "density",
    "discard_noise",
    "edm_pair",
    "error",
    "get_clip_bounds",
    "get_clip_options",
    "kl",
    "log_prob",
    "mix",
    "mix_pair",
    "reparameterize",
    "step",
    "step_with_log_prob",
    "vlb_loss",
]
