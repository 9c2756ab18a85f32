"""What a model family's file declares: a diffusers class, and the function that replaces its `forward`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddpm_fast.integrations.patching.wrapping import Function

# An instance of a diffusers class. Its attributes are those of the installed release.
LibraryModule = Any
RandomTensorFactory = Callable[..., Tensor]  # takes the sizes
Example = tuple[LibraryModule, dict[str, Any]]  # a small module on the meta device, and the arguments of one call


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """Classes and functions are named as "package.module:qualified.name", so that diffusers need not be installed."""

    class_name: str
    # Has the parameters of the library's `forward`. It may raise `FusionFallback` only before it calls any submodule.
    forward: Function
    make_examples: Callable[[type, RandomTensorFactory], Iterable[Example]]  # the inputs of the self-test
    processor_name: str | None = None  # of an attention module, which has one fusion per processor class
    bypasses: tuple[str, ...] = ()  # the functions that the library's `forward` calls and the fused one doesn't
    ignores: tuple[str, ...] = ()  # attributes that the library reads only in configurations that fall back
