"""Whether a fusion computes what the installed diffusers does.

The self-test runs both on small modules of its own, on the CPU, so it calls no user hook and allocates no GPU memory.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ddpm_fast._torch import tree_flatten
from ddpm_fast.integrations.adapters.adapter import FusionFallback
from ddpm_fast.integrations.layers.fusion import Fusion, LibraryModule
from ddpm_fast.integrations.layers.marker import get_library_function
from ddpm_fast.integrations.patching.guard import CodeGuard, is_defined_in, iter_names
from ddpm_fast.isolation import run_isolated

TOLERANCE = 1e-4  # relative to the largest output, in float32
# The fused code reads these through `__dict__` and `_parameters`, so its bytecode doesn't name them.
_COMMON_ATTRIBUTES = ("training", "weight", "bias", "normalized_shape")


class Validation:
    """`fallback_reason` is None if `fusion` may run. That holds while `guard.is_current()`."""

    def __init__(self, fusion: Fusion, cls: type[LibraryModule]) -> None:
        self.fusion, self.forward = fusion, fusion.forward
        self.input_name = list(inspect.signature(fusion.forward).parameters)[1]
        self.fallback_reason: str | None = None
        self.guard = CodeGuard()
        self._functions: list[tuple[object, Any]] = []  # (class or module, function) of the library's replaced code
        try:
            self._resolve_functions()
            self._check_signature(cls)
            run_isolated(lambda: self._run_self_test(cls))
        except FusionFallback as reason:
            self.fallback_reason = str(reason)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            self.fallback_reason = f"the self-test raised {type(error).__name__}: {first_line}"

    def _resolve_functions(self) -> None:
        fusion = self.fusion
        processor = (f"{fusion.processor_name}.__call__",) if fusion.processor_name else ()
        for path in (f"{fusion.class_name}.forward", *processor, *fusion.bypasses):
            module_name, _, qualified_name = path.partition(":")
            class_name, _, name = qualified_name.rpartition(".")
            owner = resolve_name(f"{module_name}:{class_name}")
            function = get_library_function(self.guard.watch(owner, name))
            self._functions.append((owner, function))
            if not is_defined_in(function, module_name.partition(".")[0]):
                raise FusionFallback(f"{qualified_name} differs from the library's")

    def _check_signature(self, cls: type[LibraryModule]) -> None:
        expected, actual = (
            [(item.name, item.kind, item.default) for item in inspect.signature(function).parameters.values()][1:]
            for function in (cls.forward, self.forward)
        )
        if actual != expected:
            raise FusionFallback(f"{cls.__name__}.forward takes other arguments in this release of diffusers")

    def _run_self_test(self, cls: type[LibraryModule]) -> None:
        generator = torch.Generator().manual_seed(0)

        def make_random_tensor(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")

        with torch.device("meta"):  # initialising parameters on the CPU would advance the user's random stream
            examples = list(self.fusion.make_examples(cls, make_random_tensor))
        for module, arguments in examples:
            module.to_empty(device="cpu").float().eval().requires_grad_(False)
            for parameter in module.parameters():
                parameter.copy_(make_random_tensor(*parameter.shape) * parameter[0].numel() ** -0.5)
            for processor in (vars(item).get("processor") for item in module.modules()):
                if hasattr(processor, "_attention_backend"):
                    processor._attention_backend = "native"  # the user's global choice may need a GPU
            self._check_attributes(module)
            with torch.no_grad():
                expected = cls.forward(module, **arguments)
                if not _is_close(self.forward(module, **arguments), expected):
                    raise FusionFallback(
                        f"the fused {cls.__name__} differs from this release of diffusers in the self-test"
                    )

    def _check_attributes(self, module: LibraryModule) -> None:
        """An option that a new release adds is off in the examples, so only its name reveals it."""
        known_names = {*_find_names(self.forward, set()), *self.fusion.ignores, *_COMMON_ATTRIBUTES}
        functions = [(owner, function) for owner, function in self._functions if is_defined_in(function, "diffusers")]
        for item in module.modules():
            own = vars(item)
            attributes = {*own, *own["_modules"], *own["_parameters"], *own["_buffers"]}
            # A processor and a free function read the attributes of the outermost module.
            readers = [function for owner, function in functions if item is module or owner is type(item)]
            library_names = {name for function in readers for name in iter_names(inspect.unwrap(function).__code__)}
            if unknown_names := (library_names & attributes) - known_names:
                names = ", ".join(sorted(unknown_names))
                raise FusionFallback(f"{type(item).__name__}.forward reads {names} in this release of diffusers")


def _find_names(function: Any, visited: set[object]) -> Iterator[str]:
    """The attributes that `function` mentions, and those of the functions of this package that it calls."""
    visited.add(function)
    for name in iter_names(function.__code__):
        yield name
        value = function.__globals__.get(name)
        for callee in vars(value).values() if isinstance(value, type) else (value,):
            if isinstance(callee, FunctionType) and callee.__module__.startswith(__package__) and callee not in visited:
                yield from _find_names(callee, visited)


def _is_close(actual: object, expected: object) -> bool:
    (actual_leaves, actual_structure), (expected_leaves, expected_structure) = map(tree_flatten, (actual, expected))
    return actual_structure == expected_structure and all(
        a.shape == e.shape and (a - e).abs().max() <= TOLERANCE * e.abs().max() if isinstance(e, Tensor) else a is e
        for a, e in zip(actual_leaves, expected_leaves, strict=True)
    )
