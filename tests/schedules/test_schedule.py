import copy
import gc
import inspect
import math
import pickle

import numpy as np
import pytest
import torch

import ddpm_fast as df
from ddpm_fast.schedules import compiled_tables
from ddpm_fast.tables import rows
from ddpm_fast.tables.table import TableCache
from tests.support import LINEAR, assert_within, compute_reference, randn


@pytest.mark.parametrize("zero_snr", [False, True])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("linear", {}),
        ("scaled_linear", {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}),
        ("cosine", {"beta_schedule": "squaredcos_cap_v2"}),
        ("sigmoid", {"beta_schedule": "sigmoid"}),
    ],
)
def test_named_schedules_match_diffusers(name, config, zero_snr):
    expected = pytest.importorskip("diffusers").DDPMScheduler(rescale_betas_zero_snr=zero_snr, **config)
    actual = getattr(df.Schedule, name)(zero_terminal_snr=zero_snr)
    np.testing.assert_allclose(actual.alphas_cumprod, expected.alphas_cumprod.numpy(), atol=2e-6)


@pytest.mark.parametrize("count", [torch.tensor(4), np.array(4), np.int32(4)])
def test_count_may_be_any_integer(count):
    assert LINEAR.respace(count).timesteps.tolist() == [999, 749, 499, 249]


def test_zero_terminal_snr_keeps_the_start_and_ends_with_no_signal():
    s = df.Schedule.linear(zero_terminal_snr=True)
    assert (s.betas[0], s.betas[-1], s.alphas_cumprod[-1]) == (1e-4, 1, 0)


@pytest.mark.parametrize(
    ("spacing", "timesteps"),
    [("trailing", [999, 749, 499, 249]), ("leading", [750, 500, 250, 0]), ("linspace", [999, 666, 333, 0])],
)
def test_spacings(spacing, timesteps):
    assert LINEAR.respace(4, spacing).timesteps.tolist() == timesteps


@pytest.mark.parametrize("spacing", ["trailing", "leading", "linspace"])
def test_every_step_count_gives_that_many_distinct_timesteps(spacing):
    for steps in range(1, 1001):
        timesteps = LINEAR.respace(steps, spacing).timesteps
        assert len(timesteps) == steps and (np.diff(timesteps) < 0).all() and 0 <= timesteps[-1] <= timesteps[0] < 1000


@pytest.mark.parametrize("listed", [[5, 900, 40], np.array([5, 900, 40]), torch.tensor([5, 900, 40])])
def test_listed_timesteps_are_sorted(listed):
    assert LINEAR.respace(listed).timesteps.tolist() == [900, 40, 5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: df.Schedule([0.1, 0.0]), "0.0 at index 1"),
        (lambda: df.Schedule([1.5]), "1.5"),
        (lambda: df.Schedule([math.nan]), "nan"),
        (lambda: df.Schedule([]), "not empty"),
        (lambda: df.Schedule([[0.1]]), r"\(1, 1\)"),
        (lambda: df.Schedule([0.1], zero_terminal_snr=True), "signal"),
        (lambda: df.Schedule.linear(0), "got 0"),
        (lambda: df.Schedule.linear(2.5), "2.5"),
        (lambda: df.Schedule.scaled_linear(start=-1), "-1"),
        (lambda: LINEAR.respace(1001), "1001"),
        (lambda: LINEAR.respace(5, "even"), "even"),
        (lambda: LINEAR.respace([3, 3]), "timestep 3"),
        (lambda: LINEAR.respace([1000]), "1000"),
        (lambda: LINEAR.respace(torch.tensor(2.5)), "2.5"),
        (lambda: LINEAR.respace([]), "empty"),
    ],
)
def test_errors_name_the_invalid_argument(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_schedule_is_immutable():
    betas = np.full(5, 0.1)
    s = df.Schedule(betas)
    betas[:] = 0.5
    assert (s.betas == 0.1).all()
    with pytest.raises(ValueError, match="read-only"):
        s.betas[0] = 0.2
    with pytest.raises(AttributeError, match="immutable"):
        s.betas = betas


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_copies_give_equal_results(clone):
    s, x = LINEAR.respace(10), torch.randn(2, 3)
    assert torch.equal(df.ddim_step(s, x, x, 499), df.ddim_step(clone(s), x, x, 499))


def test_pickle_without_final_alpha_cumprod_loads(monkeypatch):
    s = LINEAR.respace(10)
    with monkeypatch.context() as patch:
        patch.setattr(df.Schedule, "__getstate__", lambda s: {"betas": s.betas, "timesteps": s.timesteps})
        stored = pickle.dumps(s)
    loaded, x = pickle.loads(stored), torch.randn(2, 3)
    assert loaded.final_alpha_cumprod == 1
    assert torch.equal(df.ddim_step(loaded, x, x, 99), df.ddim_step(s, x, x, 99))


def make_stable_diffusion_ddim(steps=None, **changes):
    config = {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1} | changes
    scheduler = pytest.importorskip("diffusers").DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear", **config)
    if steps:
        scheduler.set_timesteps(steps)
    return scheduler


def test_from_scheduler_before_set_timesteps_is_the_training_process():
    scheduler, (x, z), t = make_stable_diffusion_ddim(), randn(2, 3, 4), torch.tensor([0, 400, 999])
    s = df.Schedule.from_scheduler(scheduler)
    assert s.steps == 1000
    torch.testing.assert_close(df.q_sample(s, x, t, noise=z), scheduler.add_noise(x, z, t))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"beta_schedule": "scaled_linear", "steps_offset": 1, "timestep_spacing": "leading", "skip_prk_steps": True},
        {"use_karras_sigmas": True},
    ],
    ids=["default", "stable_diffusion", "karras"],
)
def test_from_scheduler_gives_the_training_schedule_of_every_scheduler_with_betas(config):
    schedulers = pytest.importorskip("diffusers").schedulers
    classes = [getattr(schedulers, name) for name in dir(schedulers) if name.endswith("Scheduler")]
    classes = [cls for cls in classes if "beta_schedule" in inspect.signature(cls.__init__).parameters]
    assert len(classes) >= 20
    for cls in classes:
        scheduler = cls() if cls.__name__ == "UnCLIPScheduler" else cls.from_config(config)  # it has only cosine betas
        schedule = df.Schedule.from_scheduler(scheduler)
        assert schedule.timesteps.tolist() == list(range(999, -1, -1)), cls
        np.testing.assert_allclose(schedule.alphas_cumprod, scheduler.alphas_cumprod, rtol=1e-4, err_msg=str(cls))


@pytest.mark.parametrize("name", ["EulerDiscrete", "KDPM2Discrete", "DDIMInverse"])
def test_from_scheduler_names_the_remedy_for_unsupported_timesteps(name):
    scheduler = getattr(pytest.importorskip("diffusers"), f"{name}Scheduler")()
    scheduler.set_timesteps(20)
    with pytest.raises(ValueError, match="call from_scheduler before set_timesteps"):
        df.Schedule.from_scheduler(scheduler)


@pytest.mark.parametrize("spacing", ["trailing", "leading", "linspace"])
def test_every_step_count_gives_that_many_distinct_timesteps_in_range(spacing):
    schedule = df.Schedule.linear()
    for step_count in range(1, 1001):
        timesteps = schedule.respace(step_count, spacing).timesteps
        assert len(timesteps) == step_count and (np.diff([1000, *timesteps, -1]) < 0).all()


@pytest.mark.parametrize("changes", [{}, {"steps_offset": 0}, {"set_alpha_to_one": True}], ids=str)
def test_from_scheduler_steps_as_the_scheduler_does(fast_device, changes):
    scheduler, (m, x, z) = make_stable_diffusion_ddim(10, **changes), randn(3, 2, 8, device=fast_device)
    s = df.Schedule.from_scheduler(scheduler)
    assert s.timesteps.tolist() == scheduler.timesteps.tolist()
    for t in s.timesteps:
        expected = scheduler.step(m, t, x, eta=1.0, variance_noise=z).prev_sample
        torch.testing.assert_close(df.ddim_step(s, m, x, t, 1.0, noise=z), expected, rtol=0, atol=1e-5)


def test_stable_diffusion_last_step_has_noise_and_a_log_probability(device):
    scheduler, (m, x, z) = make_stable_diffusion_ddim(50), randn(3, 2, 8, device=device)
    s, (before, last) = df.Schedule.from_scheduler(scheduler), (1 - scheduler.betas[:2].double()).cumprod(0).tolist()
    sigma = math.sqrt((1 - before) / (1 - last) * (1 - last / before))
    for step, options in ((df.ddim_step, {"eta": 1.0}), (df.p_step, {})):
        x_prev = step(s, m, x, 1, noise=z, **options)
        assert_within(x_prev, compute_reference(step.__name__, s, m, x, 1, noise=z, **options), 1 + x.abs())
        density = torch.distributions.Normal(0, sigma).log_prob(sigma * z).sum(1)
        torch.testing.assert_close(df.step_log_prob(s, m, x, x_prev, 1, **options), density, rtol=0, atol=1e-3)


def test_forward_process_and_the_bound_begin_at_the_data_wherever_the_chain_ends():
    s, (m, x, z) = df.Schedule.from_scheduler(make_stable_diffusion_ddim(50)), randn(3, 2, 8)
    respaced = s.respace(s.timesteps)
    assert s.final_alpha_cumprod < respaced.final_alpha_cumprod == 1
    assert torch.equal(df.q_step(s, x, 1, noise=z), df.q_step(respaced, x, 1, noise=z))
    assert torch.equal(df.vlb_term(s, m, z, x, 1), df.vlb_term(respaced, m, z, x, 1))


def test_copies_and_compiled_graphs_keep_the_final_level():
    s, x = df.Schedule.from_scheduler(make_stable_diffusion_ddim(50)), randn(2, 8)
    assert pickle.loads(pickle.dumps(s)).final_alpha_cumprod == s.final_alpha_cumprod
    compiled = torch.compile(lambda s: df.ddim_step(s, x, x, 1), fullgraph=True, backend="eager")
    for item in (s, s.respace(s.timesteps)):
        torch.testing.assert_close(compiled(item), df.ddim_step(item, x, x, 1))


def test_from_scheduler_rejects_unsupported_objects():
    with pytest.raises(TypeError, match="str"):
        df.Schedule.from_scheduler("ddim")
    scheduler = make_stable_diffusion_ddim(50)
    scheduler.final_alpha_cumprod = torch.tensor(0.5)
    with pytest.raises(ValueError, match=r"0\.5"):
        df.Schedule.from_scheduler(scheduler)


def test_tiny_betas_keep_their_precision():
    x = df.q_sample(df.Schedule([1e-20, 1e-20]), torch.zeros(1), 1, noise=torch.ones(1))
    assert x.item() == pytest.approx(math.sqrt(2e-20), rel=1e-6)


def test_beta_of_one_in_mid_chain_leaves_later_steps_finite():
    x = torch.ones(1, 1)
    x_prev = df.p_step(df.Schedule([0.1, 1.0, 0.36]), x, x, 2, "sample", noise=x)
    assert x_prev.item() == pytest.approx(0.8 + 0.6)


def test_caches_are_bounded():
    s = df.Schedule.linear(7)
    for i in range(2 * TableCache.MAX_SIZE):
        s.get_table(rows.ddim_step, "epsilon", i / 1000, False)
    assert len(s._tables) <= TableCache.MAX_SIZE
    key = s._key
    del s
    gc.collect()
    assert key not in compiled_tables._live_schedules


def test_final_alpha_cumprod_survives_respacing_and_pickling():
    linear = df.Schedule.linear()
    final = linear.alphas_cumprod[0]
    schedule = df.Schedule(linear.betas, final_alpha_cumprod=torch.tensor(final, dtype=torch.float32))
    schedule = pickle.loads(pickle.dumps(schedule.respace(10))).respace([1, 501])
    assert schedule.final_alpha_cumprod == final
    noise, x = torch.randn(2, 3, 4, dtype=torch.float64)
    x_prev, x0 = df.ddim_step(schedule, noise, x, 1, return_x0=True)
    torch.testing.assert_close(x_prev, final**0.5 * x0 + (1 - final) ** 0.5 * noise)


@pytest.mark.parametrize("final", [0.5, 1.5, float("nan")])
def test_final_alpha_cumprod_out_of_range_raises(final):
    with pytest.raises(ValueError, match=f"final_alpha_cumprod.*{final}"):
        df.Schedule([0.1, 0.2], final_alpha_cumprod=final)


@pytest.mark.parametrize("make_array", [torch.tensor, np.array])
def test_final_alpha_cumprod_takes_an_array_of_one_element(make_array):
    assert df.Schedule([0.5], final_alpha_cumprod=make_array(0.75)).final_alpha_cumprod == 0.75
    with pytest.raises(ValueError, match=r"final_alpha_cumprod must be one number, got shape \(2,\)"):
        df.Schedule([0.5], final_alpha_cumprod=make_array([0.75, 0.5]))
