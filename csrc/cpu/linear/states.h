// Moves states between the caller's tensors and a thread's matrices, which are padded with zeros to whole vectors.
#pragma once

#include "cpu/linear/numbers.h"

namespace packattn::cpu::PACKATTN_ISA {

class CallersStates {
 public:
  CallersStates(const Recurrence& recurrence, int padded_keys, int padded_values, Scratch& scratch)
      : states_(recurrence.states),
        heads_(recurrence.heads),
        keys_(recurrence.key_size),
        values_(recurrence.value_size),
        padded_keys_(padded_keys),
        padded_values_(padded_values) {
    if (states_.segments) initial_ = Matrix(scratch, padded_keys, padded_values);
  }

  int32_t segment_of(int32_t token) const { return states_.segments ? states_.segments[token] : -1; }

  // It lasts until the next call.
  const Matrix& initial(int32_t segment, int32_t head) const {
    read_state(states_.initial + offset(segment, head), nullptr, initial_);
    return initial_;
  }

  // to = a segment's carried state + `added`, if there is one. The carried state becomes zero.
  void take(int32_t segment, int32_t head, const Matrix* added, Matrix to) const {
    float* carried = states_.carried + offset(segment, head);
    read_state(carried, added, to);
    clear_row(carried, keys_ * values_);
  }

  void give(int32_t segment, int32_t head, Matrix from) const {
    float* to = states_.carried + offset(segment, head);
    for (int channel = 0; channel < keys_; ++channel) write_row(to + channel * values_, from[channel], values_, 1);
  }

 private:
  int64_t offset(int64_t segment, int32_t head) const { return (segment * heads_ + head) * keys_ * values_; }

  void read_state(const float* from, const Matrix* added, Matrix to) const {
    for (int channel = 0; channel < padded_keys_; ++channel) {
      for (int at = 0; at < padded_values_; at += kLanes) {
        const Floats own = channel < keys_ ? read(from + channel * values_ + at, values_ - at) : Floats{};
        store(to[channel] + at, added ? own + load((*added)[channel] + at) : own);
      }
    }
  }

  const States states_;
  const int heads_, keys_, values_, padded_keys_, padded_values_;
  Matrix initial_{};
};

}  // namespace packattn::cpu::PACKATTN_ISA
