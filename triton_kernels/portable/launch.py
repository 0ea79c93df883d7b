"""Launches the portable attention kernels."""

from torch import Tensor

from packattn.attention.arguments import Arguments, Gradients, Upstream, strides
from packattn.plan import CLASSES, SLOT_TOKENS
from packattn.triton_kernels import delta
from packattn.triton_kernels.plan.slots import grid_size, last_class_over
from packattn.triton_kernels.portable.backward import backward_kernel
from packattn.triton_kernels.portable.forward import forward_kernel
from packattn.triton_kernels.portable.one_pass import one_pass_kernel
from packattn.triton_kernels.portable.table import Tiles, tiles_for
from packattn.triton_kernels.tiles import Backward, Inputs, View
from packattn.triton_kernels.variant import Variant
from packattn.triton_kernels.weights import dropout_constants

IRREGULAR_CLASS = 0


def _view(tensor: Tensor) -> View:
    return View(tensor, *strides(tensor))


def _inputs(arguments: Arguments) -> Inputs:
    return Inputs(
        _view(arguments.query),
        _view(arguments.key),
        _view(arguments.value),
        arguments.queries,
        arguments.keys,
        arguments.slots,
        arguments.sinks,
        arguments.seed,
        arguments.score_scale,
        float(arguments.softcap),
        *dropout_constants(arguments.dropout_p),
        arguments.alibi_slopes,
    )


def _tokens(arguments: Arguments) -> tuple[int, int]:
    return arguments.query.shape[-3], arguments.key.shape[-3]


def options(tiles: Tiles) -> dict[str, int | None]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers, "enable_fp_fusion": False}


def forward(arguments: Arguments, variant: Variant, out: Tensor, lse: Tensor, only_irregular: bool = False) -> None:
    tiles = tiles_for(variant).forward
    last_class = IRREGULAR_CLASS if only_irregular else CLASSES - 1
    forward_kernel.launch(
        grid_size(arguments.slots, variant.heads * SLOT_TOKENS // tiles.rows),
        (_inputs(arguments), _view(out), lse, *_tokens(arguments), last_class, variant, tiles.rows, tiles.keys),
        options(tiles),
    )


def backward_arguments(
    arguments: Arguments, upstream: Upstream, gradients: Gradients, normalisers: Tensor | None = None
) -> tuple[Inputs, Backward, int, int]:
    views = map(_view, (upstream.grad_out, gradients.query, gradients.key, gradients.value))
    return (
        _inputs(arguments),
        Backward._make([*views, normalisers, upstream.grad_lse, gradients.delta]),
        *_tokens(arguments),
    )


def backward_short(arguments: Arguments, variant: Variant, upstream: Upstream, gradients: Gradients) -> None:
    """The gradients of the documents that fit the one-pass kernel's tile."""
    short = tiles_for(variant).short
    one_pass_kernel.launch(
        grid_size(arguments.slots, variant.key_heads),
        (*backward_arguments(arguments, upstream, gradients), variant, short.rows, short.keys),
        options(short),
    )


def backward(arguments: Arguments, variant: Variant, upstream: Upstream, gradients: Gradients) -> None:
    short = tiles_for(variant).short.keys
    normalisers = delta.prepare(arguments, variant, upstream, gradients, None, short)
    if short:
        backward_short(arguments, variant, upstream, gradients)
    backward_long(arguments, variant, upstream, gradients, normalisers, last_class_over(short))


def backward_long(
    arguments: Arguments,
    variant: Variant,
    upstream: Upstream,
    gradients: Gradients,
    normalisers: Tensor,
    last_class: int,
) -> None:
    """The gradients of the documents in the classes up to `last_class`, which the delta pass has prepared."""
    _, _, by_query, by_key = tiles_for(variant)
    sides = by_query.rows, by_query.keys, by_key.rows, by_key.keys
    backward_kernel.launch(
        (grid_size(arguments.slots, variant.heads * SLOT_TOKENS // by_query.rows), 2),
        (*backward_arguments(arguments, upstream, gradients, normalisers), last_class, variant, *sides),
        options(by_query),
    )
