// Divides a plan into tasks, and hands them to threads.
//
// A document has, for each key head, one row for each of its queries and each query head of the group: row r is query
// r / group and head r % group. A tile is kTileRows of those rows, counted from the document's first.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "cpu/arguments.h"

namespace packattn::cpu {

constexpr int kTileRows = 256;
// The most keys that a tile holds at once.
constexpr int kMaxChunkKeys = 512;
// The backward of a document with more keys than this, and more than one tile, is split into a task for each tile.
constexpr int kUnsharedKeys = 1024;

constexpr size_t element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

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
  // A task's place in the order of all tasks.
  struct Ticket {
    int32_t job, index;
    bool operator==(const Ticket&) const = default;
  };
  // Tasks that one thread runs in a row. They are neighbours in memory, so threads seldom share a line or a page.
  struct Batch {
    Ticket next, end;
  };

  Schedule(const Attention& attention, bool backward, int threads);

  // How many threads should claim batches.
  int workers() const { return workers_; }
  // Batches are claimed in order, and wait only for earlier ones, so no number of threads can deadlock.
  bool claim(Batch& batch);
  // Takes the batch's next task, if it has one.
  bool take(Batch& batch, Task& task) const;

 private:
  // The tasks of one document.
  struct Job {
    const Slot* document;
    double cost;  // of one key head
    int32_t tile_count;
    bool irregular;
    bool split;  // whether each tile is a task
    Relay* relays = nullptr;
    float* key_sums = nullptr;
  };

  void list_jobs(const Attention& attention, bool backward);
  void order_jobs();
  void split_backward();
  int count_affordable(const Attention& attention, bool backward) const;
  void form_batches();
  int32_t count_tasks(const Job& job) const { return key_heads_ * (job.split ? job.tile_count : 1); }
  size_t count_sums(const Job& job) const { return size_t(job.document->keys.size()) * sum_size_; }

  const int32_t key_heads_, sum_size_;
  int workers_;
  double total_cost_ = 0;
  std::vector<Job> jobs_;
  std::vector<Ticket> batch_starts_;  // where each batch begins, and the last one ends
  std::unique_ptr<Relay[]> relays_;
  std::unique_ptr<float[]> key_sums_;
  alignas(64) std::atomic<size_t> claimed_ = 0;
};

}  // namespace packattn::cpu
