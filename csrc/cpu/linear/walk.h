// Carries a state, or its gradient, from chunk to chunk through a document or tree.
#pragma once

#include "cpu/linear/gradients.h"
#include "cpu/linear/states.h"

namespace packattn::cpu::PACKATTN_ISA {

class Walker {
 public:
  Walker(const Recurrence& recurrence, const RecurrenceTensors* gradients, int piece_chunks, Scratch& scratch)
      : recurrence_(recurrence),
        gradients_(gradients),
        piece_tokens_(piece_chunks * kChunkTokens),
        chunk_(recurrence, gradients, scratch),
        states_(recurrence, chunk_.key_size, chunk_.value_size, scratch),
        state_(scratch, chunk_.key_size, chunk_.value_size) {
    solutions_[0] = Solution(scratch, chunk_.value_size);
    if (!gradients) return;
    grad_state_ = Matrix(scratch, chunk_.key_size, chunk_.value_size);
    group_sums_ = scratch.take(kUnsplitTokens * 2 * recurrence.key_size);
    for (int index = 0; index < piece_chunks; ++index) {
      transposed_states_[index] = Matrix(scratch, chunk_.value_size, chunk_.key_size);
      if (index > 0) solutions_[index] = Solution(scratch, chunk_.value_size);
    }
  }

  void run(const RecurrenceTask& task) {
    // Even if this task throws, the next head's must not wait for ever.
    const std::unique_ptr<Relay, void (*)(Relay*)> release(task.relay, [](Relay* own) { own->done = INT32_MAX; });
    list_pieces(*task.document);
    for (head_ = task.heads.begin; head_ < task.heads.end; ++head_) {
      clear_padding(task.document->queries);
      kept_.rewind();
      walk_forward();
      if (gradients_) walk_backward(task.relay, task.relay ? task.sums : group_sums_);
    }
  }

 private:
  // Tokens with no branch between them, nor the end of a segment that returns a state. Its chunks start at its first
  // token.
  struct Piece {
    Span places;      // in `tokens_`
    int32_t parent;   // the piece that it continues, or -1
    int32_t segment;  // or -1 in a call that has no states
    int32_t children = 0;
    Matrix state{};       // the one that it leaves, if that is needed after the next piece
    Matrix grad_state{};  // the sum of what its children have passed back so far, if it has several
  };

  void list_pieces(const Slot& document) {
    const Paths& paths = recurrence_.paths;
    batch_ = document.batch;
    tokens_.clear(), pieces_.clear();
    auto until = [&](int32_t piece) { return paths.until(batch_, tokens_[pieces_[piece].places.begin]); };
    for (int32_t token = document.queries.begin; token < document.queries.end; ++token) {
      if (!paths.real(batch_, token)) continue;
      const auto place = int32_t(tokens_.size()), last = int32_t(pieces_.size()) - 1;
      tokens_.push_back(token);
      // Tokens that end together have no branch between them.
      const bool branch = last < 0 || (recurrence_.branches && paths.until(batch_, token) != until(last));
      const int32_t segment = states_.segment_of(token);
      if (!branch && segment == pieces_[last].segment && pieces_[last].places.size() < piece_tokens_) {
        ++pieces_[last].places.end;
        continue;
      }
      int32_t parent = last;
      while (branch && parent >= 0 && until(parent) <= token) parent = pieces_[parent].parent;
      if (parent >= 0) ++pieces_[parent].children;
      pieces_.push_back({{place, place + 1}, parent, segment});
    }
  }

  void clear_padding(Span tokens) const {
    if (tokens.size() == int32_t(tokens_.size())) return;
    const int group = recurrence_.heads / recurrence_.key_heads;
    auto clear = [&]<class T>(T, const Tensor& tensor, int head, int size) {
      for (int32_t token = tokens.begin; token < tokens.end && tensor.data; ++token)
        if (!recurrence_.paths.real(batch_, token)) clear_row(row_of<T>(tensor, batch_, token, head), size);
    };
    with_type(recurrence_.dtype, [&](auto type) {
      clear(type, gradients_ ? gradients_->value : recurrence_.out, head_, recurrence_.value_size);
      if (!gradients_) return;
      clear(float{}, gradients_->log_decay, head_, recurrence_.decay_size), clear(float{}, gradients_->beta, head_, 1);
      if (head_ % group) return;
      clear(type, gradients_->query, head_ / group, recurrence_.key_size);
      clear(type, gradients_->key, head_ / group, recurrence_.key_size);
    });
  }

  static int count_chunks(const Piece& piece) { return divide_up(piece.places.size(), kChunkTokens); }

  // The tokens from a place to the end of its chunk, or to `end`.
  Rows chunk_at(int32_t place, int32_t end) const {
    return {batch_, head_, std::span(tokens_).subspan(place, std::min(kChunkTokens, end - place))};
  }

  Rows chunk_of(const Piece& piece, int index) const {
    return chunk_at(piece.places.begin + index * kChunkTokens, piece.places.end);
  }

  // Starts a chunk on the way forward, and queues the one that follows it.
  void start_forward(const Piece& piece, int index) {
    const int32_t end = std::min(piece.places.begin + (index + 1) * kChunkTokens, piece.places.end);
    const Rows next = chunk_at(end, int32_t(tokens_.size()));
    chunk_.start(chunk_of(piece, index));
    chunk_.expect(next), chunk_.expect_values(next, recurrence_.inputs.value);
    if (!gradients_) chunk_.expect_values(next, recurrence_.out);
  }

  // Queues what the way back needs of a chunk.
  void expect_backward(const Piece& piece, int index) {
    const Rows next = chunk_of(piece, index);
    const Solution& solution = solutions_[index];
    chunk_.expect(next), chunk_.expect_values(next, recurrence_.out), chunk_.expect_values(next, gradients_->value);
    chunk_.expect_matrix(solution.residuals, kChunkTokens, chunk_.value_size);
    for (const Matrix& square : {solution.weights, solution.overlaps, solution.inverse})
      chunk_.expect_matrix(square, kChunkTokens, kChunkTokens);
    chunk_.expect_matrix(transposed_states_[index], chunk_.value_size, chunk_.key_size);
    if ((head_ + 1) % (recurrence_.heads / recurrence_.key_heads)) return;
    chunk_.expect_keys(next, gradients_->query), chunk_.expect_keys(next, gradients_->key);
  }

  const Matrix* entering_state(const Piece& piece) const {
    if (piece.parent >= 0) return &pieces_[piece.parent].state;
    return piece.segment < 0 ? nullptr : &states_.initial(piece.segment, head_);
  }

  bool returns_state(const Piece& piece) const {
    return piece.segment >= 0 && (&piece == &pieces_.back() || (&piece + 1)->segment != piece.segment);
  }

  // What a piece's children have passed back, with the gradient of the state that it returns.
  const Matrix* leaving_gradient(const Piece& piece) const {
    const Matrix* passed = piece.children > 1 ? &piece.grad_state : piece.children ? &grad_state_ : nullptr;
    if (!returns_state(piece)) return passed;
    states_.take(piece.segment, head_, passed, grad_state_);
    return &grad_state_;
  }

  // Writes the output. In the backward it only finds the state that each piece leaves to its children.
  void walk_forward() {
    for (Piece& piece : pieces_) {
      if (gradients_ && piece.children == 0) continue;
      const Matrix* state = entering_state(piece);
      const bool returned = !gradients_ && returns_state(piece);
      const bool kept = piece.children > (gradients_ ? 0 : 1);
      piece.state = kept ? Matrix(kept_, chunk_.key_size, chunk_.value_size) : state_;
      piece.grad_state = {};
      for (int index = 0, count = count_chunks(piece); index < count; ++index, state = &piece.state) {
        start_forward(piece, index);
        chunk_.solve(state, solutions_[0], !gradients_);
        if (!gradients_) chunk_.write_output(state, solutions_[0]);
        if (index + 1 < count || piece.children || returned) chunk_.advance(state, solutions_[0], piece.state);
      }
      if (returned) states_.give(piece.segment, head_, piece.state);
    }
  }

  // Runs a piece's forward again, and keeps each chunk's solution and entering state.
  void replay(const Piece& piece) {
    const Matrix* state = entering_state(piece);
    for (int index = 0, count = count_chunks(piece); index < count; ++index, state = &state_) {
      start_forward(piece, index);
      if (index + 1 < count) chunk_.expect_matrix(transposed_states_[index + 1], chunk_.value_size, chunk_.key_size);
      if (state) chunk_.transpose(*state, chunk_.key_size, chunk_.value_size, transposed_states_[index]);
      chunk_.solve(state, solutions_[index], true);
      if (index + 1 < count) chunk_.advance(state, solutions_[index], state_);
    }
  }

  // The children of a piece are met last to first, and the first of them comes just before the piece itself.
  void walk_backward(Relay* relay, float* sums) {
    const bool grouped = recurrence_.heads > recurrence_.key_heads;
    const int chunk_floats = kChunkTokens * 2 * recurrence_.key_size;
    int32_t done = 0;
    for (auto number = int32_t(pieces_.size()); number-- > 0;) {
      const Piece& piece = pieces_[number];
      replay(piece);
      const Matrix* grad_state = leaving_gradient(piece);
      for (int count = count_chunks(piece), index = count; index-- > 0; grad_state = &grad_state_) {
        const bool has_state = index > 0 || piece.parent >= 0 || piece.segment >= 0;
        if (index + 1 < count) chunk_.start(chunk_of(piece, index));
        const int64_t place = grouped ? piece.places.begin + index * kChunkTokens : 0;
        float* chunk_sums = sums + place * 2 * recurrence_.key_size;
        if (index > 0) expect_backward(piece, index - 1);
        if (index > 0 && grouped) chunk_.expect_floats(chunk_sums - chunk_floats, chunk_floats);
        chunk_.differentiate(solutions_[index], has_state ? &transposed_states_[index] : nullptr, grad_state);
        if (has_state) chunk_.retreat(grad_state, grad_state_);
        if (relay) relay->wait(++done);
        chunk_.write_keys(chunk_sums);
        if (relay) relay->pass(done);
      }
      if (piece.parent < 0 && piece.segment >= 0) states_.give(piece.segment, head_, grad_state_);
      if (piece.parent >= 0 && pieces_[piece.parent].children > 1) pass_back(pieces_[piece.parent].grad_state);
    }
  }

  void pass_back(Matrix& sum) {
    const bool first = !sum.data;
    if (first) sum = Matrix(kept_, chunk_.key_size, chunk_.value_size);
    for (int channel = 0; channel < chunk_.key_size; ++channel)
      for (int at = 0; at < chunk_.value_size; at += kLanes)
        store(sum[channel] + at, load(grad_state_[channel] + at) + (first ? Floats{} : load(sum[channel] + at)));
  }

  const Recurrence& recurrence_;
  const RecurrenceTensors* const gradients_;
  const int piece_tokens_;
  ChunkBackward chunk_;
  const CallersStates states_;
  const Matrix state_;
  Matrix grad_state_, transposed_states_[kMostPieceChunks];
  Solution solutions_[kMostPieceChunks];
  float* group_sums_ = nullptr;
  Scratch kept_;  // for the states of pieces, which grow with a document and so last only as long as the call

  // The task
  int32_t batch_, head_;
  std::vector<int32_t> tokens_;  // the real ones
  std::vector<Piece> pieces_;
};

}  // namespace packattn::cpu::PACKATTN_ISA
