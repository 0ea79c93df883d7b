// Attention as the CPU kernels take it.
#pragma once

#include "params.h"

namespace packattn::cpu {

// Adds the options that the CUDA kernels lack. Those hold the base in their parameters, which stay the same.
struct Attention : packattn::Attention {
  const float* alibi_slopes;  // laid out like lse, or null

  template <class Visit>
  void for_each_field(Visit visit) {
    packattn::Attention::for_each_field(visit);
    visit("alibi_slopes", alibi_slopes);
  }
};

}  // namespace packattn::cpu
