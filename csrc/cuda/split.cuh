// Past 256 columns, the output of 16 rows outgrows a warp's registers. Two warps then share those rows, and take the
// panels of 64 columns in turn. Each multiplies its own panels of the queries and keys, the two add up their partial
// scores through shared memory, both form the same weights, and each multiplies them by its own panels of the values.
// So no product is done twice.
#pragma once

#include "cuda/schedule.cuh"

namespace packattn::cuda {

// Where a warp's own chunk lies among all, counted from that warp's first.
template <class C>
__device__ constexpr int spread_chunk(int own_chunk) {
  return own_chunk / kPanelChunks * kPanelChunks * C::kSplit + own_chunk % kPanelChunks;
}

// Whether a tensor with this many columns leaves each warp's last panel empty, so that it is neither moved nor used.
template <class C>
__device__ bool skips_last_panel(int size) {
  return C::kSplit > 1 && size <= C::kHeadSize - C::kSplit * kPanelColumns;
}

// A side for each warp of a pair. A lane reads only what the same lane of its partner wrote.
template <class C>
struct PartialScores {
  static constexpr int kCount = C::kKeys / 2;

  float4 sides[2][kPartRows / 16][kCount / 4][32];

  // `first_row` is the pair's first row.
  __device__ void put(int side, int first_row, const float (&scores)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      sides[side][first_row / 16][i / 4][lane_index()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  }

  // Addition commutes, so both warps get the same bits.
  __device__ void add(int side, int first_row, float (&scores)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 other = sides[side][first_row / 16][i / 4][lane_index()];
      scores[i] += other.x, scores[i + 1] += other.y, scores[i + 2] += other.z, scores[i + 3] += other.w;
    }
  }
};

template <class C>
  requires(C::kSplit == 1)
struct PartialScores<C> {};

}  // namespace packattn::cuda
