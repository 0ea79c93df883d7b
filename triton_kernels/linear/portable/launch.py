"""Launches the portable kernels, for one round of heads that has been surveyed."""

from triton import cdiv

from packattn.triton_kernels.linear.arguments import Gradients, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import DOCUMENTS
from packattn.triton_kernels.linear.grids import item_programs, most_walks, options, processors, walk_phases
from packattn.triton_kernels.linear.portable.gradients import gradients_kernel
from packattn.triton_kernels.linear.portable.prepare import prepare_kernel
from packattn.triton_kernels.linear.portable.walk import walk_kernel
from packattn.triton_kernels.linear.variant import Variant

# The programs of each kernel, for each multiprocessor. With more work than that, each takes several items.
PROGRAMS = 32


def run(
    inputs: Inputs, scratch: Scratch, results: Results, gradients: Gradients | None, round: Round, variant: Variant
) -> None:
    arguments, warps = (inputs, scratch, results, *round), variant.warps
    programs = item_programs(inputs, round, variant, variant.team, PROGRAMS)
    prepare_kernel.launch(programs, (*arguments, variant), options(warps.prepare))
    for phase in walk_phases(variant, gradients is not None):
        lanes = round.heads * variant.value_blocks * (2 if gradients is not None and phase == DOCUMENTS.value else 1)
        rows = min(most_walks(inputs, variant), cdiv(processors(inputs) * PROGRAMS, lanes))
        walk_kernel.launch((lanes, rows), (*arguments, phase, variant), options(warps.walk))
    if gradients is not None:
        grid = variant.key_parts, programs
        gradients_kernel.launch(grid, (inputs, scratch, results, gradients, *round, variant), options(warps.gradients))
