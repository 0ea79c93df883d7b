// The host's side of launching a persistent forward kernel.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/forward.h"

namespace packattn::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("packattn: ") + cudaGetErrorString(status));
}

// The module does not link the driver, so that it loads on a machine with none.
template <class Function>
Function driver_function(const char* name) {
  void* function;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

// The shared memory that the driver keeps for itself in each block.
constexpr int kReservedSharedBytes = 1 << 10;

// Clears the ticket counter and fills the device with blocks. A block that did not fit would hold its first ticket, one
// of the longest, until the others had finished.
template <class... Arguments>
void launch_persistent(void (*kernel)(Arguments...), int threads, int shared_bytes, int blocks_per_processor,
                       const Launch& launch, const Arguments&... arguments) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  int processors;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, launch.device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaMemsetAsync(launch.tickets, 0, sizeof(int32_t), stream));
  kernel<<<processors * blocks_per_processor, threads, shared_bytes, stream>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace packattn::cuda
