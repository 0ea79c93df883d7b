// The mask and the online softmax, on the accumulator layout that mma.sync and wgmma share.
//
// A warp holds 16 rows. A thread's value i lies in
//   row     lane / 4 + 8 * (i / 2 % 2)
//   column  8 * (i / 4) + 2 * (lane % 4) + i % 2
#pragma once

#include "cuda/branches.cuh"

namespace packattn::cuda {

constexpr float kLog2E = 1.4426950408889634f;

__device__ constexpr int half_of(int value_index) { return value_index / 2 % 2; }

// Rounds weights into the left operand of the product with the values.
template <class Element, int kCount>
__device__ void pack_weights(const float (&weights)[kCount], uint32_t* pairs) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) pairs[i / 2] = pack<Element>(weights[i], weights[i + 1]);
}

// The state of a thread's two rows.
class Softmax {
 public:
  // `first_row` is the warp's first row within its part.
  __device__ void start(const Attention& attention, const Tiling& tiling, const Tile& tile, int part, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(tiling, tile, part, first_row + lane_index() / 4 + 8 * half);
      visible_[half] = row.real ? visible_keys(attention, tile.batch, row.token) : tile.keys;
      real_[half] = row.real;
      max_[half] = -INFINITY;
      sum_[half] = 0;
    }
  }

  // Turns the products with the keys from `first_key` on into weights, relative to each row's maximum so far.
  template <int kCount, class C>
  __device__ void weigh(const Attention& attention, float (&scores)[kCount], int first_key,
                        const KeyEnds<C, 2 * kCount>& ends) {
    if (attention.softcap > 0) {
      const float inner = __fdividef(attention.scale, attention.softcap);
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = tanh_approx(scores[i] * inner);
    }
    mask(scores, first_key);
    if constexpr (C::kBranches) cut(scores, ends);

    const float scale = outer_scale(attention) * kLog2E;
    float origin[2], shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = max_[half], odd = -INFINITY;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float largest = across_row(fmaxf(even, odd), fmaxf);
      origin[half] = largest == -INFINITY ? 0 : largest;
      decay_[half] = exp2_approx((max_[half] - origin[half]) * scale);
      max_[half] = largest;
      shift[half] = origin[half] * scale;
    }

    // One fused multiply-add leaves the shift's rounding error in the exponent. Where that could matter, the maximum is
    // subtracted first, and cancels exactly.
    if (__any_sync(kAllLanes, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > kLargestShift)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) (fabsf(shift[half]) > kLargestShift ? shift[half] : origin[half]) = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= origin[half_of(i)];
    }

    sum_[0] *= decay_[0], sum_[1] *= decay_[1];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = exp2_approx(fmaf(scores[i], scale, -shift[half_of(i)]));
      sum_[half_of(i)] += scores[i];
    }
  }

  // Takes in a tile of keys: gives its weights as pairs of elements, and brings `out` to the maximum that they assume.
  template <class Element, int kCount, class C, int kOutCount>
  __device__ void extend(const Attention& attention, float (&scores)[kCount], int first_key,
                         const KeyEnds<C, 2 * kCount>& ends, uint32_t* pairs, float (&out)[kOutCount]) {
    if (weigh_quickly<Element, 1>(this, attention, &scores, first_key, ends, pairs)) return;
    reweigh<Element>(attention, scores, first_key, ends, pairs, out);
  }

  // The same, whatever the tile holds.
  template <class Element, int kCount, class C, int kOutCount>
  __device__ void reweigh(const Attention& attention, float (&scores)[kCount], int first_key,
                          const KeyEnds<C, 2 * kCount>& ends, uint32_t* pairs, float (&out)[kOutCount]) {
    weigh(attention, scores, first_key, ends);
    rescale(out);
    pack_weights<Element>(scores, pairs);
  }

  // Gives the weights of a warp's bands relative to their maxima as they stand, which spares the search for new ones
  // and the rescaling. Returns false, with only `pairs` changed, if the tile needs a mask or outgrows a maximum.
  template <class Element, int kBands, int kCount, class C>
  __device__ static bool weigh_quickly(Softmax* bands, const Attention& attention, const float (*scores)[kCount],
                                       int first_key, const KeyEnds<C, 2 * kCount>& ends, uint32_t* pairs) {
    const float scale = attention.scale * kLog2E;
    float shift[kBands][2], sums[kBands][2];
    bool plain = attention.softcap == 0, outgrown = false;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      plain &= bands[band].sees_all(first_key, 2 * kCount);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shift[band][half] = bands[band].max_[half] * scale;
        plain &= (fabsf(shift[band][half]) <= kLargestShift) | !bands[band].real_[half];
      }
    }
    if (!__all_sync(kAllLanes, plain)) return false;
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      if (C::kBranches && bands[band].is_cut(ends)) return false;

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const int half = half_of(i);
        const float low = exp2_approx(fmaf(scores[band][i], scale, -shift[band][half])),
                    high = exp2_approx(fmaf(scores[band][i + 1], scale, -shift[band][half]));
        sums[band][half] = i < 4 ? low + high : sums[band][half] + (low + high);
        pairs[(band * kCount + i) / 2] = pack<Element>(low, high);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) outgrown |= bands[band].real_[half] & (sums[band][half] > kLargestSum);
    }
    if (__any_sync(kAllLanes, outgrown)) return false;
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      bands[band].sum_[0] += sums[band][0], bands[band].sum_[1] += sums[band][1];
    return true;
  }

  // Adds the sinks, writes the rows' lse, and gives the normalised output, times `gain`, as pairs of elements.
  template <class Element, int kCount>
  __device__ void finish(const Attention& attention, const Tiling& tiling, const Tile& tile, int part, int first_row,
                         const float (&out)[kCount], float gain, uint32_t (&pairs)[kCount / 2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row(tiling, tile, part, first_row + lane_index() / 4 + 8 * half);
      const float sum = across_row(sum_[half], [](float a, float b) { return a + b; });
      const float sink = attention.sinks ? __ldg(attention.sinks + row.head) : -INFINITY;
      // The backward rounds each scaled score the same way, so a row's largest cancels against its lse.
      const float largest = __fmul_rn(max_[half], outer_scale(attention)), origin = fmaxf(largest, sink);
      const float share = exp2_approx((largest - origin) * kLog2E);
      const float total = sum * share + exp2_approx((sink - origin) * kLog2E);
      const float factor = __fdividef(share, total) * gain;
      const bool blind = sum == 0;
      if (row.real && lane_index() % 4 == 0) {
        const Sizes& sizes = attention.sizes;
        attention.lse[(int64_t{tile.batch} * sizes.heads + row.head) * sizes.query_tokens + row.token] =
            blind ? sink : origin + __logf(total);
      }
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4)
        pairs[i / 2] = blind ? 0 : pack<Element>(out[i] * factor, out[i + 1] * factor);
    }
  }

 private:
  static constexpr float kLargestShift = 256, kLargestSum = 256;

  // Brings the sum of earlier values to the maximum that the last `weigh` found.
  template <int kCount>
  __device__ void rescale(float (&out)[kCount]) const {
    if (__all_sync(kAllLanes, decay_[0] == 1 && decay_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] *= decay_[half_of(i)];
  }

  __device__ bool sees_all(int first_key, int keys) const {
    return max(visible_[0].begin, visible_[1].begin) <= first_key &&
           min(visible_[0].end, visible_[1].end) >= first_key + keys;
  }

  __device__ static float outer_scale(const Attention& attention) {
    return attention.softcap > 0 ? attention.softcap : attention.scale;
  }

  template <class Combine>
  __device__ static float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
    return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
  }

  // Masks by selection, so that a hidden NaN goes too. A warp whose rows see the whole tile does nothing.
  template <int kCount>
  __device__ void mask(float (&scores)[kCount], int first_key) const {
    if (__all_sync(kAllLanes, sees_all(first_key, 2 * kCount))) return;
    const int first_column = first_key + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Span& visible = visible_[half_of(i)];
      const int column = i / 4 * 8 + i % 2;
      if (uint32_t(column + first_column - visible.begin) >= uint32_t(visible.size())) scores[i] = -INFINITY;
    }
  }

  // In a tree a row's span ends just after its own token.
  template <int kKeys, class C>
  __device__ bool is_cut(const KeyEnds<C, kKeys>& ends) const {
    return __any_sync(kAllLanes, ends.before(__reduce_max_sync(kAllLanes, max(visible_[0].end, visible_[1].end))));
  }

  template <int kCount, class C>
  __device__ void cut(float (&scores)[kCount], const KeyEnds<C, 2 * kCount>& ends) const {
    if (!is_cut(ends)) return;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int end = ends.end_at(i / 2 * 8 + i % 2, lane_index() % 4 * 2);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (end < visible_[half].end) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
  }

  Span visible_[2];
  bool real_[2];  // a row that holds no query may hold anything, and must not sway the others
  float max_[2], sum_[2], decay_[2];
};

}  // namespace packattn::cuda
