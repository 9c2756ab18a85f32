// Memory access policies. Each loads `kWidth` raw elements of an operand per thread, and converts them later.
#pragma once

#include "philox.h"
// Must follow scalar.h, which defines the lane type.
#include "../math/kernels.h"

namespace ddpm::gpu {

constexpr int kMinWidth = 4;  // of a packed access

// The destination of a launch's sums. A long sample is reduced per chunk first.
struct Partials {
  double* values;
  int64_t chunks;
  float* sums[kSums];

  DDPM_INLINE void store(int64_t block, int k, double value) const {
    if (chunks > 1)
      values[kSums * block + k] = value;
    else
      sums[k][block] = float(value);
  }
  DDPM_INLINE double add(int64_t sample, int k, int thread, int threads) const {
    double total = 0;
    for (int64_t chunk = thread; chunk < chunks; chunk += threads)
      total += values[kSums * (sample * chunks + chunk) + k];
    return total;
  }
};

// Sizes and strides count groups of `width` elements, so 32 bits reach 2^31 groups.
template <class Index>
struct Arguments {
  Launch launch;
  Philox philox;
  Index count, length, stride;
  Divider<Index> by_length, by_stride, by_frame_length, by_frames, by_inner, by_middle;
  Partials partials;

  Arguments(const Launch& source, const PhiloxDraw& draw, double* values, int width)
      : launch(source),
        philox(draw),
        count(Index(source.samples * source.length / width)),
        length(Index(source.length / width)),
        stride(Index(draw.stride / width)),
        by_length(length),
        by_stride(stride),
        by_frame_length(source.t.frame_length / width),
        by_frames(source.t.frames),
        by_inner(width == 1 ? source.size[2] : 1),
        by_middle(width == 1 ? source.size[1] : 1),
        partials{values, count_chunks(source.length), {source.sums[0], source.sums[1]}} {
    for (int k = 0; k < kSlots; ++k) launch.in[k].sample_stride /= width, launch.out[k].sample_stride /= width;
  }
};

template <class Index>
struct ElementIndex {
  Index sample, offset;
};

// Dense, aligned samples of one type: one access of 8 or 16 bytes per operand.
template <class T, int Width, uint32_t Allowed>
struct PackedAccess {
  using Index = uint32_t;
  static constexpr int kWidth = Width;
  static constexpr bool kUniformDType = true;
  static constexpr uint32_t kAllowed = Allowed;
  struct alignas(sizeof(T) * Width) Raw {
    uint32_t words[sizeof(T) * Width / 4];
  };
  ElementIndex<Index> index;

  PackedAccess() = default;
  DDPM_INLINE PackedAccess(const Arguments<Index>&, ElementIndex<Index> index) : index(index) {}
  DDPM_INLINE Raw* get_address(const Operand& o) const {
    return reinterpret_cast<Raw*>(o.data) + (index.sample * Index(o.sample_stride) + index.offset);
  }
  DDPM_INLINE Raw fetch(const Operand& o) const { return *get_address(o); }
  static DDPM_INLINE void unpack(DType, const Raw& raw, float* values) {
    DDPM_UNROLL
    for (int i = 0; i < int(sizeof raw / 4); ++i) {
      if constexpr (sizeof(T) == 4)
        values[i] = bits_to_float(raw.words[i]);
      else
        widen(raw.words[i], values[2 * i], values[2 * i + 1], T{});
    }
  }
  static DDPM_INLINE Raw pack(DType, const float* values) {
    Raw raw;
    DDPM_UNROLL
    for (int i = 0; i < int(sizeof raw / 4); ++i) {
      if constexpr (sizeof(T) == 4)
        raw.words[i] = float_to_bits(values[i]);
      else
        raw.words[i] = narrow(values[2 * i], values[2 * i + 1], T{});
    }
    return raw;
  }
  DDPM_INLINE void store(const Operand& o, const float* values) const { *get_address(o) = pack(o.dtype, values); }
};

// PackedAccess for operands of different dtypes.
template <uint32_t Allowed>
struct MixedAccess {
  using Index = uint32_t;
  static constexpr int kWidth = kMinWidth;
  static constexpr bool kUniformDType = false;
  static constexpr uint32_t kAllowed = Allowed;
  template <class T>
  using As = PackedAccess<T, kWidth, Allowed>;
  using Raw = typename As<float>::Raw;
  As<float> float_access;
  As<Half> half_access;

  MixedAccess() = default;
  DDPM_INLINE MixedAccess(const Arguments<Index>& a, ElementIndex<Index> index)
      : float_access(a, index), half_access(a, index) {}
  static DDPM_INLINE Raw pad_words(const uint32_t (&words)[2]) { return {{words[0], words[1], 0, 0}}; }
  DDPM_INLINE Raw fetch(const Operand& o) const {
    return o.dtype == kFloat32 ? float_access.fetch(o) : pad_words(half_access.fetch(o).words);
  }
  static DDPM_INLINE void unpack(DType dtype, const Raw& raw, float* values) {
    if (dtype == kFloat32)
      As<float>::unpack(dtype, raw, values);
    else if (dtype == kFloat16)
      As<Half>::unpack(dtype, {{raw.words[0], raw.words[1]}}, values);
    else
      As<BFloat>::unpack(dtype, {{raw.words[0], raw.words[1]}}, values);
  }
  static DDPM_INLINE Raw pack(DType dtype, const float* values) {
    if (dtype == kFloat32) return As<float>::pack(dtype, values);
    return dtype == kFloat16 ? pad_words(As<Half>::pack(dtype, values).words)
                             : pad_words(As<BFloat>::pack(dtype, values).words);
  }
  DDPM_INLINE void store(const Operand& o, const float* values) const {
    if (o.dtype == kFloat32) return float_access.store(o, values);
    const Raw raw = pack(o.dtype, values);
    *half_access.get_address(o) = {{raw.words[0], raw.words[1]}};
  }
};

// Any strides, sizes and dtypes, one element per access.
struct StridedAccess {
  using Index = uint64_t;
  static constexpr int kWidth = 1;
  static constexpr bool kUniformDType = false;
  static constexpr uint32_t kAllowed = kAnyFeatures;
  using Raw = uint32_t;
  int64_t sample, outer = 0, middle = 0, inner;

  StridedAccess() = default;
  DDPM_INLINE StridedAccess(const Arguments<Index>& a, ElementIndex<Index> index)
      : sample(index.sample), inner(index.offset) {
    if (a.launch.size[1] == 1) return;
    const Division<Index> low = a.by_inner.divide(index.offset), high = a.by_middle.divide(low.quotient);
    inner = low.remainder, middle = high.remainder, outer = high.quotient;
  }
  template <class T>
  DDPM_INLINE T& at(const Operand& o) const {
    return reinterpret_cast<T*>(
        o.data)[sample * o.sample_stride + outer * o.stride[0] + middle * o.stride[1] + inner * o.stride[2]];
  }
  DDPM_INLINE Raw fetch(const Operand& o) const { return o.dtype == kFloat32 ? at<uint32_t>(o) : at<uint16_t>(o); }
  static DDPM_INLINE void unpack(DType dtype, Raw raw, float* values) {
    values[0] = dtype == kFloat32   ? bits_to_float(raw)
                : dtype == kFloat16 ? widen(Half{uint16_t(raw)})
                                    : widen(BFloat{uint16_t(raw)});
  }
  static DDPM_INLINE Raw pack(DType dtype, const float* values) {
    return dtype == kFloat32   ? float_to_bits(values[0])
           : dtype == kFloat16 ? narrow(values[0], 0, Half{})
                               : narrow(values[0], 0, BFloat{});
  }
  DDPM_INLINE void store(const Operand& o, const float* values) const {
    if (o.dtype == kFloat32)
      at<float>(o) = values[0];
    else
      at<uint16_t>(o) = uint16_t(pack(o.dtype, values));
  }
};

}  // namespace ddpm::gpu
