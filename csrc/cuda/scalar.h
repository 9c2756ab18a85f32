// CUDA's lane type is one float. Compiled for the host, the same code runs in the tests.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "../launch.h"

#define DDPM_TARGET gpu

#define DDPM_PRAGMA(text) _Pragma(#text)
#ifdef __CUDA_ARCH__
#define DDPM_DEVICE_OR_HOST(device, host) device
#define DDPM_PRAGMA_UNROLL(times) DDPM_PRAGMA(unroll times)
#else
#define DDPM_DEVICE_OR_HOST(device, host) host
#define DDPM_PRAGMA_UNROLL(times)
#endif

namespace ddpm::gpu {

using F = float;

DDPM_INLINE F splat(float x) { return x; }
DDPM_INLINE bool is_any_true(bool condition) { return condition; }
DDPM_INLINE bool is_nonzero(float x) { return x != 0; }
DDPM_INLINE F multiply_add(F a, F b, F c) { return ::fmaf(a, b, c); }
DDPM_INLINE F exp(F x) { return DDPM_DEVICE_OR_HOST(__expf(x), std::exp(x)); }
DDPM_INLINE F log(F x) { return ::logf(x); }

DDPM_INLINE F sqrt(F x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));  // within 2^-23, in one instruction
  return x;
#else
  return std::sqrt(x);
#endif
}

// Requires a normal x, which saves the three instructions that scale a subnormal.
DDPM_INLINE float log2_of_normal(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::log2(x);
#endif
}

DDPM_INLINE F clamp(F x, float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(low));
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(x), "f"(high));
  return x;
#else
  return x < low ? low : x > high ? high : x;
#endif
}

// An optimization barrier: the value is computed here, once, instead of at each use.
DDPM_INLINE void force_evaluation([[maybe_unused]] float& x) { DDPM_DEVICE_OR_HOST(asm volatile("" : "+f"(x)), ); }

template <class T>
DDPM_INLINE uint32_t float_to_bits(T x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

DDPM_INLINE float bits_to_float(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

DDPM_INLINE float widen(float x) { return x; }
DDPM_INLINE float widen(Half x) { return __half2float(__half(__half_raw{x.bits})); }
DDPM_INLINE float widen(BFloat x) { return bits_to_float(uint32_t(x.bits) << 16); }

// One instruction each.
DDPM_INLINE void widen(uint32_t pair, float& low, float& high, Half) {
  __half2 halves;
  memcpy(static_cast<void*>(&halves), &pair, sizeof pair);
  low = __low2float(halves), high = __high2float(halves);
}
DDPM_INLINE void widen(uint32_t pair, float& low, float& high, BFloat) {
  low = bits_to_float(pair << 16), high = bits_to_float(pair & 0xffff0000);
}

// Converts a pair in one full-rate instruction. A single conversion would use the special function unit, which the
// noise saturates.
DDPM_INLINE uint32_t narrow(float low, float high, Half) { return float_to_bits(__floats2half2_rn(low, high)); }
DDPM_INLINE uint32_t narrow(float low, float high, BFloat) { return float_to_bits(__floats2bfloat162_rn(low, high)); }

template <class T>
DDPM_INLINE T narrow(float x) {
  if constexpr (sizeof(T) == sizeof(float))
    return x;
  else
    return T{uint16_t(narrow(x, 0, T{}))};
}

template <class T>
DDPM_INLINE float round_to_dtype(float x) {
  return widen(narrow<T>(x));
}
DDPM_INLINE float round_to_dtype(float x, DType dtype) {
  return dtype == kFloat16 ? round_to_dtype<Half>(x) : dtype == kBFloat16 ? round_to_dtype<BFloat>(x) : x;
}

template <class Index>
struct Division {
  Index quotient, remainder;
};

// Division by a launch-invariant divisor, implemented as a multiplication.
template <class Index>
struct Divider;

template <>
struct Divider<uint64_t> {
  uint64_t divisor, inverse;

  explicit Divider(int64_t by) : divisor(by > 0 ? by : 1), inverse(~uint64_t(0) / divisor) {}
  DDPM_INLINE Division<uint64_t> divide(uint64_t x) const {
    const uint64_t estimate =
        DDPM_DEVICE_OR_HOST(__umul64hi(x, inverse), uint64_t((unsigned __int128)x * inverse >> 64));
    const uint64_t remainder = x - estimate * divisor,
                   correction = remainder >= divisor;  // the estimate is exact or too small by one
    return {estimate + correction, correction ? remainder - divisor : remainder};
  }
};

// Granlund and Montgomery's method, for dividends below 2^31.
template <>
struct Divider<uint32_t> {
  uint32_t divisor, shift, inverse;

  explicit Divider(int64_t by)
      : divisor(by > 0 ? uint32_t(by) : 1),
        shift(divisor > 1 ? 32 - __builtin_clz(divisor - 1) : 0),
        inverse(uint32_t((((uint64_t(1) << shift) - divisor) << 32) / divisor + 1)) {}
  DDPM_INLINE Division<uint32_t> divide(uint32_t x) const {
    const uint32_t quotient =
        (DDPM_DEVICE_OR_HOST(__umulhi(x, inverse), uint32_t(uint64_t(x) * inverse >> 32)) + x) >> shift;
    return {quotient, x - quotient * divisor};
  }
};

}  // namespace ddpm::gpu
