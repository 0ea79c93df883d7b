"""Each token's *path*: the earlier tokens that it continues, in order. The recurrences run along it.

A causal plan without a window already says this: token `j` is on the path of the tokens in its key span, and a token
whose key span is empty is padding. In an ordinary document the path is the tokens just before, and the kernels need
nothing more. For a tree, or padding inside a document, it is spelt out here, at fixed shapes and with no host sync.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn import _C
from packattn.compat.torch import WRITES, assert_async
from packattn.core import library
from packattn.plan import HEADER_ROWS, SLOT_TOKENS, Plan
from packattn.plan.checks import check_plan
from packattn.plan.verify import Record, with_verified_plan

# What the ops' schemas call `Paths.runs_before` and `Paths.runs`.
_RUN_TABLES = ("chunks_before", "chunks")


class Links(NamedTuple):
    """The rows of `Paths.links`. A token's *rank* is its place when a row is sorted by depth, then by position.

    In that order, the tokens that continue a token by any one number of steps are neighbours.
    """

    previous: Tensor
    """By token: the one before it on its path, or -1."""
    rank: Tensor
    """By token."""
    token: Tensor
    """By rank."""
    first_child: Tensor
    """By rank: the rank at which its children start, which is where those of the rank before it end."""


class Runs(NamedTuple):
    """The columns of `Paths.runs`. A *run* is tokens of a tree with no branch between them.

    A run that others continue is a *fork*. Each of the last two is -1 where there is no such thing.
    """

    begin: Tensor
    end: Tensor
    fork: Tensor
    """Its number among the forks."""
    resumes: Tensor
    """The fork that it continues."""


class Paths(NamedTuple):
    """What the convolution and linear attention run on. It depends on the plan alone, so every layer can share it."""

    plan: Plan
    links: Tensor | None = None
    """`[B, 4, T + 1]` int32, as `Links` describes, if the plan has cuts."""
    runs_before: Tensor | None = None
    """`[T + 1]` int32, for trees: how many runs start before each token."""
    runs: Tensor | None = None
    """int32 rows, for trees, as `Runs` describes. Those past the last run are empty."""


def plan_paths(plan: Plan) -> Paths:
    """The paths of a plan of causal self-attention with no window. Tokens that no query sees are padding."""
    if plan.queries.shape != plan.keys.shape:
        raise ValueError("packattn: a convolution or linear attention needs a plan whose queries are its keys")
    if plan.cuts == "branches":
        return Paths(plan, *torch.ops.packattn.plan_branches.default(*plan))
    return Paths(plan, torch.ops.packattn.plan_links.default(*plan)) if plan.cuts else Paths(plan)


def with_verified_paths(record: Record, segments: Tensor | None = None) -> Record:
    """A record that has a `Plan`'s fields and some of its `Paths`' tables, with values that the kernels can trust.

    Tables are sealed as plans are. They follow from the plan, so those whose seal is broken are simply found again.
    If each token's segment is given, a run ends with each segment too.
    """
    record = with_verified_plan(record)
    plan = Plan(record.queries, record.keys, record.slots, record.cuts)
    names = ("links",) if "links" in record._fields else _RUN_TABLES
    if not plan.cuts or (names == _RUN_TABLES and plan.cuts != "branches"):
        return record._replace(**dict.fromkeys(names))
    if segments is None and all(_is_sealed(getattr(record, name), name, plan.keys) for name in names):
        return record
    links = _plan_links(*plan)
    tables = _find_runs(plan, links, segments) if names == _RUN_TABLES else (links,)
    return record._replace(**dict(zip(names, tables, strict=True)))


def _seal(table: Tensor, name: str, keys: Tensor) -> Tensor:
    table.packattn_seal = keys, name, _C.fingerprint(WRITES, table, keys)  # type: ignore[attr-defined]
    return table


def _is_sealed(table: Tensor | None, name: str, keys: Tensor) -> bool:
    its_keys, *rest = getattr(table, "packattn_seal", [None])
    return table is not None and its_keys is keys and rest == [name, _C.fingerprint(WRITES, table, keys)]


def most_forks(runs: int, tokens: int, by_segment: bool) -> int:
    """A fork has at least two children, unless runs end with each segment."""
    return min(runs, tokens) // (1 if by_segment else 2)


def find_links(keys: Tensor) -> Tensor:
    tokens = keys.shape[1]
    numbers = torch.arange(tokens + 1, device=keys.device).repeat(len(keys), 1)
    positions, until = numbers[:, :-1], _until(keys)
    real = (until > 0).long()
    closed = torch.zeros_like(numbers).scatter_add_(1, until, real)[:, :-1]
    # Padding sorts last.
    depths = torch.where(until > 0, (real - closed).cumsum(1) - 1, tokens)
    codes, by_rank = (depths * tokens + positions).sort()
    # A token's parent is the last token before it that lies one step less deep.
    parent_ranks = torch.where(codes < tokens * tokens, torch.searchsorted(codes, codes - tokens) - 1, tokens)
    parents = pad(by_rank, (1, 1), value=-1).gather(1, parent_ranks + 1)
    ranks = torch.empty_like(by_rank).scatter_(1, by_rank, positions)
    by_token = pad(torch.stack([parents.gather(1, ranks), ranks, by_rank], 1), (0, 1), value=-1)
    return torch.cat([by_token, torch.searchsorted(parent_ranks, numbers)[:, None]], 1).int()


def _find_runs(plan: Plan, links: Tensor, segments: Tensor | None) -> tuple[Tensor, Tensor]:
    until, room = pad(_until(plan.keys)[0], (0, 1)), _most_runs(plan.keys, plan.slots)
    # Tokens that end together have no branch between them.
    starts = until != until.roll(1)
    if segments is not None:
        starts[1:-1] |= segments.diff() != 0
    begun = ((until > 0) & starts).cumsum(0)[:-1]
    before, numbers = pad(begun, (1, 0)), torch.arange(room, device=until.device)
    begin, next_begin = (torch.searchsorted(begun, numbers + step) for step in (1, 2))
    end = torch.minimum(next_begin, until[begin])
    fork = _number(end < until[begin])
    parent = (before[Links(*links[0]).previous[begin] + 1] - 1).clamp_(max=room)
    runs = torch.stack(Runs(begin, end, fork, pad(fork, (0, 1), value=-1)[parent]), 1).int()

    # A window would end each token's span at a place of its own, which looks like more branches than there are.
    fits = (before[-1] <= room) & (fork < most_forks(room, len(begun), segments is not None)).all()
    assert_async(fits, "packattn: a convolution or linear attention needs a plan with no window")
    return before.int(), runs


def _until(keys: Tensor) -> Tensor:
    """For each token, the first later one that does not continue it. 0 for padding."""
    begin, end = keys.unbind(2)
    return torch.maximum(end, torch.arange(1, keys.shape[1] + 1, device=keys.device)).masked_fill_(begin >= end, 0)


def _number(flags: Tensor) -> Tensor:
    return flags.cumsum(0) * flags - 1


def _most_runs(keys: Tensor, slots: Tensor) -> int:
    """For one row of trees. Its slots tell a bound on its segments."""
    if keys.shape[0] != 1:
        raise ValueError(f"packattn: a plan whose cuts are branches must have one row, got {keys.shape[0]}")
    return slots.shape[0] - HEADER_ROWS - 2 * keys.shape[1] // SLOT_TOKENS


def _verified(*parts: Any) -> Plan:
    plan = Plan(*parts)
    rows, tokens = plan.keys.shape[:2]
    check_plan(plan, rows, tokens, tokens, plan.keys.device)
    return with_verified_plan(plan)


def _plan_links(*parts: Any) -> Tensor:
    keys = _verified(*parts).keys
    return _seal(find_links(keys), "links", keys)


def _plan_links_fake(queries: Tensor, keys: Tensor, slots: Tensor, cuts: str) -> Tensor:
    return keys.new_empty(keys.shape[0], len(Links._fields), keys.shape[1] + 1)


def _plan_branches(*parts: Any) -> tuple[Tensor, Tensor, Tensor]:
    plan = _verified(*parts)
    links = _plan_links(*plan)
    tables = _find_runs(plan, links, None)
    return links, _seal(tables[0], _RUN_TABLES[0], plan.keys), _seal(tables[1], _RUN_TABLES[1], plan.keys)


def _plan_branches_fake(queries: Tensor, keys: Tensor, slots: Tensor, cuts: str) -> tuple[Tensor, Tensor, Tensor]:
    runs = keys.new_empty(_most_runs(keys, slots), len(Runs._fields))
    return _plan_links_fake(queries, keys, slots, cuts), keys.new_empty(keys.shape[1] + 1), runs


_PLAN = "Tensor queries, Tensor keys, Tensor slots, str cuts"
library.define(f"plan_links({_PLAN}) -> Tensor", _plan_links, _plan_links_fake)
library.define(
    f"plan_branches({_PLAN}) -> (Tensor links, Tensor chunks_before, Tensor chunks)",
    _plan_branches,
    _plan_branches_fake,
)
