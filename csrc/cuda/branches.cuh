// What a prefix tree adds to a forward: key tiles of other branches are skipped, and keys whose subtree has ended are
// masked. Without `kBranches` both compile to nothing. A whole warp makes each call.
#pragma once

#include "cuda/schedule.cuh"

namespace packattn::cuda {

// How many key tiles to move from the one at `first_key`, in `kDirection`, to reach one that a query may see.
// There must be a tile on that side. The search always stops at the outermost one.
template <class C, int kDirection>
__device__ int tiles_to_next(const Attention& attention, const Tile& tile, int first_key) {
  if (!has_branches<C>(tile)) return 1;
  const Slot* slots = attention.plan.slots + tile.first_slot;
  const int origin = __ldg(&slots->keys.begin);
  const int nearest = kDirection > 0 ? first_key + C::kKeys : first_key - 1;
  const int outermost = uint32_t((kDirection > 0 ? tile.keys.end - 1 : tile.keys.begin) - origin) / kSlotTokens;
  int slot = uint32_t(nearest - origin) / kSlotTokens;
  uint32_t seen;
  for (;; slot += 32 * kDirection) {
    const int own = slot + kDirection * lane_index();
    seen =
        __ballot_sync(kAllLanes, kDirection * (own - outermost) >= 0 || __ldg(&slots[own].reach) > tile.queries.begin);
    if (seen) break;
  }
  const int slot_key = origin + (slot + kDirection * (__ffs(seen) - 1)) * kSlotTokens;
  const int gap = kDirection > 0 ? slot_key - nearest : nearest - (slot_key + kSlotTokens - 1);
  return 1 + uint32_t(max(gap, 0)) / C::kKeys;
}

// For each key of a tile, the first query that no longer sees it. Each lane holds those of every 32nd key.
template <class C, int kKeys>
class KeyEnds {
 public:
  __device__ KeyEnds(const Attention& attention, const Tile& tile, int first_key) {
    if constexpr (C::kBranches) {
      const Span* spans = attention.plan.keys + int64_t{tile.batch} * attention.sizes.key_tokens;
#pragma unroll
      for (int group = 0; group < kKeys / 32; ++group) {
        const int key = min(first_key + 32 * group + lane_index(), tile.keys.end - 1);
        ends_[group] = has_branches<C>(tile) ? __ldg(&spans[key].end) : INT32_MAX;
      }
    }
  }

  // Whether a key of this lane is hidden from a query before `end`.
  __device__ bool before(int end) const {
    bool cut = false;
    if constexpr (C::kBranches) {
#pragma unroll
      for (int group = 0; group < kKeys / 32; ++group) cut |= ends_[group] < end;
    }
    return cut;
  }

  // The end for the key in column `column + offset`. `column` is a constant, and `offset` stays within its 32.
  __device__ int end_at(int column, int offset) const {
    return __shfl_sync(kAllLanes, ends_[column / 32], column % 32 + offset);
  }

 private:
  static_assert(kKeys % 32 == 0);
  int ends_[kKeys / 32];
};

}  // namespace packattn::cuda
