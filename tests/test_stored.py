"""Pickles and state dicts that earlier versions wrote still load, whole, and work.

Commit 93fad3b (0.1.0) wrote the files in `stored/`, and commit 3052d8a those in `stored/0.2/`, with `torch.save`
under torch 2.11. A file holds an object, and the result that its writer got from it in the matching call here.
"""

import copy
import io
import pickle
import pickletools
import shutil
import subprocess
import sys
import typing
import zipfile
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import ddpm_fast as df
from tests.graphs.fake_cuda import gpu  # noqa: F401

STORED_DIRECTORY = Path(__file__).parent / "stored"
VERSIONS = pytest.mark.parametrize("version", ["", "0.2/"], ids=["0.1", "0.2"])  # a prefix of the file name
X = torch.linspace(-2, 2, 24).reshape(2, 3, 2, 2)
OUTPUT, T = X.sin(), torch.tensor([3, 17])


class Denoiser(nn.Module):
    channels = out_dim = 3
    self_condition = False

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, x, t, x_self_cond=None):
        return x * self.gain


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x).chunk(2, 1)


def run_scheduler(scheduler):
    return scheduler.step(OUTPUT, scheduler.timesteps[1], X)[0] + scheduler.add_noise(X, OUTPUT, T)


# The file's name: the module that it needs, and a call.
PATCHED = {
    "diffusers_ddpm": ("diffusers", run_scheduler),
    "diffusers_ddim": ("diffusers", run_scheduler),
    "monai_ddpm": ("monai", run_scheduler),
    "monai_ddim": ("monai", run_scheduler),
    "lucidrains": ("denoising_diffusion_pytorch", lambda d: d.p_sample(X, 7)[0]),
    "lucidrains_1d": ("denoising_diffusion_pytorch", lambda d: d.p_sample(X.flatten(2), 7)[0]),
    "guided": ("guided_diffusion.respace", lambda d: d.p_sample(lambda x, t: OUTPUT, X, T % 5)["sample"]),
}


def run_thresholded_step(schedule, threshold):
    return df.p_step(schedule, OUTPUT, X, int(schedule.timesteps[1]), clip=threshold)


def make_mhvae():
    """Its last decoder is a bound method, which MHVAE wraps in a module of its own."""
    return df.MHVAE([Layer(12, 6), Layer(3, 4)], [Layer(3, 24), Layer(2, 6).forward], "discretized", 0.25)


def compute_elbo(model):
    return model.elbo(X.flatten(1).tanh(), 2)


def continue_chain(scheduler, x, start, stop=None):
    for t in scheduler.timesteps[start:stop]:
        x = scheduler.step(x.sin(), t, x)[0]
    return x


def sample_flow(flow):
    return df.sample(lambda x, t: x.sin(), flow, noise=X)


def compute_chain_bound():
    return df.chain_bound(lambda x, t: x.sin(), df.Schedule.cosine(5), X.tanh())


def run_pipeline(pipeline):
    return pipeline(num_inference_steps=2, output_type="np").images


# File name -> the module's arguments. They differ in where `patch(graph=True)` puts the wrapper of `forward`.
GRAPHED_MODULES = {"graph_custom_module": (X, T), "graph_sequential": (X,), "graph_instance_forward": (X, T)}


def load_fixture(name):
    return torch.load(STORED_DIRECTORY / f"{name}.pt", weights_only=False)


def call_with_seed(call, *args):
    torch.manual_seed(1)
    return call(*args)


def save_and_load(obj):
    file = io.BytesIO()
    torch.save(obj, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@VERSIONS
@pytest.mark.parametrize("name", PATCHED)
def test_patched_object_loads_and_stays_fused(name, version):
    module, call = PATCHED[name]
    pytest.importorskip(module)
    obj, expected = load_fixture(version + name)
    assert type(obj).__module__.startswith(module.partition(".")[0])
    for item in (obj, save_and_load(obj)):
        torch.testing.assert_close(call_with_seed(call, item), expected)
        calls = df.report(item).values()
        assert any(c.fused for c in calls) and not any(c.fell_back for c in calls)
    torch.testing.assert_close(call_with_seed(call, df.unpatch(copy.deepcopy(obj))), expected)


@pytest.mark.parametrize("patched", [False, True])
def test_patched_module_state_dict_loads(patched):
    library = pytest.importorskip("denoising_diffusion_pytorch")
    state, expected = load_fixture("lucidrains_state_dict")
    diffusion = library.GaussianDiffusion(Denoiser(), image_size=2, timesteps=20)
    (df.patch(diffusion) if patched else diffusion).load_state_dict(state)
    torch.testing.assert_close(call_with_seed(PATCHED["lucidrains"][1], diffusion), expected)


@VERSIONS
def test_schedule_and_threshold_load(version):
    (schedule, threshold), expected = load_fixture(f"{version}schedule_and_threshold")
    fresh = df.Schedule.cosine(20).respace([19, 12, 5, 1])
    assert threshold == df.Threshold(0.9, 2.0) and repr(schedule) == repr(fresh)
    assert np.array_equal(schedule.timesteps, fresh.timesteps)
    np.testing.assert_allclose(schedule.alphas_cumprod, fresh.alphas_cumprod, rtol=1e-12)
    torch.testing.assert_close(call_with_seed(run_thresholded_step, schedule, threshold), expected)
    torch.testing.assert_close(df.ddim_step(schedule, OUTPUT, X, 1), df.ddim_step(fresh, OUTPUT, X, 1))


@VERSIONS
def test_mhvae_state_dict_and_bound_load(version):
    model, bound = load_fixture(f"{version}mhvae")
    assert type(bound) is df.Bound and bound.layers.shape == (2, 2)
    rebuilt = make_mhvae()
    rebuilt.load_state_dict(torch.load(STORED_DIRECTORY / f"{version}mhvae_state_dict.pt"))
    for item in (model, rebuilt):
        torch.testing.assert_close(call_with_seed(compute_elbo, item), bound)


@pytest.mark.parametrize("name", ["dpm_solver", "unipc", "euler_ancestral", "flow_match"])
def test_scheduler_resumes_mid_chain(name):
    pytest.importorskip("diffusers")
    (scheduler, x), expected = load_fixture(f"0.2/mid_chain_{name}")
    for item in (save_and_load(scheduler), scheduler):
        torch.testing.assert_close(call_with_seed(continue_chain, item, x, 3), expected)
        assert df.report(item)["step"].fused == 3


@pytest.mark.parametrize("name", GRAPHED_MODULES)
def test_graphed_module_replays_after_loading(name, gpu):  # noqa: F811
    module, expected = load_fixture(f"0.2/{name}")
    arguments = [tensor.to(gpu.device) for tensor in GRAPHED_MODULES[name]]
    for item in (save_and_load(module), copy.deepcopy(module), module):
        item.to(gpu.device)
        with torch.no_grad():
            for _ in range(6):
                torch.testing.assert_close(item(*arguments).cpu(), expected)
        assert df.report(item)["forward"].replayed > 0
    torch.testing.assert_close(df.unpatch(module)(*arguments).cpu(), expected)
    with pytest.raises(ValueError, match="patch"):
        df.report(module)


def test_graphed_pipeline_stays_patched():
    pytest.importorskip("diffusers")
    pipeline, expected = load_fixture("0.2/graph_pipeline")
    for item in (save_and_load(pipeline), pipeline):
        torch.testing.assert_close(call_with_seed(run_pipeline, item), expected)
        report = df.report(item)
        assert report["scheduler.step"].fused == 2 and "unet.forward" in report


def test_flow_loads_and_samples():
    (flow, respaced), expected = load_fixture("0.2/flow")
    assert flow == df.Flow(shift=3.0) and respaced == flow.respace(4)
    torch.testing.assert_close(sample_flow(respaced), expected)


def test_chain_bound_keeps_field_order():
    bound, fields = load_fixture("0.2/chain_bound")
    assert type(bound) is df.ChainBound
    torch.testing.assert_close(bound._asdict(), fields)
    torch.testing.assert_close(bound, call_with_seed(compute_chain_bound))


@VERSIONS
def test_report_keeps_counts(version):
    report, (text, counts) = load_fixture(f"{version}report")
    for item in (report, save_and_load(report)):
        assert repr(item) == text
        assert {path: (calls.fused, calls.fell_back) for path, calls in item.items()} == counts


def test_benchmark_result_keeps_timings():
    result, (speedup, best, scheduler_share) = load_fixture("0.2/benchmark")
    for item in (result, save_and_load(result)):
        assert (item.speedup("patched"), item.best, item.scheduler_share) == (speedup, best, scheduler_share)
        assert "scheduler.step" in str(item) and list(item.timings) == ["stock", "patched", "graphed"]


@VERSIONS
def test_errors_keep_type_and_message(version):
    errors, messages = load_fixture(f"{version}errors")
    assert type(errors[0]) is df.TimestepError and all(isinstance(error, ValueError) for error in errors)
    assert [str(error) for error in save_and_load(errors)] == messages


@VERSIONS
def test_public_names_resolve_to_current_objects(version):
    public_objects, reference_functions = load_fixture(f"{version}public_names")
    assert {"mse_loss", "Schedule"} < public_objects.keys() and "p_step" in reference_functions
    for namespace, objects in ((df, public_objects), (df.reference, reference_functions)):
        assert objects == {name: getattr(namespace, name) for name in objects}


def find_package_globals(data):
    """The "module name" pairs from this package in a pickle of protocol 2."""
    names = (argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL")
    return {name for name in names if name.startswith("ddpm_fast")}


def read_stored_globals(path):
    with zipfile.ZipFile(path) as archive:
        return find_package_globals(archive.read(next(name for name in archive.namelist() if name.endswith(".pkl"))))


def test_new_pickles_name_public_objects_by_public_path():
    namespaces = [df, *(obj for name in df.__all__ if isinstance(obj := getattr(df, name), ModuleType))]
    for namespace in namespaces:
        for name in namespace.__all__:
            if not isinstance(obj := getattr(namespace, name), ModuleType):
                assert find_package_globals(pickle.dumps(obj, 2)) == {f"{namespace.__name__} {name}"}


def test_type_hints_resolve_under_public_path():
    assert set(typing.get_type_hints(df.ChainBound).values()) == {torch.Tensor}


def test_new_pickles_name_no_implementation_module():
    pytest.importorskip("diffusers")
    names = ("mhvae", "errors", "benchmark", "graph_pipeline", "mid_chain_unipc", *GRAPHED_MODULES)
    buffer = io.BytesIO()
    torch.save([load_fixture(f"0.2/{name}") for name in names], buffer)
    assert {name.split()[0] for name in read_stored_globals(buffer)} == {"ddpm_fast", "ddpm_fast.serialization"}


def test_model_with_fused_layers_names_no_implementation_module():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = df.patch(diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks), layers=True)
    names = find_package_globals(pickle.dumps(model, 2))
    assert names == {"ddpm_fast.serialization FusionMarker", "ddpm_fast.serialization LayoutMarker"}
    assert "layers" in df.report(save_and_load(model))


@pytest.mark.slow
def test_legacy_paths_resolve_after_modules_move(tmp_path):
    """In a copy of the package, one subpackage is renamed and one module becomes a package."""
    package = shutil.copytree(Path(df.__file__).parent, tmp_path / "ddpm_fast", ignore=lambda *_: ["__pycache__"])
    (package / "elbo").rename(package / "moved")
    (package / "losses").mkdir()
    (package / "losses.py").rename(package / "losses/implementation.py")
    (package / "losses/__init__.py").touch()
    for path in package.rglob("*.py"):
        source = path.read_text(encoding="utf-8").replace("ddpm_fast.elbo", "ddpm_fast.moved")
        path.write_text(source.replace("ddpm_fast.losses", "ddpm_fast.losses.implementation"), encoding="utf-8")
    names = sorted(set().union(*map(read_stored_globals, STORED_DIRECTORY.rglob("*.pt"))))
    names.sort(key=lambda name: "elbo.mhvae" not in name)  # so that a removed module triggers the first import
    script = """
import io, pickle, sys
objects = [pickle.Unpickler(io.BytesIO()).find_class(*name.split()) for name in sys.argv[1:]]
print(sum(map(callable, objects)), "ddpm_fast.moved" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, *names], cwd=tmp_path, text=True)
    assert output.split() == [str(len(names)), "True"]
