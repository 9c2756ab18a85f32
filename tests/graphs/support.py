import copy

import torch
from torch import nn

import ddpm_fast as df

CALLS = 6  # three to warm up, capture and verify, or up to five with the backoff


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, 4), 1.0

    def forward(self, x):
        return self.gain * self.linear(x).tanh()


def patch_with_graph(model, gpu):
    return df.patch(model.to(gpu.device).eval(), graph=True)


def make_pair(model, gpu):
    """An eager copy of `model`, and `model` patched with graph=True."""
    return copy.deepcopy(model).to(gpu.device).eval(), patch_with_graph(model, gpu)


def make_inputs(gpu, batch=3, seed=0, dtype=torch.float32):
    return torch.randn(batch, 4, generator=torch.Generator().manual_seed(seed)).to(gpu.device, dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_calls(eager, model, gpu, *arguments, calls=CALLS, **options):
    """Returns the last result."""
    for seed in range(calls):
        result = model(make_inputs(gpu, seed=seed, **options), *arguments)
        assert_equal(result, eager(make_inputs(gpu, seed=seed, **options), *arguments))
    return result


def count_replays(obj):
    return sum(getattr(calls, "replayed", 0) for calls in df.report(obj).values())


def get_fallback_reasons(obj):
    return "\n".join(reason for calls in df.report(obj).values() for reason in calls.fell_back)
