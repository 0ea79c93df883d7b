// The forward on Hopper. In each persistent block one warp claims tiles and loads their queries, one loads keys and
// values, one stores, and two or three consumer warpgroups each attend 64 rows. One consumer's softmax overlaps the
// others' products. Past head size 256 the two consumers attend the same rows, as split.cuh describes.
#include "cuda/builds.cuh"
#include "cuda/dropout.cuh"
#include "cuda/softmax.cuh"
#include "cuda/split.cuh"
#include "cuda/tma.cuh"

namespace packattn::cuda {
namespace {

// Keys are loaded and multiplied in groups of this many, so the tile at a document's edge is no wider than it must be.
constexpr int kKeyGroup = 32;

constexpr int panels_of(int columns) { return (columns + kPanelColumns - 1) / kPanelColumns; }

template <class B>
struct Config : B {
  static constexpr int kHeadPanels = panels_of(B::kHeadSize), kValuePanels = panels_of(B::kValueSize);
  static constexpr int kConsumers =
      B::kHeadSize == 64 && !B::kBranches ? 3 : 2;  // three leave a tree too few registers
  static constexpr int kParts = kConsumers / B::kSplit;
  // Shared memory bounds these. At 192, narrower key tiles buy a second stage of queries, which short documents need.
  static constexpr int kKeys = B::kHeadSize <= 128 ? 128 : B::kHeadSize == 192 ? 96 : B::kHeadSize == 256 ? 64 : 32;
  static constexpr int kQueryStages = B::kHeadSize <= 128 ? 3 : B::kHeadSize == 192 ? 2 : 1;
  static constexpr int kKeyStages = B::kHeadSize == 64 ? 4 : 2;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 56 : 32, kConsumerRegisters = kConsumers == 2 ? 224 : 160;
  static_assert((kProducerRegisters + kConsumers * kConsumerRegisters) * kWarpgroupThreads <= 64 << 10);
  static_assert(kKeys % kKeyGroup == 0 && kConsumers % B::kSplit == 0);
};

struct Params {
  ClippedMap query, key, value, out;
  Attention attention;
  Tiling tiling;
  int* tickets;
  DropoutRate dropout;
};

// Keys or values on their way to the consumers.
template <class C>
struct KeyRing {
  Barriers<C::kKeyStages> full, empty;
};

template <class C>
struct Shared {
  // A part's output leaves through the buffer that brought its queries.
  uint8_t parts[C::kQueryStages][C::kParts][C::kHeadPanels][kPartRows][kPanelRowBytes];
  uint8_t keys[C::kKeyStages][C::kHeadPanels][C::kKeys][kPanelRowBytes];
  uint8_t values[C::kKeyStages][C::kValuePanels][C::kKeys][kPanelRowBytes];
  static_assert(sizeof(parts[0][0][0]) % 1024 == 0 && kKeyGroup * kPanelRowBytes % 1024 == 0,
                "every TMA box must start where the swizzle's pattern does");
  Tile tiles[C::kQueryStages];  // one with no queries ends the work
  Barriers<C::kQueryStages> loaded, attended, stored;
  Barriers<1> wanted, claimed;  // the warp that loads keys asks for a tile, and is told of it
  KeyRing<C> key_ring, value_ring;
  PartialScores<C> partial_scores;
};

// The panels that move for queries and keys, and for values and the output.
template <class C>
__device__ int head_panels(const Params& params) {
  return C::kHeadPanels - C::kSplit * skips_last_panel<C>(params.attention.sizes.head_size);
}

template <class C>
__device__ int value_panels(const Params& params) {
  return C::kValuePanels - C::kSplit * skips_last_panel<C>(params.attention.sizes.value_size);
}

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
__device__ void claim_tiles(const Params& params, Shared<C>& shared) {
  const Tiling& tiling = params.tiling;
  Schedule<C> schedule;
  schedule.start();
  for (uint32_t use = 0;; ++use) {
    shared.wanted.wait_for_previous(use);
    const Tile tile = schedule.next(params.attention, tiling, params.tickets);
    shared.stored.wait_for_previous(use);
    const int stage = uniform(use) % C::kQueryStages;
    if (elect()) {
      shared.tiles[stage] = tile;
      shared.claimed.arrive(use);
      int parts = 0;
      for (; parts < C::kParts && part_queries(tiling, tile, parts).size() > 0; ++parts) {
        for (int panel = 0; panel < head_panels<C>(params); ++panel) {
          params.query.load(shared.parts[stage][parts][panel], tile.batch, part_queries(tiling, tile, parts),
                            tile.first_head, panel, shared.loaded.at(use));
        }
      }
      shared.loaded.expect(use, parts * head_panels<C>(params) * tiling.part_tokens * tiling.pack * kPanelRowBytes);
    }
    if (uniform(tile.queries.size()) == 0) break;
  }
}

template <class C>
__device__ void load_keys_and_values(const Params& params, Shared<C>& shared) {
  auto load_keys = [&](const Tile& tile, int index, uint32_t use, const ClippedMap& map, KeyRing<C>& ring,
                       auto& buffers, int panels) {
    const int first_key = tile.keys.begin + index * C::kKeys, groups = key_groups<C>(tile, first_key);
    ring.empty.wait_for_previous(use);
    if (!elect()) return;
    ring.full.expect(use, groups * kKeyGroup * panels * kPanelRowBytes);
#pragma unroll 1
    for (int row = 0; row < groups * kKeyGroup; row += kKeyGroup) {
      for (int panel = 0; panel < panels; ++panel) {
        map.load(buffers[use % C::kKeyStages][panel][row], tile.batch, {first_key + row, tile.keys.end}, tile.key_head,
                 panel, ring.full.at(use));
      }
    }
  };

  for (uint32_t use = 0, key_use = 0;; ++use) {
    shared.claimed.wait(use);
    const Tile tile = shared.tiles[use % C::kQueryStages];
    if (tile.queries.size() == 0) break;
    __syncwarp();  // every lane has read the tile before any asks for another
    if (key_tiles<C>(tile) == 0 && elect()) shared.wanted.arrive(use);
    // Keys run one tile ahead of values, as the consumers do.
#pragma unroll 1
    for (int index = key_tiles<C>(tile) - 1, last = -1; index >= 0 || last >= 0;) {
      if (index >= 0) load_keys(tile, index, key_use, params.key, shared.key_ring, shared.keys, head_panels<C>(params));
      if (last >= 0)
        load_keys(tile, last, key_use - 1, params.value, shared.value_ring, shared.values, value_panels<C>(params));
      // Asking now hides the next tile's ticket and queries. Any sooner, and those would hold up these keys.
      if (index == 0 && elect()) shared.wanted.arrive(use);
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
    for (int part = 0; part < C::kParts && part_queries(params.tiling, tile, part).size() > 0; ++part) {
      for (int panel = 0; panel < value_panels<C>(params); ++panel) {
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
  __device__ Consumer(const Params& params, Shared<C>& shared, int index)
      : params_(params), shared_(shared), part_(C::kSplit > 1 ? 0 : index), first_panel_(C::kSplit > 1 ? index : 0) {}

  __device__ void run() {
    for (uint32_t use = 0;; ++use) {
      const int stage = use % C::kQueryStages;
      shared_.loaded.wait(use);
      const Tile& tile = shared_.tiles[stage];
      const int tokens = uniform(tile.queries.size());
      if (tokens > part_ * params_.tiling.part_tokens) {
        attend(tile, shared_address(shared_.parts[stage][part_][first_panel_]));
      } else {
        sit_out(tile);
      }
      __syncwarp();
      release(shared_.attended, use);
      if (tokens == 0) break;
      // Small tiles have only a first part, so the consumers take turns at it, to share the work.
      part_ = part_ == C::kParts - 1 ? 0 : part_ + 1;
    }
  }

 private:
  __device__ void attend(const Tile& tile, uint32_t buffer) {
    const Attention& attention = params_.attention;
    const Operand queries(buffer, 0);
    Softmax softmax;
    softmax.start(attention, params_.tiling, tile, part_, first_row());
    Dropout<C> dropout;
    dropout.start(attention, params_.tiling, tile, part_, first_row());
    float out[C::kOwnValueSize / 2] = {};
    uint32_t weights[C::kKeys / 4];

    if (const int count = uniform(key_tiles<C>(tile))) {
      // The edge tile, at its own width.
      int first_key = tile.keys.begin + (count - 1) * C::kKeys, groups = uniform(key_groups<C>(tile, first_key));
      with_width(groups, [&]<int kWidth>() {
        float scores[kWidth / 2];
        shared_.key_ring.full.wait(key_use_);
        start_scores(scores, queries, key_use_);
        const KeyEnds<C, kWidth> ends(attention, tile, first_key);
        wgmma_wait<0>();
        pin(scores);
        release(shared_.key_ring.empty, key_use_);
        add_partners_scores(scores, key_use_);
        softmax.weigh(attention, scores, first_key, ends);
        pack_weights<Element>(scores, weights);
        dropout.template drop<kWidth>(attention, params_.dropout, first_key, weights);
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
        const KeyEnds<C, C::kKeys> ends(attention, tile, first_key);
        wgmma_wait<1>();
        pin(scores);
        release(shared_.key_ring.empty, key_use_ + 1);
        add_partners_scores(scores, key_use_ + 1);
        finish_values(out);
        softmax.extend<Element>(attention, scores, first_key, ends, weights, out);
        dropout.template drop<C::kKeys>(attention, params_.dropout, first_key, weights);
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

    uint32_t pairs[C::kOwnValueSize / 4];
    softmax.finish<Element>(attention, params_.tiling, tile, part_, first_row(), out, dropout.gain(params_.dropout),
                            pairs);
#pragma unroll
    for (int step = 0; step < C::kOwnValueSize / 16; ++step) {
      const int row = first_row() + lane_index() % 16, chunk = spread_chunk<C>(2 * step) + lane_index() / 16;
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

  // Calls run.template operator()<kColumns>() for this consumer's share of a tensor with `size` columns.
  template <int kOwnSize, class Run>
  __device__ static void with_own_columns(int size, Run run) {
    if constexpr (C::kSplit > 1) {
      if (skips_last_panel<C>(size)) return run.template operator()<kOwnSize - kPanelColumns>();
    }
    run.template operator()<kOwnSize>();
  }

  template <int kCount>
  __device__ void start_scores(float (&scores)[kCount], Operand queries, uint32_t use) {
    const Operand keys(shared_address(shared_.keys[use % C::kKeyStages][first_panel_]), 0);
    with_own_columns<C::kOwnHeadSize>(params_.attention.sizes.head_size, [&]<int kColumns>() {
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        const int chunk = spread_chunk<C>(2 * step);
        wgmma_shared<Element, 2 * kCount>(scores, queries.at(chunk_offset<kPartRows>(0, chunk)),
                                          keys.at(chunk_offset<C::kKeys>(0, chunk)), step > 0);
      }
      wgmma_commit();
    });
  }

  // The partners swap sides at each use. A thread then overwrites only what it has read itself, so one meeting is
  // enough.
  template <int kCount>
  __device__ void add_partners_scores(float (&scores)[kCount], uint32_t use) {
    if constexpr (C::kSplit > 1) {
      const int side = (first_panel_ + use) % 2;
      shared_.partial_scores.put(side, first_row(), scores);
      meet_partner(1 + first_row() / 16);
      shared_.partial_scores.add(1 - side, first_row(), scores);
    }
  }

  __device__ void start_values(float (&out)[C::kOwnValueSize / 2], const uint32_t* weights, int groups) {
    const Operand values(shared_address(shared_.values[key_use_ % C::kKeyStages][first_panel_]),
                         C::kSplit * C::kKeys * kPanelRowBytes);
    pin(out);
    with_width(groups, [&]<int kWidth>() {
      with_own_columns<C::kOwnValueSize>(params_.attention.sizes.value_size, [&]<int kColumns>() {
        // One product takes two whole panels, or stays within one. So 96 columns are 64 and 32.
        constexpr int kFirst = (kColumns < 2 * kPanelColumns ? 1 : 2) * kPanelColumns, kRest = kColumns - kFirst;
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kWidth / 16; ++step) {
          wgmma_registers<Element, kFirst>(out, weights + 4 * step, values.at(chunk_offset<C::kKeys>(16 * step, 0)));
          if constexpr (kRest > 0) {
            wgmma_registers<Element, kRest>(out + kFirst / 2, weights + 4 * step,
                                            values.at(chunk_offset<C::kKeys>(16 * step, spread_chunk<C>(kFirst / 8))));
          }
        }
        wgmma_commit();
      });
    });
  }

  __device__ void finish_values(float (&out)[C::kOwnValueSize / 2]) {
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
  const int first_panel_;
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
    shared.wanted.init(1);
    shared.claimed.init(1);
    for (KeyRing<C>* ring : {&shared.key_ring, &shared.value_ring})
      ring->full.init(1), ring->empty.init(kConsumerWarps);
    ptx::fence_proxy_async(ptx::space_shared);
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    give_up_registers<C::kProducerRegisters>();
    if (warp == 0) load_keys_and_values(params, shared);
    if (warp == 1 && elect()) store_tiles(params, shared);
    if (warp == 2) claim_tiles(params, shared);
  } else {
    take_registers<C::kConsumerRegisters>();
    Consumer<C>(params, shared, warp / 4 - 1).run();
  }
}

}  // namespace

void forward_sm90(const Attention& attention, const Launch& launch) {
  dispatch(attention, launch, [&]<class B>() {
    using C = Config<B>;
    static_assert(sizeof(Shared<C>) <= 227 << 10, "an H100 has no more");
    const Sizes& sizes = attention.sizes;
    const Tiling tiling(sizes, C::kParts, launch.branches);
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
                        launch.tickets,
                        DropoutRate(attention.dropout_p)};
    launch_persistent(forward_kernel<C>, C::kThreads, sizeof(Shared<C>), 1, launch, params);
  });
}

}  // namespace packattn::cuda
