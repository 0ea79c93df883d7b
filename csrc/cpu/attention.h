// The CPU kernels. docs/cpu.md says how they work.
#pragma once

#include "cpu/schedule.h"
#include "params.h"

namespace packattn::cpu {

// Each build of kernels.cpp defines one. It runs tasks until none is left: the backward's if there are gradients.
using Kernel = void(const Attention&, const Gradients*, Schedule&, const Layout&, Scratch&);

// The builds. python/packattn/core/machine.py mirrors this.
enum class InstructionSet { kPortable, kAvx2, kAvx512, kAvx512Bf16 };

// The elements in a word of a build's products.
constexpr int count_packed(InstructionSet instruction_set) {
  return instruction_set == InstructionSet::kAvx512Bf16 ? 2 : 1;
}

// Runs the forward, or the backward if there are gradients. The processor must have the instruction set. Tests pass
// `all_lean`, because which tasks a call's lean threads get is a matter of chance.
void attend(const Attention& attention, const Gradients* gradients, InstructionSet instruction_set, int threads,
            bool all_lean);

}  // namespace packattn::cpu
