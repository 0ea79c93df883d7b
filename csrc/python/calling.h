// Calls between Python and C++ that bypass pybind11, for the few functions that a warm call enters several times.
#pragma once

#include <pybind11/pybind11.h>

#include <span>
#include <stdexcept>

namespace packattn::python {

namespace py = pybind11;

using Objects = std::span<PyObject* const>;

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

inline bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

// The items of a tuple or a list.
inline Objects items(PyObject* sequence) {
  if (!is_sequence(sequence)) throw py::type_error("packattn: expected a tuple or a list");
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

// A Python function that owns `callable`, and calls it as `call` does.
template <class Callable>
py::object as_function(Callable* callable) {
  constexpr auto enter = +[](PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
    try {
      const Objects all(values, positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
      return (*static_cast<Callable*>(PyCapsule_GetPointer(self, nullptr)))(all, keywords).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::invalid_argument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return static_cast<PyObject*>(nullptr);
  };
  static PyMethodDef method{Callable::kName, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter)),
                            METH_FASTCALL | METH_KEYWORDS};
  const py::capsule owner(callable, [](void* owned) { delete static_cast<Callable*>(owned); });
  return checked(PyCFunction_New(&method, owner.ptr()));
}

}  // namespace packattn::python
