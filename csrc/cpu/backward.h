// The backward. A tile owns its queries' gradients, and adds its part to those of its keys. For each panel of rows and
// chunk of keys, `differentiate` forms five products, in the notation of docs/glossary.md:
//
//   1. S = Q K^T    2. dP = dO V^T    3. dV += P^T dO    4. dK += dS^T Q    5. dQ += dS K
//
// Between the second and the third, `weigh` turns S and dP into P and dS.
#pragma once

#include "cpu/tile.h"

namespace packattn::cpu::PACKATTN_ISA {

template <class T>
class Backward {
 public:
  Backward(const Attention& attention, const Gradients& gradients, Scratch& scratch)
      : attention_(attention),
        gradients_(gradients),
        head_size_(attention.sizes.head_size),
        value_size_(attention.sizes.value_size),
        prefetcher_(attention.sizes),
        keys_(scratch, kMaxChunkKeys, words(head_size_)),
        values_(scratch, kMaxChunkKeys, words(value_size_)),
        right_keys_(kPack == 1 ? keys_ : Matrix(scratch, words(kMaxChunkKeys), head_size_)),
        scores_(scratch, kMaxChunkKeys, kPanelRows),
        grad_weights_(scratch, kMaxChunkKeys, kPanelRows),
        slopes_(scratch, kMaxChunkKeys, kPanelRows),
        weights_(kPack == 1 ? scores_ : Matrix(scratch, kMaxChunkKeys, words(kPanelRows))),
        grad_scores_(kPack == 1 ? grad_weights_ : Matrix(scratch, kMaxChunkKeys, words(kPanelRows))),
        grad_keys_(scratch, kMaxChunkKeys, head_size_),
        grad_values_(scratch, kMaxChunkKeys, value_size_),
        unshared_sums_(scratch.take(kUnsharedKeys * (head_size_ + value_size_))) {
    for (State& state : states_) {
      state.queries = Matrix(scratch, words(kPanelRows), head_size_);
      state.grad_outs = Matrix(scratch, words(kPanelRows), value_size_);
      state.transposed_queries = Matrix(scratch, round_up(words(head_size_), kLanes), kPanelRows);
      state.transposed_grad_outs = Matrix(scratch, round_up(words(value_size_), kLanes), kPanelRows);
      state.grad_queries = Matrix(scratch, kPanelRows, head_size_);
    }
  }

  void operator()(Tile<T>& tile, const Tile<T>* upcoming) {
    tile_ = &tile;
    upcoming_ = upcoming;
    tile.task.tile_count > 1 ? run_among_others() : run_alone();
  }

 private:
  // A tile that sees more than kMaxChunkKeys keys takes them this many at a time.
  static constexpr int kChunkKeys = 128;
  // Past this size, the rounding of a row's lse would show in its weights.
  static constexpr float kCoarseLse = 128;

  struct State {
    Matrix queries, grad_outs, transposed_queries, transposed_grad_outs;
    Matrix grad_queries;  // unwritten until `started`
    bool started;
    // `deltas` holds each row's sum of P * dP, less the gradient of its lse.
    alignas(64) float lses[kPanelRows], sinks[kPanelRows], deltas[kPanelRows];
    // For `correct`: each row's sum of P * (dP - delta), and its sum of P times the softcap's derivative.
    alignas(64) float excesses[kPanelRows], masses[kPanelRows];
    // For a tile of several chunks: what makes each row's weights sum to 1.
    alignas(64) float norms[kPanelRows];
  };

  // A tile of a document that has several. Each adds to the keys' sums in its turn, and the last to run writes them
  // out.
  void run_among_others() {
    const Task& task = tile_->task;
    const Span keys = task.document->keys;
    const Chunk& chunk = tile_->chunk;
    Relay unshared;
    Relay& relay = task.relay ? *task.relay : unshared;
    if (tile_->index == task.tile_count - 1) std::fill(sums_of(keys.begin), sums_of(keys.end), 0.f);
    run_chunks([&] {
      const int32_t end = chunk.positions[chunk.real_count - 1] + 1;
      relay.wait(end);
      for (int key = 0; key < chunk.real_count; ++key) {
        float* sums = sums_of(chunk.positions[key]);
        add_row(sums, grad_keys_[key], head_size_);
        add_row(sums + head_size_, grad_values_[key], value_size_);
      }
      relay.pass(end);
    });
    relay.pass(INT32_MAX);
    if (tile_->index > 0) return;
    for (int32_t position = keys.begin; position < keys.end; ++position)
      write_key(position, sums_of(position), sums_of(position) + head_size_);
  }

  // A key's gradient and then its value's, summed over the document's tiles so far.
  float* sums_of(int32_t position) const {
    const Task& task = tile_->task;
    const int64_t key = position - task.document->keys.begin;
    return (task.relay ? task.key_sums : unshared_sums_) + key * (head_size_ + value_size_);
  }

  // A document of one tile or none needs no sums: each chunk's gradients are final.
  void run_alone() {
    const Span keys = tile_->task.document->keys;
    int32_t written = keys.begin;
    auto clear_up_to = [&](int32_t end) {
      for (; written < end; ++written) {
        clear_row(tile_->key_rows(gradients_.key)(written), head_size_);
        clear_row(tile_->key_rows(gradients_.value)(written), value_size_);
      }
    };
    run_chunks([&] {
      for (int key = 0; key < tile_->chunk.real_count; ++key) {
        clear_up_to(tile_->chunk.positions[key]);
        write_key(written++, grad_keys_[key], grad_values_[key]);
      }
    });
    clear_up_to(keys.end);
  }

  // Calls deliver() whenever grad_keys_ and grad_values_ hold the tile's part for a chunk.
  template <class Deliver>
  void run_chunks(Deliver deliver) {
    const Chunk& chunk = tile_->chunk;
    tile_->gather(kMaxChunkKeys);
    if (!chunk.last) find_norms(), tile_->rewind(), tile_->gather(kChunkKeys);
    for (;; tile_->gather(kChunkKeys)) {
      if (run_chunk()) deliver();
      if (chunk.last) return;
    }
  }

  // A coarse lse cannot count the keys that tie for the largest score, so such a row sums its weights once more. Every
  // other row's norm is 1, and a tile that has only those does no more work.
  void find_norms() {
    auto is_coarse = [&](const Panel& panel, int row) {
      return !panel.blind(row) && std::abs(attention_.lse[tile_->statistics(panel)(row)]) > kCoarseLse;
    };
    bool any = false;
    for (int index = 0; index < tile_->panel_count; ++index) {
      std::fill_n(states_[index].norms, kPanelRows, 1.f);
      for (int row = 0; row < tile_->panels[index].rows; ++row) any |= is_coarse(tile_->panels[index], row);
    }
    if (!any) return;

    alignas(64) float totals[kPanels][kPanelRows] = {};
    const Chunk& chunk = tile_->chunk;
    prefetcher_.clear();
    tile_->rewind();
    do {
      tile_->gather(kChunkKeys);
      pack_left(tile_->list_keys(attention_.key), chunk.count, head_size_, keys_);
      for (int index = 0; index < tile_->panel_count; ++index) {
        Panel& panel = tile_->panels[index];
        State& state = states_[index];
        if (chunk.first) start(panel, state, false);
        if (!panel.focus(chunk)) continue;
        score(panel, state);
        for (int vector = 0, lane = 0; vector < panel.vectors; ++vector, lane += kLanes) {
          finish_scores(panel, vector);
          Floats total{};
          for (int key = panel.live[vector].begin; key < panel.live[vector].end; ++key)
            total += exp(load(scores_[key] + lane) - load(state.lses + lane));
          store(totals[index] + lane, load(totals[index] + lane) + total);
        }
      }
    } while (!chunk.last);

    for (int index = 0; index < tile_->panel_count; ++index) {
      State& state = states_[index];
      for (int row = 0; row < tile_->panels[index].rows; ++row) {
        const float total = totals[index][row] + std::exp(state.sinks[row] - state.lses[row]);
        if (is_coarse(tile_->panels[index], row) && total > 0) state.norms[row] = 1 / total;
      }
    }
  }

  // Queues what is used between this panel's products and the next one's.
  void queue_prefetches(int index) {
    const Tile<T>& tile = *tile_;
    const Chunk& chunk = tile.chunk;
    auto queue_inputs = [&](const Tile<T>& owner, int panel) {
      owner.queue_rows(prefetcher_, attention_.query, head_size_, owner.panels[panel]);
      owner.queue_rows(prefetcher_, gradients_.out, value_size_, owner.panels[panel]);
      if (owner.keys.size() > kMaxChunkKeys)
        owner.queue_rows(prefetcher_, attention_.out, value_size_, owner.panels[panel]);
    };
    prefetcher_.clear();
    if (chunk.last) tile.queue_rows(prefetcher_, gradients_.query, head_size_, tile.panels[index]);
    if (index > 0) {
      if (chunk.first) queue_inputs(tile, index - 1);
      return;
    }
    if (tile.index == 0) {
      tile.queue_chunk(prefetcher_, gradients_.key, head_size_);
      tile.queue_chunk(prefetcher_, gradients_.value, value_size_);
    }
    if (chunk.last && upcoming_) queue_inputs(*upcoming_, upcoming_->panel_count - 1);
    if (!chunk.last || upcoming_) (chunk.last ? *upcoming_ : tile).queue_next_chunk(prefetcher_, kChunkKeys);
    if (tile.task.tile_count > 1)
      prefetcher_.add(chunk.real_count, head_size_ + value_size_,
                      [&](int key) { return sums_of(chunk.positions[key]); });
  }

  // Returns whether any panel saw the chunk.
  bool run_chunk() {
    const Chunk& chunk = tile_->chunk;
    const bool whole = chunk.first && chunk.last;
    const T* const* keys = tile_->list_keys(attention_.key);
    pack_left(keys, chunk.count, head_size_, keys_);
    if (chunk.first && !whole) average_keys(keys, chunk.real_count);
    if (kPack > 1) pack_right(keys, chunk.count, head_size_, right_keys_);
    if (!tile_->thin()) pack_left(tile_->list_keys(attention_.value), chunk.count, value_size_, values_);
    bool seen = false;
    for (int index = tile_->panel_count; index-- > 0;) {
      Panel& panel = tile_->panels[index];
      State& state = states_[whole ? 0 : index];
      if (chunk.first) start(panel, state, whole);
      queue_prefetches(index);
      if (panel.focus(chunk)) differentiate(panel, state, whole, std::exchange(seen, true));
      if (chunk.last && !whole) correct(panel, state);
      if (chunk.last) finish(panel, state);
    }
    return seen;
  }

  void start(const Panel& panel, State& state, bool whole) {
    const T* const* rows = tile_->list_queries(attention_.query, panel);
    pack_right(rows, panel.rows, head_size_, state.queries);
    if (!tile_->thin()) pack_transposed(rows, panel.rows, head_size_, state.transposed_queries);
    rows = tile_->list_queries(gradients_.out, panel);
    pack_right(rows, panel.rows, value_size_, state.grad_outs);
    if (!tile_->thin()) pack_transposed(rows, panel.rows, value_size_, state.transposed_grad_outs);
    state.started = false;
    const auto out = tile_->query_rows(attention_.out, panel);
    const auto statistic = tile_->statistics(panel);
    for (int row = 0; row < panel.vectors * kLanes; ++row) {
      const bool blind = panel.blind(row);
      state.lses[row] = blind ? kInfinity : attention_.lse[statistic(row)];
      state.sinks[row] = tile_->sink(panel, row);
      state.excesses[row] = state.masses[row] = 0;
      state.deltas[row] = blind ? 0 : -grad_lse(panel, row);
      if (!blind && !whole) state.deltas[row] += dot(rows[row], out(row));
    }
  }

  // How a thin tile stores a product.
  static auto transposed_into(const Panel& panel, Matrix to) {
    return [&panel, to](int key, const Floats* rows) {
      Floats square[kLanes] = {};
      std::copy_n(rows, panel.rows, square);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) store(to[key + i], square[i]);
    };
  }

  // The scores must be the forward's to the bit, or the largest would not cancel against lse. So a thin tile forms them
  // as decode.h does.
  void score(const Panel& panel, const State& state) {
    if (tile_->thin()) return tile_->score_thinly(transposed_into(panel, scores_));
    multiply_pairs(panel, keys_, state.transposed_queries, head_size_, attention_.scale, scores_, prefetcher_.pending);
  }

  void finish_scores(const Panel& panel, int vector) {
    tile_->cap(panel, vector, scores_, &slopes_);
    tile_->penalise(panel, vector, scores_);
    tile_->mask(panel, vector, scores_);
  }

  void differentiate(const Panel& panel, State& state, bool whole, bool keys_started) {
    // Product 1: S = Q K^T.
    score(panel, state);
    // Product 2: dP = dO V^T.
    if (tile_->thin()) {
      tile_->multiply_thinly(gradients_.out, attention_.value, gradients_.value, value_size_, tile_->boost,
                             transposed_into(panel, grad_weights_));
    } else {
      multiply_pairs(panel, values_, state.transposed_grad_outs, value_size_, tile_->boost, grad_weights_,
                     prefetcher_.pending);
    }
    // P = exp(S - lse), and dS = P * (dP - delta).
    const bool plain = !attention_.seed && attention_.softcap == 0;
    for (int vector = 0; vector < panel.vectors; ++vector) {
      finish_scores(panel, vector);
      plain ? weigh<false>(panel, vector, state, whole) : weigh<true>(panel, vector, state, whole);
    }
    // Product 3: dV += P^T dO.
    sum_over_rows(panel, weights_, state.grad_outs, value_size_, tile_->boost, grad_values_, keys_started);
    // Product 4: dK += dS^T Q.
    sum_over_rows(panel, grad_scores_, state.queries, head_size_, attention_.scale, grad_keys_, keys_started);
    // Product 5: dQ += dS K. `weigh` has left dS in grad_weights_ too, and `finish` applies the scale.
    sum_over_keys(panel, grad_weights_, right_keys_, head_size_, state.grad_queries, state.started,
                  prefetcher_.pending);
    state.started = true;
  }

  // Turns one vector's S and dP into P and dS. A product's operand is packed into words along the dimension that it
  // sums over. So P goes to weights_ and dS to grad_scores_ packed by row, and dS also replaces dP packed by key.
  // `whole` says that the chunk holds all the keys that the tile sees.
  template <bool kOptions>
  void weigh(const Panel& panel, int vector, State& state, bool whole) {
    const int lane = vector * kLanes;
    const Span live = panel.live[vector];
    const Matrix scores = scores_, grad_weights = grad_weights_, weights = weights_, grad_scores = grad_scores_;
    const Floats lse = load(state.lses + lane);
    Floats delta = load(state.deltas + lane);

    auto drop = [&](int key, Floats values) {
      return kOptions && attention_.seed ? tile_->drop(panel, vector, key, values) : values;
    };
    auto put = [&](int key, const Floats(&kept)[2], const Floats(&grads)[2]) {
      for (int i = 0; i < 2; ++i) store_words(weights[key + i] + lane / kPack, kept[i]);
      for (int i = 0; i < 2; ++i) store_words(grad_scores[key + i] + lane / kPack, grads[i]);
      if (kPack > 1) store(grad_weights[key / kPack] + lane, to_words(grads));
    };
    auto sweep = [&](auto weight_from) {
      Floats excess{}, mass{};
      for (int key = live.begin; key < live.end; key += 2) {
        Floats kept[2], grads[2];
        for (int i = 0; i < 2; ++i) {
          const Floats weight = weight_from(load(scores[key + i] + lane));
          const Floats slope = kOptions && attention_.softcap != 0 ? load(slopes_[key + i] + lane) : splat(1);
          const Floats grad = weight * (drop(key + i, load(grad_weights[key + i] + lane)) - delta);
          kept[i] = drop(key + i, weight);
          grads[i] = grad * slope;
          excess += grad;
          mass += weight * slope;
        }
        put(key, kept, grads);
      }
      panel.for_dead_pairs(vector, [&](int key) { put(key, {}, {}); });
      return std::pair(excess, mass);
    };
    if (!whole) {
      const Floats norm = load(state.norms + lane);
      const auto [excess, mass] = sweep([=](Floats score) { return exp(score - lse) * norm; });
      store(state.excesses + lane, load(state.excesses + lane) + excess);
      return store(state.masses + lane, load(state.masses + lane) + mass);
    }

    // With every key at hand, the row sum comes from P * dP and not from the rounded output, and normalising P again
    // removes the rounding of lse. Both errors grow when the keys or the values share an offset, as would that of
    // adding hundreds of terms one by one.
    constexpr int kRunKeys = 16;
    Floats total = exp(load(state.sinks + lane) - lse), sum{};
    for (int start = live.begin; start < live.end; start += kRunKeys) {
      Floats run_total{}, run_sum{};
      for (int key = start; key < std::min(start + kRunKeys, live.end); ++key) {
        const Floats weight = exp(load(scores[key] + lane) - lse);
        store(scores[key] + lane, weight);
        run_total += weight;
        run_sum += weight * drop(key, load(grad_weights[key] + lane));
      }
      total += run_total;
      sum += run_sum;
    }
    const Floats norm = total == 0 ? Floats{} : 1 / total;
    delta += sum * norm;
    store(state.deltas + lane, delta);
    sweep([=](Floats weight) { return weight * norm; });
  }

  void average_keys(const T* const* keys, int count) {
    for (int at = 0; at < head_size_; at += kLanes) {
      Floats sum{};
      for (int key = 0; key < count; ++key) sum += read(keys[key] + at, head_size_ - at) * (1.f / count);
      store(typical_key_ + at, sum);
    }
  }

  // A delta taken from the rounded output is a little off, and after the last chunk the error is known. It has added
  // the error times the row's average key to dQ, which is large when the keys share an offset. The average of the first
  // chunk has that offset too, so subtracting the error times that takes most of the fault out again.
  void correct(const Panel& panel, State& state) const {
    for (int row = 0; row < panel.rows; ++row) {
      if (panel.blind(row)) continue;
      const float sink_weight = std::exp(state.sinks[row] - state.lses[row]) * state.norms[row];
      const float error = state.excesses[row] - sink_weight * state.deltas[row] - grad_lse(panel, row);
      const float factor = error * state.masses[row];
      float* grad_query = state.grad_queries[row];
      for (int at = 0; at < head_size_; at += kLanes)
        store(grad_query + at, load(grad_query + at) - factor * load(typical_key_ + at));
      state.deltas[row] += error;
    }
  }

  // result[key] (+)= factor * the sum over rows of weights[key][row] * rows[row]. Starting, it writes the whole chunk.
  void sum_over_rows(const Panel& panel, Matrix weights, Matrix rows, int size, float factor, Matrix result,
                     bool accumulate) {
    const Span keys = {panel.keys.begin, std::min(panel.keys.end, tile_->chunk.real_count)};
    const int vectors = divide_up(size, kLanes);
    if (!accumulate) {
      std::fill(result[0], result[keys.begin], 0.f);
      std::fill(result[keys.end], result[tile_->chunk.real_count], 0.f);
    }
    multiply({weights.data, weights.pitch, 1, rows, result, factor, accumulate, prefetcher_.pending}, keys, vectors,
             [&](Span some_keys) {
               const Span seeing = panel.vectors_seeing(some_keys);
               return Extent{{0, vectors},
                             {words(seeing.begin * kLanes), words(std::min(seeing.end * kLanes, panel.rows))}};
             });
  }

  void finish(const Panel& panel, const State& state) const {
    const auto grad_query = tile_->query_rows(gradients_.query, panel);
    const auto statistic = tile_->statistics(panel);
    for (int row = 0; row < panel.rows; ++row) {
      float& delta = gradients_.delta[statistic(row)];
      if (panel.blind(row)) {
        clear_row(grad_query(row), head_size_);
        delta = -grad_lse(panel, row);
      } else {
        write_row(grad_query(row), state.grad_queries[row], head_size_, attention_.scale);
        delta = state.deltas[row];
      }
    }
  }

  void write_key(int32_t position, const float* grad_key, const float* grad_value) const {
    write_row(tile_->key_rows(gradients_.key)(position), grad_key, head_size_, 1);
    write_row(tile_->key_rows(gradients_.value)(position), grad_value, value_size_, 1);
  }

  float grad_lse(const Panel& panel, int row) const {
    return gradients_.lse ? gradients_.lse[tile_->statistics(panel)(row)] : 0;
  }

  float dot(const T* a, const T* b) const {
    Floats sums{};
    for (int at = 0; at < value_size_; at += kLanes)
      sums += read(a + at, value_size_ - at) * read(b + at, value_size_ - at);
    return sum_lanes(sums);
  }

  static void add_row(float* to, const float* from, int size) {
    for (int at = 0; at < size; at += kLanes) write(to + at, read(to + at, size - at) + load(from + at), size - at);
  }

  const Attention& attention_;
  const Gradients& gradients_;
  const int head_size_, value_size_;
  Tile<T>* tile_;
  const Tile<T>* upcoming_;
  Prefetcher prefetcher_;
  // Where a word is one float, an operand's two forms are the same matrix.
  const Matrix keys_, values_, right_keys_;
  const Matrix scores_, grad_weights_, slopes_, weights_, grad_scores_;
  const Matrix grad_keys_, grad_values_;
  float* const unshared_sums_;
  State states_[kPanels];
  alignas(64) float typical_key_[kMaxHeadSize];
};

}  // namespace packattn::cpu::PACKATTN_ISA
