"""Every private name of torch's that the package uses. `csrc/python/generator.h` has the native code's.

On a torch newer than `NEWEST_TESTED_VERSION`, `_torch_fallback` replaces them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten

TORCH_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
NEWEST_TESTED_VERSION = (2, 16)  # that of .ci/requirements-newest.txt
# Why private APIs are off, or None. A feature that has no public fallback reports it as its fallback reason.
UNTESTED_VERSION_REASON = (
    "torch {}.{} is newer than the newest tested version, {}.{}".format(*TORCH_VERSION, *NEWEST_TESTED_VERSION)
    if TORCH_VERSION > NEWEST_TESTED_VERSION
    else None
)
# The device types whose ops all honor the copy-on-write flag. In torch 2.16 (c10/core/impl/COW.h) a flagged CUDA
# storage can't be read by a graph capture, and a write may move it. 2.13 is the last tested version without that.
COPY_ON_WRITE_DEVICE_TYPES = (
    () if UNTESTED_VERSION_REASON else ("cpu", "cuda") if TORCH_VERSION <= (2, 13) else ("cpu",)
)

if TYPE_CHECKING or not UNTESTED_VERSION_REASON:
    from torch._C import (
        _are_functorch_transforms_active,
        _get_dispatch_mode,
        _get_function_stack_at,
        _is_torch_function_mode_enabled,
        _is_tracing,
        _len_torch_dispatch_stack,
        _len_torch_function_stack,
        _TorchDispatchModeKey,
    )
    from torch._C._functorch import is_batchedtensor
    from torch._ops import OpOverload as OpOverload
    from torch.utils._device import DeviceContext

    _SYMBOLIC_MODES = (_TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE)

    is_any_autocast_enabled = torch._C._is_any_autocast_enabled
    increment_version = torch._C._increment_version
    count_dispatch_modes = _len_torch_dispatch_stack
    get_attention_priority = torch._C._get_sdp_priority_order
    addmm_activation = torch._addmm_activation  # cuBLASLt's bias and activation epilogue
    Pool = torch.cuda._POOL_HANDLE

    # For the native `is_traced_or_intercepted`. A kernel launched on raw pointers bypasses all of these.
    INTERCEPTION_QUERIES = {
        "interception_queries": (_is_tracing, _are_functorch_transforms_active, _len_torch_dispatch_stack),
        "forward_ad": forward_ad,
        "is_function_mode_enabled": _is_torch_function_mode_enabled,
    }


def call_below_autograd(op: Callable[..., Sequence[torch.Tensor]], *arguments: object) -> Sequence[torch.Tensor]:
    """Redispatch a registered op, which returns a sequence of tensors, from its autograd kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def get_cuda_queries() -> dict[str, Callable[..., Any]]:
    """The C getters of the current device, stream and capture status. Only a CUDA build of torch has them."""
    return {
        "current_device": torch._C._cuda_getDevice,
        "current_stream": torch._C._cuda_getCurrentRawStream,
        "is_capturing": torch._C._cuda_isCurrentStreamCapturing,
    }


def get_raw_stream(index: int) -> int:
    """The `cudaStream_t` of a GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream(index)


def get_bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the work for torch.func, which takes longer than a small kernel."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def is_traced() -> bool:
    """Under torch.compile, export, jit.trace, a torch.func transform or forward-mode AD."""
    return is_compiling() or _is_tracing() or _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Under a dispatch or function mode, other than the one that sets the default device."""
    if _is_torch_function_mode_enabled() and (
        _len_torch_function_stack() > 1 or not isinstance(_get_function_stack_at(0), DeviceContext)
    ):
        return True
    return _len_torch_dispatch_stack() > 0


def is_symbolic() -> bool:
    """Under a dispatch mode in which a tensor has no value, or one that won't be its value when the graph runs."""
    return any(_get_dispatch_mode(key) for key in _SYMBOLIC_MODES)


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph records the current stream."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


_Function = TypeVar("_Function", bound=Callable[..., object])


def assume_constant_result(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def has_no_value(tensor: torch.Tensor) -> bool:
    """Under jit.trace, vmap, make_fx or fake tensors, where `item()` would fail or be baked into a graph."""
    if _is_tracing() or is_batchedtensor(tensor):
        return True
    return _len_torch_dispatch_stack() > 0 and is_symbolic()


def get_version(tensor: torch.Tensor) -> int | None:
    """The version counter that the tensor shares with its views. None for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def make_copy_on_write(tensor: torch.Tensor) -> bool:
    """Flag the memory, if its allocator allows. The clone is dropped, so a write clears the flag and copies nothing."""
    if tensor.device.type not in COPY_ON_WRITE_DEVICE_TYPES:
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return is_copy_on_write(tensor)


# For graphs.


def start_allocating_to_pool(device: torch.device, pool: Pool) -> None:
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)


def stop_allocating_to_pool(device: torch.device, pool: Pool) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: Pool) -> None:
    torch._C._cuda_releasePool(device.index, pool)


@cache
def get_cublas_workspace_clearer() -> Callable[[int], None] | None:
    """`at::cuda::clearCublasWorkspacesForStream`, which torch has from 2.12 on, but doesn't bind."""
    symbol = "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st"
    try:  # a CUDA build has loaded the library, so its name is enough
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)((symbol, ctypes.CDLL("libtorch_cuda.so")))
    except (OSError, AttributeError):
        return None


def get_storage_id(tensor: torch.Tensor) -> int:
    """The address of the storage's C++ object. `id(storage)` is unreliable: its Python object is created on demand."""
    return int(tensor.untyped_storage()._cdata)


def get_global_forward_hooks() -> tuple[object, ...]:
    module = torch.nn.modules.module
    return module._global_forward_pre_hooks, module._global_forward_hooks


def is_compiled(obj: object) -> bool:
    """Whether a module or a function came from `torch.compile`, or has had its `compile` called."""
    attributes = vars(obj)
    if isinstance(obj, torch.nn.Module):
        return attributes.get("_compiled_call_impl") is not None or "_orig_mod" in obj._modules
    return "_torchdynamo_orig_callable" in attributes and not attributes.get("_torchdynamo_disable")


def bind_arguments(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults that the dispatcher leaves out."""
    defaults = {item.name: item.default_value for item in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@cache
def get_written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(item.name for item in op._schema.arguments if item.alias_info and item.alias_info.is_write)


if not TYPE_CHECKING and UNTESTED_VERSION_REASON:
    from ddpm_fast._torch_fallback import *  # noqa: F403

    OpOverload = Pool = get_attention_priority = None  # only graphs use these, and graphs are disabled
    addmm_activation = None
