// The gradients of one chunk of one head, from the state that it enters with and the gradient of the one it leaves.
#pragma once

#include "cpu/linear/chunk.h"

namespace packattn::cpu::PACKATTN_ISA {

class ChunkBackward : public ChunkForward {
 public:
  ChunkBackward(const Recurrence& recurrence, const RecurrenceTensors* gradients, Scratch& scratch)
      : ChunkForward(recurrence, scratch), gradients_(gradients) {
    if (!gradients) return;
    upstream_ = Matrix(scratch, 2 * kChunkTokens, value_size);
    for (Matrix* each : {&grad_weights_, &grad_overlaps_}) *each = Matrix(scratch, kChunkTokens, kChunkTokens);
    for (Matrix* each : {&as_query_, &as_reader_, &as_writer_, &as_leaver_, &found_})
      *each = Matrix(scratch, kChunkTokens, key_size);
    transposed_grad_ = Matrix(scratch, value_size, key_size);
  }

  // For a chunk that has been started. The entering state comes transposed, and either it or `grad_state` may be none.
  // This writes the gradients of the values and gates, and `write_keys` writes the others.
  void differentiate(const Solution& solution, const Matrix* transposed_state, const Matrix* grad_state) {
    read_keys(recurrence_.inputs.query, query_, query_factors_);
    read_rows(recurrence_.out, rows_.head, recurrence_.value_size, upstream_);
    grad_values_ = rows_from(upstream_, count_);
    if (delta_) find_written(solution);
    differentiate_values(solution, grad_state);
    by_channel_ ? differentiate_pairs_by_channel() : differentiate_pairs();

    if (transposed_state) {
      add_found(upstream_, *transposed_state, recurrence_.scale, from_start_, as_query_, true);
      if (delta_) add_found(grad_values_, *transposed_state, -1, from_start_, as_reader_, true);
    }
    if (grad_state) {
      transpose(*grad_state, key_size, value_size, transposed_grad_);
      add_found(written(solution), transposed_grad_, 1, to_end_, as_leaver_, false);
    }
    for (int i = 0; i < count_ && !grad_state; ++i) clear_row(as_leaver_[i], key_size);
    differentiate_decays(grad_state ? transposed_state : nullptr);
  }

  // Writes the gradient of the entering state, which may be in place of that of the leaving one.
  void retreat(const Matrix* grad_state, Matrix to) {
    if (delta_) decay(key_, from_start_, -1, count_);
    update_state(grad_state, decay(query_, from_start_, recurrence_.scale), upstream_, (delta_ ? 2 : 1) * count_, to);
  }

  // Adds this head's gradients of the queries and keys to the [tokens, 2, key size] sums of its group's earlier heads.
  // The last head writes them out.
  [[gnu::noinline]] void write_keys(float* sums) {
    const int size = recurrence_.key_size, group = recurrence_.heads / recurrence_.key_heads;
    const bool first = rows_.head % group == 0, last = rows_.head % group == group - 1;
    for (int i = 0; i < count_; ++i) {
      for (int at = 0; at < size; at += kLanes) {
        Floats query = load(as_query_[i] + at) + own_[i] * load(key_[i] + at);
        Floats key = load(as_reader_[i] + at) + load(as_writer_[i] + at) + load(as_leaver_[i] + at);
        key += own_[i] * load(query_[i] + at);
        float* sum = sums + 2 * i * size + at;
        if (!first) query += read(sum, size - at), key += read(sum + size, size - at);
        if (!last) write(sum, query, size - at), write(sum + size, key, size - at);
        store(as_query_[i] + at, query), store(as_reader_[i] + at, key);
      }
    }
    if (!last) return;
    if (recurrence_.normalize) {
      differentiate_norm(query_, query_factors_, as_query_);
      differentiate_norm(key_, key_factors_, as_reader_);
    }
    write_rows(as_query_, gradients_->query, key_head(), size);
    write_rows(as_reader_, gradients_->key, key_head(), size);
  }

 private:
  // From the gradients of unit rows to those of the rows that they were scaled from.
  [[gnu::noinline]] void differentiate_norm(Matrix units, const float* factors, Matrix gradients) const {
    for (int i = 0; i < count_; ++i) {
      const float along = dot(units[i], gradients[i], key_size);
      for (int at = 0; at < key_size; at += kLanes)
        store(gradients[i] + at, (load(gradients[i] + at) - load(units[i] + at) * along) * factors[i]);
    }
  }

  // Also finds the gradients of P and A, which mean nothing above the diagonal.
  [[gnu::noinline]] void differentiate_values(const Solution& solution, const Matrix* grad_state) {
    const Matrix grad_written = delta_ ? values_ : grad_values_;
    multiply_upper(solution.weights, upstream_, value_size, grad_written, false);
    if (grad_state) multiply_rows(decay(key_, to_end_), *grad_state, key_size, value_size, grad_written, 1, true);
    transpose(written(solution), count_, value_size, transposed_);
    multiply_pairs(upstream_, value_size, grad_weights_, recurrence_.scale);
    for (int i = 0; i < count_; ++i) own_[i] = grad_weights_[i][i];
    if (delta_) {
      multiply_upper(solution.inverse, grad_written, value_size, grad_values_, false);
      multiply_pairs(grad_values_, value_size, grad_overlaps_, -1);
      for (int i = 0; i < count_; ++i) {
        std::fill(grad_overlaps_[i] + i, grad_overlaps_[i] + kChunkTokens, 0.f);
        *row<float>(gradients_->beta, i, rows_.head) = dot(grad_values_[i], solution.residuals[i], value_size) +
                                                       dot(grad_overlaps_[i], solution.overlaps[i], kChunkTokens);
        scale_row(grad_values_[i], value_size, beta_[i]), scale_row(grad_overlaps_[i], kChunkTokens, beta_[i]);
      }
    }
    write_rows(grad_values_, gradients_->value, rows_.head, recurrence_.value_size);
  }

  // What the pairs below the diagonal pass to their later token's query and key, and to their earlier token's key.
  void differentiate_pairs() {
    decay_pairs(grad_weights_, 0);
    multiply_lower(grad_weights_, key_, key_size, as_query_, false);
    multiply_upper(grad_weights_, query_, key_size, as_writer_, false);
    for (int i = 0; i < count_ && !delta_; ++i) clear_row(as_reader_[i], key_size);
    if (!delta_) return;
    decay_pairs(grad_overlaps_, 0);
    multiply_lower(grad_overlaps_, key_, key_size, as_reader_, false);
    multiply_upper(grad_overlaps_, key_, key_size, as_writer_, true);
  }

  void differentiate_pairs_by_channel() {
    const Matrix steps = steps_, queries = query_, keys = key_, writers = as_writer_;
    for (int i = 0; i < count_; ++i) {
      clear_row(writers[i], key_size);
      if (!delta_) clear_row(grad_overlaps_[i], kChunkTokens);
      const float *grad_weights = grad_weights_[i], *grad_overlaps = grad_overlaps_[i];
      for (int at = 0, size = key_size; at < size; at += kLanes) {
        const Floats query = load(queries[i] + at), key = load(keys[i] + at);
        Floats decay = splat(1), to_query{}, to_key{};
        for (int j = i - 1; j >= 0; --j) {
          decay *= load(steps[j + 1] + at);
          const Floats earlier = load(keys[j] + at) * decay;
          to_query += grad_weights[j] * earlier, to_key += grad_overlaps[j] * earlier;
          store(writers[j] + at, load(writers[j] + at) + (grad_weights[j] * query + grad_overlaps[j] * key) * decay);
        }
        store(as_query_[i] + at, to_query), store(as_reader_[i] + at, to_key);
      }
    }
  }

  // to (+)= factor * decays * (values x a transposed state)
  [[gnu::noinline]] void add_found(Matrix values, Matrix state, float factor, Matrix decays, Matrix to,
                                   bool accumulate) {
    const Matrix found = found_;
    multiply_rows(values, state, value_size, key_size, found, factor, false);
    for (int i = 0, count = count_, size = key_size, mask = decay_mask_; i < count; ++i) {
      for (int at = 0; at < size; at += kLanes) {
        const Floats part = load(found[i] + at) * load(decays[i] + (at & mask));
        store(to[i] + at, accumulate ? part + load(to[i] + at) : part);
      }
    }
  }

  // A token's log decay is a term of every decay that spans it: those that end at it or after it, less those that also
  // start there, and those from an earlier token or from the entering state to the chunk's end.
  [[gnu::noinline]] void differentiate_decays(const Matrix* transposed_state) {
    const Matrix terms = found_;
    for (int at = 0; at < key_size; at += kLanes) {
      Floats to_end{};
      if (transposed_state) {
        Floats sums[4] = {};
        for (int first = 0; first < value_size; first += 4)
          for (int part = 0; part < 4; ++part)
            sums[part] += load((*transposed_state)[first + part] + at) * load(transposed_grad_[first + part] + at);
        to_end = (sums[0] + sums[1] + (sums[2] + sums[3])) * decay_at(from_start_, count_ - 1, at);
      }
      for (int i = 0; i < count_; ++i) {
        store(terms[i] + at, to_end);
        to_end += load(key_[i] + at) * load(as_leaver_[i] + at);
      }
      Floats later{};
      for (int i = count_; i-- > 0;) {
        later += load(query_[i] + at) * load(as_query_[i] + at) +
                 load(key_[i] + at) * (load(as_reader_[i] + at) - load(as_writer_[i] + at));
        store(terms[i] + at, decay_at(steps_, i, at) == 0 ? Floats{} : load(terms[i] + at) + later);
      }
    }
    for (int i = 0; i < count_; ++i) {
      float* to = row<float>(gradients_->log_decay, i, rows_.head);
      if (by_channel_) {
        write_row(to, terms[i], recurrence_.key_size, 1);
        continue;
      }
      Floats sums{};
      for (int at = 0; at < key_size; at += kLanes) sums += load(terms[i] + at);
      *to = sum_lanes(sums);
    }
  }

  const RecurrenceTensors* const gradients_;
  Matrix upstream_, grad_values_;  // the second follows the first, so that one product can take both
  Matrix grad_weights_, grad_overlaps_, found_, transposed_grad_;
  // The gradient of a query, and those of a key: where it reads earlier tokens, where later ones read it, and where it
  // reaches the leaving state. They leave out the token's weight on itself, which has no decay.
  Matrix as_query_, as_reader_, as_writer_, as_leaver_;
  float own_[kChunkTokens];  // the gradient of that weight
};

}  // namespace packattn::cpu::PACKATTN_ISA
