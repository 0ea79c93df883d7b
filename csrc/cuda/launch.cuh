// The host's side of launching a persistent forward kernel.
#pragma once

#include <cudaTypedefs.h>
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

// The module does not link the driver, so that it loads on a machine with none.
template <class Function>
Function driver_function(const char* name) {
  void* function;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

// Gives a fresh thread the device's primary context. A context that the caller has made current on this device, such
// as a green one, must stay: the stream belongs to it, and cudaSetDevice would replace it.
inline void ensure_context(int device) {
  static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  int current_device;
  get_context(&context);
  check(cudaGetDevice(&current_device));
  if (!context || current_device != device) check(cudaSetDevice(device));
}

// Calls run.template operator()<Element, kSize, kBranches>() for the smallest built head size that holds the real ones.
template <class Run>
void dispatch(const Attention& attention, const Launch& launch, Run run) {
  ensure_context(launch.device);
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
