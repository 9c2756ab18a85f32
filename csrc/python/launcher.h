// A backend bound to one device, and the registry of launchers that have passed the self-test.
#pragma once

#include <vector>

#include "backend.h"
#include "generator.h"

namespace ddpm {

struct Launcher {
  py::capsule capsule;
  Backend* backend;
  py::object generator;     // the device's default; None if the kernels can't draw torch's noise
  int64_t resident_blocks;  // 256-thread blocks, which set torch's Philox stride; zero on the CPU
  py::object current_device, current_stream, is_capturing;  // torch.cuda's, or None

  // The generator to draw from in the kernel, or null to leave the draw to torch.
  Generator* find_generator(py::handle requested, int64_t count, DType dtype) const {
    if (generator.is_none()) return nullptr;
    // torch uses a different algorithm for fewer than 16 values on the CPU, and splits GPU draws of 2^31 bytes or more.
    // During graph capture, the offset is in device memory.
    if (resident_blocks ? count == 0 || count * get_element_size(dtype) >= int64_t(1) << 31 : count < 16)
      return nullptr;
    if (!is_capturing.is_none() && is_true(invoke(is_capturing))) return nullptr;
    Generator& default_generator = Generator::from_python(generator);
    if (requested.is_none()) return &default_generator;
    if (!py::type::handle_of(requested).is(py::type::handle_of(generator))) return nullptr;
    Generator& custom = Generator::from_python(requested);
    return custom.header.vtable == default_generator.header.vtable ? &custom : nullptr;
  }
};

// Holds shared pointers, so that a running call survives `clear` in another thread.
class LauncherRegistry {
 public:
  std::shared_ptr<Launcher> find(const Tensor& like, DType dtype) const {
    for (const Entry& entry : entries_)
      if (entry.device_type == like.device_type && entry.device_id == like.device_id && entry.dtype == dtype)
        return entry.launcher;
    return nullptr;
  }
  void add(py::handle example, std::shared_ptr<Launcher> launcher) {
    const Tensor like = view(example);
    entries_.insert(entries_.begin(), {like.device_type, like.device_id, like.dtype(), std::move(launcher)});
  }
  void clear() { std::vector<Entry>().swap(entries_); }

 private:
  struct Entry {
    int32_t device_type, device_id;
    DType dtype;
    std::shared_ptr<Launcher> launcher;
  };
  std::vector<Entry> entries_;
};

inline LauncherRegistry& launcher_registry =
    *new LauncherRegistry;  // leaked: static destructors run after Python exits

}  // namespace ddpm
