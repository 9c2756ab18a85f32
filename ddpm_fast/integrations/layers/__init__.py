"""`patch(obj, layers=True)`: diffusers' blocks, rewritten over the kernels of `ddpm_fast.layers`."""

from ddpm_fast.integrations.layers.api import find_models, patch_layers, report_layers, suspend_layers, unpatch_layers

__all__ = ["find_models", "patch_layers", "report_layers", "suspend_layers", "unpatch_layers"]
