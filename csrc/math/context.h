// The arguments and compile-time traits of a kernel's elementwise formula.
//
// The including backend defines, in namespace ddpm::DDPM_TARGET, the lane type F (a float on CUDA, a SIMD vector on
// the CPU) with splat, some, is_nonzero, multiply_add, clamp, exp, log, sqrt and rounded. `?:` selects per lane, and
// `if` sees only scalars.
#pragma once

#include "signatures.h"

namespace ddpm::DDPM_TARGET {

// The values that are constant over a sample, or over a frame of it.
template <class RowType>
struct ContextOf {
  RowType row;
  float scalar[kScalars];
  uint32_t features;

  DDPM_INLINE bool has(int slot) const { return features & inputs(slot); }
  DDPM_INLINE bool has_output(int slot) const { return features & outputs(slot); }
};
using Context = ContextOf<Row>;

// Several lane groups of one operand, with the operations that a weighted sum needs.
template <int Count>
struct LaneGroup {
  F values[Count];

  template <class Function>
  static DDPM_INLINE LaneGroup generate(Function function) {
    LaneGroup result;
    DDPM_UNROLL
    for (int i = 0; i < Count; ++i) result.values[i] = function(i);
    return result;
  }
  DDPM_INLINE void operator+=(const LaneGroup& x) {
    DDPM_UNROLL
    for (int i = 0; i < Count; ++i) values[i] += x.values[i];
  }
  friend DDPM_INLINE LaneGroup operator*(float weight, LaneGroup x) {
    DDPM_UNROLL
    for (int i = 0; i < Count; ++i) x.values[i] *= weight;
    return x;
  }
  friend DDPM_INLINE LaneGroup clamp(LaneGroup x, float low, float high) {
    DDPM_UNROLL
    for (int i = 0; i < Count; ++i) x.values[i] = DDPM_TARGET::clamp(x.values[i], low, high);
    return x;
  }
};

// One lane group of each operand, by slot. Absent inputs read as zero.
template <class Lanes>
struct ElementsOf {
  Lanes in[kSlots], out[kSlots], terms[kSums];
};
using Elements = ElementsOf<F>;

// Each kernel specialises this, derives it from `Kernel`, and adds `apply(context, elements)`.
template <class Signature>
struct Math;

#define DDPM_COLUMN(name) (1u << offsetof(Row, name) / sizeof(float))

template <class S>
struct Kernel : S {
  static constexpr Signature kSignature = describe(S{});
  static constexpr int kSumCount = kSignature.sums, kNoise = kSignature.noise, kRowWidth = kSignature.row_width;
  static constexpr uint32_t kRequired = kSignature.required, kVarying = kSignature.varying;
  static constexpr bool kLight = kSignature.light && (!kSignature.backward || kSignature.linear);  // in registers too
  using Context = ContextOf<std::conditional_t<kRowWidth == 0, ddpm::Row, typename S::Row>>;

  // A launch gets the code for the first of these sets of features that holds its own: kMinimalFeatures,
  // kCommonFeatures, kAll.
  static constexpr uint32_t kAll = kSignature.features(), kCommonFeatures = kAll, kMinimalFeatures = kAll;
  // With `apply_row`, a kernel can take a row per lane, for samples shorter than a vector. It reads these columns.
  static constexpr uint32_t get_used_columns(uint32_t /*features*/) { return 0; }
  // Whether `apply` takes lanes of any width. Each branch is then taken once per `LaneGroup`.
  static constexpr bool kAnyLanes = false;
  // Work to do once per context.
  static DDPM_INLINE void prepare(Context&) {}
};

// The features of a launch, as code that is compiled for `Allowed` sees them.
template <class Op, uint32_t Allowed>
DDPM_INLINE uint32_t get_features(const Launch& launch) {
  return (launch.features & Allowed) | Op::kRequired;
}

// False if the table has no usable row for the timestep.
template <class Op>
DDPM_INLINE bool load(typename Op::Context& c, const Launch& launch, uint32_t features, int64_t sample, int64_t frame) {
  c.features = features;
  DDPM_UNROLL
  for (int i = 0; i < kScalars; ++i) {
    const PerSample& values = launch.per_sample[i];
    const bool varies = (Op::kVarying >> i & 1) && (features & kScalarsPerSample) && values.data;
    c.scalar[i] = varies ? values.data[sample * values.stride] : launch.scalars[i];
  }
  if constexpr (Op::kRowWidth > 0) {
    using Row = decltype(c.row);
    if (!(features & kRowPerSample)) {
      c.row = *reinterpret_cast<const Row*>(launch.row);
    } else if (features & kRowInterpolated) {
      float fraction, *columns = reinterpret_cast<float*>(&c.row);
      const float* before = launch.table.find_row_before(launch.t.at<float>(sample, frame), Op::kRowWidth, fraction);
      if (!before) return false;
      DDPM_UNROLL
      for (int i = 0; i < Op::kRowWidth; ++i)
        columns[i] = before[i] + fraction * (before[Op::kRowWidth + i] - before[i]);
    } else {
      const float* found = launch.table.find_row(launch.t.at<int64_t>(sample, frame), Op::kRowWidth);
      if (!found) return false;
      c.row = *reinterpret_cast<const Row*>(found);
    }
  }
  Op::prepare(c);
  return true;
}

}  // namespace ddpm::DDPM_TARGET
