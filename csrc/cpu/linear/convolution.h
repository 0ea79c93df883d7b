// The causal depthwise convolution. Each element is a sum of its own, in one order, and a tap that would leave the
// token's path is never loaded.
#pragma once

#include "cpu/linear/numbers.h"
#include "cpu/matrix.h"

namespace packattn::cpu::PACKATTN_ISA {

template <class T>
class Convolver {
 public:
  Convolver(const Convolution& convolution, const ConvolutionTasks& tasks, Scratch& scratch)
      : convolution_(convolution),
        paths_(convolution.paths),
        tasks_(tasks),
        width_(convolution.width),
        taps_(scratch, width_ + 1, kChannels),
        grad_taps_(scratch, width_ + 1, kChannels),
        grad_totals_(scratch, kTokens, kChannels),
        spare_(scratch, 2, kChannels),
        sources_(width_) {}

  void select(int64_t ticket) {
    tile_row_ = ticket / tasks_.columns;
    batch_ = int32_t(tile_row_ / tasks_.rows);
    tokens_.begin = int32_t(tile_row_ % tasks_.rows) * kTokens;
    tokens_.end = std::min(tokens_.begin + kTokens, paths_.tokens);
    first_channel_ = int32_t(ticket % tasks_.columns) * kChannels;
    size_ = std::min(kChannels, convolution_.channels - first_channel_);
    for (int tap = 0; tap <= width_; ++tap) {
      const float* from = convolution_.taps + int64_t{tap} * convolution_.channels + first_channel_;
      pack_left(&from, 1, size_, rows_from(taps_, tap));
    }
  }

  void forward() {
    for (int32_t token = tokens_.begin; token < tokens_.end; ++token) {
      T* out = channels(convolution_.out, token);
      if (!paths_.real(batch_, token)) {
        clear_row(out, size_);
        continue;
      }
      find_sources(token);
      for_each_total([&](int at, Floats total, int count) {
        write(out + at, convolution_.silu ? total * sigmoid(total) : total, count);
      });
    }
  }

  // Last token first, so that the gradients of the totals that read a token are at hand and still in cache.
  void backward(const ConvolutionGradients& gradients) {
    for (int tap = 0; tap <= width_; ++tap) clear_row(grad_taps_[tap], kChannels);
    for (int32_t token = tokens_.end; token-- > tokens_.begin;) {
      T* grad_x = channels(gradients.x, token);
      if (!paths_.real(batch_, token)) {
        clear_row(grad_x, size_);
        continue;
      }
      const Matrix own = rows_from(grad_totals_, token - tokens_.begin);
      differentiate_total(token, own);
      add_to_taps(own.data);
      gather(token);
      write_row(grad_x, spare_[0], size_, 1);
    }
    for (int tap = 0; tap <= width_; ++tap) {
      float* part = tasks_.parts + (tile_row_ * (width_ + 1) + tap) * convolution_.channels + first_channel_;
      write_row(part, grad_taps_[tap], size_, 1);
    }
  }

 private:
  static constexpr int kTokens = ConvolutionTasks::kTokens, kChannels = ConvolutionTasks::kChannels;

  static Floats sigmoid(Floats x) { return 1 / (1 + exp_or_infinity(-x)); }

  T* channels(const Tensor& tensor, int32_t token) const {
    return row_of<T>(tensor, batch_, token, 0) + first_channel_;
  }

  // Calls visit(at, count) for each vector of the tile's channels. The whole ones have a loop of their own.
  template <class Visit>
  [[gnu::always_inline]] void for_each_vector(Visit visit) const {
    const int size = size_;
    int at = 0;
    for (; at + kLanes <= size; at += kLanes) visit(at, kLanes);
    if (at < size) visit(at, size - at);
  }

  // Lists the rows that a real token reads, its own first.
  void find_sources(int32_t token) {
    source_count_ = 0;
    for (int32_t source = token; source >= 0;) {
      sources_[source_count_++] = channels(convolution_.x, source);
      if (source_count_ == width_) return;
      if (convolution_.links) {
        for (int step = 0; step < convolution_.dilation && source >= 0; ++step)
          source = convolution_.link(batch_, kPrevious, source);
      } else {
        source -= convolution_.dilation;
        if (source >= 0 && !(paths_.real(batch_, source) && token < paths_.until(batch_, source))) return;
      }
    }
  }

  // Calls visit(at, total, count) for each vector of the sum of the bias and the sources' taps.
  template <class Visit>
  [[gnu::always_inline]] void for_each_total(Visit visit) const {
    const T* const* sources = sources_.data();
    const int source_count = source_count_;
    const int64_t pitch = taps_.pitch;
    const float* bias = taps_[width_];
    for_each_vector([&](int at, int count) {
      Floats total = load(bias + at);
      for (int back = 0; back < source_count; ++back)
        total += read(sources[back] + at, count) * load(bias - (back + 1) * pitch + at);
      visit(at, total, count);
    });
  }

  // The gradient of a real token's total, in the first row of `to`. One copy of this serves every caller, for the same
  // bits.
  [[gnu::noinline]] void differentiate_total(int32_t token, Matrix to) {
    const T* upstream = channels(convolution_.out, token);
    find_sources(token);
    if (!convolution_.silu) return pack_left(&upstream, 1, size_, to);
    for_each_total([&](int at, Floats total, int count) {
      const Floats gate = sigmoid(total);
      store(to.data + at, read(upstream + at, count) * gate * (1 + total * (1 - gate)));
    });
  }

  void add_to_taps(const float* grad_total) {
    float* bias = grad_taps_[width_];
    for_each_vector([&](int at, int) { store(bias + at, load(bias + at) + load(grad_total + at)); });
    for (int back = 0; back < source_count_; ++back) {
      float* sum = grad_taps_[width_ - 1 - back];
      const T* source = sources_[back];
      for_each_vector([&](int at, int count) {
        store(sum + at, load(sum + at) + load(grad_total + at) * read(source + at, count));
      });
    }
  }

  // Sums a token's gradient in spare_[0], from the tokens that read it. In a tree they may be several for one tap.
  void gather(int32_t token) {
    clear_row(spare_[0], round_up(size_, kLanes));
    if (!convolution_.links) {
      for (int32_t back = 0, reader = token; back < width_; ++back, reader += convolution_.dilation)
        if (reader < paths_.until(batch_, token) && paths_.real(batch_, reader)) add_reader(reader, back);
      return;
    }
    const int32_t rank = convolution_.link(batch_, kRank, token);
    Span ranks = {rank, rank + 1};
    for (int back = 0; back < width_; ++back) {
      for (int32_t index = ranks.begin; index < ranks.end; ++index)
        add_reader(convolution_.link(batch_, kToken, index), back);
      for (int step = 0; step < convolution_.dilation && ranks.size() > 0; ++step)
        ranks = {convolution_.link(batch_, kFirstChild, ranks.begin),
                 convolution_.link(batch_, kFirstChild, ranks.end)};
    }
  }

  // A reader in a later tile is differentiated again, so no task waits for another.
  [[gnu::noinline]] void add_reader(int32_t reader, int back) {
    if (reader >= tokens_.end) differentiate_total(reader, rows_from(spare_, 1));
    const float *grad_total = reader >= tokens_.end ? spare_[1] : grad_totals_[reader - tokens_.begin],
                *tap = taps_[width_ - 1 - back];
    float* sum = spare_[0];
    for_each_vector([&](int at, int) { store(sum + at, load(sum + at) + load(grad_total + at) * load(tap + at)); });
  }

  const Convolution& convolution_;
  const Paths paths_;
  const ConvolutionTasks& tasks_;
  const int width_;
  const Matrix taps_, grad_taps_, grad_totals_, spare_;
  std::vector<const T*> sources_;
  int source_count_;

  // The tile
  int64_t tile_row_;
  int32_t batch_, first_channel_, size_;
  Span tokens_;
};

}  // namespace packattn::cpu::PACKATTN_ISA
