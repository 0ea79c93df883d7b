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

# Linear attention's GPU kernels take this many tokens, a power of two, in one step.
CHUNK_TOKENS = 32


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


class Chunks(NamedTuple):
    """The columns of `Paths.chunks`. A chunk is up to `CHUNK_TOKENS` tokens, and ends wherever its tree branches.

    A chunk that has several children is a *fork*. Each number below is -1 where there is no such thing.
    """

    begin: Tensor
    end: Tensor
    source: Tensor
    """The number of the state that it starts from."""
    target: Tensor
    """The number of the state that it leaves, if anything continues it."""
    fork: Tensor
    """Its number among the forks."""
    resumes: Tensor
    """The fork that it continues, unless that is the chunk just before it."""


class Paths(NamedTuple):
    """What the convolution and linear attention run on. It depends on the plan alone, so every layer can share it."""

    plan: Plan
    links: Tensor | None = None
    """`[B, 4, T + 1]` int32, as `Links` describes, if the plan has cuts."""
    chunks_before: Tensor | None = None
    """`[T + 1]` int32, for trees: how many chunks start before each token."""
    chunks: Tensor | None = None
    """int32 rows, for trees, as `Chunks` describes. Those past the last chunk are empty."""


def plan_paths(plan: Plan) -> Paths:
    """The paths of a plan of causal self-attention with no window. Tokens that no query sees are padding."""
    if plan.queries.shape != plan.keys.shape:
        raise ValueError("packattn: a convolution or linear attention needs a plan whose queries are its keys")
    if plan.cuts == "branches":
        return Paths(plan, *torch.ops.packattn.plan_branches.default(*plan))
    return Paths(plan, torch.ops.packattn.plan_links.default(*plan)) if plan.cuts else Paths(plan)


def with_verified_paths(record: Record) -> Record:
    """A record that has a `Plan`'s fields and some of `Paths`', with values that the kernels can trust.

    Tables are sealed as plans are. They follow from the plan, so those whose seal is broken are simply found again.
    """
    record = with_verified_plan(record)
    plan = Plan(record.queries, record.keys, record.slots, record.cuts)
    names = ("links",) if "links" in record._fields else ("chunks_before", "chunks")
    if not plan.cuts or ("chunks" in names and plan.cuts != "branches"):
        return record._replace(**dict.fromkeys(names))
    if all(_is_sealed(getattr(record, name), name, plan.keys) for name in names):
        return record
    paths = Paths(plan, *_plan_branches(*plan)) if "chunks" in names else Paths(plan, _plan_links(*plan))
    return record._replace(**{name: getattr(paths, name) for name in names})


def _seal(table: Tensor, name: str, keys: Tensor) -> Tensor:
    table.packattn_seal = keys, name, _C.fingerprint(WRITES, table, keys)  # type: ignore[attr-defined]
    return table


def _is_sealed(table: Tensor | None, name: str, keys: Tensor) -> bool:
    its_keys, *rest = getattr(table, "packattn_seal", [None])
    return table is not None and its_keys is keys and rest == [name, _C.fingerprint(WRITES, table, keys)]


def most_forks(chunks: Tensor | None, tokens: int) -> int:
    """A fork has at least two children, and each of them starts a segment that has tokens."""
    return 0 if chunks is None else min(len(chunks) - tokens // CHUNK_TOKENS, tokens) // 2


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


def _find_chunks(keys: Tensor, links: Tensor, room: int) -> tuple[Tensor, Tensor]:
    until = pad(_until(keys)[0], (0, 1))
    positions, numbers = (torch.arange(count, device=keys.device) for count in (len(until), room))
    # Tokens that end together have no branch between them.
    unbranched_since = (positions * (until != until.roll(1))).cummax(0).values
    places = (positions - unbranched_since) % positions.new_full((), CHUNK_TOKENS)
    begun = ((until > 0) & (places == 0)).cumsum(0)[:-1]
    before = pad(begun, (1, 0))
    begin, next_begin = (torch.searchsorted(begun, numbers + step) for step in (1, 2))
    own_until = until[begin]
    end = torch.minimum(next_begin, own_until)
    continued = end < own_until
    target, fork = _number(continued), _number(continued & (until[end] != own_until))
    parent = (before[Links(*links[0]).previous[begin] + 1] - 1).clamp_(max=room)
    source, resumes = pad(target, (0, 1), value=-1)[parent], pad(fork, (0, 1), value=-1)[parent]
    resumes.masked_fill_(parent == numbers - 1, -1)
    chunks = torch.stack(Chunks(begin, end, source, target, fork, resumes), 1).int()

    # A window would end each token's span at a place of its own, which looks like more branches than there are.
    forks = most_forks(chunks, len(begun))
    fits = (before[-1] <= room) & (fork < forks).all() & (target < len(begun) // CHUNK_TOKENS + forks).all()
    assert_async(fits, "packattn: a convolution or linear attention needs a plan with no window")
    return before.int(), chunks


def _until(keys: Tensor) -> Tensor:
    """For each token, the first later one that does not continue it. 0 for padding."""
    begin, end = keys.unbind(2)
    return torch.maximum(end, torch.arange(1, keys.shape[1] + 1, device=keys.device)).masked_fill_(begin >= end, 0)


def _number(flags: Tensor) -> Tensor:
    return flags.cumsum(0) * flags - 1


def _most_chunks(keys: Tensor, slots: Tensor) -> int:
    """For one row of trees. Its slots tell a bound on its segments, each of which may end a chunk early."""
    if keys.shape[0] != 1:
        raise ValueError(f"packattn: a plan whose cuts are branches must have one row, got {keys.shape[0]}")
    tokens = keys.shape[1]
    return slots.shape[0] - HEADER_ROWS - 2 * tokens // SLOT_TOKENS + tokens // CHUNK_TOKENS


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
    _, keys, slots, _ = plan = _verified(*parts)
    links = _plan_links(*plan)
    before, chunks = _find_chunks(keys, links, _most_chunks(keys, slots))
    return links, _seal(before, "chunks_before", keys), _seal(chunks, "chunks", keys)


def _plan_branches_fake(queries: Tensor, keys: Tensor, slots: Tensor, cuts: str) -> tuple[Tensor, Tensor, Tensor]:
    chunks = keys.new_empty(_most_chunks(keys, slots), len(Chunks._fields))
    return _plan_links_fake(queries, keys, slots, cuts), keys.new_empty(keys.shape[1] + 1), chunks


_PLAN = "Tensor queries, Tensor keys, Tensor slots, str cuts"
library.define(f"plan_links({_PLAN}) -> Tensor", _plan_links, _plan_links_fake)
library.define(
    f"plan_branches({_PLAN}) -> (Tensor links, Tensor chunks_before, Tensor chunks)",
    _plan_branches,
    _plan_branches_fake,
)
