// The forward of a thin tile. Its few rows would leave most lanes idle, so here the keys lie along the lanes, and they
// are read where they are.
#pragma once

#include <type_traits>

#include "cpu/tile.h"

namespace packattn::cpu::PACKATTN_ISA {

template <class T>
class Decode : DecodeMatrices {
 public:
  Decode(const Attention& attention, const DecodeMatrices& matrices)
      : DecodeMatrices(matrices), attention_(attention), value_size_(attention.sizes.value_size) {}

  void operator()(Tile<T>& tile) {
    const Panel& panel = tile.panels[0];
    for (int row = 0; row < panel.rows; ++row) {
      maxima_[row] = tile.sink(panel, row);
      totals_[row] = 1;
    }
    do {
      tile.gather(kChunkKeys);
      tile.score_thinly([&](int key, const Floats* rows) {
        for (int row = 0; row < panel.rows; ++row) store(scores_[row] + key, rows[row]);
      });
      for (int row = 0; row < panel.rows; ++row) weigh(tile, row);
      add_values(tile);
    } while (!tile.chunk.last);
    tile.write_results(panel, sums_, maxima_, totals_);
  }

 private:
  static_assert(kThinRows <= kMaxRows);

  // Turns a row's scores into weights, in place, and brings its earlier sums to the new maximum.
  void weigh(const Tile<T>& tile, int row) {
    const Chunk& chunk = tile.chunk;
    const Panel& panel = tile.panels[0];
    float* const scores = scores_[row];
    const float softcap = attention_.softcap;
    Floats maxima = splat(maxima_[row]);
    for (int key = 0; key < chunk.count; key += kLanes) {
      Floats score = load(scores + key);
      if (softcap != 0) score = tanh(score * (1 / softcap)) * softcap;
      const Ints positions = load<Ints>(chunk.positions + key), untils = load<Ints>(chunk.untils + key);
      if (attention_.alibi_slopes)
        score = less_alibi(score, splat(tile.alibi_slope(panel, row)),
                           panel.tokens[row] + tile.diagonal_shift() - positions);
      score = sees(panel.firsts[row], panel.lasts[row], panel.tokens[row], positions, untils) ? score : -kInfinity;
      store(scores + key, score);
      maxima = at_least(score, maxima);
    }
    float maximum = maxima[0];
    for (int lane = 1; lane < kLanes; ++lane) maximum = std::max(maximum, maxima[lane]);
    const float shift = maximum == -kInfinity ? 0 : maximum;

    Floats totals{};
    for (int key = 0; key < chunk.count; key += kLanes) {
      const Floats weights = exp(load(scores + key) - shift);
      totals += weights;
      store_words(scores + key / kPack, weights);
    }
    const float decay = exp(splat(maxima_[row] - shift))[0];
    maxima_[row] = maximum;
    totals_[row] = totals_[row] * decay + sum_lanes(totals);
    if (!chunk.first) scale_row(sums_[row], value_size_, decay);
  }

  void add_values(Tile<T>& tile) {
    const Chunk& chunk = tile.chunk;
    const T* const* rows = tile.list_keys(attention_.value);
    const int vectors = divide_up(value_size_, kLanes);
    const bool in_place = std::is_same_v<T, float> && value_size_ % kLanes == 0 && chunk.unbroken();
    Pending none{};
    for (int key = 0; key < chunk.real_count; key += kValueKeys) {
      const int count = std::min(kValueKeys, chunk.real_count - key);
      Matrix values = values_;
      if (in_place) {
        values.data = reinterpret_cast<float*>(const_cast<T*>(rows[key]));
        values.pitch = attention_.value.token_stride;
      } else {
        pack_right(rows + key, count, value_size_, values);
      }
      const bool started = key > 0 || !chunk.first;
      multiply({scores_.data + key / kPack, scores_.pitch, 1, values, sums_, 1, started, none},
               {0, tile.panels[0].rows}, vectors, [&](Span) { return Extent{{0, vectors}, {0, words(count)}}; });
    }
  }

  const Attention& attention_;
  const int value_size_;
  float maxima_[kThinRows], totals_[kThinRows];
};

}  // namespace packattn::cpu::PACKATTN_ISA
