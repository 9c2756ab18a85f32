// The reverse step, and its density.
#pragma once

#include "context.h"
#include "likelihood.h"
#include "linear.h"

namespace ddpm::DDPM_TARGET {

struct Prediction {
  F mean, x0, unclipped;
};

// A term of weight zero is skipped, so that an overflowed x0 or model output doesn't give 0 * inf = NaN.
// The fused multiply-adds are explicit, so that a step and its log-probability compute bit-identical means.
template <class Value>
DDPM_INLINE Prediction predict(const RowOf<Value>& row, F x, F m, float low, float high) {
  const F unclipped = row.x0_scale * multiply_add(row.x0_x_weight, x, row.x0_output_weight * m),
          x0 = clamp(unclipped, low, high);
  F mean = row.mean_x_weight * x;
  mean = is_nonzero(row.mean_x0_weight) ? multiply_add(row.mean_x0_weight, x0, mean) : mean;
  mean = is_nonzero(row.mean_output_weight) ? multiply_add(row.mean_output_weight, m, mean) : mean;
  return {mean, x0, unclipped};
}

struct PredictionGradient {
  F grad_x, grad_m;
};

DDPM_INLINE PredictionGradient predict_backward(const Row& row, const Prediction& p, F grad_mean, F grad_x0) {
  const F grad_sum = p.unclipped == p.x0 ? row.x0_scale * (row.mean_x0_weight * grad_mean + grad_x0) : splat(0);
  return {row.x0_x_weight * grad_sum + row.mean_x_weight * grad_mean,
          row.x0_output_weight * grad_sum + row.mean_output_weight * grad_mean};
}

// The row's affine map of the learned v: a log-scale, a log-variance or a variance.
DDPM_INLINE F transform_learned_variance(const Context& c, const Elements& e) {
  return multiply_add(c.row.variance_slope, e.in[kUpperHalf] - c.row.variance_origin, splat(c.row.variance_offset));
}

// The base of the kernels that have a step's inputs and scalars.
template <class S>
struct StepKernel : Kernel<S> {
  using Input = typename S::Input;
  using Scalar = typename S::Scalar;

  static DDPM_INLINE void prepare(Context& c) {
    if (c.features & kScalarsPerSample) c.row.x0_scale /= c.scalar[Scalar::threshold];
  }

  template <class Value>
  static DDPM_INLINE Prediction predict_guided(const Context& c, const RowOf<Value>& row, const Elements& e) {
    const F uncond = e.in[Input::uncond];
    F m = e.in[Input::model_output];
    if (c.has(Input::uncond))
      m = c.scalar[Scalar::gain] * multiply_add(c.scalar[Scalar::guidance_scale], m - uncond, uncond);
    return predict(row, e.in[Input::x_t], m, c.scalar[Scalar::low], c.scalar[Scalar::high]);
  }

  static DDPM_INLINE void predict_guided_backward(const Context& c, const Prediction& p, F grad_mean, F grad_x0,
                                                  Elements& e) {
    const auto [grad_x, grad_m] = predict_backward(c.row, p, grad_mean, grad_x0);
    e.out[Input::x_t] = grad_x;
    e.out[Input::model_output] = grad_m * (c.scalar[Scalar::gain] * c.scalar[Scalar::guidance_scale]);
    e.out[Input::uncond] = grad_m * (c.scalar[Scalar::gain] * (1 - c.scalar[Scalar::guidance_scale]));
  }

  struct Deviation {
    F sigma, grad_v;
  };

  template <class Value>
  static DDPM_INLINE Deviation compute_step_std(const Context& c, const RowOf<Value>& row, const Elements& e) {
    const Value scale = row.std_factor * c.scalar[Scalar::noise_scale];
    if (!c.has(kUpperHalf)) return {scale - splat(0), splat(0)};
    if (c.scalar[Scalar::v_is_variance] != 0) {
      const F root = c.row.std_factor == 0
                         ? splat(1)
                         : sqrt(transform_learned_variance(c, e));  // a noiseless row has a zero derivative
      return {scale * root, 0.5f * scale * c.row.variance_slope / root};
    }
    const F sigma = scale * exp(transform_learned_variance(c, e));
    return {sigma, sigma * c.row.variance_slope};
  }

  struct Density {
    F log_prob, grad_mean, grad_v;
  };

  // Zero for a noiseless step.
  static DDPM_INLINE Density compute_step_log_prob(const Context& c, const Elements& e, F mean, F x_prev) {
    const float scale = c.row.std_factor * c.scalar[Scalar::noise_scale], has_noise = scale > 0,
                safe = scale > 0 ? scale : 1;
    F inverse = splat(has_noise / safe), constant = has_noise * (log(splat(safe)) + kHalfLog2Pi);
    if (c.has(kUpperHalf))
      inverse *= exp(-transform_learned_variance(c, e)), constant += has_noise * transform_learned_variance(c, e);
    const F z = (x_prev - mean) * inverse;
    return {multiply_add(-0.5f * z, z, -constant), z * inverse, (z * z - has_noise) * c.row.variance_slope};
  }
};

template <>
struct Math<signature::Step> : StepKernel<signature::Step> {
  static constexpr uint32_t kMinimalFeatures =
      inputs(Input::x_t, Input::model_output, Input::noise) | outputs(Output::x_prev, Output::x0) | kRowPerSample;
  static constexpr uint32_t kCommonFeatures = kMinimalFeatures | inputs(Input::uncond) | kScalarsPerSample;
  static constexpr uint32_t get_used_columns(uint32_t) {
    return DDPM_COLUMN(x0_scale) | DDPM_COLUMN(x0_x_weight) | DDPM_COLUMN(x0_output_weight) |
           DDPM_COLUMN(mean_x0_weight) | DDPM_COLUMN(mean_x_weight) | DDPM_COLUMN(mean_output_weight) |
           DDPM_COLUMN(std_factor);
  }
  template <class Value>
  static DDPM_INLINE void apply_row(const Context& c, const RowOf<Value>& row, Elements& e) {
    const Prediction p = predict_guided(c, row, e);
    e.out[Output::x_prev] =
        c.has(Input::noise) ? p.mean + compute_step_std(c, row, e).sigma * e.in[Input::noise] : p.mean;
    e.out[Output::x0] = p.x0;
  }
  static DDPM_INLINE void apply(const Context& c, Elements& e) { apply_row(c, c.row, e); }
};

template <>
struct Math<signature::MaskedStep> : StepKernel<signature::MaskedStep> {
  static constexpr uint32_t kCommonFeatures =
      kRequired | inputs(Input::uncond, Input::noise) | outputs(Output::x_prev) | kRowPerSample;
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    Math<signature::Step>::apply(c, e);
    e.out[Output::x_prev] = apply_mask(e.out[Output::x_prev], e.in[Input::image], e.in[Input::image_noise],
                                       c.row.kept_image_weight(), c.row.kept_noise_weight());
  }
};

template <>
struct Math<signature::Backward<signature::Step>> : StepKernel<signature::Backward<signature::Step>> {
  using Output = signature::Step::Output;
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const F grad_prev = e.in[grad_output_slot(Output::x_prev)];
    const Deviation d = compute_step_std(c, c.row, e);
    predict_guided_backward(c, predict_guided(c, c.row, e), grad_prev, e.in[grad_output_slot(Output::x0)], e);
    e.out[Input::noise] = d.sigma * grad_prev;
    e.out[kUpperHalf] = d.grad_v * e.in[Input::noise] * grad_prev;
  }
};

template <>
struct Math<signature::StepWithLogProb> : StepKernel<signature::StepWithLogProb> {
  static constexpr uint32_t kCommonFeatures = Math<signature::Step>::kCommonFeatures;
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const Prediction p = predict_guided(c, c.row, e);
    const F x_prev = p.mean + compute_step_std(c, c.row, e).sigma * e.in[Input::noise];
    e.out[Output::x_prev] = round_to_dtype(x_prev, DType(int(c.scalar[Scalar::stored_dtype])));
    e.out[Output::x0] = p.x0;
    e.terms[Sum::log_prob] = compute_step_log_prob(c, e, p.mean, e.out[Output::x_prev]).log_prob;
  }
};

template <>
struct Math<signature::LogProb> : StepKernel<signature::LogProb> {
  static constexpr uint32_t kCommonFeatures = kRequired | inputs(Input::uncond) | kRowPerSample | kScalarsPerSample;
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    e.terms[Sum::log_prob] =
        compute_step_log_prob(c, e, predict_guided(c, c.row, e).mean, e.in[Input::x_prev]).log_prob;
  }
};

template <>
struct Math<signature::Backward<signature::LogProb>> : StepKernel<signature::Backward<signature::LogProb>> {
  static constexpr uint32_t kCommonFeatures =
      Math<signature::LogProb>::kCommonFeatures | outputs(Input::model_output, Input::uncond);
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const float grad_total = c.scalar[grad_sum_slot(signature::LogProb::Sum::log_prob)];
    const Prediction p = predict_guided(c, c.row, e);
    const Density d = compute_step_log_prob(c, e, p.mean, e.in[Input::x_prev]);
    predict_guided_backward(c, p, d.grad_mean * grad_total, splat(0), e);
    e.out[Input::x_prev] = -d.grad_mean * grad_total;
    e.out[kUpperHalf] = d.grad_v * grad_total;
  }
};

template <>
struct Math<signature::Moment> : Kernel<signature::Moment> {
  static constexpr float kMinVariance = 1e-30f;  // so that a constant output keeps its scale, rather than 0 / 0
  static DDPM_INLINE F compute_term(const Context& c, F gap) {
    return c.scalar[Scalar::squared] != 0 ? gap * gap + kMinVariance : gap * c.scalar[Scalar::scale];
  }
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const F m = e.in[Input::model_output], uncond = e.in[Input::uncond];
    e.terms[Sum::conditional] = compute_term(c, m - c.scalar[Scalar::conditional_centre]);
    e.terms[Sum::guided] =
        compute_term(c, uncond + c.scalar[Scalar::guidance_scale] * (m - uncond) - c.scalar[Scalar::guided_centre]);
  }
};

}  // namespace ddpm::DDPM_TARGET
