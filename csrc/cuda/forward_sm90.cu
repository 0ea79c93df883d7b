// The forward on Hopper. In each persistent block one warp schedules and loads, one stores, and two or three consumer
// warpgroups each attend 64 rows. One consumer's softmax overlaps the others' products.
#include "cuda/softmax.cuh"
#include "cuda/tma.cuh"

namespace packattn::cuda {
namespace {

// Keys are loaded and multiplied in groups of this many, so the tile at a document's edge is no wider than it must be.
constexpr int kKeyGroup = 32;

template <class ElementType, int kHeadSize, bool kHasBranches>
struct Config {
  using Element = ElementType;
  static constexpr bool kBranches = kHasBranches;
  static constexpr int kSize = kHeadSize, kPanels = kSize / kPanelColumns;
  static constexpr int kConsumers = kSize == 64 && !kBranches ? 3 : 2;  // three leave a tree too few registers
  static constexpr int kKeys = kSize == 256 ? 64 : 128;
  static constexpr int kQueryStages = kSize == 256 ? 1 : 3, kKeyStages = kSize == 64 ? 4 : 2;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 56 : 32, kConsumerRegisters = kConsumers == 2 ? 224 : 160;
};

struct Params {
  ClippedMap query, key, value, out;
  Attention attention;
  Tiling tiling;
  int* tickets;
};

// Keys or values on their way to the consumers.
template <class C>
struct KeyRing {
  Barriers<C::kKeyStages> full, empty;
};

template <class C>
struct Shared {
  // A part's output leaves through the buffer that brought its queries.
  uint8_t parts[C::kQueryStages][C::kConsumers][C::kPanels][kPartRows][kPanelRowBytes];
  using KeyBuffers = uint8_t[C::kKeyStages][C::kPanels][C::kKeys][kPanelRowBytes];
  KeyBuffers keys, values;
  Tile tiles[C::kQueryStages];  // one with no queries ends the work
  Barriers<C::kQueryStages> loaded, attended, stored;
  KeyRing<C> key_ring, value_ring;
};

__device__ Span part_queries(const Tiling& tiling, const Tile& tile, int part) {
  return {tile.queries.begin + part * tiling.part_tokens, tile.queries.end};
}

// Key tiles start at the first visible key and are taken last to first, so only the first one taken is narrow.
template <class C>
__device__ int key_tiles(const Tile& tile) {
  return uint32_t(tile.keys.size() + C::kKeys - 1) / C::kKeys;
}

// The tile that is taken after the one with this index, or -1.
template <class C>
__device__ int next_index(const Attention& attention, const Tile& tile, int index) {
  if (!C::kBranches || index == 0) return index - 1;
  return index - tiles_to_next<C, -1>(attention, tile, tile.keys.begin + index * C::kKeys);
}

template <class C>
__device__ int key_groups(const Tile& tile, int first_key) {
  return uint32_t(min(tile.keys.end - first_key, C::kKeys) + kKeyGroup - 1) / kKeyGroup;
}

template <class C>
__device__ void load_tiles(const Params& params, Shared<C>& shared) {
  const Tiling& tiling = params.tiling;
  uint32_t tile_use = 0, key_use = 0;

  auto load_queries = [&](const Tile& tile) {
    const int stage = tile_use % C::kQueryStages;
    shared.stored.wait_for_previous(tile_use);
    if (elect()) {
      shared.tiles[stage] = tile;
      int parts = 0;
      for (; parts < C::kConsumers && part_queries(tiling, tile, parts).size() > 0; ++parts) {
        for (int panel = 0; panel < C::kPanels; ++panel) {
          params.query.load(shared.parts[stage][parts][panel], tile.batch, part_queries(tiling, tile, parts),
                            tile.first_head, panel, shared.loaded.at(tile_use));
        }
      }
      shared.loaded.expect(tile_use, parts * C::kPanels * tiling.part_tokens * tiling.pack * kPanelRowBytes);
    }
    ++tile_use;
  };

  auto load_keys = [&](const Tile& tile, int index, uint32_t use, const ClippedMap& map, KeyRing<C>& ring,
                       auto& buffers) {
    const int first_key = tile.keys.begin + index * C::kKeys, groups = key_groups<C>(tile, first_key);
    ring.empty.wait_for_previous(use);
    if (!elect()) return;
    ring.full.expect(use, groups * kKeyGroup * C::kPanels * kPanelRowBytes);
#pragma unroll 1
    for (int row = 0; row < groups * kKeyGroup; row += kKeyGroup) {
      for (int panel = 0; panel < C::kPanels; ++panel) {
        map.load(buffers[use % C::kKeyStages][panel][row], tile.batch, {first_key + row, tile.keys.end}, tile.key_head,
                 panel, ring.full.at(use));
      }
    }
  };

  Schedule<C::kBranches> schedule;
  schedule.start();
  while (true) {
    const Tile tile = schedule.next(params.attention, tiling, params.tickets);
    load_queries(tile);
    if (tile.queries.size() == 0) break;
    // Keys run one tile ahead of values, as the consumers do.
#pragma unroll 1
    for (int index = key_tiles<C>(tile) - 1, last = -1; index >= 0 || last >= 0;) {
      if (index >= 0) load_keys(tile, index, key_use, params.key, shared.key_ring, shared.keys);
      if (last >= 0) load_keys(tile, last, key_use - 1, params.value, shared.value_ring, shared.values);
      last = index;
      if (index >= 0) index = next_index<C>(params.attention, tile, index), ++key_use;
    }
  }
}

template <class C>
__device__ void store_tiles(const Params& params, Shared<C>& shared) {
  for (uint32_t use = 0;; ++use) {
    const int stage = use % C::kQueryStages;
    shared.attended.wait(use);
    const Tile tile = shared.tiles[stage];
    if (tile.queries.size() == 0) break;
    for (int part = 0; part < C::kConsumers && part_queries(params.tiling, tile, part).size() > 0; ++part) {
      for (int panel = 0; panel < C::kPanels; ++panel) {
        params.out.store(shared.parts[stage][part][panel], tile.batch, part_queries(params.tiling, tile, part),
                         tile.first_head, panel);
      }
    }
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    shared.stored.arrive(use);
  }
}

template <class C>
class Consumer {
  using Element = C::Element;

 public:
  __device__ Consumer(const Params& params, Shared<C>& shared, int first_part)
      : params_(params), shared_(shared), part_(first_part) {}

  __device__ void run() {
    for (uint32_t use = 0;; ++use) {
      const int stage = use % C::kQueryStages;
      shared_.loaded.wait(use);
      const Tile& tile = shared_.tiles[stage];
      const int tokens = uniform(tile.queries.size());
      if (tokens > part_ * params_.tiling.part_tokens) {
        attend(tile, shared_address(shared_.parts[stage][part_]));
      } else {
        sit_out(tile);
      }
      __syncwarp();
      release(shared_.attended, use);
      if (tokens == 0) break;
      // Small tiles have only a first part, so the consumers take turns at it, to share the work.
      part_ = part_ == C::kConsumers - 1 ? 0 : part_ + 1;
    }
  }

 private:
  __device__ void attend(const Tile& tile, uint32_t buffer) {
    const Attention& attention = params_.attention;
    const Operand queries(buffer, 0);
    Softmax softmax;
    softmax.start(attention, params_.tiling, tile, part_, first_row());
    float out[C::kSize / 2] = {};
    uint32_t weights[C::kKeys / 4];

    if (const int count = uniform(key_tiles<C>(tile))) {
      // The edge tile, at its own width.
      int first_key = tile.keys.begin + (count - 1) * C::kKeys, groups = uniform(key_groups<C>(tile, first_key));
      with_width(groups, [&]<int kWidth>() {
        float scores[kWidth / 2];
        shared_.key_ring.full.wait(key_use_);
        start_scores(scores, queries, key_use_);
        const KeyEnds<C::kBranches, kWidth> ends(attention, tile, first_key);
        wgmma_wait<0>();
        pin(scores);
        release(shared_.key_ring.empty, key_use_);
        softmax.weigh(attention, scores, first_key, ends);
        pack_weights<Element>(scores, weights);
      });

      // The whole tiles. Each step's scores go to the tensor cores together with the last step's values.
      int left = count - 1;
      auto step = [&](int last_groups) {
        float scores[C::kKeys / 2];
        shared_.key_ring.full.wait(key_use_ + 1);
        shared_.value_ring.full.wait(key_use_);
        start_scores(scores, queries, key_use_ + 1);
        start_values(out, weights, last_groups);
        const int tiles = tiles_to_next<C, -1>(attention, tile, first_key);
        first_key -= tiles * C::kKeys, left -= tiles;
        const KeyEnds<C::kBranches, C::kKeys> ends(attention, tile, first_key);
        wgmma_wait<1>();
        pin(scores);
        release(shared_.key_ring.empty, key_use_ + 1);
        finish_values(out);
        if (!softmax.weigh_quickly<Element>(attention, scores, first_key, ends, weights)) {
          softmax.weigh(attention, scores, first_key, ends);
          softmax.rescale(out);
          pack_weights<Element>(scores, weights);
        }
        ++key_use_;
        groups = C::kKeys / kKeyGroup;
      };
      if (left > 0) step(groups);
#pragma unroll 1
      while (left > 0) step(C::kKeys / kKeyGroup);
      shared_.value_ring.full.wait(key_use_);
      start_values(out, weights, groups);
      finish_values(out);
      ++key_use_;
    }

    uint32_t pairs[C::kSize / 4];
    softmax.finish<Element>(attention, params_.tiling, tile, part_, first_row(), out, pairs);
#pragma unroll
    for (int step = 0; step < C::kSize / 16; ++step) {
      const int row = first_row() + lane_index() % 16, chunk = 2 * step + lane_index() / 16;
      store_matrices(buffer + chunk_offset<kPartRows>(row, chunk), pairs + 4 * step);
    }
    ptx::fence_proxy_async(ptx::space_shared);
  }

  __device__ static int first_row() { return threadIdx.x / 32 % 4 * 16; }

  // A part with no queries still has to hand back each stage.
  __device__ void sit_out(const Tile& tile) {
    for (int index = uniform(key_tiles<C>(tile)) - 1; index >= 0; ++key_use_) {
      for (KeyRing<C>* ring : {&shared_.key_ring, &shared_.value_ring}) {
        ring->full.wait(key_use_);
        __syncwarp();
        release(ring->empty, key_use_);
      }
      index = next_index<C>(params_.attention, tile, index);
    }
  }

  template <int kWidth = kKeyGroup, class Run>
  __device__ static void with_width(int groups, Run run) {
    if constexpr (kWidth < C::kKeys) {
      if (groups * kKeyGroup > kWidth) return with_width<kWidth + kKeyGroup>(groups, run);
    }
    run.template operator()<kWidth>();
  }

  template <int kCount>
  __device__ void start_scores(float (&scores)[kCount], Operand queries, uint32_t use) {
    const Operand keys(shared_address(shared_.keys[use % C::kKeyStages]), 0);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < C::kSize / 16; ++step) {
      wgmma_shared<Element, 2 * kCount>(scores, queries.at(chunk_offset<kPartRows>(0, 2 * step)),
                                        keys.at(chunk_offset<C::kKeys>(0, 2 * step)), step > 0);
    }
    wgmma_commit();
  }

  __device__ void start_values(float (&out)[C::kSize / 2], const uint32_t* weights, int groups) {
    constexpr int kColumns = C::kSize < 128 ? C::kSize : 128;
    const Operand values(shared_address(shared_.values[key_use_ % C::kKeyStages]), C::kKeys * kPanelRowBytes);
    pin(out);
    with_width(groups, [&]<int kWidth>() {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kWidth / 16; ++step) {
#pragma unroll
        for (int column = 0; column < C::kSize; column += kColumns) {
          wgmma_registers<Element, kColumns>(out + column / 2, weights + 4 * step,
                                             values.at(chunk_offset<C::kKeys>(16 * step, column / 8)));
        }
      }
      wgmma_commit();
    });
  }

  __device__ void finish_values(float (&out)[C::kSize / 2]) {
    wgmma_wait<0>();
    pin(out);
    release(shared_.value_ring.empty, key_use_);
  }

  template <int kStages>
  __device__ static void release(Barriers<kStages>& barriers, uint32_t use) {
    if (lane_index() == 0) barriers.arrive(use);
  }

  const Params& params_;
  Shared<C>& shared_;
  int part_;
  uint32_t key_use_ = 0;
};

template <class C>
__global__ __launch_bounds__(C::kThreads, 1) void forward_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = 4 * C::kConsumers;
    shared.loaded.init(1);
    shared.attended.init(kConsumerWarps);
    shared.stored.init(1);
    for (KeyRing<C>* ring : {&shared.key_ring, &shared.value_ring})
      ring->full.init(1), ring->empty.init(kConsumerWarps);
    ptx::fence_proxy_async(ptx::space_shared);
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    give_up_registers<C::kProducerRegisters>();
    if (warp == 0) load_tiles(params, shared);
    if (warp == 1 && elect()) store_tiles(params, shared);
  } else {
    take_registers<C::kConsumerRegisters>();
    Consumer<C>(params, shared, warp / 4 - 1).run();
  }
}

}  // namespace

void forward_sm90(const Attention& attention, const Launch& launch) {
  dispatch(attention, launch, [&]<class Element, int kSize, bool kBranches>() {
    using C = Config<Element, kSize, kBranches>;
    static_assert(sizeof(Shared<C>) <= 227 << 10);
    const Sizes& sizes = attention.sizes;
    const Tiling tiling(sizes, C::kConsumers);
    auto by_query = [&](const Tensor& tensor, int size) {
      return ClippedMap(tensor, sizes.heads, size, tiling.part_tokens, tiling.pack);
    };
    auto by_key = [&](const Tensor& tensor, int size) {
      return ClippedMap(tensor, sizes.key_heads, size, kKeyGroup, 1);
    };
    const Params params{by_query(attention.query, sizes.head_size),
                        by_key(attention.key, sizes.head_size),
                        by_key(attention.value, sizes.value_size),
                        by_query(attention.out, sizes.value_size),
                        attention,
                        tiling,
                        launch.tickets};
    launch_persistent(forward_kernel<C>, C::kThreads, sizeof(Shared<C>), 1, launch, params);
  });
}

}  // namespace packattn::cuda
