"""The state machine of one graph: an eager warm-up run, a run that captures, a run that verifies, then replays."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch

from ddpm_fast._torch import get_global_forward_hooks
from ddpm_fast.graphs.capture import CapturedGraph
from ddpm_fast.graphs.computation import Computation
from ddpm_fast.graphs.conditions import GraphFallback, get_model_fallback_reason
from ddpm_fast.graphs.external_state import track_external_reads
from ddpm_fast.graphs.snapshot import StateSnapshot
from ddpm_fast.graphs.verification import compare_outcomes, copy_outcome

if TYPE_CHECKING:
    from ddpm_fast.graphs.cache import GraphCache

C = TypeVar("C", bound=Computation)

WARM_UP_REASON = "new shapes or settings: warm-up, capture and verification"
MAX_VERIFICATION_RUNS = 4
# The global generators, which the functions of both modules are bound to.
_HOST_GENERATORS = [(f"<{module.__name__} generator>", module.shuffle.__self__) for module in (random, np.random)]


class Graph(Generic[C]):
    """Runs one `Computation`. Each `run` has the effect of one eager call, whether or not it is a replay."""

    def __init__(self, computation: C, cache: GraphCache) -> None:
        self.computation, self._cache = computation, cache
        self.lock = threading.Lock()  # held by the thread that runs the graph
        self.fallback_reason: str | None = WARM_UP_REASON  # why the next run is eager
        self._eager_run_count = self.replay_count = 0
        self.captured: CapturedGraph | None = None
        # With a captured graph, the state that it depends on. Without one, the state that must change before a retry.
        self.snapshot: StateSnapshot | None = None

    def drop_if_stale(self) -> None:
        """Restart the warm-up if the model has changed. Call it before a run, if user code has run since the last."""
        if self.snapshot and (path := self.snapshot.find_change()):
            self._fall_back(f"{path} changed: capturing again", retry=True)
            self._cache.drop_stale_graphs()

    def run(self) -> object:
        """Return the computation's result, in tensors that the caller owns."""
        if self.captured and self.fallback_reason is None:
            self.computation.load_inputs()
            self.captured.replay()
            self.replay_count += 1
            self._cache.calls.fused += 1
            return self.captured.clone_result()
        self._eager_run_count += 1
        if self.captured:
            result = self._run_and_verify()
        elif self.snapshot is None and self._eager_run_count > self._cache.backoff_run_count:
            result = self._run_and_capture()
        else:
            result = self.computation.run_eager()
        self._cache.calls.record_fallback(self.fallback_reason or WARM_UP_REASON)
        return result

    def _run_and_capture(self) -> object:
        """A capture runs the model's Python again, so the eager run must first show that it has no side effects."""
        computation = self.computation
        with self._fall_back_on_error():
            roots = (*computation.reads, *get_global_forward_hooks())
            snapshot = StateSnapshot([(type(root).__name__, root) for root in roots], computation.device)
            call_roots = [("arguments", computation.current_arguments.tree), *_HOST_GENERATORS]
            call_snapshot = StateSnapshot(call_roots, computation.device)  # these may change between calls
        if self._eager_run_count == 0:  # it has fallen back
            return computation.run_eager()
        with track_external_reads(snapshot) as fallback_reasons:
            result = computation.run_eager()
        self.snapshot = snapshot
        with self._fall_back_on_error():
            for fallback_reason in filter(None, map(get_model_fallback_reason, snapshot.objects.values())):
                raise GraphFallback(fallback_reason)
            if fallback_reasons:
                self._fall_back(fallback_reasons[0], retry=True)
            elif path := call_snapshot.find_change() or snapshot.find_change():
                self._fall_back(f"{path} changes during the call", retry=True)
            else:
                with snapshot.restore_on_error():
                    self.captured, self.fallback_reason = CapturedGraph(computation), WARM_UP_REASON
        return result

    def _run_and_verify(self) -> object:
        """The arguments differ from the capture's, so this also detects a kernel that ran outside the capture."""
        assert self.captured is not None
        replay_outcomes = []
        with self._fall_back_on_error():
            self.computation.load_inputs()
            for _ in range(2):
                with self.computation.revert_writes():
                    self.captured.replay()
                    replay_outcomes.append(copy_outcome(self.computation, self.captured.outputs.tree))
        result = self.computation.run_eager()
        if self.captured:
            with self._fall_back_on_error():
                if compare_outcomes(copy_outcome(self.computation, result), *replay_outcomes):
                    self.fallback_reason = None
                elif self._eager_run_count > self._cache.backoff_run_count + MAX_VERIFICATION_RUNS:
                    raise GraphFallback("the model's output is never finite, so a replay can't be verified")
        return result

    @contextmanager
    def _fall_back_on_error(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self._fall_back("out of memory during capture", retry=True)
        except GraphFallback as fallback:
            self._fall_back(str(fallback), retry=False)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self._fall_back(f"capture failed with {type(error).__name__}: {first_line}", retry=False)
        except BaseException:
            self._fall_back(WARM_UP_REASON, retry=True)
            raise

    def _fall_back(self, fallback_reason: str, retry: bool) -> None:
        """Run eagerly: with `retry` until the backoff ends, and otherwise until the model changes."""
        if retry:
            self.snapshot = None
        if self.captured or self.snapshot is None:
            self._cache.adjust_backoff(self.replay_count)
        self.fallback_reason, self.captured = fallback_reason, None
        self._eager_run_count = self.replay_count = 0
