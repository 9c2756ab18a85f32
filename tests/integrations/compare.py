"""Running an unpatched object and a patched one side by side."""

import copy

import torch

import ddpm_fast as df


def make_pair(original):
    return original, df.patch(copy.deepcopy(original))


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def count_fused_calls(obj):
    return sum(calls.fused for calls in df.report(obj).values())


def get_fallback_reasons(obj):
    return " ".join(reason for calls in df.report(obj).values() for reason in calls.fell_back)


def assert_same(actual, expected, tolerance=4e-6):
    """The same structure, dtypes and layouts. Each value agrees to `tolerance` of its own size, or of one."""
    if isinstance(expected, dict):
        assert type(actual) is type(expected) and list(actual) == list(expected)
        actual, expected = tuple(actual.values()), tuple(expected.values())
    if isinstance(expected, (tuple, list)):
        assert type(actual) is type(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, tolerance)
        return
    assert _get_layout(actual) == _get_layout(expected)
    assert actual.requires_grad == expected.requires_grad
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    scale = expected.detach().double().abs().clamp(min=1)
    torch.testing.assert_close(actual.double() / scale, expected.double() / scale, rtol=0, atol=tolerance)


def _get_layout(x):
    return sorted((dim for dim in range(x.ndim) if x.shape[dim] > 1 and x.numel()), key=x.stride)


def compute_tolerance(gain):
    """The tolerance for an x0 that is the difference of two float32 terms, each `gain` times the data."""
    return max(4e-6, float(gain) * 2**-22)


def assert_same_result(pair, call, tolerance=4e-6, falls_back=None):
    """From one seed, `call` gives both the same result and generator state. It is fused, or `falls_back`."""
    original, patched = pair
    before = count_fused_calls(patched)
    torch.manual_seed(7)
    expected, state = call(original), torch.get_rng_state()
    torch.manual_seed(7)
    actual = call(patched)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(actual, expected, tolerance)
    if falls_back is None:
        assert count_fused_calls(patched) > before and not get_fallback_reasons(patched)
    else:
        assert falls_back in get_fallback_reasons(patched)
    return actual


def run_chain(chain, model, x):
    """What a sampler does with a `Chain`."""
    for t, model_timesteps, draws in zip(chain.timesteps, chain.model_timesteps, chain.draws, strict=True):
        output, draw = model(x, torch.full(x.shape[:1], model_timesteps)), (None, None) if draws else None
        x = df.engine.step(
            chain.step,
            output,
            x,
            t,
            clip=chain.clip,
            draw=draw,
            learned=chain.learned,
            v_is_variance=chain.v_is_variance,
        )[0]
    return x


def assert_same_chain(chain, model, shape, original_loop):
    """`original_loop()` draws its own starting noise."""
    torch.manual_seed(3)
    expected, state = original_loop(), torch.get_rng_state()
    torch.manual_seed(3)
    actual = run_chain(chain, model, torch.randn(shape))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(actual, expected, 2e-5)


def run_scheduler_loop(scheduler, model, shape, **options):
    x = torch.randn(shape)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t.expand(shape[0])), t, x, **options)[0]
    return x


class ToyModel(torch.nn.Module):
    """A smooth model for data of any rank, whose output depends on every argument."""

    channels = out_dim = 3

    def __init__(self, learned=False, self_condition=False):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([0.6, 0.3]))
        self.learned, self.self_condition = learned, self_condition

    def forward(self, x, t, x_self_cond=None, shift=0.0):
        time = (t.to(x.dtype) / 300).cos().reshape(-1, *[1] * (x.ndim - 1))
        mean = x * self.gain[0] + 0.1 * time + shift + (0 if x_self_cond is None else 0.1 * x_self_cond)
        return torch.cat([mean, 0.5 + (x * self.gain[1]).sin() / 3], 1) if self.learned else mean
