// The Python bindings, which python/packattn/_C.pyi declares.
#include <pybind11/pybind11.h>

#include <utility>

#include "cpu/attention.h"
#include "cpu/plan.h"
#include "cuda/forward.h"
#include "python/launcher.h"
#include "python/linear.h"
#include "python/replay.h"
#include "python/seal.h"
#include "python/tasks.h"
#include "python/tensors.h"

namespace packattn::python {
namespace {

// Planning

cpu::Offsets read_offsets(Reader& reader, py::handle name, py::handle tensor) {
  if (tensor.is_none()) return {};
  const View view = reader.view(name, tensor);
  if (view.type.code != dlpack::Type::kInt || view.type.bits < 32) refuse(name, "must be int32 or int64");
  return {view.address(), view.type.bits == 64};
}

// Reads offsets that a user has passed, which may be on any device, and checks their values.
cpu::Offsets take_offsets(Reader& reader, py::handle name, py::handle tensor, int64_t tokens) {
  tensor = reader.on_cpu(tensor);
  const cpu::Offsets offsets = read_offsets(reader, name, tensor);
  cpu::check_offsets(PyUnicode_AsUTF8(name.ptr()), offsets, View(tensor).size(-1), tokens);
  return offsets;
}

void check_offsets(const py::str& name, py::handle offsets, int64_t tokens) {
  Reader reader(dlpack::kCpu);
  take_offsets(reader, name, offsets, tokens);
}

void plan_offsets_on_cpu(py::handle cu_seqlens, py::handle cu_seqlens_k, std::pair<int64_t, int64_t> window,
                         py::handle queries, py::handle keys, py::handle slots) {
  Reader reader(dlpack::kCpu);
  cpu::Documents documents{.count = View(reader.on_cpu(cu_seqlens)).size(-1) - 1,
                           .batch = 1,
                           .query_tokens = int32_t(View(queries).size(-2)),
                           .key_tokens = int32_t(View(keys).size(-2))};
  documents.query_offsets = take_offsets(reader, PACKATTN_NAME("cu_seqlens"), cu_seqlens, documents.query_tokens);
  documents.key_offsets = cu_seqlens_k.is_none()
                              ? documents.query_offsets
                              : take_offsets(reader, PACKATTN_NAME("cu_seqlens_k"), cu_seqlens_k, documents.key_tokens);
  const Plan plan = reader.plan(queries, keys, slots);
  cpu::fill_spans(documents, window.first, window.second, plan);
  cpu::list_slots(documents, plan);
}

cpu::Offsets take_parents(Reader& reader, py::handle tensor) {
  tensor = reader.on_cpu(tensor);
  const cpu::Offsets parents = read_offsets(reader, PACKATTN_NAME("parents"), tensor);
  cpu::check_parents(parents, View(tensor).size(-1));
  return parents;
}

void check_parents(py::handle parents) {
  Reader reader(dlpack::kCpu);
  take_parents(reader, parents);
}

void plan_trees_on_cpu(py::handle cu_seqlens, py::handle parents, int32_t window, py::handle queries, py::handle keys,
                       py::handle slots) {
  Reader reader(dlpack::kCpu);
  const auto tokens = int32_t(View(keys).size(-2));
  const cpu::Trees trees{.offsets = take_offsets(reader, PACKATTN_NAME("cu_seqlens"), cu_seqlens, tokens),
                         .parents = take_parents(reader, parents),
                         .count = int64_t(py::len(parents)),
                         .tokens = tokens};
  cpu::plan_trees(trees, window, reader.plan(queries, keys, slots));
}

void list_slots_on_cpu(py::handle record, py::handle slots) {
  Reader reader(dlpack::kCpu);
  const py::object queries = record.attr("queries"), keys = record.attr("keys");
  auto offsets = [&](const py::str& name) { return read_offsets(reader, name, record.attr(name)); };
  cpu::Documents documents{.query_offsets = offsets("query_offsets"),
                           .key_offsets = offsets("key_offsets"),
                           .count = View(record.attr("query_offsets")).size(-1) - 1,
                           .batch = int32_t(View(queries).size(-3)),
                           .query_tokens = int32_t(View(queries).size(-2)),
                           .key_tokens = int32_t(View(keys).size(-2))};
  reader.field(record, PACKATTN_NAME("irregular"), documents.irregular);
  cpu::list_slots(documents, reader.plan(queries, keys, slots));
}

void plan_intervals_on_cpu(py::handle first, py::handle last, py::handle until, py::handle plan) {
  Reader reader(dlpack::kCpu);
  const View queries(first), keys(plan.attr(PACKATTN_NAME("keys")));
  cpu::plan_intervals({.first = read_offsets(reader, PACKATTN_NAME("first"), first),
                       .last = read_offsets(reader, PACKATTN_NAME("last"), last),
                       .until = read_offsets(reader, PACKATTN_NAME("until"), until),
                       .batch = int32_t(queries.size(-2)),
                       .query_tokens = int32_t(queries.size(-1)),
                       .key_tokens = int32_t(keys.size(-2))},
                      reader.plan(plan));
}

cpu::PlanSizes read_sizes(py::handle plan) {
  const View queries(plan.attr(PACKATTN_NAME("queries"))), keys(plan.attr(PACKATTN_NAME("keys")));
  const int64_t room = View(plan.attr(PACKATTN_NAME("slots"))).size(-2) - kClasses * sizeof(int32_t) / sizeof(Slot);
  return {int32_t(queries.size(-3)), int32_t(queries.size(-2)), int32_t(keys.size(-2)), room};
}

void verify_plan_on_cpu(py::handle plan) {
  Reader reader(dlpack::kCpu);
  cpu::verify(reader.plan(plan), read_sizes(plan), py::len(plan.attr(PACKATTN_NAME("cuts"))) > 0);
}

// Attention

template <class Struct>
Struct read_attention(Reader& reader, py::handle arguments, py::handle out, py::handle lse) {
  const View query(arguments.attr(PACKATTN_NAME("query"))), value(arguments.attr(PACKATTN_NAME("value")));
  Struct attention{Attention{.dtype = query.dtype(),
                             .sizes = {.batch = int32_t(query.size(-4)),
                                       .query_tokens = int32_t(query.size(-3)),
                                       .key_tokens = int32_t(value.size(-3)),
                                       .heads = int32_t(query.size(-2)),
                                       .key_heads = int32_t(value.size(-2)),
                                       .head_size = int32_t(query.size(-1)),
                                       .value_size = int32_t(value.size(-1))},
                             .plan = reader.plan(arguments)}};
  reader.fields(arguments, attention);
  reader.read(PACKATTN_NAME("out"), out, attention.out);
  reader.read(PACKATTN_NAME("lse"), lse, attention.lse);
  return attention;
}

template <bool kAllLean>
void forward_on_cpu(py::handle arguments, py::handle out, py::handle lse, int instruction_set, int threads) {
  Reader reader(dlpack::kCpu);
  const auto attention = read_attention<cpu::Attention>(reader, arguments, out, lse);
  const py::gil_scoped_release unlocked;
  cpu::attend(attention, nullptr, cpu::InstructionSet(instruction_set), threads, kAllLean);
}

template <bool kAllLean>
void backward_on_cpu(py::handle arguments, py::handle upstream, py::handle written, int instruction_set, int threads) {
  Reader reader(dlpack::kCpu);
  const auto attention = read_attention<cpu::Attention>(reader, arguments, upstream.attr(PACKATTN_NAME("out")),
                                                        upstream.attr(PACKATTN_NAME("lse")));
  Gradients gradients;
  reader.field(upstream, PACKATTN_NAME("grad_out"), gradients.out);
  reader.field(upstream, PACKATTN_NAME("grad_lse"), gradients.lse);
  reader.field(written, PACKATTN_NAME("query"), gradients.query);
  reader.field(written, PACKATTN_NAME("key"), gradients.key);
  reader.field(written, PACKATTN_NAME("value"), gradients.value);
  reader.field(written, PACKATTN_NAME("delta"), gradients.delta);
  const py::gil_scoped_release unlocked;
  cpu::attend(attention, &gradients, cpu::InstructionSet(instruction_set), threads, kAllLean);
}

py::tuple list_tasks_on_cpu(py::handle arguments, py::handle out, py::handle lse, bool backward, int instruction_set,
                            int threads) {
  Reader reader(dlpack::kCpu);
  return list_tasks(read_attention<cpu::Attention>(reader, arguments, out, lse), backward,
                    cpu::InstructionSet(instruction_set), threads);
}

#ifdef PACKATTN_CUDA
// `architecture` is the one that the kernel was written for: 80 or 90.
void forward_on_gpu(int architecture, py::handle arguments, py::handle out, py::handle lse, bool branches,
                    py::handle tickets) {
  Reader reader(dlpack::kCuda);
  const View scratch(tickets);
  const driver::OnDevice on_device(scratch.device_index);
  const cuda::Launch launch{scratch.device_index, current_stream(dlpack::kCuda, scratch.device_index), branches,
                            scratch.address<int32_t>()};
  const auto attention = read_attention<Attention>(reader, arguments, out, lse);
  (architecture == 90 ? cuda::forward_sm90 : cuda::forward_sm80)(attention, launch);
}
#endif

}  // namespace

PYBIND11_MODULE(_C, module) {
  connect();
  module.def("replayed", [](const py::function& function) {
    return as_function("replayed", std::make_unique<Replayed>(function));
  });
  module.attr("step") = as_function("step", std::make_unique<TakeStep>());
  module.def("forget", &forget);
  module.def("launcher", [](const py::function& launch_by_triton, const py::list& constexprs, const py::type& map) {
    return as_function("launch", std::make_unique<Launcher>(launch_by_triton, constexprs, map));
  });
  define(module, "check_storage", &check_storage);
  define(module, "seal", &seal);
  define(module, "unless_sealed", &unless_sealed);
  module.def("fingerprint", [](py::handle writes, py::handle first, py::handle second) {
    return fingerprint(writes, {first, second});
  });

  module.def("check_offsets", &check_offsets);
  module.def("check_parents", &check_parents);
  define(module, "cpu_plan_offsets", &plan_offsets_on_cpu);
  module.def("cpu_list_slots", &list_slots_on_cpu);
  module.def("cpu_plan_intervals", &plan_intervals_on_cpu);
  module.def("cpu_plan_trees", &plan_trees_on_cpu);
  module.def("cpu_verify_plan", &verify_plan_on_cpu);

  define(module, "cpu_forward", &forward_on_cpu<false>);
  define(module, "cpu_backward", &backward_on_cpu<false>);
  module.def("cpu_lean_forward", &forward_on_cpu<true>);
  module.def("cpu_lean_backward", &backward_on_cpu<true>);
  module.def("cpu_list_tasks", &list_tasks_on_cpu);
  module.def("cpu_convolve", &convolve_on_cpu);
  module.def("cpu_recur", &recur_on_cpu);
#ifdef PACKATTN_CUDA
  module.attr("cuda_version") = PACKATTN_CUDA;
  define(module, "cuda_forward", &forward_on_gpu);
#endif
}

}  // namespace packattn::python
