"""Nested `cond`, in `chain_bound` and with `batch_guidance`."""

from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

import ddpm_fast as df
from ddpm_fast.sampling.conditioning import concatenate_batches, select_samples
from tests.support import LINEAR, make_image, randn

Pair = namedtuple("Pair", ["value", "mask"])


@dataclass(frozen=True)
class Embedding:
    value: torch.Tensor


# For each container, functions that wrap a tensor in it and unwrap it.
CONTAINERS = {
    "dict": (lambda x: {"text_embeds": x, "options": {}, "sizes": (), "names": []}, itemgetter("text_embeds")),
    "ordered_dict": (lambda x: OrderedDict(value=x), itemgetter("value")),
    "user_dict": (lambda x: UserDict(value=x), lambda cond: cond.data["value"]),
    "mapping": (lambda x: MappingProxyType({"value": x}), itemgetter("value")),
    "list": (lambda x: [None, {"value": (x,)}], lambda cond: cond[1]["value"][0]),
    "namedtuple": (lambda x: Pair(x, None), attrgetter("value")),
    "dataclass": (Embedding, attrgetter("value")),
    "namespace": (lambda x: SimpleNamespace(value=x), attrgetter("value")),
    "array": (torch.Tensor.numpy, torch.from_numpy),
    "strings": (
        lambda x: [str(row) for row in x[:, 0].tolist()],
        lambda cond: torch.tensor([[float(s)] for s in cond]),
    ),
}
parametrize_containers = pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)


def predict(x, t, shift):
    assert len(shift) == len(x)
    return (x + shift).tanh()


@parametrize_containers
def test_chain_bound_pairs_nested_cond_with_its_sample(wrap, unwrap):
    x0, shift = make_image(32, 4), randn(32, 1)  # as many samples as terms per call, so that no shape check fails

    def compute_bound(model, cond):
        return df.chain_bound(model, LINEAR, x0, cond=cond, timesteps=4, generator=torch.Generator().manual_seed(0))

    nested = wrap(shift)
    bound = compute_bound(lambda x, t, extra: predict(x, t, unwrap(extra)), {"extra": nested})
    assert torch.equal(bound.terms, compute_bound(predict, {"shift": shift}).terms)
    assert torch.equal(unwrap(nested), shift)


@parametrize_containers
def test_batch_guidance_concatenates_nested_cond(wrap, unwrap):
    shift, options = randn(3, 1), {"noise": randn(3, 4), "guidance_scale": 2.0}
    flow = df.Flow().respace(3)
    result = df.sample(
        lambda x, t, extra: predict(x, t, unwrap(extra)),
        flow,
        cond={"extra": wrap(shift)},
        uncond={"extra": wrap(-shift)},
        batch_guidance=True,
        **options,
    )
    expected = df.sample(predict, flow, cond={"shift": shift}, uncond={"shift": -shift}, **options)
    torch.testing.assert_close(result, expected)


def test_shared_values_are_passed_unchanged():
    cond = {"cache": {"table": torch.ones(5, 2)}, "size": [64, 64], "empty": {}, "module": torch.nn.Identity()}
    for result in (select_samples(cond, torch.tensor([0, 0, 1]), 2), concatenate_batches({}, cond, 2)):
        assert all(result[name] is value for name, value in cond.items())


@pytest.mark.parametrize("uncond", [{"b": torch.ones(2)}, {"a": torch.ones(3)}, [torch.ones(2)], {}, None])
def test_batch_guidance_names_a_mismatch(uncond):
    with pytest.raises(ValueError, match=r"can't put extra(\['a'\])? in one batch"):
        concatenate_batches({"extra": uncond}, {"extra": {"a": torch.ones(2)}}, 2)
