"""The cache key of a call: its arguments, and the scheduler's attributes and config entries, by value.

A tensor of two or more dimensions is data, and contributes only its shape, dtype and device. The values of a smaller
tensor on a GPU come from the scheduler's CPU copies, which avoids a sync. `_native.build_call_key` encodes the common
types, and calls `describe_other` for the rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from types import FunctionType

import numpy as np
import torch
from torch import Tensor

from ddpm_fast.integrations.adapters.adapter import LibraryObject
from ddpm_fast.integrations.patching.state import get_cached_array, get_state, is_base_tensor


def describe_other(scheduler: LibraryObject, value: object, synchronize: bool = False) -> bytes:
    """Without `synchronize`, a GPU tensor that has no CPU copy is described without its values."""
    if type(value) is torch.Generator:
        return b"generator"
    if isinstance(value, Tensor) and is_device_vector(value):
        content = read_bytes(scheduler, value, synchronize)
        return f"{value.dtype} {value.shape} {value.requires_grad} {content is None}:".encode() + (content or b"")
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return f"{type(value) is np.ndarray} {value.dtype.str} {value.shape}:".encode() + value.tobytes()
    if type(value) is FunctionType and is_pure(value):
        return repr((value.__code__.co_code, value.__code__.co_consts, value.__code__.co_argcount)).encode()
    if type(value) in (torch.Size, torch.dtype, int):
        return repr(value).encode()
    return b"opaque %d" % id(type(value))


def get_autocast_state() -> Hashable:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


def is_pure(function: FunctionType) -> bool:
    """Whether `function` can read nothing but its arguments, like SA-Solver's default `tau_func`."""
    code = function.__code__
    has_state = code.co_names or function.__closure__ or function.__defaults__ or function.__kwdefaults__
    return not has_state and all(isinstance(constant, (int, float, type(None))) for constant in code.co_consts)


def is_device_vector(x: object) -> bool:
    """Whether `x` is a scalar or a vector whose values can't be read without a sync."""
    return isinstance(x, Tensor) and is_base_tensor(x) and not (x.is_cpu or x.is_meta) and x.ndim < 2


def copy_arrays(scheduler: LibraryObject, names: Iterable[str] | None = None) -> None:
    """Update the CPU copies of the attributes `names`, by default of all. A missing or stale copy costs a sync."""
    attributes = vars(scheduler)
    for name in attributes.keys() if names is None else attributes.keys() & names:
        if is_device_vector(attributes[name]) and not attributes[name].requires_grad:
            get_cached_array(scheduler, name)


def read_bytes(scheduler: LibraryObject, tensor: Tensor, synchronize: bool = False) -> bytes | None:
    """The bytes of a copied array, or of a view into one. Any other tensor is read only with `synchronize`."""
    for cached in list(get_state(scheduler).cached_arrays.values()):
        if (content := cached.get_slice_bytes(tensor)) is not None and cached.matches(cached.array):
            return content
    if not synchronize:
        return None
    copy = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
    return copy.view(torch.uint8).numpy().tobytes()
