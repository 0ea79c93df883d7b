// Remembers what a Python function returned, by its arguments' metadata. A model's layers all call an op with the same
// shapes, and checking those in Python each time would take longer than a small pack's kernels.
#pragma once

#include <string>
#include <unordered_map>

#include "python/tensors.h"

namespace packattn::python {

class Memo {
 public:
  // `function` may depend on a tensor's shape, strides, dtype and device, and on whether it starts on 16 bytes. It must
  // not return a tensor. An error is not remembered.
  explicit Memo(py::function function)
      : function_(std::move(function)), device_type_(py::module_::import("torch").attr("device")) {}

  py::object operator()(const py::args& arguments) {
    std::string key;
    key.reserve(1024);
    if (!describe(arguments, key)) return function_(*arguments);
    if (const auto found = results_.find(key); found != results_.end()) return found->second;
    py::object result = function_(*arguments);
    if (results_.size() >= kMostResults) results_.clear();
    return results_[key] = std::move(result);
  }

 private:
  static constexpr size_t kMostResults = 256;

  // Adds a value to the key, or returns false if it is of a kind that has no description.
  bool describe(py::handle value, std::string& key) const {
    PyObject* const object = value.ptr();
    auto add = [&](char kind, const auto&... parts) {
      key += kind;
      (key.append(reinterpret_cast<const char*>(&parts), sizeof(parts)), ...);
      return true;
    };
    if (value.is_none()) return add('0');
    if (PyFloat_CheckExact(object)) return add('f', PyFloat_AS_DOUBLE(object));
    if (PyLong_Check(object)) return add('i', value.cast<int64_t>());
    if (PyUnicode_Check(object)) {
      const auto text = value.cast<std::string_view>();
      add('s', text.size());
      key += text;
      return true;
    }
    if (PyTuple_Check(object) || PyList_Check(object)) {
      const Py_ssize_t size = PySequence_Fast_GET_SIZE(object);
      add('(', size);
      for (Py_ssize_t index = 0; index < size; ++index)
        if (!describe(PySequence_Fast_GET_ITEM(object, index), key)) return false;
      return true;
    }
    // A device's hash is made of its type and index.
    if (py::type::handle_of(value).is(device_type_)) return add('d', py::hash(value));
    if (!PyObject_TypeCheck(object, torch.tensor_type)) return false;
    dlpack::Tensor tensor;
    if (torch.exchange->describe(object, &tensor)) return PyErr_Clear(), false;
    const bool aligned = (uintptr_t(tensor.data) + tensor.byte_offset) % 16 == 0;
    add('t', tensor.device_type, tensor.device_index, tensor.type, tensor.dimensions, aligned);
    for (const int64_t* numbers : {tensor.shape, tensor.strides})
      key.append(reinterpret_cast<const char*>(numbers), tensor.dimensions * sizeof(int64_t));
    return true;
  }

  const py::object function_, device_type_;
  std::unordered_map<std::string, py::object> results_;
};

}  // namespace packattn::python
