"""Capture and replay with `torch.cuda`."""

from __future__ import annotations

import ctypes
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import TypeVar

import torch

from ddpm_fast._torch import (
    Pool,
    get_cublas_workspace_clearer,
    is_capturing,
    release_pool,
    start_allocating_to_pool,
    stop_allocating_to_pool,
)

T = TypeVar("T")

# Captures share a stream. Up to torch 2.12, a capture also flags the default generator, which every replay uses.
_lock = threading.RLock()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}  # of the latest replay


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def get_current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def capture(function: Callable[[], T], device: torch.device) -> tuple[Callable[[], None], T]:
    """Capture `function`, which has run before on this thread, without running its kernels.

    Returns a function that replays it, to be called on the same stream, and the result, which every replay overwrites.
    """
    stream, clear_workspace = torch.cuda.current_stream(device), get_cublas_workspace_clearer()
    # Unlike `torch.cuda.graph`, this restores the stream after a failure, and doesn't synchronize the device, which
    # would invalidate a capture in another thread.
    with _lock, torch.cuda.device(device), disable_gc(), ExitStack() as stack:
        capture_stream = _get_capture_stream(device)
        capture_stream.wait_stream(stream)  # beginning a capture launches kernels
        stack.callback(stream.wait_stream, capture_stream)
        stack.enter_context(torch.cuda.stream(capture_stream))
        # torch caches a cuBLAS workspace per stream, and frees it while graphs use it: when one of them is destroyed
        # (pytorch/pytorch#193402), or when Inductor clears all workspaces. Clearing all of them here would free those
        # of the user's graphs, and of matmuls in other threads.
        if clear_workspace:  # allocate it in this graph's pool, for this graph alone
            clear_workspace(capture_stream.cuda_stream)
            stack.callback(clear_workspace, capture_stream.cuda_stream)
        else:
            _allocate_shared_workspace(device)
        torch.cuda.empty_cache()  # the allocator can't reclaim memory during a capture
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            result = _capture_function(graph, pool, function)
        except BaseException:
            _recover_from_failed_capture(graph, pool, device)
            raise

    def replay() -> None:
        with _lock:
            if clear_workspace is None and (last_stream := _last_streams.get(device, stream)) != stream:
                stream.wait_stream(last_stream)  # they share the workspace
            _last_streams[device] = stream
            graph.replay()

    weakref.finalize(replay, _wait_before_release, graph, stream, device).atexit = False
    return replay, result


def release_memory() -> None:
    """Return the pools of freed graphs to the driver."""
    with _lock:
        torch.cuda.empty_cache()


@contextmanager
def disable_gc() -> Iterator[None]:
    """A collection runs unrelated callbacks and finalizers. Destroying an old graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _wait_before_release(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, device: torch.device) -> None:
    """Keep `graph` and its pool until the work queued on the replays' `stream` has finished.

    Before it unmaps an expandable segment, torch waits only for the capture's stream (pytorch/pytorch#196258).
    """
    if not is_capturing(device):  # it would invalidate that capture; `torch.cuda.graph` has synchronized already
        stream.synchronize()


def _capture_function(graph: torch.cuda.CUDAGraph, pool: Pool, function: Callable[[], T]) -> T:
    with torch.inference_mode(False):  # this allocates the generator's seed tensors, which later graphs write to
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        result = function()
    except BaseException:
        with suppress(RuntimeError):  # it would only report the earlier error
            graph.capture_end()
        raise
    graph.capture_end()
    return result


def _recover_from_failed_capture(graph: torch.cuda.CUDAGraph, pool: Pool, device: torch.device) -> None:
    """Do what `capture_end` skips when CUDA has invalidated the capture (pytorch/pytorch#180395)."""
    with suppress(RuntimeError):
        graph.pool()  # raises unless the capture ended normally
        return
    # The pinned-memory allocator may keep a pointer to this object, and its destructor might release the pool again.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
    with suppress(RuntimeError):  # newer torch has done it
        stop_allocating_to_pool(device, pool)
    with suppress(RuntimeError):
        release_pool(device, pool)
    # The default generator raises on every draw until a capture has ended.
    with suppress(RuntimeError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        _capture_function(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), lambda: None)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    # torch assigns its 32 streams of each priority round-robin, so one of default priority may be in use elsewhere.
    return torch.cuda.Stream(device, priority=-1)


def _allocate_shared_workspace(device: torch.device) -> None:
    """torch 2.11 can't clear one stream's workspace, so it is allocated in a pool that is never released."""
    x, out = torch.zeros(2, 8, 8, device=device)
    start_allocating_to_pool(device, _get_workspace_pool())
    try:
        torch.mm(x, x, out=out)
        torch.addmm(x[0], x, x, out=out)  # cuBLASLt may have a workspace of its own
    finally:
        stop_allocating_to_pool(device, _get_workspace_pool())


@cache
def _get_workspace_pool() -> Pool:
    return torch.cuda.graph_pool_handle()
