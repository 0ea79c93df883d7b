"""Random inputs, and the fp32 result that every contender must match before it is timed."""

from typing import NamedTuple

import torch
from torch import Tensor

from cases.workloads import Case, Shape

# Norm of the error over norm of the result: about five times what rounding gives in 16 bits.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2.5e-3, "float32": 1e-4}
RESULTS = ("the output", "dq", "dk", "dv", "the sinks' gradient")
QUERY_BLOCK = 256


class Inputs(NamedTuple):
    leaves: list[Tensor]
    """q, k and v as `[T, H, D]`, then the sinks if there are any."""
    grad: Tensor


def random_inputs(shape: Shape) -> Inputs:
    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, device=shape.device, dtype=shape.torch_dtype)

    rows = [(shape.heads, shape.head_size), (shape.key_heads, shape.head_size), (shape.key_heads, shape.value_size)]
    widths = [heads * size for heads, size in rows]
    parts = draw(shape.tokens, sum(widths)).split(widths, 1)
    leaves = [
        (part if shape.strided else part.contiguous()).unflatten(1, row) for part, row in zip(parts, rows, strict=True)
    ]
    if shape.sinks:
        leaves.append(draw(shape.heads).float())
    return Inputs(
        [leaf.detach().requires_grad_() for leaf in leaves], draw(shape.tokens, shape.heads, shape.value_size)
    )


def plain_attention(shape: Shape, visible: Tensor, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
    """Attention as its formula reads, over `[T, H, D]` tensors."""
    grouped = (q * shape.head_size**-0.5).unflatten(1, (shape.key_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k)
    if shape.softcap:
        scores = shape.softcap * torch.tanh(scores / shape.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    for sink in sinks:
        scores = torch.cat([scores, sink.to(q.dtype).view(shape.key_heads, -1, 1, 1).expand(-1, -1, len(q), 1)], -1)
    weights = torch.nn.functional.dropout(scores.softmax(-1)[..., : len(k)], shape.dropout)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)


def expected_results(case: Case, inputs: Inputs) -> list[Tensor]:
    """The output and gradients in fp32, a block of queries at a time so that memory stays linear."""
    leaves = [leaf.detach().float() for leaf in inputs.leaves]
    out = torch.empty_like(inputs.grad, dtype=torch.float32)
    gradients = [torch.zeros_like(leaf) for leaf in leaves]
    first, last = case.intervals
    for begin in range(0, case.shape.tokens, QUERY_BLOCK):
        queries = slice(begin, begin + QUERY_BLOCK)
        keys = slice(int(first[begin]), int(last[queries][-1]))
        spans = [queries, keys, keys, slice(None)][: len(leaves)]
        parts = [leaf[span].requires_grad_() for leaf, span in zip(leaves, spans, strict=True)]
        block = plain_attention(case.shape, case.visible(queries, keys), *parts)
        out[queries] = block.detach()
        shares = torch.autograd.grad(block, parts, inputs.grad[queries].float())
        for gradient, span, share in zip(gradients, spans, shares, strict=True):
            gradient[span] += share
    return [out, *gradients]


class WrongResult(Exception):
    pass


def check_results(
    shape: Shape, results: list[Tensor], expected: list[Tensor], names: tuple[str, ...] = RESULTS
) -> float:
    """Return the largest relative error, or raise if one is more than rounding explains."""
    errors = []
    for name, result, wanted in zip(names[: len(expected)], results, expected, strict=True):
        # The clamp is for dq and dk, which are zero when every query sees one key.
        error = float((result.float() - wanted).norm() / wanted.norm().clamp(min=0.01 * wanted.numel() ** 0.5))
        if not error <= TOLERANCES[shape.dtype]:
            raise WrongResult(f"{name} has a relative error of {error:.2g}")
        errors.append(error)
    return max(errors)
