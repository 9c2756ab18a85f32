"""What an adapter declares: the library class that it supports, and the methods that it replaces."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ddpm_fast.engine import Chain, Clip
from ddpm_fast.integrations.adapters.process import ForwardProcess
from ddpm_fast.integrations.patching.wrapping import Function

# An object of a library that is never imported here. Its attributes are whatever the installed release gives it.
LibraryObject = Any
ChainClip = Clip | Literal["default"]


class FusionFallback(Exception):
    """Raised, before anything has changed, to make a call run the library's own method."""


@dataclass(frozen=True)
class MethodSpec:
    name: str
    fused: tuple[Function, ...]  # the first with the original method's parameters, or with *args, is used
    bypasses: tuple[str, ...] = ()  # the methods that the original calls and the fused one doesn't
    helpers: tuple[str, ...] = ()  # likewise, the functions of the library's module
    draws: bool = False  # the original may call torch.randn or torch.randn_like
    calls_model: bool = False  # so an OperandError can't fall back, which would run the model twice


@dataclass(frozen=True, kw_only=True)
class LibraryAdapter:
    """One class of one library, with its subclasses."""

    library: str
    module: str  # a regular expression
    class_name: str
    methods: tuple[MethodSpec, ...]  # a class need not have them all
    get_process: Callable[[LibraryObject], ForwardProcess] | None = None  # None if it isn't defined by betas
    samplers: Mapping[str, str] = field(default_factory=dict)  # the method's name for each sampler
    build_chain: Callable[[LibraryObject, str, float, ChainClip], Chain] | None = None  # from the sampler, eta and clip
    min_version: tuple[int, ...] = ()  # earlier releases have other conventions
    is_original: Callable[[type, type, str], bool] | None = None  # (cls, base, name); by default `guard.is_inherited`
    get_default_sampler: Callable[[LibraryObject], str] | None = None  # if not the first of `samplers`
    after_set_timesteps: Callable[[LibraryObject], None] | None = None

    def find_base_class(self, cls: type) -> type | None:
        """The library's class among the ancestors of `cls`."""
        found = [c for c in cls.__mro__ if c.__name__ == self.class_name and re.fullmatch(self.module, c.__module__)]
        return found[-1] if found else None

    def check_version(self, cls: type) -> None:
        package = (self.find_base_class(cls) or cls).__module__.partition(".")[0]
        version = getattr(sys.modules.get(f"{package}.version") or sys.modules.get(package), "__version__", "")
        release = re.match(r"(\d+)\.(\d+)", version) if self.min_version else None
        if release and tuple(map(int, release.groups())) < self.min_version:
            required = ".".join(map(str, self.min_version))
            raise TypeError(f"ddpm_fast supports {self.library} {required} and later, but this is {version}")
