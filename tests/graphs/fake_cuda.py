"""The `gpu` fixture: a real GPU, or a fake of CUDA graphs on the CPU, below all of ddpm_fast.graphs.

Like a graph, the fake runs none of the model's Python at a replay. It keeps addresses and by-value arguments,
holds no older tensor alive, leaves no effect or result at capture time, and is invalidated by a sync. It also has
torch's bugs: a failed capture leaves the allocator and the generator capturing, as in 2.11, and graphs share a
cuBLAS workspace that any of them frees, as in 2.12, unless `emulate_torch_2_11` is called.
"""

import threading
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ddpm_fast as df
from ddpm_fast.graphs import cuda
from ddpm_fast.graphs.conditions import get_global_settings

SYNCS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select", "lift_fresh", "_unique2"}
CUBLAS = {"mm", "addmm", "bmm", "baddbmm", "linear", "matmul"}
CAPTURE_STREAM = 1


@dataclass
class Stream:
    cuda_stream: int
    awaited: list = field(default_factory=list, compare=False)

    def wait_stream(self, other):
        self.awaited.append(other.cuda_stream)

    def synchronize(self):
        pass


@dataclass
class Address:
    storage: weakref.ref
    pointer: int
    dtype: torch.dtype
    geometry: tuple
    requires_grad: bool  # it chooses matmul's kernel, even without gradients

    @classmethod
    def from_tensor(cls, x):
        storage = x.untyped_storage()
        geometry = x.storage_offset(), x.shape, x.stride()
        return cls(weakref.ref(storage), storage.data_ptr(), x.dtype, geometry, x.requires_grad)

    def tensor(self):
        storage = self.storage()
        if storage is None or storage.data_ptr() != self.pointer:
            pytest.fail("a replay touched freed memory")
        with torch.inference_mode(False):
            return torch.empty(0, dtype=self.dtype).set_(storage, *self.geometry).requires_grad_(self.requires_grad)


class Tape(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.calls, self.pool, self.overwritten = device, [], {}, {}
        self.invalid, self.workspace = False, None

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name in SYNCS:
            self.device.synchronize()
        if name in CUBLAS:
            self.workspace = self.device.get_workspace(weakref.ref(self))
        named_arguments = dict(zip((item.name for item in op._schema.arguments), args, strict=False)) | kwargs
        written = [
            named_arguments.get(item.name)
            for item in op._schema.arguments
            if item.alias_info and item.alias_info.is_write
        ]
        for key, storage in collect_storages(written).items():
            if key not in self.pool and key not in self.overwritten:
                self.overwritten[key] = storage, storage.clone()
        arguments = tree_map_only(Tensor, Address.from_tensor, (args, kwargs))
        result = op(*args, **kwargs)
        inputs = collect_storages((args, kwargs))
        allocated = {key: storage for key, storage in collect_storages(result).items() if key not in inputs}
        self.pool.update(allocated)
        if allocated or written or result is None:
            outputs = [
                Address.from_tensor(x) if collect_storages(x).keys() & allocated.keys() else None
                for x in tree_leaves(result)
            ]
            self.calls.append((op, arguments, outputs))
        return result


def collect_storages(tree):
    return {id(x.untyped_storage()): x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor)}


class Graph:
    """`torch.cuda.CUDAGraph`."""

    def __init__(self, device):
        self.device, self.tape, self.ended = device, Tape(device), False

    def capture_begin(self, pool, capture_error_mode):
        device = self.device
        assert capture_error_mode == "thread_local", "any other mode fails the calls of other threads"
        if device.capturing:
            pytest.fail("two captures on one stream")
        device.capturing, device.generator_is_capturing, self.id = (threading.get_ident(), self.tape), True, pool
        device.allocating.add(pool)
        device.pools.add(pool)

    def capture_end(self):
        device, tape = self.device, self.tape
        device.capturing = None
        while tape.overwritten:
            storage, before = tape.overwritten.popitem()[1]
            storage.copy_(before)
        for storage in tape.pool.values():
            storage.fill_(0xFF)
        if tape.invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        device.allocating.remove(self.id)
        device.generator_is_capturing, self.ended = False, True
        device.ops = [op for op, *_ in tape.calls]

    def pool(self):
        if not self.ended:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self.id

    def replay(self):
        workspace = self.tape.workspace
        is_held = workspace and (workspace.pool() is self.tape or workspace.pool() in self.device.persistent_pools)
        if workspace and not is_held and workspace is not self.device.workspaces.get(CAPTURE_STREAM):
            pytest.fail("a replay used a cuBLAS workspace that has been freed")
        if self.device.generator_is_capturing:
            pytest.fail("Offset increment outside graph capture encountered unexpectedly.")
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for op, arguments, outputs in self.tape.calls:
                args, kwargs = tree_map_only(Address, Address.tensor, arguments)
                for address, result in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
                    if address is not None:
                        address.tensor().copy_(result)

    def __del__(self):
        if self.ended:
            if self.device.clear_workspace:
                self.device.clear_workspace(CAPTURE_STREAM)
            self.device.pools.remove(self.id)


class Gpu:
    """Counts the captures that were begun, and the replays."""

    is_fake = False

    def __init__(self, monkeypatch, device):
        self.device, self.captures, self.replays = torch.device(device), 0, 0
        capture = cuda.capture
        if self.device.type == "cuda":  # initialize the attention priority order before a test sets one
            get_global_settings(self.device)

        def capture_and_count(function, device):
            self.captures += 1
            replay, result = capture(lambda: self.run_captured(function), device)

            def count():
                self.replays += 1
                replay()

            return count, result

        monkeypatch.setattr(cuda, "capture", capture_and_count)

    def run_captured(self, function):
        return function()

    def clear_cublas_workspaces(self):
        """As mode="reduce-overhead" does."""
        torch._C._cuda_clearCublasWorkspaces()


class FakeCuda(Gpu):
    is_fake = True

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, "cpu")
        self.capturing, self.generator_is_capturing = None, False
        self.pools, self.persistent_pools, self.allocating, self.ops = set(), set(), set(), []
        self.workspaces, self.clear_workspace = {}, lambda stream: self.workspaces.pop(stream, None)
        self._default_stream, self._thread = Stream(0), threading.local()
        torch_cuda = SimpleNamespace(
            CUDAGraph=lambda: Graph(self),
            graph_pool_handle=object,
            device=nullcontext,
            stream=self.stream,
            current_stream=self.current_stream,
            empty_cache=lambda: None,
        )
        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        unpatched = {"inference_mode": torch.inference_mode, "zeros": torch.zeros}
        for name, fake in {
            "torch": SimpleNamespace(
                cuda=torch_cuda, mm=self._record_eager_matmul, addmm=self._record_eager_matmul, **unpatched
            ),
            "is_gpu": lambda device: device.type == "cpu",
            "_get_capture_stream": lambda device: Stream(CAPTURE_STREAM),
            "_get_workspace_pool": lambda: "workspaces",
            "_last_streams": {},
            "get_cublas_workspace_clearer": lambda: self.clear_workspace,
            "start_allocating_to_pool": lambda device, pool: (
                self.allocating.add(pool),
                self.persistent_pools.add(pool),
            ),
            "stop_allocating_to_pool": lambda device, pool: self.allocating.remove(pool),
            "release_pool": lambda device, pool: self.pools.remove(pool),
        }.items():
            monkeypatch.setattr(cuda, name, fake)
        for name in ("tolist", "numpy", "cpu"):  # on the CPU these reach no op
            monkeypatch.setattr(Tensor, name, self._wrap_with_sync(getattr(Tensor, name)))

    def run_captured(self, function):
        with self.capturing[1]:
            return function()

    def emulate_torch_2_11(self):
        """It can only clear every stream's workspace at once, and destroying a graph clears none."""
        self.clear_workspace = None

    def clear_cublas_workspaces(self):
        self.workspaces.clear()

    def get_workspace(self, pool):
        """The current stream's cuBLAS workspace. If it has none, one is allocated in `pool()`."""
        return self.workspaces.setdefault(self.current_stream().cuda_stream, SimpleNamespace(pool=pool))

    def _record_eager_matmul(self, *operands, out):
        pool = next(iter(self.allocating), None)
        self.get_workspace(lambda: pool)

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default_stream)

    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def synchronize(self, device=None):
        if self.capturing and self.capturing[0] == threading.get_ident():
            self.capturing[1].invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def _wrap_with_sync(self, method):
        def call(*args, **kwargs):
            self.synchronize()
            return method(*args, **kwargs)

        return call


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    fixture = FakeCuda(monkeypatch) if request.param == "fake" else Gpu(monkeypatch, "cuda:0")
    yield fixture
    df.free_graphs()
    assert not fixture.is_fake or not (fixture.allocating or fixture.generator_is_capturing), "torch was left capturing"
