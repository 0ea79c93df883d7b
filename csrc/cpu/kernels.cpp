// Compiled once for each instruction set, with PACKATTN_ISA naming its namespace and PACKATTN_KERNEL its entry.
#include "cpu/attention.h"
#include "cpu/backward.h"
#include "cpu/forward.h"

namespace packattn::cpu {

void PACKATTN_KERNEL(const Attention& attention, const Gradients* gradients, Schedule& schedule, const Layout& layout,
                     Scratch& scratch) {
  using namespace PACKATTN_ISA;
  auto run = [&]<class T>(T) {
    gradients ? for_each_tile<T>(attention, schedule, Backward<T>(attention, *gradients, layout, scratch))
              : for_each_tile<T>(attention, schedule, Forward<T>(attention, layout, scratch));
  };
#ifndef PACKATTN_BF16_DOT
  if (attention.dtype == Dtype::kFloat32) return run(float{});
  if (attention.dtype == Dtype::kFloat16) return run(Float16{});
#endif
  run(BFloat16{});
}

}  // namespace packattn::cpu
