// A thread's working memory, and the matrices that attention keeps in it. This is the same code for every instruction
// set, so the schedule counts exactly the memory that the kernels take.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/arguments.h"

namespace packattn::cpu {

constexpr int kTileRows = 256, kPanelRows = 64, kPanels = kTileRows / kPanelRows;
// The most keys that a tile takes at once.
constexpr int kMaxChunkKeys = 512;
// The stack that a kernel's objects may take. `for_each_tile` checks it.
constexpr size_t kStackBytes = 72 * 1024;

constexpr int divide_up(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return divide_up(value, step) * step; }

// Each thread keeps its own between calls.
class Scratch {
 public:
  // One that only counts hands out null pointers.
  explicit Scratch(bool only_counts = false) : only_counts_(only_counts) {}

  // The next buffer, aligned to a cache line and uninitialised.
  float* take(size_t floats);
  void rewind() { opened_ = left_ = taken_ = 0; }
  // Rewinds, and makes one block of the next `bytes`, so that buffers of any sizes lie in the same memory.
  void reserve(size_t bytes) { rewind(), take(bytes / sizeof(float)), rewind(); }
  size_t bytes_taken() const { return taken_ * sizeof(Line); }

 private:
  struct alignas(64) Line {
    float words[16];
  };
  const bool only_counts_;
  std::vector<std::pair<std::unique_ptr<Line[]>, size_t>> blocks_;
  size_t opened_ = 0;            // blocks
  size_t left_ = 0, taken_ = 0;  // lines: of the last block that was opened, and in all
  Line* next_ = nullptr;
};

struct Matrix {
  float* data;
  int64_t pitch;

  Matrix() = default;
  Matrix(float* data, int64_t pitch) : data(data), pitch(pitch) {}
  Matrix(Scratch& scratch, int rows, int columns) : pitch(pitch_for(columns)) { data = scratch.take(rows * pitch); }
  // Rows are an odd number of cache lines apart, so that a column spreads over every cache set.
  static int pitch_for(int columns) { return (divide_up(columns, 16) | 1) * 16; }

  float* operator[](int row) const { return data + row * pitch; }
  // The same memory with each row's number `row` higher. Row 0 may then lie outside it.
  Matrix numbered_from(int row) const {
    return {reinterpret_cast<float*>(uintptr_t(data) - row * pitch * sizeof(float)), pitch};
  }
};

// What a thread's scratch must hold.
struct Layout {
  int pack;             // the build's elements to a word
  int keys = 0;         // of the longest document, in whole vectors of any build
  int rows = 0;         // of the largest tile
  int summed_keys = 0;  // of the longest document of several tiles whose backward is one task
  // A lean thread repeats some work so as to need less scratch than a roomy one, and gets the same bits.
  bool lean = false;

  int words(int elements) const { return divide_up(elements, pack); }
};

// A tensor, and where its rows are packed. A form that no product needs may be null.
struct Operand {
  // A lean thread packs this many keys at a time for a product that sums over the head size.
  static constexpr int kLeanKeys = 48;

  const Tensor* tensor;
  int size;
  bool lean;       // whether other operands overwrite the matrices
  Matrix by_size;  // for a product that sums over the head size: transposed for queries
  Matrix by_row;   // for one that sums over the rows
};

struct DecodeMatrices {
  static constexpr int kMaxRows = 8, kChunkKeys = 128;
  static constexpr int kValueKeys = 32;  // taken at a time, so that they stay in the first-level cache
  Matrix scores_, values_, sums_;
};

struct ForwardMatrices {
  static constexpr int kChunkKeys = 256;

  ForwardMatrices(const Attention& attention, const Layout& layout, Scratch& scratch);

  DecodeMatrices for_decode_;
  Operand keys_, values_;
  Matrix scores_;
  struct OfPanel {
    Operand queries;
    Matrix sums;  // of weighted values
  } of_panels_[kPanels]{};
};

struct BackwardMatrices {
  // A tile that sees more than kMaxChunkKeys keys takes them this many at a time. A lean thread never holds more.
  static constexpr int kChunkKeys = 128;

  BackwardMatrices(const Attention& attention, const Tensor* grad_out, const Layout& layout, Scratch& scratch);

  Operand keys_, values_;
  Matrix scores_, grad_weights_, slopes_{}, grad_scores_;
  Matrix grad_scores_by_key_;  // in the memory of grad_weights_
  Matrix grad_keys_, grad_values_;
  struct OfPanel {
    Operand queries, grad_outs;
    Matrix grad_queries;
  } of_panels_[kPanels]{};
};

// The larger of what the forward's matrices and the backward's take. Both passes reserve it, because malloc would keep
// the pages of a block that the backward outgrew.
size_t count_matrix_bytes(const Attention& attention, const Layout& layout);

}  // namespace packattn::cpu
