"""Quick ways through `varlen_attention` and `attend` for inference on the CPU, where Python outweighs a short document.

The first call of each signature makes the usual checks and keeps its description. Later ones only allocate their
results and hand over addresses: the compiled module checks the offsets' values and plans in its own memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from packattn import _C, backends, ops
from packattn.backends import cpu, native
from packattn.plan import Cuts
from packattn.problem import Problem, empty_outputs

MAX_SIGNATURES = 256


class Call(NamedTuple):
    run: Callable[[list[int], int, int], None]
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]


_calls: dict[tuple[Any, ...], Call | None] = {}


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    window: Sequence[int],
    scale: float | None,
    softcap: float,
) -> tuple[Tensor, Tensor] | None:
    """The op's results for a plain call with no other arguments, or `None` if it must take the long way."""
    if torch.is_autocast_enabled("cpu") or forward_ad._current_level >= 0:
        return None
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        return None
    shared = cu_seqlens_k is None
    tensors = query, key, value, cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    return _run(_describe_packed, tensors, (shared, *window, scale, softcap))


def attend(*inputs: Any) -> tuple[Tensor, Tensor]:
    """The CPU kernel of the op `attend`."""
    query, key, value, sinks, _, queries, keys, slots, cuts, scale, softcap, dropout_p = inputs
    tensors = query, key, value, queries, keys, slots
    if sinks is None and dropout_p == 0 and (results := _run(_describe_planned, tensors, (cuts, scale, softcap))):
        return results
    return ops.run_forward(ops.make_problem(*inputs))


def _run(
    describe: Callable[..., Call | None], tensors: tuple[Tensor, ...], options: tuple[Any, ...]
) -> tuple[Tensor, Tensor] | None:
    signature, addresses = options, []
    for tensor in tensors:
        signature += tensor.shape, tensor.stride(), tensor.dtype
        addresses.append(tensor.data_ptr())
    try:
        call = _calls[signature]
    except KeyError:
        if len(_calls) >= MAX_SIGNATURES:
            _calls.clear()
        call = _calls[signature] = describe(tensors, *options)
    if call is None:
        return None
    query = tensors[0]
    out, lse = query.new_empty(*call.out_shape), query.new_empty(*call.lse_shape, dtype=torch.float32)
    addresses += out.data_ptr(), lse.data_ptr()
    call.run(addresses, cpu.instruction_set(query.dtype), torch.get_num_threads())
    return out, lse


def _describe_packed(
    tensors: tuple[Tensor, ...], shared: bool, left: int, right: int, scale: float | None, softcap: float
) -> Call | None:
    query, key, value, cu_seqlens, cu_seqlens_k = tensors
    tokens, window = (query.shape[0], key.shape[0]), (left, right)
    plan = ops.plan_offsets(cu_seqlens, None if shared else cu_seqlens_k, *tokens, window, query.device)
    problem = ops.make_problem(query, key, value, None, None, *plan, "", scale, softcap, 0.0, own_plan=True)
    wide = cu_seqlens.dtype == torch.int64, cu_seqlens_k.dtype == torch.int64
    settings = cu_seqlens.shape[0], wide, ops.reach(window), problem.plan.slots.numel()
    return _describe(problem, tensors[3:], lambda planned: _C.PackedForward(planned, *settings))


def _describe_planned(tensors: tuple[Tensor, ...], cuts: Cuts, scale: float | None, softcap: float) -> Call | None:
    query, key, value, queries, keys, slots = tensors
    problem = ops.make_problem(query, key, value, None, None, queries, keys, slots, cuts, scale, softcap, 0.0)
    return _describe(problem, tensors[3:], lambda planned: planned)


def _describe(problem: Problem, indices: tuple[Tensor, ...], wrap: Callable[["_C.PlannedForward"], Any]) -> Call | None:
    """`None` if the kernels cannot read the tensors where they lie."""
    in_place = all(tensor.stride()[-1] == 1 for tensor in problem[:3]) and all(map(Tensor.is_contiguous, indices))
    if not in_place or backends.choose(problem.query) is not cpu:
        return None
    out, lse = empty_outputs(problem.query, problem.value)
    return Call(wrap(_C.PlannedForward(native.describe(problem, out, lse))), tuple(out.shape), tuple(lse.shape))


ops.implement("attend", attend, "CPU")
