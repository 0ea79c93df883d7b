// Reads torch's tensors, and records of them, into the structs of params.h. It goes through DLPack and does not link
// torch, so one build serves every release. Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "params.h"
#include "python/calling.h"
#include "python/dlpack.h"

namespace packattn::python {

// What the module keeps of torch. `connect` fills it in, once, on import.
struct Torch {
  const dlpack::Exchange* exchange;
  PyTypeObject *tensor_type, *device_type;
};
inline Torch torch;

inline void connect() {
  py::object type = py::module_::import("torch").attr("Tensor"), device = py::module_::import("torch").attr("device");
  auto exchange = type.attr("__dlpack_c_exchange_api__").cast<py::capsule>().get_pointer<const dlpack::Exchange>();
  while (exchange && exchange->major_version != dlpack::kMajorVersion) exchange = exchange->older;
  if (!exchange) throw py::import_error("packattn: this torch lacks version 1 of DLPack's C exchange API");
  torch = {exchange, reinterpret_cast<PyTypeObject*>(type.release().ptr()),
           reinterpret_cast<PyTypeObject*>(device.release().ptr())};
}

inline bool is_tensor(PyObject* value) { return PyObject_TypeCheck(value, torch.tensor_type); }

// The stream on which torch would run an op on this device.
inline void* current_stream(int32_t device_type, int32_t device_index) {
  void* stream;
  if (torch.exchange->current_stream(device_type, device_index, &stream)) throw py::error_already_set();
  return stream;
}

// A Python string that is made once, which makes looking up an attribute by it several times faster.
#define PACKATTN_NAME(text)                                                \
  [] {                                                                     \
    static const pybind11::handle name = PyUnicode_InternFromString(text); \
    return name;                                                           \
  }()

[[noreturn]] inline void refuse(py::handle name, const std::string& rule) {
  throw std::invalid_argument("packattn: " + name.cast<std::string>() + " " + rule);
}

// A tensor's address, shape, strides, type and device. It is valid while the tensor lives and keeps its shape.
class View : public dlpack::Tensor {
 public:
  explicit View(const dlpack::Tensor& described) : dlpack::Tensor(described) {}
  explicit View(py::handle tensor) {
    if (torch.exchange->describe(tensor.ptr(), this)) throw py::error_already_set();
  }

  template <class T = void>
  T* address() const {
    return reinterpret_cast<T*>(data + byte_offset);
  }

  // These count dimensions from the last, which is -1. One that the tensor lacks has size 1. Size 1 has stride 0.
  int64_t size(int dimension) const { return dimensions + dimension < 0 ? 1 : shape[dimensions + dimension]; }
  int64_t stride(int dimension) const { return size(dimension) == 1 ? 0 : strides[dimensions + dimension]; }

  // Whether the last so many dimensions are contiguous.
  bool dense(int count) const {
    int64_t elements = 1;
    for (int dimension = -1; dimension >= -count; elements *= size(dimension--))
      if (size(dimension) > 1 && stride(dimension) != elements) return false;
    return true;
  }

  // How many elements lie from the first to the last, both included.
  int64_t extent() const {
    int64_t elements = 1;
    for (int dimension = 0; dimension < dimensions; ++dimension) {
      if (shape[dimension] == 0) return 0;
      elements += (shape[dimension] - 1) * strides[dimension];
    }
    return elements;
  }

  Dtype dtype() const {
    if (type == dlpack::Type{dlpack::Type::kFloat, 32}) return Dtype::kFloat32;
    if (type == dlpack::Type{dlpack::Type::kFloat, 16}) return Dtype::kFloat16;
    if (type == dlpack::Type{dlpack::Type::kBFloat, 16}) return Dtype::kBFloat16;
    throw py::type_error("packattn: the compiled kernels take float32, float16 and bfloat16");
  }
};

// Refuses a tensor whose storage is too small for it, as it is after FSDP has freed a parameter. A tensor on a device
// that has no compiled kernel is passed over.
inline void check_tensor_storage(py::handle name, py::handle tensor) {
  auto held = [&] {
    return call_method(call_method(tensor, PACKATTN_NAME("untyped_storage")), PACKATTN_NAME("nbytes")).cast<int64_t>();
  };
  dlpack::Tensor described;
  if (!torch.exchange->describe(tensor.ptr(), &described)) {
    const View view(described);
    if ((view.device_type != dlpack::kCpu && view.device_type != dlpack::kCuda) || view.extent() == 0) return;
    const int64_t offset = call_method(tensor, PACKATTN_NAME("storage_offset")).cast<int64_t>();
    if ((offset + view.extent()) * (view.type.bits / 8) <= held()) return;
  } else {
    // DLPack refuses a tensor that is not strided, and may refuse one with no storage. It would not name it.
    const py::error_already_set refusal;
    if (!tensor.attr("is_cpu").cast<bool>() && !tensor.attr("is_cuda").cast<bool>()) return;
    if (const py::object layout = tensor.attr("layout"); !layout.is(py::module_::import("torch").attr("strided")))
      refuse(name, "must be a strided tensor, got " + std::string(py::str(layout)));
    if (held() > 0) throw refusal;
    if (tensor.attr("numel")().cast<int64_t>() == 0) return;
  }
  refuse(name, "has a storage of " + std::to_string(held()) + " bytes, too few for its shape: was it freed?");
}

// The same for each tensor among `values`.
inline void check_storage(py::handle names, py::handle values) {
  if (items(names.ptr()).size() != items(values.ptr()).size())
    throw py::type_error("packattn: each value needs a name");
  for (size_t index = 0; PyObject* value : items(values.ptr())) {
    const py::handle name = items(names.ptr())[index++];
    if (value != Py_None && is_tensor(value)) check_tensor_storage(name, value);
  }
}

// Reads the tensors of one call, all of which must be on one kind of device. Python has checked their shapes against
// each other. An input that a kernel cannot read in place is copied, and the copy lives as long as the reader.
class Reader {
 public:
  explicit Reader(int32_t device_type) : device_type_(device_type) {}

  // A view in which at least the last `dense` dimensions are contiguous, or all of them by default.
  View view(py::handle name, py::handle tensor, int dense = -1) {
    const View view(tensor);
    if (view.device_type != device_type_) refuse(name, "is on the wrong device");
    if (view.dense(dense < 0 ? view.dimensions : dense)) return view;
    return View(copies_.emplace_back(tensor.attr(PACKATTN_NAME("contiguous"))()));
  }

  // A [batch, token, head, size] tensor, of which the batch may be left out.
  void read(py::handle name, py::handle tensor, Tensor& to) {
    if (tensor.is_none()) return void(to = {});
    const View from = view(name, tensor, 1);
    const int64_t* strides = from.strides + from.dimensions;
    if (from.dimensions < 3) refuse(name, "has too few dimensions");
    to = {from.address(), from.stride(-4), strides[-3], strides[-2]};
  }

  // A contiguous tensor of T, or null for None. Spans and slots are int32.
  template <class T>
  void read(py::handle name, py::handle tensor, T*& to) {
    if (tensor.is_none()) return void(to = nullptr);
    using Element = std::conditional_t<std::is_class_v<T>, int32_t, std::remove_const_t<T>>;
    constexpr auto code = std::is_same_v<Element, bool>       ? dlpack::Type::kBool
                          : std::is_floating_point_v<Element> ? dlpack::Type::kFloat
                                                              : dlpack::Type::kInt;
    const View from = view(name, tensor);
    if (from.type != dlpack::Type{code, 8 * sizeof(Element)}) refuse(name, "has the wrong dtype");
    to = from.address<T>();
  }

  template <class T>
    requires std::is_arithmetic_v<T>
  void read(py::handle, py::handle number, T& to) {
    to = number.cast<T>();
  }

  // Reads a record's field.
  void field(py::handle record, py::handle name, auto& to) { read(name, record.attr(name), to); }

  // Reads all the fields that a struct lists in its `for_each_field`.
  template <class Struct>
  void fields(py::handle record, Struct& to) {
    static std::vector<py::handle> names;
    size_t index = 0;
    to.for_each_field([&](const char* text, auto& member) {
      if (index == names.size()) names.push_back(PyUnicode_InternFromString(text));
      field(record, names[index++], member);
    });
  }

  Plan plan(py::handle queries, py::handle keys, py::handle slots) {
    Plan plan;
    read(PACKATTN_NAME("queries"), queries, plan.queries);
    read(PACKATTN_NAME("keys"), keys, plan.keys);
    read(PACKATTN_NAME("slots"), slots, plan.class_ends);
    plan.slots = reinterpret_cast<Slot*>(plan.class_ends + kClasses);
    return plan;
  }

  // The plan of a record that has a `Plan`'s fields.
  Plan plan(py::handle record) {
    return plan(record.attr(PACKATTN_NAME("queries")), record.attr(PACKATTN_NAME("keys")),
                record.attr(PACKATTN_NAME("slots")));
  }

  // The tensor, or its copy on the CPU.
  py::handle on_cpu(py::handle tensor) {
    if (tensor.attr(PACKATTN_NAME("is_cpu")).cast<bool>()) return tensor;
    return copies_.emplace_back(tensor.attr("cpu")());
  }

 private:
  const int32_t device_type_;
  std::vector<py::object> copies_;
};

}  // namespace packattn::python
