import numpy as np
import torch

import ddpm_fast as df

LINEAR = df.Schedule.linear()
SCHEDULES = {
    "linear": LINEAR,
    "cosine": df.Schedule.cosine(),
    "zero-snr": df.Schedule.scaled_linear(zero_terminal_snr=True),
    "respaced": df.Schedule.sigmoid().respace(37),
}
PREDICTIONS = ("epsilon", "v_prediction", "sample")
VARIANCES = ("fixed_small", "fixed_large", "learned", "learned_range")


def to_float64_array(x):
    return x.detach().cpu().double().numpy() if isinstance(x, torch.Tensor) else x


def compute_reference(name, *arguments, **options):
    """The reference's result for the same call."""

    def convert(x):
        return x.cpu().numpy() if isinstance(x, torch.Tensor) and not x.is_floating_point() else to_float64_array(x)

    return getattr(df.reference, name)(*map(convert, arguments), **{k: convert(v) for k, v in options.items()})


def compute_ulp(values, dtype):
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** np.floor(np.log2(np.maximum(np.abs(values), info.tiny)))


def assert_within(result, reference, size):
    """Elementwise tolerance: 1e-5 of `size`, the magnitude of the summed terms, plus one ULP in half precision."""
    reference = to_float64_array(reference)
    assert result.shape == reference.shape
    limit = 1e-5 * to_float64_array(size) + (compute_ulp(reference, result.dtype) if result.dtype.itemsize == 2 else 0)
    overflowed = (np.abs(reference) + limit > torch.finfo(result.dtype).max) & (
        to_float64_array(result) == np.copysign(np.inf, reference)
    )
    error = np.abs(to_float64_array(result) - reference)
    is_mismatch = ~(error <= limit) & ~overflowed
    assert not is_mismatch.any(), (
        f"{is_mismatch.sum()} mismatches, first at {np.argwhere(is_mismatch)[0]}: "
        f"error={error[is_mismatch][0]:.3g}, expected={reference[is_mismatch][0]:.6g}"
    )


def randn(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def make_image(*shape, device="cpu", dtype=torch.float32):
    """8-bit values in [-1, 1], with both ends well represented."""
    return (torch.randint(-20, 276, shape).clamp(0, 255) / 127.5 - 1).to(device, dtype)
