#include "cpu/attention.h"

#include "cpu/threads.h"

namespace packattn::cpu {

Kernel run_portable, run_avx2, run_avx512, run_avx512_bf16;

namespace {

#ifdef __x86_64__
constexpr Kernel* kKernels[] = {run_portable, run_avx2, run_avx512, run_avx512_bf16};
#else
constexpr Kernel* kKernels[] = {run_portable};
#endif

// The results are contiguous.
void advise_results(const Attention& attention, const Gradients* gradients) {
  const Sizes& sizes = attention.sizes;
  const size_t bytes = size_t(sizes.batch) * element_bytes(attention.dtype);
  const size_t query_bytes = bytes * sizes.query_tokens * sizes.heads,
               key_bytes = bytes * sizes.key_tokens * sizes.key_heads;
  if (!gradients) return advise_huge_pages(attention.out.data, query_bytes * sizes.value_size);
  advise_huge_pages(gradients->query.data, query_bytes * sizes.head_size);
  advise_huge_pages(gradients->key.data, key_bytes * sizes.head_size);
  advise_huge_pages(gradients->value.data, key_bytes * sizes.value_size);
}

}  // namespace

void attend(const Attention& attention, const Gradients* gradients, InstructionSet instruction_set, int threads,
            bool all_lean) {
  advise_results(attention, gradients);
  Schedule schedule(attention, gradients != nullptr, count_packed(instruction_set), threads);
  // Only taking scratch can throw, and that comes before a thread's first task.
  run_on_threads(schedule.workers(), threads, [&](int worker, Scratch& scratch) {
    Layout layout = schedule.layout(worker);
    layout.lean |= all_lean;
    scratch.reserve(count_matrix_bytes(attention, layout));
    kKernels[int(instruction_set)](attention, gradients, schedule, layout, scratch);
  });
}

}  // namespace packattn::cpu
