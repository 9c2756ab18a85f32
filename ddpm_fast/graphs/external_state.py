"""State that a forward pass reads from outside the model: globals, environment variables, files and the clock."""

from __future__ import annotations

import dis
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from operator import methodcaller
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from ddpm_fast._native import Trigger
from ddpm_fast._torch import is_compiled
from ddpm_fast.graphs.conditions import GraphFallback
from ddpm_fast.graphs.cuda import disable_gc
from ddpm_fast.graphs.reachability import get_package
from ddpm_fast.graphs.snapshot import RUNTIME_PACKAGES, StateSnapshot, is_user_code

# What runs below these modules doesn't affect a result: log handlers, imports and Triton's compiler.
_IGNORED_MODULES = re.compile(r"(logging|(_py_)?warnings|importlib\.(_bootstrap|metadata)|triton\.compiler)\b")
_CLOCKS = {datetime.now, time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns}
_CLOCKS |= {time.time, time.time_ns}
_ENVIRONMENT_LOOKUP = type(os.environ).__getitem__.__code__


@contextmanager
def track_external_reads(snapshot: StateSnapshot) -> Iterator[list[str]]:
    """Add to `snapshot` the globals and environment variables that this thread reads, each before its first use.

    Yields a list that receives a fallback reason for each read that can't be tracked.
    """
    if sys.getprofile() is not None:  # one that is written in C can't be reinstalled from Python
        yield ["a Python profiler is active: warm up before profiling"]
        return
    fallback_reasons: list[str] = []
    visited_code: dict[tuple[int, int], CodeType] = {}  # by its id and that of its globals
    variable_names: set[str] = set()
    ignored_frame: FrameType | None = None
    # Inside a compiled function, Dynamo would trace the profile function too.
    add_globals = torch.compiler.disable(_add_globals) if "torch._dynamo" in sys.modules else _add_globals

    def track_call(frame: FrameType) -> None:
        nonlocal ignored_frame
        if frame.f_code is _ENVIRONMENT_LOOKUP:
            if (name := os.fsdecode(frame.f_locals["key"])) not in variable_names:
                variable_names.add(name)
                snapshot.add_entry(f"<environment variable {name}>", os.environ.get, name, Trigger.ALWAYS)
        elif (key := (id(frame.f_code), id(frame.f_globals))) not in visited_code:
            if _IGNORED_MODULES.match(str(frame.f_globals.get("__name__"))):
                ignored_frame = frame
            else:
                visited_code[key] = frame.f_code
                add_globals(snapshot, frame.f_code, frame.f_globals)

    def handle_event(frame: FrameType, event: str, function: Any) -> None:
        nonlocal ignored_frame
        if ignored_frame is not None:
            if event == "return" and frame is ignored_frame:
                ignored_frame = None
        elif event == "call":
            try:
                track_call(frame)
            except (GraphFallback, Exception) as error:  # it would propagate into the model
                fallback_reasons.append(f"what {frame.f_code.co_name} reads can't be tracked: {error}")
        elif event == "c_call" and function is open:
            fallback_reasons.append("the model opens a file")
        elif event == "c_call" and function in _CLOCKS and not _is_runtime(frame.f_globals):
            fallback_reasons.append(f"the model reads the clock, in {frame.f_code.co_name}")

    with disable_gc():  # the reads of a gc callback are not the model's
        sys.setprofile(handle_event)
        try:
            yield fallback_reasons
        finally:
            sys.setprofile(None)


def _add_globals(snapshot: StateSnapshot, code: CodeType, namespace: dict[str, Any]) -> None:
    """Add each global that `code` names, also through a module, as in `config.scale`."""
    instructions = [] if _is_runtime(namespace) else list(dis.get_instructions(code))
    global_names = {item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    attribute_names = {item.argval for item in instructions if item.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    queue, visited_modules = deque([(namespace, global_names)]), set()
    while queue:
        namespace, names = queue.popleft()
        for name in sorted(names & namespace.keys()):
            value, path = namespace[name], f"<global {namespace.get('__name__')}.{name}>"
            snapshot.add_entry(path, methodcaller("get", name), namespace, Trigger.DICT)
            if isinstance(value, ModuleType) and value not in visited_modules and not _is_runtime(vars(value)):
                visited_modules.add(value)
                queue.append((vars(value), attribute_names))
            # A function that a library has compiled doesn't make the model a compiled one.
            elif not isinstance(value, FunctionType) or not is_compiled(value) or is_user_code(value):
                snapshot.add_objects([(path, value)])


def _is_runtime(namespace: dict[str, Any]) -> bool:
    return get_package(namespace.get("__name__")) in RUNTIME_PACKAGES
