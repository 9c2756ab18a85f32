"""A dry run that stops before any op that can't be captured, since a failed capture is hard to undo."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ddpm_fast._torch import OpOverload, TorchDispatchMode, bind_arguments, get_storage_id, get_written_arguments
from ddpm_fast.graphs.conditions import GraphFallback
from ddpm_fast.graphs.snapshot import MAX_COMPARED_ELEMENTS

_MOVES = {"_to_copy", "to", "type_as"}
_COPIES = {*_MOVES, "copy_"}
_UNTAGGED_SYNCS = {"is_nonzero", "nonzero_numpy", "equal", "allclose"}

_lock = threading.RLock()  # a mode saves and restores flags that torch shares between threads


def execute_dry_run(
    function: Callable[[], object], device: torch.device, writable: Iterable[Tensor], host_inputs: Iterable[Tensor]
) -> tuple[list[UntypedStorage], int]:
    """Run `function`, and raise `GraphFallback` before an op that can't be captured or that has a side effect.

    It may write to `writable`, and may only view `host_inputs` and move them to `device`. Returns the storages that it
    read and didn't allocate, and how many other CPU tensors it moved to `device`.
    """
    mode = (_DynamoDryRunMode if "torch._dynamo" in sys.modules else _DryRunMode)(device, writable, host_inputs)
    with _lock, mode:
        function()
    return list(mode.read_storages.values()), mode.upload_count


class _DryRunMode(TorchDispatchMode):
    """A dispatch mode observes only its own thread, unlike the sync debug mode or a generator's state."""

    def __init__(self, device: torch.device, writable: Iterable[Tensor], host_inputs: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self._writable_storages = set(map(get_storage_id, writable))
        self._host_inputs = set(map(get_storage_id, host_inputs))
        self.read_storages: dict[int, UntypedStorage] = {}
        self.upload_count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would import it, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function runs as it does in an eager call

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        name, inputs = op.overloadpacket.__name__, _collect_tensors((*args, *kwargs.values()))
        if any(x.layout != torch.strided for x in inputs):
            raise GraphFallback(f"the model uses a sparse tensor, in {name}")
        if _is_synchronizing(op, name, args, kwargs) and any(x.device == self._device for x in inputs):
            raise GraphFallback(f"the model synchronizes with the GPU, in {name}")
        if torch.Tag.nondeterministic_seeded in op.tags and _is_random(bind_arguments(op, args, kwargs)):
            raise GraphFallback(f"the model draws random numbers, in {name}")
        if name == "lift_fresh":  # torch.tensor(...) allocates outside the dispatcher
            if inputs[0].device == self._device:
                raise GraphFallback("the model creates a GPU tensor from Python data: pass the timestep as a tensor")
            self._writable_storages.add(get_storage_id(inputs[0]))
        if any(get_storage_id(x) not in self._writable_storages for x in _get_written_tensors(op, name, args, kwargs)):
            raise GraphFallback(f"the model writes to an argument, a buffer or a weight, in {name}")
        for x in inputs:
            if get_storage_id(x) not in self._writable_storages:
                self.read_storages[get_storage_id(x)] = x.untyped_storage()
        result = op(*args, **kwargs)
        outputs = [x for x in _collect_tensors((result,)) if x.layout == torch.strided]
        self._writable_storages |= set(map(get_storage_id, outputs)).difference(self.read_storages)
        self._check_devices(name, inputs, outputs[0] if outputs else None)
        return result

    def _check_devices(self, name: str, inputs: list[Tensor], output: Tensor | None) -> None:
        off_device = [x for x in inputs if x.device != self._device]
        if output is not None and output.device != self._device and len(off_device) < len(inputs):
            raise GraphFallback(f"the model copies to {output.device}, in {name}")
        is_upload = output is not None and output.device == self._device
        for x in off_device:
            if get_storage_id(x) in self._host_inputs:
                is_view = output is not None and get_storage_id(output) == get_storage_id(x)
                if not is_view and not (is_upload and name in _COPIES):
                    raise GraphFallback(f"the model computes with a CPU argument, in {name}: pass it on the GPU")
            elif x.is_cpu and is_upload and name in _MOVES and x.numel() <= MAX_COMPARED_ELEMENTS:
                self.upload_count += 1
            elif not x.is_cpu or (is_upload and (x.ndim or name in _COPIES)):  # a CPU scalar is passed by value
                raise GraphFallback(f"the model uses a tensor on {x.device}, in {name}")


class _DynamoDryRunMode(_DryRunMode):
    __torch_dispatch__ = _DryRunMode.__torch_dispatch__

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True


def _collect_tensors(values: Iterable[object]) -> list[Tensor]:
    """An op's arguments and results nest one level deep at most."""
    sequences = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [item for sequence in sequences for item in sequence if isinstance(item, Tensor)]


def _is_synchronizing(op: OpOverload, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if name == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in _collect_tensors(args[1]))
    if torch.Tag.dynamic_output_shape in op.tags:
        arguments = bind_arguments(op, args, kwargs)
        return arguments.get("output_size") is None and arguments.get("num_classes", -1) == -1
    return torch.Tag.data_dependent_output in op.tags or name in _UNTAGGED_SYNCS


def _is_random(arguments: Mapping[str, Any]) -> bool:
    """Attention, dropout and recurrent layers are tagged as random even when their dropout is off."""
    flags = ("dropout_p", "dropout", "train", "training", *(("p",) if "train" in arguments else ()))
    return all(arguments[name] is None or arguments[name] for name in flags if name in arguments)


def _get_written_tensors(op: OpOverload, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    names = get_written_arguments(op)
    if not names and "_norm" not in name:
        return []
    arguments = bind_arguments(op, args, kwargs)
    if arguments.get("training") or arguments.get("use_input_stats"):  # their schemas don't declare these writes
        names = (*names, "running_mean", "running_var")
    return _collect_tensors(map(arguments.get, names))
