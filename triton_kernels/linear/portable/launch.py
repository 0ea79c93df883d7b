"""Launches the portable kernels, for one round of heads that has been surveyed."""

from triton import cdiv

from packattn.triton_kernels.linear.arguments import Gradients, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.grids import item_programs, most_walks, options, processors
from packattn.triton_kernels.linear.portable.gradients import gradients_kernel
from packattn.triton_kernels.linear.portable.prepare import prepare_kernel
from packattn.triton_kernels.linear.portable.walk import walk_kernel
from packattn.triton_kernels.linear.variant import Variant

# The programs of each kernel, for each multiprocessor. With more work than that, each takes several items.
PROGRAMS = 32


def run(
    inputs: Inputs, scratch: Scratch, results: Results, gradients: Gradients | None, round: Round, variant: Variant
) -> None:
    arguments, warps = (inputs, scratch, results, *round, variant), variant.warps
    programs = item_programs(inputs, round, variant, variant.team, PROGRAMS)
    prepare_kernel.launch(programs, arguments, options(warps.prepare))
    lanes = round.heads * variant.value_blocks * (1 if gradients is None else 2)
    rows = min(most_walks(inputs, variant), cdiv(processors(inputs) * PROGRAMS, lanes))
    walk_kernel.launch((lanes, rows), arguments, options(warps.walk))
    if gradients is not None:
        grid = variant.key_parts, programs
        gradients_kernel.launch(grid, (inputs, scratch, results, gradients, *round, variant), options(warps.gradients))
