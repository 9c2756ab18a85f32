// ddpm_fast._cuda: the CUDA backend, for the call path in ddpm_fast._native.
#include "../python/backend.h"
#include "entry.h"

namespace ddpm::gpu {
namespace {

void throw_on_error(const std::string& error) {
  if (!error.empty()) throw std::runtime_error("CUDA error: " + error);
}

class CudaBackend : public Backend {
 public:
  CudaBackend(int threads, py::object new_scratch) : threads_(threads), new_scratch_(std::move(new_scratch)) {
    require(0 < threads && threads <= kMaxThreads && threads % 32 == 0, "threads must be a multiple of 32, up to 256");
  }

  void launch(Job& job) override {
    const Launch& launch = job.launch;
    require(launch.drawn == kNoDType || job.philox.stride > 0, "the noise has not been reserved");
    const int64_t chunks = job.signature().sums ? count_chunks(launch.length) : 0;
    require(launch.samples * chunks <= INT32_MAX, "a reduction supports at most 2^31 - 1 chunks");
    const py::object scratch =
        chunks > 1 ? invoke(new_scratch_, job.like_object, py::int_(kSums * launch.samples * chunks)) : py::object();
    double* partials = scratch ? reinterpret_cast<double*>(view(scratch).start()) : nullptr;
    throw_on_error(
        start(KernelLaunch{job.kernel, launch, job.philox, partials}, {job.like.device_id, job.cuda_stream, threads_}));
  }

 private:
  int threads_;
  py::object new_scratch_;  // (like, count) -> `count` float64 values on like's device
};

void select_abs_quantile(py::handle x_object, py::handle out, int64_t top, float weight, float low, float high,
                         uintptr_t stream, py::handle new_scratch) {
  const Tensor x = view(x_object), quantiles = view(out);
  require(x.dtype() == kFloat32 && x.ndim > 0 && x.is_contiguous() && 0 < top && top <= x.count(1) &&
              x.count(1) <= INT32_MAX && 0 < x.shape[0] && x.shape[0] <= INT32_MAX,
          "x must be a contiguous float32 batch, with 0 < top <= sample length");
  require(quantiles.dtype() == kFloat32 && quantiles.is_on_same_device(x) && quantiles.is_contiguous() &&
              quantiles.count() == x.shape[0],
          "out must be contiguous float32 on x's device, with one element per sample");
  Selection selection{reinterpret_cast<const float*>(x.start()),
                      reinterpret_cast<float*>(quantiles.start()),
                      x.shape[0],
                      uint32_t(x.count(1)),
                      uint32_t(top),
                      weight,
                      low,
                      high,
                      nullptr};
  py::object scratch;
  if (const int64_t bytes = selection.get_scratch_bytes())
    selection.scratch = view(scratch = invoke(new_scratch, x_object, py::int_(bytes / sizeof(double) + 1))).start();
  throw_on_error(start(selection, {x.device_id, stream, 0}));
}

}  // namespace
}  // namespace ddpm::gpu

PYBIND11_MODULE(_cuda, m) {
  using namespace ddpm;
  using namespace py::literals;
  m.attr("architectures") = DDPM_ARCHITECTURES;
  m.attr("toolkit") = DDPM_TOOLKIT;
  m.def("probe", gpu::probe).def("select_abs_quantile", gpu::select_abs_quantile);
  m.def(
      "make_backend",
      [](int threads, py::object new_scratch) {
        return Backend::wrap(std::make_unique<gpu::CudaBackend>(threads, new_scratch));
      },
      "threads"_a, "new_scratch"_a);
}
