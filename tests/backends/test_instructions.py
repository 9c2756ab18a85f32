import os
import re
import subprocess
import sys

import pytest

from tests import toolchain


@pytest.mark.toolchain
def test_half_precision_with_drawn_noise_is_not_bound_by_instructions():
    """An H100 issues about ten instructions for each byte that it moves."""
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(toolchain.find_nvcc()), os.environ["PATH"]])}
    command = [sys.executable, "-m", "benchmarks.instructions"]
    table = subprocess.check_output(command, cwd=toolchain.ROOT, env=environment, text=True)
    for kernel, bytes_moved in {
        "Mix kMinimalFeatures": 4,
        "Step kMinimalFeatures": 6,
        "Step kCommonFeatures": 8,
        "Combine kCommonFeatures": 16,
    }.items():
        for dtype in ("float16", "bfloat16"):
            row = re.search(rf"{kernel}, {dtype}, noise drawn +(\S+) per element.* \[128\]-bit stores", table)
            assert 20 < float(row[1]) < 10 * bytes_moved, row[0]
