// torch.randn's CPU stream: MT19937, 24-bit uniforms, and Box-Muller over groups of 16 that pairs j with j + 8.
#pragma once

#include "simd.h"
#include "target.h"

namespace ddpm::DDPM_TARGET {

template <class T>
DDPM_INLINE T min_of(T a, T b) {
  return a < b ? a : b;
}

// A sliding window over the untempered MT19937 words, x[k + 624] = x[k + 397] ^ twist(x[k], x[k + 1]). Word 0 is the
// first that the draw consumes.
class MersenneTwister {
 public:
  void start(const TwisterState& state) {
    std::memcpy(words_, state.words, sizeof state.words);
    origin_ = position_ = state.left - 1 - kTwisterWords;  // torch twists when `left` falls to zero
    filled_ = kTwisterWords;
  }

  // Words [first, first + count), with count <= kTile + 48. `first` may decrease by at most kHistoryWords.
  const uint32_t* generate_words(int64_t first, int count) {
    while (position_ + filled_ < first + count) {
      const int dropped =
          (int(min_of<int64_t>(first - position_, filled_)) - kHistoryWords) / 16 * 16;  // keeps it aligned
      if (first + count - position_ > kCapacity && dropped > 0) {
        for (int i = 0; i < filled_ - dropped; i += kLanes) write(words_ + i, read<U>(words_ + dropped + i));
        position_ += dropped;
        filled_ -= dropped;
      }
      extend(int(min_of<int64_t>(first + count - position_, kCapacity)));
    }
    return words_ + (first - position_);
  }

  // Updates `state`, which was passed to `start`, to torch's state after consuming `used` words.
  void finish(int64_t used, TwisterState& state) {
    const int64_t last_block = used - 1 - (used - 1 - origin_) % kTwisterWords;
    if (last_block != origin_) std::memcpy(state.words, generate_words(last_block, kTwisterWords), sizeof state.words);
    state.next = uint32_t(used - last_block);
    state.left = int32_t(kTwisterWords + 1 - state.next);
  }

 private:
  static constexpr int kHistoryWords = kTwisterWords + 16, kCapacity = kHistoryWords + kTile + 64;
  alignas(64) uint32_t words_[kCapacity + 2 * kLanes];
  int64_t origin_, position_;
  int filled_;

  void extend(int until) {
    uint32_t *x = words_ + filled_ - kTwisterWords, *end = words_ + until - kTwisterWords;
#if defined(__AVX512F__)
    // Loads are aligned, because one that spans two recent stores defeats store forwarding.
    __m512i current = read<__m512i>(x), far = read<__m512i>(x + 384);
#pragma GCC unroll 8
    for (; x < end; x += kLanes) {
      const __m512i current_next = read<__m512i>(x + 16), far_next = read<__m512i>(x + 400);
      const __m512i next = _mm512_maskz_alignr_epi32(0xffff, current_next, current, 1);
      const U mixed = U(_mm512_ternarylogic_epi32(current, next, _mm512_set1_epi32(INT32_MIN), 0xe4));
      // The low bit of `next` selects zero or the twist matrix.
      const __m512 matrix = _mm512_maskz_permutevar_ps(0xffff, F(_mm512_set1_epi64(0x9908b0dfull << 32)), next);
      write(x + kTwisterWords, U(_mm512_maskz_alignr_epi32(0xffff, far_next, far, 13)) ^ mixed >> 1 ^ U(matrix));
      current = current_next, far = far_next;
    }
#else
#pragma GCC unroll 4
    for (; x < end; x += kLanes) {
      const U next = read<U>(x + 1), mixed = (read<U>(x) & 0x80000000) | (next & 0x7fffffff);
      const U shifted = read<U>(x + 397) ^ mixed >> 1;
#if defined(__AVX2__)
      const U matrix = U(_mm256_permutevar_ps(F(_mm256_set1_epi64x(0x9908b0dfull << 32)), __m256i(next)));
      write(x + kTwisterWords, shifted ^ matrix);
#else
      write(x + kTwisterWords, next & 1 ? shifted ^ 0x9908b0df : shifted);
#endif
    }
#endif
    filled_ = int(x - words_) + kTwisterWords;
  }
};

DDPM_INLINE U temper(U y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9d2c5680;
  y ^= y << 15 & 0xefc60000;
  return y ^ y >> 18;
}

// The stages of Box-Muller.
DDPM_INLINE F to_uniform(U word) { return 1.0f - to_float(I(temper(word) & 0xffffff)) * 0x1p-24f; }
DDPM_INLINE F compute_squared_radius(F uniform) { return -2.0f * log(uniform); }
DDPM_INLINE U to_angle_bits(U word) { return temper(word) << 8; }

struct Normals {
  F cosine, sine;
};

// The angle is pi (k + f) with |f| <= 1/2, found exactly from the integer. An odd k flips both signs.
DDPM_INLINE Normals rotate(F radius, U angle_bits) {
  const F f = to_float(I(angle_bits << 1)) * 0x1p-32f, s = f * f;
  const F signed_radius = F(U(radius) ^ ((angle_bits + 0x40000000) & 0x80000000));
  const F cosine = 0.999999953f + s * (-4.93479286f + s * (4.05841191f + s * (-1.33188014f + s * 0.219696764f)));
  const F sine = 3.14159258f + s * (-5.16770688f + s * (2.55003138f + s * (-0.598045172f + s * 0.0772201242f)));
  return {signed_radius * cosine, signed_radius * f * sine};
}

// Word j of each 16 gives a radius, and word j + 8 its angle. Pair number `pair` has a vector of each.
#if defined(__AVX512F__)
DDPM_INLINE F shuffle_low_halves(F a, F b) { return _mm512_maskz_shuffle_f32x4(0xffff, a, b, 0x44); }
DDPM_INLINE F shuffle_high_halves(F a, F b) { return _mm512_maskz_shuffle_f32x4(0xffff, a, b, 0xee); }
DDPM_INLINE U read_pair(const uint32_t* words, int pair, bool second) {
  const F a = read<F>(words + 32 * pair), b = read<F>(words + 32 * pair + 16);
  return U(second ? shuffle_high_halves(a, b) : shuffle_low_halves(a, b));
}
template <class T>
DDPM_INLINE void write_pair(T* normals, int pair, Normals z) {
  store(normals + 32 * pair, shuffle_low_halves(z.cosine, z.sine));
  store(normals + 32 * pair + 16, shuffle_high_halves(z.cosine, z.sine));
}
// Noise is never NaN, so rounding is two additions, and one shuffle both orders and narrows.
DDPM_INLINE void write_pair(BFloat* normals, int pair, Normals z) {
  const auto rounded = [](F x) { return __m512i(U(x) + 0x7fff + (U(x) >> 16 & 1)); };
  alignas(64) static constexpr uint16_t kUpperHalves[32] = {1,  3,  5,  7,  9,  11, 13, 15, 33, 35, 37,
                                                            39, 41, 43, 45, 47, 17, 19, 21, 23, 25, 27,
                                                            29, 31, 49, 51, 53, 55, 57, 59, 61, 63};
  write(normals + 32 * pair,
        _mm512_permutex2var_epi16(rounded(z.cosine), read<__m512i>(kUpperHalves), rounded(z.sine)));
}
#else
DDPM_INLINE int get_word_index(int pair) { return pair * kLanes / 8 * 16 + pair * kLanes % 8; }
DDPM_INLINE U read_pair(const uint32_t* words, int pair, bool second) {
  return read<U>(words + get_word_index(pair) + 8 * second);
}
template <class T>
DDPM_INLINE void write_pair(T* normals, int pair, Normals z) {
  store(normals + get_word_index(pair), z.cosine);
  store(normals + get_word_index(pair) + 8, z.sine);
}
#endif

// Converts `count` words, a multiple of 32, to as many normals. It is compute-bound, so it calls `prefetch(i)` every 32
// elements to overlap the caller's loads.
template <class T, class Function>
inline void to_normals(const uint32_t* words, int count, T* normals, Function prefetch) {
  // One loop per stage: a fused loop's dependency chain exceeds the processor's out-of-order window.
  F radii[(kTile + 64) / (2 * kLanes)];
  U angles[(kTile + 64) / (2 * kLanes)];
  const int pairs = count / (2 * kLanes);
  constexpr bool kSplitsLogarithm = kLanes < 16;  // with 16 registers, its constants leave none for the tempering
  const auto finish_polar_form = [&](int i) __attribute__((always_inline)) {
    radii[i] = sqrt(radii[i]), angles[i] = to_angle_bits(read_pair(words, i, true));
  };
#pragma GCC unroll 4
  for (int i = 0; i < pairs; ++i) radii[i] = to_uniform(read_pair(words, i, false));
#pragma GCC unroll 4
  for (int i = 0; i < pairs; ++i) {
    if (i * 2 * kLanes % 32 == 0) prefetch(i * 2 * kLanes);
    radii[i] = compute_squared_radius(radii[i]);
    if constexpr (!kSplitsLogarithm) finish_polar_form(i);
  }
#pragma GCC unroll 4
  for (int i = 0; i < (kSplitsLogarithm ? pairs : 0); ++i) finish_polar_form(i);
#pragma GCC unroll 4
  for (int i = 0; i < pairs; ++i) write_pair(normals, i, rotate(radii[i], angles[i]));
}

// One thread's view of a draw. It skips ahead to its own first element, so threads never synchronize.
class NoiseStream {
 public:
  // If `count` is no multiple of 16, torch draws the last 16 again. Before that it has used a word for every element
  // in float32, but only for the whole groups of 16 in a half type.
  NoiseStream(const TwisterState* state, int64_t count, DType dtype)
      : count_(count), first_pass_(dtype == kFloat32 ? count : count / 16 * 16) {
    if (state) twister_.start(*state);
  }

  // Normals [first, first + count) of the draw, at `buffer + first % 16`. `first` must increase across calls.
  template <class T, class Function>
  T* generate_normals(int64_t first, int count, T* buffer, Function prefetch) {
    const int lead = int(first % 16), padded = (lead + count + 31) / 32 * 32;
    to_normals(twister_.generate_words(first - lead, padded), padded, buffer, prefetch);
    T* normals = buffer + lead;
    const int64_t tail = count_ - 16;
    if (count_ % 16 && first + count > tail) {
      T redrawn[32];
      to_normals(twister_.generate_words(first_pass_, 32), 32, redrawn, [](int) {});
      for (int64_t i = first > tail ? first : tail; i < first + count; ++i) normals[i - first] = redrawn[i - tail];
    }
    return normals;
  }

  void finish(TwisterState& state) { twister_.finish(first_pass_ + (count_ % 16 ? 16 : 0), state); }

 private:
  int64_t count_, first_pass_;
  MersenneTwister twister_;
};

inline void skip(TwisterState& state, int64_t count, DType dtype) { NoiseStream(&state, count, dtype).finish(state); }

}  // namespace ddpm::DDPM_TARGET
