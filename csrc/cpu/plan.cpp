#include "cpu/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>

namespace packattn::cpu {
namespace {

// Calls visit(document) for each. Two more documents close each row: the queries past the last offset, with no keys,
// and the keys past it, with no queries.
template <class Visit>
void for_each_document(const Documents& documents, Visit visit) {
  const int64_t count = documents.count;
  for (int32_t batch = 0; batch < documents.batch; ++batch) {
    auto offset = [&](Offsets offsets, int64_t index) { return int32_t(offsets[batch * (count + 1) + index]); };
    Span queries{}, keys{};
    for (int64_t index = 0; index < count + 2; ++index) {
      queries = {queries.end, index < count ? offset(documents.query_offsets, index + 1) : documents.query_tokens};
      keys = {keys.end,
              index <= count ? offset(documents.key_offsets, std::min(index + 1, count)) : documents.key_tokens};
      const bool irregular = documents.irregular && index < count && documents.irregular[batch * count + index];
      visit(Document{queries, keys, batch, irregular});
    }
  }
}

template <class Visit>
void for_each_document(const std::vector<Document>& documents, Visit visit) {
  std::ranges::for_each(documents, visit);
}

int class_of(int32_t size) { return std::max(1, kClasses - 1 - int(std::bit_width(uint32_t(size - 1) / 16))); }
int32_t count_slots(int32_t size) { return (size + kSlotTokens - 1) / kSlotTokens; }

// Calls visit(slot, class) for each document that has tokens.
template <class Visit>
void for_each_slot(const auto& documents, Visit visit) {
  for_each_document(documents, [&](const Document& document) {
    const int32_t size = std::max(document.queries.size(), document.keys.size());
    if (size == 0) return;
    visit(Slot{document.queries, document.keys, document.batch, 0, count_slots(size), 0},
          document.irregular ? 0 : class_of(size));
  });
}

void write_slots(const auto& documents, const Plan& plan) {
  std::array<int32_t, kClasses> counts{};
  for_each_slot(documents, [&](const Slot& slot, int size_class) { counts[size_class] += slot.slot_count; });
  // Each class's entry begins at the class's first slot, and moves to its end as the class fills.
  std::exclusive_scan(counts.begin(), counts.end(), plan.class_ends, 0);
  for_each_slot(documents, [&](Slot slot, int size_class) {
    slot.first_slot = plan.class_ends[size_class];
    std::fill_n(plan.slots + slot.first_slot, slot.slot_count, slot);
    plan.class_ends[size_class] += slot.slot_count;
  });
}

// For each position of `own`, the part of `other` from `before` below it to `after` above it, with their ends aligned.
void fill_band(Span own, Span other, int64_t before, int64_t after, Span* spans) {
  auto clip = [&](int64_t position) { return int32_t(std::clamp<int64_t>(position, other.begin, other.end)); };
  for (int64_t position = own.begin; position < own.end; ++position) {
    const int64_t aligned = position - own.end + other.end;
    spans[position] = {clip(aligned - before), clip(aligned + after + 1)};
  }
}

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string("packattn: the plan's ") + fault);
}

bool within(Span span, Span bounds) {
  return bounds.begin <= span.begin && span.begin <= span.end && span.end <= bounds.end;
}

// A document's queries or its keys, with the spans of their whole batch row.
struct Side {
  Span own;
  const Span* spans;
  int32_t tokens;
};

bool has_sound_spans(const Side& side, const Side& other, bool keys, bool regular) {
  const bool rising = regular && other.own.size() > 0;
  Span earlier{};
  for (int32_t position = side.own.begin; position < side.own.end; earlier = side.spans[position++]) {
    const Span span = side.spans[position];
    if (keys && !rising && within({span.end, span.begin}, {0, other.tokens})) continue;
    if (!within(span, other.own) || (rising && (span.begin < earlier.begin || span.end < earlier.end))) return false;
    if (span.size() == 0) continue;
    if ((regular || keys) && other.spans[span.begin].end <= position) return false;
    if ((regular || !keys) && other.spans[span.end - 1].begin > position) return false;
  }
  return true;
}

}  // namespace

void verify(const Plan& plan, const PlanSizes& sizes, bool has_cuts) {
  const int32_t* ends = plan.class_ends;
  require(ends[0] >= 0 && std::is_sorted(ends, ends + kClasses) && ends[kClasses - 1] <= sizes.room,
          "slots are cut short or damaged");
  require(has_cuts || ends[0] == 0, "cuts are not those that it was made with");
  int64_t all_queries = 0, all_keys = 0;
  for (int32_t size_class = 0, index = 0; size_class < kClasses; ++size_class) {
    for (; index < ends[size_class]; index += plan.slots[index].slot_count) {
      const Slot& slot = plan.slots[index];
      constexpr const char* kMisfit = "slots do not fit its queries and keys";
      require(0 <= slot.batch && slot.batch < sizes.batch && within(slot.queries, {0, sizes.query_tokens}) &&
                  within(slot.keys, {0, sizes.key_tokens}),
              kMisfit);
      const int32_t size = std::max(slot.queries.size(), slot.keys.size());
      require(size > 0 && (size_class == 0 || size_class == class_of(size)) && slot.first_slot == index &&
                  slot.slot_count == count_slots(size) && slot.slot_count <= ends[size_class] - index,
              kMisfit);
      for (const Slot& other : std::span(&slot, slot.slot_count))
        require(std::memcmp(&other, &slot, offsetof(Slot, reach)) == 0, kMisfit);

      const Side queries{slot.queries, plan.queries + int64_t{slot.batch} * sizes.query_tokens, sizes.query_tokens};
      const Side keys{slot.keys, plan.keys + int64_t{slot.batch} * sizes.key_tokens, sizes.key_tokens};
      const bool regular = size_class > 0;
      require(has_sound_spans(queries, keys, false, regular) && has_sound_spans(keys, queries, true, regular),
              "queries and keys do not fit its slots");
      all_queries += slot.queries.size();
      all_keys += slot.keys.size();
    }
  }
  const int64_t batch = sizes.batch;
  require(all_queries == batch * sizes.query_tokens && all_keys == batch * sizes.key_tokens,
          "slots do not cover its queries and keys");
}

void check_parents(Offsets parents, int64_t count) {
  std::vector<int64_t> path = {-1};
  for (int64_t segment = 0; segment < count; path.push_back(segment++)) {
    while (!path.empty() && path.back() != parents[segment]) path.pop_back();
    if (path.empty())
      throw std::invalid_argument(
          "packattn: parents must list trees in depth-first order: each entry is -1, the segment before it, or an "
          "ancestor of that segment, but parents[" +
          std::to_string(segment) + "] is " + std::to_string(parents[segment]));
  }
}

void plan_trees(const Trees& trees, int32_t window, const Plan& plan) {
  std::vector<Document> documents;
  std::vector<int32_t> end_depths(trees.count);  // how many tokens lie on the path to each segment's end
  std::vector<int32_t> path;                     // the latest token and its ancestors, by depth
  // The subtrees of the path's tokens from this depth on have ended.
  auto leave = [&](size_t depth) {
    for (size_t at = depth; at < path.size(); ++at)
      plan.keys[path[at]] = {path[at], path[std::min(at + window, path.size() - 1)] + 1};
    path.resize(depth);
  };
  for (int64_t segment = 0; segment < trees.count; ++segment) {
    const Span own = {int32_t(trees.offsets[segment]), int32_t(trees.offsets[segment + 1])};
    const int64_t parent = trees.parents[segment];
    if (parent < 0) documents.push_back({own, own, 0, false});
    Document& tree = documents.back();
    tree.queries.end = tree.keys.end = own.end;
    tree.irregular = parent >= 0;
    const int32_t depth = parent < 0 ? 0 : end_depths[parent];
    end_depths[segment] = depth + own.size();
    if (own.size() > 0) leave(depth);
    for (int32_t token = own.begin; token < own.end; ++token) {
      path.push_back(token);
      const int32_t oldest = path[std::max(int32_t(path.size()) - 1 - window, 0)];
      plan.queries[token] = {window < trees.tokens ? oldest : tree.keys.begin, token + 1};
    }
  }
  leave(0);

  const auto end = int32_t(trees.offsets[trees.count]);
  const Span padding = {end, trees.tokens}, before = {end, end}, after = {trees.tokens, trees.tokens};
  std::fill(plan.queries + end, plan.queries + trees.tokens, before);
  std::fill(plan.keys + end, plan.keys + trees.tokens, after);
  documents.push_back({padding, before, 0, false});
  documents.push_back({after, padding, 0, false});
  list_slots(documents, plan);

  for (int32_t index = 0; index < plan.class_ends[kClasses - 1]; ++index) {
    Slot& slot = plan.slots[index];
    const int32_t begin = slot.keys.begin + (index - slot.first_slot) * kSlotTokens;
    for (int32_t key = begin; key < std::min(begin + kSlotTokens, slot.keys.end); ++key)
      slot.reach = std::max(slot.reach, plan.keys[key].end);
  }
}

void check_offsets(const char* name, Offsets offsets, int64_t size, int64_t tokens) {
  auto fail = [&](const std::string& rule, int64_t index) {
    throw std::invalid_argument("packattn: " + std::string(name) + " must " + rule + ", but " + name + "[" +
                                std::to_string(index) + "] is " + std::to_string(offsets[index]));
  };
  if (offsets[0] != 0) fail("be offsets that start at 0, not lengths", 0);
  for (int64_t index = 1; index < size; ++index)
    if (offsets[index] < offsets[index - 1]) fail("not decrease", index);
  if (offsets[size - 1] > tokens) fail("not pass the number of tokens, " + std::to_string(tokens), size - 1);
}

void fill_spans(const Documents& documents, int64_t left, int64_t right, const Plan& plan) {
  for_each_document(documents, [&](const Document& document) {
    const int64_t batch = document.batch;
    fill_band(document.queries, document.keys, left, right, plan.queries + batch * documents.query_tokens);
    fill_band(document.keys, document.queries, right, left, plan.keys + batch * documents.key_tokens);
  });
}

void list_slots(const Documents& documents, const Plan& plan) { write_slots(documents, plan); }
void list_slots(const std::vector<Document>& documents, const Plan& plan) { write_slots(documents, plan); }

}  // namespace packattn::cpu
