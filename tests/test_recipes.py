"""The blocks of docs/recipes.md, run unchanged on small models, and those of the README."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ddpm_fast as df
from tests.support import LINEAR

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"^#+ ([^\n]+)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
SHAPE = (64, 2, 3)


def run_recipe(title, **variables):
    """The recipe's namespace after it has run."""
    exec(compile(BLOCKS["Recipes"] + BLOCKS[title], f"recipes.md: {title}", "exec"), variables)
    return variables


class Model(torch.nn.Module):
    def __init__(self, last_timestep):
        super().__init__()
        self.last_timestep = last_timestep
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.SiLU(), torch.nn.Linear(32, 1))

    def forward(self, x, t, observation=0.0):
        time = torch.as_tensor(t).reshape(-1, 1, 1) / self.last_timestep
        return self.layers(torch.stack([x, time.expand_as(x), torch.zeros_like(x) + observation], -1))[..., 0]


def make_training_state(last_timestep):
    model = Model(last_timestep)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.02)}


def test_every_block_has_a_test():
    source = Path(__file__).read_text(encoding="utf-8")
    assert PAGE.count("```python") == len(BLOCKS)
    assert {"Recipes", *re.findall(r'run_recipe\(\s*"([^"]+)"', source)} == set(BLOCKS)


@pytest.mark.slow
def test_text_to_image(monkeypatch, capsys):
    diffusers = pytest.importorskip("diffusers")
    from tests.integrations.patching.test_pipelines import make_stable_diffusion

    def load(name):
        config = {"skip_prk_steps": True, "steps_offset": 1}  # as in that model's own scheduler
        pipe = make_stable_diffusion(diffusers.PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", **config))
        pipe.encode_prompt = lambda *arguments, **options: tuple(torch.randn(2, 1, 5, 8))
        return pipe

    original = load("")("a lighthouse at dusk", num_inference_steps=25).images[0]
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", load)
    image = run_recipe("Text to image")["image"]
    assert np.abs(np.asarray(image, int) - np.asarray(original)).max() <= 1 < np.std(original)
    assert "scheduler.step: 26 fused, 0 fell back" in capsys.readouterr().out


def test_scheduler_built_inside_a_function(capsys):
    diffusers = pytest.importorskip("diffusers")

    def generate():
        scheduler, x = diffusers.UniPCMultistepScheduler(), torch.randn(SHAPE)
        scheduler.set_timesteps(4)
        for t in scheduler.timesteps:
            x = scheduler.step(x.tanh(), t, x).prev_sample

    run_recipe("A scheduler that is built inside a function", generate=generate)
    assert "4 fused, 0 fell back" in capsys.readouterr().out


def predict_noise(x, t, label=0.0, *, schedule=LINEAR):
    """The ideal model for data whose elements are `label` plus one N(0, 0.5²) value per sample plus N(0, 0.1²)."""
    alpha_bar = schedule.alphas_cumprod[t[0]]
    centred, variance = x - alpha_bar**0.5 * label, 0.1**2 * alpha_bar + 1 - alpha_bar
    mean = centred.mean(list(range(1, x.ndim)), keepdim=True)
    mean_variance = variance + 0.5**2 * alpha_bar * x[0].numel()
    return (1 - alpha_bar) ** 0.5 * ((centred - mean) / variance + mean / mean_variance)


def test_inpainting():
    images = torch.linspace(-0.7, 0.7, 16).reshape(-1, 1, 1, 1) + 0.1 * torch.randn(16, 3, 4, 4)
    inpainted = run_recipe("Inpainting", model=predict_noise, images=images)["inpainted"]
    assert torch.equal(inpainted[..., :2], images[..., :2]) and (inpainted != images)[..., 2:].all()
    assert (inpainted[..., 2:] - images[..., 2:]).abs().mean() < 0.15  # an unrelated image would be off by 0.5


def test_image_editing():
    images = 0.3 + 0.1 * torch.randn(4, 3, 4, 4)
    edited = run_recipe("Image editing", model=predict_noise, images=images, source_label=0.3, target_label=-0.4)
    assert (edited["edited"] - (images - 0.7)).abs().max() < 0.05


def test_k_diffusion_samplers():
    def denoise(x, sigma):
        """The ideal denoiser for N(0, 1)."""
        return x / (1 + sigma[0] ** 2)

    latents = run_recipe("k-diffusion samplers", denoiser=denoise, noise=torch.randn(10, 1000))["latents"]
    assert abs(latents.mean()) < 0.05 and 0.85 < latents.std() < 1.05


def test_edm_trainer():
    namespace = run_recipe("An EDM trainer", loader=[torch.full(SHAPE, 0.5)] * 300, **make_training_state(10))
    assert (namespace["samples"] - 0.5).abs().median() < 0.15


def test_compvis_latent_diffusion():
    schedule = df.Schedule.scaled_linear()
    betas, alpha_bars = (torch.tensor(x, dtype=torch.float32) for x in (schedule.betas, schedule.alphas_cumprod))

    def apply_model(x_noisy, t, cond):
        return predict_noise(x_noisy, t, cond, schedule=schedule)

    ldm = SimpleNamespace(betas=betas, alphas_cumprod=alpha_bars, apply_model=apply_model)
    torch.manual_seed(1)
    namespace = run_recipe("CompVis latent-diffusion", ldm=ldm, shape=SHAPE, conditioning=0.2, empty_conditioning=0.0)
    torch.manual_seed(1)
    x = torch.randn(SHAPE)
    for t in range(981, 0, -20):
        noise, alpha_bar = 5 * apply_model(x, [t], 0.2) - 4 * apply_model(x, [t], 0.0), alpha_bars[t]
        x0, next_alpha_bar = (x - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt(), alpha_bars[max(t - 20, 0)]
        x = next_alpha_bar.sqrt() * x0 + (1 - next_alpha_bar).sqrt() * noise
    torch.testing.assert_close(namespace["latents"], x, rtol=1e-4, atol=1e-4)


def test_ddpm_trainer():
    scheduler = pytest.importorskip("diffusers").DDPMScheduler(prediction_type="v_prediction")
    namespace = run_recipe(
        "A DDPM trainer", noise_scheduler=scheduler, loader=[torch.full(SHAPE, 0.5)] * 300, **make_training_state(999)
    )
    samples = df.sample(namespace["model"], namespace["s"].respace(20), SHAPE, prediction="v_prediction")
    assert (samples - 0.5).abs().mean() < 0.15


def test_flow_trainer():
    namespace = run_recipe("A flow trainer", loader=[torch.full(SHAPE, 0.5)] * 300, **make_training_state(1))
    assert (namespace["samples"] - 0.5).abs().mean() < 0.15


def test_robot_policy():
    observation = torch.linspace(-0.8, 0.8, SHAPE[0]).reshape(-1, 1, 1)
    is_pad = torch.rand(SHAPE[:2]) < 0.3
    actions = (-observation).expand(SHAPE).masked_fill(is_pad[..., None], 1.0)
    namespace = run_recipe("A robot policy", loader=[(observation, actions, is_pad)] * 200, **make_training_state(99))
    assert (namespace["plan"] + observation).abs().mean() < 0.1


def test_ddpo():
    config = {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}
    scheduler = pytest.importorskip("diffusers").DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", **config)
    bias = torch.zeros((), requires_grad=True)

    def predict(x, t):
        """The ideal one for N(0, 1), until the bias moves it."""
        return (1 - scheduler.alphas_cumprod[t]).sqrt() * x + bias

    variables = {"scheduler": scheduler, "model": predict, "optimizer": torch.optim.Adam([bias], 0.05), "shape": SHAPE}
    rounds = [run_recipe("DDPO", reward=lambda x: x.mean((1, 2)), **variables) for _ in range(10)]
    assert all((namespace["ratio"] == 1).all() and (namespace["log_prob"] != 0).all() for namespace in rounds)
    first, last = rounds[0]["rewards"], rounds[-1]["rewards"]
    assert last.mean() > first.mean() + first.std()


@pytest.mark.slow
def test_onnx_export(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    namespace = run_recipe("ONNX export", model=Model(99), shape=SHAPE)
    session, x = onnxruntime.InferenceSession("step.onnx", providers=["CPUExecutionProvider"]), namespace["x"]
    for t in namespace["step"].schedule.timesteps:
        t = torch.full(SHAPE[:1], t)
        (exported,) = session.run(None, {"x": x.numpy(), "t": t.numpy()})
        x = namespace["step"](x, t).detach()
        np.testing.assert_allclose(exported, x, atol=1e-5)


@pytest.mark.hub
def test_readme():
    pytest.importorskip("diffusers")
    page, namespace = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    pixels = np.stack(namespace["images"]).astype(float)
    assert np.abs(np.diff(pixels, axis=1)).mean() < 20 < pixels.std()  # pictures, not noise
    assert df.report(namespace["pipe"])["scheduler.step"].fused == 50
    assert namespace["model_output"].grad.any()
