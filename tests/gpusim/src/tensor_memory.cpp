// Blackwell's tcgen05 instructions, as far as Triton uses them: tensor memory, and products that accumulate in it.
//
// Tensor memory is 128 lanes by 512 columns of 32 bits, and an address is lane << 16 | column. A product is formed at
// issue. Its operands and its result stay locked until a warp waits on the mbarrier of a later tcgen05.commit.
#include <algorithm>

#include "matrix.h"

namespace {

TensorMemory::Cell& cell(Block& block, u32 lane, u32 column) {
  TensorMemory& memory = block.tensor_memory;
  if (lane >= TensorMemory::kLanes || column >= TensorMemory::kColumns || !memory.allocated[column])
    fault("out of bounds: lane %u, column %u of tensor memory is not allocated", lane, column);
  return memory.cells[lane * TensorMemory::kColumns + column];
}

Exec allocate(const Instr& i) {
  return [args = i.args](Warp& w, u32 lanes) {
    require_whole_warp(lanes);
    TensorMemory& memory = w.block->tensor_memory;
    const u32 count = w.r[args[1].row][0];
    if (count < 32 || count > TensorMemory::kColumns || count & (count - 1))
      fault("tensor memory comes in powers of two from 32 to 512 columns, not %u", count);
    memory.cells.resize(TensorMemory::kLanes * TensorMemory::kColumns);
    auto room = std::search_n(memory.allocated.begin(), memory.allocated.end(), count, false);
    if (room == memory.allocated.end()) return Step::Retry;
    std::fill_n(room, count, true);
    const u32 first = room - memory.allocated.begin();
    memcpy(w.block->write(address_of(w, 0, args[0]), 4, false), &first, 4);
    ++device().progress;
    return Step::Next;
  };
}

Exec deallocate(const Instr& i) {
  return [args = i.args](Warp& w, u32 lanes) {
    require_whole_warp(lanes);
    const u32 first = w.r[args[0].row][0], count = w.r[args[1].row][0];
    for (u32 column = first; column < first + count; ++column) {
      cell(*w.block, 0, column);
      w.block->tensor_memory.allocated[column] = false;
    }
    ++device().progress;
    return Step::Next;
  };
}

// tcgen05.ld and tcgen05.st. A warp reaches only the 32 lanes that match its place in its warpgroup.
Exec move_cells(const Instr& i) {
  enum Shape { k32x32, k16x32x2, k16x256 };
  if (i.has("pack::16b") || i.has("unpack::16b") || i.has("red")) return {};
  if (!i.has("32x32b") && !i.has("16x32bx2") && !i.has("16x256b")) return {};
  const Shape shape = i.has("32x32b") ? k32x32 : i.has("16x32bx2") ? k16x32x2 : k16x256;
  const bool loads = i.has("ld");
  const int split = shape == k16x32x2 ? i.args[1 + loads].row : -1;
  return [=, rows = rows_of(loads ? i.args[0] : i.args.back()), address = i.args[loads]](Warp& w, u32 lanes) {
    require_whole_warp(lanes);
    const u32 base = address_of(w, 0, address);
    for (u32 l = 0; l < 32; ++l) {
      if (u32(address_of(w, l, address)) != base)
        fault("a tensor memory address differs between the threads of a warp");
      for (u32 r = 0; r < rows.size(); ++r) {
        u32 lane = l, column = r;
        if (shape == k16x32x2) lane = l % 16, column = r + l / 16 * w.r[split][0];
        if (shape == k16x256) lane = l / 4 + r / 2 % 2 * 8, column = r / 4 * 8 + l % 4 * 2 + r % 2;
        lane += base >> 16, column += base & 0xFFFF;
        if (lane / 32 != u32(w.index % 4))
          fault("out of bounds: this warp cannot reach lane %u of tensor memory", lane);
        TensorMemory::Cell& held = cell(*w.block, lane, column);
        if (held.writers || (held.readers && !loads))
          fault("race: column %u of tensor memory is in use by a tcgen05.mma that nobody waited for", column);
        loads ? w.r[rows[r]][l] = held.bits : held.bits = w.r[rows[r]][l];
      }
    }
    return Step::Next;
  };
}

// The fields of tcgen05.mma's instruction descriptor.
struct Product {
  u32 sparse_or_saturated : 4, result_type : 2, : 1, a_type : 3, b_type : 3;
  u32 negates_a : 1, negates_b : 1, transposes_a : 1, transposes_b : 1, n_over_8 : 6, : 1, m_over_16 : 5, : 3;
};

void multiply(Warp& w, u32 thread, const std::vector<Operand>& args) {
  Block& block = *w.block;
  const auto product = bits<Product>(u32(w.r[args[3].row][thread]));
  const int m = 16 * product.m_over_16, n = 8 * product.n_over_8;
  if (product.sparse_or_saturated || product.result_type != 1 || product.a_type != product.b_type || product.a_type > 2)
    fault("only dense f32 accumulation of f16, bf16 or tf32 is simulated");
  if ((m != 64 && m != 128) || n == 0 || n > 256) fault("a tcgen05.mma of %d by %d is invalid", m, n);
  const auto type = Input(product.a_type);
  const int k = 8 * per_word(type);
  static float a[128][16], b[16][256];
  std::vector<u32> chunks;
  std::vector<u16*> locks;

  // 64 rows take 16 of each warp's 32 lanes.
  auto row_cell = [&](const Operand& matrix, int row, int column) -> TensorMemory::Cell& {
    const u32 base = address_of(w, thread, matrix);
    return cell(block, (base >> 16) + (m == 64 ? row / 16 * 32 + row % 16 : row), (base & 0xFFFF) + column);
  };
  auto read_shared = [&](const Operand& operand, int extent, bool transposed, auto put) {
    const u64 descriptor = w.r[operand.row][thread];
    if ((descriptor >> 46 & 7) != 1) fault("bits 46 to 48 of a tcgen05 matrix descriptor must be 1");
    if (descriptor >> 61 & 1 || descriptor >> 52 & 1 || (transposed && type == Input::TF32))
      fault("this matrix layout is not simulated");
    read_operand(block, descriptor, extent, transposed, type, block.fence_epoch, chunks, put);
  };
  if (args[1].bracketed) {
    for (int row = 0; row < m; ++row)
      for (int x = 0; x < k; ++x) {
        TensorMemory::Cell& held = row_cell(args[1], row, x / per_word(type));
        a[row][x] = element(type, held.bits, x % per_word(type));
        locks.push_back(&held.readers);
      }
  } else {
    read_shared(args[1], m, product.transposes_a, [](int row, int x, float value) { a[row][x] = value; });
  }
  read_shared(args[2], n, product.transposes_b, [](int column, int x, float value) { b[x][column] = value; });

  const float sign = product.negates_a == product.negates_b ? 1 : -1;
  const bool accumulates = (w.r[args[4].row][thread] ^ args[4].negated) & 1;
  for (int row = 0; row < m; ++row) {
    float sums[256] = {};
    for (int x = 0; x < k; ++x)
      for (int column = 0; column < n; ++column) sums[column] += a[row][x] * b[x][column];
    for (int column = 0; column < n; ++column) {
      TensorMemory::Cell& held = row_cell(args[0], row, column);
      held.bits = bits<u32>(sign * sums[column] + (accumulates ? bits<float>(held.bits) : 0.f));
      locks.push_back(&held.writers);
    }
  }
  counters.tensor_flops += 2 * m * n * k;
  for (u16* lock : locks) ++*lock;
  block.tensor_memory.pending.push_back([&block, chunks = std::move(chunks), locks = std::move(locks)] {
    for (u32 at : chunks) block.end_async_read(at, 16);
    for (u16* lock : locks) --*lock;
  });
}

// Products and commits complete in order, so a wait for this commit also completes all that came before it.
void commit(Warp& w, u32 thread, const Operand& address) {
  Block& block = *w.block;
  TensorMemory& memory = block.tensor_memory;
  const u32 barrier = address_of(w, thread, address);
  memory.pending.push_back([&block, barrier] { mbarrier_update(block, barrier, 1, 0); });
  block.in_flight.push_back({barrier & 0xFFFFFF, false, [&memory, end = memory.completed + memory.pending.size()] {
                               for (; memory.completed < end; ++memory.completed, memory.pending.pop_front())
                                 memory.pending.front()();
                             }});
}

}  // namespace

Exec decode_tensor_memory(Instr& i, Kernel& kernel) {
  if (i.op != "tcgen05" || i.has("cta_group::2")) return {};
  const std::string& verb = i.mods[0];
  if (i.has("aligned")) i.converge = kernel.constant(kAllLanes);
  if (verb == "alloc") return allocate(i);
  if (verb == "dealloc") return deallocate(i);
  if (verb == "ld" || verb == "st") return move_cells(i);
  if (verb == "mma" && i.mods.size() == 3 && i.args.size() == 5 && (i.has("kind::f16") || i.has("kind::tf32")))
    return per_lane([args = i.args](Warp& w, u32 l) { multiply(w, l, args); });
  if (verb == "commit" && i.args.size() == 1)
    return per_lane([address = i.args[0]](Warp& w, u32 l) { commit(w, l, address); });
  if (verb == "relinquish_alloc_permit" || verb.starts_with("wait::") || verb.starts_with("fence::"))
    return [](Warp&, u32) { return Step::Next; };
  return {};
}
