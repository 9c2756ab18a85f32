"""Loading a published pixel-space model."""

from __future__ import annotations

import argparse
import hashlib
import math
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpm_fast.checks import check_choice
from ddpm_fast.cli.options import UsageError, format_list, require_module
from ddpm_fast.engine import Clip, Threshold
from ddpm_fast.schedules.schedule import Schedule
from ddpm_fast.tables import rows

_FILES = ("model_index.json", "config.json", "scheduler_config.json", "diffusion_pytorch_model*")


@dataclass(frozen=True)
class PretrainedModel:
    """A UNet, with its scheduler's settings translated to this package's arguments."""

    unet: Any  # diffusers has no types
    config: dict[str, Any]  # of its scheduler
    shape: tuple[int, int, int]  # channels, height, width
    files: list[Path]  # the source files
    schedule: Schedule
    prediction: str
    variance: str
    clip: Clip

    def predict(self, x: Tensor, t: Tensor) -> Tensor:
        """The model's output, with its variance half only where `variance` is learned."""
        output: Tensor = self.unet(x.to(self.unet.dtype), t).sample
        if self.variance == "learned":  # diffusers predicts the variance, not its logarithm
            return torch.cat([output[:, : x.shape[1]], output[:, x.shape[1] :].log()], 1)
        return output if self.variance == "learned_range" else output[:, : x.shape[1]]

    def predict_mean(self, x: Tensor, t: Tensor) -> Tensor:
        """The output without any variance half."""
        return self.predict(x, t)[:, : x.shape[1]]

    def compute_digest(self) -> str:
        """A hash of the model's files, independent of their location."""
        digest = hashlib.sha256()
        for file in self.files:
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()[:16]


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an unconditional diffusers pipeline: a Hub name or a directory")


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> PretrainedModel:
    require_module("diffusers", "diffusers")
    import diffusers

    diffusers.utils.logging.set_verbosity_error()  # `_load_unet` reports what matters among its warnings
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks`")  # caused by diffusers, not by the user
    try:
        index = diffusers.DiffusionPipeline.load_config(name)
        components = {key for key in index if not key.startswith("_")}
        if components != {"unet", "scheduler"}:
            raise ValueError(f"it has {', '.join(sorted(components))}: only a unet with a scheduler is supported here")
        if index["unet"][1] != "UNet2DModel":
            raise ValueError(f"its unet is a {index['unet'][1]}, not a UNet2DModel")
        root = Path(name if Path(name).is_dir() else diffusers.DiffusionPipeline.download(name))
        directories = {
            component: root / component if (root / component).is_dir() else root for component in ("unet", "scheduler")
        }
        files = sorted(
            {file for directory in (root, *directories.values()) for item in _FILES for file in directory.glob(item)}
        )
        unet, shape = _load_unet(directories["unet"])
        try:
            scheduler = getattr(diffusers, index["scheduler"][1]).from_pretrained(directories["scheduler"])
        except TypeError as error:
            raise ValueError(f"its scheduler_config.json has a value of the wrong type: {error}") from error
        if "beta_schedule" not in scheduler.config:
            raise ValueError(f"it uses {type(scheduler).__name__}, which has no DDPM schedule")
        config = {key: value for key, value in scheduler.config.items() if not key.startswith("_")}
        ddpm = diffusers.DDPMScheduler.from_config(config).config  # its defaults fill in for what others lack
        prediction, variance = ddpm.prediction_type, (ddpm.variance_type or "fixed_small").removesuffix("_log")
        check_choice("prediction_type", prediction, rows.PREDICTIONS)
        check_choice("variance_type", variance, rows.VARIANCES)
        if unet.config.out_channels not in ((2 * shape[0],) if variance in rows.LEARNED else (shape[0], 2 * shape[0])):
            raise ValueError(f"its unet turns {shape[0]} channels into {unet.config.out_channels}, with {variance=}")
        schedule = Schedule(scheduler.betas)
        clip = ddpm.clip_sample_range if ddpm.clip_sample else None
        if ddpm.thresholding:
            clip = Threshold(ddpm.dynamic_thresholding_ratio, ddpm.sample_max_value or math.inf)
    except Exception as error:  # diffusers, the hub and safetensors raise different types for a bad file
        raise UsageError(f"can't load {name}: {' '.join(str(error).split())}") from error
    unet = torch.nn.Module.to(unet, device, dtype).eval()
    return PretrainedModel(unet, config, shape, files, schedule, prediction, variance, clip)


def _load_unet(directory: Path) -> tuple[Any, tuple[int, int, int]]:
    import diffusers

    unet, loading_info = diffusers.UNet2DModel.from_pretrained(directory, output_loading_info=True)
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(f"its checkpoint lacks the weights {format_list(missing)}")
    if unused := sorted(loading_info["unexpected_keys"]):
        print(f"the unet's config doesn't use the weights {format_list(unused)}", file=sys.stderr)
    if unet.class_embedding is not None or unet.config.in_channels not in (1, 3):
        raise ValueError("it is not an unconditional model of greyscale or RGB images")
    size = unet.config.sample_size
    if size is None:
        raise ValueError(
            f"sample_size is null in {directory / 'config.json'}: set it to the size of the model's images"
        )
    height, width = (size, size) if isinstance(size, int) else size
    factor = 2 ** (len(unet.config.block_out_channels) - 1)
    if min(height, width) < 1 or height % factor or width % factor:
        raise ValueError(f"its sample_size is {size}, but its unet needs a multiple of {factor}")
    return unet, (unet.config.in_channels, height, width)
