// The output of torch.randn on a GPU with `threads` resident threads, computed on the host with cuRAND's headers.
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <initializer_list>

#define QUALIFIERS static inline
#include <curand_kernel.h>

extern "C" void randn(float* out, int64_t count, uint64_t seed, uint64_t offset, int64_t threads) {
  for (int64_t thread = 0; thread < threads; ++thread) {
    curandStatePhilox4_32_10_t state;
    curand_init(seed, thread, offset, &state);
    for (int64_t i = thread; i < count;) {
      const float4 z = curand_normal4(&state);
      for (const float value : {z.x, z.y, z.z, z.w}) {
        if (i < count) out[i] = value;
        i += threads;
      }
    }
  }
}
