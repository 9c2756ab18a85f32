"""Constants that a model creates on the CPU and uploads at every call, such as DiT's and MAR's frequencies."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddpm_fast.graphs.snapshot import get_tensor_bytes

_MOVES = (Tensor.to, Tensor.cuda, Tensor.type_as)


class ConstantUploadMode(TorchFunctionMode):
    """Uploads each constant once, and clones it on the device after that. The upload itself can't be captured.

    Unlike a dispatch mode, a function mode doesn't change matmul's choice of kernel.
    """

    def __init__(self, device: torch.device) -> None:
        self.upload_count = 0
        self._device = device
        self._uploaded: dict[Hashable, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func not in _MOVES or not args[0].is_cpu:
            return func(*args, **kwargs)
        source = args[0]
        signature = [(x.dtype, x.device) if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
        key = func, source.shape, source.stride(), get_tensor_bytes(source), *signature, *kwargs
        if key not in self._uploaded:
            result = func(*args, **kwargs)
            if result.device != self._device:
                return result
            self._uploaded[key] = result
        self.upload_count += 1
        return self._uploaded[key].clone()  # the model may write to it
