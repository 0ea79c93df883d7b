// The seal of a plan, which python/packattn/plan/verify.py describes.
#pragma once

#include <initializer_list>

#include "python/tensors.h"

namespace packattn::python {

// A number that changes when a tensor's memory is replaced or freed, or when torch writes to it in place. `writes`
// names the attribute in which torch counts that. It is None for new tensors, whose count is 0 as an inference tensor's
// is.
inline uint64_t fingerprint(py::handle writes, std::initializer_list<py::handle> tensors) {
  const bool counted = !writes.is_none() && !call_method(*tensors.begin(), PACKATTN_NAME("is_inference")).cast<bool>();
  uint64_t total = 0;
  for (const py::handle tensor : tensors) {
    dlpack::Tensor described{};
    if (torch.exchange->describe(tensor.ptr(), &described)) PyErr_Clear();
    const uint64_t count = counted ? py::getattr(tensor, writes, py::int_(0)).cast<uint64_t>() : 0;
    total = (total * 1000003 + uintptr_t(described.data)) * 1000003 + count;
  }
  return total;
}

inline void seal(py::handle writes, py::handle queries, py::handle keys, py::handle slots, py::handle cuts) {
  const py::tuple marks = py::make_tuple(queries, keys, cuts, fingerprint(writes, {slots, queries, keys}));
  py::setattr(slots, PACKATTN_NAME("packattn_seal"), marks);
}

// Calls `function` on the parts of a plan, unless they are sealed.
inline void unless_sealed(py::handle function, py::handle writes, py::handle queries, py::handle keys, py::handle slots,
                          py::handle cuts) {
  const py::object found = py::getattr(slots, PACKATTN_NAME("packattn_seal"), py::none());
  if (PyTuple_Check(found.ptr()) && PyTuple_GET_SIZE(found.ptr()) == 4) {
    const Objects marks = items(found.ptr());
    if (queries.ptr() == marks[0] && keys.ptr() == marks[1] && cuts.equal(py::handle(marks[2])) &&
        py::handle(marks[3]).cast<uint64_t>() == fingerprint(writes, {slots, queries, keys}))
      return;
  }
  function(queries, keys, slots, cuts);
}

}  // namespace packattn::python
