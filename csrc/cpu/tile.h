// What the forward and the backward share: a tile's rows, the keys that they see, their addresses and their mask.
#pragma once

#include <cmath>
#include <span>

#include "cpu/functions.h"
#include "cpu/panel.h"
#include "cpu/schedule.h"

namespace packattn::cpu::PACKATTN_ISA {

constexpr int kMaxHeadSize = 512;

// Stands in for the rows that pad a matrix, and for those of a query that sees nothing, which may hold NaN.
template <class T>
constexpr T kZeros[kMaxHeadSize] = {};

// Not inlined, so that the forward and the backward get the same bits.
[[gnu::noinline]] inline Floats less_alibi(Floats scores, Floats slopes, Ints distances) {
  return scores - slopes * __builtin_convertvector(distances < 0 ? -distances : distances, Floats);
}

template <class T>
class Tile {
 public:
  explicit Tile(const Attention& attention)
      : boost(float(1 / (1 - attention.dropout_p))),
        attention_(attention),
        group_(attention.sizes.heads / attention.sizes.key_heads),
        dropout_threshold_(int32_t(attention.dropout_p * 0x1p24)) {}

  const float boost;  // what dropout multiplies the weights that it keeps by
  Task task;
  int32_t index;  // within the document, or -1 if that has no queries
  int panel_count;
  Panel panels[kPanels];
  Chunk chunk;
  Span keys;  // the positions that any row sees

  void open(const Task& owner, int32_t tile) {
    task = owner;
    index = tile;
    panel_count = 0;
    keys = {};
    cursor_ = 0;
    if (tile < 0) return;
    const Span queries = task.document->queries;
    const int64_t first_row = int64_t{tile} * kTileRows;
    const int rows = int(std::min<int64_t>(kTileRows, int64_t{queries.size()} * group_ - first_row));
    int32_t token = queries.begin + int32_t(first_row / group_), member = int32_t(first_row % group_);
    tokens_ = {token, queries.begin + int32_t((first_row + rows - 1) / group_) + 1};
    keys = kNoSpan;
    panel_count = divide_up(rows, kPanelRows);
    for (int start = 0; start < rows; start += kPanelRows) {
      Panel& panel = panels[start / kPanelRows];
      panel.rows = std::min(kPanelRows, rows - start);
      panel.vectors = divide_up(panel.rows, kLanes);
      for (int row = 0; row < panel.vectors * kLanes; ++row) {
        const Span seen = row < panel.rows ? keys_of(token) : Span{};
        panel.tokens[row] = token;
        panel.heads[row] = task.key_head * group_ + member;
        panel.firsts[row] = seen.begin;
        panel.lasts[row] = seen.end;
        if (++member == group_) member = 0, ++token;
      }
      summarise(panel);
    }
    if (empty(keys)) keys = {};
    rewind();
  }

  void rewind() { cursor_ = keys.begin; }

  // Makes `chunk` the next keys, at most `capacity` of them. A tile has at least one chunk, which may be empty.
  void gather(int capacity) {
    const Span* spans = key_spans();
    int count = 0;
    chunk.first = cursor_ == keys.begin;
    int32_t position = cursor_;
    if (task.irregular) {
      while (position < keys.end && count < capacity) {
        chunk.positions[count] = position;
        chunk.untils[count] = spans[position].end;
        const bool seen = !empty(overlap(spans[position++], tokens_));
        count += seen;
        if (!seen) position = skip_ended(position);
      }
      auto cuts = [&](int32_t until) { return until < tokens_.end; };
      chunk.uncut = int(std::find_if(chunk.untils, chunk.untils + count, cuts) - chunk.untils);
    } else {
      chunk.uncut = count = std::min(capacity, keys.end - position);
      for (int key = 0; key < count; ++key) chunk.positions[key] = position + key, chunk.untils[key] = INT32_MAX;
      position += count;
    }
    cursor_ = position;
    chunk.last = position == keys.end;
    chunk.real_count = count;
    chunk.count = round_up(count, 2);
    chunk.strip = {0, chunk.count};
    for (; count % kLanes; ++count) chunk.positions[count] = chunk.untils[count] = 0;
  }

  // Addresses

  // Each returns a function from a row, or a position, to its address. It holds copies, which stay in registers.
  auto query_rows(const Tensor& tensor, const Panel& panel) const {
    return [&panel, start = batch_start(tensor), tensor](int row) {
      return start + panel.tokens[row] * tensor.token_stride + panel.heads[row] * tensor.head_stride;
    };
  }
  auto key_rows(const Tensor& tensor) const {
    return [start = batch_start(tensor) + task.key_head * tensor.head_stride,
            stride = tensor.token_stride](int32_t position) { return start + position * stride; };
  }

  // The same for a row's index in tensors shaped like lse.
  auto statistics(const Panel& panel) const {
    const int64_t tokens = attention_.sizes.query_tokens,
                  start = task.document->batch * tokens * attention_.sizes.heads;
    return [&panel, start, tokens](int row) { return start + panel.heads[row] * tokens + panel.tokens[row]; };
  }

  float sink(const Panel& panel, int row) const {
    return attention_.sinks ? attention_.sinks[panel.heads[row]] : -kInfinity;
  }

  float alibi_slope(const Panel& panel, int row) const {
    return row < panel.rows ? attention_.alibi_slopes[statistics(panel)(row)] : 0;
  }
  // From a query's position to that of the key at ALiBi's distance 0: the last query is aligned with the last key.
  int32_t diagonal_shift() const { return task.document->keys.end - task.document->queries.end; }

  // The addresses of a panel's rows or the chunk's, in whole groups of kLanes. Each list holds until the next call.
  const T* const* list_queries(const Tensor& tensor, const Panel& panel) {
    const auto address = query_rows(tensor, panel);
    for (int row = 0; row < panel.vectors * kLanes; ++row)
      query_list_[row] = panel.blind(row) ? kZeros<T> : address(row);
    return query_list_;
  }
  const T* const* list_keys(const Tensor& tensor) {
    const auto address = key_rows(tensor);
    for (int key = 0; key < chunk.real_count; ++key) key_list_[key] = address(chunk.positions[key]);
    std::fill(key_list_ + chunk.real_count, key_list_ + round_up(chunk.real_count, kLanes), kZeros<T>);
    return key_list_;
  }

  // Whether the tile has so few rows, as in decoding, that packing its keys would cost more than their scores.
  bool thin() const { return panel_count == 1 && panels[0].rows <= kThinRows && !attention_.seed; }

  // Calls visit(key, products) for each kLanes keys of the strip, with a vector for each row: its products with their
  // rows of `keys`. Meanwhile it requests their rows of `wanted`.
  template <class Visit>
  void multiply_thinly(const Tensor& queries, const Tensor& keys, const Tensor& wanted, int size, float factor,
                       Visit visit) {
    const T* const* few = list_queries(queries, panels[0]);
    const T* later[kMaxChunkKeys];
    std::copy_n(list_keys(wanted), round_up(chunk.real_count, kLanes), later);
    const T* const* many = list_keys(keys);
    for (int key = chunk.strip.begin; key < chunk.strip.end; key += kLanes) {
      Floats products[kThinRows];
      multiply_unpacked(few, panels[0].rows, many + key, std::min(kLanes, chunk.count - key),
                        many + (key + kLanes < chunk.count ? key + kLanes : key), later + key, size, factor, products);
      visit(key, products);
    }
  }
  template <class Visit>
  void score_thinly(Visit visit) {
    multiply_thinly(attention_.query, attention_.key, attention_.value, attention_.sizes.head_size, attention_.scale,
                    visit);
  }

  // Ends the forward of a panel, given each row's sum of weighted values, its largest score and its total weight.
  void write_results(const Panel& panel, Matrix sums, const float* maxima, const float* totals) const {
    const auto out = query_rows(attention_.out, panel);
    const auto statistic = statistics(panel);
    const int size = attention_.sizes.value_size;
    for (int start = 0; start < panel.rows; start += kLanes) {
      const int count = std::min(kLanes, panel.rows - start);
      const Floats total = read(totals + start, count), factors = boost / total;
      const Floats lses = read(maxima + start, count) + log(total);
      for (int i = 0, row = start; i < count; ++i, ++row) {
        panel.blind(row) ? clear_row(out(row), size) : write_row(out(row), sums[row], size, factors[i]);
        attention_.lse[statistic(row)] = panel.blind(row) ? sink(panel, row) : lses[i];
      }
    }
  }

  // Prefetching

  void queue_rows(Prefetcher& prefetcher, const Tensor& tensor, int size, const Panel& panel) const {
    prefetcher.add(panel.rows, size, query_rows(tensor, panel));
  }
  void queue_chunk(Prefetcher& prefetcher, const Tensor& tensor, int size) const {
    prefetcher.add(chunk.real_count, size,
                   [&, address = key_rows(tensor)](int key) { return address(chunk.positions[key]); });
  }
  // The keys and values that the next `gather` will look at first.
  void queue_next_chunk(Prefetcher& prefetcher, int capacity) const {
    auto queue = [&](const Tensor& tensor, int size) {
      prefetcher.add(std::min(capacity, keys.end - cursor_), size,
                     [address = key_rows(tensor), start = cursor_](int key) { return address(start + key); });
    };
    queue(attention_.key, attention_.sizes.head_size);
    queue(attention_.value, attention_.sizes.value_size);
  }

  // Steps on one vector of a panel's scores

  // Applies the softcap, and keeps its derivative in `slopes` if that is given.
  void cap(const Panel& panel, int vector, Matrix scores, const Matrix* slopes) const {
    const float softcap = attention_.softcap;
    if (softcap != 0) cap(softcap, panel.live[vector], vector * kLanes, scores, slopes);
  }

  // Applies ALiBi.
  void penalise(const Panel& panel, int vector, Matrix scores) const {
    if (!attention_.alibi_slopes) return;
    const int lane = vector * kLanes;
    float rates[kLanes];
    for (int i = 0; i < kLanes; ++i) rates[i] = alibi_slope(panel, lane + i);
    const Ints diagonals = load<Ints>(panel.tokens + lane) + diagonal_shift();
    for (int key = panel.live[vector].begin; key < panel.live[vector].end; ++key)
      store(scores[key] + lane, less_alibi(load(scores[key] + lane), load(rates), diagonals - chunk.positions[key]));
  }

  // Replaces hidden scores with -inf. Only the keys at the edges, or that `until` may cut, need a look.
  void mask(const Panel& panel, int vector, Matrix scores) const {
    const int lane = vector * kLanes;
    const Ints tokens = load<Ints>(panel.tokens + lane);
    const Ints firsts = load<Ints>(panel.firsts + lane), lasts = load<Ints>(panel.lasts + lane);
    auto hide = [&](int begin, int end) {
      for (int key = begin; key < end; ++key) {
        const Ints seen = sees(firsts, lasts, tokens, chunk.positions[key], chunk.untils[key]);
        store(scores[key] + lane, seen ? load(scores[key] + lane) : splat(-kInfinity));
      }
    };
    const Span live = panel.live[vector], common = panel.seen_by_all[vector];
    const Span open = overlap(live, {chunk.rank(common.begin), std::min(chunk.rank(common.end), chunk.uncut)});
    if (empty(open)) return hide(live.begin, live.end);
    hide(live.begin, open.begin);
    hide(open.end, live.end);
  }

  // Zeroes the lanes that dropout drops for a key, and leaves the others unscaled.
  Floats drop(const Panel& panel, int vector, int key, Floats values) const {
    const uint32_t key_bits = mix(uint32_t(*attention_.seed >> 32) + uint32_t(chunk.positions[key]));
    const Bits bits = mix(load<Bits>(panel.dropout_bits + vector * kLanes) ^ key_bits);
    return Ints(bits >> 8) < dropout_threshold_ ? Floats{} : values;
  }

 private:
  T* batch_start(const Tensor& tensor) const {
    return static_cast<T*>(tensor.data) + task.document->batch * tensor.batch_stride;
  }

  const Span* key_spans() const {
    return attention_.plan.keys + int64_t{task.document->batch} * attention_.sizes.key_tokens;
  }

  // Passes whole runs of keys that ended before the tile, as a wide tree's other branches did.
  int32_t skip_ended(int32_t position) const {
    constexpr int kRun = 32;
    for (; position + kRun < keys.end; position += kRun) {
      int32_t end = 0;
      for (const Span& span : std::span(key_spans() + position, kRun)) end = std::max(end, span.end);
      if (end > tokens_.begin) break;
    }
    return position;
  }

  // A query's span, which is empty if `until` hides all of it.
  Span keys_of(int32_t token) const {
    Span span = attention_.plan.queries[int64_t{task.document->batch} * attention_.sizes.query_tokens + token];
    if (task.irregular)
      while (!empty(span) && key_spans()[span.end - 1].end <= token) --span.end;
    return span;
  }

  void summarise(Panel& panel) {
    for (int vector = 0; vector < panel.vectors; ++vector) {
      Span any = kNoSpan, all = {0, INT32_MAX};
      for (int row = vector * kLanes; row < std::min(panel.rows, (vector + 1) * kLanes); ++row) {
        const Span seen = {panel.firsts[row], panel.lasts[row]};
        if (!empty(seen)) any = hull(any, seen);
        all = overlap(all, seen);
      }
      panel.seen_by_any[vector] = any;
      panel.seen_by_all[vector] = all;
      keys = hull(keys, any);
      if (!attention_.seed) continue;
      const int lane = vector * kLanes;
      const uint32_t base = uint32_t(*attention_.seed) + uint32_t(task.document->batch) * attention_.sizes.heads;
      store(panel.dropout_bits + lane,
            mix(mix(load<Bits>(panel.heads + lane) + base) + load<Bits>(panel.tokens + lane)));
    }
  }

  // Not inlined, so that the forward and the backward get the same bits.
  [[gnu::noinline]] static void cap(float softcap, Span keys, int lane, Matrix scores, const Matrix* slopes) {
    const float inverse = 1 / softcap;
    for (int key = keys.begin; key < keys.end; ++key) {
      const Floats capped = tanh(load(scores[key] + lane) * inverse);
      store(scores[key] + lane, capped * softcap);
      if (slopes) store((*slopes)[key] + lane, 1 - capped * capped);
    }
  }

  const Attention& attention_;
  const int32_t group_, dropout_threshold_;
  Span tokens_;
  int32_t cursor_;
  const T *query_list_[kPanelRows], *key_list_[kMaxChunkKeys];
};

// Calls visit(tile, upcoming) for each tile of this thread's tasks. `upcoming` is the next one, if that is known.
template <class T, class Visit>
void for_each_tile(const Attention& attention, Schedule& schedule, Visit&& visit) {
  static_assert(sizeof visit + 2 * sizeof(Tile<T>) <= kStackBytes);
  Tile<T> tiles[2] = {Tile<T>(attention), Tile<T>(attention)};
  auto current = &tiles[0], upcoming = &tiles[1];
  for (Schedule::Batch batch; schedule.claim(batch);) {
    auto take = [&](Tile<T>& tile) {
      Task task;
      if (!schedule.take(batch, task)) return false;
      tile.open(task, task.tiles.end - 1);
      return true;
    };
    for (bool more = take(*current); more; std::swap(current, upcoming)) {
      if (current->index > current->task.tiles.begin) {
        upcoming->open(current->task, current->index - 1);
      } else {
        more = take(*upcoming);
      }
      visit(*current, more && upcoming->index >= 0 ? upcoming : nullptr);
    }
  }
}

}  // namespace packattn::cpu::PACKATTN_ISA
