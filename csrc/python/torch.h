// The parts of torch and of ddpm_fast that a native call uses. Python binds them once, for the life of the process.
#pragma once

#include "tensor.h"

namespace ddpm {

inline struct PythonBindings {
  py::handle tensor_type, parameter_type, table_type, dtypes;
  py::handle empty_like, get_num_threads, increment_version, is_grad_enabled, is_inference_mode_enabled;
  py::handle interception_queries, forward_ad, is_function_mode_enabled, is_intercepted;
  py::handle draw, differentiate, move_timesteps, device_guard;
} bindings;

inline void bind_torch(const py::kwargs& objects) {
#define DDPM_BIND(name) bindings.name = py::object(objects[#name]).release()
  DDPM_BIND(tensor_type), DDPM_BIND(parameter_type), DDPM_BIND(table_type), DDPM_BIND(dtypes), DDPM_BIND(empty_like);
  DDPM_BIND(get_num_threads), DDPM_BIND(increment_version), DDPM_BIND(is_grad_enabled);
  DDPM_BIND(is_inference_mode_enabled), DDPM_BIND(interception_queries), DDPM_BIND(forward_ad);
  DDPM_BIND(is_function_mode_enabled), DDPM_BIND(is_intercepted);
  DDPM_BIND(draw), DDPM_BIND(differentiate), DDPM_BIND(move_timesteps), DDPM_BIND(device_guard);
#undef DDPM_BIND
}

// Whether a tracer, transform or mode is active. A kernel launched on raw pointers would bypass it.
inline bool is_traced_or_intercepted() {
  const SequenceView interception_queries(bindings.interception_queries);
  for (int i = 0; i < interception_queries.size; ++i)
    if (is_true(invoke(interception_queries[i]))) return true;
  return PyLong_AsLong(get_attribute(bindings.forward_ad, DDPM_NAME("_current_level")).ptr()) >= 0 ||
         (is_true(invoke(bindings.is_function_mode_enabled)) && is_true(invoke(bindings.is_intercepted)));
}

// `with torch.cuda.device(index)`, from `enter` to the end of the guard's scope.
class DeviceGuard {
 public:
  void enter(py::handle index) {
    py::object context = invoke(bindings.device_guard, index);
    context.attr("__enter__")();
    context_ = std::move(context);
  }
  ~DeviceGuard() {
    if (!context_) return;
    try {
      context_.attr("__exit__")(py::none(), py::none(), py::none());
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("restoring the current CUDA device");
    }
  }

 private:
  py::object context_;
};

inline bool is_base_tensor(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(bindings.tensor_type) || type.is(bindings.parameter_type);
}

// False unless `object` is a Tensor or Parameter, not a subclass, with allocated memory.
inline bool view_base_tensor(py::handle object, Tensor& tensor) {
  if (!is_base_tensor(object)) return false;
  if (!try_view(object, tensor)) return PyErr_Clear(), false;
  return tensor.has_memory();
}

// `view_base_tensor` for dtypes that have kernels. Rejects lazily negated views, whose memory has the opposite sign.
inline bool view_floats(py::handle object, Tensor& tensor) {
  return view_base_tensor(object, tensor) && tensor.dtype() != kNoDType && !call_predicate(object, DDPM_NAME("is_neg"));
}

inline bool requires_grad(py::handle tensor) { return is_true(get_attribute(tensor, DDPM_NAME("requires_grad"))); }

inline py::handle to_torch_dtype(DType dtype) { return SequenceView(bindings.dtypes)[dtype]; }

inline DType from_torch_dtype(py::handle torch_dtype) {
  const SequenceView dtypes(bindings.dtypes);
  int code = 0;
  while (code < kNoDType && !dtypes[code].is(torch_dtype)) ++code;
  return DType(code);
}

inline PyObject* get_dtype_keyword() {
  static PyObject* const names = PyTuple_Pack(1, DDPM_NAME("dtype"));
  return names;
}

inline py::object empty_like(py::handle like, DType like_dtype, DType dtype) {
  PyObject* arguments[] = {like.ptr(), to_torch_dtype(dtype).ptr()};
  return steal_or_throw(PyObject_Vectorcall(bindings.empty_like.ptr(), arguments, 1,
                                            dtype == like_dtype ? nullptr : get_dtype_keyword()));
}

inline py::object allocate_floats(py::handle like, DType like_dtype, int64_t count) {
  const py::int_ size(count);
  PyObject* arguments[] = {like.ptr(), size.ptr(), to_torch_dtype(kFloat32).ptr()};
  return steal_or_throw(PyObject_VectorcallMethod(DDPM_NAME("new_empty"), arguments, 2,
                                                  like_dtype == kFloat32 ? nullptr : get_dtype_keyword()));
}

}  // namespace ddpm
