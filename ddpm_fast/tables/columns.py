"""The layout of a table row and the codes that kernels read. `csrc/math/signatures.h` mirrors it.

With m the model's output and v its learned variance, a kernel computes from the row of its timestep

    x0    = clamp(X0_SCALE (X0_X_WEIGHT x + X0_OUTPUT_WEIGHT m), low, high)
    mean  = MEAN_X0_WEIGHT x0 + MEAN_X_WEIGHT x + MEAN_OUTPUT_WEIGHT m
    u     = VARIANCE_OFFSET + VARIANCE_SLOPE (v - VARIANCE_ORIGIN)

- `step` adds noise of standard deviation STD_FACTOR exp(u), or STD_FACTOR sqrt(u).
- `masked_step` writes KEPT_IMAGE_WEIGHT image + KEPT_NOISE_WEIGHT image_noise in the kept region.
- `vlb_loss` standardises TRUE_X0_WEIGHT x0_true - mean by the factor STD_FACTOR exp(-u / 2).
- `mix` writes NOISED_X0_WEIGHT x0 + NOISED_NOISE_WEIGHT noise, and TARGET_X0_WEIGHT x0 + TARGET_NOISE_WEIGHT noise.
- `error` sums ERROR_WEIGHT (target - m)² + ERROR_OFFSET.
"""

WIDTH = 16
(
    STATUS,
    X0_SCALE,
    X0_X_WEIGHT,
    X0_OUTPUT_WEIGHT,
    MEAN_X0_WEIGHT,
    MEAN_X_WEIGHT,
    MEAN_OUTPUT_WEIGHT,
    STD_FACTOR,
    VARIANCE_OFFSET,
    VARIANCE_SLOPE,
    VARIANCE_ORIGIN,
    TRUE_X0_WEIGHT,
    TERM_KIND,
    LOG_SCALE,
    ERROR_WEIGHT,
    ERROR_OFFSET,
) = range(WIDTH)

# `mix` reads four of those columns under its own names.
NOISED_X0_WEIGHT, NOISED_NOISE_WEIGHT = X0_X_WEIGHT, X0_OUTPUT_WEIGHT
TARGET_X0_WEIGHT, TARGET_NOISE_WEIGHT = MEAN_X0_WEIGHT, MEAN_X_WEIGHT
# `masked_step` reads two.
KEPT_IMAGE_WEIGHT, KEPT_NOISE_WEIGHT = ERROR_WEIGHT, ERROR_OFFSET

# STATUS: anything but USABLE stops the call.
USABLE, SKIPPED, NO_SIGNAL, UNBOUNDED = range(4)

# TERM_KIND: what `vlb_loss` sums for this row.
NO_TERM, KL_TERM, LIKELIHOOD_TERM = range(3)

# The `likelihood` scalar of `vlb_loss` and `density`.
NORMAL, BINNED, BINNED_TANH = range(3)


def build_row(values: dict[int, float]) -> list[float]:
    """A row from its values by column. Missing columns are zero."""
    return [values.get(column, 0.0) for column in range(WIDTH)]
