// The CUDA forward kernels' entry points.
#pragma once

#include "params.h"

namespace packattn::cuda {

struct Launch {
  int device;  // the thread must have a context on it
  void* stream;
  bool branches;     // the irregular documents are trees; otherwise they are skipped
  int32_t* tickets;  // one word of scratch, which the launch clears
};

void forward_sm80(const Attention& attention, const Launch& launch);
void forward_sm90(const Attention& attention, const Launch& launch);

}  // namespace packattn::cuda
