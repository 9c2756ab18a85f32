// The CPU's SIMD types, at the width of the target instruction set. Explicit vector types guarantee vectorization.
#pragma once

#include <cmath>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../launch.h"

namespace ddpm::DDPM_TARGET {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float F __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));
typedef int32_t I __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Packed __attribute__((vector_size(2 * kLanes)));

DDPM_INLINE F splat(float x) { return x - F{}; }
DDPM_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }

// Compares as an integer, so that testing a coefficient uses no vector unit.
DDPM_INLINE bool is_nonzero(const float& x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits << 1;
}
DDPM_INLINE I is_nonzero(F x) { return x != 0; }

DDPM_INLINE I get_lane_indices() {
  I indices{};
  DDPM_UNROLL
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

// a * b + c, fused if the target has FMA. Unlike the expression, it doesn't depend on the compiler's contraction.
template <class A>
DDPM_INLINE F multiply_add(A a, F b, F c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a - F{}, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a - F{}, b, c);
#elif defined(__aarch64__)
  return F(vfmaq_f32(float32x4_t(c), float32x4_t(a - F{}), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

// Per instruction set: the square root, a clamp that keeps NaN (x86's min and max return their second
// argument if either is NaN), and the moves between 16-bit and 32-bit lanes.
#if defined(__AVX512F__)
DDPM_INLINE bool is_any_true(I mask) { return _mm512_movepi32_mask(__m512i(mask)); }
DDPM_INLINE F sqrt(F x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
DDPM_INLINE F clamp(F x, float low, float high) {
  return _mm512_maskz_min_ps(0xffff, splat(high), _mm512_maskz_max_ps(0xffff, splat(low), x));
}
DDPM_INLINE U widen(Packed x) { return U(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))); }
DDPM_INLINE Packed narrow(U x) { return Packed(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x))); }
DDPM_INLINE F unpack(Packed x, Half) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
DDPM_INLINE Packed pack(F x, Half) { return Packed(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
DDPM_INLINE bool is_any_true(I mask) { return _mm256_movemask_ps(F(mask)); }
DDPM_INLINE F sqrt(F x) { return _mm256_sqrt_ps(x); }
DDPM_INLINE F clamp(F x, float low, float high) { return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x)); }
DDPM_INLINE U widen(Packed x) { return U(_mm256_cvtepu16_epi32(__m128i(x))); }
DDPM_INLINE Packed narrow(U x) {
  return Packed(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
DDPM_INLINE F unpack(Packed x, Half) { return _mm256_cvtph_ps(__m128i(x)); }
DDPM_INLINE Packed pack(F x, Half) { return Packed(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
DDPM_INLINE bool is_any_true(I mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
DDPM_INLINE F sqrt(F x) {
#if defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return F(vsqrtq_f32(float32x4_t(x)));
#else
  return F{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}
DDPM_INLINE F clamp(F x, float low, float high) { return x < low ? splat(low) : x > high ? splat(high) : x; }
DDPM_INLINE U widen(Packed x) { return __builtin_convertvector(x, U); }
DDPM_INLINE Packed narrow(U x) { return __builtin_convertvector(x, Packed); }

// Software float16 conversion. Subnormals are rounded by addition to a float whose ULP is 2^-24.
DDPM_INLINE F unpack(Packed x, Half) {
  const U bits = widen(x), magnitude = bits & 0x7fff;
  const U normal = (magnitude << 13) + (magnitude >= 0x7c00 ? U{} + (224 << 23) : U{} + (112 << 23));
  return F((bits & 0x8000) << 16 | (magnitude < 0x400 ? U(to_float(I(magnitude)) * 0x1p-24f) : normal));
}
DDPM_INLINE Packed pack(F x, Half) {
  const U magnitude = U(x) & 0x7fffffff;
  const F size = F(magnitude);
  const U normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U finite = size < 0x1p-14f ? U(size + 0.5f) - U(splat(0.5f)) : normal;
  return narrow((U(x) >> 16 & 0x8000) | (size < 65520.0f ? finite : x != x ? U{} + 0x7e00 : U{} + 0x7c00));
}
#endif

DDPM_INLINE F unpack(Packed x, BFloat) { return F(widen(x) << 16); }
DDPM_INLINE Packed pack(F x, BFloat) {
  const U rounded = U(x) + 0x7fff + (U(x) >> 16 & 1);
  return narrow((x != x ? U{} + 0x7fc00000 : rounded) >> 16);
}

DDPM_INLINE F round_to_dtype(F x, DType dtype) {
  return dtype == kFloat16    ? unpack(pack(x, Half{}), Half{})
         : dtype == kBFloat16 ? unpack(pack(x, BFloat{}), BFloat{})
                              : x;
}

template <class V>
DDPM_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V>
DDPM_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Partial loads and stores of the first `count` lanes. Other lanes load as zero.
#if defined(__AVX512F__)
DDPM_INLINE F read_first(const float* from, int count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
DDPM_INLINE void write_first(float* to, F x, int count) { _mm512_mask_storeu_ps(to, (1 << count) - 1, x); }
DDPM_INLINE Packed read_first(const uint16_t* from, int count) {
  return Packed(_mm256_maskz_loadu_epi16((1 << count) - 1, from));
}
DDPM_INLINE void write_first(uint16_t* to, Packed x, int count) {
  _mm256_mask_storeu_epi16(to, (1 << count) - 1, __m256i(x));
}
#else
template <class V, class T>
__attribute__((noinline)) V read_lanes(const T* from, int count) {
  V value{};
  for (int i = 0; i < kLanes - 1 && i < count; ++i) value[i] = from[i];
  return value;
}
template <class T, class V>
__attribute__((noinline)) void write_first(T* to, V value, int count) {
  for (int i = 0; i < kLanes - 1 && i < count; ++i) to[i] = value[i];
}
DDPM_INLINE Packed read_first(const uint16_t* from, int count) { return read_lanes<Packed>(from, count); }
#if defined(__AVX2__)
DDPM_INLINE F read_first(const float* from, int count) {
  return _mm256_maskload_ps(from, __m256i(get_lane_indices() < count));
}
#else
DDPM_INLINE F read_first(const float* from, int count) { return read_lanes<F>(from, count); }
#endif
#endif

DDPM_INLINE F load(const float* from, int count = kLanes) {
  return count == kLanes ? read<F>(from) : read_first(from, count);
}
DDPM_INLINE void store(float* to, F x, int count = kLanes) {
  count == kLanes ? write(to, x) : write_first(to, x, count);
}

template <class T>
DDPM_INLINE F load(const T* from, int count = kLanes) {
  return unpack(count == kLanes ? read<Packed>(from) : read_first(&from->bits, count), T{});
}
template <class T>
DDPM_INLINE void store(T* to, F x, int count = kLanes) {
  count == kLanes ? write(to, pack(x, T{})) : write_first(&to->bits, pack(x, T{}), count);
}

DDPM_INLINE float sum_lanes(F x) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &x, sizeof x);
  DDPM_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// The polynomials are minimax fits, within 3e-8 before rounding.

// Zero below -87.7, which avoids slow subnormals downstream. Infinite above 88.4.
DDPM_INLINE F exp(F x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
  x = clamp(x, -88, 89);
  const F shifted = x * 1.442695041f + kRounder, n = shifted - kRounder;
  const F r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const F r2 = r * r,
          p = (0.499999934f + r * 0.166665206f) + r2 * ((0.0416683879f + r * 0.00836871534f) + r2 * 0.0013814602f);
  return (1.0f + (r + r2 * p)) * F(U(shifted) << 23);
}

// For positive normal numbers.
DDPM_INLINE F log(F x) {
  const I exponent = I((U(x) - 0x3f2aaaab) & 0xff800000);  // leaves a mantissa in [2/3, 4/3)
  const F f = F(U(x) - U(exponent)) - 1.0f, f2 = f * f;
  const F low = (-0.499999361f + f * 0.333331981f) + f2 * (-0.25007819f + f * 0.200111687f);
  const F high = (-0.164159593f + f * 0.139958071f) + f2 * (-0.153885487f + f * 0.140263586f);
  return to_float(exponent) * (0.693147181f * 0x1p-23f) + (f + f2 * (low + f2 * f2 * high));
}

}  // namespace ddpm::DDPM_TARGET
