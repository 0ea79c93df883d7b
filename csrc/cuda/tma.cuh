// TMA copies that stop at a document's end, and the rings of barriers that they move through.
#pragma once

#include <cuda/ptx>

#include "cuda/launch.cuh"
#include "cuda/ptx/hopper.cuh"

namespace packattn::cuda {

namespace ptx = ::cuda::ptx;

// Moves boxes of [tokens, heads, 64 columns], that stop at the end of a span of tokens: a load fills the rest with
// zeros, and a store drops it.
//
// TMA clips only at the end of a dimension, so the tokens are spread over three dimensions. The first is kExtent long,
// and a copy starts the span's length before its end. The second moves on to where the span ends, over all batch rows.
// The third moves back by kExtent tokens, as addresses wrap at 2^64. An earlier base address would not do instead:
// clipped elements touch it.
struct ClippedMap {
  static constexpr int kExtent = 1 << 30;

  CUtensorMap map;
  int batch_tokens;  // the batch stride, which Python has made a whole number of token strides

  ClippedMap(const Tensor& tensor, int heads, int size, int box_tokens, int box_heads)
      : batch_tokens(tensor.batch_stride ? tensor.batch_stride / tensor.token_stride : 0) {
    static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
    const uint64_t token_bytes = 2 * tensor.token_stride;
    const uint64_t extents[] = {uint64_t(size), uint64_t(heads), kExtent, kExtent + 1, kExtent + 1};
    const uint64_t strides[] = {uint64_t(2 * tensor.head_stride), token_bytes, token_bytes, (1ull << 34) - token_bytes};
    const uint32_t box[] = {kPanelColumns, uint32_t(box_heads), uint32_t(box_tokens), 1, 1}, steps[] = {1, 1, 1, 1, 1};
    const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, tensor.data, extents, strides, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
      throw std::runtime_error("packattn: cuTensorMapEncodeTiled gave error " + std::to_string(status));
  }

  __device__ void load(void* to, int batch, Span tokens, int head, int panel, uint64_t* barrier) const {
    const int32_t at[] = {panel * kPanelColumns, head, kExtent - tokens.size(), batch * batch_tokens + tokens.end,
                          kExtent};
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, at, barrier);
  }

  __device__ void store(const void* from, int batch, Span tokens, int head, int panel) const {
    const int32_t at[] = {panel * kPanelColumns, head, kExtent - tokens.size(), batch * batch_tokens + tokens.end,
                          kExtent};
    ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, at, from);
  }
};

// One barrier for each of a ring's stages. The n-th use of the ring takes stage n % kStages.
template <int kStages>
struct Barriers {
  uint64_t stages[kStages];

  __device__ void init(int arrivals) {
    for (uint64_t& stage : stages) ptx::mbarrier_init(&stage, arrivals);
  }

  __device__ uint64_t* at(uint32_t use) { return &stages[use % kStages]; }

  __device__ void arrive(uint32_t use) { ptx::mbarrier_arrive(at(use)); }

  __device__ void expect(uint32_t use, uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, at(use), bytes);
  }

  __device__ void wait(uint32_t use) {
    while (!ptx::mbarrier_try_wait_parity(at(use), use / kStages % 2)) {
    }
  }

  // Waits for the use that had this stage before, if there was one.
  __device__ void wait_for_previous(uint32_t use) { wait(use + kStages); }
};

}  // namespace packattn::cuda
