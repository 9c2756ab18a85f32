// torch.randn's CUDA stream: Philox4x32-10, then cuRAND's Box-Muller.
#pragma once

#include "entry.h"
#include "scalar.h"

namespace ddpm::gpu {

struct Words {
  uint32_t lane[4];
};

// Philox with precomputed round keys, which become constant operands.
struct Philox {
  static constexpr int kRounds = 10;
  uint64_t first_counter;
  uint32_t keys[kRounds][2];

  explicit Philox(const PhiloxDraw& draw) : first_counter(draw.offset / 4) {
    for (uint32_t i = 0; i < kRounds; ++i)
      keys[i][0] = uint32_t(draw.seed) + i * 0x9e3779b9, keys[i][1] = uint32_t(draw.seed >> 32) + i * 0xbb67ae85;
  }

  DDPM_INLINE Words generate_words(uint64_t round_index, uint32_t subsequence) const {
    const uint64_t counter = first_counter + round_index;
    uint32_t a = uint32_t(counter), b = uint32_t(counter >> 32), c = subsequence, d = 0;
    DDPM_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const uint64_t first = uint64_t(a) * 0xd2511f53, second = uint64_t(c) * 0xcd9e8d57;
      a = uint32_t(second >> 32) ^ b ^ keys[i][0], b = uint32_t(second);
      c = uint32_t(first >> 32) ^ d ^ keys[i][1], d = uint32_t(first);
    }
    return {{a, b, c, d}};
  }
};

struct Normals {
  float sine, cosine;
};

DDPM_INLINE Normals box_muller(uint32_t first, uint32_t second) {
  constexpr float kTurn = 0x1p-32f * 6.2831855f;
  const float u = float(first) * 0x1p-32f + 0x1p-33f, angle = float(second) * kTurn + kTurn / 2;
  // The hardware logarithm has an absolute error of up to 4e-7, which the square root amplifies as u approaches 1. A
  // Taylor series is used there.
  const float gap = 1 - u, series = gap * (2 + gap * (1 + gap * (2.0f / 3 + gap * 0.5f)));
  const float radius = sqrt(gap < 0.03125f ? series : -1.386294361f * log2_of_normal(u));
  return {radius * DDPM_DEVICE_OR_HOST(__sinf(angle), std::sin(angle)),
          radius * DDPM_DEVICE_OR_HOST(__cosf(angle), std::cos(angle))};
}

}  // namespace ddpm::gpu
