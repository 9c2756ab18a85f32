"""Builds csrc/ with CMake and Ninja. The native code needs no torch, so build isolation is fine.

TORCH_CUDA_ARCH_LIST names the GPUs to compile for, in torch's notation ("8.0;9.0+PTX", "Hopper",
"native"). Unset, it means the GPUs present. Empty, it means none.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MIN_ARCHITECTURE = 70  # the kernels' __grid_constant__ arguments need sm_70
# The names that torch.utils.cpp_extension takes.
NAMED_ARCHITECTURES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0;5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


def find_nvcc() -> str | None:
    if explicit := os.environ.get("CUDACXX"):
        return shutil.which(explicit)
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )


def read_command_output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def expand_architecture(entry: str, supported: list[int]) -> list[str]:
    """Expand a family name, such as "Ampere", to those of its architectures that nvcc supports."""
    name = entry.removesuffix("+PTX")
    if name not in NAMED_ARCHITECTURES:
        return [entry]
    family = NAMED_ARCHITECTURES[name].removesuffix("+PTX").split(";")
    members = [item for item in family if int(item.replace(".", "")) in supported] or family
    return [*members[:-1], members[-1] + "+PTX" * (name != entry or NAMED_ARCHITECTURES[name].endswith("+PTX"))]


def parse_architectures(text: str, supported: list[int]) -> dict[str, bool]:
    """{"90": with PTX, ...} from "9.0+PTX;..."."""
    architectures: dict[str, bool] = {}
    for entry in (item for word in re.findall(r"[^;,\s]+", text) for item in expand_architecture(word, supported)):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}: write entries such as 8.6, 9.0+PTX or Hopper")
        code = match[1] + match[2]
        architectures[code] = architectures.get(code, False) or bool(match[3])
    return architectures


def detect_gpus() -> list[int]:
    output = read_command_output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted({int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)", output, re.M)})


def select_cuda_architectures() -> dict[str, bool]:
    requested_list, nvcc = os.environ.get("TORCH_CUDA_ARCH_LIST"), find_nvcc()
    supported = (
        sorted({int(n) for n in re.findall(r"sm_(\d+)", read_command_output(nvcc, "--list-gpu-code"))}) if nvcc else []
    )
    if requested_list and requested_list.strip() and not supported:
        raise SystemExit(
            f"TORCH_CUDA_ARCH_LIST is {requested_list!r}, but there is no nvcc: "
            "set CUDA_HOME, or unset the list to use Triton"
        )
    if requested_list is None:  # a GPU that this nvcc doesn't support uses another backend
        requested = {str(gpu): False for gpu in detect_gpus() if gpu in supported}
    elif requested_list.strip() == "native":  # as in torch: capped at the newest there is, and the newest with PTX
        capped = [min(gpu, supported[-1]) for gpu in detect_gpus()]
        requested = {str(gpu): gpu == capped[-1] for gpu in capped if gpu in supported}
    else:
        requested = parse_architectures(requested_list, supported)
    for code in list(requested):
        if (number := int(code.rstrip("af"))) not in supported:
            supported_list = ", ".join(f"{item / 10:.1f}" for item in supported)
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST asks for sm_{code}, which {nvcc} can't compile. It has {supported_list}"
            )
        if number < MIN_ARCHITECTURE:
            print(
                f"sm_{code} is left to the torch backend: the CUDA kernels need sm_{MIN_ARCHITECTURE}", file=sys.stderr
            )
            del requested[code]
    return requested


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extensions(self) -> None:
        import pybind11

        destination = Path(self.get_ext_fullpath("ddpm_fast._native")).resolve().parent
        if not ARCHITECTURES:  # remove a stale module from an earlier build
            for stale in destination.glob("_cuda.*"):
                stale.unlink()
        label = " ".join(f"sm_{code}{'+PTX' * ptx}" for code, ptx in ARCHITECTURES.items())
        settings = {
            "CMAKE_BUILD_TYPE": os.environ.get("DDPM_BUILD_TYPE", "Release"),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": destination,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "DDPM_CUDA_ARCHITECTURES": ";".join(code + ("" if ptx else "-real") for code, ptx in ARCHITECTURES.items()),
        }
        if ARCHITECTURES and (nvcc := find_nvcc()):
            settings |= {"CMAKE_CUDA_COMPILER": nvcc, "DDPM_CUDA_LABEL": label}
            # NVIDIA's wheels keep the runtime in lib/, while their nvcc looks in lib64/.
            libraries = [os.environ.get("LIBRARY_PATH"), str(Path(nvcc).resolve().parents[1] / "lib")]
            os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
        # With the same relative paths in every checkout and kind of install, ccache can share their objects.
        root = Path(__file__).resolve().parent
        build_directory = root / "build" / f"cmake-{sys.implementation.cache_tag}"
        os.environ.setdefault("CCACHE_BASEDIR", str(root))
        options = [f"-D{key}={value}" for key, value in settings.items()]
        # --fresh, because CMake's cache refers to tools in a deleted build environment.
        subprocess.run(
            ["cmake", "--fresh", "-GNinja", "-S", root / "csrc", "-B", build_directory, *options], check=True
        )
        subprocess.run(["cmake", "--build", build_directory], check=True)


if __name__ == "__main__":
    ARCHITECTURES = select_cuda_architectures()
    modules = ["_native", "_cuda"] if ARCHITECTURES else ["_native"]
    setup(ext_modules=[Extension(f"ddpm_fast.{name}", []) for name in modules], cmdclass={"build_ext": CMakeBuild})
