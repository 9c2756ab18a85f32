// Serializes a traced scheduler's arguments, attributes and config into a cache key. In Python this would cost more
// than most steps. ddpm_fast/integrations/tracing/keys.py defines what a key covers.
#pragma once

#include <cstring>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "torch.h"

namespace ddpm {

// Maps long byte strings, such as the sigmas, to ids: comparing them is much faster than hashing them. Ids are never
// reused, so an eviction only causes a cache miss. Guarded by the GIL.
class ByteStringInterner {
 public:
  int64_t intern(std::string_view bytes) {
    auto entry = entries_.begin();
    while (entry != entries_.end() && entry->bytes != bytes) ++entry;
    if (entry != entries_.end()) return entries_.splice(entries_.begin(), entries_, entry), entry->id;
    for (size_ += bytes.size(); !entries_.empty() && (entries_.size() == kMaxEntries || size_ > kMaxBytes);
         entries_.pop_back())
      size_ -= entries_.back().bytes.size();
    return entries_.emplace_front(Entry{std::string(bytes), ++last_id_}).id;
  }

 private:
  static constexpr size_t kMaxEntries = 1024, kMaxBytes = 16 << 20;
  struct Entry {
    std::string bytes;
    int64_t id;
  };
  std::list<Entry> entries_;  // most recently used first
  size_t size_ = 0;
  int64_t last_id_ = 0;
};

inline ByteStringInterner byte_string_interner;

class CallKeyBuilder {
 public:
  CallKeyBuilder(py::handle scheduler, py::handle describe_other)
      : scheduler_(scheduler), describe_other_(describe_other) {}

  // Each item has a type tag and a known length, so the encoding is injective.
  void add(py::handle value, int depth = 0) {
    PyObject* const object = value.ptr();
    if (object == Py_None || PyBool_Check(object)) return put(object == Py_None ? 'N' : object == Py_True ? 'T' : 'F');
    if (PyFloat_CheckExact(object)) return put('f'), put(PyFloat_AS_DOUBLE(object));
    if (PyLong_CheckExact(object)) {
      int overflow;
      const long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
      if (!overflow) return put('i'), put(number);
    }
    if (PyUnicode_CheckExact(object))
      return put_bytes(char('0' + PyUnicode_KIND(object)), PyUnicode_DATA(object),
                       PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object));
    if (PyTuple_CheckExact(object)) return add_items('(', value, depth);

    const Py_ssize_t count = PyList_GET_SIZE(leaves_.ptr());
    for (Py_ssize_t index = 0; index < count; ++index)
      if (PyList_GET_ITEM(leaves_.ptr(), index) == object) return put('@'), put(int32_t(index));
    if (count == kMaxLeaves) return void(exceeds_limits_ = true);
    leaves_.append(value);
    if (PyList_CheckExact(object)) return add_items('[', value, depth);
    Tensor tensor;
    if (is_base_tensor(value) && !is_device_vector(value) && view_base_tensor(value, tensor))
      return add_tensor(value, tensor);
    const py::bytes other = invoke(describe_other_, scheduler_, value);
    put_bytes('?', PyBytes_AS_STRING(other.ptr()), PyBytes_GET_SIZE(other.ptr()));
  }

  // Adds all entries of a dict, or only those whose keys are in `names`, which maps them to integer labels.
  void add_entries(py::handle entries, PyObject* names = nullptr) {
    require(PyDict_Check(entries.ptr()), "expected a dict");
    PyObject *name, *value;
    for (Py_ssize_t position = 0; PyDict_Next(entries.ptr(), &position, &name, &value);) {
      PyObject* const label = names ? PyDict_GetItemWithError(names, name) : name;
      if (!label && PyErr_Occurred()) throw py::error_already_set();
      if (!label) continue;
      const auto owned_value = py::reinterpret_borrow<py::object>(value);  // describe_other may release the GIL
      add(label), add(owned_value);
    }
    put('}');
  }

  py::object finish() const {
    return exceeds_limits_ ? py::object(py::none())
                           : steal_or_throw(PyTuple_Pack(2, py::bytes(key_, size_).ptr(), leaves_.ptr()));
  }

 private:
  static constexpr int kMaxLeaves = 1024, kMaxDepth = 16, kMaxInlineBytes = 64;

  // Checked before taking the data pointer, which would clear the copy-on-write flag that detects writes.
  static bool is_device_vector(py::handle tensor) {
    return !is_true(get_attribute(tensor, DDPM_NAME("is_cpu"))) &&
           get_attribute(tensor, DDPM_NAME("ndim")).cast<int>() < 2;
  }

  void append(const void* bytes, size_t size) {
    if (size_ + size > capacity_) {
      std::vector<char> larger(capacity_ = 2 * (size_ + size));
      std::memcpy(larger.data(), key_, size_);
      heap_buffer_ = std::move(larger), key_ = heap_buffer_.data();
    }
    if (size) std::memcpy(key_ + size_, bytes, size);
    size_ += size;
  }

  template <class T>
  void put(T value) {
    append(&value, sizeof value);
  }

  void put_bytes(char kind, const void* bytes, int64_t size) {
    put(kind), put(size);
    if (size <= kMaxInlineBytes) return append(bytes, size);
    put(byte_string_interner.intern({static_cast<const char*>(bytes), size_t(size)}));
  }

  void add_items(char kind, py::handle items, int depth) {
    if (depth == kMaxDepth) return void(exceeds_limits_ = true);
    put(kind);
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.ptr()); ++i)
      add(py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(items.ptr(), i)), depth + 1);
    put(')');
  }

  void add_tensor(py::handle object, const Tensor& tensor) {
    put('t'), put(tensor.code), put(tensor.bits), put(int16_t(tensor.device_type)), put(int16_t(tensor.device_id));
    put(int16_t(tensor.ndim)), append(tensor.shape, tensor.ndim * sizeof(int64_t));
    if (tensor.ndim > 1) return;
    const int64_t size = tensor.bits / 8, count = tensor.count();
    std::string gathered;
    if (!tensor.is_contiguous())
      for (int64_t i = 0; i < count; ++i) gathered.append(tensor.start() + i * tensor.strides[0] * size, size);
    put_bytes('v', gathered.empty() ? tensor.start() : gathered.data(), count * size);
    put(requires_grad(object));
  }

  py::handle scheduler_, describe_other_;
  py::list leaves_;
  bool exceeds_limits_ = false;
  char inline_buffer_[2048], *key_ = inline_buffer_;
  size_t size_ = 0, capacity_ = sizeof inline_buffer_;
  std::vector<char> heap_buffer_;
};

inline py::object build_call_key(py::handle scheduler, py::handle args, py::handle kwargs, py::handle names,
                                 py::handle describe_other) {
  require(PyDict_Check(names.ptr()), "expected a dict");
  const py::object attributes = get_attribute(scheduler, DDPM_NAME("__dict__"));
  CallKeyBuilder builder(scheduler, describe_other);
  builder.add(args);
  builder.add_entries(kwargs);
  builder.add_entries(attributes, names.ptr());
  if (PyObject* const config = PyDict_GetItem(attributes.ptr(), DDPM_NAME("_internal_dict")))
    builder.add_entries(get_attribute(config, DDPM_NAME("__dict__")), names.ptr());
  return builder.finish();
}

}  // namespace ddpm
