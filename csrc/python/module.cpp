// ddpm_fast._native: the call path that every backend shares, and the CPU backend. _native.pyi documents it.
#include <pybind11/stl.h>

#include <cstring>

#include "call.h"
#include "call_key.h"
#include "snapshot.h"
#include "triton.h"

namespace ddpm {
namespace {

Arguments parse_arguments(PyObject* const* a, Py_ssize_t count) {
  require(count == sizeof(Arguments) / sizeof(py::handle), "expected the fields of a Call");
  return {a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]};
}

py::object try_fast_call(PyObject* const* arguments, Py_ssize_t count) {
  return is_traced_or_intercepted() ? py::none() : Call(parse_arguments(arguments, count)).run(nullptr);
}

py::object build_call_key_from_arguments(PyObject* const* a, Py_ssize_t count) {
  require(count == 5, "expected five arguments");
  return build_call_key(a[0], a[1], a[2], a[3], a[4]);
}

py::object query_interception(PyObject* const*, Py_ssize_t) { return py::bool_(is_traced_or_intercepted()); }

// For raw METH_FASTCALL bindings: pybind11's dispatcher would add a tenth to a small call.
template <auto Function>
PyObject* translate_exceptions(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return Function(arguments, count).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <auto Function>
PyMethodDef make_method_def(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(translate_exceptions<Function>)), METH_FASTCALL,
          nullptr};
}

PyMethodDef fast_call_methods[] = {make_method_def<try_fast_call>("try_fast_call"),
                                   make_method_def<build_call_key_from_arguments>("build_call_key"),
                                   make_method_def<query_interception>("is_traced_or_intercepted"),
                                   {}};

bool are_arrays_unchanged(py::handle arrays, py::handle expected) {
  const SequenceView entries(expected);
  for (int i = 0; i < entries.size; ++i) {
    const SequenceView entry(entries[i]);
    require(entry.size == 3 && PyBytes_Check(entry[2].ptr()), "expected (name, tensor, bytes)");
    const py::handle name = entry[0], array = entry[1], bytes = entry[2];
    Tensor tensor;
    if (PyDict_GetItem(arrays.ptr(), name.ptr()) != array.ptr() || !view_base_tensor(array, tensor)) return false;
    if (tensor.device_type != Tensor::kCpu || !tensor.is_contiguous() || requires_grad(array)) return false;
    const int64_t size = PyBytes_GET_SIZE(bytes.ptr());
    if (tensor.count() * tensor.bits / 8 != size) return false;
    if (size && std::memcmp(tensor.start(), PyBytes_AS_STRING(bytes.ptr()), size)) return false;
  }
  return true;
}

py::list get_signatures() {
  using namespace py::literals;
  py::list all;
  for (const Signature& s : signature::All::kAll)
    all.append(py::dict("name"_a = s.name, "inputs"_a = s.input_names, "outputs"_a = s.output_names,
                        "sums"_a = s.sum_names, "scalars"_a = s.scalar_names, "required"_a = s.required,
                        "varying"_a = s.varying, "row_width"_a = s.row_width, "noise"_a = s.noise,
                        "halved"_a = s.halved, "linear"_a = s.linear, "backward"_a = s.backward));
  return all;
}

}  // namespace
}  // namespace ddpm

PYBIND11_MODULE(_native, m) {
  using namespace ddpm;
  using namespace py::literals;
  if (PyModule_AddFunctions(m.ptr(), fast_call_methods) != 0) throw py::error_already_set();
  m.def("bind_torch", bind_torch).def("get_signatures", get_signatures).def("has_known_layout", has_known_layout);
  m.def("are_arrays_unchanged", are_arrays_unchanged);
  m.def("has_memory", [](py::handle object) {
    Tensor tensor;
    return view_base_tensor(object, tensor);
  });

  bind_change_detector(m);

  py::class_<Launcher, std::shared_ptr<Launcher>>(m, "Launcher", py::module_local())
      .def(py::init([](py::capsule backend, py::object generator, int64_t blocks, py::object device, py::object stream,
                       py::object capturing) {
             return Launcher{backend, &Backend::unwrap(backend), generator, blocks, device, stream, capturing};
           }),
           "backend"_a, py::kw_only(), "generator"_a = py::none(), "resident_blocks"_a = 0,
           "current_device"_a = py::none(), "current_stream"_a = py::none(), "is_capturing"_a = py::none())
      .def("launch",
           [](std::shared_ptr<Launcher> launcher, py::handle call) {
             const SequenceView fields(call);
             return Call(parse_arguments(fields.items, fields.size)).run(std::move(launcher));
           })
      .def("reserve", reserve)
      .def("register", [](std::shared_ptr<Launcher> launcher, py::handle example) {
        launcher_registry.add(example, std::move(launcher));
      });
  m.def("clear_launchers", [] { launcher_registry.clear(); });

  m.def("make_cpu_backend", cpu::make_backend).def("select_abs_quantile", cpu::select_abs_quantile);
  m.def("make_triton_backend",
        [](py::object prepare) { return Backend::wrap(std::make_unique<TritonBackend>(prepare)); });
  m.def("list_instruction_sets", cpu::list_instruction_sets).def("get_instruction_set", cpu::get_instruction_set);
  m.def("use_instruction_set", cpu::use_instruction_set);
#ifdef _OPENMP
  m.attr("HAS_OPENMP") = true;
#else
  m.attr("HAS_OPENMP") = false;
#endif
}
