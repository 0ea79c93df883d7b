#include "cpu/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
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

// Calls visit(slot, class) for each document that has tokens.
template <class Visit>
void for_each_slot(const auto& documents, Visit visit) {
  for_each_document(documents, [&](const Document& document) {
    const int32_t size = std::max(document.queries.size(), document.keys.size());
    if (size == 0) return;
    const int size_class = std::max(1, kClasses - 1 - int(std::bit_width(uint32_t(size - 1) / 16)));
    visit(Slot{document.queries, document.keys, document.batch, 0, (size + kSlotTokens - 1) / kSlotTokens, 0},
          document.irregular ? 0 : size_class);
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

}  // namespace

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
