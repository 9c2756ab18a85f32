import torch

from benchmarks.suite import DEVICE, SUITES
from ddpm_fast.cli.info import describe_device


def pytest_addoption(parser):
    parser.addoption("--suite", choices=SUITES, default="full", help="which ops and sizes to time")
    parser.addoption(
        "--section", action="append", help="a section of the op suite, such as core; repeatable (default: all)"
    )
    parser.addoption("--no-compile", action="store_true", help="skip torch.compile")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info.update(device=describe_device(DEVICE), torch=torch.__version__)


def pytest_benchmark_update_json(output_json):
    for benchmark in output_json["benchmarks"]:
        benchmark["stats"].pop("data", None)  # every round's time: hundreds of megabytes
