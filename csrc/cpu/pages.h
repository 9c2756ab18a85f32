// Reduces page faults on outputs. On newly mapped memory they cost several times the kernel.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "../launch.h"

namespace ddpm::cpu {

constexpr int64_t kMmapThreshold = 32 << 20;  // glibc's DEFAULT_MMAP_THRESHOLD_MAX

// glibc trims its heap when the free top exceeds twice the largest block freed so far. Outputs that are freed together
// exceed that threshold, so the next call faults them in again. Freeing one larger, untouched block raises the
// threshold, as any temporary tensor would. No malloc option is changed.
inline void raise_trim_threshold([[maybe_unused]] int64_t bytes) {
#ifdef __GLIBC__
  static int64_t largest = 128 << 10;  // guarded by the GIL
  bytes = std::min(2 * bytes, kMmapThreshold - (64 << 10));
  if (bytes <= largest) return;
  void* volatile block = std::malloc(largest = bytes);
  std::free(block);
#endif
}

// An output above kMmapThreshold is newly mapped on each call, so request 2 MB pages for it.
inline void prefer_huge_pages([[maybe_unused]] const Launch& launch) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePageSize = 2 << 20;
  for (const Operand& out : launch.out) {
    const int64_t bytes = launch.samples * launch.length * get_element_size(out.dtype);
    if (!out.data || bytes < kMmapThreshold) continue;
    const uintptr_t start = reinterpret_cast<uintptr_t>(out.data);
    const uintptr_t begin = (start + kHugePageSize - 1) & -kHugePageSize, end = (start + bytes) & -kHugePageSize;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace ddpm::cpu
