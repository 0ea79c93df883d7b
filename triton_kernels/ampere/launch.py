"""The host's side of the `mma.sync` backward: its scratch and its launches."""

import torch

from packattn.attention.arguments import Arguments, Gradients, Upstream
from packattn.core import machine
from packattn.core.replay import empty
from packattn.triton_kernels import delta
from packattn.triton_kernels.ampere.config import RESIDENT_WARPS, configure
from packattn.triton_kernels.ampere.kernel import ampere_backward_kernel
from packattn.triton_kernels.ampere.passes import finish_sums_kernel, start_sums_kernel
from packattn.triton_kernels.ampere.sums import EXTENTS, RECORD, Scratch
from packattn.triton_kernels.pieces.rule import allocate_pieces
from packattn.triton_kernels.plan.slots import grid_size
from packattn.triton_kernels.portable import launch as portable
from packattn.triton_kernels.portable.table import tiles_for
from packattn.triton_kernels.variant import Variant

START_OPTIONS = delta.OPTIONS | {"num_warps": 8, "maxnreg": 128}


def backward(arguments: Arguments, variant: Variant, upstream: Upstream, gradients: Gradients) -> None:
    """Find every gradient. Short documents, and those with holes, take the portable kernels."""
    config, slots, lse = configure(variant), arguments.slots, upstream.lse
    normalisers = empty(lse, *lse.shape, dtype=torch.int64)
    inputs, backward, *tokens = portable.backward_arguments(arguments, upstream, gradients, normalisers)
    # An empty document has a row of `slots` set aside, and never uses it.
    used_slots = min(len(slots), len(arguments.queries) * sum(tokens))
    scratch = Scratch(
        sums=empty(slots, arguments.query.numel()),
        records=empty(lse, lse.numel() * RECORD.value),
        extents=empty(slots, used_slots * variant.key_heads * EXTENTS.value),
        tickets=empty(normalisers, 1),
        pieces=allocate_pieces(arguments, config.split),
    )
    common, grid = (inputs, backward, scratch, *tokens, config), grid_size(slots, variant.heads)
    start_sums_kernel.launch(grid, (upstream.out, lse, *common), START_OPTIONS)
    blocks = machine.processors(lse.get_device()) * RESIDENT_WARPS // config.warps
    ampere_backward_kernel.launch(blocks, common, {"num_warps": config.warps, "enable_fp_fusion": False})
    small = tiles_for(variant).short
    finish_sums_kernel.launch(grid, (*common, small.rows, small.keys), portable.options(small))
    portable.backward_short(arguments, variant, upstream, gradients)
    if variant.holes:
        portable.backward_long(arguments, variant, upstream, gradients, normalisers, portable.IRREGULAR_CLASS)
