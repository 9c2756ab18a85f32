"""What each kernel reads and writes, from `csrc/math/signatures.h`, and a call of one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ddpm_fast._native as _native
from ddpm_fast.tables.table import AnyTable

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # those that have kernels, by their native codes

Generators = torch.Generator | list[torch.Generator] | tuple[torch.Generator, ...] | None
Reservation = bytes  # a reserved range of a generator's stream, which a kernel can draw later or repeatedly
# A request for drawn noise: its source, and its dtype if that isn't the one that the inputs promote to.
Draw = tuple[Generators | Reservation, torch.dtype | None]

Scalar = float | Tensor  # one for the whole call, or one per sample
# False to skip it; True for the dtype that the inputs promote to; another dtype; or a tensor to write into.
Output = bool | torch.dtype | Tensor
Results = tuple[Any, ...]  # the outputs and then the sums, each a tensor, or None if it wasn't requested
QuantileSelector = Callable[[Tensor, int, float, float, float], Tensor]  # see `torch_backend.select_abs_quantile`


@dataclass(frozen=True, eq=False)
class Kernel:
    """An elementwise pass over tensors of one shape, with optional sums per sample."""

    name: str  # of its formula, and under `torch.ops.ddpm_fast`
    index: int  # in the native `signature::All`
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sums: tuple[str, ...]
    scalars: tuple[str, ...]
    required: frozenset[str]  # of the inputs
    varying: tuple[str, ...]  # the scalars that may be given per sample
    row_width: int  # zero without a table
    noise: int | None  # the input that may be drawn
    halved: int | None  # the input that may have twice the channels, with a learned variance in the upper half
    linear: bool  # the backward needs none of the inputs
    is_backward: bool
    backward: Kernel | None  # None: torch differentiates the formula


class Call(NamedTuple):
    """The arguments of a kernel, each tuple in the order of its signature."""

    kernel: Kernel
    inputs: tuple[Any, ...]  # tensors, with None for an absent one
    table: AnyTable | None
    t: Any  # a number or a tensor, once it has been checked
    scalars: tuple[Scalar, ...]
    outputs: tuple[Output, ...]  # then the sums
    learned: bool = False  # whether the halved input has both halves
    draw: Draw | None = None

    @property
    def like(self) -> Tensor:
        """The first input, which sets the shape and the device."""
        present: list[Tensor] = [x for x in self.inputs if x is not None]
        return present[0]

    @property
    def dtype(self) -> torch.dtype:
        """The one that the inputs promote to."""
        dtype = self.like.dtype
        for x in self.inputs:
            dtype = dtype if x is None else torch.promote_types(dtype, x.dtype)
        return dtype

    def replace_noise(self, noise: Tensor) -> Call:
        """The same call, with `noise` given rather than drawn."""
        inputs = tuple([noise if slot == self.kernel.noise else x for slot, x in enumerate(self.inputs)])
        return Call(self.kernel, inputs, self.table, self.t, self.scalars, self.outputs, self.learned)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that tables, arithmetic and sums have for data of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def _build_kernel(index: int, backward: Kernel | None = None) -> Kernel:
    signature = _SIGNATURES[index]
    inputs, outputs, sums, scalars = (
        tuple(signature[group].replace(",", " ").split()) for group in ("inputs", "outputs", "sums", "scalars")
    )
    if signature["backward"]:
        gradients = [tuple(f"grad_{name}" for name in names) for names in (inputs, outputs, sums)]
        inputs, outputs, sums, scalars = inputs + gradients[1], gradients[0], (), scalars + gradients[2]
    return Kernel(
        name=signature["name"] + "_backward" * signature["backward"],
        index=index,
        inputs=inputs,
        outputs=outputs,
        sums=sums,
        scalars=scalars,
        required=frozenset(name for slot, name in enumerate(inputs) if signature["required"] >> slot & 1),
        varying=tuple(name for slot, name in enumerate(scalars) if signature["varying"] >> slot & 1),
        row_width=signature["row_width"],
        noise=None if signature["noise"] < 0 else signature["noise"],
        halved=None if signature["halved"] < 0 else signature["halved"],
        linear=signature["linear"],
        is_backward=signature["backward"],
        backward=backward,
    )


_SIGNATURES = _native.get_signatures()
_BACKWARD_KERNELS = {
    signature["name"]: _build_kernel(index) for index, signature in enumerate(_SIGNATURES) if signature["backward"]
}
FORWARD_KERNELS = {
    signature["name"]: _build_kernel(index, _BACKWARD_KERNELS.get(signature["name"]))
    for index, signature in enumerate(_SIGNATURES)
    if not signature["backward"]
}
ALL_KERNELS = tuple(sorted((*FORWARD_KERNELS.values(), *_BACKWARD_KERNELS.values()), key=lambda kernel: kernel.index))

FILL = FORWARD_KERNELS["fill"]
MIX = FORWARD_KERNELS["mix"]
STEP = FORWARD_KERNELS["step"]
STEP_WITH_LOG_PROB = FORWARD_KERNELS["step_with_log_prob"]
LOG_PROB = FORWARD_KERNELS["log_prob"]
MASKED_STEP = FORWARD_KERNELS["masked_step"]
MASKED_COMBINE = FORWARD_KERNELS["masked_combine"]
EDM_PAIR = FORWARD_KERNELS["edm_pair"]
MOMENT = FORWARD_KERNELS["moment"]
COMBINE = FORWARD_KERNELS["combine"]
VLB_LOSS = FORWARD_KERNELS["vlb_loss"]
ERROR = FORWARD_KERNELS["error"]
DENSITY = FORWARD_KERNELS["density"]
KL = FORWARD_KERNELS["kl"]
REPARAMETERIZE = FORWARD_KERNELS["reparameterize"]
