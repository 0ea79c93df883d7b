// The plain structs between Python and the CPU kernels of the convolution and of linear attention.
#pragma once

#include "params.h"

namespace packattn::cpu {

// The rows of the links, which python/packattn/linear/paths.py describes.
enum Link { kPrevious, kRank, kToken, kFirstChild, kLinks };

// Which tokens continue which.
struct Paths {
  int32_t batch, tokens;
  const Span* keys;  // the plan's

  // The first later token that does not continue this one.
  int32_t until(int32_t row, int32_t token) const { return keys[int64_t{row} * tokens + token].end; }
  bool real(int32_t row, int32_t token) const { return keys[int64_t{row} * tokens + token].size() > 0; }
};

// Its tensors hold a token's channels as one head.
struct Convolution {
  Dtype dtype;
  Paths paths;
  const int32_t* links;  // [batch, kLinks, tokens + 1], or null
  int32_t channels, width, dilation;
  bool silu;
  Tensor x, out;      // `out` is the output's gradient in the backward
  const float* taps;  // [width + 1, channels]: the weights, and then the bias

  int32_t link(int32_t row, Link kind, int32_t index) const {
    return links[(int64_t{row} * kLinks + kind) * (paths.tokens + 1) + index];
  }
};

struct ConvolutionGradients {
  Tensor x;
  float* taps;
};

// The inputs of linear attention, or their gradients. The last two are float32, and a head has one `beta` or none.
struct RecurrenceTensors {
  Tensor query, key, value, log_decay, beta;

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("query", query), visit("key", key), visit("value", value), visit("log_decay", log_decay), visit("beta", beta);
  }
};

// python/packattn/linear/arguments.py describes them. All are null in a call that has no states.
struct States {
  const int32_t* segments = nullptr;
  const float* initial = nullptr;
  float* carried = nullptr;

  template <class Visit>
  void for_each_field(Visit visit) {
    visit("segments", segments), visit("initial", initial), visit("carried", carried);
  }
};

struct Recurrence {
  Dtype dtype;
  Paths paths;
  const int32_t* class_ends;  // the plan's, which its slots follow
  bool branches;
  int32_t heads, key_heads, key_size, value_size;
  int32_t decay_size;  // 1, or `key_size`
  float scale;
  bool normalize;
  RecurrenceTensors inputs;
  States states;
  Tensor out;  // the output's gradient in the backward
};

template <class T>
inline T* row_of(const Tensor& tensor, int64_t batch, int64_t token, int64_t head) {
  return static_cast<T*>(tensor.data) + batch * tensor.batch_stride + token * tensor.token_stride +
         head * tensor.head_stride;
}

}  // namespace packattn::cpu
