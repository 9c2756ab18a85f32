"""Counts, on the meta device, the memory-bound bytes, launches and peak activations of a model call, fused and not.

    python -m benchmarks.layer_traffic [MODEL ...]

An op's bytes are those of its inputs and outputs, each counted once. Matrix products, convolutions and attention count
as launches but not as bytes, except for a convolution's bias, which torch adds in a second pass, and the residual that
`addmm_` reads. The layout transposes inside a convolution are left out. These are not times.
"""

import argparse
import weakref

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.layer_models import MODELS
from ddpm_fast.integrations.layers import patch_layers, report_layers

COMPUTE_BOUND_OPS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_addmm_activation", "convolution"}
LAUNCH_COUNTS = {"native_group_norm": 3, "group_norm": 3}  # any other op counts as one launch
ALLOCATION_OPS = {"resize_", "empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


class TrafficCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.byte_count = self.launch_count = self.peak_byte_count = 0
        self.live_sizes = weakref.WeakKeyDictionary()  # by storage

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not op.is_view:
            storages = [x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.live_sizes.update({storage: storage.nbytes() for storage in storages})
            self.peak_byte_count = max(self.peak_byte_count, sum(self.live_sizes.values()))
        if not op.is_view and name not in ALLOCATION_OPS:
            self.launch_count += LAUNCH_COUNTS.get(name, 1)
            if name not in COMPUTE_BOUND_OPS:
                self.byte_count += sum(map(count_bytes, tree_leaves((args, kwargs, result))))
            elif name == "addmm_":
                self.byte_count += count_bytes(result)
            elif name == "convolution" and args[2] is not None:
                self.byte_count += 2 * count_bytes(result)
                self.launch_count += 1
        return result


class FusedTorchOps(TorchFunctionMode):
    """Counts as one op what a GPU runs as one kernel, and the meta device would decompose."""

    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            self.counter.launch_count += 1
            query = args[0] if args else kwargs["query"]
            return torch.empty_like(query)
        if function is F.rms_norm:
            self.counter.launch_count += 1
            self.counter.byte_count += 2 * count_bytes(args[0])
            return torch.empty_like(args[0])
        result = function(*args, **(kwargs or {}))
        if function is F.conv2d and args[0].is_contiguous(memory_format=torch.channels_last):  # as cuDNN does
            return result.resize_(result.shape, memory_format=torch.channels_last)
        return result


def count_bytes(x):
    """A broadcast dimension is read once."""
    if not isinstance(x, torch.Tensor):
        return 0
    return torch.Size(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride).numel() * x.itemsize


@torch.no_grad()
def count_traffic(call):
    with TrafficCounter() as counter, FusedTorchOps(counter):
        call.run()
    return counter


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)} (default: all)")
    names = parser.parse_args().models
    print("| Model | GB | Ratio | Launches | Peak activations, MB |\n|---|---|---|---|---|")
    for name in names:
        call = MODELS[name]("meta")
        before = count_traffic(call)
        patch_layers(call.model)
        after = count_traffic(call)
        if reasons := report_layers(call.model).fell_back:
            raise RuntimeError(f"layers of {name} fell back: {reasons}")
        sizes = f"{before.byte_count / 1e9:.1f} → {after.byte_count / 1e9:.1f}"
        peaks = f"{before.peak_byte_count / 1e6:,.0f} → {after.peak_byte_count / 1e6:,.0f}"
        launches = f"{before.launch_count:,} → {after.launch_count:,}"
        print(f"| {name} | {sizes} | {after.byte_count / before.byte_count:.2f} | {launches} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
