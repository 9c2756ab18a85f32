import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.toolchain import ROOT


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A directory with an untrained pipeline for 8x8 RGB images, of 20 timesteps."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks)
    directory = tmp_path_factory.mktemp("model")
    scheduler = diffusers.DDPMScheduler(20, 0.01, 0.3, variance_type="fixed_large")
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def edited_model(tiny_model, tmp_path):
    """Makes a copy of `tiny_model` with changes to the configs."""

    def edit(unet=(), scheduler=(), index=()):
        directory = shutil.copytree(tiny_model, tmp_path / "edited", dirs_exist_ok=True)
        changes = {"unet/config.json": unet, "scheduler/scheduler_config.json": scheduler, "model_index.json": index}
        for name, change in changes.items():
            (directory / name).write_text(json.dumps(json.loads((directory / name).read_text()) | dict(change)))
        return str(directory)

    return edit


DELAYED_RANK_SCRIPT = """
import datetime, os, sys, time
import torch.distributed as dist
from ddpm_fast.cli import main

init_process_group, all_reduce = dist.init_process_group, dist.all_reduce


def init_with_short_timeout(backend, timeout=datetime.timedelta(seconds=1)):
    init_process_group(backend, timeout=timeout)


def all_reduce_late(values):
    time.sleep(2 * int(os.environ["RANK"]))
    all_reduce(values)


dist.init_process_group, dist.all_reduce = init_with_short_timeout, all_reduce_late
sys.exit(main())
"""


@pytest.fixture
def torchrun():
    """Runs a command in two processes, one of which ends later than a (shortened) default timeout allows."""

    def run(*command):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
        line = [sys.executable, *launcher, "--no-python", sys.executable, "-c", DELAYED_RANK_SCRIPT, *command]
        return subprocess.run(line, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout

    return run
