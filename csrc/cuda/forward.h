// The CUDA forward kernels' entry points. Both skip irregular documents, and neither has dropout.
#pragma once

#include "params.h"

namespace packattn::cuda {

struct Launch {
  int device;
  void* stream;
  int32_t* tickets;  // one word of scratch, which the launch clears
};

void forward_sm80(const Attention& attention, const Launch& launch);
void forward_sm90(const Attention& attention, const Launch& launch);

}  // namespace packattn::cuda
