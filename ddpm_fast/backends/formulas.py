"""The elementwise formulas of the `torch` and `triton` backends, written once for both.

torch calls these functions as they are. Triton compiles the same source with the primitives
below swapped for its own, so they use only the Python that both accept: tuples, no keywords, one
`return`. `csrc/math/` implements them for the native backends.

Each kernel's formula takes its inputs, its row, its scalars and its outputs, in the order of its signature, with an
upper half last; `is_present` tells which inputs and outputs are present. It returns the outputs, then the terms to sum.
torch differentiates them, so the branch that a `where` drops must stay finite.
"""

from __future__ import annotations

from typing import Any

from ddpm_fast.backends.signatures import LOG_PROB, STEP, VLB_LOSS
from ddpm_fast.backends.torch_primitives import (
    as_tensor,
    clamp,
    compute_mills_ratio,
    detach_unless,
    exp,
    is_any_true,
    is_present,
    log,
    round_to_dtype,
    sqrt,
    static_range,
    where,
)
from ddpm_fast.tables import combination
from ddpm_fast.tables.columns import (
    BINNED,
    ERROR_OFFSET,
    ERROR_WEIGHT,
    KEPT_IMAGE_WEIGHT,
    KEPT_NOISE_WEIGHT,
    KL_TERM,
    LIKELIHOOD_TERM,
    LOG_SCALE,
    MEAN_OUTPUT_WEIGHT,
    MEAN_X0_WEIGHT,
    MEAN_X_WEIGHT,
    NOISED_NOISE_WEIGHT,
    NOISED_X0_WEIGHT,
    NORMAL,
    STD_FACTOR,
    TARGET_NOISE_WEIGHT,
    TARGET_X0_WEIGHT,
    TERM_KIND,
    TRUE_X0_WEIGHT,
    VARIANCE_OFFSET,
    VARIANCE_ORIGIN,
    VARIANCE_SLOPE,
    X0_OUTPUT_WEIGHT,
    X0_SCALE,
    X0_X_WEIGHT,
)
from ddpm_fast.tables.combination import FIRST_WEIGHT, GROUP_WIDTH, HIGH, LOW, MAX_OUTPUTS

PRIMITIVES = (
    "as_tensor",
    "clamp",
    "exp",
    "is_present",
    "detach_unless",
    "log",
    "compute_mills_ratio",
    "round_to_dtype",
    "is_any_true",
    "sqrt",
    "static_range",
    "where",
)

Value = Any  # a torch tensor or a Triton block
Values = tuple[Any, ...]

HALF_LOG_2PI = 0.9189385332046728
RSQRT_2PI = 0.3989422804014327
TANH_SLOPE = 1.5957691216057308  # 2 sqrt(2 / pi)
TANH_CUBIC = 0.044715
MIN_VARIANCE = 1e-30  # so that a constant output keeps its scale, rather than 0 / 0

# Indices into `scalars`, from the signatures. Triton compiles plain tuples and integer globals.
STEP_LOW, STEP_HIGH, NOISE_SCALE = map(STEP.scalars.index, ("low", "high", "noise_scale"))
GUIDANCE_SCALE, GAIN, THRESHOLD = map(STEP.scalars.index, ("guidance_scale", "gain", "threshold"))
V_IS_VARIANCE, STORED_DTYPE = map(STEP.scalars.index, ("v_is_variance", "stored_dtype"))
BOUND_LOW, BOUND_HIGH, TRAINS_MEAN = map(VLB_LOSS.scalars.index, ("low", "high", "trains_mean"))
# `density` has these three at the same indices.
LIKELIHOOD, HALF_BIN, OUTER_EDGE = map(VLB_LOSS.scalars.index, ("likelihood", "half_bin", "outer_edge"))
# A backward's scalars are its forward's, then the gradients of the sums.
GRAD_LOG_PROB = len(LOG_PROB.scalars)
GRAD_NATS, GRAD_SQUARED_ERROR = (len(VLB_LOSS.scalars) + VLB_LOSS.sums.index(x) for x in ("nats", "squared_error"))

COMBINE_IMAGE_WEIGHT, COMBINE_NOISE_WEIGHT = combination.KEPT_IMAGE_WEIGHT, combination.KEPT_NOISE_WEIGHT


def compute_exp_decay(u: Value, falloff: Value) -> Values:
    """Given falloff = exp(-u): 1 - exp(-u) and exp(-u) - 1 + u, both accurate near u = 0."""
    is_near_zero = u * u < 0.25
    w = where(is_near_zero, u, 0.0)
    tail = 1 / 720 - w * (1 / 5040 - w * (1 / 40320 - w * (1 / 362880)))
    series = w * w * (1 / 2 - w * (1 / 6 - w * (1 / 24 - w * (1 / 120 - w * tail))))
    return where(is_near_zero, u - series, 1.0 - falloff), where(is_near_zero, series, falloff - 1.0 + u)


def softplus(x: Value) -> Values:
    """log(1 + exp(x)) and its derivative."""
    small = exp(where(x > 0, -x, x))
    total = 1.0 + small
    return where(x > 0, x, 0.0) + (log(total) + (small - (total - 1.0))), where(x > 0, 1.0, small) / total


def compute_normal_bin_nll(a: Value, h: Value, outer: Value) -> Values:
    """-log P(a - h < Z < a + h), and its derivatives w.r.t. a and log σ. Outer bins have no upper end.

    P is kept as mass * exp(-shift), so it never underflows. A narrow bin takes a series, where the
    difference of two tails would cancel.
    """
    low = a - h
    rate = where(outer, 0.0, 2.0 * a * h)
    falloff = exp(-rate)
    ratio = where(outer, 0.0, falloff)  # the density at the upper end over that at the lower
    complement = where(outer, 1.0, compute_exp_decay(rate, falloff)[0])
    inside = low < 0
    narrow = (rate < 0.5) & (h < 0.25) & ~outer
    lower = compute_mills_ratio(where(inside, -low, low))
    upper = compute_mills_ratio(where(outer, 0.0, a + h)) * ratio
    height = exp(where(narrow, h * (a - 0.5 * h), where(inside, -0.5 * low * low, 0.0)))
    tail_mass = height * (lower + upper)
    s = where(narrow, 0.25 * rate * rate, 0.0)
    w = where(narrow, h * h, 0.0)
    sixth = s * s * (s - 15.0 * w) + w * w * (45.0 * s - 15.0 * w)
    series = 1.0 + (s - w) * (1 / 6) + (s * (s - 6.0 * w) + 3.0 * w * w) * (1 / 120) + sixth * (1 / 5040)
    mass = where(narrow, 2.0 * RSQRT_2PI * h * series, where(inside, 1.0 - tail_mass, lower - upper))
    # Inside, the shift is what 1 - tail_mass lost to rounding.
    shift = where(narrow, 0.5 * a * a, where(inside, tail_mass - (1.0 - mass), 0.5 * low * low))
    weight = RSQRT_2PI * height / mass
    return shift - log(mass), weight * complement, weight * (h * (1.0 + ratio) - a * complement)


def compute_tanh_bin_nll(a: Value, h: Value, outer: Value) -> Values:
    """`compute_normal_bin_nll` under guided-diffusion's CDF, sigmoid(G(x)) with G cubic."""
    low = a - h
    high = a + h
    below, below_slope = softplus(TANH_SLOPE * low * (1.0 + TANH_CUBIC * low * low))
    above, above_slope = softplus(-TANH_SLOPE * high * (1.0 + TANH_CUBIC * high * high))
    difference = 2.0 * TANH_SLOPE * h * (1.0 + TANH_CUBIC * (3.0 * a * a + h * h))
    falloff = exp(-difference)
    complement = compute_exp_decay(difference, falloff)[0]
    low_rate = TANH_SLOPE * (1.0 + 3.0 * TANH_CUBIC * low * low)
    high_rate = TANH_SLOPE * (1.0 + 3.0 * TANH_CUBIC * high * high)
    odds = falloff / complement
    grad_a = where(outer, 0.0, above_slope * high_rate + odds * (12.0 * TANH_SLOPE * TANH_CUBIC) * a * h)
    grad_h = where(outer, 0.0, above_slope * high_rate + odds * (low_rate + high_rate))
    lower_gradient = below_slope * low_rate
    return (
        below + where(outer, 0.0, above - log(complement)),
        lower_gradient - grad_a,
        h * (lower_gradient + grad_h) - a * (lower_gradient - grad_a),
    )


def negative_log_likelihood(y: Value, z: Value, inv_scale: Value, log_scale: Value, scalars: Values) -> Values:
    """-log p(y), and its derivatives w.r.t. z and log σ, for z = (y - mean) * inv_scale."""
    likelihood = scalars[LIKELIHOOD]
    half_bin = scalars[HALF_BIN]
    outer_edge = scalars[OUTER_EDGE]
    if likelihood == NORMAL:
        nats = 0.5 * z * z + log_scale + HALF_LOG_2PI
        grad_z = z
        grad_scale = 1.0 - z * z
    else:
        outer = (y > outer_edge) | (y < -outer_edge)
        is_flipped = where(outer, y, z) < 0
        a = where(is_flipped, -z, z)
        if likelihood == BINNED:
            nats, grad_a, grad_scale = compute_normal_bin_nll(a, half_bin * inv_scale, outer)
        else:
            nats, grad_a, grad_scale = compute_tanh_bin_nll(a, half_bin * inv_scale, outer)
        grad_z = where(is_flipped, -grad_a, grad_a)
    return nats, grad_z, grad_scale


def multiply_or_zero(weight: Value, value: Value) -> Value:
    """Zero for a zero weight, so that an overflowed value doesn't give 0 * inf = NaN."""
    return where(weight == 0, 0.0, weight * value)


def predict(x: Value, m: Value, row: Values, k: Value, low: Value, high: Value) -> Values:
    """The reverse step's mean, x0, and whether x0 is unclipped."""
    unclipped = k * (row[X0_X_WEIGHT] * x + row[X0_OUTPUT_WEIGHT] * m)
    x0 = clamp(unclipped, low, high)
    mean = row[MEAN_X_WEIGHT] * x + multiply_or_zero(row[MEAN_X0_WEIGHT], x0)
    return mean + multiply_or_zero(row[MEAN_OUTPUT_WEIGHT], m), x0, unclipped == x0


def predict_backward(grad_mean: Value, grad_x0: Value, is_unclipped: Value, row: Values, k: Value) -> Values:
    grad_sum = where(is_unclipped, k * (row[MEAN_X0_WEIGHT] * grad_mean + grad_x0), 0.0)
    grad_x = row[X0_X_WEIGHT] * grad_sum + row[MEAN_X_WEIGHT] * grad_mean
    return grad_x, row[X0_OUTPUT_WEIGHT] * grad_sum + row[MEAN_OUTPUT_WEIGHT] * grad_mean


def zero_masked(value: Value, mask: Value) -> Value:
    """Zero where the mask is zero, even if `value` is NaN there."""
    if is_present(mask):
        value = where(mask == 0, 0.0, value)
    return value


def multiply_by_mask(value: Value, mask: Value) -> Value:
    if is_present(mask):
        value = value * mask
    return value


def get_or_zero(value: Value) -> Value:
    """An absent operand is zero."""
    result = 0.0
    if is_present(value):
        result = value
    return result


def transform_learned_variance(v: Value, row: Values) -> Value:
    """The row's affine map of the learned v: a log-scale, a log-variance or a variance."""
    return row[VARIANCE_OFFSET] + row[VARIANCE_SLOPE] * (v - row[VARIANCE_ORIGIN])


def fill(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    _, noise = inputs
    return (noise,)


def mix(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, z, offset = inputs
    (offset_scale,) = scalars
    if is_present(offset):
        z = z + offset_scale * offset
    target = x
    if is_present(outputs[1]):
        target = row[TARGET_X0_WEIGHT] * x + row[TARGET_NOISE_WEIGHT] * z
    return row[NOISED_X0_WEIGHT] * x + row[NOISED_NOISE_WEIGHT] * z, target


def mix_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    _, _, _, grad_x_t, grad_target = inputs
    (offset_scale,) = scalars
    grad_x_t = get_or_zero(grad_x_t)
    grad_target = get_or_zero(grad_target)
    grad_noise = row[NOISED_NOISE_WEIGHT] * grad_x_t + row[TARGET_NOISE_WEIGHT] * grad_target
    grad_x = row[NOISED_X0_WEIGHT] * grad_x_t + row[TARGET_X0_WEIGHT] * grad_target
    return grad_x, grad_noise, offset_scale * grad_noise


def edm_pair(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x0, noise = inputs
    sigma, sigma_data = scalars
    sigma = as_tensor(sigma)
    c_in = 1.0 / sqrt(where(sigma < 0, -1.0, sigma * sigma + sigma_data * sigma_data))  # NaN for a negative sigma
    return c_in * x0 + sigma * c_in * noise, sigma * c_in / sigma_data * x0 - sigma_data * c_in * noise


def add_weighted_term(total: Value, weight: Value, value: Value) -> Value:
    """total + multiply_or_zero(weight, value), in the form that a GPU runs as one predicated instruction."""
    return where(weight == 0, total, total + weight * value)


def compute_weighted_sum(inputs: Values, weights: Values) -> Value:
    total = multiply_or_zero(weights[0], inputs[0])
    for k in static_range(1, GROUP_WIDTH - 1):
        if is_present(inputs[k]):
            total = add_weighted_term(total, weights[k], inputs[k])
    return total


def combine(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    clamped = clamp(compute_weighted_sum(inputs, row[FIRST_WEIGHT : FIRST_WEIGHT + GROUP_WIDTH]), row[LOW], row[HIGH])
    results: Values = ()
    for k in static_range(MAX_OUTPUTS):
        result = clamped
        if is_present(outputs[k]):
            weights = row[FIRST_WEIGHT + (k + 1) * GROUP_WIDTH : FIRST_WEIGHT + (k + 2) * GROUP_WIDTH]
            result = add_weighted_term(compute_weighted_sum(inputs, weights), weights[GROUP_WIDTH - 1], clamped)
        results += (result,)
    return results


def apply_mask(generated: Value, image: Value, image_noise: Value, image_weight: Value, noise_weight: Value) -> Value:
    """`generated` where `image_noise` is NaN, and the noised image elsewhere."""
    return where(image_noise != image_noise, generated, image_weight * image + noise_weight * image_noise)


def masked_combine(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    _, _, _, _, _, _, image, image_noise, _ = inputs
    y, y1, y2, y3 = combine(inputs, row, scalars, outputs)
    return apply_mask(y, image, image_noise, row[COMBINE_IMAGE_WEIGHT], row[COMBINE_NOISE_WEIGHT]), y1, y2, y3


def predict_guided(x: Value, m: Value, uncond: Value, row: Values, scalars: Values) -> Values:
    if is_present(uncond):
        m = scalars[GAIN] * (uncond + scalars[GUIDANCE_SCALE] * (m - uncond))
    return predict(x, m, row, row[X0_SCALE] / scalars[THRESHOLD], scalars[STEP_LOW], scalars[STEP_HIGH])


def predict_guided_backward(
    grad_mean: Value, grad_x0: Value, is_unclipped: Value, row: Values, scalars: Values
) -> Values:
    guidance = scalars[GUIDANCE_SCALE]
    gain = scalars[GAIN]
    grad_x, grad_m = predict_backward(grad_mean, grad_x0, is_unclipped, row, row[X0_SCALE] / scalars[THRESHOLD])
    return grad_x, grad_m * (gain * guidance), grad_m * (gain * (1.0 - guidance))


def compute_step_std(v: Value, row: Values, scalars: Values) -> Values:
    """A step's σ, and its derivative w.r.t. v."""
    scale = row[STD_FACTOR] * scalars[NOISE_SCALE]
    if not is_present(v):
        sigma = scale
        grad_v = 0.0
    elif scalars[V_IS_VARIANCE] != 0:
        # A row without noise has a zero variance, whose square root has no finite derivative.
        root = sqrt(where(row[STD_FACTOR] == 0, 1.0, transform_learned_variance(v, row)))
        sigma = scale * root
        grad_v = 0.5 * scale * row[VARIANCE_SLOPE] / root
    else:
        sigma = scale * exp(transform_learned_variance(v, row))
        grad_v = sigma * row[VARIANCE_SLOPE]
    return sigma, grad_v


def step(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, uncond, z, v = inputs
    x_prev, x0, _ = predict_guided(x, m, uncond, row, scalars)
    if is_present(z):
        x_prev = x_prev + compute_step_std(v, row, scalars)[0] * z
    return x_prev, x0


def masked_step(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, uncond, z, image, image_noise, v = inputs
    x_prev = step((x, m, uncond, z, v), row, scalars, outputs)[0]
    return (apply_mask(x_prev, image, image_noise, row[KEPT_IMAGE_WEIGHT], row[KEPT_NOISE_WEIGHT]),)


def step_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, uncond, z, grad_prev, grad_x0, v = inputs
    is_unclipped = predict_guided(x, m, uncond, row, scalars)[2]
    grad_x, grad_m, grad_uncond = predict_guided_backward(
        get_or_zero(grad_prev), get_or_zero(grad_x0), is_unclipped, row, scalars
    )
    sigma, grad_v = compute_step_std(v, row, scalars)
    return grad_x, grad_m, grad_uncond, sigma * get_or_zero(grad_prev), grad_v * get_or_zero(z) * get_or_zero(grad_prev)


def compute_step_log_prob(mean: Value, x_prev: Value, v: Value, row: Values, scalars: Values) -> Values:
    """log p(x_prev), and its derivatives w.r.t. the mean and v. All are zero for a noiseless step."""
    scale = row[STD_FACTOR] * scalars[NOISE_SCALE]
    safe = where(scale > 0, scale, 1.0)
    has_noise = where(scale > 0, 1.0, 0.0)
    inverse = has_noise / safe
    constant = has_noise * (log(safe) + HALF_LOG_2PI)
    if is_present(v):
        inverse = inverse * exp(-transform_learned_variance(v, row))
        constant = constant + has_noise * transform_learned_variance(v, row)
    z = (x_prev - mean) * inverse
    return -0.5 * z * z - constant, z * inverse, (z * z - has_noise) * row[VARIANCE_SLOPE]


def step_with_log_prob(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, uncond, z, v = inputs
    mean, x0, _ = predict_guided(x, m, uncond, row, scalars)
    x_prev = round_to_dtype(mean + compute_step_std(v, row, scalars)[0] * get_or_zero(z), scalars[STORED_DTYPE])
    return x_prev, x0, compute_step_log_prob(mean, x_prev, v, row, scalars)[0]


def log_prob(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, uncond, x_prev, v = inputs
    return (compute_step_log_prob(predict_guided(x, m, uncond, row, scalars)[0], x_prev, v, row, scalars)[0],)


def log_prob_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, uncond, x_prev, v = inputs
    grad_total = scalars[GRAD_LOG_PROB]
    mean, _, is_unclipped = predict_guided(x, m, uncond, row, scalars)
    _, grad_mean, grad_v = compute_step_log_prob(mean, x_prev, v, row, scalars)
    grad_x, grad_m, grad_uncond = predict_guided_backward(grad_mean * grad_total, 0.0, is_unclipped, row, scalars)
    return grad_x, grad_m, grad_uncond, -grad_mean * grad_total, grad_v * grad_total


def moment(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    uncond, m, _ = inputs
    guidance, conditional_centre, guided_centre, squared, scale = scalars
    conditional = m - conditional_centre
    guided = uncond + guidance * (m - uncond) - guided_centre
    if squared != 0:
        conditional = conditional * conditional + MIN_VARIANCE
        guided = guided * guided + MIN_VARIANCE
    else:
        conditional = conditional * scale
        guided = guided * scale
    return conditional, guided


def compute_bound_term(x: Value, m: Value, x0: Value, v: Value, row: Values, scalars: Values) -> Values:
    """A row's term in nats, its derivatives w.r.t. the mean and u, and where the estimate of x0 is unclipped."""
    mean, _, is_unclipped = predict(x, m, row, row[X0_SCALE], scalars[BOUND_LOW], scalars[BOUND_HIGH])
    u = row[VARIANCE_OFFSET]
    if is_present(v):
        u = transform_learned_variance(v, row)
    inverse_std = exp(-0.5 * u)
    inv_scale = row[STD_FACTOR] * inverse_std
    z = (row[TRUE_X0_WEIGHT] * x0 - mean) * inv_scale
    complement, excess = compute_exp_decay(u, inverse_std * inverse_std)
    is_kl = row[TERM_KIND] == KL_TERM
    nats = where(is_kl, 0.5 * (excess + z * z), 0.0 * z)
    grad_z = where(is_kl, z, 0.0)
    grad_scale = where(is_kl, complement - z * z, 0.0)
    is_decoder = row[TERM_KIND] == LIKELIHOOD_TERM
    if is_any_true(is_decoder):
        safe = where(is_decoder, inv_scale, 1.0)
        terms = negative_log_likelihood(x0, where(is_decoder, z, 0.0), safe, row[LOG_SCALE] + 0.5 * u, scalars)
        nats = where(is_decoder, terms[0], nats)
        grad_z = where(is_decoder, terms[1], grad_z)
        grad_scale = where(is_decoder, terms[2], grad_scale)
    return nats, -grad_z * inv_scale, 0.5 * grad_scale, is_unclipped


def vlb_loss(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, x0, target, mask, v = inputs
    trains_mean = scalars[TRAINS_MEAN]
    m = zero_masked(m, mask)
    if is_present(v):
        v = zero_masked(v, mask)
    nats = compute_bound_term(
        zero_masked(x, mask), detach_unless(m, trains_mean), zero_masked(x0, mask), v, row, scalars
    )[0]
    squared = 0.0
    if is_present(target):
        squared = error((target, m, mask), row, (1.0,), outputs)[0]
    return multiply_by_mask(nats, mask), squared


def vlb_loss_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, m, x0, target, mask, v = inputs
    grad_nats = scalars[GRAD_NATS]
    _, grad_mean, grad_u, is_unclipped = compute_bound_term(x, m, x0, v, row, scalars)
    grad_mean = zero_masked(multiply_by_mask(grad_mean * grad_nats, mask), mask)
    grad_x, grad_m = predict_backward(grad_mean, 0.0, is_unclipped, row, row[X0_SCALE])
    grad_m = grad_m * scalars[TRAINS_MEAN]
    grad_target = 0.0
    if is_present(target):
        grad_target = error_backward((target, m, mask), row, (1.0, scalars[GRAD_SQUARED_ERROR]), outputs)[0]
        grad_m = grad_m - grad_target
    return (
        grad_x,
        grad_m,
        -row[TRUE_X0_WEIGHT] * grad_mean,
        grad_target,
        0.0,
        zero_masked(multiply_by_mask(grad_u * row[VARIANCE_SLOPE] * grad_nats, mask), mask),
    )


def error(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    target, m, mask = inputs
    (scale,) = scalars
    difference = zero_masked(target - get_or_zero(m), mask)
    return (multiply_by_mask(scale * row[ERROR_WEIGHT] * difference * difference + row[ERROR_OFFSET], mask),)


def error_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    target, m, mask = inputs
    scale, grad_total = scalars
    grad_target = multiply_by_mask(
        2.0 * scale * row[ERROR_WEIGHT] * grad_total * zero_masked(target - get_or_zero(m), mask), mask
    )
    return grad_target, -grad_target, 0.0


def density(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, mean, log_var = inputs
    inv_scale = exp(-0.5 * log_var)
    return (-negative_log_likelihood(x, (x - mean) * inv_scale, inv_scale, 0.5 * log_var, scalars)[0],)


def density_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    x, mean, log_var = inputs
    _, _, _, grad_total = scalars
    inv_scale = exp(-0.5 * log_var)
    _, grad_z, grad_scale = negative_log_likelihood(x, (x - mean) * inv_scale, inv_scale, 0.5 * log_var, scalars)
    grad_mean = grad_z * inv_scale * grad_total
    return -grad_mean, grad_mean, -0.5 * grad_scale * grad_total


def kl(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    mean_q, log_var_q, mean_p, log_var_p = inputs
    u = log_var_p - log_var_q
    difference = mean_q - mean_p
    return (0.5 * (compute_exp_decay(u, exp(-u))[1] + difference * difference * exp(-log_var_p)),)


def kl_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    mean_q, log_var_q, mean_p, log_var_p = inputs
    (grad_total,) = scalars
    u = log_var_p - log_var_q
    difference = mean_q - mean_p
    grad_mean = difference * exp(-log_var_p) * grad_total
    grad_u = 0.5 * compute_exp_decay(u, exp(-u))[0] * grad_total
    return grad_mean, -grad_u, -grad_mean, grad_u - 0.5 * difference * grad_mean


def reparameterize(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    mean, log_var, noise = inputs
    return mean + exp(0.5 * log_var) * noise, -0.5 * (noise * noise + log_var) - HALF_LOG_2PI


def reparameterize_backward(inputs: Values, row: Values, scalars: Values, outputs: Values) -> Values:
    _, log_var, noise, grad_z = inputs
    (grad_total,) = scalars
    grad_noise = get_or_zero(grad_z) * exp(0.5 * log_var)
    return get_or_zero(grad_z), 0.5 * (grad_noise * noise - grad_total), grad_noise - noise * grad_total
