// A tile is cut into panels of rows, and its keys into chunks. The scores of a chunk and a panel are a matrix with a
// key in each row and a query in each lane, so the softmax never looks across lanes.
#pragma once

#include "cpu/matrix.h"

namespace packattn::cpu::PACKATTN_ISA {

constexpr int kPanelVectors = kPanelRows / kLanes;

constexpr Span kNoSpan = {INT32_MAX, 0};
inline Span hull(Span a, Span b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }
inline Span overlap(Span a, Span b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }
inline bool empty(Span span) { return span.begin >= span.end; }
// As `overlap`, but a span that lies outside gives an empty one at the nearer end.
inline Span clip(Span span, Span to) {
  return {std::clamp(span.begin, to.begin, to.end), std::clamp(span.end, to.begin, to.end)};
}

// The mask, with either the queries or the keys along the lanes.
inline Ints sees(auto first, auto last, auto token, auto position, auto until) {
  return (first <= position) & (position < last) & (token < until);
}

// The next keys that a tile sees. They are gathered, so holes and other branches of a tree are never loaded.
struct Chunk {
  // Keys that nothing sees follow the real ones to the end of a vector. `count` is even: keys are taken in pairs.
  int real_count, count;
  int uncut;  // `until` hides none of the first so many keys from any of the tile's rows
  bool first, last;
  Span strip;  // those that the scratch holds: all of them, except in a lean thread's backward
  int32_t positions[kMaxChunkKeys];
  int32_t untils[kMaxChunkKeys];

  Span real_strip() const { return {strip.begin, std::min(strip.end, real_count)}; }
  bool unbroken() const { return real_count == 0 || positions[real_count - 1] - positions[0] == real_count - 1; }

  // How many of the keys lie before a position.
  int rank(int32_t position) const {
    if (position <= positions[0]) return 0;
    if (position > positions[real_count - 1]) return real_count;
    if (unbroken()) return position - positions[0];
    return int(std::lower_bound(positions, positions + real_count, position) - positions);
  }
};

struct Panel {
  int rows, vectors;
  // For each row. Those that pad the last vector are blind.
  alignas(64) int32_t tokens[kPanelRows], heads[kPanelRows], firsts[kPanelRows], lasts[kPanelRows];
  alignas(64) uint32_t dropout_bits[kPanelRows];
  // For each vector of rows: the positions that any of them sees, and that all of them see.
  Span seen_by_any[kPanelVectors], seen_by_all[kPanelVectors];
  // Within the current chunk, in whole pairs of keys: what each vector sees, and what any of them does.
  Span live[kPanelVectors], keys;

  bool blind(int row) const { return firsts[row] >= lasts[row]; }

  // Returns whether the panel sees any of the chunk.
  bool focus(const Chunk& chunk) {
    keys = kNoSpan;
    for (int vector = 0; vector < vectors && chunk.count; ++vector) {
      const Span seen = {chunk.rank(seen_by_any[vector].begin), chunk.rank(seen_by_any[vector].end)};
      live[vector] = empty(seen) ? kNoSpan : Span{seen.begin & ~1, round_up(seen.end, 2)};
      keys = hull(keys, live[vector]);
    }
    if (empty(keys)) return false;
    for (int vector = 0; vector < vectors; ++vector)
      if (empty(live[vector])) live[vector] = {keys.begin, keys.begin};
    return true;
  }

  // The same rows, focused on a strip of the chunk, of which they may see nothing.
  Panel within(Span strip) const {
    Panel part = *this;
    part.keys = clip(keys, strip);
    for (int vector = 0; vector < vectors; ++vector) part.live[vector] = clip(live[vector], strip);
    return part;
  }

  Span vectors_seeing(Span some_keys) const {
    Span found = {0, vectors};
    while (!empty(found) && empty(overlap(live[found.begin], some_keys))) ++found.begin;
    while (!empty(found) && empty(overlap(live[found.end - 1], some_keys))) --found.end;
    return found;
  }

  // Calls visit(key) for every other key of the panel's that a vector does not see.
  template <class Visit>
  void for_dead_pairs(int vector, Visit visit) const {
    for (int key = keys.begin; key < live[vector].begin; key += 2) visit(key);
    for (int key = live[vector].end; key < keys.end; key += 2) visit(key);
  }
};

// result[row] (+)= the sum over keys of weights[key][row] * keys[key]. `resumes` is as in a Product.
inline void sum_over_keys(const Panel& panel, Matrix weights, Matrix keys, int size, Matrix result, bool accumulate,
                          Pending& pending, bool resumes = false) {
  const int vectors = divide_up(size, kLanes);
  multiply({weights.data, 1, weights.pitch, keys, result, 1, accumulate, pending, resumes}, {0, panel.rows}, vectors,
           [&](Span rows) {
             Span seen = panel.live[rows.begin / kLanes];
             for (int vector = rows.begin / kLanes + 1; vector * kLanes < rows.end; ++vector)
               seen = hull(seen, panel.live[vector]);
             return Extent{{0, vectors}, {seen.begin / kPack, seen.end / kPack}};
           });
}

}  // namespace packattn::cpu::PACKATTN_ISA
