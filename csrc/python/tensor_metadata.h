// The memory that holds a tensor's metadata, read in place.
//
// Asking torch for a tensor's address, layout and `requires_grad` takes over 0.1 microseconds, and SDXL has 1,680
// tensors. Comparing their bytes is several times faster. These structs mirror torch/csrc/autograd/python_variable.h
// and the start of c10/core/TensorImpl.h and StorageImpl.h. `locate_metadata` checks them for every tensor.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "tensor.h"

namespace ddpm {

struct TensorImplHeader {
  const void* vtable;
  uint64_t references;
  const struct StorageImplHeader* storage;
  const char* autograd_meta;
};

struct StorageImplHeader {
  const void* vtable;
  uint64_t references;
  const char* data;
};

struct TensorImplLayout {  // the members of TensorImpl from the inline storage of `sizes_and_strides_` on
  static constexpr int kMaxInlineDimensions = 5;
  int64_t shape[kMaxInlineDimensions], strides[kMaxInlineDimensions], storage_offset, element_count;
  uint64_t dtype_device_and_flags;
};

struct PythonTensor {  // THPVariable
  PyObject header;
  const TensorImplHeader* impl;
};

// Each range holds the pointers to the later ones, so it must be compared first: they may have been freed.
using MetadataRanges = std::array<std::string_view, 4>;

inline const void* read_cdata(py::handle object) { return PyLong_AsVoidPtr(py::object(object.attr("_cdata")).ptr()); }

// The size of AutogradMeta through `requires_grad_`, which follows `grad_fn_`. 0 if toggling the flag doesn't find it.
inline size_t measure_autograd_meta() {
  constexpr size_t kMaxSize = 256;
  const py::object probe = py::module_::import("torch").attr("Tensor")();
  const TensorImplHeader* impl = reinterpret_cast<const PythonTensor*>(probe.ptr())->impl;
  if (impl->autograd_meta) return 0;
  for (size_t offset = 0; offset < kMaxSize; ++offset) {
    probe.attr("requires_grad") = true;
    if (!impl->autograd_meta) return 0;
    const char enabled = impl->autograd_meta[offset];
    probe.attr("requires_grad") = false;
    if (impl->autograd_meta[offset] != enabled) return offset + 1;
  }
  return 0;
}

// While these bytes are unchanged, so are the tensor's address, shape, strides, dtype, device and `requires_grad`.
// Empty for a view, whose `requires_grad` is its base's, and for a tensor that doesn't match the structs above.
inline std::optional<MetadataRanges> locate_metadata(py::handle object) {
  Tensor view;
  if (!try_view(object, view)) return PyErr_Clear(), std::nullopt;
  const TensorImplHeader* const& impl = reinterpret_cast<const PythonTensor*>(object.ptr())->impl;
  if (impl != read_cdata(object) || view.ndim > TensorImplLayout::kMaxInlineDimensions) return std::nullopt;

  constexpr uintptr_t kMaxLayoutOffset = 128;
  const auto* layout = reinterpret_cast<const TensorImplLayout*>(view.shape);
  if (uintptr_t(layout) - uintptr_t(impl) > kMaxLayoutOffset || layout->strides != view.strides ||
      layout->element_count != view.count() || impl->storage != read_cdata(object.attr("untyped_storage")()) ||
      (view.count() && impl->storage->data + layout->storage_offset * (view.bits * view.lanes / 8) != view.start()))
    return std::nullopt;

  static size_t autograd_meta_size = 0;  // not initialized here: the probe may release the GIL
  if (!autograd_meta_size) autograd_meta_size = measure_autograd_meta();
  if (!autograd_meta_size || is_true(object.attr("_is_view")())) return std::nullopt;

  const auto make_range = [](const void* start, const void* end) {
    return std::string_view(static_cast<const char*>(start), uintptr_t(end) - uintptr_t(start));
  };
  return MetadataRanges{make_range(&impl, &impl + 1), make_range(&impl->storage, layout + 1),
                        make_range(&impl->storage->data, &impl->storage->data + 1),
                        std::string_view(impl->autograd_meta, impl->autograd_meta ? autograd_meta_size : 0)};
}

}  // namespace ddpm
