// The entry points, and the kernels that aren't elementwise. part.cu has the rest.
#include <utility>

#include "grid.cuh"
#include "select.h"

namespace ddpm::gpu {

__global__ void __launch_bounds__(kMaxThreads) partials_kernel(const Partials partials) {
  DDPM_UNROLL
  for (int k = 0; k < kSums; ++k) {
    if (!partials.sums[k]) continue;
    const double total = block_sum(partials.add(blockIdx.x, k, threadIdx.x, blockDim.x));
    if (threadIdx.x == 0) partials.sums[k][blockIdx.x] = float(total);
  }
}

void add_partials(const Partials& partials, int64_t samples, cudaStream_t stream) {
  const int threads = partials.chunks > 64 ? kMaxThreads : 32;
  partials_kernel<<<unsigned(samples), threads, 0, stream>>>(partials);
}

struct DeviceBlock {
  int threads;

  template <class Function>
  DDPM_INLINE void for_each_thread(Function function) const {
    DDPM_DEVICE_OR_HOST((function(threadIdx.x), __syncthreads()), );
  }
};

template <class Body>
__global__ void __launch_bounds__(kMaxSelectThreads) select_kernel(const __grid_constant__ Selection selection) {
  __shared__ SharedStorage storage;
  Body::run(selection, DeviceBlock{int(blockDim.x)}, storage, blockIdx.x);
}

struct SelectGrid {
  cudaStream_t stream;

  void fill_zero(void* data, size_t bytes) { cudaMemsetAsync(data, 0, bytes, stream); }
  template <class Body>
  void launch_blocks(const Selection& selection, int64_t count, int threads) {
    select_kernel<Body><<<unsigned(count), threads, 0, stream>>>(selection);
  }
};

static std::string describe_status(cudaError_t status) {
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

// The statically linked runtime tracks its own current device until a context is bound.
static cudaError_t set_device(int device) {
  int current = -1;
  const cudaError_t status = cudaGetDevice(&current);
  return status == cudaSuccess && current != device ? cudaSetDevice(device) : status;
}

template <int... Part>
static void start_parts(DeviceGrid grid, const KernelLaunch& kernel_launch, std::integer_sequence<int, Part...>) {
  (start_part<Part>(grid, kernel_launch), ...);
}

std::string start(const KernelLaunch& kernel_launch, const LaunchConfig& config) {
  if (set_device(config.device) == cudaSuccess)
    start_parts({reinterpret_cast<cudaStream_t>(config.stream), config.threads}, kernel_launch,
                std::make_integer_sequence<int, DDPM_PARTS>{});
  return describe_status(cudaGetLastError());
}

std::string start(const Selection& selection, const LaunchConfig& config) {
  SelectGrid grid{reinterpret_cast<cudaStream_t>(config.stream)};
  if (set_device(config.device) == cudaSuccess) launch_selection(grid, selection);
  return describe_status(cudaGetLastError());
}

// Fails where the driver is too old, or the module has no code for this GPU.
std::string probe(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = set_device(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, partials_kernel);
  cudaGetLastError();
  return describe_status(status);
}

}  // namespace ddpm::gpu
