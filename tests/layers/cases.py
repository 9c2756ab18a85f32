"""Calls of the layers, and their comparison with the NumPy reference."""

import torch

from ddpm_fast import layers
from ddpm_fast.reference import layers as reference_layers

FLOAT32_TOLERANCE = 2e-6  # relative to the largest expected value


def build_cases(dtype, device):
    """{label: (function name, keyword arguments)}: odd sizes, strides, broadcasts and mixed dtypes."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def make_channels_last(batch_size, channel_count, *spatial_shape):
        return make(batch_size, *spatial_shape, channel_count).movedim(-1, 1)

    def make_summand(*shape):
        """Sums of these are exact in every dtype, so `residual_group_norm` rounds only its norm."""
        return (16 * make(*shape)).round() / 16

    affine = {"weight": make(30), "bias": make(60)[::2]}
    embedding = {"input_bias": make(30), "addend": make(2, 30), "scale": make(2, 30, 1, 1), "shift": make(1, 30)}
    modulation = dict(zip(("gate", "scale", "shift"), make(2, 3, 48, dtype=torch.float32).chunk(3, 1), strict=True))
    per_token = dict(zip(("gate", "scale", "shift"), make(2, 5, 3, 37).unbind(2), strict=True))
    full_tables = dict(zip(("cos", "sin"), make(2, 3, 16, dtype=torch.float32), strict=True))
    pair_tables = dict(zip(("cos", "sin"), make(2, 3, 1, 5, 2, dtype=torch.float64).unbind(-1), strict=True))
    cases = {
        "group_norm": {
            "channels last": {"x": make_channels_last(2, 30, 13, 11), "group_count": 3, **affine, **embedding},
            "contiguous": {"x": make(1, 30, 24, 24), "group_count": 2, **affine, "activation": "silu"},
            "to channels last": {"x": make(2, 6, 3, 5), "group_count": 6, "channels_last": True, "eps": 0.1},
            "video slice": {"x": make_channels_last(1, 80, 2, 3, 5)[:, 2:72], "group_count": 1},
            "no pixels": {"x": make(2, 260), "group_count": 2, "addend": make(2, 260)},
        },
        "residual_group_norm": {
            "channels last": {
                "x": make_summand(2, 13, 11, 30).movedim(-1, 1),
                "y": make_summand(2, 13, 11, 30).movedim(-1, 1),
                "group_count": 3,
                "x_bias": make_summand(60)[::2],
                "y_bias": make_summand(30),
                "activation": "silu",
                **affine,
            },
            "mixed layouts": {"x": make_summand(2, 6, 5), "y": make_summand(2, 5, 6).mT, "group_count": 2},
        },
        "residual": {
            "channels last": {
                "x": make_channels_last(2, 30, 5, 7),
                "y": make_channels_last(2, 30, 5, 7),
                "channel_dim": 1,
                "bias": affine["bias"],
                "x_bias": make(30),
                "scale": 0.7,
            },
            "mixed layouts": {"x": make_channels_last(2, 3, 5, 7), "y": make(2, 3, 5, 7), "channel_dim": 1},
            "bias only": {"x": None, "y": make(2, 30, 4, 4), "bias": make(30), "channel_dim": 1},
            "token slice": {"x": make(2, 30, 48)[:, 3:], "y": make(2, 27, 48), "gate": modulation["gate"]},
            "per token": {"x": make(2, 5, 37, dtype=torch.float32), "y": make(2, 5, 37), "gate": make(2, 5, 1)},
        },
        "modulated_norm": {
            "affine": {"x": make(35, 30), **affine},
            "per sample": {"x": make(2, 21, 48)[:, 2:], "scale": modulation["scale"], "shift": make(2, 48)},
            "rms, transposed": {"x": make(2, 30, 5).mT, "weight": make(30), "rms": True, "eps": 0.1},
            "long rows": {"x": make(2, 1100)},
            "one column": {"x": make(3, 1), "rms": True},
        },
        "residual_norm": {
            "per sample": {"x": make(2, 19, 48), "y": make(2, 21, 48)[:, 2:], **modulation},
            "per token": {"x": make(2, 5, 37), "y": make(2, 5, 37), **per_token, "total_bias": make(37)},
        },
        "gated_activation": {
            "geglu": {"x": 3 * make(2, 35, 74)},
            "swiglu, strided": {"x": 3 * make(2, 5, 128)[:, 1:, ::2], "activation": "silu"},
            "ungated": {"x": 3 * make(3, 37), "activation": "gelu_tanh", "gated": False},
        },
        "query_key_norm": {
            "per head": {"x": make(2, 3, 3, 48)[..., 16:32], "weight": make(16), **full_tables},
            "across heads": {"x": make(2, 3, 3, 10), "weight": make(30), "across_heads": True, **pair_tables},
            "no rotation": {"x": make(1, 9, 2, 129).transpose(1, 2)},
        },
    }
    return {f"{name}, {label}": (name, case) for name, group in cases.items() for label, case in group.items()}


LABELS = list(build_cases(torch.float32, "cpu"))
FIRST_LABELS = [next(label for label in LABELS if label.startswith(f"{name},")) for name in (
    "group_norm", "residual_group_norm", "residual", "modulated_norm", "residual_norm", "gated_activation",
    "query_key_norm",
)]  # fmt: skip


def to_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def map_tensors(function, arguments):
    return {key: function(value) if isinstance(value, torch.Tensor) else value for key, value in arguments.items()}


def run_layer(name, arguments):
    return to_tuple(getattr(layers, name)(**arguments))


def compute_reference(name, arguments):
    arrays = map_tensors(lambda x: x.detach().cpu().double().numpy(), arguments)
    arrays.pop("channels_last", None)
    return tuple(map(torch.from_numpy, to_tuple(getattr(reference_layers, name)(**arrays))))


def assert_rounded_once(results, expected_results, tolerance=FLOAT32_TOLERANCE):
    """Half a unit in the last place, plus float32's own error."""
    for result, expected in zip(results, expected_results, strict=True):
        rtol, atol = torch.finfo(result.dtype).eps / 2, tolerance * float(expected.abs().max())
        torch.testing.assert_close(result.cpu().double(), expected, rtol=rtol, atol=atol)
