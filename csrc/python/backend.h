// The backend interface. Each backend is passed through Python in a capsule, so all share one call path.
#pragma once

#include <memory>
#include <mutex>

#include "../math/signatures.h"
#include "tensor.h"

namespace ddpm {

// A validated launch, with its device, stream and generator state.
struct Job {
  Launch launch;
  int kernel;
  Tensor like;             // the first input, which sets the shape and the device
  py::handle like_object;  // its Python object, the template for allocations
  py::handle sums[kSums];  // the tensors behind launch.sums
  double shared_t;         // unused with kRowPerSample
  bool continuous;         // whether timesteps fall between the table's rows
  uintptr_t cuda_stream;
  PhiloxDraw philox;          // already reserved, if a GPU kernel draws
  TwisterState* twister;      // advanced by the backend, if a CPU kernel draws
  std::mutex* twister_mutex;  // null if `twister` is a copy

  const Signature& signature() const { return signature::All::kAll[kernel]; }
  int64_t count() const { return launch.samples * launch.length; }
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual void launch(Job& job) = 0;
  // Whether a shared timestep's row is read from `launch.row`. If not, `launch.table` is always on the device.
  virtual bool takes_row_by_value() const { return true; }
  virtual void prepare_allocation(int64_t /*bytes*/) {}

  static py::capsule wrap(std::unique_ptr<Backend> backend) {
    return py::capsule(backend.release(), kCapsule, [](void* self) { delete static_cast<Backend*>(self); });
  }
  static Backend& unwrap(const py::capsule& capsule) {
    void* backend = PyCapsule_GetPointer(capsule.ptr(), kCapsule);
    if (!backend) throw py::error_already_set();
    return *static_cast<Backend*>(backend);
  }

 private:
  // Versioned, so that a stale module fails to load. Increment it when `Job` or the signatures change.
  static constexpr const char* kCapsule = "ddpm_fast.Backend.2";
};

}  // namespace ddpm
