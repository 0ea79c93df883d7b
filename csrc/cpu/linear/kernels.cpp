// Compiled once for each instruction set with float32 products. PACKATTN_ISA names its namespace.
#include "cpu/linear/convolution.h"
#include "cpu/linear/walk.h"

#define PACKATTN_JOIN(name, suffix) name##_##suffix
#define PACKATTN_ENTRY(name, suffix) PACKATTN_JOIN(name, suffix)

namespace packattn::cpu {

void PACKATTN_ENTRY(convolve, PACKATTN_ISA)(const Convolution& convolution, const ConvolutionGradients* gradients,
                                            ConvolutionTasks& tasks, Scratch& scratch) {
  using namespace PACKATTN_ISA;
  with_type(convolution.dtype, [&]<class T>(T) {
    Convolver<T> convolver(convolution, tasks, scratch);
    for (int64_t ticket; tasks.tickets.claim(ticket);) {
      convolver.select(ticket);
      gradients ? convolver.backward(*gradients) : convolver.forward();
    }
  });
}

void PACKATTN_ENTRY(recur, PACKATTN_ISA)(const Recurrence& recurrence, const RecurrenceTensors* gradients,
                                         RecurrenceTasks& tasks, Scratch& scratch) {
  using namespace PACKATTN_ISA;
  const FlushSubnormals flushing;
  Walker walker(recurrence, gradients, tasks.piece_chunks, scratch);
  for (int64_t ticket; tasks.tickets.claim(ticket);) walker.run(tasks.list[ticket]);
}

}  // namespace packattn::cpu
