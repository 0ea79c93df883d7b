"""How many programs a kernel gets. The host knows only bounds on the work, so programs stride over it."""

from typing import Any

from triton import cdiv

from packattn.core import machine
from packattn.plan import HEADER_ROWS
from packattn.triton_kernels.linear.arguments import Inputs, Round
from packattn.triton_kernels.linear.chunks import DOCUMENTS, LEAVES, LEAVES_IN_REVERSE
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


def most_runs(inputs: Inputs, variant: Variant) -> int:
    """Of trees."""
    return min(len(inputs.runs), _rows(inputs)) if variant.branches else 0


def walk_phases(variant: Variant, backward: bool) -> list[int]:
    """A leaf needs its fork's state, and a fork its leaves' gradients."""
    phases = [LEAVES_IN_REVERSE] * backward + [DOCUMENTS, LEAVES] if variant.branches else [DOCUMENTS]
    return [phase.value for phase in phases]


def most_walks(inputs: Inputs, variant: Variant) -> int:
    """Documents and leaves together."""
    rows, documents = _rows(inputs), len(inputs.slots) - HEADER_ROWS
    walked = min(documents, rows if variant.walks_all or variant.branches else rows // variant.chunk)
    return max(walked, 1) + most_runs(inputs, variant)
