"""Counts the CUDA kernels' instructions and registers, without a GPU: python -m benchmarks.instructions [CUBIN]

The count is the longest path through a kernel's sm_90 code that doesn't trap, over the elements of one thread.
Predicated instructions count, and so does every operand that the variant allows, so it is an upper bound. An H100
issues about ten instructions in the time that it moves one byte. Given a CUBIN, it counts every map kernel in that.
kMinimalFeatures and kCommonFeatures are the sets of operands that `csrc/math/` names for each kernel.
"""

import argparse
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from triton import knobs

CSRC = Path(__file__).resolve().parents[1] / "csrc"
LANES = 4  # a thread that draws takes this many groups of elements, in a loop or in line

ACCESSES = {
    "bfloat16": "PackedAccess<BFloat, 8, {}>",
    "float16": "PackedAccess<Half, 8, {}>",
    "mixed": "MixedAccess<{}>",
}
CASES = {
    f"{kernel} {features}, {dtype}, noise {noise}": (
        f"{body}<Math<signature::{kernel}>, {access.format(f'Math<signature::{kernel}>::{features}')}>"
    )
    for kernel, sets in {
        "Mix": ["kMinimalFeatures"],
        "Step": ["kMinimalFeatures", "kCommonFeatures"],
        "Combine": ["kMinimalFeatures", "kCommonFeatures"],
    }.items()
    for features in sets
    for dtype, access in ACCESSES.items()
    for noise, body in (("drawn", "NoisyBody"), ("given", "MapBody"))
}


def read_command_output(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def compile_cases(directory):
    lines = ['#include "cuda/grid.cuh"', "namespace ddpm::gpu {"]
    for number, body in enumerate(CASES.values()):
        lines += [f"struct Case{number} : {body} {{}};", f"void* case{number} = (void*)map_kernel<Case{number}>;"]
    source, cubin = directory / "cases.cu", directory / "cases.cubin"
    source.write_text("\n".join([*lines, "}"]))
    read_command_output(
        "nvcc", "-std=c++17", "-O3", "-arch=sm_90", "--prec-div=false", "-cubin", f"-I{CSRC}", source, "-o", cubin
    )
    return cubin


def find_longest_path(listing):
    """In instructions. The only loop that a map kernel has is over the lanes."""
    code = re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(@!?U?P\d )?\s*([A-Z0-9_]+)(.*?);", listing, re.M)

    def get_branch_target(index):
        return int(code[index][2].split()[-1], 16) // 16

    @cache
    def find_longest_suffix(index, iterations_left):
        start = index
        while code[index][1] not in ("BRA", "EXIT", "CALL"):
            index += 1
        guard, operation, operands = code[index]
        path_lengths = (
            [find_longest_suffix(index + 1, iterations_left)]
            if operation != "CALL" and (guard or "," in operands)
            else []
        )
        if operation == "EXIT":
            path_lengths.append(0)
        elif operation == "BRA" and get_branch_target(index) > index:
            path_lengths.append(find_longest_suffix(get_branch_target(index), iterations_left))
        elif operation == "BRA" and iterations_left:
            path_lengths.append(find_longest_suffix(get_branch_target(index), iterations_left - 1))
        return index - start + 1 + max(path_lengths, default=-float("inf"))

    return find_longest_suffix(0, LANES - 1)


def measure_kernels(cubin):
    """Yields each map kernel's name, its longest path, its registers and the widths of its stores."""
    dump = knobs.nvidia.cuobjdump.path
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", read_command_output(dump, "-res-usage", cubin)))
    for listing in read_command_output(dump, "-sass", cubin).split("Function : ")[1:]:
        if "map_kernel" in (symbol := listing.split()[0]):
            widths = sorted({int(bits or 32) for bits in re.findall(r"STG\.E(?:\.U?(\d+))?", listing)})
            yield read_command_output("c++filt", symbol).strip(), find_longest_path(listing), registers[symbol], widths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubin", nargs="?", type=Path)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for name, instructions, registers, widths in measure_kernels(
            parser.parse_args().cubin or compile_cases(Path(directory))
        ):
            case = re.search(r"Case(\d+)", name)
            label, body = list(CASES.items())[int(case[1])] if case else (name.replace("ddpm::", ""), name)
            packed = re.search(r"PackedAccess<[\w:]+, (\d+)", body)
            elements = (int(packed[1]) if packed else 4 if "Mixed" in body else 1) * (LANES if "Noisy" in body else 1)
            rows.append(
                f"{label:45} {instructions / elements:6.1f} per element, {registers:>3} registers, {widths}-bit stores"
            )
    print("\n".join(sorted(rows)))


if __name__ == "__main__":
    main()
