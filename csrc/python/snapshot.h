// Finds which of many Python objects may have changed, in one pass over flat arrays. graphs/snapshot.py compares those.
#pragma once

#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include "tensor_metadata.h"

namespace ddpm {

// With dict watchers, the number of writes to all watched dicts. While it is unchanged, no dict needs to be read.
constexpr bool kCountsDictWrites = PY_VERSION_HEX >= 0x030C0000;
inline uint64_t dict_write_count = 0;

// get_dict_version returns the address of a counter that changes at every write to the dict, valid for its lifetime.
#if PY_VERSION_HEX < 0x030C0000
inline const uint64_t* get_dict_version(PyObject* dict) {  // PEP 509
  return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}
#else
inline const uint64_t* get_dict_version(PyObject* dict) {  // PEP 699 replaced the version tag with dict watchers
  static auto& versions = *new std::unordered_map<PyObject*, uint64_t>;  // leaked: dicts outlive static destructors
  static int watcher = -1;
  if (watcher < 0)
    watcher = PyDict_AddWatcher([](PyDict_WatchEvent event, PyObject* written, PyObject*, PyObject*) {
      if (const auto entry = versions.find(written); entry != versions.end()) {
        if (event == PyDict_EVENT_DEALLOCATED)
          versions.erase(entry);
        else
          ++entry->second, ++dict_write_count;
      }
      return 0;
    });
  if (watcher < 0) throw py::error_already_set();
#if PY_MINOR_VERSION == 13
  // 3.13.0 writes an instance's inline attribute values without notifying watchers. A key that isn't a str
  // permanently converts such a split table to a combined one.
  if (reinterpret_cast<PyDictObject*>(dict)->ma_values &&
      (PyDict_SetItem(dict, Py_None, Py_None) < 0 || PyDict_DelItem(dict, Py_None) < 0))
    throw py::error_already_set();
#endif
  if (PyDict_Watch(watcher, dict) < 0) throw py::error_already_set();
  return &versions[dict];
}
#endif

// The event after which an entry is reported.
enum class Trigger {
  kAlways,
  kDict,       // a write to the dict
  kReferents,  // gc.get_referents returns other objects
  kType,       // an assignment to __class__
  kTensor,     // a write to the tensor's metadata
};

// Holds borrowed references only, so it takes no part in garbage collection. The caller keeps alive each watched
// object, and the type and the referents that it had.
class ChangeDetector {
 public:
  void watch(int index, py::handle handle, Trigger trigger) {
    PyObject* const object = handle.ptr();
    if (trigger == Trigger::kDict && PyDict_Check(object)) {
      const uint64_t* version = get_dict_version(object);
      dicts_.push_back({version, *version, index});
    } else if (trigger == Trigger::kReferents) {
      const size_t start = referents_.size();
      append_referents(object, referents_);
      referrers_.push_back({object, start, referents_.size(), index});
    } else if (trigger == Trigger::kType) {
      if (PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE))  // others reject assignment to __class__
        types_.push_back({object, Py_TYPE(object), index});
    } else if (trigger == Trigger::kTensor) {
      tensors_.push_back({object, {}, {}, index});
      save_metadata(tensors_.back());
    } else {
      polled_.push_back(index);
    }
  }

  // A write to a dict or a tensor is reported once, and any other difference for as long as it lasts.
  void collect_modified(py::set modified) {
    if (!kCountsDictWrites || saved_dict_write_count_ != dict_write_count) {
      saved_dict_write_count_ = dict_write_count;
      for (DictEntry& entry : dicts_)
        if (*entry.version != entry.saved_version) entry.saved_version = *entry.version, modified.add(entry.index);
    }
    std::vector<PyObject*> referents;
    for (const ReferrerEntry& entry : referrers_) {
      referents.clear();
      append_referents(entry.object, referents);
      if (!std::equal(referents.begin(), referents.end(), referents_.data() + entry.start,
                      referents_.data() + entry.end))
        modified.add(entry.index);
    }
    for (const TypeEntry& entry : types_)
      if (Py_TYPE(entry.object) != entry.type) modified.add(entry.index);
    for (TensorEntry& entry : tensors_)
      if (entry.bytes.empty() || !has_same_metadata(entry)) {
        modified.add(entry.index);
        if (!entry.bytes.empty()) save_metadata(entry);
      }
    for (const int index : polled_) modified.add(index);
  }

 private:
  struct DictEntry {
    const uint64_t* version;
    uint64_t saved_version;
    int index;
  };
  struct ReferrerEntry {
    PyObject* object;
    size_t start, end;  // in referents_
    int index;
  };
  struct TypeEntry {
    PyObject* object;
    PyTypeObject* type;
    int index;
  };
  struct TensorEntry {
    PyObject* object;
    MetadataRanges ranges;
    std::string bytes;  // a copy of the ranges; empty if they can't be located, and the entry is always reported
    int index;
  };

  static void append_referents(PyObject* object, std::vector<PyObject*>& referents) {
    const visitproc append = [](PyObject* referent, void* vector) {
      return static_cast<std::vector<PyObject*>*>(vector)->push_back(referent), 0;
    };
    if (PyObject_IS_GC(object)) Py_TYPE(object)->tp_traverse(object, append, &referents);
  }

  static void save_metadata(TensorEntry& entry) {
    entry.bytes.clear();
    entry.ranges = locate_metadata(entry.object).value_or(MetadataRanges{});
    for (const std::string_view range : entry.ranges) entry.bytes += range;
  }

  static bool has_same_metadata(const TensorEntry& entry) {
    const char* saved = entry.bytes.data();
    for (const std::string_view range : entry.ranges) {
      if (range != std::string_view(saved, range.size())) return false;
      saved += range.size();
    }
    return true;
  }

  uint64_t saved_dict_write_count_ = 0;
  std::vector<DictEntry> dicts_;
  std::vector<ReferrerEntry> referrers_;
  std::vector<PyObject*> referents_;
  std::vector<TypeEntry> types_;
  std::vector<TensorEntry> tensors_;
  std::vector<int> polled_;
};

inline void bind_change_detector(py::module_& module) {
  py::enum_<Trigger>(module, "Trigger", py::module_local())
      .value("ALWAYS", Trigger::kAlways)
      .value("DICT", Trigger::kDict)
      .value("REFERENTS", Trigger::kReferents)
      .value("TYPE", Trigger::kType)
      .value("TENSOR", Trigger::kTensor);
  py::class_<ChangeDetector>(module, "ChangeDetector", py::module_local())
      .def(py::init())
      .def("watch", &ChangeDetector::watch)
      .def("collect_modified", &ChangeDetector::collect_modified);
}

}  // namespace ddpm
