// The kernels around the per-thread bodies, and their launcher.
#pragma once

#undef NDEBUG  // a bad timestep must trap in a release build too
#include <cassert>

#include "dispatch.h"

namespace ddpm::gpu {

// A device-side assertion, as in torch's indexing kernels.
__device__ inline void check_timestep(bool usable) {
  assert(usable && "ddpm_fast: the schedule has no step for this timestep");
}

// A deterministic block reduction. Thread 0 gets the total.
template <class T>
__device__ double block_sum(T value) {
  __shared__ T warps[kMaxThreads / 32];
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_down_sync(0xffffffff, value, distance);
  __syncthreads();  // thread 0 may still be reading an earlier sum
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0)
    for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value += warps[warp];
  return value;
}

// A minimum of one resident block lifts the register limit, which prevents spills. Bodies that draw would then use a
// third more registers than they need, so those that don't spill keep the default limit.
template <class Body, class Index = typename Body::Index>
__global__ void __launch_bounds__(kMaxThreads, Body::kLimitsRegisters ? 0 : 1)
    map_kernel(const __grid_constant__ Arguments<Index> a) {
  check_timestep(Body::run(a, Index(blockIdx.x) * blockDim.x + threadIdx.x));
}

template <class Body, class Index = typename Body::Index>
__global__ void __launch_bounds__(kMaxThreads, 1) sum_kernel(const __grid_constant__ Arguments<Index> a) {
  float sums[kSums] = {};
  check_timestep(Body::run(a, blockIdx.x, threadIdx.x, blockDim.x, sums));
  DDPM_UNROLL
  for (int k = 0; k < Body::kSumCount; ++k) {
    if (!a.partials.sums[k]) continue;
    const double total = block_sum(sums[k]);
    if (threadIdx.x == 0) a.partials.store(blockIdx.x, k, total);
  }
}

void add_partials(const Partials& partials, int64_t samples, cudaStream_t stream);

struct DeviceGrid {
  cudaStream_t stream;
  int threads;

  template <class Body>
  void map(const Arguments<typename Body::Index>& a) {
    if (const int64_t count = Body::count_threads(a))
      map_kernel<Body><<<unsigned((count + threads - 1) / threads), threads, 0, stream>>>(a);
  }
  template <class Body>
  void sum(const Arguments<typename Body::Index>& a) {
    sum_kernel<Body>
        <<<unsigned(a.launch.samples * a.partials.chunks), Body::get_block_size(a, threads), 0, stream>>>(a);
    if (a.partials.chunks > 1) add_partials(a.partials, a.launch.samples, stream);
  }
};

// Launches the kernel if it belongs to `Part`. The parts are compiled in parallel, from part.cu.
template <int Part>
void start_part(DeviceGrid& grid, const KernelLaunch& kernel_launch);

}  // namespace ddpm::gpu
