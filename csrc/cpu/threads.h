// Runs a kernel on torch's OpenMP threads.
#pragma once

#include <functional>

#include "cpu/scratch.h"

namespace packattn::cpu {

// Calls work(worker, scratch) once on each of `workers` threads, out of torch's `threads`. If a call throws, this
// throws once all have ended, so one that throws must leave none waiting for it.
void run_on_threads(int workers, int threads, const std::function<void(int, Scratch&)>& work);

}  // namespace packattn::cpu
