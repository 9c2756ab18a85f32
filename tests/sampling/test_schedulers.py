"""`sample` with diffusers' schedulers, against the loops that its pipelines run."""

import copy
import functools
import inspect
import pickle
import types

import pytest
import torch

import ddpm_fast as df
from tests.support import randn

diffusers = pytest.importorskip("diffusers")

SHAPE = (2, 4, 4, 4)
V = {"prediction_type": "v_prediction"}
SCHEDULERS = [
    *[(name, V) for name in ("EulerDiscrete", "EulerAncestralDiscrete", "HeunDiscrete", "LMSDiscrete", "PNDM")],
    *[(name, V) for name in ("KDPM2Discrete", "KDPM2AncestralDiscrete", "DEISMultistep", "UniPCMultistep", "SASolver")],
    *[(name, V) for name in ("DPMSolverMultistep", "DPMSolverSinglestep", "DPMSolverMultistepInverse", "LCM", "TCD")],
    *[(name, V) for name in ("DDIMInverse", "DDIMParallel", "DDPMParallel", "CogVideoXDDIM")],
    *[(name, {}) for name in ("EDMEuler", "EDMDPMSolverMultistep", "CMStochasticIterative", "IPNDM")],
    *[(name, {"shift": 3.0}) for name in ("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "FlowMatchLCM")],
    ("PNDM", {"skip_prk_steps": True, **V}),
    ("UniPCMultistep", {"solver_order": 3, "thresholding": True, **V}),
    ("UniPCMultistep", {"solver_order": 3, **V}),
    ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True, **V}),
]
parametrize_schedulers = pytest.mark.parametrize(
    ("name", "config"), SCHEDULERS, ids=lambda x: x if type(x) is str else "-".join(x)
)


def make(name, config, steps=6):
    scheduler = getattr(diffusers, f"{name}Scheduler")(**config)
    scheduler.set_timesteps(steps)
    return scheduler


def run_network(x, t, shift=0.0):
    return (x * 0.7 + shift).tanh() + (t.to(x.dtype)[:, None, None, None] / 300).sin() / 10


def run_pipeline_loop(scheduler, x, timesteps, model=run_network, **keywords):
    for t in timesteps:
        given = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
        x = scheduler.step(model(given, t.to(x.device).expand(len(x))), t, x, **keywords)[0]
    return x


def count_eager_steps(caplog):
    return sum(record.args[0] for record in caplog.records if "without a graph" in record.msg)


def assert_close(result, expected):
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@parametrize_schedulers
def test_matches_the_pipeline_loop_even_with_a_used_scheduler(any_device, name, config):
    scheduler = make(name, config)
    eta = {"eta": 0.4} if "eta" in inspect.signature(scheduler.step).parameters else {}

    def predict_guided(x, t):
        return run_network(x, t) + 2 * (run_network(x, t, 0.5) - run_network(x, t))

    def sample_fused():
        torch.manual_seed(1)
        guidance = {"cond": {"shift": 0.5}, "uncond": {"shift": 0.0}, "guidance_scale": 2.0}
        return df.sample(run_network, scheduler, SHAPE, device=any_device, **guidance, **eta), torch.rand(
            2, device=any_device
        )

    untouched = pickle.dumps(scheduler.config), repr(vars(scheduler))
    result = sample_fused()
    assert (pickle.dumps(scheduler.config), repr(vars(scheduler))) == untouched
    torch.manual_seed(1)
    x = torch.randn(SHAPE, device=any_device) * getattr(scheduler, "init_noise_sigma", 1)
    assert_close(
        result,
        (run_pipeline_loop(scheduler, x, scheduler.timesteps, predict_guided, **eta), torch.rand(2, device=any_device)),
    )
    torch.testing.assert_close(sample_fused(), result, rtol=0, atol=0)

    scheduler = make(name, config)  # and one that stopped in the middle of a step of several calls
    run_pipeline_loop(scheduler, x, scheduler.timesteps[:3])
    torch.testing.assert_close(sample_fused(), result, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "config"),
    [item for item in SCHEDULERS if not any(word in item[0] for word in ("PNDM", "LMS", "Inverse", "TCD"))],
    ids=lambda x: x if type(x) is str else "-".join(x),
)
def test_matches_the_img2img_pipeline_loop(name, config):
    scheduler, (image, z) = make(name, config), randn(2, *SHAPE)
    torch.manual_seed(1)
    result = df.sample(run_network, scheduler, image=image, noise=z, strength=0.7)
    timesteps = scheduler.timesteps[2 * scheduler.order :]
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(2 * scheduler.order)
    t = timesteps[:1].repeat(2)
    x = scheduler.scale_noise(image, t, z) if "FlowMatch" in name else scheduler.add_noise(image, z, t)
    torch.manual_seed(1)
    assert_close(result, run_pipeline_loop(scheduler, x, timesteps))


@pytest.mark.parametrize(("name", "config"), [("LMSDiscrete", {}), ("PNDM", {}), ("PNDM", {"skip_prk_steps": True})])
@pytest.mark.parametrize("strength", [0.1, 0.2, 0.6])
def test_img2img_matches_the_exact_solution_for_lms_and_pndm(name, config, strength):
    """For data that is one picture, ε is constant along the exact path, and every consistent solver ends on it."""
    final = {"set_alpha_to_one": True} if name == "PNDM" else {}
    scheduler, (image, z) = make(name, config | final, 10), randn(2, *SHAPE)

    def predict_ideal(x, t):
        signal = scheduler.alphas_cumprod[t[0].long()]
        torch.testing.assert_close(x, signal.sqrt() * image + (1 - signal).sqrt() * z, rtol=0, atol=1e-3)
        return z

    assert_close(df.sample(predict_ideal, scheduler, image=image, noise=z, strength=strength), image)


@pytest.mark.parametrize("strength", [1.0, 0.95, 0.9])
def test_repeated_timesteps(strength):
    config = {"beta_schedule": "squaredcos_cap_v2", "use_karras_sigmas": True, **V}
    scheduler, (image, z), model_timesteps = make("DPMSolverMultistep", config, 20), randn(2, *SHAPE), []
    assert scheduler.timesteps[0] == scheduler.timesteps[1]
    result = df.sample(
        run_network,
        scheduler,
        image=image,
        noise=z,
        strength=strength,
        callback=lambda _, t, x: model_timesteps.append(t),
    )
    start = 20 - round(20 * strength)
    assert model_timesteps == scheduler.timesteps[start:].tolist()
    sigma = scheduler.sigmas[start]
    scheduler.set_begin_index(start)
    assert_close(
        result, run_pipeline_loop(scheduler, (image + sigma * z) / (1 + sigma**2).sqrt(), scheduler.timesteps[start:])
    )


@parametrize_schedulers
def test_step_is_inside_the_graph(gpu, name, config, caplog):
    scheduler, results = make(name, config), []
    for graph in (False, True):
        torch.manual_seed(1)
        with caplog.at_level("INFO", "ddpm_fast"):
            x = df.sample(
                run_network, scheduler, SHAPE, device=gpu.device, uncond={"shift": 0.5}, guidance_scale=2.0, graph=graph
            )
        results.append((x, torch.rand(2, device=gpu.device)))
    assert_close(*results)
    untraced = "thresholding" in config  # then each of the model's two calls has a graph, without the step
    assert ("own step" in caplog.text) == untraced
    assert gpu.captures == 1 + untraced and count_eager_steps(caplog) == 3 * gpu.captures


def test_two_chains_share_a_scheduler():
    scheduler, (z, other), inner = make("UniPCMultistep", V), randn(2, *SHAPE), []
    alone = [df.sample(run_network, scheduler, noise=item) for item in (z, other)]
    outer = df.sample(
        run_network,
        scheduler,
        noise=z,
        callback=lambda *_: inner.append(df.sample(run_network, scheduler, noise=other)),
    )
    assert torch.equal(outer, alone[0]) and all(torch.equal(item, alone[1]) for item in inner)


def test_cogvideox_receives_its_previous_x0():
    scheduler = make("CogVideoXDPM", V)
    torch.manual_seed(1)
    result = df.sample(run_network, scheduler, SHAPE)
    torch.manual_seed(1)
    x, x0, back = torch.randn(SHAPE), None, None
    for t in scheduler.timesteps:
        (x, x0), back = scheduler.step(run_network(x, t.expand(2)), x0, t, back, x), t
    assert_close(result, x)


def test_unclip_steps_to_the_next_timestep_with_its_learned_variance():
    def predict(x, t, shift):
        return torch.cat([run_network(x, t, shift), (x + shift).cos()], 1)

    scheduler = make("UnCLIP", {"variance_type": "learned_range"})
    torch.manual_seed(1)
    result = df.sample(predict, scheduler, SHAPE, cond={"shift": 0.5}, uncond={"shift": 0.0}, guidance_scale=2.0)
    torch.manual_seed(1)
    x = torch.randn(SHAPE)
    for t, following in zip(scheduler.timesteps, [*scheduler.timesteps[1:], None], strict=True):
        output = predict(x, t.expand(2), 0.5)
        output[:, :4] = 2 * output[:, :4] - run_network(x, t.expand(2))
        x = scheduler.step(output, t, x, prev_timestep=following)[0]
    assert_close(result, x)


@pytest.mark.parametrize("name", ["DDPMWuerstchen", "SCM"])
def test_final_timestep_in_the_list_starts_no_step(name):
    scheduler = make(name, {}, 2)
    torch.manual_seed(1)
    result = df.sample(run_network, scheduler, SHAPE)
    torch.manual_seed(1)
    x = torch.randn(SHAPE)
    for t in scheduler.timesteps[:-1]:
        x = scheduler.step(run_network(x, t.expand(2)), t.expand(2) if name != "SCM" else t, x)[0]
    assert_close(result, x)


@pytest.mark.parametrize("base", ["DDPMScheduler", "EulerAncestralDiscreteScheduler"])
def test_subclass_runs_its_own_step(base):
    class NonlinearScheduler(getattr(diffusers, base)):
        def step(self, *arguments, **keywords):
            return (super().step(*arguments, **keywords)[0].asinh(),)

    scheduler, z = NonlinearScheduler(), randn(*SHAPE)
    scheduler.set_timesteps(4)
    result = df.sample(run_network, scheduler, noise=z, generator=torch.Generator().manual_seed(3))
    x, generator = z * scheduler.init_noise_sigma, torch.Generator().manual_seed(3)
    assert_close(result, run_pipeline_loop(copy.deepcopy(scheduler), x, scheduler.timesteps, generator=generator))


def test_step_replaced_on_the_object_runs_on_the_copy_or_is_rejected():
    def step_nonlinear(self, *arguments, **keywords):
        return (type(self).step(self, *arguments, **keywords)[0].asinh(),)

    scheduler, z = make("EulerDiscrete", V), randn(*SHAPE)
    scheduler.step = types.MethodType(step_nonlinear, scheduler)
    result = df.sample(run_network, scheduler, noise=z)
    assert_close(result, run_pipeline_loop(scheduler, z * scheduler.init_noise_sigma, scheduler.timesteps))
    scheduler.step = functools.partial(step_nonlinear, scheduler)
    with pytest.raises(ValueError, match="step is replaced"):
        df.sample(run_network, scheduler, noise=z)


@pytest.mark.parametrize("name", ["EulerAncestralDiscrete", "UniPCMultistep", "DPMSolverMultistep"])
def test_half_precision_draws_as_the_library_does_and_is_as_accurate(name):
    config, z = V | ({"algorithm_type": "sde-dpmsolver++"} if "DPM" in name else {}), randn(8, 4, 8, 8).bfloat16()
    actual, expected = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    scheduler, draws = make(name, config), name != "UniPCMultistep"
    result = df.sample(run_network, scheduler, noise=z, generator=actual)
    x = z * scheduler.init_noise_sigma
    original = run_pipeline_loop(scheduler, x, scheduler.timesteps, **{"generator": expected} if draws else {})
    assert result.dtype == torch.bfloat16 and torch.equal(actual.get_state(), expected.get_state())
    if draws:
        assert (result - original).abs().mean() < 0.02 * original.abs().mean()
    else:
        exact = df.sample(run_network, scheduler, noise=z.double())
        assert (result - exact).abs().mean() <= (original - exact).abs().mean()


def test_model_may_reuse_its_outputs_memory():
    scheduler, z, buffer = make("PNDM", {"skip_prk_steps": True, **V}), randn(*SHAPE), torch.empty(SHAPE)
    result = df.sample(lambda x, t: buffer.copy_(run_network(x, t)), scheduler, noise=z)
    assert torch.equal(result, df.sample(run_network, scheduler, noise=z))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("EulerDiscrete", {"eta": 0.5}, "eta=0.5"),
        ("EulerDiscrete", {"clip": 1.0}, "clip=1.0"),
        ("EulerDiscrete", {"sampler": "ddim"}, "sampler='ddim'"),
        ("EulerDiscrete", {"prediction": "sample"}, "prediction='sample'"),
        ("DDPM", {"sampler": "dpmpp_2m"}, "takes a Schedule, a Flow or a SigmaSchedule"),
        ("DDIMInverse", {"image": torch.ones(SHAPE)}, "noise="),
        ("RePaint", {}, "needs original_image, mask"),
        ("ScoreSdeVe", {}, "no step"),
    ],
)
def test_invalid_arguments(name, options, message):
    scheduler, before = make(name, {}), torch.get_rng_state()
    with pytest.raises((ValueError, TypeError), match=message):
        df.sample(run_network, scheduler, SHAPE, **options)
    assert torch.equal(torch.get_rng_state(), before)


def test_scheduler_of_tokens_is_rejected():
    with pytest.raises(TypeError, match="tokens"):
        df.sample(run_network, diffusers.VQDiffusionScheduler(8), SHAPE)


@pytest.mark.skipif(
    not hasattr(diffusers.schedulers, "PiflowScheduler"), reason="this diffusers has no PiflowScheduler"
)
def test_piflow_receives_the_whole_model_output():
    def predict(x, t, shift=0.0):
        return torch.cat([run_network(x, t, shift), run_network(-x, t, shift)], -1)

    scheduler, z = diffusers.schedulers.PiflowScheduler(n_grid=2, num_policy_substeps=4), randn(*SHAPE)
    scheduler.set_timesteps(3)
    result = df.sample(predict, scheduler, noise=z, uncond={"shift": 0.5}, guidance_scale=2)
    assert_close(
        result,
        run_pipeline_loop(scheduler, z, scheduler.timesteps, lambda x, t: 2 * predict(x, t) - predict(x, t, 0.5)),
    )


@pytest.mark.parametrize(
    "name", ["UniPCMultistep", "PNDM", "FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "FlowMatchLCM"]
)
def test_timesteps_must_be_set(name):
    with pytest.raises(ValueError, match="set_timesteps"):
        df.sample(lambda x, t: pytest.fail("the model ran"), getattr(diffusers, f"{name}Scheduler")(), SHAPE)


ROUTES = {
    "ddpm": lambda: (df.Schedule.linear().respace(6), {"prediction": "v_prediction"}),
    "dpmpp": lambda: (df.Flow().respace(6), {"sampler": "dpmpp_2m_sde"}),
    "traced": lambda: (make("EulerAncestralDiscrete", V), {}),
    "own step": lambda: (make("DPMSolverMultistep", {"thresholding": True, **V}), {}),
}


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(("per_sample", "rescale"), [(True, 0.0), (False, 0.7), (True, 0.7)])
@pytest.mark.parametrize("route", ROUTES)
def test_guidance_per_sample_and_rescaled(gpu, route, per_sample, rescale, graph, caplog):
    (process, options), scale = ROUTES[route](), torch.tensor([1.5, 4.0]) if per_sample else 3.0

    def predict_guided(x, t):
        cond, uncond = run_network(x, t), run_network(x, t, 0.5)
        output = uncond + torch.as_tensor(scale, device=x.device).reshape(-1, 1, 1, 1) * (cond - uncond)
        return output.lerp(output * cond.std((1, 2, 3), keepdim=True) / output.std((1, 2, 3), keepdim=True), rescale)

    guidance = {"uncond": {"shift": 0.5}, "guidance_scale": scale, "guidance_rescale": rescale, "graph": graph}
    results = []
    for model, more in ((run_network, guidance), (predict_guided, {})):
        torch.manual_seed(1)
        with caplog.at_level("INFO", "ddpm_fast"):
            results.append(df.sample(model, process, SHAPE, device=gpu.device, **options, **more))
    assert_close(*results)
    assert bool(gpu.captures) == graph and count_eager_steps(caplog) == 3 * gpu.captures


@pytest.mark.parametrize("route", ["ddpm", "dpmpp", "traced"])
def test_noise_scale_multiplies_only_the_steps_noise(gpu, route):
    """With a linear model the result is linear in the scale, and at zero it depends on the starting noise alone."""
    (process, options), z = ROUTES[route](), randn(*SHAPE, device=gpu.device)

    def run(seed, **more):
        generator = torch.Generator(gpu.device).manual_seed(seed)
        return df.sample(lambda x, t: x / 2, process, noise=z, generator=generator, **options, **more)

    silent = run(1, noise_scale=0)
    assert torch.equal(silent, run(2, noise_scale=0)) and silent.any() and not torch.equal(silent, run(1))
    for graph in (False, True):
        assert_close(run(1, noise_scale=0.3, graph=graph), silent.lerp(run(1), 0.3))


def test_noise_scale_is_rejected_where_the_librarys_step_runs():
    with pytest.raises(ValueError, match=r"noise_scale=0\.5 can't reach"):
        df.sample(run_network, ROUTES["own step"]()[0], SHAPE, noise_scale=0.5)


@pytest.mark.parametrize("name", ["TCD", "DDIMParallel"])
def test_chain_that_would_end_in_nan_is_rejected_before_the_model_runs(name):
    config = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing", "clip_sample": False}
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config(config)
    scheduler.set_timesteps(6)
    with pytest.raises(ValueError, match="v_prediction"):
        df.sample(lambda x, t: pytest.fail("the model ran"), scheduler, SHAPE)


def test_second_order_step_to_zero_sigma_takes_its_first_order_limit():
    noise = randn(*SHAPE)
    schedulers = [make("UniPCMultistep", {"lower_order_final": enabled, **V}) for enabled in (False, True)]
    assert_close(*(df.sample(run_network, scheduler, noise=noise) for scheduler in schedulers))
