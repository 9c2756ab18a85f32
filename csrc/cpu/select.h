// A quantile of |x| by selection, in linear time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

namespace ddpm {

// The bits of |x|, compared as integers, have the order of |x|, with NaN largest.
inline int32_t get_magnitude_key(const float* x) {
  int32_t bits;
  std::memcpy(&bits, x, sizeof bits);
  return bits & 0x7fffffff;
}

inline float from_key(int32_t key) {
  float x;
  std::memcpy(&x, &key, sizeof x);
  return x;
}

inline int64_t get_selection_capacity(int64_t count, int64_t top) { return std::min(count, 2 * top + 32) + 16; }

// Interpolates by `weight` from the top-th largest |x| towards the next larger one. NaN if x has one.
//
// Only keys above the running top-th largest are candidates. For a high quantile, that soon rejects nearly
// every group of 16 in one vector comparison.
inline float select_magnitude(const float* x, int64_t count, int64_t top, float weight, int32_t* candidates) {
  const int64_t trim_size = get_selection_capacity(count, top) - 16;
  int64_t size = 0;
  int32_t threshold = -1;
  const auto trim = [&] {
    std::nth_element(candidates, candidates + top - 1, candidates + size, std::greater<>());
    threshold = candidates[top - 1], size = top;
  };
  for (int64_t i = 0; i < count; i += 16) {
    const int group_size = int(std::min<int64_t>(16, count - i));
    if (group_size == 16) {
      int32_t differences = 0;
#pragma omp simd reduction(| : differences)
      for (int j = 0; j < 16; ++j) differences |= threshold - get_magnitude_key(x + i + j);
      if (differences >= 0) continue;
    }
    for (int j = 0; j < group_size; ++j) size += (candidates[size] = get_magnitude_key(x + i + j)) > threshold;
    if (size >= trim_size) trim();
  }
  trim();
  if (std::isnan(from_key(*std::max_element(candidates, candidates + top)))) return NAN;
  const float below = from_key(threshold),
              above = top > 1 ? from_key(*std::min_element(candidates, candidates + top - 1)) : below;
  return weight == 0 || above == below ? below : below + weight * (above - below);
}

}  // namespace ddpm
