import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.support import LINEAR, assert_within, randn, to_float64_array

FLOW, SHAPE = df.Flow(3.0).respace(7), (3, 5, 33)


@pytest.mark.parametrize("shift", [0.3, 1, 3.0, 7.1])
@pytest.mark.parametrize("steps", [1, 2, 28])
def test_shift_applies_once(steps, shift):
    flow = df.Flow(shift).respace(steps)
    np.testing.assert_allclose(flow.timesteps, df.reference.flow_timesteps(steps, shift), rtol=1e-12)
    assert (flow.sigmas[0], flow.sigmas[-1], flow.steps) == (1, 0, steps)
    assert flow == df.Flow(shift).respace(50).respace(steps) == flow.respace(flow.timesteps[::-1])
    df.euler_step(flow, X, X, 1.0)
    assert b"Table" not in pickle.dumps(flow)
    assert flow == pickle.loads(pickle.dumps(flow)) == flow.respace(torch.tensor(steps))


def test_one_step_goes_from_noise_to_data():
    flow, (x0, z) = df.Flow(3.0).respace(1), randn(2, *SHAPE)
    assert flow.sigmas == (1, 0)
    torch.testing.assert_close(df.euler_step(flow, z - x0, z, 1), x0)
    torch.testing.assert_close(df.sample(lambda x, t: z - x0, flow, noise=z), x0)


@pytest.mark.parametrize("clip", [None, 0.8])
@pytest.mark.parametrize("form", ["float", "rounded", "0-d", "per sample"])
def test_euler_step(device, dtype, form, clip):
    v, uncond, x = randn(3, *SHAPE, device=device, dtype=dtype)
    times = torch.tensor(FLOW.timesteps, dtype=torch.float32, device=device)
    t = {"float": FLOW.timesteps[2], "rounded": times[2].item(), "0-d": times[6], "per sample": times[[0, 6, 3]]}[form]
    results = df.euler_step(FLOW, v, x, t, clip, uncond=uncond, guidance_scale=2.5, return_x0=True)
    expected = df.reference.euler_step(
        FLOW,
        to_float64_array(v),
        to_float64_array(x),
        to_float64_array(t),
        clip,
        uncond=to_float64_array(uncond),
        guidance_scale=2.5,
    )
    for result, reference in zip(results, expected, strict=True):
        assert_within(result, reference, x.abs() + 3 * (v.abs() + uncond.abs()))
    assert df.euler_step(FLOW, v, x, t, clip, uncond=uncond, guidance_scale=2.5, out=x) is x
    assert torch.equal(x, results[0])


def test_euler_step_has_gradients():
    v, x = (item.requires_grad_() for item in randn(2, 2, 3, dtype=torch.float64))
    assert torch.autograd.gradcheck(lambda v, x: df.euler_step(FLOW, v, x, torch.tensor(FLOW.timesteps[2:4])), (v, x))


def test_sample_is_the_euler_loop():
    def predict(x, t):
        return x.tanh() * t[:, None, None]

    x, model_timesteps = randn(*SHAPE), []
    result = df.sample(predict, FLOW, noise=x, callback=lambda step, t, x: model_timesteps.append(t))
    for t in FLOW.timesteps:
        x = df.euler_step(FLOW, predict(x, torch.full((3,), t)), x, t)
    assert torch.equal(result, x) and model_timesteps == FLOW.timesteps.tolist()


@pytest.mark.slow
@pytest.mark.compiles
def test_euler_step_compiles_and_guards_on_its_flow():
    step, (v, x) = torch.compile(df.euler_step, backend="aot_eager", fullgraph=True), randn(2, *SHAPE)
    for flow in (FLOW, df.Flow(2.0).respace(7)):
        for t in (*flow.sigmas[1:4], torch.tensor(flow.timesteps[:3])):
            torch.testing.assert_close(step(flow, v, x, t), df.euler_step(flow, v, x, t))


TIMES = {
    "float": lambda device: 0.3,
    "ends": lambda device: torch.tensor([0.0, 1.0, 1e-7], device=device),
    "on the CPU": lambda device: torch.rand(3, dtype=torch.float64),
    "half": lambda device: torch.rand(3, device=device).bfloat16(),
    "per frame": lambda device: torch.rand(3, 5, device=device),
    "per token": lambda device: torch.rand(3, 1, 33, device=device),
}


@pytest.mark.parametrize("form", TIMES)
def test_noising_and_the_loss_take_any_time_unshifted(device, dtype, form):
    (x0, output), t = randn(2, *SHAPE, device=device, dtype=dtype), TIMES[form](device)
    torch.manual_seed(1)
    x_t, velocity = df.training_pair(FLOW, x0, t)
    torch.manual_seed(1)
    z = torch.randn(SHAPE, device=device, dtype=dtype)
    expected = df.reference.flow_training_pair(to_float64_array(x0), to_float64_array(t), noise=to_float64_array(z))
    for result, reference in (
        (x_t, expected[0]),
        (velocity, expected[1]),
        (df.q_sample(FLOW, x0, t, noise=z), expected[0]),
    ):
        assert_within(result, reference, x0.abs() + z.abs())
    losses = df.reference.flow_mse_loss(to_float64_array(output), to_float64_array(velocity))
    assert_within(df.mse_loss(FLOW, output, velocity, t, reduction="none"), losses, losses)


def run_training_step(x0, z, t, gain):
    x_t, velocity = df.training_pair(FLOW, x0, t, noise=z)
    return df.mse_loss(FLOW, x_t * gain, velocity, t, sample_weights=torch.arange(3.0, device=z.device))


def test_training_has_gradients():
    x0, z, gain = (item.requires_grad_() for item in randn(3, 3, 2, dtype=torch.float64))
    assert torch.autograd.gradcheck(
        run_training_step, (x0, z, torch.rand(3, dtype=torch.float64).requires_grad_(), gain)
    )


@pytest.mark.slow
@pytest.mark.compiles
def test_training_compiles(any_device):
    compiled = torch.compile(run_training_step, backend="aot_eager", fullgraph=True)
    x0, z, gain = randn(3, *SHAPE, device=any_device)
    for t in (0.25, 0.5, 1.0, torch.rand(3, device=any_device), torch.rand(3, 5, device=any_device)):
        losses = [step(x0, z, t, gain.requires_grad_()) for step in (compiled, run_training_step)]
        torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, gain)) for loss in losses])


@pytest.mark.gpu
def test_no_call_synchronizes_with_the_gpu():
    (x0, z, gain), t = randn(3, *SHAPE, device="cuda"), torch.tensor(FLOW.timesteps[:3], device="cuda").float()
    try:
        for mode in ("default", "error"):  # the first call copies the tables over
            torch.cuda.set_sync_debug_mode(mode)
            results = run_training_step(x0, z, t, gain), df.euler_step(FLOW, z, x0, t)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def test_guidance_per_sample_and_rescaled(device):
    (v, uncond, x), t = randn(3, *SHAPE, device=device), FLOW.timesteps[3]
    scales = torch.tensor([1.0, 2.0, 7.5], device=device)
    result = df.euler_step(FLOW, v, x, t, uncond=uncond, guidance_scale=scales, guidance_rescale=0.7)
    options = {"uncond": to_float64_array(uncond), "guidance_scale": to_float64_array(scales), "guidance_rescale": 0.7}
    expected, _ = df.reference.euler_step(FLOW, to_float64_array(v), to_float64_array(x), t, **options)
    assert_within(result, expected, x.abs() + 8 * (v.abs() + uncond.abs()))


def test_documented_examples_agree():
    page = (Path(__file__).parents[2] / "docs" / "flow.md").read_text(encoding="utf-8")
    names = {"df": df, "torch": torch, "x0": randn(*SHAPE), "model": lambda x, t: (x - 0.5) / t[:, None, None]}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    torch.testing.assert_close([names["samples"], names["x"]], [torch.full(SHAPE, 0.5)] * 2)


X = torch.ones(SHAPE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: df.Flow(0), "positive, got 0"),
        (lambda: df.Flow(float("nan")), "finite"),
        (lambda: df.Flow().respace(0), "at least 1"),
        (lambda: df.Flow().respace([]), "empty"),
        (lambda: df.Flow().respace([1000, 500]), "1000"),
        (lambda: df.Flow().respace([1, 0.5, 0.5]), "0.5 then 0.5"),
        (lambda: df.Flow().respace([1, float("nan")]), "nan"),
        (lambda: df.q_sample(FLOW, X, 500), "500"),
        (lambda: df.q_sample(FLOW, X, torch.tensor([0.5, -0.25, 1])), "-0.25"),
        (lambda: df.q_sample(FLOW, X, float("nan")), "nan"),
        (lambda: df.training_pair(FLOW, X, 0.5, "epsilon"), "velocity"),
        (lambda: df.mse_loss(FLOW, X, X, 1.5), "1.5"),
        (lambda: df.mse_loss(FLOW, X, X, 0.5, weights="min_snr"), "sample_weights"),
        (lambda: df.mse_loss(FLOW, X, X, 0.5, gamma=1.0), "gamma"),
        (lambda: df.p_step(FLOW, X, X, 0.5), "euler_step"),
        (lambda: df.euler_step(df.Flow(), X, X, 1.0), "respace"),
        (lambda: df.euler_step(LINEAR, X, X, 1.0), "Flow"),
        (lambda: df.euler_step(FLOW, X, X, 0.123), "0.123"),
        (lambda: df.euler_step(FLOW, X, X, 0.0), "0.0"),
        (lambda: df.euler_step(FLOW, X, X, torch.tensor([1, 0.25, 1])), "0.25"),
        (lambda: df.euler_step(FLOW, X, X, torch.ones(3).half()), "float16"),
    ],
)
def test_invalid_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_string_step_count_or_timestep_raises():
    with pytest.raises(TypeError, match="steps must be an integer, got '28'"):
        FLOW.respace("28")
    with pytest.raises(TypeError, match=r"t must be one of .* got '1'"):
        df.euler_step(FLOW, X, X, "1")
