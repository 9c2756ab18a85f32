"""Launches the layers' kernels into the fake CUDA driver, through Triton's JIT and then through the cached launch."""

import json
import sys
from unittest import mock

import torch

from ddpm_fast.layers.call import LAYERS
from ddpm_fast.layers.execution import Executable
from tests.backends import launch_triton


def record_launches(layer):
    call = layer.make_example(lambda *shape: torch.zeros(shape, dtype=torch.bfloat16))
    executable = Executable.build(call, call.check_arguments(), out=None)
    executable.device = torch.device("cuda", 0)
    executable.get_current_stream = lambda index: launch_triton.STREAM
    outputs, workspace = [executable.allocate_output() for _ in range(call.count_outputs())], torch.zeros(1)
    executable.allocate_output, executable.allocate_workspace = iter(outputs * 3).__next__, lambda: workspace
    tensors, recorded = executable.get_tensors(call), {}
    executable.get_current_device = mock.Mock(side_effect=[0, 1])
    for path in ("jit", "cached", "other_device"):
        with mock.patch("torch.cuda.device") as device_guard:
            executable.run(tensors, None)
        assert device_guard.call_args_list == [mock.call(0)] * (path != "cached")
        executable._run_jit = None  # only the first run may use it
        recorded[path] = launch_triton.launches.copy()
        launch_triton.launches.clear()
    return recorded


if __name__ == "__main__":
    launch_triton.install_driver(sys.argv[1])
    json.dump([record_launches(layer) for layer in LAYERS], sys.stdout)
