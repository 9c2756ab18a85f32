"""Runs a function outside the calling thread's torch modes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch

T = TypeVar("T")


def make_cpu_default_context() -> AbstractContextManager[object]:
    """A context in which new tensors default to the CPU. A device mode slows every op, so it is used only if needed."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


def run_isolated(function: Callable[[], T]) -> T:
    """Call `function` in a new thread, outside the caller's inference mode, fake tensors, tracers and transforms.

    These are all thread-local, and a tensor created under one of them must not be cached. In the new thread, tensors
    default to the CPU.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            # Unlike the default device, the default tensor type applies to all threads.
            with make_cpu_default_context():
                result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run)  # an executor rejects work after the main thread exits
    thread.start()
    thread.join()
    return result.result()
