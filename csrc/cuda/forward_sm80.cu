// The forward on sm_80 and later, with mma.sync. Values are copied in during the product with the keys, and the next
// keys during the product with the values, so one buffer of each is enough.
#include "cuda/launch.cuh"
#include "cuda/ptx/ampere.cuh"
#include "cuda/softmax.cuh"

namespace packattn::cuda {
namespace {

constexpr int kParts = 2, kRows = kParts * kPartRows;

template <class ElementType, int kHeadSize, bool kHasBranches>
struct Config {
  using Element = ElementType;
  static constexpr bool kBranches = kHasBranches;
  static constexpr int kSize = kHeadSize, kChunks = kSize / 8;
  // A warp takes this many bands of 16 rows. Two halve its reads of shared memory, where the registers allow.
  static constexpr int kBands = kSize == 256 ? 1 : 2;
  static constexpr int kKeys = kSize == 64 ? 64 : 32;
  static constexpr int kThreads = 2 * kRows / kBands;
  static constexpr int kBlocksPerProcessor = kSize == 256 ? 1 : 2;
};

struct Params {
  Attention attention;
  Tiling tiling;
  int* tickets;
};

template <class C>
struct Shared {
  uint8_t rows[kRows * C::kSize * 2];  // the queries, and then the output
  uint8_t keys[C::kKeys * C::kSize * 2], values[C::kKeys * C::kSize * 2];
  // Kept here because the main loop needs every register.
  Tile tile;
  Schedule<C::kBranches> schedules[32];
};

__device__ inline uint4* chunk_at(const Tensor& tensor, int batch, int token, int head, int chunk) {
  const int64_t offset = batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
  return reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor.data) + offset) + chunk;
}

// Calls move(shared offset, global address, whether it exists) for each 16 bytes of the warp's own rows.
template <class C, class Move>
__device__ void for_each_row_chunk(const Params& params, const Tile& tile, const Tensor& tensor, int size,
                                   int first_row, Move move) {
#pragma unroll 1
  for (int row = first_row + lane_index() / 8; row < first_row + 16 * C::kBands; row += 4) {
    const Row place(params.tiling, tile, row / kPartRows, row % kPartRows);
#pragma unroll
    for (int panel = 0; panel < C::kChunks / 8; ++panel) {
      const int chunk = 8 * panel + lane_index() % 8;
      move(chunk_offset<kRows>(row, chunk), chunk_at(tensor, tile.batch, place.token, place.head, chunk),
           place.real && 8 * chunk < size);
    }
  }
}

template <class C>
__device__ void copy_keys(uint8_t* buffer, const Tile& tile, const Tensor& tensor, int size, int first_key) {
#pragma unroll
  for (int pass = 0; pass < C::kKeys * 8 / C::kThreads; ++pass) {
    const int row = pass * C::kThreads / 8 + threadIdx.x / 8;
#pragma unroll
    for (int panel = 0; panel < C::kChunks / 8; ++panel) {
      const int chunk = 8 * panel + threadIdx.x % 8;
      copy_async(shared_address(buffer) + chunk_offset<C::kKeys>(row, chunk),
                 chunk_at(tensor, tile.batch, first_key + row, tile.key_head, chunk),
                 first_key + row < tile.keys.end && 8 * chunk < size);
    }
  }
}

template <class C>
__device__ void multiply_keys(float (&scores)[C::kBands][C::kKeys / 2], const Shared<C>& shared, int first_row) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < C::kSize / 16; ++step) {
    uint32_t queries[C::kBands][4], keys[4];
#pragma unroll
    for (int band = 0; band < C::kBands; ++band) {
      load_matrices(queries[band], shared_address(shared.rows) +
                                       chunk_offset<kRows>(first_row + 16 * band + lane % 16, 2 * step + lane / 16));
    }
#pragma unroll
    for (int key = 0; key < C::kKeys; key += 16) {
      load_matrices(keys, shared_address(shared.keys) +
                              chunk_offset<C::kKeys>(key + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) {
        mma<typename C::Element>(scores[band] + key / 2, queries[band], keys);
        mma<typename C::Element>(scores[band] + key / 2 + 4, queries[band], keys + 2);
      }
    }
  }
}

template <class C>
__device__ void multiply_values(float (&out)[C::kBands][C::kSize / 2],
                                const uint32_t (&weights)[C::kBands][C::kKeys / 4], const Shared<C>& shared) {
  const int lane = lane_index();
#pragma unroll
  for (int key = 0; key < C::kKeys; key += 16) {
#pragma unroll
    for (int step = 0; step < C::kSize / 16; ++step) {
      uint32_t values[4];
      load_matrices_transposed(
          values, shared_address(shared.values) + chunk_offset<C::kKeys>(key + lane % 16, 2 * step + lane / 16));
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) {
        mma<typename C::Element>(out[band] + 8 * step, weights[band] + key / 4, values);
        mma<typename C::Element>(out[band] + 8 * step + 4, weights[band] + key / 4, values + 2);
      }
    }
  }
}

template <class C>
__device__ void attend(const Params& params, Shared<C>& shared, const Tile& tile) {
  const Attention& attention = params.attention;
  const Sizes& sizes = attention.sizes;
  const int first_row = warp_index() * 16 * C::kBands, part = first_row / kPartRows,
            row_in_part = first_row % kPartRows;
  const bool has_rows = Row(params.tiling, tile, part, row_in_part).real;

  Softmax softmax[C::kBands];
  float out[C::kBands][C::kSize / 2] = {};
#pragma unroll
  for (int band = 0; band < C::kBands; ++band)
    softmax[band].start(attention, params.tiling, tile, part, row_in_part + 16 * band);
  if (tile.keys.size() > 0) {
    for_each_row_chunk<C>(params, tile, attention.query, sizes.head_size, first_row,
                          [&](uint32_t offset, const uint4* from, bool valid) {
                            copy_async(shared_address(shared.rows) + offset, from, valid);
                          });
    copy_keys<C>(shared.keys, tile, attention.key, sizes.head_size, tile.keys.begin);
  }

#pragma unroll 1
  for (int first_key = tile.keys.begin, next_key; first_key < tile.keys.end; first_key = next_key) {
    float scores[C::kBands][C::kKeys / 2] = {};
    wait_for_copies();
    __syncthreads();
    copy_keys<C>(shared.values, tile, attention.value, sizes.value_size, first_key);
    if (has_rows) multiply_keys<C>(scores, shared, first_row);

    wait_for_copies();
    __syncthreads();
    next_key = first_key + C::kKeys;
    if (next_key < tile.keys.end) {
      next_key = first_key + tiles_to_next<C, 1>(attention, tile, first_key) * C::kKeys;
      copy_keys<C>(shared.keys, tile, attention.key, sizes.head_size, next_key);
    }
    if (!has_rows) continue;
    const KeyEnds<C::kBranches, C::kKeys> ends(attention, tile, first_key);
    uint32_t weights[C::kBands][C::kKeys / 4];
#pragma unroll
    for (int band = 0; band < C::kBands; ++band) {
      softmax[band].weigh(attention, scores[band], first_key, ends);
      softmax[band].rescale(out[band]);
      pack_weights<typename C::Element>(scores[band], weights[band]);
    }
    multiply_values<C>(out, weights, shared);
  }
  if (!has_rows) return;

  // The output goes through the warp's own rows of shared memory, to leave in whole lines.
#pragma unroll
  for (int band = 0; band < C::kBands; ++band) {
    uint32_t pairs[C::kSize / 4];
    softmax[band].template finish<typename C::Element>(attention, params.tiling, tile, part, row_in_part + 16 * band,
                                                       out[band], pairs);
#pragma unroll
    for (int i = 0; i < C::kSize / 4; ++i) {
      const int row = first_row + 16 * band + lane_index() / 4 + i % 2 * 8;
      reinterpret_cast<uint32_t*>(shared.rows + chunk_offset<kRows>(row, i / 2))[lane_index() % 4] = pairs[i];
    }
  }
  __syncwarp();
  for_each_row_chunk<C>(params, tile, attention.out, sizes.value_size, first_row,
                        [&](uint32_t offset, uint4* to, bool valid) {
                          if (valid) *to = *reinterpret_cast<const uint4*>(shared.rows + offset);
                        });
}

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             C::kBlocksPerProcessor) void forward_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (warp_index() == 0) shared.schedules[lane_index()].start();
  while (true) {
    if (warp_index() == 0) {
      auto schedule = shared.schedules[lane_index()];
      const Tile tile = schedule.next(params.attention, params.tiling, params.tickets);
      shared.schedules[lane_index()] = schedule;
      if (lane_index() == 0) shared.tile = tile;
    }
    __syncthreads();
    if (shared.tile.queries.size() == 0) break;
    attend<C>(params, shared, shared.tile);
    __syncthreads();
  }
}

}  // namespace

void forward_sm80(const Attention& attention, const Launch& launch) {
  dispatch(attention, launch, [&]<class Element, int kSize, bool kBranches>() {
    using C = Config<Element, kSize, kBranches>;
    static_assert(sizeof(Shared<C>) <= 99 << 10, "sm_86 and sm_89 have no more");
    const Params params{attention, Tiling(attention.sizes, kParts), launch.tickets};
    launch_persistent(forward_kernel<C>, C::kThreads, sizeof(Shared<C>), C::kBlocksPerProcessor, launch, params);
  });
}

}  // namespace packattn::cuda
