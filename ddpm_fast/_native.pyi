"""The native module: the call path that every fused backend shares, and the CPU backend."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpm_fast.backends.signatures import Call, Results

HAS_OPENMP: bool

def bind_torch(**objects: object) -> None:
    """Store references to the Python objects that `csrc/python/torch.h` lists."""

def get_signatures() -> list[dict[str, Any]]: ...
def try_fast_call(*fields_of_a_call: object) -> Results | None:
    """Run a `Call`. None, without side effects, if it is invalid or no launcher is registered for it."""

def is_traced_or_intercepted() -> bool:
    """`is_traced() or is_intercepted()`, without the torch.compile check, which callers must do first."""

def build_call_key(
    scheduler: object,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    names: dict[str, int],
    describe_other: Callable[[Any, object], bytes],
    /,
) -> tuple[bytes, list[Any]] | None:
    """A cache key, and the distinct lists, tensors and other objects in it. None if they exceed the size limits."""

class Trigger:
    """The event after which `ChangeDetector` reports an entry."""

    ALWAYS: Trigger
    DICT: Trigger  # a write to the dict
    REFERENTS: Trigger  # `gc.get_referents` returns other objects
    TYPE: Trigger  # an assignment to `__class__`
    TENSOR: Trigger  # a write to the address, shape, strides, dtype, device or `requires_grad`

class ChangeDetector:
    """It borrows its references: keep alive each watched object, and the type and the referents that it had."""

    def watch(self, index: int, obj: object, trigger: Trigger, /) -> None: ...
    def collect_modified(self, modified: set[int], /) -> None:
        """Add the index of each triggered entry. A write to a dict or a tensor is reported once."""

class Launcher:
    """A backend on one device. Without that device's default `generator`, torch draws all noise."""

    def __init__(
        self,
        backend: object,
        *,
        generator: torch.Generator | None = None,
        resident_blocks: int = 0,
        current_device: Callable[[], int] | None = None,
        current_stream: Callable[[int], int] | None = None,
        is_capturing: Callable[[], bool] | None = None,
    ) -> None: ...
    def launch(self, call: Call) -> Results | None:
        """`try_fast_call` on this launcher, ignoring autograd, tracers and modes."""

    def reserve(self, generator: object, count: int, dtype: torch.dtype) -> bytes | None:
        """Advance the generator by `count` values and return their reservation. None if torch must draw them."""

    def register(self, example: Tensor) -> None:
        """Make `try_fast_call` use this launcher for the example's device and dtype."""

def clear_launchers() -> None: ...
def are_arrays_unchanged(arrays: dict[str, Any], expected: list[tuple[str, Tensor, bytes]]) -> bool:
    """Whether each name still has that tensor: contiguous on the CPU, needing no gradient, and with those bytes."""

def has_memory(tensor: object) -> bool:
    """Whether it is a Tensor or Parameter, not a subclass, with memory that a kernel can address."""

def has_known_layout(generator: torch.Generator, seed: int, offset: int | None) -> bool: ...
def make_cpu_backend() -> object: ...
def make_triton_backend(prepare: Callable[..., Callable[..., None]]) -> object: ...
def select_abs_quantile(x: Tensor, top: int, weight: float, low: float, high: float) -> Tensor: ...
def get_instruction_set() -> str: ...
def list_instruction_sets() -> list[str]: ...
def use_instruction_set(name: str) -> None: ...
