#include "cpu/schedule.h"

#include <sys/mman.h>

#include <algorithm>
#include <functional>
#include <thread>

namespace packattn::cpu {
namespace {

// Costs count the multiply-adds of one product. A call that costs less than kParallelCost, about ten microseconds of a
// forward, stays on one thread. kTaskCost is the overhead of a task.
constexpr double kParallelCost = 500e3, kTaskCost = 5e3;
// The scratch of this many threads does not count against the promise of linear memory.
constexpr int kFreeWorkers = 8;

int64_t count_rows(const Sizes& sizes, const Slot& document) {
  return int64_t{document.queries.size()} * (sizes.heads / sizes.key_heads);
}

// Roughly the work of one key head. Moving a row costs as much as a few of its scores.
double estimate_cost(const Attention& attention, const Slot& document) {
  const Sizes& sizes = attention.sizes;
  const Span* spans = attention.plan.queries + int64_t{document.batch} * sizes.query_tokens + document.queries.begin;
  const int32_t typical_keys = document.queries.size() ? spans[document.queries.size() / 2].size() : 0;
  const double scores = count_rows(sizes, document) * (typical_keys + 8.0) + 8.0 * document.keys.size();
  return kTaskCost + scores * sizes.head_size;
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, bytes)) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

float* Scratch::take(size_t floats) {
  if (taken_ == buffers_.size()) buffers_.emplace_back();
  auto& [lines, capacity] = buffers_[taken_++];
  if (floats > capacity) {
    lines.reset(new Line[(floats + 15) / 16]);
    capacity = floats;
  }
  return reinterpret_cast<float*>(lines.get());
}

void Relay::wait(int32_t key) const {
  while (previous && previous->done.load(std::memory_order_acquire) < key) std::this_thread::yield();
}

void Relay::pass(int32_t key) {
  wait(key);
  done.store(key, std::memory_order_release);
}

Schedule::Schedule(const Attention& attention, bool backward, int threads)
    : key_heads_(attention.sizes.key_heads), sum_size_(attention.sizes.head_size + attention.sizes.value_size) {
  list_jobs(attention, backward);
  workers_ = total_cost_ * (backward ? 2.5 : 1) > kParallelCost ? threads : 1;
  order_jobs();
  if (backward) split_backward();
  if (workers_ > kFreeWorkers) workers_ = std::clamp(count_affordable(attention, backward), kFreeWorkers, workers_);
  form_batches();
  workers_ = std::min(workers_, int(batch_starts_.size()) - 1);
}

// Lists the documents as they lie in memory. The plan has them in that order within each class.
void Schedule::list_jobs(const Attention& attention, bool backward) {
  const Plan& plan = attention.plan;
  auto place = [](const Job& job) { return std::pair(job.document->batch, job.document->queries.begin); };
  jobs_.reserve(plan.class_ends[kClasses - 1]);
  for (int32_t size_class = 0, slot = 0; size_class < kClasses; ++size_class) {
    const size_t earlier = jobs_.size();
    for (; slot < plan.class_ends[size_class]; slot += plan.slots[slot].slot_count) {
      const Slot& document = plan.slots[slot];
      const auto tiles = int32_t((count_rows(attention.sizes, document) + kTileRows - 1) / kTileRows);
      if (tiles == 0 && !backward) continue;
      jobs_.push_back({&document, estimate_cost(attention, document), tiles, size_class == 0, !backward});
      total_cost_ += jobs_.back().cost * key_heads_;
    }
    std::ranges::inplace_merge(jobs_, jobs_.begin() + earlier, {}, place);
  }
}

// Moves to the front, heaviest first, the documents that would leave threads idle if they came last.
void Schedule::order_jobs() {
  if (workers_ == 1 || jobs_.size() == 1) return;
  auto heavy = [&](const Job& job) { return job.cost * workers_ * 32 > total_cost_; };
  const auto light = std::stable_partition(jobs_.begin(), jobs_.end(), heavy);
  std::ranges::sort(jobs_.begin(), light, std::greater(), &Job::cost);
}

// A document is split if too little follows it to keep the other threads busy meanwhile. That changes who adds each
// tile's part, and not the order, so it may depend on the threads.
void Schedule::split_backward() {
  size_t relays = 0, sums = 0;
  double later_cost = total_cost_;
  for (Job& job : jobs_) {
    later_cost -= job.cost * key_heads_;
    const bool heavy = workers_ > 1 && 2 * job.cost * (workers_ - 1) > later_cost;
    job.split = job.tile_count > 1 && (heavy || job.document->keys.size() > kUnsharedKeys);
    if (job.split) relays += count_tasks(job), sums += count_sums(job) * key_heads_;
  }
  if (relays == 0) return;

  relays_.reset(new Relay[relays]);
  key_sums_.reset(new float[sums]);
  advise_huge_pages(key_sums_.get(), sums * sizeof(float));
  relays = sums = 0;
  for (Job& job : jobs_) {
    if (!job.split) continue;
    job.relays = &relays_[relays];
    job.key_sums = key_sums_.get() + sums;
    for (int32_t index = key_heads_; index < count_tasks(job); ++index)
      job.relays[index].previous = &job.relays[index - key_heads_];
    relays += count_tasks(job), sums += count_sums(job) * key_heads_;
  }
}

// How many threads' scratch the promise of linear memory has room for: as much as the tensors and their gradients
// take, less the sums of split documents. A thread touches only the part of its scratch that the documents need.
int Schedule::count_affordable(const Attention& attention, bool backward) const {
  const Sizes& sizes = attention.sizes;
  const double all_rows = double(sizes.query_tokens) * sizes.heads + double(sizes.key_tokens) * key_heads_;
  double room = 2 * all_rows * sizes.batch * sum_size_ * element_bytes(attention.dtype) / sizeof(float);
  int64_t rows = 0, keys = 0, summed_keys = 0;
  for (const Job& job : jobs_) {
    rows = std::max(rows, std::min<int64_t>(count_rows(sizes, *job.document), kTileRows));
    keys = std::max<int64_t>(keys, std::min(job.document->keys.size(), kMaxChunkKeys));
    if (job.relays) room -= count_sums(job) * key_heads_;
    if (!job.split && job.tile_count > 1) summed_keys = std::max<int64_t>(summed_keys, job.document->keys.size());
  }
  // In floats, with the padding of rows, a key's scores and the stack. The forward has a third of the room.
  const int64_t width = sum_size_ + 32, stack = 20 * 1024;
  const double forward = std::min<int64_t>(keys, 256) * (width + 80) + rows * width + stack;
  const double both = keys * (2 * width + 240) + 3 * rows * width + summed_keys * sum_size_ + stack;
  const double count = backward ? (room - std::min(room / 3, forward * workers_)) / both : room / 3 / forward;
  return int(std::clamp<double>(count, 0, workers_));
}

// Each batch is a fraction of what is left, so that the threads end together. A task that may wait is one by itself.
void Schedule::form_batches() {
  const auto job_count = int32_t(jobs_.size());
  if (workers_ == 1) {
    batch_starts_ = {{0, 0}, {job_count, 0}};
    return;
  }
  double left = total_cost_, room = 0;
  for (int32_t number = 0; number < job_count; ++number) {
    const Job& job = jobs_[number];
    const int32_t tasks = count_tasks(job);
    const double cost = job.cost * key_heads_ / tasks;
    for (int32_t index = 0; index < tasks;) {
      if (job.relays || room < cost) {
        batch_starts_.push_back({number, index});
        room = job.relays ? 0 : std::max(left / (3 * workers_), kParallelCost / 4);
      }
      const auto count = int32_t(std::clamp<double>(room / cost, 1, tasks - index));
      index += count, room -= count * cost, left -= count * cost;
    }
  }
  batch_starts_.push_back({job_count, 0});
}

bool Schedule::claim(Batch& batch) {
  const size_t index = claimed_.fetch_add(1, std::memory_order_relaxed);
  if (index + 1 >= batch_starts_.size()) return false;
  batch = {batch_starts_[index], batch_starts_[index + 1]};
  return true;
}

bool Schedule::take(Batch& batch, Task& task) const {
  if (batch.next == batch.end) return false;
  const auto [number, index] = batch.next;
  const Job& job = jobs_[number];
  batch.next = index + 1 < count_tasks(job) ? Ticket{number, index + 1} : Ticket{number + 1, 0};
  task = {job.document, job.irregular, index, {0, job.tile_count}, job.tile_count, nullptr, nullptr};
  if (!job.split || job.tile_count == 1) return true;

  // Tiles that relay take turns with other heads' and so seldom wait. Others stay with a head while it is in cache.
  task.key_head = job.relays ? index % key_heads_ : index / job.tile_count;
  task.tiles.end -= job.relays ? index / key_heads_ : index % job.tile_count;
  task.tiles.begin = task.tiles.end - 1;
  if (job.relays) task.relay = job.relays + index, task.key_sums = job.key_sums + task.key_head * count_sums(job);
  return true;
}

}  // namespace packattn::cpu
