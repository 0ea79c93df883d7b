// Dropout, with the bits that docs/design.md gives. Without `kDropout` it compiles to nothing.
//
// MurmurHash3's finaliser is `fold(stir(fold(x)))`. `fold` undoes itself and distributes over xor, so
//   mix(mix(query) ^ mix(key)) = fold(stir(stir(fold(query)) ^ stir(fold(key))))
// and the last fold goes into the comparison. Only one `stir` is left to do for each weight.
#pragma once

#include "cuda/schedule.cuh"

namespace packattn::cuda {

struct DropoutRate {
  uint32_t bound;  // a weight is dropped when its bits are less
  float gain;      // for those that are kept

  explicit DropoutRate(double chance) : bound(uint32_t(chance * 0x1p24) << 8), gain(1 / (1 - chance)) {}
};

// The state of a thread's two rows, in the layout of softmax.cuh.
template <class C>
class Dropout {
 public:
  __device__ void start(const Attention& attention, const Tiling& tiling, const Tile& tile, int part, int first_row) {
    if (!is_on(attention)) return;
    const uint64_t seed = __ldg(attention.seed);
    key_seed_ = (seed >> 32) + lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(tiling, tile, part, first_row + lane_index() / 4 + 8 * half);
      const uint32_t by_head = fold(stir(fold(uint32_t(seed) + tile.batch * attention.sizes.heads + row.head)));
      by_query_[half] = stir(fold(by_head + row.token));
    }
  }

  // Zeroes the dropped weights of the `kKeys` keys from `first_key` on, once they have been summed and rounded.
  template <int kKeys>
  __device__ void drop(const Attention& attention, const DropoutRate& rate, int first_key, uint32_t* pairs) const {
    if (!is_on(attention)) return;
#pragma unroll
    for (int group = 0; group < kKeys; group += 32) {
      const uint32_t by_own_key = stir(fold(key_seed_ + first_key + group));  // each lane takes one key of 32
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t by_key = __shfl_sync(kAllLanes, by_own_key, i / 2 * 8 + lane_index() % 4 * 2 + i % 2);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          // A fold changes the low 16 bits by the high 16, and the low ones count only when the high equal the bound's.
          if ((stir(by_query_[half] ^ by_key) ^ rate.bound >> 16) < rate.bound)
            pairs[group / 4 + i / 2 * 2 + half] &= i % 2 ? 0x0000FFFF : 0xFFFF0000;
        }
      }
    }
  }

  __device__ static float gain(const DropoutRate& rate) { return C::kDropout ? rate.gain : 1; }

 private:
  __device__ static bool is_on(const Attention& attention) { return C::kDropout && attention.seed; }

  __device__ static uint32_t fold(uint32_t bits) { return bits ^ bits >> 16; }

  __device__ static uint32_t stir(uint32_t bits) {
    bits *= 0x85EBCA6B;
    return (bits ^ bits >> 13) * 0xC2B2AE35;
  }

  uint32_t by_query_[2], key_seed_;
};

}  // namespace packattn::cuda
