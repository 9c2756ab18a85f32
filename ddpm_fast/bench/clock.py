"""Wall-clock timing that waits for the GPUs, and the time that a run spends in the scheduler."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch

from ddpm_fast.integrations.patching.wrapping import Function, register_wrapper


def find_cuda_devices() -> list[int]:
    """The current GPU, and those that hold memory of this process. Synchronizing another would create a context."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [
        index for index in range(count) if index == torch.cuda.current_device() or torch.cuda.memory_reserved(index)
    ]


def read_synchronized_clock(cuda_devices: Sequence[int]) -> float:
    """The time after all queued work on `cuda_devices` and on MPS has finished."""
    for index in cuda_devices:
        torch.cuda.synchronize(index)
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()


class SchedulerClock:
    """Accumulates the time inside the wrapped methods, excluding the modules that they call."""

    def __init__(self) -> None:
        self.seconds, self._devices = 0.0, find_cuda_devices()
        self._counting_stack, self._start_time = [False], 0.0

    def wrap_with_timer(self, method: Function) -> Function:
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            self._enter_scope(counting=True)
            try:
                return method(*args, **kwargs)
            finally:
                self.exit_scope()

        return register_wrapper(call_timed, method)

    def enter_model(self, *_: object) -> None:
        self._enter_scope(counting=False)

    def exit_scope(self, *_: object) -> None:
        self._switch_state(self._counting_stack.pop(), self._counting_stack[-1])

    def _enter_scope(self, counting: bool) -> None:
        self._switch_state(self._counting_stack[-1], counting)
        self._counting_stack.append(counting)

    def _switch_state(self, was_counting: bool, counting: bool) -> None:
        if counting != was_counting:
            now = read_synchronized_clock(self._devices)
            self.seconds += now - self._start_time if was_counting else 0
            self._start_time = now
