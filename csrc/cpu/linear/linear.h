// The CPU kernels of the convolution and of linear attention, and their tasks. docs/linear.md says how they work.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "cpu/attention.h"
#include "cpu/linear/problems.h"

namespace packattn::cpu {

// Hands out the numbers of tasks, in order.
class Tickets {
 public:
  explicit Tickets(int64_t count) : count_(count) {}
  bool claim(int64_t& ticket) { return (ticket = claimed_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  const int64_t count_;
  alignas(64) std::atomic<int64_t> claimed_ = 0;
};

// A task of the convolution is a tile of tokens and channels, whatever documents it holds.
struct ConvolutionTasks {
  static constexpr int kTokens = 128, kChannels = 512;
  int64_t rows, columns;  // of tiles: `rows` in each row of the batch
  float* parts;           // [batch, rows, width + 1, channels]: each row of tiles' part of the taps' gradient
  Tickets tickets;
};

// Linear attention takes a chunk of tokens in one step. The backward keeps the states of one piece at a time.
constexpr int kChunkTokens = 32, kMostPieceChunks = 64;
// A longer document has a task for each head.
constexpr int kUnsplitTokens = 256;

// A task of linear attention is one document or tree, and some heads that share their queries and keys.
struct RecurrenceTask {
  const Slot* document;
  Span heads;
  // Set if the group's other heads are other tasks of a backward. They add to `sums` in the order of the heads.
  Relay* relay = nullptr;
  float* sums = nullptr;  // [tokens, 2, key size]: the gradients of the queries and keys, uninitialised
};

struct RecurrenceTasks {
  const std::vector<RecurrenceTask>& list;
  int piece_chunks;  // it changes what is computed twice, and no bits
  Tickets tickets;
};

// Each build of kernels.cpp defines one of each. It runs tasks until none is left: the backward's if given gradients.
using ConvolutionKernel = void(const Convolution&, const ConvolutionGradients*, ConvolutionTasks&, Scratch&);
using RecurrenceKernel = void(const Recurrence&, const RecurrenceTensors*, RecurrenceTasks&, Scratch&);

// Each runs the forward, or the backward if there are gradients. The processor must have the instruction set.
void convolve(const Convolution&, const ConvolutionGradients*, InstructionSet, int threads);
void recur(const Recurrence&, const RecurrenceTensors*, InstructionSet, int threads);

}  // namespace packattn::cpu
