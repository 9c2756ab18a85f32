// The kernels whose outputs are weighted sums of their inputs.
#pragma once

#include <cmath>

#include "context.h"

namespace ddpm::DDPM_TARGET {

template <>
struct Math<signature::Fill> : Kernel<signature::Fill> {
  static DDPM_INLINE void apply(const Context&, Elements& e) { e.out[Output::values] = e.in[Input::noise]; }
};

template <>
struct Math<signature::Mix> : Kernel<signature::Mix> {
  static constexpr uint32_t kMinimalFeatures = inputs(Input::x, Input::noise) | outputs(Output::x_t) | kRowPerSample;
  static constexpr uint32_t kCommonFeatures = kMinimalFeatures | outputs(Output::target) | kRowInterpolated;
  static constexpr uint32_t get_used_columns(uint32_t features) {
    return DDPM_COLUMN(x0_x_weight) | DDPM_COLUMN(x0_output_weight) |
           (features & outputs(Output::target) ? DDPM_COLUMN(mean_x0_weight) | DDPM_COLUMN(mean_x_weight) : 0);
  }
  template <class Value>
  static DDPM_INLINE void apply_row(const Context& c, const RowOf<Value>& row, Elements& e) {
    const F x = e.in[Input::x], noise = e.in[Input::noise];
    const F z = c.has(Input::offset) ? noise + c.scalar[Scalar::offset_scale] * e.in[Input::offset] : noise;
    e.out[Output::x_t] = row.noised_x0_weight() * x + row.noised_noise_weight() * z;
    e.out[Output::target] = row.target_x0_weight() * x + row.target_noise_weight() * z;
  }
  static DDPM_INLINE void apply(const Context& c, Elements& e) { apply_row(c, c.row, e); }
};

template <>
struct Math<signature::Backward<signature::Mix>> : Kernel<signature::Backward<signature::Mix>> {
  using Output = signature::Mix::Output;
  static constexpr uint32_t kCommonFeatures = inputs(grad_output_slot(Output::x_t), grad_output_slot(Output::target)) |
                                              outputs(Input::x, Input::noise) | kRowPerSample;
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const F grad_x_t = e.in[grad_output_slot(Output::x_t)], grad_target = e.in[grad_output_slot(Output::target)];
    e.out[Input::x] = c.row.noised_x0_weight() * grad_x_t + c.row.target_x0_weight() * grad_target;
    e.out[Input::noise] = c.row.noised_noise_weight() * grad_x_t + c.row.target_noise_weight() * grad_target;
    e.out[Input::offset] = c.scalar[Scalar::offset_scale] * e.out[Input::noise];
  }
};

template <>
struct Math<signature::EdmPair> : Kernel<signature::EdmPair> {
  // Fills the four columns that `Mix` reads. A negative sigma gives NaN.
  static DDPM_INLINE void prepare(Context& c) {
    const float sigma = c.scalar[Scalar::sigma], sigma_data = c.scalar[Scalar::sigma_data];
    c.row.x0_x_weight = 1 / sqrtf(sigma < 0 ? -1 : sigma * sigma + sigma_data * sigma_data);
    c.row.x0_output_weight = sigma * c.row.x0_x_weight;
    c.row.mean_x0_weight = c.row.x0_output_weight / sigma_data;
    c.row.mean_x_weight = -sigma_data * c.row.x0_x_weight;
  }
  static DDPM_INLINE void apply(const Context& c, Elements& e) {
    const F x0 = e.in[Input::x0], noise = e.in[Input::noise];
    e.out[Output::model_input] = c.row.noised_x0_weight() * x0 + c.row.noised_noise_weight() * noise;
    e.out[Output::target] = c.row.target_x0_weight() * x0 + c.row.target_noise_weight() * noise;
  }
};

// The lane type of an `ElementsOf`, or of a struct like it whose inputs are loaded on access.
template <class Operands>
using LanesOf = std::remove_all_extents_t<decltype(Operands::out)>;

template <>
struct Math<signature::Combine> : Kernel<signature::Combine> {
  static constexpr uint32_t kMinimalFeatures =
      inputs(Input::x, Input::x1, Input::noise) | outputs(Output::y, Output::y1) | kRowPerSample;
  static constexpr uint32_t kCommonFeatures =
      kMinimalFeatures | inputs(Input::x2, Input::x3, Input::x4) | outputs(Output::y2);
  static constexpr bool kAnyLanes = true;

  // A term of weight zero is skipped, so that an inf or NaN in it doesn't reach the sum.
  template <int DataInputs, class Operands>
  static DDPM_INLINE auto compute_weighted_sum(const Context& c, const CombinationRow::Weights& weights,
                                               const Operands& e) {
    LanesOf<Operands> sum{};
    DDPM_UNROLL
    for (int k = 0; k < Input::count; ++k)
      if ((k < DataInputs || k == Input::noise) && c.has(k) && is_nonzero(weights.inputs[k]))
        sum += weights.inputs[k] * e.in[k];
    return sum;
  }
  // Reads the first `DataInputs` slots and the noise.
  template <int DataInputs = Input::noise, class Operands>
  static DDPM_INLINE void apply(const Context& c, Operands& e) {
    using Lanes = LanesOf<Operands>;
    bool clamps = false;
    DDPM_UNROLL
    for (int k = 0; k < Output::count; ++k) clamps |= c.has_output(k) && is_nonzero(c.row.outputs[k].clamped);
    const Lanes clamped =
        clamps ? clamp(compute_weighted_sum<DataInputs>(c, c.row.clamp, e), c.row.low, c.row.high) : Lanes{};
    DDPM_UNROLL
    for (int k = 0; k < Output::count; ++k) {
      if (!c.has_output(k)) continue;
      e.out[k] = compute_weighted_sum<DataInputs>(c, c.row.outputs[k], e);
      if (clamps && is_nonzero(c.row.outputs[k].clamped)) e.out[k] += c.row.outputs[k].clamped * clamped;
    }
  }
};

// `generated` where `image_noise` is NaN, and the noised image elsewhere.
DDPM_INLINE F apply_mask(F generated, F image, F image_noise, float image_weight, float noise_weight) {
  return image_noise != image_noise ? generated : image_weight * image + noise_weight * image_noise;
}

template <>
struct Math<signature::MaskedCombine> : Kernel<signature::MaskedCombine> {
  // Guided samplers with one history tensor. Code for all inputs and outputs needs many more registers.
  static constexpr uint32_t kCommonFeatures = kRequired | inputs(Input::x1, Input::x2, Input::x3, Input::noise) |
                                              outputs(Output::y, Output::y1) | kRowPerSample;
  static constexpr bool kAnyLanes = true;

  template <class Operands>
  static DDPM_INLINE void apply(const Context& c, Operands& e) {
    using Lanes = LanesOf<Operands>;
    Math<signature::Combine>::apply<Input::image>(c, e);
    Lanes& y = e.out[Output::y];
    const Lanes image = e.in[Input::image], image_noise = e.in[Input::image_noise];
    const float image_weight = c.row.kept_image_weight, noise_weight = c.row.kept_noise_weight;
    if constexpr (!std::is_class_v<Lanes>)
      y = apply_mask(y, image, image_noise, image_weight, noise_weight);
    else
      y = Lanes::generate([&](int i) {
        return apply_mask(y.values[i], image.values[i], image_noise.values[i], image_weight, noise_weight);
      });
  }
};

}  // namespace ddpm::DDPM_TARGET
