// The keys by which the module remembers things.
#pragma once

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "python/tensors.h"

namespace packattn::python {

class Key {
 public:
  bool operator==(const Key&) const = default;

  void add(auto... words) { (words_.push_back(int64_t(words)), ...); }

  // Adds a tensor's device and dtype, and whether it starts on 16 bytes.
  void add_kind(const dlpack::Tensor& tensor) {
    const bool aligned = (uintptr_t(tensor.data) + tensor.byte_offset) % 16 == 0;
    add('t' | aligned << 8 | tensor.device_type << 16 | int64_t(std::bit_cast<uint32_t>(tensor.type)) << 32,
        tensor.device_index);
  }

  struct Hash {
    size_t operator()(const Key& key) const {
      size_t hash = 0;
      for (const int64_t word : key.words_) hash = hash * 1000003 + word;
      return hash;
    }
  };

 private:
  SmallVector<int64_t, 192> words_;
};

// All that Python can learn of some values without reading a tensor's elements or its address: each tensor's shape,
// strides, dtype and device, whether it starts on 16 bytes, and which tensors are the same object.
class Metadata {
 public:
  explicit Metadata(Objects values) : known(add(values)) {}

  Key key;
  Held tensors;  // each once, in the order in which they were met
  bool known;    // false if a value is of a kind that has no description

 private:
  bool add(Objects values) {
    return std::all_of(values.begin(), values.end(), [&](PyObject* value) { return add(value); });
  }

  bool add(PyObject* value) {
    if (Py_TYPE(value) == torch.tensor_type) return add_tensor(value);
    if (value == Py_None || PyBool_Check(value)) {
      key.add('c', value);
    } else if (PyFloat_CheckExact(value)) {
      key.add('f', std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
    } else if (PyLong_CheckExact(value)) {
      int overflows;
      key.add('i', PyLong_AsLongLongAndOverflow(value, &overflows));
      return !overflows;
    } else if (PyUnicode_CheckExact(value)) {
      key.add('s', PyUnicode_GET_LENGTH(value));
      for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(value); ++index)
        key.add(PyUnicode_READ_CHAR(value, index));
    } else if (is_sequence(value)) {
      key.add('(', Py_TYPE(value), items(value).size());
      return add(items(value));
    } else if (Py_TYPE(value) == torch.device_type) {
      key.add('d', py::hash(value));  // which is made of its type and index
    } else {
      return is_tensor(value) && add_tensor(value);
    }
    return true;
  }

  bool add_tensor(PyObject* value) {
    if (const int position = tensors.find(value); position >= 0) return key.add('=', position), true;
    tensors.add(shared(value));
    dlpack::Tensor tensor;
    if (torch.exchange->describe(value, &tensor)) return PyErr_Clear(), false;
    key.add_kind(tensor);
    key.add(tensor.dimensions);
    for (int index = 0; index < tensor.dimensions; ++index) key.add(tensor.shape[index], tensor.strides[index]);
    return true;
  }
};

// `forget` empties every `Cache`, by raising this.
inline int generation = 0;
inline void forget() { ++generation; }

template <class Value>
class Cache {
 public:
  // Null if there is none. It is valid until Python next runs.
  const Value* find(const Key& key) {
    if (generation_ != generation) clear();
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
  }

  void insert(const Key& key, Value value) {
    if (values_.size() >= kMostValues) clear();
    values_.emplace(key, std::move(value));
  }

 private:
  static constexpr size_t kMostValues = 256;

  // Dropping a value can run Python, and so another thread, which must find the cache in order.
  void clear() {
    generation_ = generation;
    decltype(values_)().swap(values_);
  }

  std::unordered_map<Key, Value, Key::Hash> values_;
  int generation_ = generation;
};

}  // namespace packattn::python
