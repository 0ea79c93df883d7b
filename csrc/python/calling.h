// Calls between Python and C++ that bypass pybind11, for the few functions that a warm call enters several times.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "python/small_vector.h"

namespace packattn::python {

namespace py = pybind11;

using Objects = std::span<PyObject* const>;

// Objects that live at least as long as this does.
class Held {
 public:
  Held() = default;
  Held(const Held&) = delete;
  ~Held() {
    for (PyObject* object : objects_) Py_DECREF(object);
  }

  void add(py::object object) {
    objects_.push_back(object.ptr());
    object.release();
  }

  Objects objects() const { return {objects_.begin(), objects_.size()}; }

  // The first position of this very object, or -1.
  int find(PyObject* object) const {
    const auto found = std::find(objects_.begin(), objects_.end(), object);
    return found == objects_.end() ? -1 : int(found - objects_.begin());
  }

 private:
  SmallVector<PyObject*, 32> objects_;
};

inline py::object shared(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

// Takes the new reference that a function of Python's C API returned, or throws its error.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The last values are passed by the names in `keywords`, which is a tuple or null.
inline py::object call(py::handle function, Objects values, PyObject* keywords = nullptr) {
  const size_t positional = values.size() - (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  return checked(PyObject_Vectorcall(function.ptr(), values.data(), positional, keywords));
}

inline py::object call_method(py::handle owner, py::handle name) {
  return checked(PyObject_CallMethodNoArgs(owner.ptr(), name.ptr()));
}

inline bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

// The items of a tuple or a list.
inline Objects items(PyObject* sequence) {
  if (!is_sequence(sequence)) throw py::type_error("packattn: expected a tuple or a list");
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

// A Python function that calls `callable` as `call` calls a function. `name` must be a literal.
template <class Callable>
py::object as_function(const char* name, std::unique_ptr<Callable> callable) {
  struct Owned {
    PyMethodDef method;
    std::unique_ptr<Callable> callable;
  };
  const auto enter = +[](PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
    try {
      const Objects all(values, positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
      return (*static_cast<Owned*>(PyCapsule_GetPointer(self, nullptr))->callable)(all, keywords).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::invalid_argument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return static_cast<PyObject*>(nullptr);
  };
  const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter));
  auto* const owned = new Owned{{name, entry, METH_FASTCALL | METH_KEYWORDS}, std::move(callable)};
  const py::capsule owner(owned, [](void* pointer) { delete static_cast<Owned*>(pointer); });
  return checked(PyCFunction_New(&owned->method, owner.ptr()));
}

// As pybind11's `module.def`, for a function that takes its arguments by position and returns nothing.
template <class... Parameters>
void define(py::module_& module, const char* name, void (*function)(Parameters...)) {
  auto callable = [=](Objects values, PyObject* keywords) -> py::object {
    if (keywords || values.size() != sizeof...(Parameters))
      throw py::type_error("packattn: " + std::string(name) + " was given the wrong arguments");
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      function(py::handle(values[kIndex]).cast<Parameters>()...);
    }(std::index_sequence_for<Parameters...>());
    return py::none();
  };
  module.attr(name) = as_function(name, std::make_unique<decltype(callable)>(callable));
}

}  // namespace packattn::python
