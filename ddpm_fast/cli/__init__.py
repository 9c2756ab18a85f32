"""The `ddpm-fast` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from ddpm_fast import __version__
from ddpm_fast.cli import bench, bound, check, info, sample
from ddpm_fast.cli.options import UsageError
from ddpm_fast.tables.table import TimestepError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ddpm-fast", description="Fused kernels for diffusion models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (sample, bound, bench, check, info):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (UsageError, TimestepError, argparse.ArgumentTypeError) as error:
        print(f"ddpm-fast {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, torch.OutOfMemoryError):
        size_option = "--shape" if arguments.command == "bench" else "--batch"
        print(f"ddpm-fast {arguments.command}: error: out of memory: try a smaller {size_option}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
