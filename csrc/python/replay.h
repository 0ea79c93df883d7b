// Runs a Python function once for each `Metadata` of its arguments, and from then on repeats the steps that it took.
// python/packattn/core/replay.py has the rules for such a function.
#pragma once

#include <memory>
#include <utility>

#include "python/key.h"

namespace packattn::python {

using Tensors = std::vector<py::object>;

// A value in which each tensor is a position among a call's tensors: first its arguments, and then its steps' results.
class Pattern {
 public:
  // Clears `complete` if the value holds a tensor that is not among `tensors`.
  Pattern(PyObject* value, const Tensors& tensors, bool& complete) {
    if (is_tensor(value)) {
      while (size_t(++position_) < tensors.size() && tensors[position_].ptr() != value) continue;
      complete &= size_t(position_) < tensors.size();
      return;
    }
    if (is_sequence(value))
      for (PyObject* item : items(value)) items_.emplace_back(item, tensors, complete);
    if (std::all_of(items_.begin(), items_.end(), [](const Pattern& item) { return item.is_constant(); })) items_ = {};
    object_ = py::reinterpret_borrow<py::object>(is_constant() ? value : reinterpret_cast<PyObject*>(Py_TYPE(value)));
  }

  py::object fill(const Tensors& tensors) const {
    if (items_.empty()) return position_ < 0 ? object_ : tensors[position_];
    py::object filled = checked(PyTuple_New(items_.size()));
    for (size_t index = 0; index < items_.size(); ++index)
      PyTuple_SET_ITEM(filled.ptr(), index, items_[index].fill(tensors).release().ptr());
    auto* const type = reinterpret_cast<PyTypeObject*>(object_.ptr());
    if (type == &PyTuple_Type) return filled;
    if (!PyType_IsSubtype(type, &PyTuple_Type)) return object_(filled);
    return checked(PyTuple_Type.tp_new(type, checked(PyTuple_Pack(1, filled.ptr())).ptr(), nullptr));  // a NamedTuple
  }

 private:
  bool is_constant() const { return position_ < 0 && items_.empty(); }

  int position_ = -1;           // of a tensor
  std::vector<Pattern> items_;  // of a sequence that holds tensors
  py::object object_;           // the type of such a sequence, or else the constant
};

struct Step {
  py::object function, keywords;
  Pattern arguments;  // a tuple
};

struct Recording {
  Tensors tensors;
  std::vector<Step> steps;
  bool complete = true;
};

// While this lives, the thread's steps go into a recording, or with null into none.
class RecordInto {
 public:
  explicit RecordInto(Recording* recording) : outer_(std::exchange(current, recording)) {}
  ~RecordInto() { current = outer_; }

  static inline thread_local Recording* current = nullptr;

 private:
  Recording* const outer_;
};

inline void collect_tensors(PyObject* result, Tensors& tensors) {
  if (result == Py_None) return;
  if (is_sequence(result))
    for (PyObject* item : items(result)) collect_tensors(item, tensors);
  else if (is_tensor(result))
    tensors.push_back(py::reinterpret_borrow<py::object>(result));
}

// `step(function, *arguments, **keywords)` makes that call, and adds it to the thread's recording if it has one.
struct TakeStep {
  static constexpr char kName[] = "step";

  py::object operator()(Objects values, PyObject* keywords) const {
    if (values.size() == size_t(keywords ? PyTuple_GET_SIZE(keywords) : 0))
      throw py::type_error("packattn: a step needs a function");
    const auto function = py::reinterpret_borrow<py::object>(values[0]);
    values = values.subspan(1);
    Recording* const recording = RecordInto::current;
    const RecordInto nothing(nullptr);
    py::object result = call(function, values, keywords);
    if (recording && recording->complete) {
      py::tuple arguments(values.size());
      for (size_t index = 0; index < values.size(); ++index) arguments[index] = py::handle(values[index]);
      recording->steps.push_back({function, py::reinterpret_borrow<py::object>(keywords),
                                  Pattern(arguments.ptr(), recording->tensors, recording->complete)});
      collect_tensors(result.ptr(), recording->tensors);
    }
    return result;
  }
};

class Replayed {
 public:
  static constexpr char kName[] = "replayed";

  explicit Replayed(py::object function) : function_(std::move(function)) {}

  py::object operator()(Objects arguments, PyObject* keywords) {
    if (keywords) throw py::type_error("packattn: a replayed function takes no keywords");
    // Inside another's recording, this function's steps are that one's.
    if (RecordInto::current) return call(function_, arguments);
    Metadata metadata(arguments);
    if (!metadata.known) return call(function_, arguments);
    if (const auto* found = scripts_.find(metadata.key)) return replay(*found, metadata.tensors);

    Recording recording{std::move(metadata.tensors)};
    const RecordInto into(&recording);
    py::object result = call(function_, arguments);
    Pattern pattern(result.ptr(), recording.tensors, recording.complete);
    if (recording.complete)
      scripts_.insert(std::move(metadata.key),
                      std::make_shared<Script>(std::move(recording.steps), std::move(pattern)));
    return result;
  }

 private:
  struct Script {
    Script(std::vector<Step> steps, Pattern result) : steps(std::move(steps)), result(std::move(result)) {}
    std::vector<Step> steps;
    Pattern result;
  };

  // It takes a share of the script, since another thread may empty the cache during a step.
  static py::object replay(std::shared_ptr<const Script> script, Tensors& tensors) {
    for (const Step& step : script->steps) {
      const py::object arguments = step.arguments.fill(tensors);
      collect_tensors(call(step.function, items(arguments.ptr()), step.keywords.ptr()).ptr(), tensors);
    }
    return script->result.fill(tensors);
  }

  const py::object function_;
  Cache<std::shared_ptr<const Script>> scripts_;
};

}  // namespace packattn::python
