// Reads a call's table and timesteps into its job. Host timesteps are validated here, and device timesteps by an
// assertion in the kernel.
#pragma once

#include <cstring>

#include "backend.h"
#include "torch.h"

namespace ddpm {

class TimestepReader {
 public:
  explicit TimestepReader(Job& job) : job_(job), launch_(job.launch), width_(job.signature().row_width) {}

  // False if the table or `t` is invalid or unsupported.
  bool read(py::handle table, py::handle t, bool row_by_value) {
    launch_.table.first = PyLong_AsLongLong(get_attribute(table, DDPM_NAME("first")).ptr());
    job_.continuous = is_true(get_attribute(table, DDPM_NAME("continuous")));
    rows_ = get_attribute(table, DDPM_NAME("host_rows"));
    const bool on_host = !rows_.is_none(), data_on_host = job_.like.device_type == Tensor::kCpu;
    if (on_host && !read_rows(Tensor::kCpu)) return false;

    Tensor values;
    if (!is_base_tensor(t)) {
      if (!on_host || !read_number(t)) return false;
    } else if (!view_base_tensor(t, values) || !read_layout(values) ||
               (job_.continuous && (requires_grad(t) || call_predicate(t, DDPM_NAME("is_neg"))))) {
      return false;
    } else if (values.device_type != Tensor::kCpu) {
      if (!values.is_on_same_device(job_.like)) return false;
    } else if (!on_host) {
      return false;
    } else if (values.count() == 1) {
      const Timesteps single = launch_.t;
      launch_.t = {}, launch_.features &= ~(kRowPerSample | kRowInterpolated);
      if (!(job_.continuous ? set_shared_timestep(double(single.at<float>(0, 0)))
                            : set_shared_timestep(single.at<int64_t>(0, 0))))
        return false;
    } else {
      if (!are_timesteps_valid(is_true(get_attribute(table, DDPM_NAME("all_usable"))))) return false;
      if (!data_on_host && !read_layout(view(device_timesteps_ = invoke(bindings.move_timesteps, t, job_.like_object))))
        return false;
    }

    if (data_on_host || (row_by_value && !(launch_.features & kRowPerSample))) return on_host;
    rows_ =
        steal_or_throw(PyObject_CallMethodOneArg(table.ptr(), DDPM_NAME("get_kernel_rows"), job_.like_object.ptr()));
    return read_rows(job_.like.device_type);
  }

 private:
  Job& job_;
  Launch& launch_;
  const int width_;
  py::object rows_, device_timesteps_;  // kept alive until the launch

  bool read_rows(int32_t device_type) {
    Tensor rows;
    if (!view_base_tensor(rows_, rows) || rows.device_type != device_type || rows.dtype() != kFloat32 ||
        rows.ndim != 2 || rows.shape[0] < 1 + job_.continuous || rows.shape[1] != width_ || !rows.is_contiguous() ||
        reinterpret_cast<uintptr_t>(rows.start()) % alignof(Row) != 0)
      return false;
    launch_.table.rows = reinterpret_cast<const float*>(rows.start()), launch_.table.count = rows.shape[0];
    return true;
  }

  bool read_number(py::handle t) {
    if (job_.continuous && PyFloat_Check(t.ptr())) return set_shared_timestep(PyFloat_AS_DOUBLE(t.ptr()));
    if (PyBool_Check(t.ptr()) || !PyIndex_Check(t.ptr()) ||
        PyObject_TypeCheck(t.ptr(), reinterpret_cast<PyTypeObject*>(bindings.tensor_type.ptr())))
      return false;
    const int64_t index = PyLong_AsLongLong(t.ptr());
    if (index == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
    return job_.continuous ? set_shared_timestep(double(index)) : set_shared_timestep(index);
  }

  bool set_shared_timestep(int64_t t) {
    const float* row = launch_.table.find_row(t, width_);
    if (row) std::memcpy(launch_.row, row, width_ * sizeof(float));
    job_.shared_t = double(t);
    return row;
  }

  bool set_shared_timestep(double t) {
    double fraction;
    const float* before = launch_.table.find_row_before(t, width_, fraction);
    for (int i = 0; before && i < width_; ++i)
      launch_.row[i] = float(before[i] + fraction * (double(before[width_ + i]) - before[i]));
    job_.shared_t = t;
    return before;
  }

  // t's dimensions align with the data's leading dimensions. Those that vary within a sample must be adjacent.
  bool read_layout(const Tensor& t) {
    const Tensor& like = job_.like;
    if (!(job_.continuous ? t.is(Tensor::kFloat, 32) : t.is(Tensor::kInt, 64)) || t.ndim > like.ndim) return false;
    Timesteps& layout = launch_.t = {t.start(), 0, 0, 1, 0};
    for (int d = 0; d < t.ndim; ++d) {
      if (t.shape[d] == 1) continue;
      if (t.shape[d] != like.shape[d]) return false;
      if (d == 0) {
        layout.sample_stride = t.strides[0];
        continue;
      }
      if (layout.frames != 1 &&
          (layout.frame_length != like.count(d) || layout.frame_stride != t.shape[d] * t.strides[d]))
        return false;
      layout.frames *= t.shape[d], layout.frame_stride = t.strides[d], layout.frame_length = like.count(d + 1);
    }
    launch_.features |=
        kRowPerSample | (layout.frames != 1 ? kRowPerFrame : 0) | (job_.continuous ? kRowInterpolated : 0);
    return true;
  }

  bool are_timesteps_valid(bool all_rows_valid) const {
    const Timesteps& t = launch_.t;
    const Table& table = launch_.table;
    const int64_t samples = t.sample_stride ? launch_.samples : std::min<int64_t>(launch_.samples, 1);
    if (all_rows_valid && !job_.continuous && t.sample_stride == t.frames && (t.frames == 1 || t.frame_stride == 1)) {
      const uint64_t* values = static_cast<const uint64_t*>(t.data);
      const uint64_t first = table.first, last = first + table.count - 1;
      uint64_t signs = 0;  // a branch-free range check, which vectorizes
      for (int64_t i = 0; i < samples * t.frames; ++i) signs |= (values[i] - first) | (last - values[i]);
      return signs >> 63 == 0;
    }
    float fraction;
    for (int64_t sample = 0; sample < samples; ++sample)
      for (int64_t frame = 0; frame < t.frames; ++frame)
        if (!(job_.continuous ? table.find_row_before(t.at<float>(sample, frame), width_, fraction)
                              : table.find_row(t.at<int64_t>(sample, frame), width_)))
          return false;
    return true;
  }
};

}  // namespace ddpm
