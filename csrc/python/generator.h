// Direct access to the state of torch's generators.
//
// torch draws under a generator's mutex, and offers Python no way to hold it: between `get_state` and `set_state`
// another thread's draw would be lost, and its noise repeated. This code therefore locks the mutex through
// `Generator._cdata`. These structs mirror c10/core/GeneratorImpl.h, ATen/CPUGeneratorImpl.h and
// ATen/cuda/CUDAGeneratorImpl.h. `has_known_layout` checks them before any is written; if it fails, torch draws.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <optional>

#include "tensor.h"

namespace ddpm {

struct IntrusivePtrTarget {  // c10::intrusive_ptr_target
  const void* vtable;
  uint64_t references;
};

struct PhiloxState {  // at::CUDAGeneratorState
  IntrusivePtrTarget header;
  uint64_t seed, offset;
};

struct Generator {
  static constexpr int8_t kCpu = 0, kCuda = 1;
  IntrusivePtrTarget header;
  std::mutex mutex;
  int8_t device_type, device_index;
  uint64_t dispatch_keys;
  void* python_object;
  union {
    TwisterState twister;
    PhiloxState* philox;
  };

  static Generator& from_python(py::handle object) {
    void* address = PyLong_AsVoidPtr(get_attribute(object, DDPM_NAME("_cdata")).ptr());
    if (!address) throw py::error_already_set();
    return *static_cast<Generator*>(address);
  }
};

// Copies through a pipe, so that an invalid address causes an error instead of a segmentation fault.
template <class T>
bool try_copy(const T* from, T& to) {
  int pipe_fds[2];
  if (pipe(pipe_fds) != 0) return false;
  const bool copied =
      ::write(pipe_fds[1], from, sizeof to) == sizeof to && ::read(pipe_fds[0], &to, sizeof to) == sizeof to;
  close(pipe_fds[0]), close(pipe_fds[1]);
  return copied;
}

// Requires a freshly seeded generator that no other thread uses. A CUDA generator must be at `offset`.
inline bool has_known_layout(py::handle object, uint64_t seed, std::optional<uint64_t> offset) {
  const Generator& generator = Generator::from_python(object);
  static const std::mutex unlocked;
  if (std::memcmp(&generator.mutex, &unlocked, sizeof unlocked) != 0 ||
      generator.device_type != (offset ? Generator::kCuda : Generator::kCpu))
    return false;
  if (PhiloxState state; offset)
    return try_copy(generator.philox, state) && state.seed == seed && state.offset == *offset;
  TwisterState state;
  return try_copy(&generator.twister, state) && state.seed == seed && state.left == 1 && state.next == 0 &&
         state.words[0] == uint32_t(seed);
}

// Locks `mutex`, if not null. Releases the GIL for long-running work, and before blocking on the mutex. The mutex is
// unlocked before the GIL is reacquired, since the GIL's holder may be waiting for it.
class GeneratorLock {
 public:
  GeneratorLock(std::mutex* mutex, bool is_long_running) {
    if (mutex) lock_ = std::unique_lock(*mutex, std::defer_lock);
    if (!is_long_running && (!mutex || lock_.try_lock())) return;
    released_.emplace();
    if (mutex) lock_.lock();
  }

 private:
  std::optional<py::gil_scoped_release> released_;
  std::unique_lock<std::mutex> lock_;
};

// Follows `calc_execution_policy` in ATen/native/cuda/DistributionTemplates.h.
inline PhiloxDraw reserve_philox(Generator& generator, int64_t count, int64_t resident_blocks) {
  constexpr int64_t kBlock = 256, kLanes = 4;
  const int64_t stride = kBlock * std::min((count + kBlock - 1) / kBlock, resident_blocks);
  const GeneratorLock lock(&generator.mutex, false);
  const PhiloxDraw draw{generator.philox->seed, generator.philox->offset, stride};
  generator.philox->offset += kLanes * ((count + kLanes * stride - 1) / (kLanes * stride));
  return draw;
}

}  // namespace ddpm
