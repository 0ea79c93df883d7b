"""Tells `torch.utils.flop_counter.FlopCounterMode` what attention costs: the products for the pairs that it scores."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from packattn.attention.arguments import Arguments
from packattn.attention.ops import ATTEND
from packattn.plan.format import count_visible_pairs


def _count_scores(arguments: Arguments) -> int:
    *batch, tokens, heads, _ = arguments.query.shape
    if type(arguments.slots) is Tensor and not arguments.slots.is_meta:
        return heads * count_visible_pairs(arguments.queries, arguments.keys)
    # A fake tensor has no values, so the count is a bound: every query with every key of its row.
    return heads * (batch[0] if batch else 1) * tokens * arguments.key.shape[-3]


@register_flop_formula(torch.ops.packattn.attend, get_raw=True)
def _count_forward(*inputs: Any, out_val: Any = None) -> int:
    """Two products: the scores, and the output."""
    arguments = Arguments(*inputs)
    return 2 * _count_scores(arguments) * (arguments.query.shape[-1] + arguments.value.shape[-1])


@register_flop_formula(torch.ops.packattn.attend_backward, get_raw=True)
def _count_backward(*inputs: Any, out_val: Any = None) -> int:
    """Five products: the scores, `dq` and `dk` over the head size, and `dP` and `dv` over the value size."""
    arguments, _ = ATTEND.split_backward_inputs(inputs)
    return 2 * _count_scores(arguments) * (3 * arguments.query.shape[-1] + 2 * arguments.value.shape[-1])
