"""Options and errors that the subcommands share."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class UsageError(Exception):
    """Invalid user input. It is printed without a traceback."""


def add_device_and_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=parse_device, help="default: a CUDA GPU if there is one, else the CPU")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="default: %(default)s")


def resolve_device(arguments: argparse.Namespace) -> torch.device:
    """The requested device, or the default. Under torchrun, each process uses the GPU of its LOCAL_RANK."""
    device: torch.device = arguments.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not arguments.device and device.type == "cpu" and Path("/dev/nvidiactl").exists():
        print(f"using the CPU: torch {torch.__version__} can't use this machine's GPU", file=sys.stderr)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return device


def list_devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus, *[torch.device("mps", 0)] * torch.backends.mps.is_available()]


def parse_device(text: str) -> torch.device:
    for item in list_devices():
        if text in (str(item), item.type):
            return torch.device(text)
    raise argparse.ArgumentTypeError(
        f"device {text!r} is unavailable: choose from {', '.join(map(str, list_devices()))}"
    )


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer in [0, 2^63)")
    return int(text)


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and count the rest."""
    return ", ".join(map(str, items[:max_count])) + (
        f" and {len(items) - max_count} more" if len(items) > max_count else ""
    )


def require_module(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise UsageError(f"this needs {module}: in a clone of ddpm_fast, run pip install '.[{extra}]'")


def make_generator(seed: int, index: int) -> torch.Generator:
    """An independent generator for item `index`. The seed is hashed, since torch's CPU generator keeps 32 bits."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence([seed, index]).generate_state(1)[0]))
