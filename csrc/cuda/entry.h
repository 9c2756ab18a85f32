// The entry points that bindings.cpp calls. kernels.cu implements them, and tests/native/host_grid.cpp on the host.
#pragma once

#include <string>

#include "../launch.h"

namespace ddpm::gpu {

constexpr int kMaxThreads = 256;
constexpr int64_t kChunk = 4096;  // elements of a sample that one block sums

struct KernelLaunch {
  int kernel;
  const Launch& launch;
  PhiloxDraw philox;
  double* partials;
};

struct LaunchConfig {
  int device;
  uintptr_t stream;
  int threads;
};

inline int64_t count_chunks(int64_t length) { return length > kChunk ? (length + kChunk - 1) / kChunk : 1; }

// Extremes of a sample's keys. Both are stored as maxima, so that zero means unset.
struct Extremes {
  uint32_t max_key, inverted_next;  // inverted_next is ~(the smallest key above the counted range)
};

// The digit counts of a long sample, accumulated across blocks.
struct Histogram {
  static constexpr int kPasses = 3, kBins = 2048;
  uint32_t counts[kPasses][kBins];
  Extremes extremes;
};

// Per sample: interpolates by `weight` from the top-th largest |x| to the next larger, clamped to [low, high].
struct Selection {
  static constexpr uint32_t kRun = 8, kChunk = 32768;       // elements that a thread and a block take at a time
  static constexpr uint32_t kMaxSingleBlockLength = 65536;  // longer samples need several blocks and scratch memory
  const float* x;
  float* quantiles;
  int64_t samples;
  uint32_t length, top;
  float weight, low, high;
  void* scratch;

  DDPM_INLINE uint32_t count_runs() const { return (length + kRun - 1) / kRun; }
  DDPM_INLINE uint32_t count_chunks() const { return (length + kChunk - 1) / kChunk; }
  DDPM_INLINE Histogram* get_histograms() const { return static_cast<Histogram*>(scratch); }
  DDPM_INLINE uint16_t* get_run_maxima() const { return reinterpret_cast<uint16_t*>(get_histograms() + samples); }
  int64_t get_scratch_bytes() const {
    return length > kMaxSingleBlockLength ? samples * (sizeof(Histogram) + count_runs() * sizeof(uint16_t)) : 0;
  }
};

// Each returns an error message, or an empty string on success.
std::string start(const KernelLaunch& kernel_launch, const LaunchConfig& config);
std::string start(const Selection& selection, const LaunchConfig& config);
std::string probe(int device);

}  // namespace ddpm::gpu
