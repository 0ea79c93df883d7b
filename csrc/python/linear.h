// The bindings of the convolution and of linear attention. python/packattn/linear/cpu.py gives every tensor four
// dimensions.
#pragma once

#include "cpu/linear/linear.h"
#include "python/tensors.h"

namespace packattn::python {

inline cpu::Paths read_paths(Reader& reader, py::handle arguments) {
  const View keys(arguments.attr(PACKATTN_NAME("keys")));
  cpu::Paths paths{int32_t(keys.size(-3)), int32_t(keys.size(-2))};
  reader.field(arguments, PACKATTN_NAME("keys"), paths.keys);
  return paths;
}

// With gradients to write, `out` is the output's gradient.
inline void convolve_on_cpu(py::handle arguments, py::handle taps, py::handle out, py::handle grad_x,
                            py::handle grad_taps, int instruction_set, int threads) {
  Reader reader(dlpack::kCpu);
  cpu::Convolution convolution{.dtype = View(out).dtype(),
                               .paths = read_paths(reader, arguments),
                               .channels = int32_t(View(taps).size(-1)),
                               .width = int32_t(View(taps).size(-2)) - 1};
  reader.field(arguments, PACKATTN_NAME("links"), convolution.links);
  reader.field(arguments, PACKATTN_NAME("dilation"), convolution.dilation);
  reader.field(arguments, PACKATTN_NAME("silu"), convolution.silu);
  reader.field(arguments, PACKATTN_NAME("x"), convolution.x);
  reader.read(PACKATTN_NAME("out"), out, convolution.out);
  reader.read(PACKATTN_NAME("weight"), taps, convolution.taps);
  cpu::ConvolutionGradients gradients;
  reader.read(PACKATTN_NAME("x"), grad_x, gradients.x);
  reader.read(PACKATTN_NAME("weight"), grad_taps, gradients.taps);
  const bool backward = !grad_x.is_none();
  const py::gil_scoped_release unlocked;
  cpu::convolve(convolution, backward ? &gradients : nullptr, cpu::InstructionSet(instruction_set), threads);
}

inline void recur_on_cpu(py::handle arguments, py::handle out, py::handle written, py::handle states,
                         int instruction_set, int threads) {
  Reader reader(dlpack::kCpu);
  const View key(arguments.attr(PACKATTN_NAME("key"))), value(arguments.attr(PACKATTN_NAME("value")));
  cpu::Recurrence recurrence{.dtype = key.dtype(),
                             .paths = read_paths(reader, arguments),
                             .branches = arguments.attr(PACKATTN_NAME("cuts")).cast<std::string>() == "branches",
                             .heads = int32_t(value.size(-2)),
                             .key_heads = int32_t(key.size(-2)),
                             .key_size = int32_t(key.size(-1)),
                             .value_size = int32_t(value.size(-1)),
                             .decay_size = int32_t(View(arguments.attr(PACKATTN_NAME("log_decay"))).size(-1))};
  reader.field(arguments, PACKATTN_NAME("slots"), recurrence.class_ends);
  reader.field(arguments, PACKATTN_NAME("output_scale"), recurrence.scale);
  reader.field(arguments, PACKATTN_NAME("normalize"), recurrence.normalize);
  reader.fields(arguments, recurrence.inputs);
  if (!states.is_none()) reader.fields(states, recurrence.states);
  reader.read(PACKATTN_NAME("out"), out, recurrence.out);
  cpu::RecurrenceTensors gradients;
  const bool backward = !written.is_none();
  if (backward) reader.fields(written, gradients);
  const py::gil_scoped_release unlocked;
  cpu::recur(recurrence, backward ? &gradients : nullptr, cpu::InstructionSet(instruction_set), threads);
}

}  // namespace packattn::python
