#include "cpu/schedule.h"

#include <sys/mman.h>

#include <algorithm>
#include <thread>

namespace packattn::cpu {
namespace {

// In multiply-adds of one product: about ten microseconds of a forward.
constexpr double kParallelCost = 250e3;

int64_t count_rows(const Sizes& sizes, const Slot& document) {
  return int64_t{document.queries.size()} * (sizes.heads / sizes.key_heads);
}

// Roughly the work of one key head. Moving a row costs as much as a few of its scores.
double estimate_cost(const Attention& attention, const Slot& document) {
  const Sizes& sizes = attention.sizes;
  const Span* spans = attention.plan.queries + int64_t{document.batch} * sizes.query_tokens + document.queries.begin;
  const int32_t typical_keys = document.queries.size() ? spans[document.queries.size() / 2].size() : 0;
  return (count_rows(sizes, document) * (typical_keys + 8.0) + 8.0 * document.keys.size()) * sizes.head_size;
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
  const Plan& plan = attention.plan;
  const int32_t slots = plan.class_ends[kClasses - 1];
  double total_cost = 0;
  for (int32_t slot = 0; slot < slots; slot += plan.slots[slot].slot_count)
    total_cost += estimate_cost(attention, plan.slots[slot]) * key_heads_;

  // Sharing a document among threads changes who adds each tile's part, and not the order, so it may depend on them.
  auto is_shared = [&](const Task& task) {
    const bool heavy = threads > 1 && estimate_cost(attention, *task.document) * threads * 8 > total_cost;
    return backward && task.tile_count > 1 && (heavy || task.document->keys.size() > kUnsharedKeys);
  };
  auto count_sums = [&](const Task& task) { return size_t(task.document->keys.size()) * sum_size_ * key_heads_; };

  size_t relays = 0, sums = 0;
  for (int32_t slot = 0; slot < slots; slot += plan.slots[slot].slot_count) {
    const Slot& document = plan.slots[slot];
    const auto tiles = int32_t((count_rows(attention.sizes, document) + kTileRows - 1) / kTileRows);
    const Task whole{&document, slot < plan.class_ends[0], 0, {0, tiles}, tiles, nullptr, nullptr};
    const bool shared = is_shared(whole);
    if (backward && !shared) {
      tasks_.push_back(whole);
      continue;
    }
    for (int32_t tile = tiles; tile-- > 0;) tasks_.emplace_back(whole).tiles = {tile, tile + 1};
    if (!shared) continue;
    relays += size_t(tiles) * key_heads_;
    sums += count_sums(whole);
    if (threads > 1) early_begin_ = tasks_.size() * key_heads_;
  }
  const size_t tickets = tasks_.size() * key_heads_;
  parallel_ = threads > 1 && tickets > 1 && total_cost * (backward ? 2.5 : 1) > kParallelCost;
  early_end_ = parallel_ ? tickets - std::min<size_t>(tickets, 4 * threads) : tickets;
  if (relays == 0) return;

  relays_.reset(new Relay[relays]);
  key_sums_.reset(new float[sums]);
  advise_huge_pages(key_sums_.get(), sums * sizeof(float));
  Relay* relay = relays_.get();
  float* key_sums = key_sums_.get();
  for (Task& task : tasks_) {
    if (task.tiles.size() == task.tile_count) continue;
    task.relay = relay;
    task.key_sums = key_sums;
    for (int32_t head = 0; head < key_heads_; ++head, ++relay)
      if (task.tiles.end < task.tile_count) relay->previous = relay - key_heads_;
    if (task.tiles.begin == 0) key_sums += count_sums(task);
  }
}

bool Schedule::may_claim_early() const {
  const size_t ticket = claimed_.load(std::memory_order_relaxed);
  return early_begin_ <= ticket && ticket < early_end_;
}

bool Schedule::claim(Task& task) {
  const size_t ticket = claimed_.fetch_add(1, std::memory_order_relaxed);
  if (ticket >= tasks_.size() * key_heads_) return false;
  task = tasks_[ticket / key_heads_];
  task.key_head = int32_t(ticket % key_heads_);
  if (task.relay) {
    task.relay += task.key_head;
    task.key_sums += size_t(task.key_head) * task.document->keys.size() * sum_size_;
  }
  return true;
}

}  // namespace packattn::cpu
