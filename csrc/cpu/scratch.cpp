#include "cpu/scratch.h"

#include <algorithm>
#include <span>
#include <utility>

namespace packattn::cpu {
namespace {

// AddressSanitizer sees an overrun only if each buffer is an allocation of its own size.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kApart = true;
#else
constexpr bool kApart = false;
#endif

// The forms in which an operand is needed.
enum Forms { kBySize = 1, kByRow = 2, kBothForms = 3 };

// Gives operands and results their memory.
class Allotter {
 public:
  // `keys` is the most that the matrices hold at once.
  Allotter(const Sizes& sizes, const Layout& layout, int keys, Scratch& scratch)
      : layout_(layout), keys_(keys), scratch_(scratch) {
    if (!layout.lean) return;
    // One product's operands: transposed queries and then a few keys, or in their place some rows of either.
    const int size = std::max(sizes.head_size, sizes.value_size);
    const int queries = count_transposed_rows(size) * Matrix::pitch_for(kPanelRows);
    const int few_keys = Operand::kLeanKeys * Matrix::pitch_for(layout.words(size));
    const int rows = layout.words(std::max(keys, kPanelRows)) * Matrix::pitch_for(size);
    shared_ = scratch.take(std::max(queries + few_keys, rows));
    if (shared_) shared_keys_ = shared_ + queries;
  }

  Operand take_keys(const Tensor* tensor, int size, Forms forms) {
    Operand keys = {tensor, size, layout_.lean};
    if (forms & kBySize) keys.by_size = take(keys_, layout_.words(size), shared_keys_);
    // Where a word is one float, the two forms are the same matrix.
    const bool same = forms == kBothForms && layout_.pack == 1 && !layout_.lean;
    if (forms & kByRow) keys.by_row = same ? keys.by_size : take(layout_.words(keys_), size, shared_);
    return keys;
  }

  Operand take_queries(const Tensor* tensor, int size, Forms forms) {
    Operand queries = {tensor, size, layout_.lean, take(count_transposed_rows(size), kPanelRows, shared_)};
    if (forms & kByRow) queries.by_row = take(layout_.words(kPanelRows), size, shared_);
    return queries;
  }

  // No product reads a result by columns, so a lean thread leaves out the padding.
  Matrix take_result(int rows, int columns) {
    const int pitch = layout_.lean ? round_up(columns, 16) : Matrix::pitch_for(columns);
    return {scratch_.take(rows * pitch), pitch};
  }

 private:
  // `pack_transposed` fills whole vectors of rows.
  int count_transposed_rows(int size) const { return round_up(layout_.words(size), 16); }

  Matrix take(int rows, int columns, float* if_lean) {
    return layout_.lean ? Matrix(if_lean, Matrix::pitch_for(columns)) : Matrix(scratch_, rows, columns);
  }

  const Layout& layout_;
  const int keys_;
  Scratch& scratch_;
  float *shared_ = nullptr, *shared_keys_ = nullptr;
};

// While a tile's keys fit at once, its panels run one after another in the first one's matrices.
int count_panels(const Layout& layout, int keys) { return layout.keys > keys ? divide_up(layout.rows, kPanelRows) : 1; }

}  // namespace

float* Scratch::take(size_t floats) {
  const size_t lines = (floats + 15) / 16;
  taken_ += lines;
  if (only_counts_ || lines == 0) return nullptr;
  if (kApart || lines > left_) {
    if (opened_ == blocks_.size()) blocks_.emplace_back();
    auto& [block, capacity] = blocks_[opened_++];
    if (kApart ? lines != capacity : lines > capacity) {
      block.reset(), capacity = 0;
      block.reset(new Line[lines]), capacity = lines;
    }
    next_ = block.get(), left_ = capacity;
  }
  left_ -= lines;
  return reinterpret_cast<float*>(std::exchange(next_, next_ + lines));
}

ForwardMatrices::ForwardMatrices(const Attention& attention, const Layout& layout, Scratch& scratch) {
  const int head_size = attention.sizes.head_size, value_size = attention.sizes.value_size;
  const int keys = std::min(layout.keys, kChunkKeys);
  Allotter allotter(attention.sizes, layout, keys, scratch);
  keys_ = allotter.take_keys(&attention.key, head_size, kBySize);
  values_ = allotter.take_keys(&attention.value, value_size, kByRow);
  scores_ = Matrix(scratch, keys, kPanelRows);
  for (OfPanel& panel : std::span(of_panels_, count_panels(layout, keys)))
    panel = {allotter.take_queries(&attention.query, head_size, kBySize), allotter.take_result(kPanelRows, value_size)};
  for_decode_ = {Matrix(scratch, DecodeMatrices::kMaxRows, DecodeMatrices::kChunkKeys),
                 Matrix(scratch, layout.words(DecodeMatrices::kValueKeys), value_size),
                 Matrix(scratch, DecodeMatrices::kMaxRows, value_size)};
}

BackwardMatrices::BackwardMatrices(const Attention& attention, const Tensor* grad_out, const Layout& layout,
                                   Scratch& scratch) {
  const int head_size = attention.sizes.head_size, value_size = attention.sizes.value_size;
  const int keys = std::min(layout.keys, layout.lean ? kChunkKeys : kMaxChunkKeys);
  Allotter allotter(attention.sizes, layout, keys, scratch);
  keys_ = allotter.take_keys(&attention.key, head_size, kBothForms);
  values_ = allotter.take_keys(&attention.value, value_size, kBySize);
  scores_ = Matrix(scratch, keys, kPanelRows);
  grad_scores_by_key_ = grad_weights_ = Matrix(scratch, keys, kPanelRows);
  if (attention.softcap != 0) slopes_ = Matrix(scratch, keys, kPanelRows);
  grad_scores_ = layout.pack > 1 ? Matrix(scratch, keys, layout.words(kPanelRows)) : grad_weights_;
  grad_keys_ = allotter.take_result(keys, head_size);
  grad_values_ = allotter.take_result(keys, value_size);
  for (OfPanel& panel : std::span(of_panels_, count_panels(layout, keys)))
    panel = {allotter.take_queries(&attention.query, head_size, kBothForms),
             allotter.take_queries(grad_out, value_size, kBothForms), allotter.take_result(kPanelRows, head_size)};
}

size_t count_matrix_bytes(const Attention& attention, const Layout& layout) {
  Scratch forward(true), backward(true);
  ForwardMatrices(attention, layout, forward), BackwardMatrices(attention, nullptr, layout, backward);
  return std::max(forward.bytes_taken(), backward.bytes_taken());
}

}  // namespace packattn::cpu
