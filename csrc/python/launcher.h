// Launches the compiled forms of one Triton kernel. triton_kernels/compat/launcher.py compiles and describes them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "python/driver.h"
#include "python/key.h"

namespace packattn::python {

class Launcher {
 public:
  Launcher(py::object launch_by_triton, const py::list& constexprs, py::object map_type)
      : launch_by_triton_(std::move(launch_by_triton)), map_type_(std::move(map_type)) {
    for (const py::handle flag : constexprs) is_constexpr_.push_back(flag.cast<bool>());
  }

  // Takes a grid, the kernel's arguments and Triton's options.
  py::object operator()(Objects values, PyObject* keywords) {
    if (keywords || values.size() != 3 || !PyDict_Check(values[2]) || items(values[1]).size() != is_constexpr_.size())
      throw py::type_error("packattn: a launch takes a grid, all of the kernel's arguments, and a dict of options");
    Call call;
    for (size_t index = 0; PyObject* argument : items(values[1]))
      is_constexpr_[index++] ? add_constant(argument, call) : add(argument, call);
    PyObject *name, *option;
    for (Py_ssize_t position = 0; PyDict_Next(values[2], &position, &name, &option);)
      call.key.add(number_of(name), number_of(option));

    if (const auto found = compiled_.find(call.key); found != compiled_.end()) {
      launch(found->second, values[0], call);
      return py::none();
    }
    const int device = call.device_type == dlpack::kCuda ? call.device_index : -1;
    const py::object described =
        launch_by_triton_(device, py::handle(values[0]), py::handle(values[1]), py::handle(values[2]));
    if (!described.is_none()) compiled_.emplace(call.key, Compiled(described, call.leaves.size()));
    return py::none();
  }

 private:
  // A value that is not a tuple, or a whole `TensorMap`.
  struct Leaf {
    int64_t bits;  // as the kernel takes them. It reads the low bytes if it takes fewer.
    PyObject* map;
    int element_bytes;
  };

  // The key tells apart at least the calls for which Triton would compile anew.
  struct Call {
    Key key;
    SmallVector<Leaf, 96> leaves;
    int32_t device_type = 0, device_index = 0;
  };

  // What a `Compiled` of launcher.py holds.
  struct Compiled {
    Compiled(const py::object& described, size_t leaves)
        : owner(described),
          function(reinterpret_cast<void*>(described.attr("function").cast<uintptr_t>())),
          threads(described.attr("threads").cast<unsigned>()),
          shared_bytes(described.attr("shared_bytes").cast<unsigned>()) {
      for (const py::handle flag : described.attr("passed")) passed.push_back(flag.cast<bool>());
      if (passed.size() != leaves) throw std::runtime_error("packattn: Triton counts a kernel's arguments otherwise");
      if (py::len(described.attr("maps")) > kMostMaps) throw std::runtime_error("packattn: too many tensor maps");
      for (const py::handle map : described.attr("maps")) {
        const py::list box = map.attr("box");
        auto& format =
            maps.emplace_back(driver::MapFormat{map.attr("data_type").cast<int>(), map.attr("swizzle").cast<int>()});
        for (; format.rank < box.size(); ++format.rank)
          format.box[format.rank] = box[box.size() - 1 - format.rank].cast<uint32_t>();
      }
    }

    py::object owner;
    void* function;
    unsigned threads, shared_bytes;
    std::vector<char> passed;
    std::vector<driver::MapFormat> maps;
  };

  static constexpr size_t kMostMaps = 16;
  enum MapField { kMemory, kShape, kStrides, kBox, kLayout };

  static int64_t integer(PyObject* number) {
    const int64_t value = PyLong_AsLongLong(number);
    if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

  void add(PyObject* value, Call& call) {
    if (PyLong_Check(value) && !PyBool_Check(value)) {
      const int64_t number = integer(value);
      call.key.add('i' | (number == 1) << 8 | (number % 16 == 0) << 9 | (number == int32_t(number)) << 10);
      call.leaves.push_back({number});
    } else if (PyFloat_Check(value)) {
      call.key.add('f');
      call.leaves.push_back({std::bit_cast<uint32_t>(float(PyFloat_AS_DOUBLE(value)))});
    } else if (py::type::handle_of(value).is(map_type_)) {
      const Objects fields = items(value);
      call.key.add('m', number_of(fields[kLayout]), items(fields[kBox]).size());
      for (PyObject* side : items(fields[kBox])) call.key.add(integer(side));
      add_tensor(fields[kMemory], call);
      call.leaves[call.leaves.size() - 1].map = value;
    } else if (PyTuple_Check(value)) {
      call.key.add('(', Py_TYPE(value), items(value).size());
      for (PyObject* item : items(value)) add(item, call);
    } else if (value != Py_None && is_tensor(value)) {
      add_tensor(value, call);
    } else {
      add_constant(value, call);
    }
  }

  void add_tensor(PyObject* tensor, Call& call) {
    const View view(tensor);
    call.key.add_kind(view);
    call.leaves.push_back({int64_t(view.address()), nullptr, view.type.bits / 8});
    call.device_type = view.device_type, call.device_index = view.device_index;
  }

  // Outside a constexpr, Triton passes a bool at run time.
  void add_constant(PyObject* value, Call& call) {
    call.key.add('c', number_of(value));
    call.leaves.push_back({value == Py_True});
  }

  // Equal constants of one type get the same number, which is the address of the first of them.
  int64_t number_of(PyObject* constant) {
    if (constant == Py_None || std::find(firsts_.begin(), firsts_.end(), constant) != firsts_.end())
      return int64_t(constant);
    const py::object typed = py::make_tuple(py::type::handle_of(constant), py::handle(constant));
    PyObject* const first = PyDict_SetDefault(constants_.ptr(), typed.ptr(), constant);
    if (!first) throw py::error_already_set();
    if (first == constant) firsts_.push_back(first);
    return int64_t(first);
  }

  // Triton passes a tensor map with its shape and strides, and ends with two pointers to scratch.
  static void launch(const Compiled& compiled, PyObject* grid, Call& call) {
    struct Map {
      driver::TensorMap encoded;
      int64_t shape[driver::kMostDimensions], strides[driver::kMostDimensions];
    };
    const driver::OnDevice on_device(call.device_index);
    Map maps[kMostMaps];
    SmallVector<void*, 192> parameters;
    for (size_t index = 0, map_count = 0; index < call.leaves.size(); ++index) {
      Leaf& leaf = call.leaves[index];
      if (!leaf.map) {
        if (compiled.passed[index]) parameters.push_back(&leaf.bits);
        continue;
      }
      const driver::MapFormat& format = compiled.maps.at(map_count);
      Map& map = maps[map_count++];
      const Objects shape = items(items(leaf.map)[kShape]), strides = items(items(leaf.map)[kStrides]);
      const size_t rank = format.rank;
      if (shape.size() != rank || strides.size() != rank)
        throw std::invalid_argument("packattn: a tensor map's shape, strides and box must have the same length");
      uint64_t sizes[driver::kMostDimensions], byte_strides[driver::kMostDimensions];
      for (size_t outer = 0; outer < rank; ++outer) {
        sizes[rank - 1 - outer] = map.shape[outer] = integer(shape[outer]);
        byte_strides[rank - 1 - outer] = (map.strides[outer] = integer(strides[outer])) * leaf.element_bytes;
      }
      driver::encode(map.encoded, format, reinterpret_cast<void*>(leaf.bits), sizes, byte_strides);
      parameters.push_back(&map.encoded);
      for (int64_t* numbers : {map.shape, map.strides})
        for (size_t outer = 0; outer < rank; ++outer) parameters.push_back(numbers + outer);
    }
    void* no_scratch = nullptr;
    parameters.push_back(&no_scratch), parameters.push_back(&no_scratch);

    unsigned blocks[3] = {1, 1, 1};
    const Objects sides = PyTuple_Check(grid) ? items(grid) : Objects(&grid, 1);
    for (size_t side = 0; side < std::min<size_t>(sides.size(), 3); ++side)
      if (!(blocks[side] = unsigned(integer(sides[side])))) return;
    void* const stream = current_stream(call.device_type, call.device_index);
    const py::gil_scoped_release unlocked;  // A launch waits while the GPU's queue is full.
    driver::launch(compiled.function, blocks, compiled.threads, compiled.shared_bytes, stream, parameters.begin());
  }

  const py::object launch_by_triton_, map_type_;
  std::vector<char> is_constexpr_;
  py::dict constants_;
  std::vector<PyObject*> firsts_;  // the values of `constants_`, which are found here without Python's hashing
  std::unordered_map<Key, Compiled, Key::Hash> compiled_;
};

}  // namespace packattn::python
