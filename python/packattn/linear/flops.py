"""Tells `torch.utils.flop_counter.FlopCounterMode` what the two ops cost, token by token and padding included."""

from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from packattn.core.operator import Operator
from packattn.linear.arguments import Convolution, Recurrence, StatefulRecurrence
from packattn.linear.ops import CONVOLVE, RECUR, RECUR_WITH_STATES


def _count_convolution(arguments: Convolution) -> int:
    return 2 * arguments.x.numel() * arguments.weight.shape[1]


def _count_recurrence(arguments: Recurrence | StatefulRecurrence) -> int:
    """The state meets the query and the written key, and under the delta rule the key once more."""
    return 2 * arguments.value.numel() * arguments.key.shape[-1] * (2 if arguments.beta is None else 3)


def _register(operator: Operator, record: Any, count: Callable[[Any], int]) -> None:
    """Each product of a forward has two in its backward."""
    register_flop_formula(operator.op.overloadpacket, get_raw=True)(lambda *inputs, out_val: count(record(*inputs)))
    register_flop_formula(operator.backward_op.overloadpacket, get_raw=True)(
        lambda *inputs, out_val: 2 * count(operator.split_backward_inputs(inputs)[0])
    )


_register(CONVOLVE, Convolution, _count_convolution)
_register(RECUR, Recurrence, _count_recurrence)
_register(RECUR_WITH_STATES, StatefulRecurrence, _count_recurrence)
