// The Python bindings. They take addresses and strides and not torch's tensors, so one build serves every torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <memory>

#include "cpu/attention.h"
#include "cpu/plan.h"
#include "cuda/forward.h"
#include "params.h"

namespace py = pybind11;

namespace packattn {
namespace {

using Address = intptr_t;
using TensorWords = std::array<int64_t, 4>;    // the address, then the batch, token and head strides
using OffsetWords = std::pair<Address, bool>;  // the address, and whether they are int64
using PlanWords = std::array<Address, 3>;      // the addresses of queries, keys and slots

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Tensor to_tensor(const TensorWords& words) { return {at<void>(words[0]), words[1], words[2], words[3]}; }

cpu::Offsets to_offsets(const OffsetWords& words) { return {at<void>(words.first), words.second}; }

Plan to_plan(const PlanWords& words) {
  int32_t* class_ends = at<int32_t>(words[2]);
  return {at<Span>(words[0]), at<Span>(words[1]), class_ends, reinterpret_cast<Slot*>(class_ends + kClasses)};
}

Attention make_attention(int dtype, std::array<int32_t, 7> sizes, TensorWords query, TensorWords key, TensorWords value,
                         TensorWords out, Address lse, PlanWords plan, float scale, float softcap, Address sinks,
                         double dropout_p, Address seed) {
  return {.dtype = Dtype(dtype),
          .sizes = std::bit_cast<Sizes>(sizes),
          .query = to_tensor(query),
          .key = to_tensor(key),
          .value = to_tensor(value),
          .out = to_tensor(out),
          .lse = at<float>(lse),
          .plan = to_plan(plan),
          .scale = scale,
          .softcap = softcap,
          .sinks = at<float>(sinks),
          .dropout_p = dropout_p,
          .seed = at<int64_t>(seed)};
}

void plan_on_cpu(OffsetWords query_offsets, OffsetWords key_offsets, Address irregular, int64_t count, int32_t batch,
                 int32_t query_tokens, int32_t key_tokens, std::optional<std::array<int64_t, 2>> window,
                 PlanWords plan) {
  const cpu::Documents documents{
      to_offsets(query_offsets), to_offsets(key_offsets), at<bool>(irregular), count, batch, query_tokens, key_tokens};
  if (window) cpu::fill_spans(documents, (*window)[0], (*window)[1], to_plan(plan));
  cpu::list_slots(documents, to_plan(plan));
}

void plan_intervals_on_cpu(OffsetWords first, OffsetWords last, OffsetWords until, int32_t batch, int32_t query_tokens,
                           int32_t key_tokens, PlanWords plan) {
  cpu::plan_intervals({to_offsets(first), to_offsets(last), to_offsets(until), batch, query_tokens, key_tokens},
                      to_plan(plan));
}

void forward_on_cpu(const Attention& attention, int instruction_set, int threads) {
  cpu::attend(attention, nullptr, cpu::InstructionSet(instruction_set), threads);
}

void backward_on_cpu(const Attention& attention, TensorWords grad_out, Address grad_lse, TensorWords grad_query,
                     TensorWords grad_key, TensorWords grad_value, Address delta, int instruction_set, int threads) {
  const Gradients gradients{.out = to_tensor(grad_out),
                            .query = to_tensor(grad_query),
                            .key = to_tensor(grad_key),
                            .value = to_tensor(grad_value),
                            .lse = at<float>(grad_lse),
                            .delta = at<float>(delta)};
  cpu::attend(attention, &gradients, cpu::InstructionSet(instruction_set), threads);
}

// Runs forwards from a description that is kept between calls. The addresses are those of the query, the key, the
// value, the plan's three tensors, the output and lse.
struct PlannedForward {
  Attention layout;  // its addresses are stale

  void operator()(const std::array<Address, 8>& addresses, int instruction_set, int threads) const {
    const auto [query, key, value, queries, keys, slots, out, lse] = addresses;
    Attention attention = layout;
    attention.query.data = at<void>(query);
    attention.key.data = at<void>(key);
    attention.value.data = at<void>(value);
    attention.out.data = at<void>(out);
    attention.lse = at<float>(lse);
    attention.plan = to_plan({queries, keys, slots});
    forward_on_cpu(attention, instruction_set, threads);
  }
};

// The same with the queries' offsets and the keys' in place of a plan, which it makes in its own memory.
struct PackedForward {
  PlannedForward planned;
  int64_t offset_count;
  std::array<bool, 2> wide;
  std::array<int64_t, 2> window;
  int64_t slot_words;

  void operator()(const std::array<Address, 7>& addresses, int instruction_set, int threads) const {
    const auto [query, key, value, cu_seqlens, cu_seqlens_k, out, lse] = addresses;
    const OffsetWords query_offsets = {cu_seqlens, wide[0]}, key_offsets = {cu_seqlens_k, wide[1]};
    const int32_t query_tokens = planned.layout.sizes.query_tokens, key_tokens = planned.layout.sizes.key_tokens;
    cpu::check_offsets("cu_seqlens", to_offsets(query_offsets), offset_count, query_tokens);
    cpu::check_offsets("cu_seqlens_k", to_offsets(key_offsets), offset_count, key_tokens);
    const auto spans = std::make_unique_for_overwrite<Span[]>(size_t(query_tokens) + key_tokens);
    const auto slots = std::make_unique_for_overwrite<int32_t[]>(slot_words);
    const PlanWords plan = {Address(spans.get()), Address(spans.get() + query_tokens), Address(slots.get())};
    plan_on_cpu(query_offsets, key_offsets, 0, offset_count - 1, 1, query_tokens, key_tokens, window, plan);
    planned({query, key, value, plan[0], plan[1], plan[2], out, lse}, instruction_set, threads);
  }
};

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Attention>(module, "Attention").def(py::init(&make_attention));
  py::class_<PlannedForward>(module, "PlannedForward")
      .def(py::init<Attention>())
      .def("__call__", &PlannedForward::operator(), py::call_guard<py::gil_scoped_release>());
  py::class_<PackedForward>(module, "PackedForward")
      .def(py::init<PlannedForward, int64_t, std::array<bool, 2>, std::array<int64_t, 2>, int64_t>())
      .def("__call__", &PackedForward::operator(), py::call_guard<py::gil_scoped_release>());

  module.def("check_offsets", [](const char* name, OffsetWords offsets, int64_t size, int64_t tokens) {
    cpu::check_offsets(name, to_offsets(offsets), size, tokens);
  });
  module.def("cpu_plan", &plan_on_cpu);
  module.def("cpu_plan_intervals", &plan_intervals_on_cpu);
  module.def("cpu_forward", &forward_on_cpu, py::call_guard<py::gil_scoped_release>());
  module.def("cpu_backward", &backward_on_cpu, py::call_guard<py::gil_scoped_release>());

#ifdef PACKATTN_CUDA
  module.attr("cuda_version") = PACKATTN_CUDA;
  module.def("cuda_forward",
             [](const Attention& attention, bool hopper, int device, Address stream, bool branches, Address tickets) {
               (hopper ? cuda::forward_sm90 : cuda::forward_sm80)(
                   attention, {device, at<void>(stream), branches, at<int32_t>(tickets)});
             });
#endif
}

}  // namespace packattn
