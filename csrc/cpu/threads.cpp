#include "cpu/threads.h"

#include <omp.h>

#include <cfenv>
#include <exception>

namespace packattn::cpu {

void run_on_threads(int workers, int threads, const std::function<void(int, Scratch&)>& work) {
  auto run = [&](int worker) {
    thread_local Scratch scratch;
    scratch.rewind();
    work(worker, scratch);
  };
  if (workers <= 1) return run(0);

  // torch.set_flush_denormal reaches the calling thread alone, and every thread must round alike.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::exception_ptr failure;
  // A smaller team would make OpenMP end the other threads, and start them again for torch's next op.
#pragma omp parallel num_threads(threads)
  if (omp_get_thread_num() < workers) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    try {
      run(omp_get_thread_num());
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
    std::fesetenv(&own);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace packattn::cpu
