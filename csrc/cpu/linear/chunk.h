// The recurrence over one chunk of one head, as matrix products. docs/linear.md derives them and names their letters.
//
// Every decay is a product of decays or the exponential of a sum. None is a quotient, which would lose a small decay
// after a large one, and would be NaN after -inf.
#pragma once

#include <cmath>
#include <span>

#include "cpu/linear/numbers.h"
#include "cpu/matrix.h"

namespace packattn::cpu::PACKATTN_ISA {

static_assert(kPack == 1 && kChunkTokens % kLanes == 0);
constexpr int kChunkVectors = kChunkTokens / kLanes;
constexpr float kNormEpsilon = 1e-6f;  // as in python/packattn/linear/arguments.py

// Which tokens a chunk holds. They are gathered, so padding is never loaded.
struct Rows {
  int32_t batch, head;
  std::span<const int32_t> tokens;
};

// What the backward keeps of a chunk's forward.
struct Solution {
  Matrix residuals;  // R: the values, less what the entering state holds for their keys
  Matrix weights;    // P
  Matrix overlaps;   // A, before `beta`
  Matrix inverse;    // T

  Solution() = default;
  Solution(Scratch& scratch, int value_size)
      : residuals(scratch, kChunkTokens, value_size),
        weights(scratch, kChunkTokens, kChunkTokens),
        overlaps(scratch, kChunkTokens, kChunkTokens),
        inverse(scratch, kChunkTokens, kChunkTokens) {}
};

class ChunkForward {
 public:
  // Both are in whole vectors. The channels that pad them are zero in every operand.
  const int key_size, value_size;

  ChunkForward(const Recurrence& recurrence, Scratch& scratch)
      : key_size(round_up(recurrence.key_size, kLanes)),
        value_size(round_up(recurrence.value_size, kLanes)),
        recurrence_(recurrence),
        delta_(recurrence.inputs.beta.data),
        by_channel_(recurrence.decay_size > 1),
        decay_width_(by_channel_ ? key_size : kLanes),
        decay_mask_(by_channel_ ? -1 : 0),
        prefetcher_(
            {.batch = recurrence.paths.batch, .query_tokens = recurrence.paths.tokens, .heads = recurrence.heads}) {
    for (Matrix* each : {&query_, &key_}) *each = Matrix(scratch, kChunkTokens, key_size);
    decayed_ = Matrix(scratch, 2 * kChunkTokens, key_size);
    for (Matrix* each : {&logs_, &steps_, &from_start_, &to_end_}) *each = Matrix(scratch, kChunkTokens, decay_width_);
    for (Matrix* each : {&written_, &values_}) *each = Matrix(scratch, kChunkTokens, value_size);
    for (Matrix* each : {&pair_decays_, &solver_}) *each = Matrix(scratch, kChunkTokens, kChunkTokens);
    whole_ = Matrix(scratch, 2, decay_width_);
    transposed_ = Matrix(scratch, std::max(key_size, value_size), kChunkTokens);
  }

  // Reads a chunk's keys and gates.
  void start(const Rows& rows) {
    rows_ = rows, count_ = int(rows.tokens.size());
    read_keys(recurrence_.inputs.key, key_, key_factors_);
    for (int i = 0; i < count_; ++i) beta_[i] = delta_ ? *row<float>(recurrence_.inputs.beta, i, rows.head) : 1;
    find_decays();
  }

  // Finds what the chunk writes, U, from the state that it enters with, or from none. P is found only if `weighs`.
  void solve(const Matrix* state, const Solution& solution, bool weighs) {
    if (weighs) read_keys(recurrence_.inputs.query, query_, query_factors_);
    read_rows(recurrence_.inputs.value, rows_.head, recurrence_.value_size, solution.residuals);
    by_channel_ ? score_by_channel(solution, weighs) : score(solution, weighs);
    if (!delta_) return;
    if (state) multiply_rows(decay(key_, from_start_), *state, key_size, value_size, solution.residuals, -1, true);
    invert(solution);
    find_written(solution);
  }

  void write_output(const Matrix* state, const Solution& solution) {
    multiply_lower(solution.weights, written(solution), value_size, values_, false);
    if (state)
      multiply_rows(decay(query_, from_start_), *state, key_size, value_size, values_, recurrence_.scale, true);
    write_rows(values_, recurrence_.out, rows_.head, recurrence_.value_size);
  }

  // Writes the state that the chunk leaves, which may be in place of the one that it entered with.
  void advance(const Matrix* state, const Solution& solution, Matrix to) {
    update_state(state, decay(key_, to_end_), written(solution), count_, to);
  }

  // Starts the queue of what the next chunk uses, with its inputs.
  void expect(const Rows& next) {
    const RecurrenceTensors& inputs = recurrence_.inputs;
    prefetcher_.clear();
    expect_rows(next, inputs.log_decay, next.head, recurrence_.decay_size, float{});
    expect_keys(next, inputs.key), expect_keys(next, inputs.query);
  }

  void expect_keys(const Rows& next, const Tensor& tensor) {
    const int head = next.head / (recurrence_.heads / recurrence_.key_heads);
    with_type(recurrence_.dtype, [&](auto type) { expect_rows(next, tensor, head, recurrence_.key_size, type); });
  }

  void expect_values(const Rows& next, const Tensor& tensor) {
    with_type(recurrence_.dtype,
              [&](auto type) { expect_rows(next, tensor, next.head, recurrence_.value_size, type); });
  }

  void expect_matrix(Matrix matrix, int rows, int size) {
    prefetcher_.add(rows, size, [&](int i) { return matrix[i]; });
  }

  void expect_floats(const float* floats, int count) {
    prefetcher_.add(1, count, [&](int) { return floats; });
  }

  // to[column][row] = from[row][column], in whole vectors both ways.
  static void transpose(Matrix from, int rows, int columns, Matrix to) {
    for (int first = 0; first < rows; first += kLanes, to.data += kLanes) {
      const float* addresses[kLanes];
      for (int i = 0; i < kLanes; ++i) addresses[i] = from[std::min(first + i, rows - 1)];
      pack_transposed(addresses, kLanes, columns, to);
    }
  }

 protected:
  int key_head() const { return rows_.head / (recurrence_.heads / recurrence_.key_heads); }
  Matrix written(const Solution& solution) const { return delta_ ? written_ : solution.residuals; }

  template <class T>
  T* row(const Tensor& tensor, int index, int head) const {
    return row_of<T>(tensor, rows_.batch, rows_.tokens[index], head);
  }

  template <class T>
  void expect_rows(const Rows& next, const Tensor& tensor, int head, int size, T) {
    prefetcher_.add(int(next.tokens.size()), size,
                    [&](int i) { return row_of<T>(tensor, next.batch, next.tokens[i], head); });
  }

  template <class T>
  void read_rows(const Tensor& tensor, int head, int size, Matrix to, T) const {
    const T* addresses[kChunkTokens];
    for (int i = 0; i < count_; ++i) addresses[i] = row<T>(tensor, i, head);
    pack_left(addresses, count_, size, to);
  }

  void read_rows(const Tensor& tensor, int head, int size, Matrix to) const {
    with_type(recurrence_.dtype, [&](auto type) { read_rows(tensor, head, size, to, type); });
  }

  static float dot(const float* a, const float* b, int size) {
    Floats sums{};
    for (int at = 0; at < size; at += kLanes) sums += load(a + at) * load(b + at);
    return sum_lanes(sums);
  }

  // Reads the queries or the keys. If they are to have unit length, it scales them and keeps the factors.
  [[gnu::noinline]] void read_keys(const Tensor& tensor, Matrix to, float* factors) const {
    read_rows(tensor, key_head(), recurrence_.key_size, to);
    if (!recurrence_.normalize) return;
    for (int i = 0; i < count_; ++i) factors[i] = 1 / std::sqrt(dot(to[i], to[i], key_size) + kNormEpsilon);
    for (int i = 0; i < count_; ++i) scale_row(to[i], key_size, factors[i]);
  }

  void write_rows(Matrix from, const Tensor& tensor, int head, int size) const {
    with_type(recurrence_.dtype, [&]<class T>(T) {
      for (int i = 0; i < count_; ++i) write_row(row<T>(tensor, i, head), from[i], size, 1);
    });
  }

  // Decays. A single decay fills one vector, which then stands for each vector of a key.

  Floats decay_at(Matrix decays, int index, int at) const { return load(decays[index] + (at & decay_mask_)); }

  void find_decays() {
    const Tensor& log_decay = recurrence_.inputs.log_decay;
    if (by_channel_) read_rows(log_decay, rows_.head, recurrence_.key_size, logs_, float{});
    for (int i = 0; i < count_ && !by_channel_; ++i) store(logs_[i], splat(*row<float>(log_decay, i, rows_.head)));
    for (int at = 0; at < decay_width_; at += kLanes) {
      Floats since_start{}, until_end{};
      for (int i = 0, j = count_ - 1; i < count_; ++i, --j) {
        since_start += load(logs_[i] + at);
        store(steps_[i] + at, exp_or_infinity(load(logs_[i] + at)));
        store(from_start_[i] + at, exp_or_infinity(since_start));
        store(to_end_[j] + at, exp_or_infinity(until_end));
        until_end += load(logs_[j] + at);
      }
      // Kept in two parts: rounded, a decay near 1 would be wrong in the same way in every chunk.
      const Exponential whole(since_start);
      store(whole_[0] + at, since_start > 88 ? splat(kInfinity) : whole.power);
      store(whole_[1] + at, whole.excess);
    }
    if (by_channel_) return;
    // D: what is left of each column's token at each row's.
    Floats decays[kChunkVectors] = {};
    for (int i = 0; i < count_; ++i) {
      for (int vector = 0; vector < kChunkVectors; ++vector) {
        const Floats lanes = columns(vector);
        decays[vector] = lanes < float(i) ? decays[vector] * load(steps_[i]) : lanes == float(i) ? splat(1) : Floats{};
        store(pair_decays_[i] + vector * kLanes, decays[vector]);
      }
    }
  }

  // The queries or keys times their decays and a factor, in `decayed_` from some row on.
  [[gnu::noinline]] Matrix decay(Matrix keys, Matrix decays, float factor = 1, int first_row = 0) const {
    const Matrix to = decayed_;
    for (int i = 0, count = count_, size = key_size, mask = decay_mask_; i < count; ++i)
      for (int at = 0; at < size; at += kLanes)
        store(to[first_row + i] + at, load(keys[i] + at) * (load(decays[i] + (at & mask)) * factor));
    return to;
  }

  // Products. All but the last have a row for each token of the chunk.

  // A left operand, as its rows lie or transposed.
  struct Left {
    const float* data;
    int64_t row_step, depth_step;
  };
  static Left plain(Matrix matrix) { return {matrix.data, matrix.pitch, 1}; }
  static Left turned(Matrix matrix) { return {matrix.data, 1, matrix.pitch}; }

  // Each block of the product requests a few pieces of the queue. All at once, they would stall it.
  template <class FindExtent>
  void product(Left left, Matrix right, Matrix to, float factor, bool accumulate, Span rows, int width,
               FindExtent find_extent) {
    constexpr int kPiecesInBlock = 2;
    Pending& queue = prefetcher_.pending;
    Pending share = {queue.next, queue.next};
    multiply({left.data, left.row_step, left.depth_step, right, to, factor, accumulate, share}, rows, width / kLanes,
             [&](Span block) {
               share.end = share.next + std::min<int64_t>(kPiecesInBlock, queue.end - share.next);
               return find_extent(block);
             });
    queue.next = share.next;
  }

  void multiply_rows(Matrix left, Matrix right, int depth, int width, Matrix to, float factor, bool accumulate) {
    product(plain(left), right, to, factor, accumulate, {0, count_}, width,
            [&](Span) { return Extent{{0, width / kLanes}, {0, depth}}; });
  }

  // The products of rows with the rows in `transposed_`, on and below the diagonal. The rest means nothing.
  void multiply_pairs(Matrix left, int depth, Matrix to, float factor) {
    product(plain(left), transposed_, to, factor, false, {0, count_}, kChunkTokens,
            [&](Span rows) { return Extent{{0, divide_up(rows.end, kLanes)}, {0, depth}}; });
  }

  // These two take a square that is zero above the diagonal, and the second transposes it.
  void multiply_lower(Matrix square, Matrix right, int width, Matrix to, bool accumulate) {
    product(plain(square), right, to, 1, accumulate, {0, count_}, width,
            [&](Span rows) { return Extent{{0, width / kLanes}, {0, rows.end}}; });
  }
  void multiply_upper(Matrix square, Matrix right, int width, Matrix to, bool accumulate) {
    product(turned(square), right, to, 1, accumulate, {0, count_}, width,
            [&](Span rows) { return Extent{{0, width / kLanes}, {rows.begin, count_}}; });
  }

  // to = the chunk's whole decay * state + keys^T values, for so many keys. It takes a few channels at a time, which
  // stay in the first-level cache between the two steps.
  [[gnu::noinline]] void update_state(const Matrix* state, Matrix keys, Matrix values, int depth, Matrix to) {
    constexpr int kStrip = 4 * kBlockRows;
    const int size = value_size;
    for (int first = 0; first < key_size; first += kStrip) {
      const Span strip = {first, std::min(first + kStrip, key_size)};
      for (int channel = strip.begin; state && channel < strip.end; ++channel) {
        const float power = whole_[0][channel & decay_mask_], excess = whole_[1][channel & decay_mask_];
        const float* from = (*state)[channel];
        for (int at = 0; at < size; at += kLanes) {
          const Floats rough = load(from + at) * power;
          store(to[channel] + at, rough * excess + rough);
        }
      }
      product(turned(keys), values, to, 1, state, strip, size,
              [&](Span) { return Extent{{0, size / kLanes}, {0, depth}}; });
    }
  }

  // The chunk's squares

  static Floats columns(int vector) {
    return from_lanes([](int lane) { return float(lane); }) + float(vector * kLanes);
  }

  // Multiplies a square by D, and clears it from `offset` columns after the diagonal.
  void decay_pairs(Matrix square, int offset) const {
    for (int i = 0; i < count_; ++i) {
      for (int at = 0; at < kChunkTokens; at += kLanes) {
        const Floats decayed = load(square[i] + at) * load(pair_decays_[i] + at);
        store(square[i] + at, columns(at / kLanes) < float(i + offset) ? decayed : Floats{});
      }
    }
  }

  void score(const Solution& solution, bool weighs) {
    if (weighs || delta_) transpose(key_, count_, key_size, transposed_);
    if (weighs) multiply_pairs(query_, key_size, solution.weights, recurrence_.scale), decay_pairs(solution.weights, 1);
    if (delta_) multiply_pairs(key_, key_size, solution.overlaps, 1), decay_pairs(solution.overlaps, 0);
  }

  // With a decay by channel a pair is no plain product. So the keys so far, one in each lane, decay token by token.
  void score_by_channel(const Solution& solution, bool weighs) {
    if (!weighs && !delta_) return;
    transpose(key_, count_, key_size, transposed_);
    for (int i = 0; i < count_; ++i) {
      clear_row(solution.weights[i], kChunkTokens), clear_row(solution.overlaps[i], kChunkTokens);
      const float *steps = steps_[i], *key = key_[i], *query = weighs ? query_[i] : key;
      for (int at = 0; at <= i; at += kLanes) {
        constexpr int kTogether = 4;
        const Floats lanes = columns(at / kLanes);
        Floats weights[kTogether] = {}, overlaps[kTogether] = {};
        float* keys = transposed_.data + at;
        for (int first = 0, size = key_size; first < size; first += kTogether) {
#pragma GCC unroll 4
          for (int part = 0; part < kTogether; ++part, keys += kSquarePitch) {
            const Floats decayed = lanes < float(i) ? load(keys) * steps[first + part] : load(keys);
            store(keys, decayed);
            weights[part] += decayed * query[first + part];
            overlaps[part] += decayed * key[first + part];
          }
        }
        const Floats weight = (weights[0] + weights[1] + (weights[2] + weights[3])) * recurrence_.scale;
        const Floats overlap = overlaps[0] + overlaps[1] + (overlaps[2] + overlaps[3]);
        store(solution.weights[i] + at, lanes <= float(i) ? weight : Floats{});
        store(solution.overlaps[i] + at, lanes < float(i) ? overlap : Floats{});
      }
    }
  }

  // T, by forward substitution.
  [[gnu::noinline]] void invert(const Solution& solution) const {
    const Matrix inverse = solution.inverse;
    for (int i = 0; i < count_; ++i) {
      Floats sums[kChunkVectors] = {};
      for (int j = 0; j < i; ++j) {
#pragma GCC unroll 8
        for (int vector = 0; vector < kChunkVectors; ++vector)
          sums[vector] += solution.overlaps[i][j] * load(inverse[j] + vector * kLanes);
      }
#pragma GCC unroll 8
      for (int vector = 0; vector < kChunkVectors; ++vector)
        store(inverse[i] + vector * kLanes, columns(vector) == float(i) ? splat(1) : sums[vector] * -beta_[i]);
    }
  }

  void find_written(const Solution& solution) {
    for (int i = 0; i < count_; ++i)
      for (int at = 0; at < kChunkTokens; at += kLanes)
        store(solver_[i] + at, load(solution.inverse[i] + at) * load(beta_ + at));
    multiply_lower(solver_, solution.residuals, value_size, written_, false);
  }

  static constexpr int kSquarePitch = (kChunkTokens / 16 | 1) * 16;

  const Recurrence& recurrence_;
  const bool delta_, by_channel_;
  const int decay_width_, decay_mask_;
  Prefetcher prefetcher_;

  Rows rows_;
  int count_;
  float beta_[kChunkTokens] = {};
  float query_factors_[kChunkTokens], key_factors_[kChunkTokens];
  Matrix query_, key_, decayed_, written_, values_, transposed_, solver_;
  Matrix logs_, steps_;  // each token's log decay, and its exponential
  Matrix from_start_;    // what is left of the entering state at each token
  Matrix to_end_;        // what is left of each token at the chunk's end
  Matrix whole_;         // what is left of the entering state at the end, as the two parts of an Exponential
  Matrix pair_decays_;
};

}  // namespace packattn::cpu::PACKATTN_ISA
