// The host's side of launching a persistent forward kernel.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/forward.h"
#include "cuda/ptx/common.cuh"

namespace packattn::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("packattn: ") + cudaGetErrorString(status));
}

// Calls run.template operator()<Element, kSize, kBranches>() for the smallest built head size that holds the real ones.
template <class Run>
void dispatch(const Attention& attention, const Launch& launch, Run run) {
  // This copy of the runtime binds the device's context to the thread, which a fresh thread lacks.
  check(cudaSetDevice(launch.device));
  const int size = std::max(attention.sizes.head_size, attention.sizes.value_size);
  auto for_size = [&]<class Element, int kSize>() {
    if (launch.branches) return run.template operator()<Element, kSize, true>();
    run.template operator()<Element, kSize, false>();
  };
  auto for_element = [&]<class Element>() {
    if (size <= 64) return for_size.template operator()<Element, 64>();
    if (size <= 128) return for_size.template operator()<Element, 128>();
    for_size.template operator()<Element, 256>();
  };
  if (attention.dtype == Dtype::kFloat16) return for_element.template operator()<__half>();
  for_element.template operator()<__nv_bfloat16>();
}

// Clears the ticket counter and fills the device with blocks.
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
