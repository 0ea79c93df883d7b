"""Copies a shared token's result to each sequence that has it, and sums the copies' gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def take_rows(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[index]`, whose gradient is that of `sum_rows`."""
    return _TakeRows.apply(tensor, index)


def sum_rows(tensor: Tensor, index: Tensor, count: int) -> Tensor:
    """`[count, ...]`: row `i` is the sum of the rows whose `index` is `i`.

    Each sum has a fixed order, is taken in at least float32 and needs no workspace. `index_add` has no order on a GPU,
    and `embedding`'s backward sums in 16 bits on a CPU, where a thousand equal terms come to half of their sum.
    """
    ordered, order = index.sort(stable=True)
    begins = torch.searchsorted(ordered, torch.arange(count, device=index.device))
    table = tensor.reshape(tensor.shape[0], tensor.shape[1:].numel())
    return embedding_bag(order, table.contiguous(), begins, mode="sum").view(count, *tensor.shape[1:])


def number_classes(classes: Tensor) -> tuple[Tensor, Tensor]:
    """The first member of each class, in their order, and which of those stands for each member."""
    index = torch.arange(len(classes), device=classes.device)
    firsts = torch.empty_like(classes).scatter_reduce_(0, classes, index, "amin", include_self=False)
    return firsts[classes].unique(return_inverse=True)


class _TakeRows(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, index: Tensor) -> Tensor:
        return tensor.index_select(0, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.count = inputs[0].shape[0]
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_rows(gradient, ctx.saved_tensors[0], ctx.count), None
