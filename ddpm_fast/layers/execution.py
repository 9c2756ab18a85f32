"""`Executable`: a launch plan with its allocations and its compiled kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ddpm_fast._torch import get_cuda_queries, increment_version
from ddpm_fast.layers.call import LayerCall, OutputSpec
from ddpm_fast.layers.launch import BoundLaunch, Plan, get_extent

Tensors = Sequence[Tensor | None]


def get_tensor_names(layer: type[LayerCall]) -> list[str]:
    return [name for name, annotation in layer.__annotations__.items() if annotation.startswith("Tensor")]


class Executable:
    """Runs every call that has the layout and the options of the call that it was built for. It holds no tensors."""

    @classmethod
    def build(cls, call: LayerCall, spec: OutputSpec, out: Tensor | None) -> Executable | None:
        """None if the output is empty, or if no kernel supports the layout."""
        layout = spec._replace(device=torch.device("meta")).allocate() if out is None else out
        plan = call.plan_launches(layout) if layout.numel() else None
        return None if plan is None else cls(call, plan, layout, spec.device)

    def __init__(self, call: LayerCall, plan: Plan, layout: Tensor, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.input_names = get_tensor_names(type(call))
        self.has_second_output = call.count_outputs() == 2
        self.names = [*self.input_names, "out", *["second_out"] * self.has_second_output, "workspace"]
        self.allocate_output = partial(
            torch.empty_strided, tuple(layout.shape), layout.stride(), dtype=layout.dtype, device=device
        )
        self.allocate_workspace = partial(torch.empty, plan.workspace_size, dtype=torch.float32, device=device)
        self.bound_launches: list[BoundLaunch] = []
        self.out_byte_count = get_extent(layout) * layout.itemsize
        # Per input: its index, its extent in bytes, and whether each of its elements matches one element of `out`.
        self.input_extents = [
            (index, get_extent(tensor) * tensor.itemsize, _get_layout(tensor) == _get_layout(layout))
            for index, tensor in enumerate(self.get_tensors(call))
            if tensor is not None
        ]
        if device.type == "cuda":
            queries = get_cuda_queries()
            self.get_current_device, self.get_current_stream = queries["current_device"], queries["current_stream"]

    def get_tensors(self, call: LayerCall) -> list[Tensor | None]:
        return [getattr(call, name) for name in self.input_names]

    def run(self, tensors: Tensors, out: Tensor | None, addresses: list[int | None] | None = None) -> list[Tensor]:
        """`addresses` are those of `tensors`, if the caller has them already. The list is consumed."""
        if addresses is None:
            addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        if out is None:
            results = [self.allocate_output()]
        elif self._overlaps_input(out.data_ptr(), addresses):
            return [out.copy_(self.run(tensors, None, addresses)[0])]
        else:
            results = [out]
            increment_version(results)
        addresses.append(results[0].data_ptr())
        if self.has_second_output:
            results.append(self.allocate_output())
            addresses.append(results[1].data_ptr())
        workspace = None
        if self.plan.workspace_size:
            workspace = self.allocate_workspace()
            addresses.append(workspace.data_ptr())
        if not self.bound_launches:
            self._run_jit([*tensors, *results, workspace])
        elif self.get_current_device() == self.device.index:
            self._run_bound(addresses)
        else:
            with torch.cuda.device(self.device.index):
                self._run_bound(addresses)
        return results

    def _run_bound(self, addresses: list[int | None]) -> None:
        stream = self.get_current_stream(self.device.index)
        for launch, handles, select_addresses, arguments in self.bound_launches:
            launch(stream, *handles, *select_addresses(addresses), *arguments)

    def _run_jit(self, tensors: Tensors) -> None:
        tensors_by_name = dict(zip(self.names, tensors, strict=True))
        with torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            kernels = [launch.run_jit(tensors_by_name) for launch in self.plan.launches]
        if self.device.type == "cuda" and None not in kernels:  # Triton's interpreter compiles nothing
            pairs = zip(self.plan.launches, kernels, strict=True)
            self.bound_launches = [launch.bind_compiled(kernel, self.names) for launch, kernel in pairs]

    def _overlaps_input(self, out_address: int, addresses: list[int | None]) -> bool:
        """Whether one program could write what another has yet to read. An exact alias is safe."""
        for index, byte_count, is_elementwise in self.input_extents:
            distance = out_address - (addresses[index] or 0)
            if -self.out_byte_count < distance < byte_count and (distance or not is_elementwise):
                return True
        return False


def _get_layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
