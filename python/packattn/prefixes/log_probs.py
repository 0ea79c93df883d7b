"""Log-probabilities of chosen tokens, where one row of logits may predict several."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from packattn.prefixes.copies import take_rows

# Logits that are widened at a time. They stay in a CPU's cache, and on a GPU outlast their kernels' launches.
CPU_CHUNK = 2**19
GPU_CHUNK = 2**25


def pick_log_probs(logits: Tensor, rows: Tensor, slots: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """`log_softmax(logits / temperature)[rows[slots], tokens]`, in at least fp32. No row or pair may repeat.

    Nothing of the logits' size is made but their gradient.
    """
    picked, lse = _PickAndSum.apply(logits, rows, slots, tokens, temperature)
    return picked - take_rows(lse, slots)


class _PickAndSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, slots: Tensor, tokens: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        picked = _widen(logits[rows[slots], tokens], temperature)
        lse = picked.new_empty(rows.shape)
        for part in _chunks(logits, rows):
            lse[part] = _widen(logits.index_select(0, rows[part]), temperature).logsumexp(1)
        ctx.save_for_backward(logits, rows, slots, tokens, picked, lse)
        ctx.temperature = temperature
        return picked, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, picked_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, rows, slots, tokens, picked, lse = ctx.saved_tensors
        picked_grad, lse_grad = picked_grad / ctx.temperature, lse_grad / ctx.temperature
        grad = logits.new_zeros(logits.shape)
        for part in _chunks(logits, rows):
            weights = _widen(logits.index_select(0, rows[part]), ctx.temperature).sub_(lse[part, None]).exp_()
            grad.index_copy_(0, rows[part], weights.mul_(lse_grad[part, None]).to(grad.dtype))
        # For a likely token the two terms nearly cancel, so they are added before they are rounded.
        grad[rows[slots], tokens] = ((picked - lse[slots]).exp() * lse_grad[slots] + picked_grad).to(grad.dtype)
        return grad, None, None, None, None


def _chunks(logits: Tensor, rows: Tensor) -> Iterator[slice]:
    step = max((CPU_CHUNK if logits.is_cpu else GPU_CHUNK) // logits.shape[1], 1)
    return (slice(begin, begin + step) for begin in range(0, rows.shape[0], step))


def _widen(copy: Tensor, temperature: float) -> Tensor:
    wide = copy.to(torch.promote_types(copy.dtype, torch.float32))
    return wide if temperature == 1 else wide.div_(temperature)
