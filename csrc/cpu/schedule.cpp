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

void Relay::wait(int32_t key) const {
  for (const Relay* tile = previous; tile;) {
    // Read first, so that `done` is final if the tile has left.
    const bool gone = tile->left.load(std::memory_order_acquire);
    if (tile->done.load(std::memory_order_acquire) >= key) return;
    gone ? void(tile = tile->previous) : std::this_thread::yield();
  }
}

void Relay::pass(int32_t key) {
  wait(key);
  done.store(key, std::memory_order_release);
}

Schedule::Schedule(const Attention& attention, bool backward, int pack, int threads)
    : key_heads_(attention.sizes.key_heads),
      sum_size_(attention.sizes.head_size + attention.sizes.value_size),
      layout_{pack} {
  list_jobs(attention, backward);
  workers_ = total_cost_ * (backward ? 2.5 : 1) > kParallelCost ? threads : 1;
  const bool short_of_room = workers_ > kFreeWorkers && share_memory(attention);
  order_jobs();
  if (backward) split_backward(short_of_room);
  form_batches();
  workers_ = std::min(workers_, int(batch_starts_.size()) - 1);
}

Layout Schedule::layout(int worker) const {
  Layout own = layout_;
  own.lean = worker >= roomy_workers_;
  return own;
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
      const int64_t rows = count_rows(attention.sizes, document);
      const auto tiles = int32_t((rows + kTileRows - 1) / kTileRows);
      if (tiles == 0 && !backward) continue;
      layout_.rows = std::max(layout_.rows, int(std::min<int64_t>(rows, kTileRows)));
      if (tiles > 0) layout_.keys = std::max(layout_.keys, round_up(document.keys.size(), 16));
      jobs_.push_back({&document, estimate_cost(attention, document), tiles, size_class == 0, !backward});
      total_cost_ += jobs_.back().cost * key_heads_;
    }
    std::ranges::inplace_merge(jobs_, jobs_.begin() + earlier, {}, place);
  }
}

// The promise of linear memory has room for as much as the tensors and their gradients take. This shares that room
// among the threads past the first few: as many as possible work, and then as many as possible are roomy. Returns
// whether no room is left for each thread to have key sums of its own.
bool Schedule::share_memory(const Attention& attention) {
  const Sizes& sizes = attention.sizes;
  const double all_rows = double(sizes.query_tokens) * sizes.heads + double(sizes.key_tokens) * key_heads_;
  double room = 2 * all_rows * sizes.batch * sum_size_ * element_bytes(attention.dtype), own_sums = 0;
  for (const Job& job : jobs_) {
    if (job.tile_count <= 1) continue;
    const double sums = count_sums(job) * sizeof(float);
    room -= sums * key_heads_;
    if (job.document->keys.size() <= kUnsharedKeys) own_sums = std::max(own_sums, sums);
  }
  auto count_bytes = [&](bool lean) {
    Layout layout = layout_;
    layout.lean = lean;
    return double(kStackBytes + count_matrix_bytes(attention, layout));
  };
  const double roomy = count_bytes(false), least = std::min(roomy, count_bytes(true));
  const int others = int(std::clamp<double>(room / least, 0, workers_ - kFreeWorkers));
  workers_ = kFreeWorkers + others;
  if (least < roomy)
    roomy_workers_ = kFreeWorkers + int(std::clamp<double>((room - others * least) / (roomy - least), 0, others));
  return others * (roomy + own_sums) > room;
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
void Schedule::split_backward(bool every_document) {
  size_t relays = 0, sums = 0;
  double later_cost = total_cost_;
  for (Job& job : jobs_) {
    later_cost -= job.cost * key_heads_;
    const bool heavy = workers_ > 1 && 2 * job.cost * (workers_ - 1) > later_cost;
    job.split = job.tile_count > 1 && (every_document || heavy || job.document->keys.size() > kUnsharedKeys);
    if (!job.split && job.tile_count > 1)
      layout_.summed_keys = std::max(layout_.summed_keys, job.document->keys.size());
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
