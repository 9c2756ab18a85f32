"""Whether a fused block may read a submodule's parameters instead of calling it."""

from __future__ import annotations

from torch import Tensor, nn

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import LibraryModule

_NORMS = (
    "torch.nn.modules.normalization:LayerNorm",
    "torch.nn.modules.normalization:RMSNorm",
    "diffusers.models.normalization:FP32LayerNorm",
    "diffusers.models.normalization:RMSNorm",
)
NORM_FORWARDS = tuple(f"{name}.forward" for name in _NORMS)


def get_class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_rms_norm(norm: LibraryModule) -> bool:
    """For a norm that has passed `require_norms`."""
    return type(norm).__name__ == "RMSNorm"


def is_unmodified(module: LibraryModule, cls: type) -> bool:
    """Whether `module` is exactly a `cls`, with no hook, no replaced `forward` and no quantised or sharded weight."""
    attributes = module.__dict__
    if type(module) is not cls or attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]:
        return False
    weight = attributes["_parameters"].get("weight")
    if weight is not None and type(weight) is not nn.Parameter:
        return False
    # Pruning and weight normalization replace a parameter by an attribute.
    return "forward" not in attributes and "weight" not in attributes and attributes.get("bias") is None


def has_contiguous_weight(convolution: LibraryModule) -> bool:
    """False if the user has converted the model to channels-last, or if the module has no `weight`."""
    weight = getattr(convolution, "weight", None)
    return isinstance(weight, Tensor) and weight.is_contiguous()


def require_library_class(module: LibraryModule, class_name: str) -> None:
    """As `require_unmodified`, for a class of diffusers, which is named as "package.module:Class"."""
    cls = type(module)
    if get_class_name(cls) != class_name:
        raise FusionFallback(f"it has a {cls.__name__} where the fused code has a {class_name.partition(':')[2]}")
    require_unmodified(module, cls)


def require_unmodified(module: LibraryModule, cls: type) -> None:
    if not is_unmodified(module, cls):
        if type(module) is not cls:
            raise FusionFallback(f"it has a {type(module).__name__} where the fused code has a {cls.__name__}")
        raise FusionFallback(f"its {cls.__name__} has a hook, a replaced forward or a weight of a tensor subclass")


def require_norms(*norms: LibraryModule) -> None:
    """Each must be an unmodified LayerNorm or RMSNorm over the last dimension."""
    for norm in norms:
        cls = type(norm)
        if get_class_name(cls) not in _NORMS:
            raise FusionFallback(f"it has a {cls.__name__} where the fused code has a LayerNorm or an RMSNorm")
        require_unmodified(norm, cls)
        attributes = norm.__dict__
        if len(attributes.get("normalized_shape") or attributes.get("dim") or ()) > 1 or attributes["eps"] is None:
            raise FusionFallback(f"its {cls.__name__} has several normalised dimensions, or eps=None")


def require_no_extra_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    if args or kwargs:
        raise FusionFallback(f"it was called with extra arguments: {', '.join(kwargs) or 'positional'}")


def require_query_key_norms(*norms: LibraryModule) -> None:
    """Each must be an unmodified RMSNorm without a bias."""
    require_norms(*norms)
    for norm in norms:
        if not is_rms_norm(norm) or norm._parameters.get("bias") is not None:
            raise FusionFallback(f"its query or key norm is a {type(norm).__name__}, not an RMSNorm without a bias")


def require_tokens(*tensors: Tensor) -> None:
    """Each must be [B, S, C], with the same B."""
    for x in tensors:
        if x.ndim != 3 or x.shape[0] != tensors[0].shape[0]:
            raise FusionFallback("its inputs are not [batch, tokens, channels] with one batch size")


def require_known_options(options: dict[str, object], *names: str) -> None:
    """diffusers drops the options that a processor doesn't take, with a warning for all but those of IP-Adapter."""
    for name in options:
        if name not in names and name not in ("ip_adapter_masks", "ip_hidden_states"):
            raise FusionFallback(f"it was called with the attention option {name}")
