"""The names that pickles use for this package's objects, which don't depend on the module layout.

A new pickle names a public object `ddpm_fast.<name>`, and an internal one `ddpm_fast.serialization.<name>`.
The tables list the paths in older pickles. Their strings are a file format: never rename or remove one.
"""

from __future__ import annotations

import inspect
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import get_type_hints

from ddpm_fast.bench.comparison import Comparison, Timing
from ddpm_fast.checks import OperandError
from ddpm_fast.elbo.mhvae import _Function
from ddpm_fast.integrations.adapters.registry import UnsupportedChainError
from ddpm_fast.integrations.layers.forward import FusionMarker
from ddpm_fast.integrations.layers.layout import LayoutMarker
from ddpm_fast.integrations.patching.api import get_marker, revive
from ddpm_fast.integrations.patching.graph_patch import GraphForward, GraphMarker
from ddpm_fast.reports import Calls, Replays, Report

_PACKAGE = "ddpm_fast"

# Legacy path -> internal object. Each object must be imported above under its `__name__`.
# After a release, renaming one needs a row for "serialization.<previous name>".
_INTERNAL_PATHS: dict[str, object] = {
    "checks.OperandError": OperandError,
    "elbo.mhvae._Function": _Function,
    "integrations.api.ChainRefused": UnsupportedChainError,
    "integrations.api.mark_of": get_marker,
    "integrations.api.revive": revive,
    "integrations.comparison.Comparison": Comparison,
    "integrations.comparison.Timing": Timing,
    "integrations.graphing.Mark": GraphMarker,
    "integrations.graphing.OwnForward": GraphForward,
    "integrations.reports.Calls": Calls,
    "integrations.reports.Replays": Replays,
    "integrations.reports.Report": Report,
    "integrations.tally.Calls": Calls,
    "integrations.tally.Report": Report,
}

# Internal objects that pickles name, and that have no legacy path. The same rules apply.
_INTERNAL_OBJECTS = (FusionMarker, LayoutMarker)

# Legacy module -> the names of `ddpm_fast.__all__` that it defined.
_PUBLIC_PATHS = {
    "backends": "set_backend use_backend",
    "elbo.ddpm": "hybrid_loss mse_loss prior_term step_log_prob vlb_term",
    "elbo.estimate": "ChainBound chain_bound",
    "elbo.gaussian": "discretized_log_prob gaussian_kl gaussian_log_prob gaussian_sample",
    "elbo.mhvae": "Bound MHVAE",
    "engine": "Threshold",
    "engine.clipping": "Threshold",
    "flow": "Flow euler_step",
    "integrations.api": "patch report unpatch",
    "integrations.comparison": "benchmark",
    "integrations.graphing": "free_graphs",
    "losses": "hybrid_loss mse_loss",
    "ops": "ddim_step p_step q_sample q_step training_pair",
    "sampling.loop": "sample",
    "sampling.replay": "free_graphs",
    "schedule": "Schedule",
    "table": "TimestepError",
    "tables.table": "TimestepError",
}

# Legacy module -> the names of `ddpm_fast.reference.__all__` that it defined.
_REFERENCE_PATHS = {
    "reference.bound": "discretized_log_prob gaussian_kl gaussian_log_prob gaussian_sample hybrid_loss mse_loss "
    "prior_term step_log_prob vlb_term",
    "reference.combination": "combine",
    "reference.flow": "euler_step flow_mse_loss flow_timesteps flow_training_pair",
    "reference.mhvae": "bernoulli_log_prob mhvae_elbo mhvae_log_joint mhvae_log_posterior mhvae_sample",
    "reference.multistep": "dpmpp_2m",
    "reference.steps": "ddim_step p_step q_sample q_step training_pair",
}


def register_pickle_names() -> None:
    """Set the path that pickle writes for each object, and alias the legacy paths. Needs `ddpm_fast.__all__`."""
    package = sys.modules[_PACKAGE]
    _set_public_modules(package)
    for obj in (*_INTERNAL_PATHS.values(), *_INTERNAL_OBJECTS):
        obj.__module__ = __name__
    for path, obj in _INTERNAL_PATHS.items():
        module_name, _, name = path.rpartition(".")
        _add_alias(module_name, name, obj)
    for namespace, paths in ((package, _PUBLIC_PATHS), (package.reference, _REFERENCE_PATHS)):
        for module_name, names in paths.items():
            for name in names.split():
                _add_alias(module_name, name, getattr(namespace, name))


def _set_public_modules(namespace: ModuleType) -> None:
    for name in getattr(namespace, "__all__", ()):
        obj = getattr(namespace, name)
        if isinstance(obj, ModuleType):
            _set_public_modules(obj)
            continue
        if isinstance(obj, type) and (fields := inspect.get_annotations(obj)):
            hints = get_type_hints(obj)  # a later call would look up their names in the new `__module__`
            obj.__annotations__ = {field: hints[field] for field in fields}
        obj.__module__ = namespace.__name__


def _add_alias(module_name: str, name: str, obj: object) -> None:
    vars(_import_or_create_module(f"{_PACKAGE}.{module_name}")).setdefault(name, obj)


def _import_or_create_module(name: str) -> ModuleType:
    """The module `name`. If it has been removed, an empty module in `sys.modules`, where pickle will find it."""
    if name not in sys.modules:
        parent = _import_or_create_module(name.rpartition(".")[0])
        if not hasattr(parent, "__path__") or find_spec(name) is None:
            sys.modules[name] = ModuleType(name, "Aliases for legacy pickles. See ddpm_fast.serialization.")
    return import_module(name)
