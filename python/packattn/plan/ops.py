"""The ops `plan`, `plan_tree` and `plan_intervals`, and the functions that return their results as a `Plan`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from packattn import _C
from packattn.core import library
from packattn.core.checks import is_dtensor
from packattn.core.replay import replayed
from packattn.plan import checks, intervals, offsets, trees
from packattn.plan.format import Plan, empty_intervals_plan, empty_plan
from packattn.plan.upload import upload
from packattn.plan.verify import prepare_to_verify, seal

Parts = tuple[Tensor, Tensor, Tensor]


def plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> Plan:
    """Plan the mask in which query `i` sees key `j` when `first[i] <= j < last[i]` and `i < until[j]`.

    `first` and `last` are `[B, Tq]`, and `until` is `[B, Tk]`. Without `until`, the intervals of a document must not
    be empty, and neither of their ends may fall from one query to the next.
    """
    queries, keys, slots = torch.ops.packattn.plan_intervals.default(first, last, until, key_tokens)
    return Plan(queries, keys, slots, "" if until is None else "holes")


def plan_tree(cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device) -> Plan:
    """Plan one row of prefix trees. A token sees itself and `window` tokens up its path, or all if that is -1."""
    cu_seqlens, parents = upload("cu_seqlens", cu_seqlens, tokens, device), upload("parents", parents, tokens, device)
    queries, keys, slots = torch.ops.packattn.plan_tree.default(cu_seqlens, parents, tokens, window, device)
    return Plan(queries, keys, slots, "branches")


def plan_pack(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    parents: Tensor | None,
    tokens: tuple[int, int],
    causal: bool,
    window_size: Sequence[int],
    device: torch.device,
    plain: bool = False,
) -> Plan:
    """Plan a pack of so many query and key tokens from `varlen_attention`'s arguments.

    A composite op says whether its call is `plain`, and the planner is then called without the dispatcher.
    """
    checks.check_window(window_size)
    if not plain:
        cu_seqlens = upload("cu_seqlens", _whole(cu_seqlens), tokens[0], device)
        cu_seqlens_k = upload("cu_seqlens_k", _whole(cu_seqlens_k), tokens[1], device)
        parents = upload("parents", _whole(parents), tokens[0], device)
    if parents is None:
        make = _plan if plain else torch.ops.packattn.plan.default
        window = (window_size[0], 0) if causal else window_size
        queries, keys, slots = make(cu_seqlens, cu_seqlens_k, *tokens, window, device)
        return Plan(queries, keys, slots, "")
    checks.check_tree_options(tokens, cu_seqlens_k, causal)
    make_tree = _plan_tree if plain else torch.ops.packattn.plan_tree.default
    queries, keys, slots = make_tree(cu_seqlens, parents, tokens[0], window_size[0], device)
    return Plan(queries, keys, slots, "branches")


def _whole(indices: Any) -> Any:
    """Every rank plans the whole pack."""
    return indices.full_tensor() if is_dtensor(indices) else indices


@replayed
def _plan(*arguments: Any) -> Parts:
    parts = offsets.plan_offsets(*arguments)
    seal(*parts, "", is_new=True)
    return parts


def _plan_fake(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    query_tokens: int,
    key_tokens: int,
    window_size: Sequence[int],
    device: torch.device,
) -> Parts:
    checks.check_offsets(cu_seqlens, cu_seqlens_k, (query_tokens, key_tokens), device)
    checks.check_window(window_size)
    return empty_plan(cu_seqlens.shape[0] - 1, query_tokens, key_tokens, device)


@replayed
def _plan_tree(*arguments: Any) -> Parts:
    parts = trees.plan_tree(*arguments)
    seal(*parts, "branches", is_new=True)
    return parts


def _plan_tree_fake(cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device) -> Parts:
    checks.check_tree(cu_seqlens, parents, tokens, window, device)
    return empty_plan(parents.shape[0], tokens, tokens, device)


def _plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> Parts:
    checks.check_intervals(first, last, until, key_tokens)
    _C.check_storage(("first", "last", "until"), (first, last, until))
    parts = intervals.plan_intervals(first, last, until, key_tokens)
    seal(*parts, "" if until is None else "holes")
    return parts


def _plan_intervals_fake(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> Parts:
    checks.check_intervals(first, last, until, key_tokens)
    return empty_intervals_plan(first, key_tokens)


def _on_exact_device(function: Callable[..., Parts]) -> Callable[..., Parts]:
    """The last argument is a device, and "cuda" or "cpu:0" is not equal to that of a tensor which is made there."""
    return lambda *inputs: function(*inputs[:-1], torch.empty(0, device=inputs[-1]).device)


def _handing_out(planner: Callable[..., Parts]) -> Callable[..., Parts]:
    def plan(*inputs: Any) -> Parts:
        parts = planner(*inputs)
        prepare_to_verify(*parts)
        return parts

    return plan


_RESULTS = "(Tensor queries, Tensor keys, Tensor slots)"
library.define(
    "plan(Tensor cu_seqlens, Tensor? cu_seqlens_k, SymInt query_tokens, SymInt key_tokens, SymInt[] window_size, "
    f"Device device) -> {_RESULTS}",
    _handing_out(_on_exact_device(_plan)),
    _on_exact_device(_plan_fake),
)
library.define(
    f"plan_tree(Tensor cu_seqlens, Tensor parents, SymInt tokens, SymInt window, Device device) -> {_RESULTS}",
    _handing_out(_on_exact_device(_plan_tree)),
    _on_exact_device(_plan_tree_fake),
)
library.define(
    f"plan_intervals(Tensor first, Tensor last, Tensor? until, SymInt key_tokens) -> {_RESULTS}",
    _handing_out(_plan_intervals),
    _plan_intervals_fake,
)
