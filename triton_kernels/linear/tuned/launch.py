"""Launches the tuned kernels, for one round of heads that has been surveyed."""

from packattn.triton_kernels.linear.arguments import Gradients, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.grids import item_programs, options, processors, walk_phases
from packattn.triton_kernels.linear.tuned.config import GRADIENT_WARPS, configure
from packattn.triton_kernels.linear.tuned.gradients import gradients_kernel
from packattn.triton_kernels.linear.tuned.prepare import prepare_kernel
from packattn.triton_kernels.linear.tuned.walk import walk_kernel
from packattn.triton_kernels.linear.variant import Variant

PREPARE_PROGRAMS = 64


def run(
    inputs: Inputs, scratch: Scratch, results: Results, gradients: Gradients | None, round: Round, variant: Variant
) -> None:
    config = configure(variant)
    programs = item_programs(inputs, round, variant, 1, PREPARE_PROGRAMS)
    prepare_kernel.launch(programs, (inputs, scratch, *round, config), options(1))
    walkers = processors(inputs) * (8 // config.walk_warps)
    for phase in walk_phases(variant, gradients is not None):
        walk_kernel.launch(walkers, (inputs, scratch, results, *round, phase, config), options(config.walk_warps))
    if gradients is not None:
        programs = item_programs(inputs, round, variant, variant.team, 1)
        gradients_kernel.launch(
            programs, (inputs, scratch, results, gradients, *round, config), options(GRADIENT_WARPS)
        )
