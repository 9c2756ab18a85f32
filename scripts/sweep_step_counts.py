"""Sample Gaussian data with its ideal model, for every diffusers scheduler, spacing and step count from 1 to 1,000.

Each case runs a patched scheduler's loop and `ddpm_fast.sample`. They must agree, and give the data's standard
deviation or, with few steps, the unpatched result. Irregular timestep grids and cheap cases run first.
A second run resumes from the output file.
"""

from __future__ import annotations

import argparse
import copy
import gc
import inspect
import json
import math
import multiprocessing
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from torch import Tensor

import ddpm_fast as df

Scheduler = Any  # diffusers' schedulers share no typed interface

DATA_STD = 0.5  # also EDM's sigma_data
SHAPE = (1, 1024)
MAX_STEP_COUNT = 1000
CONVERGED_STEP_COUNT = 20  # with fewer steps the discretisation error dominates, so diffusers is the reference
STD_RANGE = (0.3, 0.8)
MAX_DIFFERENCE = 0.02  # root mean square

# Left out: schedulers of tokens, masks or policies, and those that take their grid from one model's pipeline.
VARIANCE_PRESERVING = """CogVideoXDDIM CogVideoXDPM DDIM DDIMInverse DDIMParallel DDPM DDPMParallel DEISMultistep
DPMSolverMultistep DPMSolverMultistepInverse DPMSolverSDE DPMSolverSinglestep EulerAncestralDiscrete EulerDiscrete
HeunDiscrete KDPM2AncestralDiscrete KDPM2Discrete LCM LMSDiscrete PNDM SASolver TCD UnCLIP UniPCMultistep""".split()  # noqa: SIM905
FLOW = ["FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "FlowMatchLCM"]
EDM = ["CMStochasticIterative", "CosineDPMSolverMultistep", "EDMDPMSolverMultistep", "EDMEuler"]
# These resample from the predicted x0, for a consistency model. The ideal denoiser gives them a smaller variance.
CONSISTENCY = ["CMStochasticIterative", "FlowMatchLCM", "LCM"]
BROWNIAN = ["CosineDPMSolverMultistep", "DPMSolverSDE"]  # each run seeds its own Brownian tree
# Approximate, relative to the others. diffusers' own code dominates: Brownian trees, quadrature, two calls per step.
STEP_COSTS = dict.fromkeys(BROWNIAN, 20) | {"LMSDiscrete": 8, "SASolver": 3}
SPACINGS = {name: {"timestep_spacing": name} for name in ("leading", "linspace", "trailing")}
SPACINGS["karras"] = {"use_karras_sigmas": True}


class Case(NamedTuple):
    name: str
    spacing: str
    step_count: int


@cache
def get_parameters(name: str) -> set[str]:
    cls = getattr(diffusers, f"{name}Scheduler", None)
    is_available = cls is not None and "dummy" not in cls.__module__  # a dummy class lacks an optional dependency
    return set(inspect.signature(cls.__init__).parameters) if is_available else set()


def list_configurations() -> list[tuple[str, str]]:
    """(name, spacing) for each installed scheduler."""
    return [
        (name, spacing)
        for name in (*VARIANCE_PRESERVING, *FLOW, *EDM)
        if (parameters := get_parameters(name))
        for spacing in [
            *([] if "timestep_spacing" in parameters else ["default"]),
            *(key for key, config in SPACINGS.items() if config.keys() <= parameters),
        ]
    ]


@cache
def _construct_scheduler(name: str, **config: object) -> Scheduler:
    """Cached, because some constructors compute a grid of 1,000 steps."""
    return getattr(diffusers, f"{name}Scheduler")(**config)


def make_scheduler(case: Case, **config: object) -> Scheduler:
    defaults = {"clip_sample": False, "sigma_data": DATA_STD}
    config = {name: defaults[name] for name in get_parameters(case.name) & defaults.keys()} | config
    scheduler = copy.deepcopy(_construct_scheduler(case.name, **SPACINGS.get(case.spacing, {}), **config))
    scheduler.set_timesteps(case.step_count)
    if hasattr(scheduler, "disable_corrector"):  # `sample` copies this list, and aliasing is part of a cache key
        scheduler.disable_corrector = list(scheduler.disable_corrector)
    return scheduler


def make_ideal_model(name: str, scheduler: Scheduler) -> Callable[[Tensor, Tensor], Tensor]:
    """The exact prediction for data from N(0, DATA_STD²), which is a multiple of x."""
    if name in EDM:
        return lambda x, t: torch.zeros_like(x)  # the skip connection alone is the ideal denoiser
    if name in FLOW:

        def predict_velocity(x: Tensor, t: Tensor) -> Tensor:
            sigma = t.flatten()[0].item() / scheduler.config.num_train_timesteps
            return x * ((sigma - (1 - sigma) * DATA_STD**2) / ((1 - sigma) ** 2 * DATA_STD**2 + sigma**2))

        return predict_velocity
    alpha_bars = scheduler.alphas_cumprod.double().numpy()
    timesteps = np.arange(len(alpha_bars), dtype=np.float64)

    def predict_epsilon(x: Tensor, t: Tensor) -> Tensor:
        alpha_bar = float(np.interp(t.flatten()[0].item(), timesteps, alpha_bars))
        return x * (math.sqrt(1 - alpha_bar) / (alpha_bar * DATA_STD**2 + 1 - alpha_bar))

    return predict_epsilon


def run_loop(scheduler: Scheduler, model: Callable[[Tensor, Tensor], Tensor], noise: Tensor) -> Tensor:
    """A pipeline's loop. Its calls have the cache keys of `ddpm_fast.sample`'s, so a step is traced only once.

    The first step is the exception: it looks up its own index.
    """
    x = noise * float(getattr(scheduler, "init_noise_sigma", 1.0))
    parameters = inspect.signature(scheduler.step).parameters
    timesteps, x0 = scheduler.timesteps.unbind(), None
    for t_back, t, t_next in zip((None, *timesteps), timesteps, (*timesteps[1:], None), strict=False):
        output = model(scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x, t)
        optional = {"old_pred_original_sample": x0, "timestep_back": t_back, "eta": 0.0, "prev_timestep": t_next}
        optional["order"] = 4  # LMS's default
        keywords = {name: value for name, value in optional.items() if name in parameters}
        result = scheduler.step(**keywords, model_output=output, timestep=t, sample=x, return_dict=False)
        x, x0 = result[0], result[-1]
        if t_back is None and getattr(scheduler, "begin_index", 0) is None:
            scheduler.set_begin_index(0)
    return x


def check_case(case: Case, **config: object) -> tuple[str, str]:
    """A status and its detail. "unsupported": diffusers has no such grid. "rejected": both raise a `ValueError`."""
    try:
        scheduler = make_scheduler(case, **config)
    except (ValueError, ZeroDivisionError) as error:
        return "unsupported", str(error)[:80]
    model = make_ideal_model(case.name, scheduler)
    noise = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    is_inversion = "Inverse" in case.name  # from the data to the noise level of the last timestep
    noise *= (DATA_STD if is_inversion else 1) / noise.std()
    is_converged = case.step_count >= CONVERGED_STEP_COUNT
    runs = [
        lambda: df.sample(model, scheduler, noise=noise),
        lambda: run_loop(df.patch(copy.deepcopy(scheduler)), model, noise),
    ]
    results, errors = [], []
    for run in runs:
        torch.manual_seed(1)
        try:
            results.append(run())
        except Exception as error:
            errors.append(error)
    if errors:
        is_rejected = not results and all(isinstance(error, ValueError) for error in errors)
        return "rejected" if is_rejected else "failed", f"{len(errors)} raised {errors[0]!r:.160}"
    if not is_converged:
        torch.manual_seed(1)
        with suppress(IndexError):  # diffusers overruns a grid that starts with a repeated timestep
            results.append(run_loop(scheduler, model, noise))

    scale = 1.0
    if is_inversion:
        alpha_bar = float(scheduler.alphas_cumprod[int(scheduler.timesteps[-1])])
        scale = DATA_STD / math.sqrt(alpha_bar * DATA_STD**2 + 1 - alpha_bar)
    stds = [scale * float(x.std()) for x in results[:2]]
    low, high = STD_RANGE if is_converged else (0.0, sys.float_info.max)
    low = 0.0 if case.name in CONSISTENCY else low
    compared = [] if case.name in BROWNIAN else [x for x in results[1:] if x.isfinite().all()]
    difference = max((float((x - results[0]).square().mean().sqrt()) for x in compared), default=0.0)
    is_correct = all(low <= std <= high for std in stds) and difference <= MAX_DIFFERENCE * max(1.0, stds[0])
    detail = f"std {stds[0]:.3g}, patched {stds[1]:.3g}, difference {difference:.2g}"
    return "passed" if is_correct else "failed", detail


def is_irregular(case: Case) -> bool:
    """Whether the grid ends in t = -1, as rounding makes some trailing ones, or has as many steps as timesteps."""
    trailing_count = len(np.arange(MAX_STEP_COUNT, 0, -MAX_STEP_COUNT / case.step_count))
    return case.step_count == MAX_STEP_COUNT or (case.spacing == "trailing" and trailing_count > case.step_count)


def list_cases() -> list[Case]:
    """In order of cost, where an irregular grid counts as 20 times cheaper."""
    cases = [Case(*item, count) for item in list_configurations() for count in range(1, MAX_STEP_COUNT + 1)]
    return sorted(
        cases, key=lambda case: case.step_count * STEP_COSTS.get(case.name, 1) / (20 if is_irregular(case) else 1)
    )


def initialize_worker() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()
    gc.freeze()  # or each full collection traverses all of torch and diffusers
    gc.set_threshold(100_000)


def run_case(case: Case) -> tuple[Case, str, str]:
    return case, *check_case(case)


def print_summary(results: dict[Case, tuple[str, str]], case_count: int) -> None:
    groups = defaultdict(list)
    for case, (status, detail) in sorted(results.items()):
        if status in ("failed", "rejected"):
            groups[status, case.name, case.spacing].append((case.step_count, detail))
    for key, group in sorted(groups.items()):
        print(*key, f"({len(group)}):", *(step_count for step_count, _ in group[:12]), "|", group[0][1])
    print(f"{len(results)} of {case_count} cases:", dict(Counter(status for status, _ in results.values())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON Lines file, with one result per case")
    parser.add_argument("--jobs", type=int, default=1, help="the number of worker processes")
    parser.add_argument("--seconds", type=float, help="stop after this time")
    arguments = parser.parse_args()
    start = time.monotonic()
    arguments.output.touch()
    lines = map(json.loads, arguments.output.read_text().splitlines())
    results = {Case(*case): (status, detail) for case, status, detail in lines}
    cases = list_cases()
    with multiprocessing.Pool(arguments.jobs, initialize_worker) as pool, arguments.output.open("a", 1) as output:
        for case, status, detail in pool.imap_unordered(run_case, [case for case in cases if case not in results]):
            results[case] = status, detail
            output.write(json.dumps([case, status, detail]) + "\n")
            if arguments.seconds is not None and time.monotonic() - start > arguments.seconds:
                break
    print_summary(results, len(cases))
    return int(any(status == "failed" for status, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
