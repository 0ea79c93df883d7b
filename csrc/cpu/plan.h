// The CPU planner. python/packattn/plan/format.py describes what it writes.
#pragma once

#include <vector>

#include "params.h"

namespace packattn::cpu {

// int32 or int64 offsets.
struct Offsets {
  const void* data;
  bool wide;

  int64_t operator[](int64_t index) const {
    return wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

// Where the documents of every batch row start: [batch, count + 1] offsets for the queries and for the keys.
struct Documents {
  Offsets query_offsets, key_offsets;
  const bool* irregular;  // [batch, count], or null
  int64_t count;
  int32_t batch, query_tokens, key_tokens;
};

struct Document {
  Span queries, keys;
  int32_t batch;
  bool irregular;
};

// Throws std::invalid_argument, naming `name`, unless the offsets rise from 0 to at most `tokens`.
void check_offsets(const char* name, Offsets offsets, int64_t size, int64_t tokens);

// Writes plan.queries and plan.keys: a query sees `left` and `right` keys around its own, within its document.
void fill_spans(const Documents& documents, int64_t left, int64_t right, const Plan& plan);

// Writes plan.class_ends and plan.slots.
void list_slots(const Documents& documents, const Plan& plan);
void list_slots(const std::vector<Document>& documents, const Plan& plan);

// One row of `count` segments, whose offsets and parents have been checked.
struct Trees {
  Offsets offsets, parents;
  int64_t count;
  int32_t tokens;
};

// Throws std::invalid_argument unless the segments lie in depth-first order.
void check_parents(Offsets parents, int64_t count);

// Writes the whole plan, in which a tree is one document. A token's *depth* is how many tokens precede it on its path.
// - A query's span ends at itself. It starts `window` tokens up its path, or at the path's first token if that is
// nearer.
//   A window of `tokens` or more is none, and the span then starts at the tree's first token.
// - A key's span starts at itself, and ends at the last query that sees it. That query lies on the path to the last
//   token of the key's subtree: it is that token, or else the one `window` deeper than the key.
void plan_trees(const Trees& trees, int32_t window, const Plan& plan);

struct PlanSizes {
  int32_t batch, query_tokens, key_tokens;
  int64_t room;  // how many slots the plan's memory holds
};

// Throws std::invalid_argument unless the plan keeps these rules, which all the planners do and the kernels rest on.
// triton_kernels/plan/verify.py checks the same, and also a tree's reach, which only the GPU kernels read.
// - The classes end in order and within the room, and there is no irregular document unless there are cuts.
// - Each document lies within its batch row, and has the right class and a run of equal slots of the right length.
// - The documents have as many queries and keys as the batch.
// - Each span lies within its document. Only a key that no query sees may have an empty span elsewhere.
// - In a regular document both ends of the spans rise, and the queries' and the keys' describe the same mask. In an
//   irregular one they agree on each query's last key and each key's first query.
void verify(const Plan& plan, const PlanSizes& sizes, bool has_cuts);

// A mask as `plan_intervals` takes it: [batch, query tokens] twice, and [batch, key tokens] or null.
struct Intervals {
  Offsets first, last, until;
  int32_t batch, query_tokens, key_tokens;
};

// Writes the whole plan.
void plan_intervals(const Intervals& intervals, const Plan& plan);

}  // namespace packattn::cpu
