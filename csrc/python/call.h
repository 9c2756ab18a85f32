// One kernel call: validate the arguments, allocate the outputs, reserve the noise, launch.
//
// In Python this would cost several times the kernel on a typical latent. For invalid or unsupported arguments it
// returns None without side effects, and ddpm_fast/engine/dispatch.py raises the error or takes a slower path.
#pragma once

#include "../cpu/backend.h"
#include "layout.h"
#include "launcher.h"
#include "timesteps.h"

namespace ddpm {

// The fields of `Call` in ddpm_fast/backends/signatures.py.
struct Arguments {
  py::handle kernel, inputs, table, t, scalars, outputs, learned, draw;
};

// A saved generator state, from which a kernel can draw the same noise later or repeatedly. Python holds it as bytes.
template <class State>
struct Reservation {
  int64_t count;
  DType dtype;
  State state;
};

class Call {
 public:
  explicit Call(const Arguments& arguments)
      : arguments_(arguments),
        job_(make_job(arguments.kernel)),
        launch_(job_.launch),
        signature_(job_.signature()),
        learned_(arguments.learned.ptr() == Py_True),
        layout_(job_),
        timesteps_(job_) {}

  // Returns the tuple of outputs and sums, or None. If `launcher` is null, it is looked up in the registry and the call
  // supports autograd.
  py::object run(std::shared_ptr<Launcher> launcher) {
    const bool is_user_call = !launcher;
    tracks_gradients_ = is_user_call && is_true(invoke(bindings.is_grad_enabled));
    if (!read_inputs() || (is_user_call && !(launcher = launcher_registry.find(job_.like, promoted_dtype_))))
      return py::none();
    if (!read_scalars() || !read_outputs() || !read_draw(*launcher, is_user_call)) return py::none();
    select_stream(*launcher);
    if (signature_.row_width) {
      if (is_user_call && !py::type::handle_of(arguments_.table).is(bindings.table_type)) return py::none();
      if (!timesteps_.read(arguments_.table, arguments_.t, launcher->backend->takes_row_by_value())) return py::none();
    }
    if (needs_gradient_) {
      const Arguments& a = arguments_;
      return invoke(bindings.differentiate, a.kernel, a.inputs, a.table, a.t, a.scalars, a.outputs, a.learned, a.draw);
    }
    const py::tuple results = allocate(*launcher->backend);
    if (!layout_.finish()) return py::none();

    // Side effects start here.
    if (launch_.drawn != kNoDType) acquire_noise(*launcher);
    const bool has_results = std::any_of(std::begin(requests_), std::end(requests_),
                                         [](OutputRequest request) { return request.dtype != kNoDType; });
    if (launch_.samples > 0 && (has_results || job_.twister)) launcher->backend->launch(job_);
    for (int k = 0; k < signature_.outputs; ++k)  // so that autograd detects the in-place write
      if (requests_[k].destination) invoke(bindings.increment_version, py::make_tuple(requests_[k].destination));
    return results;
  }

 private:
  struct OutputRequest {
    DType dtype = kNoDType;  // kNoDType if not requested
    py::handle destination;  // the caller's `out` tensor, if any
  };

  DeviceGuard device_guard_;
  const Arguments& arguments_;
  Job job_;
  Launch& launch_;
  const Signature& signature_;
  const bool learned_;
  LayoutPlanner layout_;
  TimestepReader timesteps_;
  DType promoted_dtype_ = kNoDType;
  bool tracks_gradients_ = false, needs_gradient_ = false, launcher_draws_ = false;
  OutputRequest requests_[kSlots + kSums];
  std::shared_ptr<Launcher> noise_launcher_;  // set if the noise's dtype differs from the call's
  py::object noise_;                          // set if torch drew the noise
  Reservation<TwisterState> reservation_;

  static Job make_job(py::handle kernel) {
    Job job{};
    job.kernel = int(PyLong_AsLong(get_attribute(kernel, DDPM_NAME("index")).ptr()));
    require(0 <= job.kernel && job.kernel < signature::All::kCount, "kernel.index is out of range");
    job.launch.drawn = kNoDType;
    return job;
  }

  bool is_halved(int slot) const { return learned_ && slot == signature_.halved; }

  bool matches_template(const Tensor& tensor, bool halved) const {
    return tensor.is_on_same_device(job_.like) && tensor.has_shape_of(job_.like, halved ? 2 : 1);
  }

  bool read_inputs() {
    const SequenceView operands(arguments_.inputs);
    require(operands.size <= signature_.inputs && (!learned_ || signature_.halved >= 0),
            "inputs or learned doesn't match the kernel's signature");
    for (int slot = 0; slot < operands.size; ++slot) {
      if (operands[slot].is_none()) continue;
      Tensor tensor;
      if (!view_floats(operands[slot], tensor) || tensor.ndim == 0) return false;
      if (!job_.like_object) job_.like = tensor, job_.like_object = operands[slot], promoted_dtype_ = tensor.dtype();
      if (!matches_template(tensor, is_halved(slot))) return false;
      if (tensor.dtype() != promoted_dtype_) promoted_dtype_ = kFloat32;
      needs_gradient_ = needs_gradient_ || (tracks_gradients_ && requires_grad(operands[slot]));
      layout_.add(tensor, false, slot, is_halved(slot));
    }
    if (!job_.like_object) return false;
    launch_.samples = job_.like.shape[0], launch_.length = job_.like.count(1);
    return true;
  }

  bool read_scalars() {
    const SequenceView scalars(arguments_.scalars);
    require(scalars.size == signature_.scalars, "len(scalars) doesn't match the kernel's signature");
    for (int i = 0; i < scalars.size; ++i) {
      if (PyFloat_Check(scalars[i].ptr()) || PyLong_Check(scalars[i].ptr())) {
        launch_.scalars[i] = float(PyFloat_AsDouble(scalars[i].ptr()));
        continue;
      }
      Tensor values;
      if (!(signature_.varying >> i & 1) || !view_floats(scalars[i], values) || values.dtype() != kFloat32 ||
          !values.is_on_same_device(job_.like) || values.ndim != 1 || values.shape[0] != launch_.samples ||
          (tracks_gradients_ && requires_grad(scalars[i])))
        return false;
      launch_.per_sample[i] = {reinterpret_cast<const float*>(values.start()), values.strides[0]};
      launch_.features |= kScalarsPerSample;
    }
    return true;
  }

  // Each entry is False, True for the dtype that the inputs promote to, a dtype, or a tensor to write into.
  bool read_outputs() {
    const SequenceView entries(arguments_.outputs);
    require(entries.size == signature_.outputs + signature_.sums, "len(outputs) doesn't match the kernel's signature");
    for (int k = 0; k < entries.size; ++k) {
      const py::handle entry = entries[k];
      if (entry.ptr() == Py_False) continue;
      if ((requests_[k].dtype = entry.ptr() == Py_True ? promoted_dtype_ : from_torch_dtype(entry)) != kNoDType)
        continue;
      Tensor out;
      if (k >= signature_.outputs || signature_.backward || needs_gradient_ || !view_floats(entry, out) ||
          !matches_template(out, false) || out.may_overlap_itself() || (tracks_gradients_ && requires_grad(entry)) ||
          (call_predicate(entry, DDPM_NAME("is_inference")) && !is_true(invoke(bindings.is_inference_mode_enabled))))
        return false;
      requests_[k] = {out.dtype(), entry};
    }
    return true;
  }

  bool read_draw(const Launcher& launcher, bool is_user_call) {
    if (!arguments_.draw.is_none()) {
      const SequenceView draw(arguments_.draw);
      require(draw.size == 2 && signature_.noise >= 0 && !(launch_.features & inputs(signature_.noise)),
              "draw must be (source, dtype), for a kernel whose noise input is absent");
      launch_.drawn = draw[1].is_none() ? promoted_dtype_ : from_torch_dtype(draw[1]);
      if (launch_.drawn == kNoDType) return false;
      launch_.features |= inputs(signature_.noise);
      // The noise self-test is per dtype, so use that dtype's launcher.
      const auto noise_launcher =
          launch_.drawn == promoted_dtype_ ? nullptr : launcher_registry.find(job_.like, launch_.drawn);
      if (launch_.drawn != promoted_dtype_ && !noise_launcher && is_user_call) return false;
      noise_launcher_ = noise_launcher;
      launcher_draws_ =
          launch_.drawn == promoted_dtype_ || (noise_launcher && noise_launcher->backend == launcher.backend);
    }
    return (launch_.features & signature_.required) == signature_.required;
  }

  // Makes the data's GPU current for the rest of the call, and reads its current stream.
  void select_stream(const Launcher& launcher) {
    if (launcher.current_device.is_none()) return;
    const py::int_ device(job_.like.device_id);
    if (PyLong_AsLong(invoke(launcher.current_device).ptr()) != job_.like.device_id) device_guard_.enter(device);
    job_.cuda_stream = reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(invoke(launcher.current_stream, device).ptr()));
  }

  // Outputs are laid out like the first input, and a gradient like its own input.
  py::tuple allocate(Backend& backend) {
    const SequenceView inputs(arguments_.inputs);
    int64_t bytes = 0;
    for (int k = 0; k < signature_.outputs; ++k)
      if (requests_[k].dtype != kNoDType && !requests_[k].destination)
        bytes += job_.count() * get_element_size(requests_[k].dtype);
    backend.prepare_allocation(bytes);
    py::tuple results(signature_.outputs + signature_.sums);
    for (int k = 0; k < signature_.outputs + signature_.sums; ++k) {
      py::object result;
      if (requests_[k].dtype == kNoDType) {
        result = py::none();
      } else if (const int sum = k - signature_.outputs; sum >= 0) {
        job_.sums[sum] = result = allocate_floats(job_.like_object, job_.like.dtype(), launch_.samples);
        launch_.sums[sum] = reinterpret_cast<float*>(view(result).start());
      } else {
        const bool has_own_layout = signature_.backward && k < inputs.size && !inputs[k].is_none();
        result = requests_[k].destination ? py::reinterpret_borrow<py::object>(requests_[k].destination)
                 : has_own_layout         ? empty_like(inputs[k], launch_.in[k].dtype, requests_[k].dtype)
                                          : empty_like(job_.like_object, job_.like.dtype(), requests_[k].dtype);
        layout_.add(view(result), true, k, has_own_layout && is_halved(k));
      }
      PyTuple_SET_ITEM(results.ptr(), k, result.release().ptr());
    }
    return results;
  }

  template <class State>
  void read_reservation(py::handle bytes, Reservation<State>& reservation) const {
    require(PyBytes_GET_SIZE(bytes.ptr()) == sizeof reservation, "the noise was reserved on another device");
    std::memcpy(&reservation, PyBytes_AS_STRING(bytes.ptr()), sizeof reservation);
    require(reservation.count == job_.count() && reservation.dtype == launch_.drawn,
            "the noise was reserved for a different element count or dtype");
  }

  void acquire_noise(const Launcher& call_launcher) {
    const Launcher& launcher = noise_launcher_ ? *noise_launcher_ : call_launcher;
    const py::handle source = SequenceView(arguments_.draw)[0];
    const bool reserved = PyBytes_Check(source.ptr());
    Generator* generator =
        launcher_draws_ && !reserved ? launcher.find_generator(source, job_.count(), launch_.drawn) : nullptr;
    if (generator && launcher.resident_blocks) {
      job_.philox = reserve_philox(*generator, job_.count(), launcher.resident_blocks);
    } else if (generator) {
      job_.twister = &generator->twister, job_.twister_mutex = &generator->mutex;
    } else if (Reservation<PhiloxDraw> philox; reserved && call_launcher.resident_blocks) {
      read_reservation(source, philox);
      job_.philox = philox.state;
    } else if (reserved) {
      read_reservation(source, reservation_);
      job_.twister = &reservation_.state;
    } else {
      const Tensor noise =
          view(noise_ = invoke(bindings.draw, job_.like_object, to_torch_dtype(launch_.drawn), source));
      require(
          matches_template(noise, false) && noise.is_contiguous() && noise.dtype() != kNoDType && noise.has_memory(),
          "torch.randn returned noise whose shape, device or layout doesn't match the input");
      layout_.replace_drawn(noise);
    }
  }
};

// Advances a generator by `count` values and returns a reservation for them. None if torch must draw them.
inline py::object reserve(const Launcher& launcher, py::handle requested, int64_t count, py::handle dtype_object) {
  const DType dtype = from_torch_dtype(dtype_object);
  Generator* generator = dtype == kNoDType ? nullptr : launcher.find_generator(requested, count, dtype);
  if (!generator) return py::none();
  const auto as_bytes = [](const auto& reservation) {
    return py::bytes(reinterpret_cast<const char*>(&reservation), sizeof reservation);
  };
  if (launcher.resident_blocks)
    return as_bytes(Reservation<PhiloxDraw>{count, dtype, reserve_philox(*generator, count, launcher.resident_blocks)});
  return as_bytes(Reservation<TwisterState>{count, dtype, cpu::reserve(*generator, count, dtype)});
}

}  // namespace ddpm
