// The CPU kernels. docs/cpu.md says how they work.
#pragma once

#include "cpu/schedule.h"
#include "params.h"

namespace packattn::cpu {

// Each build of kernels.cpp defines one. It runs tasks until none is left: the backward's if there are gradients.
using Kernel = void(const Attention&, const Gradients*, Schedule&, Scratch&);

// The builds. python/packattn/core/machine.py mirrors this.
enum class InstructionSet { kPortable, kAvx2, kAvx512, kAvx512Bf16 };

// Runs the forward, or the backward if there are gradients. The processor must have the instruction set.
void attend(const Attention& attention, const Gradients* gradients, InstructionSet instruction_set, int threads);

}  // namespace packattn::cpu
