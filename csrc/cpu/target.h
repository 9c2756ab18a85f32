// The entry points of kernels.cpp, which is compiled once per instruction set.
#pragma once

#include "../launch.h"

namespace ddpm {

constexpr int kTile = 2048;  // elements per tile; a tile's noise fits in L1

constexpr int kMaxPlaneCount = 128;
constexpr int kPlaneMargin = 32;  // noise is generated in whole groups, which overrun both ends of a plane
constexpr int kNoiseBufferSize = kTile + 2 * kMaxPlaneCount;  // a tile, extended to whole groups or whole pixels

// Scratch memory for the noise of a channels-last launch, with one plane per channel. See channels_last.h.
struct NoisePlanes {
  void* data;     // null for any other launch
  int64_t pitch;  // elements from one plane to the next
  int channels;
};

// One of `count` equal parts of a launch.
struct Partition {
  int index, count;
  const TwisterState* initial_state;  // null unless the launch draws; a copy if count > 1
  TwisterState* final_state;          // written by the partition that has the last tile
  double* partials;                   // with more than one tile per sample, sums go to partials[tile][kSums]
  NoisePlanes planes;
};

struct Target {
  void (*run)(int kernel, const Launch& launch, const Partition& partition);
  void (*skip)(TwisterState& state, int64_t count, DType dtype);  // advances by `count` normal values
};

namespace baseline {
extern const Target target;
}
namespace avx2 {
extern const Target target;
}
namespace avx512 {
extern const Target target;
}

}  // namespace ddpm
