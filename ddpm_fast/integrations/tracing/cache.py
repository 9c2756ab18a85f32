"""The cache of traced plans."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial

from torch import get_default_dtype

from ddpm_fast._native import build_call_key
from ddpm_fast._torch import UNTESTED_VERSION_REASON, is_any_autocast_enabled, is_capturing, is_intercepted
from ddpm_fast.integrations.adapters.adapter import FusionFallback, LibraryObject
from ddpm_fast.integrations.tracing.keys import copy_arrays, describe_other, get_autocast_state, is_device_vector
from ddpm_fast.integrations.tracing.plan import CAPTURING_REASON, CallPlan, Pool
from ddpm_fast.integrations.tracing.sandbox import SandboxedMethod
from ddpm_fast.integrations.tracing.trace import TraceError, trace_call
from ddpm_fast.isolation import run_isolated
from ddpm_fast.tables.table import TableCache

# Limits per method and class. A full cache evicts the least recently used plan.
MAX_PLANS = 4096
MAX_BYTES = 64 * 2**20  # of keys and rows
_ROW_BYTES = 2048  # an upper bound for one sample's weights, in all their representations
MAX_TRACE_BUDGET = 4096.0  # in units of the library's time to noise one sample; see `noising`

_describe_with_sync = partial(describe_other, synchronize=True)
_plan_caches = TableCache()


class PlanCache:
    """The plans and fallback reasons for one method of one class, shared by all its instances."""

    def __init__(self, cls: type, name: str) -> None:
        self.code = SandboxedMethod(cls, name)
        self.entries = OrderedDict[Hashable, tuple[CallPlan | FusionFallback, int]]()  # with the size in bytes
        self.trace_budget = MAX_TRACE_BUDGET
        self._byte_count = 0

    def find_plan(
        self,
        scheduler: LibraryObject,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        synchronize: bool = False,
        trace_cost: float = 0.0,
    ) -> tuple[CallPlan, Pool]:
        """The call's plan and leaves. A GPU tensor without a CPU copy is read only with `synchronize`.

        A new plan is traced only if `trace_budget` covers `trace_cost`.
        """
        describe = _describe_with_sync if synchronize else describe_other
        if (described := build_call_key(scheduler, args, kwargs, self.code.names, describe)) is None:
            raise FusionFallback("its history is too long")
        state, leaves = described
        key = state, get_default_dtype(), is_any_autocast_enabled() and get_autocast_state()
        try:
            self.entries.move_to_end(key)
            plan = self.entries[key][0]
        except KeyError:
            plan = None
        if plan is None:
            if trace_cost and trace_cost > self.trace_budget:
                raise FusionFallback("its schedule changes too often for tracing to save time")
            self.trace_budget -= trace_cost
            plan = self._trace_plan(partial(trace_call, self.code, scheduler, args, kwargs, leaves, synchronize))
            self._store_plan(key, plan, len(state))
        if type(plan) is CallPlan:
            return plan, leaves
        if type(plan) is TraceError and not synchronize and (unread := list(filter(is_device_vector, leaves))):
            if is_capturing(unread[0].device):
                raise FusionFallback(CAPTURING_REASON)
            copy_arrays(scheduler, {"timesteps", *self.code.names})
            return self.find_plan(scheduler, args, kwargs, synchronize=True, trace_cost=trace_cost)
        raise FusionFallback(str(plan))

    def _trace_plan(self, trace: partial[CallPlan]) -> CallPlan | FusionFallback:
        if reason := self.code.fallback_reason or UNTESTED_VERSION_REASON:  # mutation checks need version counters
            return FusionFallback(reason)
        has_mode = is_intercepted()  # a mode could change the coefficients, which later calls reuse
        if has_mode and is_any_autocast_enabled():
            raise FusionFallback("it can't be traced under both autocast and a torch mode")
        try:
            return run_isolated(trace) if has_mode else trace()
        except FusionFallback as fallback:
            return type(fallback)(str(fallback))  # without the traceback, which references the data

    def _store_plan(self, key: Hashable, plan: CallPlan | FusionFallback, size: int) -> None:
        if isinstance(plan, CallPlan) and plan.launch:
            size += _ROW_BYTES * len(plan.launch.rows)
        with suppress(KeyError):  # another thread evicted the last plan
            while self.entries and (len(self.entries) >= MAX_PLANS or self._byte_count + size > MAX_BYTES):
                self._byte_count -= self.entries.popitem(last=False)[1][1]
        self._byte_count = (self._byte_count if self.entries else 0) + size * (key not in self.entries)
        self.entries[key] = plan, size


def get_plan_cache(cls: type, name: str) -> PlanCache:
    """The cache for `cls.name`. It is replaced when any of the traced code is."""
    plans: PlanCache | None = _plan_caches.get((cls, name))
    if plans is None or not plans.code.guard.is_current():
        plans = _plan_caches.put((cls, name), PlanCache(cls, name))
    return plans
