// Overlaps memory with arithmetic. A tile's rows are too short and too far apart for the processor's own prefetcher,
// so the kernels queue the rows that they will need next, and their inner loops request them a little at a time.
#pragma once

#include "params.h"

namespace packattn::cpu::PACKATTN_ISA {

// Asks for a cache line in the second-level cache. The first is full of the current product's operands.
// Unless this is inlined first, GCC 12 finds that it has no effect and drops the calls.
[[gnu::always_inline]] inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// The part of the queue that is still to be requested. Loops keep a copy in registers.
struct Pending {
  static constexpr int kPieceBytes = 128;
  const char *const *next, *const *end;

  [[gnu::always_inline]] void request_piece() {
    if (next == end) return;
    const char* piece = *next++;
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
    int used = int(pending.end - pieces_);
    const int pieces = (size * int(sizeof *row(0)) + Pending::kPieceBytes - 1) / Pending::kPieceBytes;
    for (int index = 0; index < count && used + pieces <= room_; ++index) {
      const char* start = reinterpret_cast<const char*>(row(index));
#pragma GCC unroll 1
      for (int piece = 0; piece < pieces; ++piece) pieces_[used++] = start + piece * Pending::kPieceBytes;
    }
    pending.end = pieces_ + used;
  }

 private:
  static constexpr int kCapacity = 384 * 1024 / Pending::kPieceBytes;
  const int room_;
  const char* pieces_[kCapacity];
};

}  // namespace packattn::cpu::PACKATTN_ISA
