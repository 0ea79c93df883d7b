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
#include "cpu/scratch.h"

namespace packattn::cpu {

// The backward of a document with more keys than this, and more than one tile, is split into a task for each tile.
constexpr int kUnsharedKeys = 1024;

constexpr size_t element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Asks Linux for huge pages in memory that is about to be written whole, as NumPy does for its large arrays. malloc
// often hands out fresh memory, and on short documents its page faults would take longer than the attention.
void advise_huge_pages(void* data, size_t bytes);

// Makes the tiles of a document add to each key's gradient in one order, whichever threads run them.
struct alignas(64) Relay {
  const Relay* previous = nullptr;
  std::atomic<int32_t> done = 0;   // this tile and all before it have finished with the keys below this one
  std::atomic<bool> left = false;  // this tile has finished with every key, though earlier ones may not have

  void wait(int32_t key) const;
  void pass(int32_t key);
  // Frees the thread for its next task: a short tile need not outlast a longer one before it.
  void leave() { left.store(true, std::memory_order_release); }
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

  Schedule(const Attention& attention, bool backward, int pack, int threads);

  // How many threads should claim batches.
  int workers() const { return workers_; }
  // What one of them must hold.
  Layout layout(int worker) const;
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
  bool share_memory(const Attention& attention);
  void order_jobs();
  void split_backward(bool every_document);
  void form_batches();
  int32_t count_tasks(const Job& job) const { return key_heads_ * (job.split ? job.tile_count : 1); }
  size_t count_sums(const Job& job) const { return size_t(job.document->keys.size()) * sum_size_; }

  const int32_t key_heads_, sum_size_;
  int workers_, roomy_workers_ = INT32_MAX;
  Layout layout_;
  double total_cost_ = 0;
  std::vector<Job> jobs_;
  std::vector<Ticket> batch_starts_;  // where each batch begins, and the last one ends
  std::unique_ptr<Relay[]> relays_;
  std::unique_ptr<float[]> key_sums_;
  alignas(64) std::atomic<size_t> claimed_ = 0;
};

}  // namespace packattn::cpu
