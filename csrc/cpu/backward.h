// The backward. A tile owns its queries' gradients, and adds its part to those of its keys. For each panel of rows and
// chunk of keys, `differentiate` forms five products, in the notation of docs/glossary.md:
//
//   1. S = Q K^T    2. dP = dO V^T    3. dV += P^T dO    4. dK += dS^T Q    5. dQ += dS K
//
// Between the second and the third, `weigh` turns S and dP into P and dS.
#pragma once

#include "cpu/operands.h"

namespace packattn::cpu::PACKATTN_ISA {

template <class T>
class Backward : BackwardMatrices {
 public:
  Backward(const Attention& attention, const Gradients& gradients, const Layout& layout, Scratch& scratch)
      : BackwardMatrices(attention, &gradients.out, layout, scratch),
        attention_(attention),
        gradients_(gradients),
        head_size_(attention.sizes.head_size),
        value_size_(attention.sizes.value_size),
        lean_(layout.lean),
        plain_(!attention.seed && attention.softcap == 0),
        prefetcher_(attention.sizes),
        unshared_sums_(scratch.take(layout.summed_keys * (head_size_ + value_size_))) {
    for (int index = 0; index < kPanels; ++index) static_cast<OfPanel&>(states_[index]) = of_panels_[index];
  }

  void operator()(Tile<T>& tile, const Tile<T>* upcoming) {
    tile_ = &tile;
    upcoming_ = upcoming;
    tile.task.tile_count > 1 ? run_among_others() : run_alone();
  }

 private:
  // Past this size, the rounding of a row's lse would show in its weights.
  static constexpr float kCoarseLse = 128;

  struct State : OfPanel {
    bool started;  // whether `grad_queries` has been written
    // `deltas` holds each row's sum of P * dP, less the gradient of its lse.
    alignas(64) float lses[kPanelRows], sinks[kPanelRows], deltas[kPanelRows];
    // For `correct`: each row's sum of P * (dP - delta), and its sum of P times the softcap's derivative.
    alignas(64) float excesses[kPanelRows], masses[kPanelRows];
    // What makes each row's weights sum to 1.
    alignas(64) float norms[kPanelRows];
  };

  // One vector's sums of P and of P * dP: over the runs of keys that have ended, and over the current one.
  struct RowSums {
    Floats total, sum, run_total, run_sum;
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
      const Span strip = chunk.real_strip();
      const int32_t end = chunk.positions[strip.end - 1] + 1;
      relay.wait(end);
      for (int key = strip.begin; key < strip.end; ++key) {
        float* sums = sums_of(chunk.positions[key]);
        add_row(sums, grad_keys_[key], head_size_);
        add_row(sums + head_size_, grad_values_[key], value_size_);
      }
      relay.pass(end);
    });
    if (tile_->index > 0) return relay.leave();
    relay.wait(INT32_MAX);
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
      const Span strip = tile_->chunk.real_strip();
      for (int key = strip.begin; key < strip.end; ++key) {
        clear_up_to(tile_->chunk.positions[key]);
        write_key(written++, grad_keys_[key], grad_values_[key]);
      }
    });
    clear_up_to(keys.end);
  }

  // Calls deliver() whenever grad_keys_ and grad_values_ hold the tile's part for the chunk's strip.
  template <class Deliver>
  void run_chunks(Deliver deliver) {
    const Chunk& chunk = tile_->chunk;
    tile_->gather(kMaxChunkKeys);
    if (lean_ && chunk.last && chunk.count > kChunkKeys) return run_strips(deliver);
    if (!chunk.last) find_norms(), tile_->rewind(), tile_->gather(kChunkKeys);
    for (;; tile_->gather(kChunkKeys)) {
      if (run_chunk()) deliver();
      if (chunk.last) return;
    }
  }

  // A chunk that holds all the tile's keys, and more than a lean thread has room for. A first walk over its strips
  // finds each row's delta and norm, and a second forms S and dP again. Every sum keeps the order that it has in one
  // step.
  template <class Deliver>
  void run_strips(Deliver deliver) {
    const Chunk& chunk = tile_->chunk;
    for (int index = tile_->panel_count; index-- > 0;) {
      Panel& panel = tile_->panels[index];
      start(panel, states_[index], true);
      queue_prefetches(index);
      if (panel.focus(chunk)) find_deltas(panel, states_[index]);
    }
    for_each_strip([&] {
      bool seen = false;
      for (int index = tile_->panel_count; index-- > 0;) {
        const Panel& panel = tile_->panels[index];
        if (empty(panel.keys)) continue;
        differentiate(panel, panel.within(chunk.strip), states_[index], false, std::exchange(seen, true));
      }
      if (seen) deliver();
    });
    for (int index = tile_->panel_count; index-- > 0;) finish(tile_->panels[index], states_[index]);
  }

  // Makes the matrices that have a row for each key hold each strip in turn, and calls visit().
  template <class Visit>
  void for_each_strip(Visit visit) {
    Chunk& chunk = tile_->chunk;
    auto hold = [&](Span strip) {
      const int shift = strip.begin - std::exchange(chunk.strip, strip).begin;
      for (Matrix* each : {&scores_, &grad_weights_, &slopes_, &grad_scores_, &grad_keys_, &grad_values_})
        *each = each->numbered_from(shift);
      grad_scores_by_key_ = grad_scores_by_key_.numbered_from(shift / kPack);
    };
    for (int key = 0; key < chunk.count; key += kChunkKeys)
      hold({key, std::min(key + kChunkKeys, chunk.count)}), visit();
    hold({0, chunk.count});
  }

  void find_deltas(const Panel& panel, State& state) {
    RowSums sums[kPanelVectors];
    for (int vector = 0; vector < panel.vectors; ++vector) sums[vector] = start_sums(vector, state);
    for_each_strip([&] {
      const Panel part = panel.within(tile_->chunk.strip);
      if (empty(part.keys)) return;
      score(part, state);
      differentiate_weights(part, state);
      for (int vector = 0; vector < panel.vectors; ++vector) {
        finish_scores(part, vector);
        plain_ ? sum_weights<false>(panel, vector, state, sums[vector])
               : sum_weights<true>(panel, vector, state, sums[vector]);
      }
    });
    for (int vector = 0; vector < panel.vectors; ++vector) finish_sums(vector, state, sums[vector]);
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
      keep_keys(*tile_, keys_);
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
    keep_keys(*tile_, keys_), keep_keys(*tile_, values_);
    if (chunk.first && !whole) average_keys(tile_->list_keys(attention_.key), chunk.real_count);
    bool seen = false;
    for (int index = tile_->panel_count; index-- > 0;) {
      Panel& panel = tile_->panels[index];
      State& state = states_[whole ? 0 : index];
      if (chunk.first) start(panel, state, whole);
      queue_prefetches(index);
      if (panel.focus(chunk)) differentiate(panel, panel, state, whole, std::exchange(seen, true));
      if (chunk.last && !whole) correct(panel, state);
      if (chunk.last) finish(panel, state);
    }
    return seen;
  }

  void start(const Panel& panel, State& state, bool whole) {
    keep_queries(*tile_, panel, state.queries), keep_queries(*tile_, panel, state.grad_outs);
    state.started = false;
    const auto out = tile_->query_rows(attention_.out, panel), grad_out = tile_->query_rows(gradients_.out, panel);
    const auto statistic = tile_->statistics(panel);
    for (int row = 0; row < panel.vectors * kLanes; ++row) {
      const bool blind = panel.blind(row);
      state.lses[row] = blind ? kInfinity : attention_.lse[statistic(row)];
      state.sinks[row] = tile_->sink(panel, row);
      state.excesses[row] = state.masses[row] = 0;
      state.deltas[row] = blind ? 0 : -grad_lse(panel, row);
      if (!blind && !whole) state.deltas[row] += dot(grad_out(row), out(row));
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
    multiply_pairs(*tile_, panel, keys_, state.queries, attention_.scale, scores_, prefetcher_.pending);
  }

  void differentiate_weights(const Panel& panel, const State& state) {
    if (tile_->thin()) {
      tile_->multiply_thinly(gradients_.out, attention_.value, gradients_.value, value_size_, tile_->boost,
                             transposed_into(panel, grad_weights_));
    } else {
      multiply_pairs(*tile_, panel, values_, state.grad_outs, tile_->boost, grad_weights_, prefetcher_.pending);
    }
  }

  void finish_scores(const Panel& panel, int vector) {
    tile_->cap(panel, vector, scores_, &slopes_);
    tile_->penalise(panel, vector, scores_);
    tile_->mask(panel, vector, scores_);
  }

  // `part` is the panel within the strip.
  void differentiate(const Panel& panel, const Panel& part, State& state, bool whole, bool keys_started) {
    // Product 1: S = Q K^T.
    score(part, state);
    // Product 2: dP = dO V^T.
    differentiate_weights(part, state);
    // P = exp(S - lse), and dS = P * (dP - delta).
    for (int vector = 0; vector < panel.vectors; ++vector) {
      finish_scores(part, vector);
      plain_ ? weigh<false>(part, vector, state, whole) : weigh<true>(part, vector, state, whole);
    }
    // Product 3: dV += P^T dO.
    sum_over_rows(panel, scores_, state.grad_outs, tile_->boost, grad_values_, keys_started);
    // Product 4: dK += dS^T Q.
    sum_over_rows(panel, grad_scores_, state.queries, attention_.scale, grad_keys_, keys_started);
    // Product 5: dQ += dS K. `finish` applies the scale.
    const bool resumes = tile_->chunk.strip.begin > 0;
    sum_over_keys(part, grad_scores_by_key_, keys_by_row(*tile_, part, keys_), head_size_, state.grad_queries,
                  state.started && !resumes, prefetcher_.pending, resumes);
    state.started = true;
  }

  // Turns one vector's S and dP into P and dS. A product's operand is packed into words along the dimension that it
  // sums over. So P replaces S and dS goes to grad_scores_, packed by row, and dS also replaces dP packed by key.
  // Packed, a vector's P lands on its own S or on an earlier vector's.
  // `whole` says that the strip holds all the keys that the tile sees.
  template <bool kOptions>
  [[gnu::flatten]] void weigh(const Panel& panel, int vector, State& state, bool whole) {
    const int lane = vector * kLanes;
    const Span live = panel.live[vector];
    const Matrix scores = scores_, grad_weights = grad_weights_, grad_scores = grad_scores_;
    const Matrix grad_scores_by_key = grad_scores_by_key_;
    if (whole) {
      RowSums sums = start_sums(vector, state);
      sum_weights<kOptions>(panel, vector, state, sums);
      finish_sums(vector, state, sums);
    }
    const Floats lse = load(state.lses + lane), delta = load(state.deltas + lane), norm = load(state.norms + lane);

    auto drop = [&](int key, Floats values) {
      return kOptions && attention_.seed ? tile_->drop(panel, vector, key, values) : values;
    };
    auto put = [&](int key, const Floats(&kept)[2], const Floats(&grads)[2]) {
      for (int i = 0; i < 2; ++i) store_words(scores[key + i] + lane / kPack, kept[i]);
      for (int i = 0; i < 2; ++i) store_words(grad_scores[key + i] + lane / kPack, grads[i]);
      if (kPack > 1) store(grad_scores_by_key[key / kPack] + lane, to_words(grads));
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
    if (whole) return void(sweep([=](Floats weight) { return weight * norm; }));
    const auto [excess, mass] = sweep([=](Floats score) { return exp(score - lse) * norm; });
    store(state.excesses + lane, load(state.excesses + lane) + excess);
    store(state.masses + lane, load(state.masses + lane) + mass);
  }

  // With every key in one chunk, delta comes from P * dP and not from the rounded output, and normalising P again
  // removes the rounding of lse. Both errors grow when the keys or the values share an offset, as would that of
  // adding hundreds of terms one by one.
  static RowSums start_sums(int vector, const State& state) {
    RowSums sums{};
    sums.total = exp(load(state.sinks + vector * kLanes) - load(state.lses + vector * kLanes));
    return sums;
  }

  // Adds the strip's keys, and turns their S into P. Not inlined, so that lean and roomy threads get the same bits.
  template <bool kOptions>
  [[gnu::noinline, gnu::flatten]] void sum_weights(const Panel& panel, int vector, const State& state, RowSums& sums) {
    constexpr int kRunKeys = 16;
    const int lane = vector * kLanes;
    const Span live = panel.live[vector], held = clip(live, tile_->chunk.strip);
    const Matrix scores = scores_, grad_weights = grad_weights_;
    const Floats lse = load(state.lses + lane);
    auto [total, sum, run_total, run_sum] = sums;
    for (int key = held.begin; key < held.end;) {
      const int run_end = std::min(live.begin + round_up(key + 1 - live.begin, kRunKeys), live.end);
      for (; key < std::min(run_end, held.end); ++key) {
        const Floats weight = exp(load(scores[key] + lane) - lse), grad_weight = load(grad_weights[key] + lane);
        store(scores[key] + lane, weight);
        run_total += weight;
        run_sum += weight * (kOptions && attention_.seed ? tile_->drop(panel, vector, key, grad_weight) : grad_weight);
      }
      if (key < run_end) break;
      total += std::exchange(run_total, Floats{});
      sum += std::exchange(run_sum, Floats{});
    }
    sums = {total, sum, run_total, run_sum};
  }

  static void finish_sums(int vector, State& state, const RowSums& sums) {
    const int lane = vector * kLanes;
    const Floats norm = sums.total == 0 ? Floats{} : 1 / sums.total;
    store(state.norms + lane, norm);
    store(state.deltas + lane, load(state.deltas + lane) + sums.sum * norm);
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

  // result[key] (+)= factor * the sum over rows of weights[key][row] * queries[row]. Starting, it writes the
  // whole strip.
  void sum_over_rows(const Panel& panel, Matrix weights, const Operand& queries, float factor, Matrix result,
                     bool accumulate) {
    const Span keys = {panel.keys.begin, std::min(panel.keys.end, tile_->chunk.real_count)};
    const Span strip = tile_->chunk.real_strip();
    const Matrix rows = queries_by_row(*tile_, panel, queries);
    const int vectors = divide_up(queries.size, kLanes);
    if (!accumulate) {
      std::fill(result[strip.begin], result[clip(keys, strip).begin], 0.f);
      std::fill(result[clip(keys, strip).end], result[strip.end], 0.f);
    }
    multiply(
        {weights.data, weights.pitch, 1, rows, result, factor, accumulate, prefetcher_.pending}, keys, vectors,
        [&](Span some_keys) {
          const Span seeing = panel.vectors_seeing(some_keys);
          return Extent{{0, vectors}, {words(seeing.begin * kLanes), words(std::min(seeing.end * kLanes, panel.rows))}};
        },
        strip);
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
  const bool lean_;
  const bool plain_;  // whether there is neither dropout nor a softcap
  Tile<T>* tile_;
  const Tile<T>* upcoming_;
  Prefetcher prefetcher_;
  float* const unshared_sums_;
  State states_[kPanels];
  alignas(64) float typical_key_[kMaxHeadSize];
};

}  // namespace packattn::cpu::PACKATTN_ISA
