// PTX instructions that both forward kernels use. https://docs.nvidia.com/cuda/parallel-thread-execution/
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace packattn::cuda {

constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <class Element>
constexpr bool kIsHalf = std::is_same_v<Element, __half>;

__device__ inline int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same in every lane.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Value>
__device__ Value* shared_at(uint32_t address) {
  return static_cast<Value*>(__cvta_shared_to_generic(address));
}

__device__ inline float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds two values into one register, the first in the low half.
template <class Element>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsHalf<Element>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Tiles lie in shared memory as panels of 64 columns. Within a panel's 128-byte rows the 16-byte chunks are permuted
// by the row, which is TMA's and wgmma's 128-byte swizzle and keeps ldmatrix free of bank conflicts.
constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelChunks = 8;

template <int kRows>
__device__ uint32_t chunk_offset(int row, int chunk) {
  return (chunk / 8 * kRows + row) * kPanelRowBytes + ((chunk ^ row) & 7) * 16;
}

}  // namespace packattn::cuda
