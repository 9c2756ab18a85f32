"""Backend selection: which backend runs the kernels for each device and dtype, and why."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

import ddpm_fast._native as _native
from ddpm_fast._torch import is_capturing
from ddpm_fast.backends import self_test, torch_backend
from ddpm_fast.backends.signatures import DTYPES, QuantileSelector
from ddpm_fast.checks import check_choice
from ddpm_fast.isolation import run_isolated

BACKEND_MODULES = {"cuda": "cuda", "triton": "triton_backend", "cpu": "cpu"}
PREFERENCE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
MAX_SELECTION_LENGTH = 2**30  # the kernels count in 32 bits


class Backend(Protocol):
    """The interface of a kernel backend's module. The `torch` backend has no kernels, and so no launcher."""

    def get_unsupported_reason(self, device: torch.device) -> str | None:
        """Why the backend doesn't support `device`, or None."""

    def make_launcher(self, device: torch.device, *, draws: bool) -> _native.Launcher:
        """With `draws`, the kernels generate the noise wherever they can reproduce torch's stream."""

    def select_abs_quantile(self, x: Tensor, top: int, weight: float, low: float, high: float) -> Tensor:
        """`torch_backend.select_abs_quantile`, for contiguous float32 samples up to `MAX_SELECTION_LENGTH` long."""


@dataclass(frozen=True)
class BackendChoice:
    """The backend that passed the self-test for one device and dtype."""

    name: str
    launcher: _native.Launcher | None = None
    fuses_noise: bool = False
    notes: tuple[str, ...] = ()  # why preferred backends or fused noise were rejected


_forced_backend: str | None = None
_choices: dict[tuple[torch.device, torch.dtype], BackendChoice] = {}
_quantile_selectors: dict[torch.device, QuantileSelector] = {}


def set_backend(name: str | None) -> None:
    """Force a backend for the whole process, on the devices that it is made for.

    `name` is "cuda", "triton", "cpu" or "torch"; None restores automatic selection. If the forced backend fails its
    self-test, the first call that uses it raises `RuntimeError`.
    """
    global _forced_backend
    if name is not None:
        check_choice("backend", name, (*BACKEND_MODULES, "torch"))
    _forced_backend = name
    _choices.clear()
    _quantile_selectors.clear()
    _native.clear_launchers()


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """`set_backend` as a context manager. It affects all threads, and restores the previous setting on exit."""
    previous = _forced_backend
    set_backend(name)
    try:
        yield
    finally:
        set_backend(previous)


def choose_backend(device: torch.device, dtype: torch.dtype) -> BackendChoice:
    choice = _choices.get((device, dtype))
    if choice is None:
        if is_capturing(device):  # the self-test synchronizes, which a graph capture forbids
            return BackendChoice("torch")
        choice = _choices[device, dtype] = _resolve_backend(device, dtype)
    return choice


def get_quantile_selector(device: torch.device) -> QuantileSelector:
    """The float32 backend's quantile kernel if it passes its self-test, else torch's. Tested on first use."""
    select = _quantile_selectors.get(device)
    if select is None:
        if is_capturing(device):
            return torch_backend.select_abs_quantile
        select = _quantile_selectors[device] = _resolve_quantile_selector(
            choose_backend(device, torch.float32).name, device
        )
    return select


def get_unsupported_reason(name: str, device: torch.device) -> str | None:
    """Why backend `name` doesn't support `device`, or None. It launches no kernel."""
    try:
        return None if name == "torch" else load_backend(name).get_unsupported_reason(device)
    except ModuleNotFoundError as error:
        return "this install has no CUDA module" if name == "cuda" else f"{error.name} is not installed"
    except ImportError as error:
        return f"import failed: {error}"


def load_backend(name: str) -> Backend:
    return cast(Backend, import_module(f"ddpm_fast.backends.{BACKEND_MODULES[name]}"))


def _resolve_backend(device: torch.device, dtype: torch.dtype) -> BackendChoice:
    candidates: tuple[str, ...] = PREFERENCE.get(device.type, ()) if dtype in DTYPES else ()
    notes = [] if candidates else [f"there are no kernels for {dtype} on {device.type}"]
    is_interpreted = _forced_backend == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    forced = _forced_backend if _forced_backend in candidates or (is_interpreted and candidates) else None
    if _forced_backend == "torch":
        candidates, notes = (), ["forced"]
    for name in (forced,) if forced else candidates:
        choice = _try_backend(name, device, dtype, notes)
        if choice is not None:
            return choice
        if forced:
            raise RuntimeError(f"forced backend {name!r} doesn't support {dtype} on {device}: {notes[-1]}")
    return BackendChoice("torch", notes=tuple(notes))


def _try_backend(name: str, device: torch.device, dtype: torch.dtype, notes: list[str]) -> BackendChoice | None:
    # The self-test runs in another thread. Imports stay in this one, which may hold an import lock.
    error_message = get_unsupported_reason(name, device)
    if error_message is None:
        try:
            given_noise_launcher, noise_launcher = (
                load_backend(name).make_launcher(device, draws=draws) for draws in (False, True)
            )
            error_message = run_isolated(lambda: self_test.find_arithmetic_error(given_noise_launcher, device, dtype))
            noise_error = error_message or run_isolated(
                lambda: self_test.find_noise_error(noise_launcher, device, dtype)
            )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no compiler for Triton's launcher, a driver that is too old, ...
            error_message = f"the step self-test raised {type(error).__name__}: {error}"
    if error_message is not None:
        notes.append(f"not {name}: {error_message}")
        return None
    if noise_error is not None:
        notes.append(f"torch.randn draws the noise: {noise_error}")
    launcher = noise_launcher if noise_error is None else given_noise_launcher
    launcher.register(run_isolated(lambda: torch.empty(1, dtype=dtype, device=device)))
    return BackendChoice(name, launcher, fuses_noise=noise_error is None, notes=tuple(notes))


def _resolve_quantile_selector(name: str, device: torch.device) -> QuantileSelector:
    if name == "torch":
        return torch_backend.select_abs_quantile
    select = load_backend(name).select_abs_quantile
    try:
        error_message = run_isolated(lambda: self_test.find_quantile_error(select, device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        error_message = f"the quantile self-test raised {type(error).__name__}: {error}"
    if error_message is not None and name == _forced_backend:
        raise RuntimeError(f"forced backend {name!r} failed on {device}: {error_message}")
    return select if error_message is None else torch_backend.select_abs_quantile


set_backend(os.environ.get("DDPM_FAST_BACKEND") or None)
