#include "cpu/linear/linear.h"

#include <algorithm>

#include "cpu/threads.h"

namespace packattn::cpu {

ConvolutionKernel convolve_portable, convolve_avx2, convolve_avx512;
RecurrenceKernel recur_portable, recur_avx2, recur_avx512;

namespace {

// By instruction set. States are float32, so bfloat16 products would not serve.
#ifdef __x86_64__
constexpr ConvolutionKernel* kConvolutions[] = {convolve_portable, convolve_avx2, convolve_avx512, convolve_avx512};
constexpr RecurrenceKernel* kRecurrences[] = {recur_portable, recur_avx2, recur_avx512, recur_avx512};
#else
constexpr ConvolutionKernel* kConvolutions[] = {convolve_portable};
constexpr RecurrenceKernel* kRecurrences[] = {recur_portable};
#endif

// A call with fewer elements in its output than this stays on the calling thread.
constexpr int64_t kParallelConvolution = 32768, kParallelRecurrence = 2048;

// `result` is contiguous.
void advise(const Tensor& result, const Paths& paths, size_t element_size) {
  advise_huge_pages(result.data, size_t(paths.batch) * paths.tokens * result.token_stride * element_size);
}

// The tasks of linear attention, longest documents first, with the memory through which they hand on their sums.
class RecurrenceSchedule {
 public:
  std::vector<RecurrenceTask> tasks;
  int64_t longest = 0;

  RecurrenceSchedule(const Recurrence& recurrence, bool backward, int threads) {
    const int32_t heads = recurrence.heads, key_heads = recurrence.key_heads, group = heads / key_heads;
    const int64_t share = int64_t{recurrence.paths.batch} * recurrence.paths.tokens * key_heads / (4 * threads);
    const Slot* slots = reinterpret_cast<const Slot*>(recurrence.class_ends + kClasses);
    for (int32_t index = 0; index < recurrence.class_ends[kClasses - 1]; index += slots[index].slot_count) {
      const Slot* document = slots + index;
      const int64_t tokens = document->queries.size();
      if (tokens == 0) continue;
      longest = std::max(longest, tokens);
      // Splitting a group changes who adds each head's part, and not the order, so it may depend on the threads.
      if (group == 1 || (tokens <= kUnsplitTokens && (threads == 1 || tokens <= share))) {
        for (int32_t head = 0; head < heads; head += group) tasks.push_back({document, {head, head + group}});
        continue;
      }
      const size_t group_sums = tokens * 2 * recurrence.key_size;
      Relay* relays = backward ? relays_.emplace_back(new Relay[heads]).get() : nullptr;
      float* sums = backward ? sums_.emplace_back(new float[group_sums * key_heads]).get() : nullptr;
      if (backward) advise_huge_pages(sums, group_sums * key_heads * sizeof(float));
      // Groups take turns, so that a head seldom waits for the one before it.
      for (int32_t turn = 0; turn < heads; ++turn) {
        const int32_t head = turn % key_heads * group + turn / key_heads;
        RecurrenceTask& task = tasks.emplace_back(RecurrenceTask{document, {head, head + 1}});
        if (!backward) continue;
        task.relay = relays + head;
        task.relay->previous = head % group ? task.relay - 1 : nullptr;
        task.sums = sums + head / group * group_sums;
      }
    }
  }

 private:
  std::vector<std::unique_ptr<Relay[]>> relays_;
  std::vector<std::unique_ptr<float[]>> sums_;
};

// A document of several pieces has its states found twice. So pieces are as long as the promise of linear memory has
// room for: the threads' chunks together take no more than the tensors and their gradients do.
int count_piece_chunks(const Recurrence& recurrence, int64_t longest, int workers) {
  const double key_size = recurrence.key_size, value_size = recurrence.value_size;
  const double row = 4 * (recurrence.key_heads * key_size + recurrence.heads * value_size);
  const double room = row * recurrence.paths.batch * recurrence.paths.tokens * element_bytes(recurrence.dtype);
  // With the padding of rows, and the three squares.
  const double chunk = sizeof(float) * ((key_size + 32) * value_size + kChunkTokens * (value_size + 176));
  const auto affordable = int(std::clamp<double>(room / chunk / std::max(workers, 1), 8, kMostPieceChunks));
  return int(std::min<int64_t>(affordable, longest / kChunkTokens + 1));
}

}  // namespace

void convolve(const Convolution& convolution, const ConvolutionGradients* gradients, InstructionSet instruction_set,
              int threads) {
  const Paths& paths = convolution.paths;
  const int64_t rows = (paths.tokens + ConvolutionTasks::kTokens - 1) / ConvolutionTasks::kTokens;
  const int64_t columns = (convolution.channels + ConvolutionTasks::kChannels - 1) / ConvolutionTasks::kChannels;
  const int64_t count = paths.batch * rows * columns, taps = (convolution.width + 1) * int64_t{convolution.channels};
  std::vector<float> parts(gradients ? paths.batch * rows * taps : 0);
  ConvolutionTasks tasks{rows, columns, parts.data(), Tickets(count)};
  advise(gradients ? gradients->x : convolution.out, paths, element_bytes(convolution.dtype));
  const bool parallel = int64_t{paths.batch} * paths.tokens * convolution.channels >= kParallelConvolution;
  run_on_threads(parallel ? int(std::min<int64_t>(threads, count)) : 1, threads, [&](int, Scratch& scratch) {
    kConvolutions[int(instruction_set)](convolution, gradients, tasks, scratch);
  });
  if (!gradients) return;

  std::vector<double> sums(taps);
  for (auto part = parts.begin(); part != parts.end(); part += taps)
    std::transform(sums.begin(), sums.end(), part, sums.begin(), std::plus());
  std::ranges::copy(sums, gradients->taps);
}

void recur(const Recurrence& recurrence, const RecurrenceTensors* gradients, InstructionSet instruction_set,
           int threads) {
  const Paths& paths = recurrence.paths;
  const size_t element_size = element_bytes(recurrence.dtype);
  if (gradients) {
    for (const Tensor& result : {gradients->query, gradients->key, gradients->value})
      advise(result, paths, element_size);
    advise(gradients->log_decay, paths, sizeof(float));
  } else {
    advise(recurrence.out, paths, element_size);
  }
  const int64_t elements = int64_t{paths.batch} * paths.tokens * recurrence.heads * recurrence.value_size;
  const int wanted = elements >= kParallelRecurrence ? threads : 1;
  const RecurrenceSchedule schedule(recurrence, gradients != nullptr, wanted);
  const auto workers = int(std::min<size_t>(wanted, schedule.tasks.size()));
  RecurrenceTasks tasks{schedule.tasks, count_piece_chunks(recurrence, schedule.longest, workers),
                        Tickets(schedule.tasks.size())};
  run_on_threads(workers, threads, [&](int, Scratch& scratch) {
    kRecurrences[int(instruction_set)](recurrence, gradients, tasks, scratch);
  });
}

}  // namespace packattn::cpu
