"""How many programs a kernel gets. The host knows only bounds on the work, so programs stride over it."""

from typing import Any

from triton import cdiv

from packattn.core import machine
from packattn.plan import HEADER_ROWS
from packattn.triton_kernels.linear.arguments import Inputs, Round
from packattn.triton_kernels.linear.variant import Variant


def options(warps: int) -> dict[str, Any]:
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}


def processors(inputs: Inputs) -> int:
    return machine.processors(inputs.slots.get_device())


def _rows(inputs: Inputs) -> int:
    return inputs.key_spans.numel() // 2


def most_chunks(inputs: Inputs, variant: Variant) -> int:
    """Each run may end a chunk early, and a plan has room for a slot for each."""
    rows = _rows(inputs)
    return min(rows // variant.chunk + len(inputs.slots), rows)


def item_programs(inputs: Inputs, round: Round, variant: Variant, heads: int, per_processor: int) -> int:
    """For a kernel whose items are chunks of so many heads."""
    return min(most_chunks(inputs, variant) * cdiv(round.heads, heads), processors(inputs) * per_processor)


def most_walks(inputs: Inputs, variant: Variant) -> int:
    rows, documents = _rows(inputs), len(inputs.slots) - HEADER_ROWS
    return max(min(documents, rows if variant.walks_all or variant.branches else rows // variant.chunk), 1)
