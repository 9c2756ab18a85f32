// Replaces kernels.cu: runs each CUDA kernel's per-thread body on the host, over the whole grid.
#include <cstring>
#include <stdexcept>

#include "cuda/dispatch.h"
#include "cuda/select.h"

namespace ddpm::gpu {

void check_timestep(bool usable) {
  if (!usable) throw std::out_of_range("the kernel trapped on a timestep");
}

// Threads may run in any order between barriers, so the order is reversed each time.
struct HostBlock {
  int threads;
  bool* backwards;

  template <class Function>
  void for_each_thread(Function function) const {
    *backwards = !*backwards;
    for (int i = 0; i < threads; ++i) function(*backwards ? threads - 1 - i : i);
  }
};

struct HostGrid {
  int threads;

  template <class Body>
  void map(const Arguments<typename Body::Index>& a) {
    // Whole blocks, as on the device, in reverse order to expose dependencies between threads.
    for (int64_t thread = (Body::count_threads(a) + threads - 1) / threads * threads; thread--;)
      check_timestep(Body::run(a, typename Body::Index(thread)));
  }

  template <class Body>
  void sum(const Arguments<typename Body::Index>& a) {
    const Partials& partials = a.partials;
    const int size = Body::get_block_size(a, threads);
    for (int64_t block = 0; block < a.launch.samples * partials.chunks; ++block) {
      double totals[2] = {};
      for (int thread = 0; thread < size; ++thread) {
        float sums[2] = {};
        check_timestep(Body::run(a, uint32_t(block), thread, size, sums));
        totals[0] += sums[0], totals[1] += sums[1];
      }
      for (int k = 0; k < Body::kSumCount; ++k)
        if (partials.sums[k]) partials.store(block, k, totals[k]);
    }
    for (int64_t sample = 0; partials.chunks > 1 && sample < a.launch.samples; ++sample)
      for (int k = 0; k < 2; ++k) {
        if (!partials.sums[k]) continue;
        double total = 0;
        for (int thread = 0; thread < 32; ++thread) total += partials.add(sample, k, thread, 32);
        partials.sums[k][sample] = float(total);
      }
  }

  void fill_zero(void* data, size_t bytes) { std::memset(data, 0, bytes); }

  template <class Body>
  void launch_blocks(const Selection& selection, int64_t count, int size) {
    while (count--) {
      SharedStorage storage;
      std::memset(&storage, 0xa5, sizeof storage);  // shared memory is uninitialized
      bool backwards = count % 2;
      Body::run(selection, HostBlock{size, &backwards}, storage, uint32_t(count));
    }
  }
};

std::string start(const KernelLaunch& kernel_launch, const LaunchConfig& config) {
  HostGrid grid{config.threads};
  dispatch_kernel(kernel_launch.kernel,
                  [&](auto op) { BodyDispatcher<decltype(op), HostGrid>(grid, kernel_launch).start(); });
  return "";
}

std::string start(const Selection& selection, const LaunchConfig& config) {
  HostGrid grid{config.threads};
  launch_selection(grid, selection);
  return "";
}

std::string probe(int) { return ""; }

}  // namespace ddpm::gpu
