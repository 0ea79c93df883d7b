"""A quick way through `varlen_attention` for plain inference on the CPU, where Python outweighs a short document.

The first call of each signature makes the usual checks and keeps its description. Later ones only allocate their
results and hand over addresses: the compiled module checks the offsets' values and plans in its own memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import DispatchKeySet, Tensor
from torch.autograd import forward_ad

from packattn import _C, autograd, backends, ops
from packattn.backends import cpu, native
from packattn.problem import empty_outputs

MAX_SIGNATURES = 256


class Call(NamedTuple):
    run: "_C.PackedForward"
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]


_calls: dict[tuple[Any, ...], Call | None] = {}


def forward(
    keyset: DispatchKeySet,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    window: Sequence[int],
    scale: float | None,
    softcap: float,
) -> tuple[Tensor, Tensor] | None:
    """The op's results for a call with no other arguments, or `None` if it must take the long way."""
    if not autograd.is_plain_on_cpu(keyset) or torch.is_autocast_enabled("cpu") or forward_ad._current_level >= 0:
        return None
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        return None
    dtype = query.dtype
    signature = (
        (query.shape, key.shape, value.shape, cu_seqlens.shape),
        (query.stride(), key.stride(), value.stride(), cu_seqlens.stride()),
        (dtype, key.dtype, value.dtype, cu_seqlens.dtype),
        (*window, scale, softcap),
    )
    try:
        call = _calls[signature]
    except KeyError:
        if len(_calls) >= MAX_SIGNATURES:
            _calls.clear()
        call = _calls[signature] = _describe(query, key, value, cu_seqlens, window, scale, softcap)
    if call is None:
        return None
    out, lse = query.new_empty(*call.out_shape), query.new_empty(*call.lse_shape, dtype=torch.float32)
    addresses = query.data_ptr(), key.data_ptr(), value.data_ptr(), out.data_ptr(), lse.data_ptr()
    call.run(*addresses, cu_seqlens.data_ptr(), cpu.instruction_set(dtype), torch.get_num_threads())
    return out, lse


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    window: Sequence[int],
    scale: float | None,
    softcap: float,
) -> Call | None:
    if backends.choose(query) is not cpu or any(part.stride()[-1:] != (1,) for part in (query, key, value, cu_seqlens)):
        return None
    plan = ops.plan_offsets(cu_seqlens, None, query.shape[0], key.shape[0], window, query.device)
    problem = ops.make_problem(query, key, value, None, None, *plan, "", scale, softcap, 0.0, own_plan=True)
    out, lse = empty_outputs(query, value)
    offsets = cu_seqlens.shape[0], cu_seqlens.dtype == torch.int64
    run = _C.PackedForward(native.describe(problem, out, lse), *offsets, ops.reach(window), problem.plan.slots.numel())
    return Call(run, tuple(out.shape), tuple(lse.shape))
