"""`sample`, eagerly and as a graph. Without a GPU, the CUDA graph is a fake."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import ddpm_fast as df
from ddpm_fast.graphs.cache import MAX_CAPTURED_GRAPHS, get_cache
from tests.support import LINEAR, randn

S, SHAPE = LINEAR.respace(6), (3, 4)


class Model(nn.Module):
    def __init__(self, outputs=4):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, outputs), 1.0

    def forward(self, x, t, shift=0.0):
        return self.gain * self.linear(x + shift).tanh() + t[:, None] / 2000


def assert_graph_matches_eager(model, device, schedule=S, generator=lambda: None, **options):
    """Returns the sample."""
    results = []
    for graph in (False, True):
        torch.manual_seed(1)
        source = generator()
        x = df.sample(model, schedule, SHAPE, device=device, generator=source, graph=graph, **options)
        source = source[0] if isinstance(source, list) else source
        results.append((x, torch.rand(2, device=source.device if source else device, generator=source)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    return results[0][0]


@pytest.mark.parametrize(
    "options", [{}, {"variance": "learned_range"}, {"sampler": "ddim"}, {"sampler": "ddim", "eta": 0.5}], ids=str
)
def test_matches_an_explicit_loop(gpu, options):
    model, shift = Model(8 if "variance" in options else 4).to(gpu.device), randn(*SHAPE, device=gpu.device)
    guidance = {"cond": {"shift": shift}, "uncond": {"shift": 0.0}, "guidance_scale": 2.0}
    result = assert_graph_matches_eager(model, gpu.device, prediction="v_prediction", clip=1.0, **guidance, **options)
    torch.manual_seed(1)
    x, step = torch.randn(SHAPE, device=gpu.device), df.ddim_step if options.get("sampler") else df.p_step
    rest = {key: value for key, value in options.items() if key != "sampler"}
    for t in S.timesteps:
        ts = torch.full((3,), t, device=gpu.device)
        x = step(
            S,
            model(x, ts, shift),
            x,
            t,
            prediction="v_prediction",
            clip=1.0,
            uncond=model(x, ts),
            guidance_scale=2.0,
            **rest,
        )
    torch.testing.assert_close(result, x.detach())
    assert gpu.captures == 1 and gpu.replays and not result.requires_grad


@pytest.mark.parametrize("kind", ["device", "cpu", "list"])
def test_generators(gpu, kind):
    def make_generator():
        made = [torch.Generator(gpu.device if kind == "device" else "cpu").manual_seed(i) for i in range(3)]
        return made if kind == "list" else made[0]

    assert_graph_matches_eager(Model().to(gpu.device), gpu.device, generator=make_generator, clip=df.Threshold(0.9))
    assert gpu.replays


@pytest.mark.parametrize("name", ["DDPMScheduler", "DDIMScheduler"])
def test_diffusers_scheduler_supplies_its_settings_and_draws(gpu, name):
    scheduler = getattr(pytest.importorskip("diffusers"), name)(prediction_type="v_prediction", clip_sample_range=0.7)
    scheduler.set_timesteps(7)
    model, eta = Model().to(gpu.device), {"eta": 0.3} if name == "DDIMScheduler" else {}
    result = assert_graph_matches_eager(model, gpu.device, scheduler, **eta)
    torch.manual_seed(1)
    x = torch.randn(SHAPE, device=gpu.device)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t.to(gpu.device).expand(3)), t, x, **eta).prev_sample
    torch.testing.assert_close(result, x.detach())
    with pytest.raises(ValueError, match=r"clip=1\.0"):
        df.sample(model, scheduler, SHAPE, clip=1.0)


def test_callback_may_keep_x_replace_it_and_draw(gpu):
    seen, known = [], randn(*SHAPE, device=gpu.device)

    def inpaint(step, t, x):
        seen.append((step, t, x, x.clone()))
        return torch.where(known > 0, df.q_sample(S, known, t), x)

    assert_graph_matches_eager(Model().to(gpu.device), gpu.device, clip=1.0, callback=inpaint)
    assert [entry[:2] for entry in seen] == list(enumerate(S.timesteps)) * 2
    assert all(torch.equal(x, copy) for _, _, x, copy in seen) and gpu.replays


def test_starting_from_an_image(gpu):
    model, (image, z) = Model().to(gpu.device), randn(2, *SHAPE, device=gpu.device)
    result = assert_graph_matches_eager(model, gpu.device, sampler="ddim", clip=1.0, image=image, noise=z, strength=0.5)
    rest = LINEAR.respace(S.timesteps[3:])
    torch.testing.assert_close(
        result, df.sample(model, rest, sampler="ddim", clip=1.0, noise=df.q_sample(S, image, 499, noise=z))
    )
    assert torch.equal(df.sample(model, S, image=image, strength=0), image)


def test_graph_is_reused_with_new_conditioning_and_weights(gpu):
    model, results = Model().to(gpu.device), []
    for _ in range(3):
        results.append(
            assert_graph_matches_eager(model, gpu.device, clip=1.0, cond={"shift": randn(*SHAPE, device=gpu.device)})
        )
        model.load_state_dict(Model().state_dict())
    assert gpu.captures == 1 and not torch.equal(results[0], results[1])


CHANGES = {
    "assigned weights": lambda m: m.load_state_dict(Model().to(m.linear.bias.device).state_dict(), assign=True),
    "swapped data": lambda m: setattr(m.linear.bias, "data", m.linear.bias.data + 1),
    "attribute": lambda m: setattr(m, "gain", 0.5),
    "submodule": lambda m: setattr(m, "linear", nn.Identity()),
    "hook": lambda m: m.linear.register_forward_hook(lambda module, inputs, output: -output),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_modified_model_is_captured_again(gpu, change):
    model = Model().to(gpu.device)
    before = assert_graph_matches_eager(model, gpu.device, clip=1.0)
    change(model)
    assert not torch.equal(assert_graph_matches_eager(model, gpu.device, clip=1.0), before) and gpu.captures == 2


def test_function_closure_is_never_stale(gpu):
    def predict(x, t):
        return x.tanh() * gain

    for gain in (0.5, 0.7):  # noqa: B007
        assert_graph_matches_eager(predict, gpu.device, clip=1.0)


def test_autocast_sees_updated_weights(gpu):
    model = Model().to(gpu.device)
    for _ in range(2):
        with torch.autocast(gpu.device.type, torch.bfloat16):
            assert assert_graph_matches_eager(model, gpu.device, sampler="ddim", clip=1.0).dtype == torch.float32
        model.load_state_dict(Model().state_dict())


class Syncs(Model):
    def forward(self, x, t):
        return super().forward(x, t) * (1 if t[0] > 500 else -1)


class Draws(Model):
    def forward(self, x, t):
        return super().forward(x, t) + torch.rand_like(x)


class Remembers(Model):
    def forward(self, x, t):
        last, self.last = self.last if hasattr(self, "last") else x, x
        return super().forward(x, t, last * (t[:, None] < 999))


@pytest.mark.parametrize(("kind", "reason"), [(Syncs, "synchronizes"), (Draws, "draws"), (Remembers, "changes")])
def test_model_that_cannot_be_captured_runs_eagerly(gpu, kind, reason):
    model = kind().to(gpu.device)
    assert_graph_matches_eager(model, gpu.device, clip=1.0)
    assert not gpu.replays and reason in str(df.report(model))


def test_graph_cache_is_bounded_and_freed_with_its_model(gpu):
    model = Model().to(gpu.device)
    for batch in range(1, 8):
        df.sample(model, LINEAR.respace(20), (batch, 4), graph=True)
    assert 0 < len(get_cache(model)) <= MAX_CAPTURED_GRAPHS < gpu.captures
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_both_predictions_as_one_batch(gpu):
    class Nested(Model):
        def forward(self, x, t, extra, mode):
            assert len(x) == len(t) == len(extra["each"]) == batch and mode == "fast"
            return super().forward(x, t, extra["text"][0] + extra["each"] + extra["shared"].sum(0))

    model, (text, item), shared = (
        Nested().to(gpu.device),
        randn(2, *SHAPE, device=gpu.device),
        randn(5, 4, device=gpu.device),
    )
    cond = {"extra": {"text": [text], "each": item, "shared": shared}, "mode": "fast"}
    options = {
        "cond": cond,
        "uncond": {"extra": cond["extra"] | {"text": [-text[:1]]}},
        "guidance_scale": 3,
        "clip": 1.0,
    }
    batch = 3
    apart = assert_graph_matches_eager(model, gpu.device, **options)
    batch = 6
    torch.testing.assert_close(assert_graph_matches_eager(model, gpu.device, batch_guidance=True, **options), apart)


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("guidance", ["none", "separate", "batched"])
@pytest.mark.parametrize("graph", [False, True])
def test_model_may_modify_x_and_t_in_place(gpu, batch_size, guidance, graph):
    def predict_pure(x, t, shift):
        return (x / 2 + shift).tanh() + (t * 1000)[:, None] / 2000

    def predict_and_mutate(x, t, shift):
        t *= 1000
        x /= 2
        return (x + shift).tanh() + t[:, None] / 2000

    noise, shift = randn(2, batch_size, 4, device=gpu.device)
    options = {"cond": {"shift": shift}, "noise": noise}
    if guidance != "none":
        options |= {"uncond": {"shift": -shift}, "guidance_scale": 2.0, "batch_guidance": guidance == "batched"}
    flow, original_noise = df.Flow().respace(6), noise.clone()
    expected = df.sample(predict_pure, flow, **options)
    torch.testing.assert_close(df.sample(predict_and_mutate, flow, graph=graph, **options), expected)
    assert torch.equal(noise, original_noise) and bool(gpu.replays) == graph


def test_callback_may_change_the_conditioning_and_the_model(gpu):
    class Nested(Model):
        def forward(self, x, t, extra):
            return super().forward(x, t, extra["shift"])

    model, results = Nested().to(gpu.device), []
    for graph in (False, True):
        extra, model.gain = {"shift": torch.ones(SHAPE, device=gpu.device)}, 1.0

        def change(step, t, x, extra=extra):
            extra["shift"] *= 0.9
            if step == 5:
                model.gain = 0.5
            if step == 14:
                extra["shift"] = 0.3

        torch.manual_seed(1)
        options = {"sampler": "dpmpp_2m_sde", "clip": 1.0, "cond": {"extra": extra}, "callback": change}
        results.append(df.sample(model, LINEAR.respace(20), SHAPE, graph=graph, **options))
    torch.testing.assert_close(*results)
    assert gpu.captures == 2 and gpu.replays and "a callback changed" in str(df.report(model))


@pytest.mark.parametrize("clip", [None, df.Threshold(0.9)], ids=["plain", "thresholded"])
@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2m", "dpmpp_2m_sde"])
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_every_sampler_replays_even_on_the_shortest_chain(gpu, steps, sampler, clip):
    model, flow = Model().to(gpu.device), df.Flow(2.0).respace(steps)
    for _ in range(4):
        guidance = {"uncond": {"shift": randn(*SHAPE, device=gpu.device)}, "guidance_scale": 2.0}
        assert_graph_matches_eager(model, gpu.device, flow, sampler=sampler, clip=clip, **guidance)
    assert gpu.captures == 1 and get_cache(model).calls.replayed == 4 * steps - 3


def test_result_is_not_overwritten_and_chains_may_nest(gpu):
    model, (z, other), inner = Model().to(gpu.device), randn(2, *SHAPE, device=gpu.device), []
    run = partial(df.sample, model, S, sampler="dpmpp_2m", clip=1.0)
    first, outer = (
        run(noise=other, graph=True),
        run(noise=z, graph=True, callback=lambda *_: inner.append(run(noise=other, graph=True))),
    )
    torch.testing.assert_close(outer, run(noise=z))
    torch.testing.assert_close([first, *inner], [run(noise=other)] * 7)


def test_interrupted_chain_leaves_the_graph_usable(gpu):
    model = Model().to(gpu.device)
    with pytest.raises(ZeroDivisionError):
        df.sample(model, S, SHAPE, sampler="dpmpp_2m_sde", graph=True, callback=lambda step, t, x: x * (1 / (step - 4)))
    assert_graph_matches_eager(model, gpu.device, sampler="dpmpp_2m_sde")
    assert gpu.captures == 1


def test_fallback_reason_is_reported_and_logged(caplog):
    model = Model()
    with caplog.at_level("INFO", "ddpm_fast"):
        df.sample(lambda x, t: x, S, SHAPE, graph=True)
    df.sample(model, S, SHAPE, graph=True)
    assert "6 times: the data is on cpu" in caplog.text and "the data is on cpu" in str(df.report(model))


def test_variance_half_is_dropped_and_other_shapes_raise():
    z = randn(*SHAPE)
    doubled = df.sample(lambda x, t: torch.cat([x.tanh(), x], 1), S, noise=z, sampler="dpmpp_2m")
    assert torch.equal(doubled, df.sample(lambda x, t: x.tanh(), S, noise=z, sampler="dpmpp_2m"))
    with pytest.raises(ValueError, match=r"returned shape \(3, 1\)"):
        df.sample(Model(1), S, SHAPE)


def test_no_graph_is_captured_by_default(gpu):
    df.sample(Model().to(gpu.device), S, SHAPE)
    assert not gpu.captures


@pytest.mark.parametrize(("clip", "same"), [(False, None), ("default", None), (True, 1.0)])
def test_clip_may_be_a_flag(clip, same):
    model, z = Model(), randn(*SHAPE)
    result = df.sample(model, S, noise=z, sampler="ddim", clip=clip)
    assert torch.equal(result, df.sample(model, S, noise=z, sampler="ddim", clip=same))
    assert (result.abs().max() <= 1) == (clip is True)


@pytest.mark.parametrize(("steps", "strength", "calls"), [(1, 1.0, 1), (2, 0.5, 1), (3, 1 / 3, 1), (100, 0.29, 29)])
def test_strength_is_the_fraction_of_steps_run(steps, strength, calls):
    taken = []
    df.sample(
        Model(), LINEAR.respace(steps), image=randn(*SHAPE), strength=strength, callback=lambda *a: taken.append(a)
    )
    assert len(taken) == calls


@pytest.mark.parametrize("entry", [lambda model: model, lambda model: model.forward], ids=["module", "forward"])
def test_offloaded_model_samples_on_its_execution_device(any_device, entry):
    accelerate, model, results = pytest.importorskip("accelerate"), Model().double().to(any_device), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(df.sample(entry(model), S, SHAPE, clip=1.0))
        if len(results) == 1:
            accelerate.cpu_offload(model, any_device)
    assert model.linear.weight.is_meta
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_memory_does_not_grow_with_the_steps():
    states, alive = [], []

    def count(step, t, x):
        states.append(weakref.ref(x))
        alive.append(sum(state() is not None for state in states))

    df.sample(Model(), LINEAR.respace(30), SHAPE, callback=count)
    assert max(alive) <= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": None}, "give one shape"),
        ({"noise": torch.ones(2, 4)}, r"\(2, 4\)"),
        ({"sampler": "euler"}, "'euler'"),
        ({"eta": 0.5}, "eta=0.5"),
        ({"strength": 0.5}, "needs an image"),
        ({"schedule": LINEAR.respace(1), "image": torch.ones(SHAPE), "strength": 0.8}, "less than one step"),
        ({"image": torch.ones(SHAPE), "strength": 0.1}, "strength=0.1 of a 6-step"),
        ({"sampler": "ddim", "variance": "fixed_large"}, "variance='fixed_large'"),
        ({"uncond": {}, "guidance_scale": 2.0}, "no effect"),
        ({"guidance_rescale": 0.7}, "no effect"),
        ({"uncond": {"shift": 0.0}, "guidance_scale": 2, "guidance_rescale": 1.5}, "1.5"),
        ({"uncond": {"shift": 0.0}, "guidance_scale": torch.ones(2)}, r"\(2,\)"),
        ({"sampler": "dpmpp_2m", "noise_scale": 0.9}, "noise_scale=0.9"),
        ({"noise_scale": -1}, "-1"),
        ({"batch_guidance": True}, "no effect"),
        ({"uncond": {"shift": 0.0}, "guidance_scale": 2, "batch_guidance": True}, "'shift' in cond"),
        (
            {"cond": {"shift": 1.0}, "uncond": {"shift": 0.0}, "guidance_scale": 2, "batch_guidance": True},
            "0.0 in uncond",
        ),
        ({"schedule": df.Flow()}, "respace"),
        ({"schedule": df.Flow().respace(3), "sampler": "ddim"}, "'ddim'"),
        ({"schedule": df.Flow().respace(3), "prediction": "epsilon"}, "velocity"),
        ({"sampler": "dpmpp_2m_sde", "eta": 0.5}, "eta=0.5"),
        ({"clip": "none"}, "'none'"),
        ({"guidance_scale": 2.0}, "needs uncond"),
        ({"cond": torch.ones(3)}, "dict"),
        ({"dtype": torch.int32}, "int32"),
        ({"schedule": df.Schedule.linear(zero_terminal_snr=True)}, "v-prediction"),
    ],
)
def test_invalid_arguments(options, message):
    model, before = Model(), torch.get_rng_state()
    with pytest.raises((ValueError, TypeError), match=message):
        df.sample(**{"model": model, "schedule": S, "shape": SHAPE} | options)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("name", "value"), [("shape", 4), ("shape", (-1, 3)), ("model", None), ("callback", 3)])
def test_argument_of_the_wrong_type_raises(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} must be"):
        df.sample(**{"model": Model(), "schedule": S, "shape": SHAPE, name: value})
