// Gaussian likelihoods and their derivatives. ddpm_fast/backends/formulas.py has the derivations.
#pragma once

#include "signatures.h"

namespace ddpm::DDPM_TARGET {

constexpr float kHalfLog2Pi = 0.918938533f, kRsqrt2Pi = 0.398942280f;

// Lowest power first. In pairs, which halves the chain of dependent operations.
template <class... Rest>
DDPM_INLINE F evaluate_polynomial(F x, float first, float second, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return first + x * second;
  else
    return (first + x * second) + (x * x) * evaluate_polynomial(x, rest...);
}

// P(Z > x) exp(x² / 2) for x >= 0: a minimax fit, within 9e-8 relative.
DDPM_INLINE F compute_mills_ratio(F x) {
  const F t = 3.0f / (3.0f + x);
  return t * evaluate_polynomial(1.0f - 2.0f * t, 0.243027917f, -0.169777301f, 0.0766714452f, -0.0157543548f,
                                 -0.00347764312f, 0.00232208906f, 0.000311144318f, -0.000339889135f, -4.25099448e-05f,
                                 3.98512722e-05f);
}

struct Decay {
  F rest, excess;
};  // 1 - exp(-u) and exp(-u) - 1 + u

DDPM_INLINE Decay compute_exp_decay(F u, F falloff) {
  const F series = u * u *
                   evaluate_polynomial(u, 1.0f / 2, -1.0f / 6, 1.0f / 24, -1.0f / 120, 1.0f / 720, -1.0f / 5040,
                                       1.0f / 40320, -1.0f / 362880);
  const auto near = u * u < 0.25f;
  return {near ? u - series : 1.0f - falloff, near ? series : falloff - 1.0f + u};
}

struct NegativeLogLikelihood {
  F nats, grad_z, grad_scale;
};  // -log p, and its derivatives w.r.t. z and log σ

// The mass on a bin, as mass exp(-shift), and the density at its lower end on the same scale.
struct Bin {
  F mass, shift, height;
};

DDPM_INLINE Bin integrate_narrow_bin(F a, F h) {
  const F s = (a * h) * (a * h), w = h * h;
  const F sixth = s * s * (s - 15.0f * w) + w * w * (45.0f * s - 15.0f * w);
  const F series =
      1.0f + (s - w) * (1.0f / 6) + (s * (s - 6.0f * w) + 3.0f * w * w) * (1.0f / 120) + sixth * (1.0f / 5040);
  return {2 * kRsqrt2Pi * h * series, 0.5f * a * a, exp(h * (a - 0.5f * h))};
}

template <class Mask>
DDPM_INLINE Bin integrate_wide_bin(F a, F h, F ratio, Mask outer) {
  const F low = a - h, exponent = 0.5f * low * low;
  const auto inside = low < 0.0f;
  const F lower = compute_mills_ratio(inside ? -low : low),
          upper = outer ? splat(0) : compute_mills_ratio(a + h) * ratio;
  const F height = inside ? exp(-exponent) : splat(1), missed = height * (lower + upper);
  const F mass = inside ? 1.0f - missed : lower - upper;
  return {mass, inside ? missed - (1.0f - mass) : exponent, height};
}

template <class Mask>
DDPM_INLINE NegativeLogLikelihood compute_normal_bin_nll(F a, F h, Mask outer) {
  const F rate = 2.0f * a * h, falloff = exp(-rate);
  const F ratio = outer ? splat(0) : falloff, rest = outer ? splat(1) : compute_exp_decay(rate, falloff).rest;
  const auto narrow = (rate < 0.5f) && (h < 0.25f) && !outer;
  Bin bin{};
  if (is_any_true(!narrow)) bin = integrate_wide_bin(a, h, ratio, outer);
  if (is_any_true(narrow)) {
    const Bin other = integrate_narrow_bin(a, h);
    bin = {narrow ? other.mass : bin.mass, narrow ? other.shift : bin.shift, narrow ? other.height : bin.height};
  }
  const F weight = kRsqrt2Pi * bin.height / bin.mass;
  return {bin.shift - log(bin.mass), weight * rest, weight * (h * (1.0f + ratio) - a * rest)};
}

struct Softplus {
  F value, slope;
};

DDPM_INLINE Softplus softplus(F x) {
  const F small = exp(x > 0.0f ? -x : x), total = 1.0f + small;
  return {(x > 0.0f ? x : splat(0)) + (log(total) + (small - (total - 1.0f))), (x > 0.0f ? splat(1) : small) / total};
}

template <class Mask>
DDPM_INLINE NegativeLogLikelihood compute_tanh_bin_nll(F a, F h, Mask outer) {
  constexpr float kSlope = 1.595769122f, kCubic = 0.044715f;
  const F zero = splat(0), low = a - h, high = a + h;
  const Softplus below = softplus(kSlope * low * (1.0f + kCubic * low * low));
  const Softplus above = softplus(-kSlope * high * (1.0f + kCubic * high * high));
  const F gap = 2 * kSlope * h * (1.0f + kCubic * (3.0f * a * a + h * h)), falloff = exp(-gap);
  const F rest = compute_exp_decay(gap, falloff).rest, odds = falloff / rest;
  const F low_rate = kSlope * (1.0f + 3 * kCubic * low * low), high_rate = kSlope * (1.0f + 3 * kCubic * high * high);
  const F grad_a = outer ? zero : above.slope * high_rate + odds * (12 * kSlope * kCubic) * a * h;
  const F grad_h = outer ? zero : above.slope * high_rate + odds * (low_rate + high_rate);
  const F pull = below.slope * low_rate;
  return {below.value + (outer ? zero : above.value - log(rest)), pull - grad_a,
          h * (pull + grad_h) - a * (pull - grad_a)};
}

struct Likelihood {
  float kind, half_bin, outer_edge;
};

DDPM_INLINE NegativeLogLikelihood negative_log_likelihood(F y, F z, F inv_scale, F log_scale, Likelihood likelihood) {
  if (likelihood.kind == kNormal) return {0.5f * z * z + log_scale + kHalfLog2Pi, z, 1.0f - z * z};
  const auto outer = (y > likelihood.outer_edge) || (y < -likelihood.outer_edge);
  const auto flip = (outer ? y : z) < 0.0f;
  const F a = flip ? -z : z, h = likelihood.half_bin * inv_scale;
  const NegativeLogLikelihood bin =
      likelihood.kind == kBinned ? compute_normal_bin_nll(a, h, outer) : compute_tanh_bin_nll(a, h, outer);
  return {bin.nats, flip ? -bin.grad_z : bin.grad_z, bin.grad_scale};
}

}  // namespace ddpm::DDPM_TARGET
