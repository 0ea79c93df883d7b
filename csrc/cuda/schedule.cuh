// Turns the plan's slots into tiles, which persistent blocks claim by ticket, longest first.
//
// A tile is some consecutive queries of one document, for a head pack: `pack` query heads that share a key head. Its
// rows are cut into parts of 64, and a part's row r holds token r / pack and head r % pack. docs/gpu.md and
// docs/glossary.md define the other words.
#pragma once

#include "cuda/ptx/common.cuh"
#include "params.h"

namespace packattn::cuda {

constexpr int kPartRows = 64, kLargestPack = 8;

struct Tiling {
  int pack;          // query heads in a tile
  int pack_inverse;  // 2^16 / pack, rounded up, which divides a row number exactly
  int packs;         // packs in all
  int group_packs;   // packs that share a key head
  int part_tokens;   // tokens in a part
  int tile_tokens;
  int slot_tickets;  // tiles that cover a slot, over all heads
  int cached_keys;   // keys, over all heads, that are meant to stay in the L2 together
  bool branches;     // as in `Launch`

  Tiling(const Sizes& sizes, int parts, bool branches) : branches(branches) {
    constexpr int kCacheBytes = 16 << 20;
    for (pack = kLargestPack; sizes.heads / sizes.key_heads % pack;) --pack;
    pack_inverse = ((1 << 16) + pack - 1) / pack;
    packs = sizes.heads / pack;
    group_packs = packs / sizes.key_heads;
    part_tokens = kPartRows / pack;
    tile_tokens = parts * part_tokens;
    slot_tickets = (kSlotTokens + tile_tokens - 1) / tile_tokens * packs;
    cached_keys = kCacheBytes / (2 * (sizes.head_size + sizes.value_size));
  }
};

struct alignas(16) Tile {
  Span queries;
  Span keys;  // all that any of the queries sees
  int batch, first_head, key_head;
  int first_slot;  // of the document, with kBranches; -1 if the call has no trees
};

template <class C>
__device__ bool has_branches(const Tiling& tiling) {
  return C::kAlwaysBranches || (C::kBranches && tiling.branches);
}

template <class C>
__device__ bool has_branches(const Tile& tile) {
  return C::kAlwaysBranches || (C::kBranches && tile.first_slot >= 0);
}

// A row of a tile. One that holds no query is computed and never stored.
struct Row {
  int token, head;
  bool real;

  __device__ Row(const Tiling& tiling, const Tile& tile, int part, int row) {
    const int offset = row * tiling.pack_inverse >> 16;
    token = tile.queries.begin + part * tiling.part_tokens + offset;
    head = tile.first_head + row - offset * tiling.pack;
    real = offset < tiling.part_tokens && token < tile.queries.end;
  }
};

__device__ inline Span visible_keys(const Attention& attention, int batch, int token) {
  const Span* span = attention.plan.queries + int64_t{batch} * attention.sizes.query_tokens + token;
  const int2 loaded = __ldg(reinterpret_cast<const int2*>(span));
  return {loaded.x, loaded.y};
}

// The tiles that one block claims. A whole warp drives it, with one of these in each lane.
template <class C>
class Schedule {
 public:
  // A ticket has no more tiles than this, so later lanes hold nothing of their own.
  static constexpr int kLanes = kSlotTokens / (kPartRows / kLargestPack);
  static_assert(kLanes <= 32);

  __device__ void start() {
    left_ = 0;
    claim_ = int(blockIdx.x) - int(gridDim.x);
    claimed_ = true;
  }

  // The next tile, or one with no queries when there are no more.
  __device__ Tile next(const Attention& attention, const Tiling& tiling, int* tickets) {
    while (left_ == 0) {
      if (!take_ticket(attention, tiling, tickets)) return {};
    }
    --left_;
    const Span keys{__shfl_sync(kAllLanes, keys_.begin, left_), __shfl_sync(kAllLanes, keys_.end, left_)};
    Tile tile{queries_of(tiling, left_), keys, batch_, pack_ * tiling.pack, pack_ / tiling.group_packs};
    if constexpr (C::kBranches) tile.first_slot = has_branches<C>(tiling) ? first_slot_ : -1;
    if (has_branches<C>(tiling)) {
      // Under a window, a later query of a tree may look further back.
      for (int token = tile.queries.begin + lane_index(); token < tile.queries.end; token += 32)
        tile.keys.begin = min(tile.keys.begin, visible_keys(attention, batch_, token).begin);
      tile.keys.begin = __reduce_min_sync(kAllLanes, tile.keys.begin);
    }
    return tile;
  }

 private:
  // Where the long documents' slots end. Those of several slots are long. So is a shorter class whose tickets would
  // have over two tiles, if too few follow it to keep the other blocks busy meanwhile.
  __device__ static int end_of_long(const Plan& plan, const Tiling& tiling) {
    constexpr int kLastLongClass = kClasses - 5;
    static_assert(16 << (kClasses - 2 - kLastLongClass) == kSlotTokens);
    const int all = __ldg(plan.class_ends + kClasses - 1);
    int end = __ldg(plan.class_ends + kLastLongClass);
#pragma unroll
    for (int shorter = 0; shorter < 2; ++shorter) {
      const int next = __ldg(plan.class_ends + kLastLongClass + 1 + shorter);
      if (kSlotTokens >> shorter > 2 * tiling.tile_tokens && (all - next) * tiling.packs < 2 * gridDim.x) end = next;
    }
    return end;
  }

  // A long document has a ticket for each tile. A short one has a ticket for each pack of heads.
  __device__ bool take_ticket(const Attention& attention, const Tiling& tiling, int* tickets) {
    const Plan& plan = attention.plan;
    const bool claims = lane_index() == 0;
    if (claims && !claimed_) claim_ = atomicAdd(tickets, 1);
    const int long_begin = has_branches<C>(tiling) ? 0 : __ldg(plan.class_ends);
    const int long_end = end_of_long(plan, tiling);
    const int short_slots = __ldg(plan.class_ends + kClasses - 1) - long_end;
    const int ticket = gridDim.x + __shfl_sync(kAllLanes, claim_, 0);
    const int short_ticket = ticket - (long_end - long_begin) * tiling.slot_tickets;
    if (short_ticket >= short_slots * tiling.packs) return false;

    // Before short work, claim the next ticket now, which hides the atomic. Before long work do not, since an idle
    // block could run that ticket sooner.
    const bool is_short = claimed_ = short_ticket >= 0;
    if (claims && is_short) claim_ = atomicAdd(tickets, 1);
    const Slot slot =
        plan.slots[is_short ? long_end + short_ticket / tiling.packs : long_begin + ticket / tiling.slot_tickets];
    const int tiles = (slot.queries.size() + tiling.tile_tokens - 1) / tiling.tile_tokens;
    const int first_ticket = (slot.first_slot - long_begin) * tiling.slot_tickets, index = ticket - first_ticket;
    queries_ = slot.queries;
    batch_ = slot.batch;
    if constexpr (C::kBranches) first_slot_ = slot.first_slot;
    if (is_short) {
      left_ = tiles;
      pack_ = short_ticket % tiling.packs;
    } else if (index < tiles * tiling.packs) {
      // Heads go in sections whose keys fit the L2, and each section from its last queries to its first.
      const int cached_heads = min(max(tiling.cached_keys / max(slot.keys.size(), 1), 1), attention.sizes.key_heads);
      const int section = cached_heads * tiling.group_packs, first_pack = index / (section * tiles) * section;
      const int within = index - first_pack * tiles, width = min(section, tiling.packs - first_pack);
      left_ = 1;
      pack_ = first_pack + within % width;
      queries_.begin += (tiles - 1 - within / width) * tiling.tile_tokens;
    } else if (claims) {
      // This ticket is past the document's last tile. Skip its others too, which are many if keys outnumber queries.
      atomicMax(tickets, first_ticket + slot.slot_count * tiling.slot_tickets - int(gridDim.x));
    }

    // Lane i finds the keys of the i-th tile, so that all wait for memory at once.
    if (lane_index() < left_) {
      const Span queries = queries_of(tiling, lane_index());
      keys_ = {visible_keys(attention, batch_, queries.begin).begin,
               visible_keys(attention, batch_, queries.end - 1).end};
    }
    return true;
  }

  __device__ Span queries_of(const Tiling& tiling, int tile) const {
    const int begin = queries_.begin + tile * tiling.tile_tokens;
    return {begin, min(begin + tiling.tile_tokens, queries_.end)};
  }

  Span queries_, keys_;
  int batch_, pack_;
  int left_;   // tiles of the current ticket
  int claim_;  // the next ticket, less the grid's size: each block starts with the ticket of its own index
  bool claimed_;
  int first_slot_;
};

}  // namespace packattn::cuda
