"""A host copy of one of a library's arrays, with a check of whether it is stale."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddpm_fast._native import are_arrays_unchanged
from ddpm_fast._torch import get_version, is_capturing, is_copy_on_write, make_copy_on_write

Array = Tensor | NDArray[Any]

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_epochs: weakref.WeakKeyDictionary[torch.UntypedStorage, _WriteEpoch] = weakref.WeakKeyDictionary()


class CachedArray:
    """`matches(array)` says whether `array` is the one that was copied, and still has those `values`.

    In host memory the bytes are compared, which detects every edit. On a GPU that would be a sync, so
    the storage's copy-on-write flag is checked instead.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self.values = (
            array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else torch.from_numpy(array.copy())
        )
        self.content = content = _get_bit_view(self.values).tobytes()
        self.key: Hashable = (self.values.dtype, self.values.shape, content)
        self.native_entry: tuple[Tensor, bytes] | None = None  # an entry for `are_arrays_unchanged`
        self.matches: Callable[[Any], bool]
        if not isinstance(array, Tensor):
            self.matches = _make_numpy_check(array)
        elif not is_in_host_memory(array):
            self.matches = _make_device_check(array)
        elif array.is_contiguous():
            self.native_entry, expected = (array, content), [("", array, content)]
            self.matches = lambda array: are_arrays_unchanged({"": array}, expected)
        else:
            self.matches = _make_strided_check(array)

    def get_element(self, view: Tensor) -> int | float | None:
        """The copied value of a one-element view into the array. None for any other tensor."""
        index = self.find_index(view)
        return None if index is None else self.numbers[index]

    def get_slice_bytes(self, view: Tensor) -> bytes | None:
        """The copied bytes of a scalar or a slice of the array. None for any other tensor."""
        index = self.find_index(view)
        return None if index is None else self.content[index * view.itemsize :][: view.nbytes]

    @cached_property
    def numbers(self) -> list[int | float]:
        return self.values.flatten().tolist()

    def find_index(self, view: Tensor) -> int | None:
        """The view's first index, from the storage offsets: taking an address would clear the copy-on-write flag."""
        array = self.array
        if not isinstance(array, Tensor) or array.ndim > 1 or array.dtype is not view.dtype or 0 in array.stride():
            return None
        stride = array.stride(0) if array.ndim else 1
        index, remainder = divmod(int(view.storage_offset() - array.storage_offset()), stride)
        count = view.numel()
        if (
            array.untyped_storage() is not view.untyped_storage()
            or remainder
            or (count > 1 and view.stride(0) != stride)
        ):
            return None
        return index if 0 <= index <= self.values.numel() - count else None


def is_in_host_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _get_bit_view(tensor: Tensor) -> NDArray[Any]:
    """The tensor's own memory. NumPy has no bfloat16, and `Tensor.numpy` would forbid a later `resize_`."""
    return np.from_dlpack(tensor.detach().view(_BITS[tensor.itemsize]))


def _make_byte_check(memory: NDArray[Any]) -> Callable[[], bool]:
    content = memory.tobytes()
    if memory.flags.c_contiguous:
        return partial(content.startswith, memory.data)  # a memcmp, with no copy
    return lambda: memory.tobytes() == content


def _make_numpy_check(source: NDArray[Any]) -> Callable[[object], bool]:
    is_unchanged = _make_byte_check(source)
    return lambda array: array is source and is_unchanged()


def _make_strided_check(source: Tensor) -> Callable[[object], bool]:
    def get_layout() -> tuple[object, ...]:
        return source.data_ptr(), source.shape, source.stride(), source.requires_grad

    layout, is_unchanged = (*get_layout()[:-1], False), _make_byte_check(_get_bit_view(source))
    # The layout is compared first, since a resize frees the memory that `is_unchanged` reads.
    return lambda array: array is source and get_layout() == layout and is_unchanged()


def _make_device_check(source: Tensor) -> Callable[[object], bool]:
    storage, offset, shape, stride = source.untyped_storage(), source.storage_offset(), source.shape, source.stride()
    dtype, version, epoch = source.dtype, get_version(source), _start_write_epoch(source)
    return lambda array: (
        array is source
        and source.untyped_storage() is storage
        and source.storage_offset() == offset
        and source.shape == shape
        and source.stride() == stride
        and source.dtype is dtype
        and not source.requires_grad
        and get_version(source) == version
        # Taking the address clears the flag too, and a capture can't sync to tell that from a write.
        and ((not epoch.has_ended and is_copy_on_write(source)) or is_capturing(source.device))
    )


@dataclass
class _WriteEpoch:
    """An interval without writes to a storage. Its `CachedArray`s share one, since each sets the flag again."""

    has_ended: bool = False


def _start_write_epoch(tensor: Tensor) -> _WriteEpoch:
    """A write through `.data` doesn't change the version counter, but any write clears the copy-on-write flag."""
    storage = tensor.untyped_storage()
    if not is_copy_on_write(tensor):
        _epochs.pop(storage, _WriteEpoch()).has_ended = True
        if not make_copy_on_write(tensor):
            return _WriteEpoch(has_ended=True)
    return _epochs.setdefault(storage, _WriteEpoch())
