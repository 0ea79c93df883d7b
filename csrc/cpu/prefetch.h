// Overlaps memory with arithmetic. A tile's rows are too short and too far apart for the processor's own prefetcher,
// so the kernels queue the rows that they will need next, and their inner loops request them a little at a time.
#pragma once

#include "cpu/vector.h"
#include "params.h"

namespace packattn::cpu::PACKATTN_ISA {

// Asks for a cache line in the second-level cache. The first is full of the current product's operands.
// Unless this is inlined first, GCC 12 finds that it has no effect and drops the calls.
[[gnu::always_inline]] inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// The part of the queue that is still to be requested. Loops keep a copy in registers.
struct Pending {
  static constexpr int kPieceBytes = 128;
  const uintptr_t *next, *end;

  [[gnu::always_inline]] void request_piece() {
    if (next == end) return;
    const auto piece = reinterpret_cast<const char*>(*next++);
    for (int at = 0; at < kPieceBytes; at += 64) prefetch(piece + at);
  }
};

class Prefetcher {
 public:
  Pending pending = {pieces_, pieces_};

  // Tensors of a few hundred rows are in the cache already, and get no room in the queue.
  explicit Prefetcher(const Sizes& sizes)
      : room_(double(sizes.batch) * sizes.heads * (sizes.query_tokens + sizes.key_tokens) > 1024 ? kCapacity : 0) {}

  // Drops what has not been requested: it is about to be used anyway.
  void clear() { pending = {pieces_, pieces_}; }

  // Queues row(index) for each index below `count`, as far as there is room.
  template <class Row>
  void add(int count, int size, Row row) {
    uintptr_t* to = pieces_ + (pending.end - pieces_);
    const int pieces = (size * int(sizeof *row(0)) + Pending::kPieceBytes - 1) / Pending::kPieceBytes;
    const auto room = int(pieces_ + room_ - to);
    if (count * pieces > room) count = room / pieces;
    for (int index = 0; index < count; ++index, to += pieces) {
      Addresses next = kSteps + reinterpret_cast<uintptr_t>(row(index));
#pragma GCC unroll 1
      for (int piece = 0; piece < pieces; piece += kRun, next += kRun * Pending::kPieceBytes) store(to + piece, next);
    }
    pending.end = to;
  }

 private:
  static constexpr int kCapacity = 384 * 1024 / Pending::kPieceBytes;
  // A row's pieces are written a fixed number at a time. Any extra ones are overwritten by the next row's.
  static constexpr int kRun = 4;
  using Addresses = uintptr_t __attribute__((vector_size(kRun * sizeof(uintptr_t))));
  static constexpr Addresses kSteps = Addresses{0, 1, 2, 3} * Pending::kPieceBytes;

  const int room_;
  uintptr_t pieces_[kCapacity + kRun];
};

}  // namespace packattn::cpu::PACKATTN_ISA
