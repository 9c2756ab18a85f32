"""Traced schedulers under torch's compilers and modes, and without a GPU sync."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import ddpm_fast as df
from ddpm_fast.integrations.patching import state
from tests.integrations.compare import get_fallback_reasons, make_pair
from tests.integrations.tracing.cases import CASES, STEPS, Case, assert_equivalent, parametrize_cases

OUTPUT, X = Case("").make_inputs(0)
COMMON_CASES = [
    Case(name) for name in ("FlowMatchEulerDiscrete", "EulerAncestralDiscrete", "UniPCMultistep", "PNDM", "LCM")
]


def run_chain(case, scheduler, x=X, output=OUTPUT):
    for i, t in enumerate(scheduler.timesteps.unbind()):
        if hasattr(scheduler, "scale_model_input"):
            scheduler.scale_model_input(x, t)
        x = case.step(scheduler, i, t, output, x)[0]
    return x


class StepModule(torch.nn.Module):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler = scheduler
        scheduler.set_begin_index(0)

    def forward(self, output, x):
        return self.scheduler.step(output, self.scheduler.timesteps[0], x, return_dict=False)[0]


@parametrize_cases([Case("FlowMatchEulerDiscrete"), Case("DPMSolverMultistep")])
def test_steps_compile_in_one_graph(case):
    torch.compiler.reset()
    original, patched = map(StepModule, make_pair(case.make()))
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    for _ in range(2):
        assert_equivalent(compiled(OUTPUT, X), original(OUTPUT, X))
    assert patched.scheduler.step_index == 2


def test_noising_compiles_in_one_graph():
    torch.compiler.reset()
    original, patched = make_pair(Case("LCM").make())
    arguments = X, OUTPUT, torch.tensor([5, 900])
    compiled = torch.compile(lambda *a: patched.add_noise(*a), backend="eager", fullgraph=True)
    assert_equivalent(compiled(*arguments), original.add_noise(*arguments))


@pytest.mark.parametrize(
    "convert",
    [
        lambda module: torch.export.export(module, (X, X + 1)).module(),
        lambda module: make_fx(module)(X, X + 1),
        lambda module: lambda output, x: torch.vmap(module)(output[None], x[None])[0],
    ],
    ids=["export", "make_fx", "vmap"],
)
def test_export_and_transforms(convert):
    case = Case("FlowMatchEulerDiscrete")
    assert_equivalent(convert(StepModule(df.patch(case.make())))(OUTPUT, X), StepModule(case.make())(OUTPUT, X))


def test_fake_and_meta_tensors():
    case = Case("FlowMatchEulerDiscrete")
    fake, meta = StepModule(df.patch(case.make())), StepModule(df.patch(case.make()))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert fake(mode.from_tensor(OUTPUT), mode.from_tensor(X)).shape == X.shape
    assert meta(OUTPUT.to("meta"), X.to("meta")).is_meta


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function is not torch.ops.aten.promote_types.default:
            self.names.append(str(function))
        return function(*args, **(kwargs or {}))


@parametrize_cases([Case(name) for name in ("FlowMatchEulerDiscrete", "UniPCMultistep", "PNDM")])
def test_step_is_one_op(case):
    scheduler = df.patch(case.make())
    timesteps = scheduler.timesteps.unbind()
    with OpRecorder() as ops:
        for i, t in enumerate(timesteps):
            case.step(scheduler, i, t, OUTPUT, X)
    assert len(ops.names) == len(timesteps) and all(name.startswith("ddpm_fast.") for name in ops.names)


class FakeDeviceTensor(torch.Tensor):
    """A fake GPU tensor, which records every op that accesses its values."""

    is_cpu = False
    accesses = []  # noqa: RUF012
    METADATA = "__get__ untyped_storage storage_offset stride numel is_contiguous is_inference unbind detach flatten"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        if name not in cls.METADATA.split():
            cls.accesses.append("read" if name in ("to", "copy_") else name)
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if name in ("to", "copy_") else result


@pytest.fixture
def make_device_scheduler(monkeypatch):
    """Makes a patched scheduler whose `set_timesteps` leaves the timesteps and sigmas on the fake GPU."""
    monkeypatch.setattr(state, "_BASE_TENSOR_TYPES", (*state._BASE_TENSOR_TYPES, FakeDeviceTensor))

    def make(case):
        class DeviceScheduler(type(case.make())):
            def set_timesteps(self, *args, **kwargs):
                super().set_timesteps(*args, **kwargs)
                for name in {"timesteps", "sigmas"} & vars(self).keys():
                    vars(self)[name] = torch.Tensor._make_subclass(FakeDeviceTensor, vars(self)[name].clone())

        return df.patch(DeviceScheduler(**case.config))

    return make


@parametrize_cases(COMMON_CASES)
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode], ids=["default", "inference"])
def test_chain_reads_nothing_from_the_device(case, context, make_device_scheduler):
    scheduler = make_device_scheduler(case)
    with context():
        for _ in range(2):
            case.restart(scheduler)
            FakeDeviceTensor.accesses.clear()
            torch.manual_seed(0)
            result = run_chain(case, scheduler)
            assert not FakeDeviceTensor.accesses and not get_fallback_reasons(scheduler)
    torch.manual_seed(0)
    assert_equivalent(result, run_chain(case, case.make()), tolerance=1e-4)


@pytest.mark.parametrize("view", [lambda sigmas: sigmas, lambda sigmas: sigmas.data], ids=["directly", "through .data"])
def test_edit_on_the_device_is_read_once(view, make_device_scheduler):
    case = Case("FlowMatchEulerDiscrete")
    original, scheduler = case.make(), case.restart(make_device_scheduler(case))
    run_chain(case, scheduler)
    for item in (original, case.restart(scheduler)):
        view(item.sigmas).mul_(0.9)
    FakeDeviceTensor.accesses.clear()
    assert_equivalent(run_chain(case, scheduler), run_chain(case, original))
    assert FakeDeviceTensor.accesses.count("read") == 1 and not get_fallback_reasons(scheduler)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode], ids=["default", "inference"])
def test_write_to_device_timesteps_is_detected(context, make_device_scheduler):
    case = Case("DDIMInverse")
    original, scheduler = case.make(), case.restart(make_device_scheduler(case))
    with context():
        before = run_chain(case, scheduler)
        for item in (original, scheduler):
            item.timesteps.data[1:].add_(40)
        after = run_chain(case, scheduler)
    assert_equivalent(after, run_chain(case, original))
    assert not torch.allclose(after, before) and not get_fallback_reasons(scheduler)


@parametrize_cases(COMMON_CASES)
def test_timestep_data_ptr_costs_at_most_one_read_per_step(case, make_device_scheduler):
    """A compiled model calls `data_ptr` on its timestep."""
    original, scheduler = case.make(), case.restart(make_device_scheduler(case))
    FakeDeviceTensor.accesses.clear()
    for i, t in enumerate(scheduler.timesteps.unbind()):
        t.data_ptr()
        actual = case.step(scheduler, i, t, OUTPUT, X, torch.Generator().manual_seed(i))
        assert_equivalent(
            actual, case.step(original, i, original.timesteps[i], OUTPUT, X, torch.Generator().manual_seed(i))
        )
    assert FakeDeviceTensor.accesses.count("read") <= len(original.timesteps) and not get_fallback_reasons(scheduler)


@pytest.mark.parametrize(("name", "reads"), [("FlowMatchEulerDiscrete", 1), ("LCM", STEPS)])
def test_copied_timestep_is_read_only_where_the_library_reads_it(name, reads, make_device_scheduler):
    case = Case(name)
    original, scheduler = case.make(), case.restart(make_device_scheduler(case))
    timesteps = [t.clone() for t in scheduler.timesteps]
    for _ in range(3):  # the second chain starts from the final state of the first, so it is traced too
        case.restart(scheduler), case.restart(original)
        FakeDeviceTensor.accesses.clear()
        for i, t in enumerate(timesteps):
            actual = case.step(scheduler, i, t, OUTPUT, X, torch.Generator().manual_seed(i))
            assert_equivalent(
                actual, case.step(original, i, original.timesteps[i], OUTPUT, X, torch.Generator().manual_seed(i))
            )
    assert FakeDeviceTensor.accesses.count("read") == reads and not get_fallback_reasons(scheduler)


@pytest.mark.gpu
@parametrize_cases([case for case in CASES if case.name not in ("HeliosDMD", "DDPMWuerstchen", "SCM", "CogVideoXDPM")])
@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode], ids=["default", "inference"])
def test_cached_chain_makes_no_sync(case, context):
    scheduler, x, output = df.patch(case.make("cuda")), X.cuda(), OUTPUT.cuda()
    try:
        for mode in ("default", "error"):
            with context():
                case.restart(scheduler, "cuda")
                torch.cuda.set_sync_debug_mode(mode)
                run_chain(case, scheduler, x, output)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not get_fallback_reasons(scheduler)


@pytest.mark.gpu
@parametrize_cases([Case("DDPM"), Case("DDIM"), Case("DDIMInverse")])
def test_write_to_gpu_timesteps_is_detected(case):
    results = []
    for scheduler in (case.make("cuda"), df.patch(case.make())):
        run_chain(case, case.restart(scheduler, "cuda"), X.cuda(), OUTPUT.cuda())
        scheduler.timesteps.data.add_(40)
        torch.manual_seed(0)
        results.append(run_chain(case, scheduler, X.cuda(), OUTPUT.cuda()))
    assert_equivalent(*results, tolerance=1e-4)
