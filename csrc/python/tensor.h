// Reads a tensor's pointer, shape and strides through DLPack's C exchange API, at a tenth of the cost of Python
// attribute access. The structs are the subset of DLPack's version 1 ABI that is used here.
#pragma once

#include <pybind11/pybind11.h>

#include "../launch.h"

namespace ddpm {

namespace py = pybind11;

struct Tensor {  // DLTensor
  char* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  static constexpr int32_t kCpu = 1;
  static constexpr uint8_t kInt = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4;

  char* start() const { return data + byte_offset; }
  bool is(uint8_t kind, uint8_t width) const { return code == kind && bits == width && lanes == 1; }
  DType dtype() const {
    return is(kFloat, 32) ? kFloat32 : is(kFloat, 16) ? kFloat16 : is(kBrainFloat, 16) ? kBFloat16 : kNoDType;
  }
  bool is_on_same_device(const Tensor& other) const {
    return device_type == other.device_type && device_id == other.device_id;
  }
  int64_t count(int from = 0) const {
    int64_t product = 1;
    for (int d = from; d < ndim; ++d) product *= shape[d];
    return product;
  }
  bool is_contiguous() const {
    for (int d = 0; d < ndim; ++d)
      if (shape[d] != 1 && strides[d] != count(d + 1)) return count() == 0;
    return true;
  }
  bool has_memory() const { return data || count() == 0; }
  // Whether two indices may map to one address.
  bool may_overlap_itself() const {
    for (int d = 0; d < ndim; ++d) {
      int64_t span = 1;  // of the dimensions with smaller strides
      for (int inner = 0; inner < ndim; ++inner)
        if (strides[inner] < strides[d] || (strides[inner] == strides[d] && inner < d))
          span += strides[inner] * (shape[inner] - 1);
      if (shape[d] > 1 && strides[d] < span) return count() > 0;
    }
    return false;
  }
  // With `channels` = 2, dimension 1 must be twice the other's.
  bool has_shape_of(const Tensor& other, int channels = 1) const {
    if (ndim != other.ndim || (channels > 1 && ndim < 2)) return false;
    for (int d = 0; d < ndim; ++d)
      if (shape[d] != other.shape[d] * (d == 1 ? channels : 1)) return false;
    return true;
  }
};

struct ExchangeApi {  // DLPackExchangeAPI
  uint32_t major, minor;
  const ExchangeApi* previous;
  void *allocate, *export_owned, *import_owned;
  int (*view)(void* object, Tensor* out);
};

inline const ExchangeApi* get_exchange_api(py::handle object) {
  const py::object capsule = object.attr("__dlpack_c_exchange_api__");
  auto api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api) throw py::error_already_set();
  while (api && api->major != 1) api = api->previous;
  if (!api || !api->view)
    throw py::type_error("the tensor library doesn't implement version 1 of DLPack's exchange API");
  return api;
}

// False, with a Python error set, if DLPack can't describe the tensor.
inline bool try_view(py::handle object, Tensor& tensor) {
  static const ExchangeApi* api = nullptr;  // guarded by the GIL; valid for the life of the process
  if (!api) api = get_exchange_api(object);
  return api->view(object.ptr(), &tensor) == 0;
}

inline Tensor view(py::handle object) {
  Tensor tensor;
  if (!try_view(object, tensor)) throw py::error_already_set();
  return tensor;
}

inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

inline py::object steal_or_throw(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An interned Python string, created once.
#define DDPM_NAME(text)                                             \
  [] {                                                              \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }()

inline py::object get_attribute(py::handle object, PyObject* name) {
  return steal_or_throw(PyObject_GetAttr(object.ptr(), name));
}

// Uses vectorcall: pybind11's call operator builds a tuple, which is measurable in a 2 us call.
template <class... Handle>
py::object invoke(py::handle function, const Handle&... argument) {
  PyObject* arguments[] = {nullptr, argument.ptr()...};
  return steal_or_throw(PyObject_Vectorcall(function.ptr(), arguments + 1,
                                            sizeof...(argument) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

inline bool is_true(const py::object& object) { return PyObject_IsTrue(object.ptr()) > 0; }
inline bool call_predicate(py::handle object, PyObject* method) {
  return is_true(steal_or_throw(PyObject_CallMethodNoArgs(object.ptr(), method)));
}

struct SequenceView {  // of a tuple or a list
  PyObject** items;
  int size;
  explicit SequenceView(py::handle object) {
    require(PyTuple_Check(object.ptr()) || PyList_Check(object.ptr()), "expected a tuple or a list");
    items = PySequence_Fast_ITEMS(object.ptr());
    size = int(PySequence_Fast_GET_SIZE(object.ptr()));
  }
  py::handle operator[](int i) const { return items[i]; }
};

}  // namespace ddpm
