"""The convolution and linear attention over a pack that is split along its tokens, by attention's own exchange.

Their channels and heads are independent. So each rank takes every token of some of them, along the whole pack's paths.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from packattn.distributed.ulysses import Deal, to_heads, to_tokens
from packattn.linear import api


def convolve(
    group: "dist.ProcessGroup", x: Tensor, weight: Tensor, paths: api.Paths, bias: Tensor | None, *options: Any
) -> Tensor:
    """`api.convolve` on this rank's `[B, t, C]`. The weights' gradients are this rank's share of a sum."""
    deal, rank = Deal.best(group.size(), len(weight), len(weight)), group.rank()
    (own,) = to_heads([deal.deal_queries(x[..., None])], group)
    bias = None if bias is None else deal.deal_queries(bias[:, None])[rank, :, 0]
    out = api.convolve(own[..., 0], deal.deal_queries(weight)[rank], paths, bias, *options)
    return to_tokens(out[..., None], deal, group)[..., 0]


def recur(
    group: "dist.ProcessGroup",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    paths: api.Paths,
    beta: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`api.recur` on this rank's `[B, t, ...]`. Several heads of values may share a head of queries and keys."""
    deal = Deal.best(group.size(), value.shape[2], key.shape[2])
    gates = [log_decay, *([] if beta is None else [beta])]
    dealt = [deal.deal_keys(query), deal.deal_keys(key), deal.deal_queries(value)]
    dealt += [deal.deal_queries(gate.reshape(*gate.shape[:3], -1)) for gate in gates]
    query, key, value, *received = to_heads(dealt, group)
    log_decay, *rest = (new if old.dim() == 4 else new[..., 0] for new, old in zip(received, gates, strict=True))
    beta = rest[0] if rest else None
    return to_tokens(api.recur(query, key, value, log_decay, paths, beta, **options), deal, group)
