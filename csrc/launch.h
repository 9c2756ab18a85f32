// A validated description of one kernel launch: raw pointers and strides, independent of torch and Python.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define DDPM_INLINE __host__ __device__ __forceinline__
#define DDPM_UNROLL _Pragma("unroll")
#else
#define DDPM_INLINE inline __attribute__((always_inline))
#define DDPM_UNROLL _Pragma("GCC unroll 64")
#endif

namespace ddpm {

enum DType : int { kFloat32, kFloat16, kBFloat16, kNoDType };
struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};
DDPM_INLINE int get_element_size(DType dtype) { return dtype == kFloat32 ? 4 : 2; }

// Calls `function(T{})` for the element type of `dtype`. Anything else counts as float.
template <class Function>
DDPM_INLINE void dispatch_dtype(DType dtype, Function&& function) {
  if (dtype == kFloat16)
    function(Half{});
  else if (dtype == kBFloat16)
    function(BFloat{});
  else
    function(float{});
}

// Maxima over all kernels. math/signatures.h asserts them.
constexpr int kSlots = 9, kSums = 2, kScalars = 9, kRowWidth = 56;
constexpr int kUpperHalf = kSlots - 1;  // slot for the second half of the channels (the learned variance)
constexpr int kDims = 3;                // within a sample, after merging

// Feature bits: which operands a launch has, and what its coefficients depend on. Each kernel variant is compiled for a
// set of features.
template <class... Slot>
DDPM_INLINE constexpr uint32_t inputs(Slot... slot) {
  return (0u | ... | (1u << slot));
}
template <class... Slot>
DDPM_INLINE constexpr uint32_t outputs(Slot... slot) {
  return inputs(slot...) << kSlots;
}
constexpr uint32_t kRowPerSample = 1u << 2 * kSlots;       // t is a tensor
constexpr uint32_t kRowPerFrame = kRowPerSample << 1;      // t also varies within a sample
constexpr uint32_t kRowInterpolated = kRowPerSample << 2;  // t is float: interpolate between rows
constexpr uint32_t kScalarsPerSample = kRowPerSample << 3;
constexpr uint32_t kAnyFeatures = (kScalarsPerSample << 1) - 1;

struct Operand {
  char* data;                            // null if absent, or drawn
  int64_t sample_stride, stride[kDims];  // in elements
  DType dtype;
  bool dense;  // each sample is one contiguous run
};

// Coefficient rows for the timesteps `first`, `first + 1`, ... Column 0 is zero in a valid row.
struct Table {
  const float* rows;
  int64_t count, first;

  // Null if t has no valid row.
  DDPM_INLINE const float* find_row(int64_t t, int width) const {
    const uint64_t index = uint64_t(t) - uint64_t(first);
    return index < uint64_t(count) && rows[index * width] == 0 ? rows + index * width : nullptr;
  }
  // For a continuous t: the preceding row, or null if t is out of range. Sets the interpolation `fraction`.
  template <class Real>
  DDPM_INLINE const float* find_row_before(Real t, int width, Real& fraction) const {
    const Real position = t - Real(first);
    if (!(position >= 0 && position <= Real(count - 1))) return nullptr;
    const int64_t index = int64_t(position) < count - 1 ? int64_t(position) : count - 2;
    fraction = position - Real(index);
    return rows + index * width;
  }
};

// With kRowPerFrame, the element at `offset` within a sample lies in frame (offset / frame_length) % frames.
struct Timesteps {
  const void* data;  // int64, or float with kRowInterpolated
  int64_t sample_stride, frame_stride, frames, frame_length;

  template <class T>
  DDPM_INLINE T at(int64_t sample, int64_t frame) const {
    return static_cast<const T*>(data)[sample * sample_stride + frame * frame_stride];
  }
};

struct PerSample {
  const float* data;  // null if all samples share the scalar
  int64_t stride;
};

struct Launch {
  alignas(16) float row[kRowWidth];  // passed by value, unless kRowPerSample is set
  float scalars[kScalars];
  uint32_t features;                     // drawn noise counts as an input
  DType drawn;                           // the dtype of drawn noise, or kNoDType
  DType common;                          // the dtype that all operands in memory share, or kNoDType
  int64_t samples, length, size[kDims];  // length is the product of size
  Table table;
  Timesteps t;
  float* sums[kSums];
  Operand in[kSlots], out[kSlots];
  PerSample per_sample[kScalars];
};

// torch.randn on CUDA: element i takes lane (i / stride) % 4 of the Philox counter
// (offset / 4 + i / (4 stride), subsequence i % stride).
struct PhiloxDraw {
  uint64_t seed, offset;
  int64_t stride;
};

// torch.randn on the CPU: at::mt19937_data_pod.
constexpr int kTwisterWords = 624;
struct TwisterState {
  uint64_t seed;
  int32_t left;
  bool seeded;
  uint32_t next, words[kTwisterWords];
};

}  // namespace ddpm
