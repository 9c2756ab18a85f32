"""The device on which the tests run the layers' kernels."""

import pytest
import torch

from ddpm_fast import backends, layers
from tests import toolchain

DEVICES = [pytest.param("cuda:0", marks=pytest.mark.gpu)] if torch.cuda.is_available() else ["cpu"]


def activate_kernels(device, monkeypatch):
    """Force the Triton backend, and yield `device`."""
    if backends.get_unsupported_reason("triton", device):
        toolchain.report_missing_tool("triton")
    if device.type == "cpu":
        skip_repeated_interpreter_setup(monkeypatch)
    with backends.use_backend("triton"):
        assert layers.get_fallback_reason(torch.empty(0, device=device)) is None
        yield device


def skip_repeated_interpreter_setup(monkeypatch):
    """The interpreter patches `triton.language` again at each call of a device function, which dominates its time."""
    from triton.runtime import interpreter

    patch_language, patched_modules = interpreter._patch_lang, set()

    def patch_once_per_launch(function):
        if function.__name__.endswith("_kernel"):
            patched_modules.clear()
        elif function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once_per_launch)
