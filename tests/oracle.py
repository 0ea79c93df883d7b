"""The right answer: fp64 attention on each document alone. It shares no code with packattn's plan or reference.

case = make_case([3, 0, 130], dtype=torch.bfloat16, device=device, window_size=(16, 0))
assert_accurate(case)  # runs packattn, forward and backward
assert_same_bits(case.run(), case.run())
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import packattn  # noqa: F401  (registers the op)


class Result(NamedTuple):
    """What a forward and backward give. `None` marks a part that is absent or is not to be compared."""

    out: Tensor
    lse: Tensor | None = None
    grad_query: Tensor | None = None
    grad_key: Tensor | None = None
    grad_value: Tensor | None = None
    grad_sinks: Tensor | None = None


class Document(NamedTuple):
    queries: slice
    keys: slice
    visible: Tensor  # [queries, keys]
    kept: Tensor | None  # [heads, queries, keys], under dropout
    bias: Tensor | None = None  # [heads, queries, keys], under ALiBi


@dataclass
class Case:
    """The arguments of one call, and the gradients that flow back into its two outputs."""

    query: Tensor
    key: Tensor
    value: Tensor
    cu_seqlens: Tensor | None
    grad_out: Tensor | None
    grad_lse: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    sinks: Tensor | None = None
    causal: bool = True
    scale: float | None = None
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    parents: Tensor | None = None
    dropout_p: float = 0.0
    dropout_seed: int = 0
    alibi_slopes: Tensor | None = None

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def options(self):
        names = ("cu_seqlens_k", "causal", "scale", "window_size", "softcap", "sinks", "parents", "dropout_p")
        return {name: getattr(self, name) for name in names + ("alibi_slopes",) * (self.alibi_slopes is not None)}

    def forward(self, attention=torch.ops.packattn.varlen_attention):
        return attention(self.query, self.key, self.value, self.cu_seqlens, **self.options)

    def run(self, *attention):
        """Forward and backward, through the op or through a function that is called as the op is."""
        names = ["query", "key", "value"] + ["sinks"] * (self.sinks is not None)
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in names}
        if self.dropout_p and self.dropout_seed is not None:
            torch.manual_seed(self.dropout_seed)
        out, lse = self.but(**leaves).forward(*attention)
        outputs, upstream = zip(
            *(pair for pair in ((out, self.grad_out), (lse, self.grad_lse)) if pair[1] is not None), strict=True
        )
        return Result(out.detach(), lse.detach(), *torch.autograd.grad(outputs, list(leaves.values()), upstream))

    def documents(self):
        if self.parents is not None:
            yield from self.trees()
            return
        query_offsets = self.cu_seqlens.tolist()
        key_offsets = query_offsets if self.cu_seqlens_k is None else self.cu_seqlens_k.tolist()
        left, right = self.window_size
        for index, (rows, columns) in enumerate(zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)):
            # How far each key lies ahead of each query, when the last of each are aligned.
            ahead = (torch.arange(*columns) - columns[1]) - (torch.arange(*rows) - rows[1])[:, None]
            visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
            if self.causal:
                visible &= ahead <= 0
            bias = None
            if self.alibi_slopes is not None:
                slopes = self.alibi_slopes[index] if self.alibi_slopes.dim() == 2 else self.alibi_slopes
                bias = -slopes.cpu().double()[:, None, None] * ahead.abs()
            yield Document(slice(*rows), slice(*columns), visible, self.kept(rows, columns), bias)

    def trees(self):
        """Each token's path, spelt out."""
        parents, bounds, left = self.parents.tolist(), self.cu_seqlens.tolist(), self.window_size[0]
        roots = [segment for segment, parent in enumerate(parents) if parent < 0]
        for root, next_root in pairwise([*roots, len(parents)]):
            begin, end = tokens = bounds[root], bounds[next_root]
            visible, paths = torch.zeros(end - begin, end - begin, dtype=torch.bool), {-1: torch.arange(0)}
            for segment in range(root, next_root):
                own = torch.arange(bounds[segment], bounds[segment + 1]) - begin
                path = paths[segment] = torch.cat([paths[parents[segment]], own])
                behind = torch.arange(len(path) - len(own), len(path))[:, None] - torch.arange(len(path))
                visible[own[:, None], path] = (behind >= 0) & ((behind <= left) | (left < 0))
            yield Document(slice(*tokens), slice(*tokens), visible, self.kept(tokens, tokens))

    def kept(self, rows, columns, batch=0):
        """The weights that dropout keeps: the hash of docs/design.md, on the number that the op draws."""
        if not self.dropout_p:
            return None
        torch.manual_seed(self.dropout_seed)
        high, low = divmod(torch.randint(2**63 - 1, (), device=self.query.device).item(), 2**32)
        count = self.query.shape[1]
        heads = _murmur(np.arange(batch * count, (batch + 1) * count, dtype=np.uint32) + np.uint32(low))
        row_bits = _murmur(heads[:, None] + np.arange(*rows, dtype=np.uint32))
        column_bits = _murmur(np.arange(*columns, dtype=np.uint32) + np.uint32(high))
        return torch.from_numpy(_murmur(row_bits[..., None] ^ column_bits) >> 8 >= int(self.dropout_p * 2**24))


def _murmur(bits):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def make_case(
    lengths,
    key_lengths=None,
    *,
    heads=2,
    key_heads=None,
    head_size=64,
    value_size=None,
    dtype=torch.bfloat16,
    device="cpu",
    tail=0,
    sinks=False,
    grad_lse=False,
    parents=None,
    alibi=None,
    seed=0,
    **options,
):
    """Gaussian inputs, the same on every device. `tail` adds rows past the last offset."""
    generator = torch.Generator().manual_seed(seed)
    wide = torch.promote_types(dtype, torch.float32)

    def draw(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator, dtype=wide).to(dtype).to(device)

    queries, keys = sum(lengths) + tail, sum(lengths if key_lengths is None else key_lengths) + tail
    if alibi is not None:
        slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
        by_document = slopes * torch.arange(1, len(lengths) + 1)[:, None]
        options["alibi_slopes"] = {"by_head": slopes, "by_document": by_document}[alibi].to(device)
    key_heads, value_size = key_heads or heads, value_size or head_size
    return Case(
        query=draw(queries, heads, head_size),
        key=draw(keys, key_heads, head_size),
        value=draw(keys, key_heads, value_size),
        cu_seqlens=offsets(lengths, device),
        cu_seqlens_k=None if key_lengths is None else offsets(key_lengths, device),
        grad_out=draw(queries, heads, value_size),
        grad_lse=draw(heads, queries, dtype=wide) if grad_lse else None,
        sinks=draw(heads, dtype=wide) if sinks else None,
        parents=None if parents is None else torch.tensor(parents, dtype=torch.int32, device=device),
        **options,
    )


def _attend(case, document, dtype):
    """Textbook attention on one document with every step rounded to `dtype`, and the size of the terms in its sums."""
    queries, keys, visible, kept, bias = document
    wide = torch.promote_types(dtype, torch.float32)
    heads, group = case.query.shape[1], case.query.shape[1] // case.key.shape[1]
    scale = case.query.shape[2] ** -0.5 if case.scale is None else case.scale
    blind, unseen = ~visible.any(1), ~visible.any(0)

    def load(tensor, tokens, unused):
        return tensor[tokens].detach().cpu().to(dtype).masked_fill(unused[:, None, None], 0).transpose(0, 1)

    def matmul(left, right):
        return (left.to(wide) @ right.to(wide)).to(dtype)

    # Each row has its own copy of the sink, so that the terms of the sink's gradient come apart.
    sinks = torch.full((heads,), -torch.inf) if case.sinks is None else case.sinks.detach().cpu()
    sinks = sinks.to(wide)[:, None].repeat(1, len(blind))
    leaves = [load(case.query, queries, blind), load(case.key, keys, unseen), load(case.value, keys, unseen), sinks]
    query, key, value, sinks = (leaf.requires_grad_() for leaf in leaves)
    key, value = key.repeat_interleave(group, 0), value.repeat_interleave(group, 0)

    scores = matmul(query, key.mT) * scale
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if bias is not None:
        scores = scores + bias.to(dtype)
    void = blind & (sinks == -torch.inf)
    logits = torch.cat([scores.to(wide).masked_fill(~visible, -torch.inf), sinks.masked_fill(void, 0)[..., None]], 2)
    lse = logits.logsumexp(2).masked_fill(void, -torch.inf)
    weights = logits.to(dtype).softmax(2)[..., :-1]
    dropout = 1 if kept is None else kept.to(wide) / (1 - case.dropout_p)
    out = matmul((weights * dropout).to(dtype), value)

    grad_out = torch.zeros_like(out) if case.grad_out is None else load(case.grad_out, queries, blind)
    grad_lse = torch.zeros_like(lse) if case.grad_lse is None else case.grad_lse[:, queries].cpu().to(wide)
    result = Result(out, lse, *torch.autograd.grad((out, lse), leaves, (grad_out, grad_lse)))
    if dtype != torch.float64:
        return result, None

    # The same sums with nothing cancelling. A weight inherits the rounding of its score.
    query, key, value, grad_out, weights = (part.detach().abs() for part in (query, key, value, grad_out, weights))
    inherited = weights * (1 + abs(scale) * query @ key.mT + (0 if bias is None else bias.abs()))
    grad_weights = grad_out @ value.mT * dropout
    delta = (weights * grad_weights).sum(2) + grad_lse.abs()
    grad_scores = inherited * (grad_weights + delta[..., None]) * abs(scale)
    return result, Result(
        inherited * dropout @ value,
        1 + inherited.sum(2),
        grad_scores @ key,
        (grad_scores.mT @ query).unflatten(0, (-1, group)).sum(1),
        ((inherited * dropout).mT @ grad_out).unflatten(0, (-1, group)).sum(1),
        (sinks - lse).detach().exp().masked_fill(void, 0) * delta * (1 + inherited.sum(2)),
    )


def _evaluate(case, dtype):
    """`_attend` on every document, laid out as the op's results are, with the sinks' gradient still by row."""
    tokens, heads, _ = case.query.shape
    shapes = (tokens, heads, case.value.shape[2]), (heads, tokens), case.query.shape, case.key.shape, case.value.shape
    result, sizes = (Result(*(torch.zeros(shape).double() for shape in (*shapes, shapes[1]))) for _ in range(2))
    # Rows past the last offset have only their sink.
    result.lse[:] = -torch.inf if case.sinks is None else case.sinks.detach().cpu()[:, None]
    if case.grad_lse is not None:
        result.grad_sinks[:] = case.grad_lse.cpu().masked_fill(result.lse == -torch.inf, 0)
    sizes.lse.fill_(1)
    sizes.grad_sinks.copy_(result.grad_sinks.abs())
    for document in case.documents():
        if document.queries.start == document.queries.stop:
            continue
        tokens = [document.queries] * 3 + [document.keys] * 2 + [document.queries]
        for wholes, parts in zip((result, sizes), _attend(case, document, dtype), strict=True):
            for whole, part, span in zip(wholes, parts or (), tokens, strict=False):
                (whole.transpose(0, 1) if whole.dim() == 3 else whole)[:, span] = part.detach()
    return result, sizes


def exact_result(case):
    result, _ = _evaluate(case, torch.float64)
    return result._replace(grad_sinks=result.grad_sinks.sum(1))


def assert_accurate(case, result=None, factors=(2, 3)):
    """Assert the accuracy promise for each part of `result`, which by default is `case.run()`.

    Against fp64, the largest error and the L2 error may be `factors` times those of plain attention in the same dtype
    (for the outputs, and for the gradients), plus rounding: one unit of the result in the inputs' dtype, and one unit
    of the terms that were summed in the accumulator's. What no term reaches must be exactly zero.
    """
    result = case.run() if result is None else result
    dtype = case.query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    exact, sizes = _evaluate(case, torch.float64)
    plain = exact if dtype == torch.float64 else _evaluate(case, dtype)[0]
    # In fp64 the oracle rounds as much as what it judges.
    unit, wide_unit = torch.finfo(dtype).eps, torch.finfo(wide).eps * (8 if dtype == torch.float64 else 1)
    dtypes = dtype, wide, dtype, dtype, dtype, None if case.sinks is None else case.sinks.dtype

    for name, actual, want, rough, size, kind in zip(Result._fields, result, exact, plain, sizes, dtypes, strict=True):
        if actual is None:
            continue
        rounding = unit * want.abs() + torch.finfo(kind).tiny * torch.finfo(kind).eps
        if name == "grad_sinks":
            # One number a head, whose terms can cancel by chance, in the sinks' own dtype.
            rounding = unit * want.norm(dim=1) + torch.finfo(kind).eps * want.sum(1).abs()
            want, rough, size = want.sum(1), rough.sum(1), size.sum(1)
        assert (actual.shape, actual.dtype, actual.device) == (want.shape, kind, case.query.device), name
        actual, finite = actual.detach().cpu().double(), want.isfinite()
        assert torch.equal(actual[~finite], want[~finite]), f"{name} must be -inf where a row has no key and no sink"
        assert actual[finite].isfinite().all(), f"{name} is not finite at {_first(finite & ~actual.isfinite())}"
        assert not actual[size == 0].any(), f"{name} must be zero at {_first((size == 0) & (actual != 0))}"
        if not finite.any():
            continue
        # Where plain attention overflows, it earns no allowance.
        error, plain_error, rounding = (
            part.masked_fill(~finite, 0).nan_to_num(0, 0, 0).abs()
            for part in (actual - want, rough - want, rounding + wide_unit * size)
        )
        for norm in (torch.amax, torch.linalg.vector_norm):
            found, bound = norm(error).item(), (factors["grad" in name] * norm(plain_error) + norm(rounding)).item()
            assert found <= bound, (
                f"{name}: {norm.__name__} of the error is {found:.3g}, plain attention's is {norm(plain_error):.3g} "
                f"and the bound is {bound:.3g}; the worst is at {_first(error == error.max())}"
            )


def assert_same_bits(actual, expected):
    for name, left, right in zip(Result._fields, actual, expected, strict=False):
        if left is None and right is None:
            continue
        assert (left.shape, left.dtype) == (right.shape, right.dtype), name
        integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[left.element_size()]
        differs = left.detach().view(integer) != right.detach().view(integer)
        assert not differs.any(), f"{name} differs in {differs.sum()} places, first at {_first(differs)}"


def _first(flags):
    return flags.nonzero()[0].tolist()
