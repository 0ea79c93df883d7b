"""Attention in plain PyTorch, one document at a time. It serves fp64, and devices that have no kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor

from packattn.attention.arguments import Arguments, Gradients, Upstream, lse_dtype
from packattn.plan.format import read_documents

# Queries are taken this many at a time, which keeps memory linear in a document's length.
BLOCK = 512


class Block:
    """Some queries of one document, with its keys. Tensors are `[Hkv, group, tokens, size]`."""

    def __init__(self, arguments: Arguments, batch: int, queries: slice, keys: slice, shift: int) -> None:
        """`shift` takes a query's position to that of the key with which it is aligned."""
        self.arguments, self.batch, self.queries, self.keys = arguments, batch, queries, keys
        self.shift = shift
        self.dtype = lse_dtype(arguments.query)
        device = arguments.query.device
        self.rows = torch.arange(queries.start, queries.stop, device=device)[:, None]
        self.columns = torch.arange(keys.start, keys.stop, device=device)
        first, last = arguments.queries[batch, queries, :, None].unbind(1)
        seen_from, seen_to = arguments.keys[batch, keys].unbind(1)
        self.hidden = (self.columns < first) | (self.columns >= last) | (self.rows >= seen_to)
        self.blind = self.hidden.all(1, keepdim=True)
        unseen = (seen_from >= seen_to)[:, None]
        self.query = self.tile(arguments.query, queries).to(self.dtype).masked_fill(self.blind, 0)
        self.key = self.tile(arguments.key, keys).to(self.dtype).masked_fill(unseen, 0)
        self.value = self.tile(arguments.value, keys).to(self.dtype).masked_fill(unseen, 0)

    def tile(self, tensor: Tensor, tokens: slice) -> Tensor:
        """A view of some tokens of a `[B, T, H, D]` or `[T, H, D]` tensor."""
        row = tensor[self.batch] if tensor.dim() == 4 else tensor
        return row[tokens].transpose(0, 1).unflatten(0, (self.arguments.key.shape[-2], -1))

    def row_values(self, tensor: Tensor) -> Tensor:
        """A view of the queries' part of a tensor shaped like `lse`."""
        return self.tile(tensor.mT[..., None], self.queries)

    def scores(self) -> Tensor:
        scores, softcap = self.query @ self.key.mT * self.arguments.score_scale, self.arguments.softcap
        return torch.tanh(scores / softcap) * softcap if softcap else scores

    def softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The keys' probabilities after ALiBi, and the rows' lse. The sink is one more column, -inf if absent."""
        sinks, shape = self.arguments.sinks, (*scores.shape[:3], 1)
        sink = scores.new_full(shape, -torch.inf) if sinks is None else sinks.view(*shape[:2], 1, 1).expand(shape)
        if self.arguments.alibi_slopes is not None:
            scores = (
                scores - self.row_values(self.arguments.alibi_slopes) * (self.rows + self.shift - self.columns).abs()
            )
        logits = torch.cat([scores.masked_fill(self.hidden, -torch.inf), sink], 3)
        return logits.softmax(3)[..., :-1].masked_fill(self.hidden, 0), logits.logsumexp(3, keepdim=True)

    def dropout(self, weights: Tensor) -> Tensor:
        """Drop the same weights as the kernels do: docs/design.md defines the hash."""
        seed, chance = self.arguments.seed, self.arguments.dropout_p
        if seed is None:
            return weights
        count = self.arguments.query.shape[-2]
        heads = torch.arange(count, device=seed.device).view(*weights.shape[:2], 1, 1) + self.batch * count
        bits = _mix(_mix(_mix(seed + heads) + self.rows) ^ _mix((seed >> 32) + self.columns))
        return weights.masked_fill(bits >> 8 < int(chance * 2**24), 0) / (1 - chance)


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    bits = bits & 0xFFFFFFFF
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return bits ^ bits >> 16


def _blocks(arguments: Arguments) -> Iterator[Block]:
    with torch.autocast(arguments.query.device.type, enabled=False):
        for batch, queries, keys in read_documents(arguments.slots):
            for start in range(queries.start, queries.stop, BLOCK):
                yield Block(
                    arguments, batch, slice(start, min(start + BLOCK, queries.stop)), keys, keys.stop - queries.stop
                )


def forward(arguments: Arguments, out: Tensor, lse: Tensor) -> None:
    for block in _blocks(arguments):
        weights, row_lse = block.softmax(block.scores())
        block.tile(out, block.queries).copy_((block.dropout(weights) @ block.value).masked_fill(block.blind, 0))
        block.row_values(lse).copy_(row_lse)


def backward(arguments: Arguments, upstream: Upstream, gradients: Gradients) -> None:
    dtype = upstream.lse.dtype
    grad_key, grad_value = (torch.zeros_like(gradient, dtype=dtype) for gradient in (gradients.key, gradients.value))
    for block in _blocks(arguments):
        scores = block.scores()
        weights, _ = block.softmax(scores)
        grad_out = block.tile(upstream.grad_out, block.queries).to(dtype).masked_fill(block.blind, 0)
        grad_weights = block.dropout(grad_out @ block.value.mT)
        delta = (weights * grad_weights).sum(3, keepdim=True).masked_fill(block.blind, 0)
        if upstream.grad_lse is not None:
            delta -= block.row_values(upstream.grad_lse)
        grad_scores = weights * (grad_weights - delta) * arguments.score_scale
        if arguments.softcap:
            grad_scores *= 1 - (scores / arguments.softcap) ** 2
        grad_scores.masked_fill_(block.hidden, 0)
        block.row_values(gradients.delta).copy_(delta)
        block.tile(gradients.query, block.queries).copy_((grad_scores @ block.key).masked_fill(block.blind, 0))
        block.tile(grad_key, block.keys).add_((grad_scores.mT @ block.query).sum(1, keepdim=True))
        block.tile(grad_value, block.keys).add_((block.dropout(weights).mT @ grad_out).sum(1, keepdim=True))
    gradients.key.copy_(grad_key)
    gradients.value.copy_(grad_value)
