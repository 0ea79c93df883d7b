"""Launches the portable attention kernels on the current device and stream."""

from torch import Tensor

from packattn.plan import CLASSES, SLOT_TOKENS
from packattn.problem import Gradients, Problem, strides
from packattn.triton_kernels import delta
from packattn.triton_kernels.plan.slots import grid_size, last_class_over
from packattn.triton_kernels.portable.backward import backward_kernel
from packattn.triton_kernels.portable.forward import forward_kernel
from packattn.triton_kernels.portable.one_pass import one_pass_kernel
from packattn.triton_kernels.portable.table import Tiles, tiles_for
from packattn.triton_kernels.tiles import Backward, Inputs, View
from packattn.triton_kernels.variant import Variant

IRREGULAR_CLASS = 0


def _view(tensor: Tensor) -> View:
    return View(tensor, *strides(tensor))


def _inputs(problem: Problem) -> Inputs:
    chance = problem.dropout_p
    return Inputs(
        _view(problem.query),
        _view(problem.key),
        _view(problem.value),
        *problem.plan[:3],
        problem.sinks,
        problem.seed,
        float(problem.scale),
        float(problem.softcap),
        float(int(chance * 2**24)),
        1 / (1 - chance),
    )


def _tokens(problem: Problem) -> tuple[int, int]:
    return problem.query.shape[-3], problem.key.shape[-3]


def _options(tiles: Tiles) -> dict[str, int | None]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers, "enable_fp_fusion": False}


def forward(problem: Problem, variant: Variant, out: Tensor, lse: Tensor, only_irregular: bool) -> None:
    tiles = tiles_for(variant).forward
    last_class = IRREGULAR_CLASS if only_irregular else CLASSES - 1
    forward_kernel[(grid_size(problem.plan.slots, variant.heads * SLOT_TOKENS // tiles.rows),)](
        _inputs(problem), _view(out), lse, *_tokens(problem), last_class, variant, *tiles[:2], **_options(tiles)
    )


def _backward_arguments(
    problem: Problem, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, gradients: Gradients
) -> tuple[Inputs, Backward, int, int]:
    tensors = Backward._make([*map(_view, (grad_out, *gradients[:3])), lse, grad_lse, gradients.delta])
    return _inputs(problem), tensors, *_tokens(problem)


def backward_short(
    problem: Problem, variant: Variant, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, gradients: Gradients
) -> None:
    """The gradients of the documents that fit the one-pass kernel's tile."""
    short = tiles_for(variant).short
    one_pass_kernel[(grid_size(problem.plan.slots, variant.key_heads),)](
        *_backward_arguments(problem, lse, grad_out, grad_lse, gradients), variant, *short[:2], **_options(short)
    )


def backward(
    problem: Problem,
    variant: Variant,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    gradients: Gradients,
    only_irregular: bool,
) -> None:
    """With `only_irregular`, the caller has prepared delta."""
    _, short, by_query, by_key = tiles_for(variant)
    tensors = lse, grad_out, grad_lse, gradients
    if not only_irregular:
        delta.prepare(problem, variant, out, grad_out, grad_lse, gradients, None, short.keys)
    if not only_irregular and short.keys:
        backward_short(problem, variant, *tensors)
    last_class = IRREGULAR_CLASS if only_irregular else last_class_over(short.keys)
    backward_kernel[(grid_size(problem.plan.slots, variant.heads * SLOT_TOKENS // by_query.rows), 2)](
        *_backward_arguments(problem, *tensors), last_class, variant, *by_query[:2], *by_key[:2], **_options(by_query)
    )
