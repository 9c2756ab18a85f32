"""Compare every backend with the reference and with torch's noise, on this hardware."""

from __future__ import annotations

import argparse

import torch

import ddpm_fast.backends as backends
from ddpm_fast.backends import noise
from ddpm_fast.cli import options, verify, verify_layers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=options.parse_device, help="default: all")
    parser.add_argument(
        "--backend", choices=backends.BACKEND_MODULES, help="fails if it can't run (default: all that can)"
    )
    parser.add_argument("--dtype", choices=options.DTYPES, help="default: all")


def run(arguments: argparse.Namespace) -> int:
    outcomes = []
    for device in [options.resolve_device(arguments)] if arguments.device else options.list_devices():
        for name in (*backends.PREFERENCE.get(device.type, ()), "torch"):
            if arguments.backend not in (None, name):
                continue
            if unsupported_reason := backends.get_unsupported_reason(name, device):
                print(f"{device} {name}: skipped, {unsupported_reason}")
                continue
            for dtype_name in [arguments.dtype] if arguments.dtype else options.DTYPES:
                print(f"{device} {name} {dtype_name}: ", end="", flush=True)
                outcomes.append(_check_backend(name, device, options.DTYPES[dtype_name]))
    if not outcomes:
        raise options.UsageError(f"the {arguments.backend} backend can't run here, so nothing was checked")
    failures = outcomes.count(False)
    print(f"{failures} failed" if failures else "all agree")
    return 1 if failures else 0


def _check_backend(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    with backends.use_backend(name):
        try:
            choice = backends.choose_backend(device, dtype)
            results = list(verify.find_mismatches(device, dtype))
            if name in ("triton", "torch"):  # the layers' kernels and their eager form
                results += verify_layers.compare_layers(device, dtype)
        except Exception as error:  # one broken backend must not hide the others' results
            print(f"FAILED, {error}")
            return False
    error_messages = [f"{op_name}: {error_message}" for op_name, error_message in results if error_message]
    if name != "torch" and not choice.fuses_noise and noise.is_noise_stream_supported(device, dtype):
        error_messages += choice.notes  # the results are correct only because torch.randn draws the noise
    if error_messages:
        print("FAILED", *error_messages, sep="\n  ")
    else:
        print(f"{len(results)} comparisons agree", *choice.notes * (name != "torch"), sep="; ")
    return not error_messages
