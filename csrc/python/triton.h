// The native side of the Triton backend. Python prepares a launch once per layout. Each later call passes only the
// addresses, scalars, timestep and Philox offset.
#pragma once

#include "backend.h"

namespace ddpm {

class TritonBackend : public Backend {
 public:
  // `prepare(**layout)` returns the function that launches: see ddpm_fast/backends/triton_backend.py.
  explicit TritonBackend(py::object prepare) : prepare_(std::move(prepare)) {}

  bool takes_row_by_value() const override { return false; }

  void launch(Job& job) override {
    const Launch& l = job.launch;
    const Signature& signature = job.signature();
    const py::bytes key = build_layout_key(job);
    auto function = py::reinterpret_borrow<py::object>(PyDict_GetItem(prepared_.ptr(), key.ptr()));
    if (!function) {
      if (prepared_.size() >= kMaxLayouts) prepared_.clear();
      prepared_[key] = function = prepare(job);
    }
    const auto addresses = [](const Operand& o) { return get_address(o.data); };
    const py::tuple scalars = build_tuple(signature.scalars, [&](int i) {
      return l.per_sample[i].data ? get_address(l.per_sample[i].data) : py::float_(l.scalars[i]);
    });
    const py::tuple sums = build_tuple(signature.sums, [&](int k) {
      return job.sums[k] ? py::reinterpret_borrow<py::object>(job.sums[k]) : py::tuple();
    });
    const py::object shared_t = job.continuous ? py::object(py::float_(job.shared_t)) : py::int_(int64_t(job.shared_t));
    invoke(function, py::int_(job.cuda_stream),
           py::make_tuple(map_inputs(job, addresses), map_outputs(job, addresses), scalars), sums,
           get_address(l.table.rows), get_address(l.t.data), shared_t, py::int_(int64_t(job.philox.seed)),
           py::int_(job.philox.offset / 4));
  }

 private:
  static constexpr size_t kMaxLayouts = 1024;
  py::object prepare_;
  py::dict prepared_;

  // An absent operand is the empty tuple, because Triton's compiler doesn't support None inside a tuple.
  static py::object get_address(const void* data) {
    return data ? py::object(py::int_(reinterpret_cast<uintptr_t>(data))) : py::tuple();
  }

  template <class Function>
  static py::tuple build_tuple(int size, Function item) {
    py::tuple items(size);
    for (int i = 0; i < size; ++i) PyTuple_SET_ITEM(items.ptr(), i, py::object(item(i)).release().ptr());
    return items;
  }

  // In the argument order of formulas.py, where the upper half is last.
  template <class Function>
  static py::tuple map_operands(const Operand* operands, int count, bool halved, Function item) {
    return build_tuple(count + halved, [&](int k) { return item(operands[k < count ? k : kUpperHalf]); });
  }
  template <class Function>
  static py::tuple map_inputs(const Job& job, Function item) {
    return map_operands(job.launch.in, job.signature().inputs, job.signature().halved >= 0, item);
  }
  template <class Function>
  static py::tuple map_outputs(const Job& job, Function item) {
    const Signature& s = job.signature();
    return map_operands(job.launch.out, s.outputs, s.halved >= 0 && s.backward, item);
  }

  // Covers every argument of `prepare`, and the properties on which Triton specializes an integer: alignment and width.
  static py::bytes build_layout_key(const Job& job) {
    const Launch& l = job.launch;
    int64_t words[32 + 6 * 2 * kSlots + 2 * kScalars], *end = words;
    const auto put = [&](auto... word) { ((*end++ = int64_t(word)), ...); };
    const auto kind = [](const void* data) {
      const uintptr_t value = reinterpret_cast<uintptr_t>(data);
      return !data ? 0 : 1 + (value % 16 == 0) + 2 * (value >> 31 == 0);
    };
    put(job.kernel, job.like.device_id, l.features, l.drawn, job.philox.stride, l.samples, l.size[0], l.size[1],
        l.size[2], l.length);
    put(job.continuous, l.table.first, l.table.count, kind(l.table.rows), kind(l.t.data), l.t.sample_stride,
        l.t.frame_stride, l.t.frames, l.t.frame_length);
    put(-0x1p31 <= job.shared_t && job.shared_t < 0x1p31);
    for (const Operand* operands : {l.in, l.out})
      for (const Operand* o = operands; o < operands + kSlots; ++o)
        if (o->data) put(kind(o->data), o->dtype, o->sample_stride, o->stride[0], o->stride[1], o->stride[2]);
    for (int i = 0; i < job.signature().scalars; ++i) put(kind(l.per_sample[i].data), l.per_sample[i].stride);
    for (const py::handle sum : job.sums) put(bool(sum));
    return py::bytes(reinterpret_cast<const char*>(words), (end - words) * sizeof *words);
  }

  py::object prepare(const Job& job) const {
    using namespace py::literals;
    const Launch& l = job.launch;
    bool dense = true;
    const auto strides = [&](const Operand& o) {
      dense &= !o.data || o.dense;
      return o.data ? py::tuple(py::make_tuple(o.sample_stride, o.stride[0], o.stride[1], o.stride[2])) : py::tuple();
    };
    // Two bits for the dtype, and one for an aligned address.
    const auto kind = [](const Operand& o) {
      return py::int_(o.dtype | (reinterpret_cast<uintptr_t>(o.data) % 16 == 0) << 2);
    };
    const py::tuple input_strides = map_inputs(job, strides), output_strides = map_outputs(job, strides);
    const py::tuple scalar_strides = build_tuple(job.signature().scalars, [&](int i) {
      return l.per_sample[i].data ? py::tuple(py::make_tuple(l.per_sample[i].stride)) : py::tuple();
    });
    return prepare_("kernel_index"_a = job.kernel, "samples"_a = l.samples, "length"_a = l.length,
                    "sizes"_a = dense || l.size[1] == 1 ? py::tuple() : py::tuple(py::make_tuple(l.size[1], l.size[2])),
                    "input_strides"_a = input_strides, "input_kinds"_a = map_inputs(job, kind),
                    "output_strides"_a = output_strides, "output_kinds"_a = map_outputs(job, kind),
                    "scalar_strides"_a = scalar_strides, "first"_a = l.table.first, "row_count"_a = l.table.count,
                    "continuous"_a = job.continuous, "t_stride"_a = l.t.sample_stride,
                    "frames"_a = l.features & kRowPerFrame
                                     ? py::tuple(py::make_tuple(l.t.frames, l.t.frame_length, l.t.frame_stride))
                                     : py::tuple(),
                    "noise_dtype"_a = l.drawn == kNoDType ? py::object(py::none()) : py::int_(int(l.drawn)),
                    "noise_stride"_a = job.philox.stride);
  }
};

}  // namespace ddpm
