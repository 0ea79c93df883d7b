// PTX names a new register for nearly every value, and a row for each would keep no warp in the host's caches.
// So a value that is written and last read between two labels gives its row to a later one.
#include "ptx.h"

namespace {

// Calls f(row, whether the instruction surely writes it) on each operand's row, with the results last.
template <class F>
void each_row(Instr& instr, F f) {
  if (instr.guard >= 0) f(instr.guard, false);
  for (size_t a = instr.args.size(); a-- > 0;) {
    Operand& operand = instr.args[a];
    bool written = a == 0 && instr.has_result() && instr.guard < 0;
    for (int* row : {&operand.row, &operand.second})
      if (*row >= 0) f(*row, written);
    for (int& row : operand.rows)
      if (row >= 0) f(row, written);
  }
}

struct Use {
  int block = -1, last = -1, row = -1;
  bool temporary = false;
};

}  // namespace

void share_rows(Kernel& kernel) {
  std::vector<bool> starts_block(kernel.code.size() + 1);
  for (Instr& instr : kernel.code)
    for (int target : instr.targets) starts_block[target] = true;
  std::vector<Use> uses(kernel.rows);
  for (int pc = 0, block = 0; pc < int(kernel.code.size()); ++pc) {
    block += starts_block[pc];
    each_row(kernel.code[pc], [&](int row, bool written) {
      Use& use = uses[row];
      use.temporary = use.block < 0 ? written : use.temporary && use.block == block;
      use.block = block, use.last = pc;
    });
  }

  kernel.rows = 0;
  for (Use& use : uses)
    if (!use.temporary) use.row = kernel.rows++;
  for (auto& [value, row] : kernel.constants) row = uses[row].row;
  for (auto& [name, row] : kernel.specials) row = uses[row].row;
  std::vector<int> spare, released;
  for (int pc = 0; pc < int(kernel.code.size()); ++pc) {
    each_row(kernel.code[pc], [&](int& row, bool) {
      Use& use = uses[row];
      if (use.row < 0) {
        if (spare.empty()) spare.push_back(kernel.rows++);
        use.row = spare.back();
        spare.pop_back();
      }
      row = use.row;
      if (use.temporary && use.last == pc) released.push_back(row), use.last = -1;
    });
    // Only now, so that no result shares a row with an operand of its own instruction.
    spare.insert(spare.end(), released.begin(), released.end());
    released.clear();
  }
}
