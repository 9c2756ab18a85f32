"""What only the engine offers: combinations, continuous timesteps, and frames in any layout."""

import math
import resource

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddpm_fast as df
from ddpm_fast import engine
from ddpm_fast.tables import columns, combination
from ddpm_fast.tables.combination import Clamp, Weights
from ddpm_fast.tables.table import Table
from tests.support import LINEAR, assert_within, compute_reference, randn, to_float64_array

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
weight = st.sampled_from([0.0, 0.0, 1.0, -0.37, 2.5])


@given(st.data())
def test_combine_matches_reference(device, data):
    count, shape = data.draw(st.integers(1, 8)), data.draw(st.sampled_from([(3, 5), (2, 3, 8, 8), (1, 2500)]))
    dtypes = st.sampled_from(data.draw(st.sampled_from([DTYPES, DTYPES[:1], DTYPES[2:]])))
    inputs = [randn(*shape, device=device, dtype=data.draw(dtypes)) for _ in range(count)]
    noise = randn(*shape, device=device, dtype=data.draw(dtypes)) if data.draw(st.booleans()) else None
    sums = st.builds(Weights, st.lists(weight, min_size=count, max_size=count), weight, weight)
    outputs, clamp = (
        data.draw(st.lists(sums, min_size=1, max_size=4)),
        Clamp(data.draw(sums)._replace(clamped=0), -1, 0.5),
    )
    table, t = (
        Table.from_rows([combination.build_row([]), combination.build_row(outputs, clamp)]),
        data.draw(st.sampled_from([1, torch.tensor(1, device=device)])),
    )
    output_dtypes = [data.draw(dtypes) for _ in outputs]
    results = engine.combine(table, inputs, t, outputs=output_dtypes, noise=noise)
    references = df.reference.combine(
        [to_float64_array(x) for x in inputs], outputs, clamp=clamp, noise=to_float64_array(noise)
    )
    assert [x.dtype for x in results] == output_dtypes
    for result, reference in zip(results, references, strict=True):
        assert_within(result, reference, 4.0 * count)


def test_combination_may_rotate_its_inputs_and_ignores_those_of_weight_zero(device):
    a, b, c = randn(3, 2, 3000, device=device)
    before, corrupted = (a.clone(), b.clone(), c.clone()), torch.full_like(a, math.nan)
    table = Table.from_rows([combination.build_row([Weights([0, 0, 1]), Weights([1, 0, 0]), Weights([0, 1, 0])])])
    engine.combine(table, [a, b, c, corrupted], 0, outputs=[a, b, c])
    assert all(map(torch.equal, (b, c, a), before))


@given(st.data())
def test_timesteps_that_vary_along_any_dimensions(device, data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=2, max_size=4))) + data.draw(
        st.sampled_from([(), (300,)])
    )
    if math.prod(shape) > 20_000:
        shape = shape[1:]
    sizes = [size if data.draw(st.booleans()) else 1 for size in shape[: data.draw(st.integers(2, len(shape)))]]
    t = torch.randint(1000, sizes[::-1], device=device).permute(*reversed(range(len(sizes))))
    t = t.contiguous() if data.draw(st.booleans()) else t
    x, z = randn(2, *shape, device=device)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if data.draw(st.booleans()) else x
    assert_within(df.q_sample(LINEAR, x, t, noise=z), compute_reference("q_sample", LINEAR, x, t, noise=z), 4)
    losses = compute_reference("mse_loss", LINEAR, x, z, t, weights="min_snr", reduction="none")
    assert_within(df.mse_loss(LINEAR, x, z, t, weights="min_snr", reduction="none"), losses, losses)


@pytest.mark.parametrize("t", [0.0, 1.25, 2, [0.5, 2.0], [[0.0, 1.0, 1.5], [2.0, 0.25, 0.75]]], ids=str)
def test_continuous_timestep_interpolates_rows(device, t):
    rows = torch.zeros(3, columns.WIDTH)
    rows[:, columns.X0_X_WEIGHT] = torch.tensor([1.0, 3.0, -1.0])
    table, x, times = Table.from_rows(rows, continuous=True), randn(2, 3, 8, device=device), torch.tensor(t)
    factor = torch.where(times < 1, 1 + 2 * times, 7 - 4 * times).reshape(*times.shape, *[1] * (3 - times.ndim))
    assert_within(engine.mix(table, x, x, times.to(device) if times.ndim else t), factor * x.cpu(), 4)
    for bad in (-0.01, 2.01, math.nan, torch.tensor([1.0, math.nan])):
        with pytest.raises(df.TimestepError, match=r"0\.\.2"):
            engine.mix(table, x, x, bad)


@pytest.mark.parametrize("spread", [0.0, 0.001])
def test_rescaling_preserves_the_std_of_a_nearly_constant_output(device, spread):
    x, a, b = randn(3, 2, 4096, device=device)
    m, uncond, options = 0.75 + spread * a, 0.75 + spread * b, {"guidance_scale": 3.0, "prediction": "sample"}
    result = df.ddim_step(LINEAR, m, x, 500, uncond=uncond, guidance_rescale=0.7, **options)
    rescale = {"guidance_rescale": 0.7} if spread else {}  # with no deviation at all there is nothing to restore
    assert_within(result, compute_reference("ddim_step", LINEAR, m, x, 500, uncond=uncond, **rescale, **options), 1)


@pytest.mark.parametrize("count", [400_000, 1_000_000, 3_000_000])
def test_outputs_that_are_freed_together_take_no_page_faults(count):
    x = torch.zeros(4, count // 4)

    def count_page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        df.training_pair(LINEAR, x, 5)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert sorted(count_page_faults() for _ in range(31))[15] < 20
