"""All fusions, by the class of a module and that of its attention processor."""

from __future__ import annotations

from torch import nn

from ddpm_fast.integrations.layers import dit, flux, leaves, qwen_image, resnet, sd3, unet, vae, wan
from ddpm_fast.integrations.layers.submodules import get_class_name
from ddpm_fast.integrations.layers.validation import Validation

FUSIONS = {
    (fusion.class_name, fusion.processor_name): fusion
    for family in (leaves, resnet, unet, vae, dit, sd3, flux, wan, qwen_image)
    for fusion in family.FUSIONS
}
CLASS_NAMES = frozenset(class_name for class_name, _ in FUSIONS)

_validations: dict[tuple[type, type], Validation | None] = {}


def get_validation(module: nn.Module) -> Validation | None:
    """The current validation of the fusion for `module`, or None if there is no such fusion."""
    processor = module.__dict__.get("processor")
    key = type(module), type(processor)
    validation = _validations.get(key)
    if key not in _validations or (validation is not None and not validation.guard.is_current()):
        fusion = FUSIONS.get((get_class_name(key[0]), None if processor is None else get_class_name(key[1])))
        validation = _validations[key] = fusion and Validation(fusion, type(module))
    return validation
