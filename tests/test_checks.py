"""Bad input gets an error that names the value, before the generator or `out` is touched."""

import math
import subprocess
import sys

import pytest
import torch

import ddpm_fast as df
from tests.support import LINEAR, SCHEDULES

SHAPE = (2, 3, 4)
BAD = [
    ({"t": 1000}, "timestep 1000"),
    ({"t": -1}, "timestep -1"),
    ({"t": 2**70}, str(2**70)),
    ({"t": torch.tensor([3, 1200])}, "timestep 1200"),
    ({"t": torch.tensor(-7)}, "timestep -7"),
    ({"t": torch.tensor([1, 2, 3])}, r"\(3,\)"),
    ({"t": torch.tensor([[1, 2], [3, 4]])}, r"\(2, 2\)"),
    ({"t": 1.0}, "1.0"),
    ({"t": True}, "True"),
    ({"t": torch.tensor([1.0, 2.0])}, "float32"),
    ({"t": torch.tensor([1, 2], device="meta")}, "meta"),
    ({"schedule": LINEAR.respace(10)}, "timestep 500 is not one"),
    ({"schedule": SCHEDULES["zero-snr"], "t": 999}, "v-prediction"),
    ({"x_t": torch.zeros(SHAPE, dtype=torch.uint8)}, "uint8"),
    ({"x_t": torch.zeros(SHAPE).numpy()}, "ndarray"),
    ({"x_t": torch.zeros(SHAPE).to_sparse()}, "sparse"),
    ({"model_output": None}, "model_output must be a tensor"),
    ({"model_output": torch.zeros(2, 3, 5)}, r"\(2, 3, 5\)"),
    ({"model_output": torch.zeros(1, 3, 4)}, r"\(1, 3, 4\)"),
    ({"model_output": torch.zeros(2, 6, 4)}, "learned variance"),
    ({"model_output": torch.zeros(SHAPE, device="meta")}, "meta"),
    ({"variance": "learned"}, "twice the channels"),
    ({"variance": "large"}, "'large'"),
    ({"prediction": "eps"}, "'eps'"),
    ({"clip": -1.0}, "-1.0"),
    ({"clip": (1, -1)}, r"\(1, -1\)"),
    ({"clip": math.nan}, "nan"),
    ({"clip": True}, "True"),
    ({"uncond": torch.zeros(SHAPE)}, "needs guidance_scale"),
    ({"guidance_scale": 2.0}, "needs uncond"),
    ({"uncond": torch.zeros(SHAPE), "guidance_scale": math.inf}, "inf"),
    ({"uncond": torch.zeros(SHAPE), "guidance_scale": torch.ones(3)}, r"guidance.*\(3,\)"),
    ({"uncond": torch.zeros(SHAPE), "guidance_scale": 2.0, "guidance_rescale": math.nan}, "guidance_rescale.*nan"),
    ({"noise_scale": -0.5}, "-0.5"),
    ({"noise_scale": math.nan}, "noise_scale.*nan"),
    ({"noise_scale": 0, "return_log_prob": True}, "no density"),
    ({"t": torch.ones(2, 4, dtype=torch.int64)}, r"\(2, 4\)"),
    ({"t": torch.tensor([[1, 2, 3], [4, 1000, 6]])}, "1000 is outside"),
    ({"noise": torch.zeros(3)}, r"noise has shape \(3,\)"),
    ({"noise_scale": torch.ones(2)}, "noise_scale must be a number"),
    ({"uncond": torch.zeros(SHAPE), "guidance_scale": torch.ones(3)}, r"guidance_scale has shape \(3,\)"),
    ({"generator": 7}, "got 7"),
    ({"generator": [torch.Generator()] * 3}, "3 generators"),
    ({"out": torch.zeros(2, 3)}, r"\(2, 3\)"),
    ({"out": torch.zeros(SHAPE, dtype=torch.int32)}, "int32"),
    ({"out": torch.zeros(4).expand(SHAPE)}, "overlaps itself"),
    ({"out": torch.zeros(SHAPE), "x_t": torch.zeros(SHAPE, requires_grad=True)}, "requires grad"),
]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize(("change", "message"), BAD, ids=[message for _, message in BAD])
def test_invalid_arguments(change, message, with_out, backend):
    x, out, before = torch.ones(SHAPE), torch.zeros(SHAPE), torch.get_rng_state()
    arguments = {"schedule": LINEAR, "model_output": x, "x_t": x, "t": 500, "out": out if with_out else None}
    with df.use_backend(backend):
        df.p_step(LINEAR, x, x, 5, noise=x)  # so that the quick path is open
        with pytest.raises((ValueError, TypeError), match=message):
            df.p_step(**arguments | change)
    assert torch.equal(torch.get_rng_state(), before) and not out.any()


@pytest.mark.parametrize("bad", [-1, 1000, -(2**63), 2**63 - 1])
def test_one_invalid_timestep_among_more_than_the_table_has_rows(bad):
    t = torch.zeros(5000, dtype=torch.int64).index_fill_(0, torch.tensor(4321), bad)
    with pytest.raises(df.TimestepError, match=str(bad)):
        df.q_sample(LINEAR, torch.ones(5000), t)


@pytest.mark.parametrize("eta", [-0.1, math.nan, math.inf, "1"])
def test_invalid_eta(eta):
    with pytest.raises((ValueError, TypeError), match=f"eta .*{eta}"):
        df.ddim_step(LINEAR, torch.ones(1), torch.ones(1), 5, eta)


X, BOTH = torch.ones(2, 3), torch.ones(2, 6)
IGNORED = [
    ("gamma", lambda: df.mse_loss(LINEAR, X, X, 5, gamma=1.0)),
    ("gamma", lambda: df.mse_loss(LINEAR, X, X, 5, weights=torch.ones(1000), gamma=5.0)),
    ("gamma", lambda: df.hybrid_loss(LINEAR, BOTH, X, X, X, 5, gamma=1.0)),
    ("bin_width", lambda: df.vlb_term(LINEAR, X, X, X, 5, decoder="continuous", bin_width=0.1)),
    ("bin_width", lambda: df.hybrid_loss(LINEAR, BOTH, X, X, X, 5, decoder="continuous", bin_width=0.1)),
    ("bin_width", lambda: df.MHVAE([abs], [abs], "gaussian", bin_width=0.1)),
    ("spacing", lambda: LINEAR.respace([5, 1], "leading")),
    ("noise", lambda: df.ddim_step(LINEAR, X, X, 5, noise=X)),
    ("noise", lambda: df.ddim_step(LINEAR, X, X, 5, eta=0, noise=X)),
    ("noise_scale", lambda: df.ddim_step(LINEAR, X, X, 5, noise_scale=0.9)),
    ("guidance_rescale", lambda: df.p_step(LINEAR, X, X, 5, guidance_rescale=0.7)),
    ("guidance_rescale", lambda: df.ddim_step(LINEAR, X, X, 5, guidance_rescale=0.7)),
    ("guidance_rescale", lambda: df.step_log_prob(LINEAR, X, X, X, 5, guidance_rescale=0.7)),
]


@pytest.mark.parametrize(("name", "call"), IGNORED, ids=[name for name, _ in IGNORED])
def test_argument_that_would_have_no_effect_is_rejected(name, call):
    with pytest.raises(ValueError, match=f"^{name}.* has no effect"):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: df.ddim_step(LINEAR, X, X, 5, **options),
        lambda **options: df.ddim_step(LINEAR, X, X, 5, eta=1.0, noise=X, **options),
        lambda **options: df.p_step(LINEAR, X, X, 5, noise=X, **options),
        lambda **options: df.q_step(LINEAR, X, 5, noise=X, **options),
        lambda **options: df.q_sample(LINEAR, X, 5, noise=X, **options),
        lambda **options: df.training_pair(LINEAR, X, 5, noise=X, **options),
        lambda **options: df.gaussian_sample(X, X, noise=X, **options),
        lambda **options: df.sample(lambda x, t: x, LINEAR.respace(2), noise=X, sampler="ddim", **options),
    ],
)
def test_unused_generator_is_accepted_and_unchanged(call):
    generator = torch.Generator()
    state = generator.get_state()
    torch.testing.assert_close(call(generator=generator), call(), rtol=0, atol=0)
    assert torch.equal(generator.get_state(), state)


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        *{"q_step": 1, "q_sample": 1, "training_pair": 1, "p_step": 2, "ddim_step": 2, "mse_loss": 2}.items(),
        *{"vlb_term": 3, "step_log_prob": 3, "hybrid_loss": 4, "prior_term": 1}.items(),
    ],
)
def test_scheduler_instead_of_schedule_raises_with_a_hint(name, tensors):
    class SomeScheduler:
        betas = LINEAR.betas

    with pytest.raises(TypeError, match=r"got SomeScheduler.*Schedule\.from_scheduler"):
        getattr(df, name)(SomeScheduler(), *[X] * tensors, *[5] * (name != "prior_term"))


def test_invalid_threshold():
    with pytest.raises(ValueError, match=r"99\.5"):
        df.Threshold(99.5)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton", "torch"])
@pytest.mark.parametrize("t", [-1, 500])
def test_invalid_timestep_on_the_gpu_is_a_device_assert(backend, t):
    code = f"""
import torch, ddpm_fast as df
df.set_backend({backend!r})
df.q_sample(df.Schedule.linear().respace(10), torch.ones(2, 8, device="cuda"), torch.tensor([999, {t}], device="cuda"))
torch.cuda.synchronize()
"""
    assert "device-side assert" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
