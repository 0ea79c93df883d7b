// Matrices in scratch memory: how a tensor's rows get into them and out again, and their product.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/prefetch.h"
#include "cpu/scratch.h"
#include "cpu/vector.h"

namespace packattn::cpu::PACKATTN_ISA {

// The words that hold this many elements.
constexpr int words(int elements) { return divide_up(elements, kPack); }

// Packing. Each takes the addresses of `count` rows of `size` elements, and pads the last vector of a row with zeros.

// For a left operand whose product sums over the head size.
template <class T>
[[gnu::noinline]] void pack_left(const T* const* rows, int count, int size, Matrix to) {
  for (int row = 0; row < count; ++row)
    for (int at = 0; at < size; at += kLanes * kPack)
      store(to[row] + at / kPack, read_words(rows[row] + at, size - at));
}

// For a right operand whose product sums over the rows. It reads whole groups of kPack addresses.
template <class T>
[[gnu::noinline]] void pack_right(const T* const* rows, int count, int size, Matrix to) {
  for (int row = 0; row < count; row += kPack)
    for (int at = 0; at < size; at += kLanes) store(to[row / kPack] + at, read_words(rows + row, at, size - at));
}

// For a right operand whose product sums over the head size. It reads whole groups of kLanes addresses, and writes
// whole groups of kLanes rows.
template <class T>
[[gnu::noinline]] void pack_transposed(const T* const* rows, int count, int size, Matrix to) {
  for (int row = 0; row < count; row += kLanes) {
    for (int at = 0; at < size; at += kLanes * kPack) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = read_words(rows[row + i] + at, size - at);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to[at / kPack + i] + row, square[i]);
    }
  }
}

template <class T>
inline void write_row(T* to, const float* from, int size, float factor) {
  for (int at = 0; at < size; at += kLanes) write(to + at, read(from + at, size - at) * factor, size - at);
}

template <class T>
inline void clear_row(T* to, int size) {
  std::memset(to, 0, size * sizeof(T));
}

inline void scale_row(float* row, int size, float factor) {
  for (int at = 0; at < size; at += kLanes) store(row + at, load(row + at) * factor);
}

// Products

constexpr int kThinRows = kLanes / 2;

// result[j][i] = factor * (few[j] . many[i]) for up to kLanes of the many, with no packing. Meanwhile it requests as
// many rows from each of `soon` and `later`.
template <class T>
[[gnu::noinline]] void multiply_unpacked(const T* const* few, int count, const T* const* many, int width,
                                         const T* const* soon, const T* const* later, int size, float factor,
                                         Floats* result) {
  constexpr int kTogether = 4;
  Floats sums[kThinRows][kLanes];
  for (int start = 0; start < kLanes; start += kTogether) {
    const int needed = start < width ? size : 0;
    for (int j = 0; j < count; ++j) {
      Floats parts[kTogether] = {};
      for (int at = 0; at < needed; at += kLanes * kPack) {
        const Floats words = read_words(few[j] + at, size - at);
#pragma GCC unroll 4
        for (int i = 0; i < kTogether; ++i) {
          if (j == 0) prefetch(soon[start + i] + at);
          if (j == count - 1) prefetch(later[start + i] + at);
          parts[i] = multiply_add(parts[i], words, read_words(many[start + i] + at, size - at));
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) sums[j][start + i] = parts[i];
    }
  }
  for (int j = 0; j < count; ++j) result[j] = sum_each(sums[j]) * factor;
}

// The block of a result that stays in registers.
constexpr int kBlockRows = 6, kBlockVectors = kRegisters / 8;

// result = factor * left x right, or result += that. The left operand is read a word at a time, in either order.
struct Product {
  const float* left;
  int64_t left_row_step, left_depth_step;
  Matrix right, result;
  float factor;
  bool accumulate;
  Pending& pending;
  // In place of `accumulate`, with a factor of 1: the sums go on from the result, as if two products had been one.
  bool resumes = false;
};

template <int kRows, int kVectors>
void multiply_block(const Product& product, int row, int vector, Span depth) {
  const int64_t row_step = product.left_row_step, depth_step = product.left_depth_step;
  const float* left = product.left + row * row_step + depth.begin * depth_step;
  const float* right = product.right[depth.begin] + vector * kLanes;
  Floats sums[kRows][kVectors] = {};
  if (product.resumes) [[unlikely]] {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = load(product.result[row + i] + (vector + j) * kLanes);
  }
  Pending pending = product.pending;
  for (int steps = depth.size(); steps > 0; --steps, left += depth_step, right += product.right.pitch) {
    pending.request_piece();
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) columns[j] = load(right + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Floats word = splat(left[i * row_step]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(sums[i][j], word, columns[j]);
    }
  }
  product.pending = pending;
  const Matrix result = product.result;
  const float factor = product.factor;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    float* to = result[row + i] + vector * kLanes;
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j, to += kLanes) {
      // A row must get the same bits in a block of any height.
      const Floats part = unfused(sums[i][j] * factor);
      store(to, accumulate ? part + load(to) : part);
    }
  }
}

// What some rows of a result need: the rest is hidden by the mask, or would only add zeros.
struct Extent {
  Span vectors, depth;
};

// Computes `rows` of a result that is `vectors` wide, asking extent(rows) about each block's rows. Rows outside
// `wanted` are left out, which changes no other row's extent.
template <class FindExtent>
void multiply(const Product& product, Span rows, int vectors, FindExtent find_extent, Span wanted = {0, INT32_MAX}) {
  static constexpr auto kBlocks = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{&multiply_block<kIndex / kBlockVectors + 1, kIndex % kBlockVectors + 1>...};
  }(std::make_integer_sequence<int, kBlockRows * kBlockVectors>{});

  for (int vector = 0; vector < vectors; vector += kBlockVectors) {
    for (int row = rows.begin, height; row < rows.end; row += height) {
      // The last two blocks share what is left, since a block of very few rows stalls on the latency of its sums.
      const int remaining = rows.end - row;
      height = remaining <= kBlockRows ? remaining : std::min(kBlockRows, (remaining + 1) / 2);
      const int first = std::max(row, wanted.begin), count = std::min(row + height, wanted.end) - first;
      if (count <= 0) continue;
      const Extent extent = find_extent(Span{row, row + height});
      const int begin = std::max(vector, extent.vectors.begin);
      const int width = std::min(vector + kBlockVectors, extent.vectors.end) - begin;
      if (width > 0) kBlocks[(count - 1) * kBlockVectors + width - 1](product, first, begin, extent.depth);
    }
  }
}

}  // namespace packattn::cpu::PACKATTN_ISA
