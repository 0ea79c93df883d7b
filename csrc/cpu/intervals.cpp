// Finds the documents in a mask of intervals. plan/intervals.py in Python does the same for other devices, in dozens
// of torch calls that would cost the CPU more than a small model's attention on a short text.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "cpu/plan.h"

namespace packattn::cpu {
namespace {

// One batch row of the mask, and of the plan's spans.
class Row {
 public:
  Row(const Intervals& intervals, int32_t batch, const Plan& plan)
      : intervals_(intervals),
        batch_(batch),
        query_tokens_(intervals.query_tokens),
        key_tokens_(intervals.key_tokens),
        first_query_(int64_t{batch} * query_tokens_),
        first_key_(int64_t{batch} * key_tokens_),
        queries_(plan.queries + first_query_),
        keys_(plan.keys + first_key_),
        hulls_(query_tokens_) {}

  // Writes the spans, and appends the row's documents.
  void plan(std::vector<Document>& documents) {
    read_queries();
    find_hulls();
    const size_t first_document = documents.size();
    split(documents);
    write_keys(&documents[first_document]);
  }

 private:
  static bool blind(Span span) { return span.begin >= span.end; }
  int64_t until(int32_t key) const { return intervals_.until.data ? intervals_.until[first_key_ + key] : INT32_MAX; }

  // Moves both ends of each interval onto real keys, so that padding around a document leaves it regular.
  void read_queries() {
    std::vector<int32_t> next_real(key_tokens_ + 1, key_tokens_), end_of_real(key_tokens_ + 1);
    for (int32_t key = key_tokens_; key-- > 0;) next_real[key] = until(key) > 0 ? key : next_real[key + 1];
    for (int32_t key = 0; key < key_tokens_; ++key) end_of_real[key + 1] = until(key) > 0 ? key + 1 : end_of_real[key];
    for (int32_t query = 0; query < query_tokens_; ++query) {
      auto read = [&](Offsets ends) { return std::clamp<int64_t>(ends[first_query_ + query], 0, key_tokens_); };
      queries_[query] = {next_real[read(intervals_.first)], end_of_real[read(intervals_.last)]};
    }
  }

  // Each query's hull: the narrowest intervals that contain the real ones, and whose ends never fall.
  void find_hulls() {
    for (int32_t query = query_tokens_, low = key_tokens_; query-- > 0;)
      hulls_[query].begin = low = blind(queries_[query]) ? low : std::min(low, queries_[query].begin);
    for (int32_t query = 0, high = 0; query < query_tokens_; ++query)
      hulls_[query].end = high = blind(queries_[query]) ? high : std::max(high, queries_[query].end);
  }

  // Splits wherever the queries on the two sides share no key. A run of blind queries is one document, and keys that
  // lie unseen between two documents are another.
  void split(std::vector<Document>& documents) {
    int32_t high_before = 0;
    auto skip_to = [&](int32_t query, int32_t key) {
      documents.push_back({{query, query}, {high_before, key}, batch_, false});
    };
    for (int32_t query = 0; query < query_tokens_; ++query) {
      Span& span = queries_[query];
      const auto [low, high] = hulls_[query];
      if (high_before <= low && !(blind(span) && query > 0 && blind(queries_[query - 1]))) {
        const int32_t start = blind(span) ? high : low;
        skip_to(query, start);
        documents.push_back({{query, query}, {start, start}, batch_, false});
      }
      Document& document = documents.back();
      document.queries.end = query + 1;
      document.keys.end = high_before = high;
      document.irregular |= blind(span) ? low < high : span.begin != low || span.end != high;
      if (document.irregular && !intervals_.until.data)
        throw std::runtime_error("packattn: without until, first and last must rise within a document");
      if (blind(span)) span = {high, high};
    }
    skip_to(query_tokens_, key_tokens_);
  }

  void write_keys(Document* document) const {
    for (int32_t key = 0, from = 0, to = 0; key < key_tokens_; ++key) {
      while (from < query_tokens_ && hulls_[from].end <= key) ++from;
      while (to < query_tokens_ && hulls_[to].begin <= key) ++to;
      while (document->keys.end <= key) ++document;
      document->irregular |= until(key) < to && from < to;
      keys_[key] = {from, int32_t(std::clamp<int64_t>(until(key), 0, to))};
    }
  }

  const Intervals& intervals_;
  const int32_t batch_, query_tokens_, key_tokens_;
  const int64_t first_query_, first_key_;
  Span *const queries_, *const keys_;
  std::vector<Span> hulls_;
};

}  // namespace

void plan_intervals(const Intervals& intervals, const Plan& plan) {
  std::vector<Document> documents;
  for (int32_t batch = 0; batch < intervals.batch; ++batch) Row(intervals, batch, plan).plan(documents);
  list_slots(documents, plan);
}

}  // namespace packattn::cpu
