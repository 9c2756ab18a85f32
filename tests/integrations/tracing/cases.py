"""diffusers' schedulers, and how to drive each through a chain."""

import inspect
import sys
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType

import numpy as np
import pytest
import torch

from tests.integrations.compare import randn

diffusers = pytest.importorskip("diffusers")

SHAPE, STEPS = (2, 3, 4, 4), 6
V, X0 = {"prediction_type": "v_prediction"}, {"prediction_type": "sample"}
KARRAS = {"use_karras_sigmas": True}
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}


@dataclass
class Case:
    name: str
    config: dict = field(default_factory=dict)
    keywords: dict = field(default_factory=dict)  # for `step`

    def __str__(self):
        return "-".join([self.name, *(f"{k}={v}" for k, v in {**self.config, **self.keywords}.items())])

    @property
    def shape(self):
        return (2, 3, 2, 2, 4) if self.name == "HeliosDMD" else SHAPE

    def make(self, device="cpu"):
        if not hasattr(diffusers, f"{self.name}Scheduler") and self.name != "ConsistencyDecoder":
            pytest.skip(f"diffusers {diffusers.__version__} has no {self.name}Scheduler")
        try:
            return self.restart(getattr(diffusers.schedulers, f"{self.name}Scheduler")(**self.config), device)
        except TypeError as error:
            if self.name.startswith("Helios") and "return arrays must be of ArrayType" in str(error):
                pytest.skip(f"diffusers' Helios passes tensors to np.linspace, which NumPy {np.__version__} rejects")
            raise

    def restart(self, scheduler, device="cpu", steps=STEPS):
        options = {"stage_index": 0} if self.name.startswith("Helios") else {}
        if self.name == "LTXEulerAncestralRF":
            options = {"sigmas": np.linspace(1, 0, steps + 1).tolist()}
        steps = 2 if self.name in ("ConsistencyDecoder", "SCM") else steps
        scheduler.set_timesteps(steps, device=device, **options)
        return scheduler

    def get_timesteps(self, scheduler):
        """As its pipeline passes them."""
        timesteps = scheduler.timesteps[:-1] if self.name in ("DDPMWuerstchen", "SCM") else scheduler.timesteps
        return [t.expand(SHAPE[0]) if self.name == "DDPMWuerstchen" else t for t in timesteps]

    def step(self, scheduler, i, t, output, x, generator=None, **keywords):
        keywords = {"model_output": output, "timestep": t, "sample": x, **self.keywords, **keywords}
        if "generator" in inspect.signature(scheduler.step).parameters:
            keywords["generator"] = generator
        if self.name == "CogVideoXDPM":
            previous_timestep = scheduler.timesteps[i - 1] if i else None
            keywords.update(old_pred_original_sample=output.flip(0) if i else None, timestep_back=previous_timestep)
        if self.name == "HeliosDMD":
            all_timesteps = scheduler.timesteps
            keywords.update(cur_sampling_step=i, dmd_noisy_tensor=output.flip(0), dmd_sigmas=scheduler.sigmas)
            keywords.update(dmd_timesteps=all_timesteps, all_timesteps=all_timesteps)
        return scheduler.step(**keywords)

    def make_inputs(self, i, dtype=torch.float32, device="cpu"):
        """A model's output and a sample."""
        return [randn(*self.shape, seed=2 * i + j, dtype=dtype).to(device) for j in range(2)]


NAMES = """CMStochasticIterative CogVideoXDDIM CogVideoXDPM ConsistencyDecoder DDIMInverse DDIMParallel DDPMParallel
DDPMWuerstchen DEISMultistep DPMSolverMultistep DPMSolverMultistepInverse DPMSolverSinglestep EDMDPMSolverMultistep
EDMEuler EulerAncestralDiscrete EulerDiscrete FlowMapEulerDiscrete FlowMatchEulerDiscrete FlowMatchHeunDiscrete
FlowMatchLCM Helios HeliosDMD HeunDiscrete IPNDM KDPM2AncestralDiscrete KDPM2Discrete LCM LMSDiscrete
LTXEulerAncestralRF MiniMaxH3 PNDM SASolver SCM TCD UnCLIP UniPCMultistep"""
DEFAULTS = [Case(name) for name in NAMES.split()]
VARIANTS = [
    Case("DDIMParallel", V, {"eta": 0.6, "use_clipped_model_output": True}),
    Case("DEISMultistep", {"solver_order": 3, **V}),
    Case("DPMSolverMultistep", {"solver_order": 3, **KARRAS}),
    Case("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++", **KARRAS}),
    Case("DPMSolverMultistep", {"solver_type": "heun", **X0}),
    Case("DPMSolverMultistep", FLOW),
    Case("DPMSolverSinglestep", {"algorithm_type": "sde-dpmsolver++", "lower_order_final": True}),
    Case("EDMDPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}),
    Case("EulerAncestralDiscrete", V),
    Case("EulerDiscrete", KARRAS, {"s_churn": 2.0, "s_noise": 1.1}),
    Case("EulerDiscrete", X0, {"return_dict": False}),
    Case("FlowMatchEulerDiscrete", {"shift": 3.0, "stochastic_sampling": True}),
    Case("Helios", {"scheduler_type": "euler"}),
    Case("HeunDiscrete", {"clip_sample": True}),
    Case("LCM", {"clip_sample": True, **V}),
    Case("PNDM", {"skip_prk_steps": True, **V}),
    Case("SASolver", {"predictor_order": 3, "corrector_order": 4}),
    Case("UniPCMultistep", {"solver_order": 3, "disable_corrector": [1]}),
    Case("UniPCMultistep", FLOW),
]
CASES = DEFAULTS + VARIANTS


@cache
def copy_scheduler_class(cls):
    """`cls` from a copy of its module in another package. Wan's UniPC and DPM-Solver++ are edited copies like it."""
    module = sys.modules[f"copied_{cls.__name__}"] = ModuleType(f"copied_{cls.__name__}")
    module.__package__ = "diffusers.schedulers"  # for its relative imports
    exec(inspect.getsource(sys.modules[cls.__module__]), vars(module))
    return getattr(module, cls.__name__)


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def assert_equivalent(actual, expected, tolerance=1e-5):
    """The same structure, types and dtypes. Data agrees to `tolerance` of its typical size, and the rest exactly."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_equivalent(list(actual.values()), list(expected.values()), tolerance)
        assert set(getattr(actual, "__dict__", ())) == set(getattr(expected, "__dict__", ()))
    elif isinstance(expected, (list, tuple)):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_equivalent(actual_item, expected_item, tolerance)
    elif isinstance(expected, torch.Tensor) and expected.ndim > 1 and tolerance is None:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    elif isinstance(expected, torch.Tensor):
        size = max(1.0, expected.double().nan_to_num(0, 0, 0).abs().mean().item())
        relative_tolerance = (
            tolerance if expected.ndim > 1 else 0 if expected.is_cpu else 1e-6
        )  # a GPU rounds differently
        actual = actual if actual.ndim else actual.to(expected.device)  # a number that a step computes stays on the CPU
        torch.testing.assert_close(
            actual, expected, rtol=relative_tolerance, atol=relative_tolerance * size, equal_nan=True
        )
    else:
        np.testing.assert_equal(actual, expected)


def get_attributes(scheduler):
    attributes = vars(scheduler)
    return {
        name: attributes[name] for name in sorted(attributes) if name != "_ddpm_fast" and not callable(attributes[name])
    }
