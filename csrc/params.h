// The plain structs between Python and the kernels. csrc/python/tensors.h fills them from checked tensors.
#pragma once

#include <cstdint>

namespace packattn {

enum class Dtype { kFloat32, kFloat16, kBFloat16 };

// A [batch, token, head, size] tensor whose last stride is 1. Strides count elements.
struct Tensor {
  void* data;
  int64_t batch_stride, token_stride, head_stride;
};

// The positions [begin, end) of one batch row.
struct alignas(8) Span {
  int32_t begin, end;
  constexpr int32_t size() const { return end - begin; }
};

// The plan's format, which python/packattn/plan/format.py describes.
constexpr int kSlotTokens = 128;
constexpr int kClasses = 16;

struct alignas(16) Slot {
  Span queries, keys;  // of the whole document
  int32_t batch;
  int32_t first_slot, slot_count;  // the document's run of slots
  int32_t reach;                   // the latest end of the spans of the slot's own keys: for trees on a GPU
};

struct Plan {
  Span* queries;        // [batch, query tokens]: the keys that each query sees
  Span* keys;           // [batch, key tokens]: the queries that may see each key
  int32_t* class_ends;  // [kClasses]: the number of slots up to and including each class
  Slot* slots;
};

struct Sizes {
  int32_t batch, query_tokens, key_tokens, heads, key_heads, head_size, value_size;
};

struct Attention {
  Dtype dtype;
  Sizes sizes;
  Tensor query, key, value, out;
  float* lse;  // [batch, heads, query tokens]
  Plan plan;
  float scale;
  float softcap;        // 0 for none
  const float* sinks;   // [heads], or null
  double dropout_p;     // 0 for none
  const int64_t* seed;  // null without dropout

  // The members that are read from `Arguments` in python/packattn/attention/arguments.py, with their names there.
  template <class Visit>
  void for_each_field(Visit visit) {
    visit("query", query), visit("key", key), visit("value", value);
    visit("scale", scale), visit("softcap", softcap), visit("sinks", sinks);
    visit("dropout_p", dropout_p), visit("seed", seed);
  }
};

struct Gradients {
  Tensor out, query, key, value;
  const float* lse;  // laid out like Attention::lse, or null
  // Laid out like Attention::lse. Receives each row's sum of P * dP (0 if it sees no key), less the gradient of its
  // lse.
  float* delta;
};

}  // namespace packattn
