"""A scheduler's method, copied into a class where its result depends on nothing but the call's key.

The same rules apply to diffusers' code and to any other. They catch ordinary side effects, not hostile code.
"""

from __future__ import annotations

import builtins
import inspect
import logging
import math
import warnings
from functools import partial
from opcode import opname
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.patching.guard import CodeGuard, is_defined_in, iter_code_objects, iter_names
from ddpm_fast.integrations.patching.wrapping import unwrap_method
from ddpm_fast.integrations.tracing import symbols
from ddpm_fast.integrations.tracing.symbols import ForbiddenProxy

PRIMITIVE_TYPES = (type(None), bool, int, float, str, torch.Size, torch.dtype)

# Allowed functions of builtins, torch, NumPy and SciPy, besides ufuncs and those that are also tensor methods.
_PURE_FUNCTIONS = """arange array as_tensor asarray bool cat concatenate dict einsum enumerate from_numpy full full_like
interp len linalg linspace list map ones ones_like quad range reversed searchsorted set slice sorted stack str tensor
tuple zeros zeros_like zip""".split()  # noqa: SIM905
# Tensor attributes that draw random numbers, bypass the version counter, or reveal that a proxy is on the CPU.
_FORBIDDEN_ATTRIBUTES = """bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_
uniform_ data numpy is_cpu is_cuda __dict__ __getattribute__ __setattr__""".split()  # noqa: SIM905
_FORBIDDEN_OPCODES = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "it assigns a global variable"),
    # A handler could catch the `FusionFallback` of a proxy. The last two opcodes are Python 3.10's.
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "it has a try or with statement"),
    "IMPORT_NAME": "it has an import statement",
}


class _Globals:
    """Gives `CodeGuard` attribute access to a function's globals, whose module need not be in `sys.modules`."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


class SandboxedMethod:
    """A copy of the method `cls.name`, valid while `guard.is_current()`.

    Attributes:
        method: the copy. Overrides that call the inherited method are skipped, and `owner` defines the original.
        sandbox_class: has copies of the methods and properties that `method` may reach. Their globals are proxies.
        names: an index for each name in that code, and so for each attribute and config entry that it can read.
        is_library_code: whether diffusers defines all of that code.
        is_trivial: whether it refers to no name, like a `scale_model_input` that returns its argument.
    """

    def __init__(self, cls: type, name: str) -> None:
        self.guard, self.is_library_code = CodeGuard(), True
        self.fallback_reason: str | None = None
        self.names: dict[str, int] = {}
        self._cls = cls
        self._globals: dict[int, _Globals] = {}
        self.owner = self.guard.find_owner(cls, name)
        members: dict[str, object] = {name: ForbiddenProxy(f"{name} is recursive")}
        members["__class__"] = ForbiddenProxy("it uses __class__")
        try:
            for hook in ("__getattribute__", "__setattr__"):
                if self.guard.watch(cls, hook) is not getattr(object, hook):
                    raise FusionFallback(f"{cls.__name__} defines {hook}")
            self.method: Any = self._copy_member(self.owner, name)
            while pending := sorted(self.names.keys() & set(dir(cls)) - members.keys()):
                members.update({item: self._copy_member(cls, item) for item in pending})
        except FusionFallback as reason:
            self.fallback_reason = str(reason)
        members.pop("config", None)  # an instance attribute in the sandbox
        self.names.pop("_internal_dict", None)
        self.is_trivial = self.is_library_code and not (self.names or self.fallback_reason)
        self.sandbox_class = type(cls.__name__, (), members)

    def _copy_member(self, owner: type, name: str, function: object = None) -> Any:
        self.guard.watch(owner, name)
        member = function or unwrap_method(inspect.getattr_static(owner, name))
        if type(member) in PRIMITIVE_TYPES:
            return member
        if type(member) is staticmethod:
            return staticmethod(self._copy_member(owner, name, member.__func__))
        if type(member) is property and member.fset is None:
            return property(self._copy_member(owner, name, member.fget))
        # The key reads the config where `ConfigMixin` stores it.
        is_other_config = name == "config" and not is_defined_in(member, "diffusers")
        if not isinstance(member, FunctionType) or member.__closure__ or is_other_config:
            raise FusionFallback(f"{self._cls.__name__}.{name} differs from the library's")
        _check_function(member)
        self.is_library_code &= is_defined_in(member, "diffusers")
        module = self._globals.setdefault(id(member.__globals__), _Globals(member))
        names = dict.fromkeys(iter_names(member.__code__))
        proxies: dict[str, object] = {"__name__": member.__module__}
        for item in names:
            self.names.setdefault(item, len(self.names))
            if item in vars(module):
                proxies[item] = _make_global_proxy(item, self.guard.watch(module, item), list(names))
            elif item in vars(builtins):
                proxies[item] = _make_library_proxy(builtins, item)
        copy = FunctionType(member.__code__, proxies, name, member.__defaults__)
        copy.__kwdefaults__ = member.__kwdefaults__
        return copy


def _check_function(function: FunctionType) -> None:
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if any(type(value) not in PRIMITIVE_TYPES for value in defaults):
        raise FusionFallback(f"{function.__name__} has a default argument that may be mutable")
    for code in iter_code_objects(function.__code__):
        if names := set(code.co_names).intersection(_FORBIDDEN_ATTRIBUTES):
            raise FusionFallback(f"it uses {min(names)}")
        if opnames := _FORBIDDEN_OPCODES.keys() & {opname[opcode] for opcode in set(code.co_code[::2])}:
            raise FusionFallback(_FORBIDDEN_OPCODES[min(opnames)])
        if "type" in code.co_names and _has_device_constant(code):
            raise FusionFallback("it branches on the device type")


def _has_device_constant(code: CodeType) -> bool:
    groups = (item if isinstance(item, (tuple, frozenset)) else (item,) for item in code.co_consts)
    return any("cpu" in group or "cuda" in group for group in groups)


def _make_global_proxy(name: str, value: Any, names: list[str]) -> object:
    if type(value) in PRIMITIVE_TYPES or value is math:
        return value
    if isinstance(value, ModuleType) and value.__name__ in ("torch", "numpy", "scipy.integrate"):
        return SimpleNamespace(**{item: _make_library_proxy(value, item) for item in names if item in vars(value)})
    if isinstance(value, type) and is_defined_in(getattr(value, "__post_init__", None), "diffusers"):
        return value  # a subclass of `BaseOutput`
    if value is warnings or isinstance(value, logging.Logger):
        levels = ("debug", "info", "warn", "warning")
        return SimpleNamespace(**{level: partial(symbols.record_message, value, level) for level in levels})
    if name == "randn_tensor":
        is_original = is_defined_in(value, "diffusers") and value.__name__ == name
        return symbols.randn_tensor if is_original else ForbiddenProxy("randn_tensor is replaced")
    return ForbiddenProxy(f"it uses {name}")


def _make_library_proxy(module: ModuleType, name: str) -> object:
    value = vars(module)[name]
    if name in ("isinstance", "is_tensor"):
        return symbols.is_instance if name == "isinstance" else partial(symbols.is_instance, classes=Tensor)
    is_type = isinstance(value, type) and (module is not builtins or issubclass(value, Exception))
    is_tensor_method = hasattr(Tensor, name) and not isinstance(value, ModuleType) and name != "type"
    if is_type or is_tensor_method or name in _PURE_FUNCTIONS or isinstance(value, (float, torch.dtype, np.ufunc)):
        return value
    return ForbiddenProxy(f"it uses {module.__name__}.{name}".replace("builtins.", ""))
