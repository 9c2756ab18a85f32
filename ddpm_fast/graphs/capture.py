"""Capturing a computation as a CUDA graph."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from ddpm_fast.graphs import cuda
from ddpm_fast.graphs.arguments import CallArguments
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.graphs.conditions import GraphFallback
from ddpm_fast.graphs.dry_run import execute_dry_run
from ddpm_fast.graphs.uploads import ConstantUploadMode
from ddpm_fast.tables.captured import collect_captured


class CapturedGraph:
    """A CUDA graph, with every tensor that it reads: a stale one gives an old result, but never reads freed memory.

    The constructor runs the computation's Python twice, or three times if it uploads constants, and reverts its writes.
    """

    def __init__(self, computation: Computation) -> None:
        computation.load_inputs()
        device, host_inputs = computation.device, computation.current_arguments.host_tensors
        with computation.revert_writes():
            function = computation.run_eager if host_inputs else computation.compute
            self._storages, upload_count = execute_dry_run(function, device, computation.writes, host_inputs)
        self._uploads = ConstantUploadMode(device)
        with ExitStack() as stack:
            if upload_count:
                stack.enter_context(self._uploads)
                with computation.revert_writes():
                    computation.compute()
                if self._uploads.upload_count < upload_count:
                    raise GraphFallback("the model moves a CPU tensor to the GPU other than with to, cuda or type_as")
            # Keep autocast's cached casts out of the graph, and the graph's casts out of later calls. Disabling the
            # cache isn't enough: an autocast that was constructed earlier enables it again.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            stack.callback(torch.clear_autocast_cache)
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            self._tables = stack.enter_context(collect_captured())
            self.replay, result = cuda.capture(computation.compute, device)
        self.outputs = CallArguments(result, device)  # every replay overwrites them
        if self.outputs.objects or self.outputs.host_tensors:
            type_name = type(self.outputs.objects[0]).__name__ if self.outputs.objects else "CPU tensor"
            raise GraphFallback(f"the model returns a {type_name}, which a replay can't recreate")

    def clone_result(self) -> object:
        return self.outputs.replace_tensors([tensor.clone() for tensor in self.outputs.tensors])
