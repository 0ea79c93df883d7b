#include "cpu/attention.h"

#include <omp.h>

#include <cfenv>
#include <exception>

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

void attend(const Attention& attention, const Gradients* gradients, InstructionSet instruction_set, int threads) {
  advise_results(attention, gradients);
  Schedule schedule(attention, gradients != nullptr, threads);
  auto work = [&] {
    thread_local Scratch scratch;
    scratch.rewind();
    kKernels[int(instruction_set)](attention, gradients, schedule, scratch);
  };
  if (schedule.workers() <= 1) return work();

  // torch.set_flush_denormal reaches the calling thread alone, and every thread must round alike.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::exception_ptr failure;
  // A smaller team would make OpenMP end the other threads, and start them again for torch's next op.
#pragma omp parallel num_threads(threads)
  if (omp_get_thread_num() < schedule.workers()) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    try {
      work();
    } catch (...) {  // Only taking scratch can throw, and that comes before a thread's first task.
#pragma omp critical
      failure = std::current_exception();
    }
    std::fesetenv(&own);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace packattn::cpu
