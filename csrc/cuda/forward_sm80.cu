// The forward on sm_80 and later, with mma.sync. Where the card has room for two stages of keys and values, the next
// tile's are copied in during all of this one's work, and a tile takes one barrier. With one stage, values are copied
// in during the product with the keys, and the next keys during the product with the values. The bits are the same.
//
// Past head size 256 two warps share each row, as split.cuh describes. Queries, keys and values then do not fit shared
// memory together, so the queries move on to registers and leave their buffer to the values and the partial scores.
#include <algorithm>

#include "cuda/builds.cuh"
#include "cuda/dropout.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/ampere.cuh"
#include "cuda/softmax.cuh"
#include "cuda/split.cuh"

namespace packattn::cuda {
namespace {

template <class B>
struct Config : B {
  static constexpr int kParts = 2 / B::kSplit, kRows = kParts * kPartRows;
  // A warp takes this many bands of 16 rows. Two halve its reads of shared memory, where the registers allow.
  static constexpr int kBands = B::kValueSize >= 256 ? 1 : 2;
  static constexpr int kKeys = B::kHeadSize <= (B::kDropout ? 64 : 96) ? 64 : 32;  // as the registers allow
  static constexpr int kRowWarps = kRows / (16 * kBands), kThreads = 32 * kRowWarps * B::kSplit;
  static constexpr int kBlocksPerProcessor = kBands;  // eight warps, with 255 registers for each thread
  // The 16-byte chunks in a panel's row, and so the threads that copy it. Head size 96 has three half-width panels.
  static constexpr int kWidth = B::kHeadSize % kPanelColumns ? kPanelChunks / 2 : kPanelChunks;
  static_assert(B::kOwnHeadSize % (8 * kWidth) == 0 && B::kOwnValueSize % (8 * kWidth) == 0);
  static_assert(kKeys * kWidth % kThreads == 0, "the threads copy a panel of keys in whole passes");
};

struct Params {
  Attention attention;
  Tiling tiling;
  int* tickets;
  DropoutRate dropout;
  bool two_stages;
};

template <class C>
struct Shared {
  static constexpr int kValueBytes = C::kKeys * C::kValueSize * 2;
  struct Stage {
    alignas(128) uint8_t keys[C::kKeys * C::kHeadSize * 2];
    uint8_t values_unless_split[C::kSplit > 1 ? 1 : kValueBytes];
  };

  uint8_t rows[C::kRows * C::kHeadSize * 2];  // the queries, and then the output
  static_assert(sizeof(Stage::keys) % 128 == 0, "for `Cursor`");
  static_assert(kValueBytes + sizeof(PartialScores<C>) <= sizeof(rows));
  // Kept here because the main loop needs every register.
  Tile tile;
  Schedule<C> schedules[Schedule<C>::kLanes];
  Stage stages[2];  // last, so that a launch can leave out the second

  __device__ uint8_t* keys(int stage) { return stages[stage].keys; }
  __device__ uint8_t* values(int stage) { return C::kSplit > 1 ? rows : stages[stage].values_unless_split; }
  __device__ PartialScores<C>& partial_scores() { return *reinterpret_cast<PartialScores<C>*>(rows + kValueBytes); }
};

// A lane's place in a buffer of `kRows` rows, from which it steps by constants. Eight rows of a chunk cover every bank.
template <class C, int kRows>
class Cursor {
 public:
  __device__ Cursor(const uint8_t* buffer, int panel, uint32_t row, uint32_t chunk)
      : address_(shared_address(buffer) + (panel * kRows + row) * kRowBytes +
                 (chunk ^ row * C::kWidth / kPanelChunks) % C::kWidth * 16) {}

  // `rows` is a multiple of 8, which keeps the swizzle, and `chunks` shares no bit with the cursor's own chunk.
  __device__ uint32_t at(int rows, int chunks) const {
    return (address_ ^ chunks % C::kWidth * 16) + (chunks / C::kWidth * kRows + rows) * kRowBytes;
  }

 private:
  static constexpr int kRowBytes = 16 * C::kWidth;
  uint32_t address_;
};

// The rows and panels that a warp takes.
template <class C>
struct Share {
  int first_row, first_panel;

  __device__ explicit Share(int warp)
      : first_row((C::kSplit > 1 ? warp % C::kRowWarps : warp) * 16 * C::kBands),
        first_panel(C::kSplit > 1 ? warp / C::kRowWarps : 0) {}
};

// Whether a tensor with `size` columns has none in this one of a warp's chunks, nor in any later.
template <class C>
__device__ bool is_past(int own_chunk, int size) {
  return own_chunk == C::kOwnHeadSize / 8 - kPanelChunks && skips_last_panel<C>(size);
}

__device__ inline uint4* chunk_at(const Tensor& tensor, int batch, int token, int head, int chunk) {
  const int64_t offset = batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
  return reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor.data) + offset) + chunk;
}

// Calls move(shared address, global address, whether it exists) for each 16 bytes of the warp's own share.
template <class C, int kOwnSize, class Move>
__device__ void for_each_row_chunk(const Params& params, const Shared<C>& shared, const Tensor& tensor, int size,
                                   Share<C> share, Move move) {
  const Tile tile = shared.tile;
  const int lane_chunk = lane_index() % C::kWidth, chunk = share.first_panel * kPanelChunks + lane_chunk;
  const int end_row = share.first_row + 16 * C::kBands;
#pragma unroll 1
  for (int row = share.first_row + lane_index() / C::kWidth; row < end_row; row += 32 / C::kWidth) {
    const Row place(params.tiling, tile, row / kPartRows, row % kPartRows);
    const Cursor<C, C::kRows> cursor(shared.rows, share.first_panel, row, lane_chunk);
    uint4* first = chunk_at(tensor, tile.batch, place.token, place.head, chunk);
    const int chunks = place.real ? size / 8 - chunk : 0;
#pragma unroll
    for (int own_chunk = 0; own_chunk < kOwnSize / 8; own_chunk += C::kWidth) {
      const int step = spread_chunk<C>(own_chunk);
      move(cursor.at(0, step), first + step, step < chunks);
    }
  }
}

template <class C, int kSize>
__device__ void copy_keys(uint8_t* buffer, const Tile& tile, const Tensor& tensor, int size, int first_key) {
  const int row = threadIdx.x / C::kWidth, chunk = threadIdx.x % C::kWidth;
  const int rows = tile.keys.end - first_key - row;
  const Cursor<C, C::kKeys> cursor(buffer, 0, row, chunk);
  const uint4* first = chunk_at(tensor, tile.batch, first_key + row, tile.key_head, chunk);
#pragma unroll
  for (int down = 0; down < C::kKeys; down += C::kThreads / C::kWidth) {
    const uint4* from = first + down / 8 * tensor.token_stride;
    const int chunks = down < rows ? size / 8 - chunk : 0;
#pragma unroll
    for (int step = 0; step < kSize / 8; step += C::kWidth)
      copy_async(cursor.at(down, step), from + step, step < chunks);
  }
}

// A warp's queries, as the left operands of the product with the keys. Each step takes 16 columns.
template <class C>
class Queries {
 public:
  __device__ Queries(const Shared<C>& shared, Share<C> share)
      : cursor_(shared.rows, share.first_panel, share.first_row + lane_index() % 16, lane_index() / 16) {}

  // Call this once the warp's copies have started. From the next barrier on, a split build may reuse their buffer.
  __device__ void keep() {
    if constexpr (C::kSplit > 1) {
      wait_for_copies();
      __syncwarp();
#pragma unroll
      for (int step = 0; step < C::kOwnHeadSize / 16; ++step) load(kept_[step], 0, step);
    }
  }

  __device__ void get(uint32_t (&operand)[4], int band, int step) const {
    if constexpr (C::kSplit == 1) {
      load(operand, band, step);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) operand[i] = kept_[step][i];
    }
  }

 private:
  __device__ void load(uint32_t (&operand)[4], int band, int step) const {
    load_matrices(operand, cursor_.at(16 * band, spread_chunk<C>(2 * step)));
  }

  static_assert(C::kSplit == 1 || C::kBands == 1);
  Cursor<C, C::kRows> cursor_;
  uint32_t kept_[C::kOwnHeadSize / 16][4];
};

template <class C>
__device__ void multiply_keys(float (&scores)[C::kBands][C::kKeys / 2], const Queries<C>& queries,
                              const uint8_t* buffer, Share<C> share, int size) {
  const int lane = lane_index();
  const Cursor<C, C::kKeys> cursor(buffer, share.first_panel, lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < C::kOwnHeadSize / 16; ++step) {
    if (is_past<C>(2 * step, size)) break;
    uint32_t rows[C::kBands][4], keys[4];
#pragma unroll
    for (int band = 0; band < C::kBands; ++band) queries.get(rows[band], band, step);
#pragma unroll
    for (int key = 0; key < C::kKeys; key += 16) {
      load_matrices(keys, cursor.at(key, spread_chunk<C>(2 * step)));
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) {
        mma<typename C::Element>(scores[band] + key / 2, rows[band], keys);
        mma<typename C::Element>(scores[band] + key / 2 + 4, rows[band], keys + 2);
      }
    }
  }
}

template <class C>
__device__ void multiply_values(float (&out)[C::kBands][C::kOwnValueSize / 2],
                                const uint32_t (&weights)[C::kBands][C::kKeys / 4], const uint8_t* buffer,
                                Share<C> share, int size) {
  const Cursor<C, C::kKeys> cursor(buffer, share.first_panel, lane_index() % 16, lane_index() / 16);
#pragma unroll
  for (int key = 0; key < C::kKeys; key += 16) {
#pragma unroll
    for (int step = 0; step < C::kOwnValueSize / 16; ++step) {
      if (is_past<C>(2 * step, size)) break;
      uint32_t values[4];
      load_matrices_transposed(values, cursor.at(key, spread_chunk<C>(2 * step)));
#pragma unroll
      for (int band = 0; band < C::kBands; ++band) {
        mma<typename C::Element>(out[band] + 8 * step, weights[band] + key / 4, values);
        mma<typename C::Element>(out[band] + 8 * step + 4, weights[band] + key / 4, values + 2);
      }
    }
  }
}

template <class C>
__device__ void attend(const Params& params, Shared<C>& shared) {
  using Element = C::Element;
  const Tile& tile = shared.tile;
  const Attention& attention = params.attention;
  const Sizes& sizes = attention.sizes;
  const Share<C> share(warp_index());
  const int part = share.first_row / kPartRows, row_in_part = share.first_row % kPartRows;
  const bool has_rows = Row(params.tiling, tile, part, row_in_part).real;

  Softmax softmax[C::kBands];
  Dropout<C> dropout[C::kBands];
  Queries<C> queries(shared, share);
  float out[C::kBands][C::kOwnValueSize / 2] = {};
#pragma unroll
  for (int band = 0; band < C::kBands; ++band) {
    softmax[band].start(attention, params.tiling, tile, part, row_in_part + 16 * band);
    dropout[band].start(attention, params.tiling, tile, part, row_in_part + 16 * band);
  }
  const bool two_stages = C::kSplit == 1 && params.two_stages;
  auto copy_values = [&](int stage, int first_key) {
    copy_keys<C, C::kValueSize>(shared.values(stage), tile, attention.value, sizes.value_size, first_key);
  };
  auto start_tile = [&](int stage, int first_key) {
    copy_keys<C, C::kHeadSize>(shared.keys(stage), tile, attention.key, sizes.head_size, first_key);
    if (two_stages) copy_values(stage, first_key);
  };
  if (tile.keys.size() > 0) {
    for_each_row_chunk<C, C::kOwnHeadSize>(params, shared, attention.query, sizes.head_size, share, copy_async);
    start_tile(0, tile.keys.begin);
    queries.keep();
  }

#pragma unroll 1
  for (int first_key = tile.keys.begin, next_key, stage = 0; first_key < tile.keys.end;
       first_key = next_key, stage ^= two_stages) {
    auto start_next_tile = [&](int next_stage) {
      next_key = first_key + C::kKeys;
      if (next_key >= tile.keys.end) return;
      next_key = first_key + tiles_to_next<C, 1>(attention, tile, first_key) * C::kKeys;
      start_tile(next_stage, next_key);
    };

    // The scores.
    float scores[C::kBands][C::kKeys / 2] = {};
    wait_for_copies();
    __syncthreads();
    two_stages ? start_next_tile(stage ^ 1) : copy_values(0, first_key);
    if (has_rows) multiply_keys<C>(scores, queries, shared.keys(stage), share, sizes.head_size);
    if constexpr (C::kSplit > 1) shared.partial_scores().put(share.first_panel, share.first_row, scores[0]);

    // The weights and their product with the values.
    if (!two_stages) {
      wait_for_copies();
      __syncthreads();
      start_next_tile(0);
    }
    if (!has_rows) continue;
    if constexpr (C::kSplit > 1) shared.partial_scores().add(1 - share.first_panel, share.first_row, scores[0]);
    const KeyEnds<C, C::kKeys> ends(attention, tile, first_key);
    uint32_t weights[C::kBands][C::kKeys / 4];
    if (!Softmax::weigh_quickly<Element, C::kBands>(softmax, attention, scores, first_key, ends, weights[0])) {
#pragma unroll
      for (int band = 0; band < C::kBands; ++band)
        softmax[band].template reweigh<Element>(attention, scores[band], first_key, ends, weights[band], out[band]);
    }
#pragma unroll
    for (int band = 0; band < C::kBands; ++band)
      dropout[band].template drop<C::kKeys>(attention, params.dropout, first_key, weights[band]);
    multiply_values<C>(out, weights, shared.values(stage), share, sizes.value_size);
  }
  if constexpr (C::kSplit > 1) __syncthreads();  // the last values lie where the output goes
  if (!has_rows) return;

  // The output goes through the warp's own share of shared memory, to leave in whole lines.
  // With two bands the main loop has no register to keep this in.
  const int first_row = C::kBands > 1 ? Share<C>(warp_index()).first_row : share.first_row;
  const Cursor<C, C::kRows> cursor(shared.rows, share.first_panel, share.first_row + lane_index() / 4, 0);
#pragma unroll
  for (int band = 0; band < C::kBands; ++band) {
    uint32_t pairs[C::kOwnValueSize / 4];
    softmax[band].template finish<Element>(attention, params.tiling, tile, first_row / kPartRows,
                                           first_row % kPartRows + 16 * band, out[band],
                                           Dropout<C>::gain(params.dropout), pairs);
#pragma unroll
    for (int i = 0; i < C::kOwnValueSize / 4; ++i)
      shared_at<uint32_t>(cursor.at(16 * band + i % 2 * 8, spread_chunk<C>(i / 2)))[lane_index() % 4] = pairs[i];
  }
  __syncwarp();
  for_each_row_chunk<C, C::kOwnValueSize>(params, shared, attention.out, sizes.value_size, share,
                                          [](uint32_t from, uint4* to, bool valid) {
                                            if (valid) *to = *shared_at<uint4>(from);
                                          });
}

template <class C>
__global__ __launch_bounds__(C::kThreads,
                             C::kBlocksPerProcessor) void forward_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  constexpr int kLanes = Schedule<C>::kLanes;
  if (threadIdx.x < kLanes) shared.schedules[threadIdx.x].start();
  __syncwarp();
  while (true) {
    if (warp_index() == 0) {
      auto schedule = shared.schedules[lane_index() % kLanes];
      const Tile tile = schedule.next(params.attention, params.tiling, params.tickets);
      __syncwarp();
      if (lane_index() < kLanes) shared.schedules[lane_index()] = schedule;
      if (lane_index() == 0) shared.tile = tile;
    }
    __syncthreads();
    if (shared.tile.queries.size() == 0) break;
    attend<C>(params, shared);
    __syncthreads();
  }
}

}  // namespace

void forward_sm80(const Attention& attention, const Launch& launch) {
  dispatch(attention, launch, [&]<class B>() {
    using C = Config<B>;
    constexpr int kTwoStages = sizeof(Shared<C>), kOneStage = kTwoStages - sizeof(typename Shared<C>::Stage);
    constexpr int kFootprint = kOneStage + kReservedSharedBytes;
    static_assert(kFootprint * (C::kHeadSize <= 128 ? 2 : 1) <= 100 << 10, "sm_86, sm_89 and sm_120 have no more");
    static_assert(kFootprint * C::kBlocksPerProcessor <= 164 << 10, "an A100 has no more");
    int room;
    check(cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerMultiprocessor, launch.device));
    const int blocks = std::min(C::kBlocksPerProcessor, room / kFootprint);
    const bool two_stages = C::kSplit == 1 && blocks * (kTwoStages + kReservedSharedBytes) <= room;
    const Params params{attention, Tiling(attention.sizes, C::kParts, launch.branches), launch.tickets,
                        DropoutRate(attention.dropout_p), two_stages};
    launch_persistent(forward_kernel<C>, C::kThreads, two_stages ? kTwoStages : kOneStage, blocks, launch, params);
  });
}

}  // namespace packattn::cuda
