// Lets a Clang build share torch's threads.
//
// Clang turns `#pragma omp` into calls to LLVM's OpenMP runtime. torch runs on GNU's, libgomp, and a second runtime
// would bring a second pool of threads to compete with it. So this file gives those calls to libgomp. It has only what
// the kernels use, `parallel` and `critical`: any other construct leaves a symbol undefined, and the module then fails
// to import.
#include <array>
#include <cstdarg>
#include <tuple>
#include <utility>

namespace {

// A parallel region is a function of two thread numbers and the variables that it captures, each one word.
struct Region {
  void (*function)(int*, int*, ...);
  std::array<void*, 15> captures;
};

thread_local unsigned next_team_size = 0;  // 0 for the default

}  // namespace

extern "C" {

void GOMP_parallel(void (*function)(void*), void* data, unsigned threads, unsigned flags);
void GOMP_critical_start();
void GOMP_critical_end();

int __kmpc_global_thread_num(void*) { return 0; }  // only ever passed back to the functions here
void __kmpc_push_num_threads(void*, int, int threads) { next_team_size = threads; }
void __kmpc_critical(void*, int, void*) { GOMP_critical_start(); }
void __kmpc_end_critical(void*, int, void*) { GOMP_critical_end(); }

void __kmpc_fork_call(void*, int count, void (*function)(int*, int*, ...), ...) {
  Region region{function, {}};
  va_list captures;
  va_start(captures, function);
  for (int index = 0; index < count; ++index) region.captures.at(index) = va_arg(captures, void*);
  va_end(captures);
  auto run = [](void* data) {
    const Region& region = *static_cast<Region*>(data);
    int thread = 0;
    std::apply([&](auto... words) { region.function(&thread, &thread, words...); }, region.captures);
  };
  GOMP_parallel(run, &region, std::exchange(next_team_size, 0), 0);
}

}  // extern "C"
