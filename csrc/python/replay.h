// Runs a Python function once for each `Metadata` of its arguments, and from then on repeats the steps that it took.
// python/packattn/core/replay.py has the rules for such a function.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "python/key.h"

namespace packattn::python {

// A value in which each tensor is a position among a call's tensors: first its arguments, and then its steps' results.
class Pattern {
 public:
  // Clears `complete` if the value holds a tensor that is not among `tensors`.
  Pattern(PyObject* value, const Held& tensors, bool& complete) {
    if (is_tensor(value)) {
      position_ = tensors.find(value);
      complete &= position_ >= 0;
      return;
    }
    if (is_sequence(value))
      for (PyObject* item : items(value)) items_.emplace_back(item, tensors, complete);
    if (std::all_of(items_.begin(), items_.end(), [](const Pattern& item) { return item.is_constant(); })) items_ = {};
    object_ = shared(is_constant() ? value : reinterpret_cast<PyObject*>(Py_TYPE(value)));
  }

  py::object fill(const Held& tensors) const {
    if (!items_.empty()) return fill_sequence(tensors);
    return position_ < 0 ? object_ : shared(tensors.objects()[position_]);
  }

 private:
  py::object fill_sequence(const Held& tensors) const {
    auto* const type = reinterpret_cast<PyTypeObject*>(object_.ptr());
    const bool is_record = type != &PyTuple_Type && PyType_FastSubclass(type, Py_TPFLAGS_TUPLE_SUBCLASS);
    const py::object filled = checked(is_record ? type->tp_alloc(type, items_.size()) : PyTuple_New(items_.size()));
#if PY_VERSION_HEX >= 0x030E0000
    reinterpret_cast<PyTupleObject*>(filled.ptr())->ob_hash = -1;  // not yet computed
#endif
    for (size_t index = 0; index < items_.size(); ++index)
      PyTuple_SET_ITEM(filled.ptr(), index, items_[index].fill(tensors).release().ptr());
    return is_record || type == &PyTuple_Type ? filled : object_(filled);
  }

  bool is_constant() const { return position_ < 0 && items_.empty(); }

  int position_ = -1;           // of a tensor
  std::vector<Pattern> items_;  // of a sequence that holds tensors
  py::object object_;           // the type of such a sequence, or else the constant
};

struct Step {
  py::object function, keywords;
  std::vector<Pattern> arguments;
};

struct Recording {
  Held& tensors;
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

inline void collect_tensors(PyObject* result, Held& tensors) {
  if (result == Py_None) return;
  if (is_sequence(result))
    for (PyObject* item : items(result)) collect_tensors(item, tensors);
  else if (is_tensor(result))
    tensors.add(shared(result));
}

// `step(function, *arguments, **keywords)` makes that call, and adds it to the thread's recording if it has one.
struct TakeStep {
  py::object operator()(Objects values, PyObject* keywords) const {
    if (values.size() == size_t(keywords ? PyTuple_GET_SIZE(keywords) : 0))
      throw py::type_error("packattn: a step needs a function");
    const auto function = shared(values[0]);
    values = values.subspan(1);
    Recording* const recording = RecordInto::current;
    const RecordInto nothing(nullptr);
    py::object result = call(function, values, keywords);
    if (recording && recording->complete) {
      Step& step = recording->steps.emplace_back(Step{function, shared(keywords)});
      for (PyObject* value : values) step.arguments.emplace_back(value, recording->tensors, recording->complete);
      collect_tensors(result.ptr(), recording->tensors);
    }
    return result;
  }
};

class Replayed {
 public:
  explicit Replayed(py::object function) : function_(std::move(function)) {}

  py::object operator()(Objects arguments, PyObject* keywords) {
    if (keywords) throw py::type_error("packattn: a replayed function takes no keywords");
    // Inside another's recording, this function's steps are that one's.
    if (RecordInto::current) return call(function_, arguments);
    Metadata metadata(arguments);
    if (!metadata.known) return call(function_, arguments);
    if (const auto* found = scripts_.find(metadata.key)) return replay(*found, metadata.tensors);

    Recording recording{metadata.tensors};
    const RecordInto into(&recording);
    py::object result = call(function_, arguments);
    Pattern pattern(result.ptr(), recording.tensors, recording.complete);
    if (recording.complete)
      scripts_.insert(metadata.key, std::make_shared<Script>(std::move(recording.steps), std::move(pattern)));
    return result;
  }

 private:
  struct Script {
    Script(std::vector<Step> steps, Pattern result) : steps(std::move(steps)), result(std::move(result)) {}
    std::vector<Step> steps;
    Pattern result;
  };

  // It takes a share of the script, since another thread may empty the cache during a step.
  static py::object replay(std::shared_ptr<const Script> script, Held& tensors) {
    for (const Step& step : script->steps) {
      Held arguments;
      for (const Pattern& argument : step.arguments) arguments.add(argument.fill(tensors));
      collect_tensors(call(step.function, arguments.objects(), step.keywords.ptr()).ptr(), tensors);
    }
    return script->result.fill(tensors);
  }

  const py::object function_;
  Cache<std::shared_ptr<const Script>> scripts_;
};

}  // namespace packattn::python
