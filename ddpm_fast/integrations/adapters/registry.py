"""Finding the adapter for a class, and reading an object's chain or forward process through it."""

from __future__ import annotations

from ddpm_fast.checks import check_choice, check_finite
from ddpm_fast.engine import Chain
from ddpm_fast.integrations.adapters import diffusers, guided_diffusion, lucidrains, monai, traced_schedulers
from ddpm_fast.integrations.adapters.adapter import ChainClip, FusionFallback, LibraryAdapter
from ddpm_fast.integrations.adapters.process import ForwardProcess
from ddpm_fast.integrations.patching.dispatch import DispatchDecision
from ddpm_fast.integrations.patching.guard import find_instance_override

# The first that matches a class is used.
ADAPTERS = (
    *diffusers.ADAPTERS,
    guided_diffusion.ADAPTER,
    *lucidrains.ADAPTERS,
    *monai.ADAPTERS,
    traced_schedulers.ADAPTER,
)
_CLASS_NAMES = "; ".join(f"{adapter.class_name} of {adapter.library}" for adapter in ADAPTERS)
SUPPORTED_CLASSES = f"The supported classes, with their subclasses, are {_CLASS_NAMES}."


class UnsupportedChainError(ValueError):
    """The object's class has a chain, but this object may not compute what the library does."""


def find_adapter(cls: type) -> LibraryAdapter | None:
    return next((adapter for adapter in ADAPTERS if adapter.find_base_class(cls)), None)


def get_chain(obj: object, sampler: str | None = None, eta: float = 0.0, clip: ChainClip = "default") -> Chain:
    """The chain that a library's object, patched or not, would now sample.

    `sampler` is None for the object's default. `clip` applies to the libraries that take it per call.
    """
    name, adapter = type(obj).__name__, find_adapter(type(obj))
    if adapter is None or adapter.build_chain is None:
        raise TypeError(f"can't sample with a {name}. {SUPPORTED_CLASSES}")
    eta = check_finite("eta", eta, low=0)
    if sampler is None:
        sampler = adapter.get_default_sampler(obj) if adapter.get_default_sampler else next(iter(adapter.samplers))
    if sampler not in adapter.samplers:
        check_choice("sampler", sampler, ("ddpm", "ddim", "euler"))
        raise ValueError(f"sampler={sampler!r} contradicts the {name}, which takes {list(adapter.samplers)}")
    if eta and sampler != "ddim":
        raise ValueError(f"eta={eta} is for DDIM, but this {name} would sample with {sampler!r}")
    adapter.check_version(type(obj))
    method = next(item for item in adapter.methods if item.name == adapter.samplers[sampler])
    reason = DispatchDecision(type(obj), adapter, method).fallback_reason
    if not (reason := reason or find_instance_override(obj, (method.name, *method.bypasses))):
        try:
            return adapter.build_chain(obj, sampler, eta, clip)
        except FusionFallback as fallback:
            reason = str(fallback)
    raise UnsupportedChainError(f"can't sample with this {name}: {reason}")


def get_process(obj: object) -> ForwardProcess:
    """The betas, current timesteps and final ᾱ of a library's object, patched or not."""
    if (adapter := find_adapter(type(obj))) is None:
        raise TypeError(f"can't read a schedule from a {type(obj).__name__}. {SUPPORTED_CLASSES}")
    if adapter.get_process is None:
        raise TypeError(f"this {type(obj).__name__} isn't defined by betas, so it has no Schedule")
    return adapter.get_process(obj)
