"""Attention over a pack that is split across ranks along its tokens (Ulysses).

One all-to-all gives each rank every token of some of the heads, and a second returns every head of its own tokens.
In between the documents are whole, so it does not matter where they cross from one rank to the next.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from packattn.attention import checks
from packattn.attention.arguments import make_arguments, slopes_by_query, with_autocast_and_seed
from packattn.core.checks import check_constants, is_dtensor
from packattn.plan import Plan, plan_pack

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"


def process_group(group: Group) -> "dist.ProcessGroup":
    if not dist.is_available() or dist.group.WORLD is None:
        raise RuntimeError("packattn: group needs torch.distributed. Call init_process_group or init_device_mesh first")
    if group is None:
        return dist.group.WORLD
    if isinstance(group, dist.ProcessGroup):
        return group
    if not isinstance(group, dist.DeviceMesh) or group.ndim != 1:
        raise TypeError(
            "packattn: group must be a process group of this rank, a 1-D device mesh, or None for all ranks"
        )
    return group.get_group()


def split_tokens(tensor: Tensor, group: Group = None, dim: int = 0, fill: float = 0) -> Tensor:
    """This rank's run of the tokens along `dim`. All runs are as long: `fill` pads the end of the pack."""
    group = process_group(group)
    tokens = tensor.shape[dim]
    length = (tokens + group.size() - 1) // group.size()
    begin = min(group.rank() * length, tokens)
    held = min(length, tokens - begin)
    widths = [0, 0] * (tensor.dim() - 1 - dim % tensor.dim()) + [0, length - held]
    return pad(tensor.narrow(dim, begin, held), widths, value=fill).contiguous()


def gather_tokens(tensor: Tensor, tokens: int, group: Group = None, dim: int = 0) -> Tensor:
    """The inverse of `split_tokens`: every rank gets all `tokens` of the pack. Their gradients are summed."""
    group = process_group(group)
    length = tensor.shape[dim]
    if (tokens + group.size() - 1) // group.size() != length:
        raise ValueError(f"packattn: tokens={tokens} does not split into {group.size()} runs of {length} along dim")
    from packattn.compat.distributed import all_gather

    return all_gather(tensor.movedim(dim, 0), group)[:tokens].movedim(0, dim)


class Deal(NamedTuple):
    """How heads are dealt to ranks. Each key head is copied, and its query heads are shared out among the copies.

    With 4 ranks, 6 query heads and 2 key heads, each key head has 2 copies, and each copy 2 query heads. Where the
    numbers do not divide, heads of zeros fill the gaps: here, one for each key head.
    """

    ranks: int
    key_heads: int
    group_heads: int
    """Query heads to a key head."""
    copies: int

    @staticmethod
    def best(ranks: int, heads: int, key_heads: int) -> "Deal":
        """The deal that gives a rank the fewest query heads, and among those the one with the fewest copies."""
        best = Deal(ranks, key_heads, heads // key_heads, 1)
        for copies in range(2, ranks + 1):
            deal = Deal(ranks, key_heads, best.group_heads, copies)
            if deal.keys_a_rank() * deal.queries_a_copy() < best.keys_a_rank() * best.queries_a_copy():
                best = deal
        return best

    def keys_a_rank(self) -> int:
        return (self.key_heads * self.copies + self.ranks - 1) // self.ranks

    def queries_a_copy(self) -> int:
        return (self.group_heads + self.copies - 1) // self.copies

    def deal_keys(self, tensor: Tensor) -> Tensor:
        """`[..., Hkv, D]` becomes `[..., ranks, a rank's heads, D]`."""
        if self.copies > 1:
            tensor = tensor.unsqueeze(-2).expand(*tensor.shape[:-1], self.copies, -1).flatten(-3, -2)
        return _resize_heads(tensor, self.ranks * self.keys_a_rank()).unflatten(-2, (self.ranks, -1))

    def deal_queries(self, tensor: Tensor) -> Tensor:
        """`[..., H, D]` becomes `[..., ranks, a rank's heads, D]`."""
        share = self.queries_a_copy()
        tensor = _resize_groups(tensor, self.key_heads, self.copies * share)
        return _resize_heads(tensor, self.ranks * self.keys_a_rank() * share).unflatten(-2, (self.ranks, -1))

    def collect_queries(self, tensor: Tensor) -> Tensor:
        """The inverse of `deal_queries`."""
        tensor = _resize_heads(tensor.flatten(-3, -2), self.key_heads * self.copies * self.queries_a_copy())
        return _resize_groups(tensor, self.key_heads, self.group_heads).contiguous()


def _resize_heads(tensor: Tensor, heads: int) -> Tensor:
    """Add heads of zeros at the end, or drop the last."""
    return tensor if tensor.shape[-2] == heads else pad(tensor, (0, 0, 0, heads - tensor.shape[-2]))


def _resize_groups(tensor: Tensor, groups: int, heads: int) -> Tensor:
    if tensor.shape[-2] == groups * heads:
        return tensor
    return _resize_heads(tensor.unflatten(-2, (groups, -1)), heads).flatten(-3, -2)


def _all_to_all(tensor: Tensor, group: "dist.ProcessGroup") -> Tensor:
    from packattn.compat.distributed import all_to_all

    return all_to_all(tensor, group)


def to_heads(dealt: Sequence[Tensor], group: "dist.ProcessGroup") -> list[Tensor]:
    """Each `[B, t, ranks, h, D]` becomes `[B, ranks * t, h, D]`: views of one message, which the kernels read as is."""
    if len({tensor.dtype for tensor in dealt}) > 1:  # A message has one dtype.
        runs = [list(run) for _, run in itertools.groupby(dealt, lambda tensor: tensor.dtype)]
        return [tensor for run in runs for tensor in to_heads(run, group)]
    parts = [tensor.flatten(3).transpose(0, 2) for tensor in dealt]
    received = _all_to_all(torch.cat(parts, 3), group).flatten(0, 1).transpose(0, 1)
    parts = list(received.split([part.shape[3] for part in parts], 2))
    return [part.unflatten(2, tensor.shape[3:]) for part, tensor in zip(parts, dealt, strict=True)]


def to_tokens(tensor: Tensor, deal: Deal, group: "dist.ProcessGroup") -> Tensor:
    """`[B, ranks * t, h, D]` becomes `[B, t, H, D]`."""
    message = tensor.transpose(0, 1).unflatten(0, (deal.ranks, tensor.shape[1] // deal.ranks))
    return deal.collect_queries(_all_to_all(message, group).transpose(0, 2))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Plan,
    group: "dist.ProcessGroup",
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    dropout_p: float,
    return_lse: bool = False,
    alibi_slopes: Tensor | None = None,
) -> list[Tensor]:
    """`api.attend` on this rank's tokens, under the whole pack's plan. Returns the output, and `lse` if asked.

    `alibi_slopes` is `[H, Tq]`, for all of the pack's queries.
    """
    for name, tensor in (
        ("query", query),
        ("key", key),
        ("value", value),
        ("sinks", sinks),
        ("alibi_slopes", alibi_slopes),
    ):
        if is_dtensor(tensor):
            raise TypeError(f"packattn: {name} must be a plain tensor in a split pack. varlen_attention takes DTensors")
    check_constants(scale=scale, softcap=softcap, dropout_p=dropout_p)
    arguments = make_arguments(query, key, value, plan, sinks=sinks, scale=scale, softcap=softcap, dropout_p=dropout_p)
    arguments = with_autocast_and_seed(arguments)
    checks.check_without_plan(arguments)
    query, key, value, seed = arguments.query, arguments.key, arguments.value, arguments.seed
    deal = Deal.best(group.size(), query.shape[2], key.shape[2])
    dealt = [deal.deal_queries(query), deal.deal_keys(key), deal.deal_keys(value)]
    if query.shape[1] == key.shape[1]:
        query, key, value = to_heads(dealt, group)
    else:
        query, key, value = to_heads(dealt[:1], group) + to_heads(dealt[1:], group)
    if sinks is not None:
        sinks = deal.deal_queries(sinks[:, None])[group.rank(), :, 0]
    if alibi_slopes is not None:
        alibi_slopes = deal.deal_queries(alibi_slopes)[group.rank()].expand(query.shape[0], -1, -1)
    if seed is not None:
        # Dropout adds a head's index to the seed, and each rank counts its own heads from 0.
        seed = seed + group.rank() * query.shape[0] * query.shape[2]
    arguments = arguments._replace(query=query, key=key, value=value, sinks=sinks, seed=seed, alibi_slopes=alibi_slopes)
    out, lse = torch.ops.packattn.attend.default(*arguments)
    results = [to_tokens(out, deal, group)]
    if return_lse:
        results.append(to_tokens(lse.mT[..., None], deal, group)[..., 0].mT.contiguous())
    return results


def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    parents: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    group: Group = None,
    alibi_slopes: Tensor | None = None,
) -> Any:
    """`varlen_attention` over a pack of which each rank of `group` holds an equal run of tokens, in rank order.

    `query`, `key`, `value` and the results hold this rank's tokens, as `split_tokens` cuts them. Every other argument
    describes the whole pack, and is the same on every rank. The gradient of `sinks` is this rank's share of a sum, like
    that of any other parameter. Any numbers of heads will do.
    """
    group = process_group(group)
    checks.check_packed(query, key, value)
    tokens = query.shape[0] * group.size(), key.shape[0] * group.size()
    plan = plan_pack(cu_seqlens, cu_seqlens_k, parents, tokens, causal, window_size, query.device)
    if alibi_slopes is not None:
        alibi_slopes = slopes_by_query(alibi_slopes, query, cu_seqlens, tokens[0])
    results = attend(
        query[None], key[None], value[None], plan, group, scale, softcap, sinks, dropout_p, return_lse, alibi_slopes
    )
    return (results[0].squeeze(0), results[1].squeeze(0)) if return_lse else results[0].squeeze(0)
