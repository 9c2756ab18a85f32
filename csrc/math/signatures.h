// What each kernel reads and writes. ddpm_fast/backends/signatures.py reads these definitions.
//
// A kernel is one elementwise pass over tensors of one shape. It may also sum terms per sample, take scalars, and
// look up a row of coefficients by timestep.
#pragma once

#include <cstddef>
#include <type_traits>

#include "../launch.h"

namespace ddpm {

// ddpm_fast/tables/columns.py documents the columns.
template <class Value>
struct alignas(alignof(Value) > 16 ? alignof(Value) : 16) RowOf {
  Value status, x0_scale, x0_x_weight, x0_output_weight, mean_x0_weight, mean_x_weight, mean_output_weight, std_factor,
      variance_offset, variance_slope, variance_origin, true_x0_weight, term_kind, log_scale, error_weight,
      error_offset;

  // `Mix` reads four of those columns under its own names.
  DDPM_INLINE const Value& noised_x0_weight() const { return x0_x_weight; }
  DDPM_INLINE const Value& noised_noise_weight() const { return x0_output_weight; }
  DDPM_INLINE const Value& target_x0_weight() const { return mean_x0_weight; }
  DDPM_INLINE const Value& target_noise_weight() const { return mean_x_weight; }
  // `MaskedStep` reads these two.
  DDPM_INLINE const Value& kept_image_weight() const { return error_weight; }
  DDPM_INLINE const Value& kept_noise_weight() const { return error_offset; }
};
using Row = RowOf<float>;
constexpr float kKlTerm = 1, kLikelihoodTerm = 2;
constexpr float kNormal = 0, kBinned = 1;

// ddpm_fast/tables/combination.py documents the columns.
struct alignas(16) CombinationRow {
  struct Weights {
    float inputs[9], clamped;  // the noise is the last input
  };
  float status, low, high, padding;
  Weights clamp, outputs[4];
  float kept_image_weight, kept_noise_weight;
};

namespace signature {

#define DDPM_NAMES(Group, ...)                         \
  struct Group {                                       \
    enum : int { __VA_ARGS__, count };                 \
    static constexpr const char* names = #__VA_ARGS__; \
  }

struct None {
  enum : int { count };
  static constexpr const char* names = "";
};

struct Defaults {
  using Output = None;
  using Sum = None;
  using Scalar = None;
  using Row = void;                         // no table
  static constexpr uint32_t kOptional = 0;  // inputs that may be absent
  static constexpr uint32_t kVarying = 0;   // scalars that may be given per sample
  static constexpr int kNoise = -1;         // the input that may be drawn
  static constexpr int kHalved = -1;        // the input that may have twice the channels, with v in the upper half
  static constexpr bool kLight = false;     // few operations per element
  static constexpr bool kLinear = false;    // the backward needs none of the inputs
  static constexpr bool kRedraws = false;   // the backward draws the same noise again
};

// The noise itself, in the shape of `like`.
struct Fill : Defaults {
  static constexpr const char* kName = "fill";
  DDPM_NAMES(Input, like, noise);
  DDPM_NAMES(Output, values);
  static constexpr int kNoise = Input::noise;
  static constexpr bool kLight = true;
};

// Forward noising, and a training target.
struct Mix : Defaults {
  static constexpr const char* kName = "mix";
  DDPM_NAMES(Input, x, noise, offset);
  DDPM_NAMES(Output, x_t, target);
  DDPM_NAMES(Scalar, offset_scale);
  using Row = ddpm::Row;
  static constexpr uint32_t kOptional = inputs(Input::offset);
  static constexpr int kNoise = Input::noise;
  static constexpr bool kLight = true, kLinear = true;
};

// EDM's network input and training target, from a noise level per sample.
struct EdmPair : Defaults {
  static constexpr const char* kName = "edm_pair";
  DDPM_NAMES(Input, x0, noise);
  DDPM_NAMES(Output, model_input, target);
  DDPM_NAMES(Scalar, sigma, sigma_data);
  static constexpr uint32_t kVarying = inputs(Scalar::sigma);
  static constexpr int kNoise = Input::noise;
  static constexpr bool kLight = true;
};

// One reverse step.
struct Step : Defaults {
  static constexpr const char* kName = "step";
  DDPM_NAMES(Input, x_t, model_output, uncond, noise);
  DDPM_NAMES(Output, x_prev, x0);
  DDPM_NAMES(Scalar, low, high, guidance_scale, gain, threshold, noise_scale, v_is_variance, stored_dtype);
  using Row = ddpm::Row;
  static constexpr uint32_t kOptional = inputs(Input::uncond, Input::noise);
  static constexpr uint32_t kVarying = inputs(Scalar::guidance_scale, Scalar::gain, Scalar::threshold);
  static constexpr int kNoise = Input::noise, kHalved = Input::model_output;
  static constexpr bool kLight = true;
};

// The same, with the log-density of x_prev as it is stored.
struct StepWithLogProb : Step {
  static constexpr const char* kName = "step_with_log_prob";
  DDPM_NAMES(Sum, log_prob);
  static constexpr bool kLight = false;
};

// `Step` for inpainting. Where image_noise isn't NaN, x_prev is a weighted sum of image and image_noise instead.
// Encoding the mask as NaN keeps all operands dense when the mask broadcasts, and saves reading a third tensor.
struct MaskedStep : Step {
  static constexpr const char* kName = "masked_step";
  DDPM_NAMES(Input, x_t, model_output, uncond, noise, image, image_noise);
  DDPM_NAMES(Output, x_prev);
};

// The log-density of a step that has been taken.
struct LogProb : StepWithLogProb {
  static constexpr const char* kName = "log_prob";
  DDPM_NAMES(Input, x_t, model_output, uncond, x_prev);
  using Output = None;
  static constexpr uint32_t kOptional = inputs(Input::uncond);
  static constexpr int kNoise = -1;
};

// The mean, or the variance about given centres, of a model's output before and after guidance.
struct Moment : Defaults {
  static constexpr const char* kName = "moment";
  DDPM_NAMES(Input, uncond, model_output);
  DDPM_NAMES(Sum, conditional, guided);
  DDPM_NAMES(Scalar, guidance_scale, conditional_centre, guided_centre, squared, scale);
  static constexpr uint32_t kVarying =
      inputs(Scalar::guidance_scale, Scalar::conditional_centre, Scalar::guided_centre);
  static constexpr int kHalved = Input::model_output;
  static constexpr bool kLight = true;
};

// Any scheduler's step: weighted sums of the inputs, the noise and one clamped sum.
struct Combine : Defaults {
  static constexpr const char* kName = "combine";
  DDPM_NAMES(Input, x, x1, x2, x3, x4, x5, x6, x7, noise);
  DDPM_NAMES(Output, y, y1, y2, y3);
  using Row = CombinationRow;
  static constexpr uint32_t kOptional = inputs(Input::count) - 1 - inputs(Input::x);
  static constexpr int kNoise = Input::noise;
  static constexpr bool kLight = true;
};

// `Combine` for inpainting: y is masked as in `MaskedStep`. The rows give the two image slots no weight.
struct MaskedCombine : Combine {
  static constexpr const char* kName = "masked_combine";
  DDPM_NAMES(Input, x, x1, x2, x3, x4, x5, image, image_noise, noise);
  static constexpr uint32_t kOptional = Combine::kOptional - inputs(Input::image, Input::image_noise);
};

// A term of the variational bound, and the squared error against a training target.
struct VlbLoss : Defaults {
  static constexpr const char* kName = "vlb_loss";
  DDPM_NAMES(Input, x_t, model_output, x0, target, mask);
  DDPM_NAMES(Sum, nats, squared_error);
  DDPM_NAMES(Scalar, likelihood, half_bin, outer_edge, low, high, trains_mean);
  using Row = ddpm::Row;
  static constexpr uint32_t kOptional = inputs(Input::target, Input::mask);
  static constexpr int kHalved = Input::model_output;
};

// A weighted squared error.
struct Error : Defaults {
  static constexpr const char* kName = "error";
  DDPM_NAMES(Input, target, model_output, mask);
  DDPM_NAMES(Sum, squared_error);
  DDPM_NAMES(Scalar, scale);
  using Row = ddpm::Row;
  static constexpr uint32_t kOptional = inputs(Input::model_output, Input::mask), kVarying = inputs(Scalar::scale);
  static constexpr bool kLight = true;
};

// A Gaussian's log-density, or the log of its mass on a bin.
struct Density : Defaults {
  static constexpr const char* kName = "density";
  DDPM_NAMES(Input, x, mean, log_var);
  DDPM_NAMES(Sum, log_prob);
  DDPM_NAMES(Scalar, likelihood, half_bin, outer_edge);
};

struct Kl : Defaults {
  static constexpr const char* kName = "kl";
  DDPM_NAMES(Input, mean_q, log_var_q, mean_p, log_var_p);
  DDPM_NAMES(Sum, nats);
};

// A draw from a Gaussian, and its log-density.
struct Reparameterize : Defaults {
  static constexpr const char* kName = "reparameterize";
  DDPM_NAMES(Input, mean, log_var, noise);
  DDPM_NAMES(Output, z);
  DDPM_NAMES(Sum, log_prob);
  static constexpr int kNoise = Input::noise;
  static constexpr bool kRedraws = true;
};

// A backward reads the forward's inputs and then the gradients of its outputs, takes the forward's scalars and then
// the gradients of its sums, and has one output for each of the forward's inputs.
template <class Forward>
struct Backward {
  using Input = typename Forward::Input;
  using Scalar = typename Forward::Scalar;
  using Row = typename Forward::Row;
  static DDPM_INLINE constexpr int grad_output_slot(int output) { return Input::count + output; }
  static DDPM_INLINE constexpr int grad_sum_slot(int sum) { return Scalar::count + sum; }
};

}  // namespace signature

// A signature as a value, for code that is generic over kernels.
struct Signature {
  const char *name, *input_names, *output_names, *sum_names, *scalar_names;  // for a backward, its forward's
  int inputs, outputs, sums, scalars, row_width, noise, halved;
  uint32_t required, varying;
  bool light, linear, backward;

  // Every feature that a launch of this kernel may have.
  constexpr uint32_t features() const {
    const uint32_t upper = halved < 0 ? 0 : ddpm::inputs(kUpperHalf) | (backward ? ddpm::outputs(kUpperHalf) : 0);
    return (ddpm::inputs(inputs) - 1) | (ddpm::inputs(outputs) - 1) << kSlots | upper |
           (row_width ? kRowPerSample | kRowPerFrame | kRowInterpolated : 0) | (varying ? kScalarsPerSample : 0);
  }
};

template <class S>
constexpr Signature describe(S) {
  int row_width = 0;
  if constexpr (!std::is_void_v<typename S::Row>) row_width = sizeof(typename S::Row) / sizeof(float);
  return {S::kName,
          S::Input::names,
          S::Output::names,
          S::Sum::names,
          S::Scalar::names,
          S::Input::count,
          S::Output::count,
          S::Sum::count,
          S::Scalar::count,
          row_width,
          S::kNoise,
          S::kHalved,
          (inputs(S::Input::count) - 1) & ~S::kOptional,
          S::kVarying,
          S::kLight,
          S::kLinear,
          false};
}

template <class S>
constexpr Signature describe(signature::Backward<S>) {
  Signature s = describe(S{});
  s.varying |= (inputs(s.sums) - 1) << s.scalars;
  s.scalars += s.sums, s.sums = 0;
  s.inputs += s.outputs, s.outputs = S::Input::count;
  s.noise = S::kRedraws ? s.noise : -1;
  s.required = S::kLinear ? 0 : s.required;
  s.backward = true;
  return s;
}

template <class... S>
struct SignatureList {
  static constexpr int kCount = sizeof...(S);
  static constexpr Signature kAll[] = {describe(S{})...};
  static_assert(((describe(S{}).inputs <= kSlots - (describe(S{}).halved >= 0) && describe(S{}).sums <= kSums &&
                  describe(S{}).scalars <= kScalars && describe(S{}).row_width <= kRowWidth) &&
                 ...));

  // Calls `function(S{})` for the signature at `index`.
  template <class Function>
  static void dispatch(int index, Function&& function) {
    ((index-- == 0 ? function(S{}) : void()), ...);
  }
};

namespace signature {
// A kernel without a backward here is differentiated through its formula in torch.
using All =
    SignatureList<Fill, Mix, Backward<Mix>, Step, Backward<Step>, StepWithLogProb, LogProb, Backward<LogProb>, Moment,
                  Combine, VlbLoss, Backward<VlbLoss>, Error, Backward<Error>, Density, Backward<Density>, Kl,
                  Backward<Kl>, Reparameterize, Backward<Reparameterize>, MaskedStep, MaskedCombine, EdmPair>;
}  // namespace signature

}  // namespace ddpm
