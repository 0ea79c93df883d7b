// Cuts a plan into tasks, and hands them to threads.
//
// A document has, for each key head, one row for each of its queries and each query head of the group: row r is query
// r / group and head r % group. A tile is kTileRows of those rows, counted from the document's first.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "params.h"

namespace packattn::cpu {

constexpr int kTileRows = 256;
// A document whose backward is one task has at most this many keys, unless it is also one tile.
constexpr int kUnsharedKeys = 1024;

// Asks Linux for huge pages in memory that is about to be written whole, as NumPy does for its large arrays. malloc
// often hands out fresh memory, and on short documents its page faults would take longer than the attention.
void advise_huge_pages(void* data, size_t bytes);

// A thread's working memory. It is kept between calls, and its size depends on the head sizes alone.
class Scratch {
 public:
  // The next buffer, aligned to a cache line and uninitialised.
  float* take(size_t floats);
  void rewind() { taken_ = 0; }

 private:
  struct alignas(64) Line {
    float words[16];
  };
  std::vector<std::pair<std::unique_ptr<Line[]>, size_t>> buffers_;
  size_t taken_ = 0;
};

// Makes the tiles of a document add to each key's gradient in one order, whichever threads run them.
struct alignas(64) Relay {
  const Relay* previous = nullptr;
  std::atomic<int32_t> done = 0;  // this tile and all before it have finished with the keys below this one

  void wait(int32_t key) const;
  void pass(int32_t key);
};

struct Task {
  const Slot* document;
  bool irregular;
  int32_t key_head;
  Span tiles;          // to be run from the last to the first
  int32_t tile_count;  // of the whole document
  // Set if the backward of this document and head is several tasks.
  Relay* relay;
  float* key_sums;  // [keys, head size + value size], uninitialised
};

class Schedule {
 public:
  Schedule(const Attention& attention, bool backward, int threads);

  // Whether there is enough work to pay for waking other threads.
  bool parallel() const { return parallel_; }
  // Tasks are claimed in order, and wait only for earlier ones, so no number of threads can deadlock.
  bool claim(Task& task);
  // Whether a busy thread may claim its next task already: no other would wait for that task, or go without work.
  bool may_claim_early() const;

 private:
  int32_t key_heads_, sum_size_;
  bool parallel_;
  size_t early_begin_ = 0, early_end_;  // the tickets that may be claimed early
  std::vector<Task> tasks_;             // those of the first key head
  std::unique_ptr<Relay[]> relays_;
  std::unique_ptr<float[]> key_sums_;
  alignas(64) std::atomic<size_t> claimed_ = 0;
};

}  // namespace packattn::cpu
