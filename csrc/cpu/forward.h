// The forward: an online softmax over a tile's chunks of keys.
#pragma once

#include "cpu/decode.h"
#include "cpu/operands.h"

namespace packattn::cpu::PACKATTN_ISA {

template <class T>
class Forward : ForwardMatrices {
 public:
  Forward(const Attention& attention, const Layout& layout, Scratch& scratch)
      : ForwardMatrices(attention, layout, scratch),
        attention_(attention),
        head_size_(attention.sizes.head_size),
        value_size_(attention.sizes.value_size),
        prefetcher_(attention.sizes),
        decode_(attention, for_decode_) {
    for (int index = 0; index < kPanels; ++index) static_cast<OfPanel&>(states_[index]) = of_panels_[index];
  }

  void operator()(Tile<T>& tile, const Tile<T>* upcoming) {
    if (tile.thin()) return decode_(tile);
    tile_ = &tile;
    const Chunk& chunk = tile.chunk;
    do {
      tile.gather(kChunkKeys);
      keep_keys(tile, keys_), keep_keys(tile, values_);
      for (int index = 0; index < tile_->panel_count; ++index) {
        Panel& panel = tile_->panels[index];
        // With one chunk the panels run one after another, and can share memory that is already in cache.
        State& state = states_[chunk.first && chunk.last ? 0 : index];
        if (chunk.first) start(panel, state);
        queue_prefetches(index, upcoming);
        if (panel.focus(chunk)) attend(panel, state);
        if (chunk.last) tile.write_results(panel, state.sums, state.maxima, state.totals);
      }
    } while (!chunk.last);
  }

 private:
  struct State : OfPanel {
    bool started;  // whether `sums` has been written
    alignas(64) float maxima[kPanelRows], totals[kPanelRows];
  };

  // Queues what is used between this panel's products and the next one's.
  void queue_prefetches(int index, const Tile<T>* upcoming) {
    const Tile<T>& tile = *tile_;
    prefetcher_.clear();
    if (tile.chunk.last) tile.queue_rows(prefetcher_, attention_.out, value_size_, tile.panels[index]);
    if (index + 1 < tile.panel_count) {
      if (tile.chunk.first) tile.queue_rows(prefetcher_, attention_.query, head_size_, tile.panels[index + 1]);
    } else if (!tile.chunk.last) {
      tile.queue_next_chunk(prefetcher_, kChunkKeys);
    } else if (upcoming) {
      upcoming->queue_next_chunk(prefetcher_, kChunkKeys);
      upcoming->queue_rows(prefetcher_, attention_.query, head_size_, upcoming->panels[0]);
    }
  }

  // The sink is the first key. If it is -inf, the first real key scales its weight to nothing.
  void start(const Panel& panel, State& state) {
    keep_queries(*tile_, panel, state.queries);
    state.started = false;
    for (int row = 0; row < panel.vectors * kLanes; ++row) {
      state.maxima[row] = tile_->sink(panel, row);
      state.totals[row] = 1;
    }
  }

  void attend(const Panel& panel, State& state) {
    multiply_pairs(*tile_, panel, keys_, state.queries, attention_.scale, scores_, prefetcher_.pending);
    for (int vector = 0; vector < panel.vectors; ++vector) {
      tile_->cap(panel, vector, scores_, nullptr);
      tile_->penalise(panel, vector, scores_);
      tile_->mask(panel, vector, scores_);
      attention_.seed ? weigh<true>(panel, vector, state) : weigh<false>(panel, vector, state);
    }
    sum_over_keys(panel, scores_, keys_by_row(*tile_, panel, values_), value_size_, state.sums, state.started,
                  prefetcher_.pending);
    state.started = true;
  }

  // Turns one vector's scores into weights, in place, and brings its earlier sums to the new maximum.
  template <bool kDropout>
  [[gnu::flatten]] void weigh(const Panel& panel, int vector, State& state) {
    const int lane = vector * kLanes;
    const Span live = panel.live[vector];
    const Matrix scores = scores_;
    const Floats old_maximum = load(state.maxima + lane);
    Floats maxima[2] = {old_maximum, old_maximum};
    for (int key = live.begin; key < live.end; key += 2)
      for (int i = 0; i < 2; ++i) maxima[i] = at_least(load(scores[key + i] + lane), maxima[i]);
    const Floats maximum = at_least(maxima[0], maxima[1]);
    const Floats shift = maximum == -kInfinity ? Floats{} : maximum;

    auto put = [&](int key, const Floats(&pair)[2]) {
      for (int i = 0; i < 2; i += kPack) store(scores[(key + i) / kPack] + lane, to_words(pair + i));
    };
    Floats totals[2] = {};
    for (int key = live.begin; key < live.end; key += 2) {
      Floats weights[2];
      for (int i = 0; i < 2; ++i) {
        weights[i] = exp(load(scores[key + i] + lane) - shift);
        totals[i] += weights[i];
        if (kDropout) weights[i] = tile_->drop(panel, vector, key + i, weights[i]);
      }
      put(key, weights);
    }
    panel.for_dead_pairs(vector, [&](int key) { put(key, {}); });

    const Floats decay = exp(old_maximum - shift);
    store(state.maxima + lane, maximum);
    store(state.totals + lane, load(state.totals + lane) * decay + (totals[0] + totals[1]));
    if (!state.started) return;
    for (int i = 0; i < std::min(kLanes, panel.rows - lane); ++i)
      scale_row(state.sums[lane + i], value_size_, decay[i]);
  }

  const Attention& attention_;
  const int head_size_, value_size_;
  Tile<T>* tile_;
  Prefetcher prefetcher_;
  Decode<T> decode_;
  State states_[kPanels];
};

}  // namespace packattn::cpu::PACKATTN_ISA
