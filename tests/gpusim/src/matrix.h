// What the matrix instructions of every architecture share.
#pragma once

#include <bit>

#include "machine.h"

enum class Input { F16, BF16, TF32 };

constexpr int per_word(Input type) { return type == Input::TF32 ? 1 : 2; }
inline float element(Input type, u32 word, int which) {
  return type == Input::TF32   ? bits<float>(word & ~0x1FFFu)
         : type == Input::BF16 ? from_bf16(word >> 16 * which)
                               : from_f16(word >> 16 * which);
}
inline void require_whole_warp(u32 lanes) {
  if (lanes != kAllLanes) fault("a matrix instruction needs all 32 lanes, has 0x%08x", lanes);
}

// Reads the `extent` x K operand that a matrix descriptor names, calling put(mn, k, value).
template <class Put>
[[gnu::always_inline]] inline void read_operand(Block& block, u64 descriptor, int extent, bool mn_major, Input type,
                                                u32 epoch, std::vector<u32>& chunks, Put put) {
  u32 start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4,
      stride = (descriptor >> 32 & 0x3FFF) << 4;
  u32 span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0;
  if (descriptor >> 49 & 7) fault("a matrix descriptor's base offset is not simulated: align the tile to 1024 bytes");
  auto chunk = [&](u32 offset) {
    chunks.push_back(swizzle(start + offset, span));
    return reinterpret_cast<const u32*>(block.begin_async_read(chunks.back(), 16, epoch));
  };
  int n = per_word(type);
  if (!mn_major) {
    for (int mn = 0; mn < extent; ++mn)
      for (int half = 0; half < 2; ++half) {
        const u32* words = chunk(mn / 8 * stride + (span ? mn % 8 * span + half * 16 : mn % 8 * 16 + half * leading));
        for (int e = 0; e < 4 * n; ++e) put(mn, half * 4 * n + e, element(type, words[e / n], e % n));
      }
    return;
  }
  for (int k = 0; k < 16; ++k)
    for (int mn = 0; mn < extent; mn += 8) {
      const u32* words = chunk(span ? (2 * mn >> std::countr_zero(span)) * leading + (2 * mn & (span - 1)) +
                                          k % 8 * span + k / 8 * stride
                                    : mn / 8 * stride + k % 8 * 16 + k / 8 * leading);
      for (int e = 0; e < 8; ++e) put(mn + e, k, element(type, words[e / 2], e % 2));
    }
}
