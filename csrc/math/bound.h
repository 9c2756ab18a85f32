// The terms of the variational bound, the training loss, and diagonal Gaussians.
#pragma once

#include "steps.h"

namespace ddpm::DDPM_TARGET {

// Zero where the mask is zero, even if the value is NaN there.
DDPM_INLINE F apply_mask(const Context& c, const Elements& e, int mask, F value) {
  if (!c.has(mask)) return value;
  return e.in[mask] == 0.0f ? splat(0) : value * e.in[mask];
}

template <class Scalar>
DDPM_INLINE Likelihood get_likelihood(const Context& c) {
  return {c.scalar[Scalar::likelihood], c.scalar[Scalar::half_bin], c.scalar[Scalar::outer_edge]};
}

struct BoundTerm {
  using Input = signature::VlbLoss::Input;
  using Scalar = signature::VlbLoss::Scalar;
  Prediction prediction;
  F inv_scale;
  NegativeLogLikelihood nll;

  DDPM_INLINE BoundTerm(const Context& c, const Elements& e)
      : prediction(predict(c.row, e.in[Input::x_t], e.in[Input::model_output], c.scalar[Scalar::low],
                           c.scalar[Scalar::high])) {
    const F u = c.has(kUpperHalf) ? transform_learned_variance(c, e) : splat(c.row.variance_offset),
            shrink = exp(-0.5f * u), x0 = e.in[Input::x0];
    inv_scale = c.row.std_factor * shrink;
    const F z = (c.row.true_x0_weight * x0 - prediction.mean) * inv_scale;
    if (c.row.term_kind == kKlTerm) {
      const Decay d = compute_exp_decay(u, shrink * shrink);
      nll = {0.5f * (d.excess + z * z), z, d.rest - z * z};
    } else if (c.row.term_kind == kLikelihoodTerm) {
      nll = negative_log_likelihood(x0, z, inv_scale, c.row.log_scale + 0.5f * u, get_likelihood<Scalar>(c));
    } else {
      nll = {0.0f * z, splat(0), splat(0)};
    }
  }
};

template <>
struct Math<signature::VlbLoss> : Kernel<signature::VlbLoss> {
  static constexpr uint32_t kMinimalFeatures = kRequired | kRowPerSample,
                            kCommonFeatures = kMinimalFeatures | inputs(kUpperHalf);
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const F gap = e.in[Input::target] - e.in[Input::model_output];
    e.terms[Sum::nats] = apply_mask(c, e, Input::mask, BoundTerm(c, e).nll.nats);
    e.terms[Sum::squared_error] =
        c.has(Input::target) ? apply_mask(c, e, Input::mask, c.row.error_weight * gap * gap) : splat(0);
  }
};

template <>
struct Math<signature::Backward<signature::VlbLoss>> : Kernel<signature::Backward<signature::VlbLoss>> {
  using Sum = signature::VlbLoss::Sum;
  static constexpr uint32_t kMinimalFeatures =
      kRequired | outputs(Input::model_output) | kRowPerSample | kScalarsPerSample;
  static constexpr uint32_t kCommonFeatures = kMinimalFeatures | inputs(kUpperHalf) | outputs(kUpperHalf);
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const float grad_nats = c.scalar[grad_sum_slot(Sum::nats)],
                grad_squared = c.scalar[grad_sum_slot(Sum::squared_error)];
    const BoundTerm term(c, e);
    const F grad_mean = apply_mask(c, e, Input::mask, -term.nll.grad_z * term.inv_scale * grad_nats);
    const auto [grad_x, grad_m] = predict_backward(c.row, term.prediction, grad_mean, splat(0));
    const F grad_target = 2 * c.row.error_weight * grad_squared * (e.in[Input::target] - e.in[Input::model_output]);
    e.out[Input::target] = c.has(Input::target) ? apply_mask(c, e, Input::mask, grad_target) : splat(0);
    e.out[Input::x_t] = grad_x;
    e.out[Input::model_output] = grad_m * c.scalar[Scalar::trains_mean] - e.out[Input::target];
    e.out[Input::x0] = -c.row.true_x0_weight * grad_mean;
    e.out[Input::mask] = splat(0);
    e.out[kUpperHalf] = apply_mask(c, e, Input::mask, term.nll.grad_scale * (0.5f * c.row.variance_slope * grad_nats));
  }
};

template <>
struct Math<signature::Error> : Kernel<signature::Error> {
  static constexpr uint32_t kMinimalFeatures = inputs(Input::target) | kRowPerSample;
  static constexpr uint32_t kCommonFeatures = kMinimalFeatures | inputs(Input::model_output) | kScalarsPerSample;
  static constexpr uint32_t get_used_columns(uint32_t) { return DDPM_COLUMN(error_weight) | DDPM_COLUMN(error_offset); }
  template <class Value>
  static DDPM_INLINE void apply_row(const Context& c, const RowOf<Value>& row, Elements& e) {
    const F gap = e.in[Input::target] - e.in[Input::model_output];
    e.terms[Sum::squared_error] =
        apply_mask(c, e, Input::mask, c.scalar[Scalar::scale] * row.error_weight * gap * gap + row.error_offset);
  }
  static DDPM_INLINE void apply(const Context& c, Elements& e) { apply_row(c, c.row, e); }
};

template <>
struct Math<signature::Backward<signature::Error>> : Kernel<signature::Backward<signature::Error>> {
  static constexpr uint32_t kCommonFeatures = Math<signature::Error>::kCommonFeatures | outputs(Input::model_output);
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const float grad_total = c.scalar[grad_sum_slot(signature::Error::Sum::squared_error)];
    const F gap = e.in[Input::target] - e.in[Input::model_output];
    e.out[Input::target] =
        apply_mask(c, e, Input::mask, 2 * c.scalar[Scalar::scale] * c.row.error_weight * grad_total * gap);
    e.out[Input::model_output] = -e.out[Input::target];
    e.out[Input::mask] = splat(0);
  }
};

struct DensityTerm {
  using Input = signature::Density::Input;
  F inv_scale;
  NegativeLogLikelihood nll;

  DDPM_INLINE DensityTerm(const Context& c, const Elements& e)
      : inv_scale(exp(-0.5f * e.in[Input::log_var])),
        nll(negative_log_likelihood(e.in[Input::x], (e.in[Input::x] - e.in[Input::mean]) * inv_scale, inv_scale,
                                    0.5f * e.in[Input::log_var], get_likelihood<signature::Density::Scalar>(c))) {}
};

template <>
struct Math<signature::Density> : Kernel<signature::Density> {
  static DDPM_INLINE void apply(const Context& c, Elements& e) { e.terms[Sum::log_prob] = -DensityTerm(c, e).nll.nats; }
};

template <>
struct Math<signature::Backward<signature::Density>> : Kernel<signature::Backward<signature::Density>> {
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const float grad_total = c.scalar[grad_sum_slot(signature::Density::Sum::log_prob)];
    const DensityTerm term(c, e);
    e.out[Input::mean] = term.nll.grad_z * term.inv_scale * grad_total;
    e.out[Input::x] = -e.out[Input::mean];
    e.out[Input::log_var] = -0.5f * grad_total * term.nll.grad_scale;
  }
};

template <>
struct Math<signature::Kl> : Kernel<signature::Kl> {
  static DDPM_INLINE void apply(const Context&, Elements& e) {
    const F u = e.in[Input::log_var_p] - e.in[Input::log_var_q], gap = e.in[Input::mean_q] - e.in[Input::mean_p];
    e.terms[Sum::nats] = 0.5f * (compute_exp_decay(u, exp(-u)).excess + gap * gap * exp(-e.in[Input::log_var_p]));
  }
};

template <>
struct Math<signature::Backward<signature::Kl>> : Kernel<signature::Backward<signature::Kl>> {
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const float grad_total = c.scalar[grad_sum_slot(signature::Kl::Sum::nats)];
    const F u = e.in[Input::log_var_p] - e.in[Input::log_var_q], gap = e.in[Input::mean_q] - e.in[Input::mean_p];
    const F grad_u = 0.5f * grad_total * compute_exp_decay(u, exp(-u)).rest,
            grad_gap = gap * exp(-e.in[Input::log_var_p]) * grad_total;
    e.out[Input::mean_q] = grad_gap;
    e.out[Input::log_var_q] = -grad_u;
    e.out[Input::mean_p] = -grad_gap;
    e.out[Input::log_var_p] = grad_u - 0.5f * gap * grad_gap;
  }
};

template <>
struct Math<signature::Reparameterize> : Kernel<signature::Reparameterize> {
  static DDPM_INLINE void apply(const Context&, Elements& e) {
    const F noise = e.in[Input::noise], log_var = e.in[Input::log_var];
    e.out[Output::z] = e.in[Input::mean] + exp(0.5f * log_var) * noise;
    e.terms[Sum::log_prob] = -0.5f * (noise * noise + log_var) - kHalfLog2Pi;
  }
};

template <>
struct Math<signature::Backward<signature::Reparameterize>> : Kernel<signature::Backward<signature::Reparameterize>> {
  using Forward = signature::Reparameterize;
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const float grad_total = c.scalar[grad_sum_slot(Forward::Sum::log_prob)];
    const F noise = e.in[Input::noise], grad_z = e.in[grad_output_slot(Forward::Output::z)];
    const F grad_noise = grad_z * exp(0.5f * e.in[Input::log_var]);
    e.out[Input::mean] = grad_z;
    e.out[Input::log_var] = 0.5f * (grad_noise * noise - grad_total);
    e.out[Input::noise] = grad_noise - noise * grad_total;
  }
};

}  // namespace ddpm::DDPM_TARGET
