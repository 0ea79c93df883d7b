// Shows bench/count_threads.py how the CPU kernels would divide a call, without running it.
#pragma once

#include "cpu/attention.h"
#include "python/tensors.h"

namespace packattn::python {

// Returns three lists: whether each worker is lean, its bytes of scratch and stack, and the batches in the order in
// which they are claimed. A batch lists its tasks as (the document's first query, the first tile, one past the last).
inline py::tuple list_tasks(const cpu::Attention& attention, bool backward, cpu::InstructionSet instruction_set,
                            int threads) {
  cpu::Schedule schedule(attention, backward, cpu::count_packed(instruction_set), threads);
  py::list lean, bytes, batches;
  for (int worker = 0; worker < schedule.workers(); ++worker) {
    const cpu::Layout layout = schedule.layout(worker);
    const size_t sums = layout.summed_keys * (attention.sizes.head_size + attention.sizes.value_size) * sizeof(float);
    lean.append(layout.lean);
    bytes.append(cpu::count_matrix_bytes(attention, layout) + sums + cpu::kStackBytes);
  }
  for (cpu::Schedule::Batch batch; schedule.claim(batch);) {
    py::list tasks;
    for (cpu::Task task; schedule.take(batch, task);)
      tasks.append(py::make_tuple(task.document->queries.begin, task.tiles.begin, task.tiles.end));
    batches.append(tasks);
  }
  return py::make_tuple(lean, bytes, batches);
}

}  // namespace packattn::python
