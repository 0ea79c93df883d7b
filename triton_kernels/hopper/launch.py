"""The host's side of the Hopper backward: its scratch, its tensor maps and its launches."""

from torch import Tensor

from packattn.attention.arguments import Arguments, Gradients, Upstream, strides
from packattn.core import machine
from packattn.core.replay import empty
from packattn.triton_kernels import delta as delta_pass
from packattn.triton_kernels.compat.launcher import TensorMap
from packattn.triton_kernels.hopper.config import TILE, configure
from packattn.triton_kernels.hopper.kernel import OPTIONS, hopper_backward_kernel
from packattn.triton_kernels.hopper.memory import EXTENT, tile_layout
from packattn.triton_kernels.hopper.query_gradient import PARTIAL_LAYOUT
from packattn.triton_kernels.pieces.rule import allocate_pieces
from packattn.triton_kernels.portable import launch as portable
from packattn.triton_kernels.variant import Variant
from packattn.triton_kernels.weights import dropout_constants

BOX_LAYOUTS = {2: tile_layout(5), 4: tile_layout(5, 32)}  # by element bytes


def _clipped(tensor: Tensor, box: list[int], memory: Tensor | None = None) -> TensorMap:
    """The map of a tensor, or of other `memory` with the same shape and strides."""
    memory = tensor if memory is None else memory
    shape, extent, element_bytes = tensor.shape, EXTENT.value, memory.element_size()
    token, head = tensor.stride()[-3:-1]
    return TensorMap(
        memory,
        [extent + 1, extent + 1, extent, shape[-2], shape[-1]],
        [2**34 // element_bytes - token, token, token, head, 1],
        box,
        BOX_LAYOUTS[element_bytes],
    )


def _batch_tokens(tensor: Tensor) -> int:
    batch, token, _ = strides(tensor)
    return batch and batch // token


def backward(arguments: Arguments, variant: Variant, upstream: Upstream, gradients: Gradients) -> None:
    """Find every gradient. Documents with holes, and short ones past head size 128, take the portable kernels."""
    query, key, value = arguments.query, arguments.key, arguments.value
    grad_out, grad_lse, out, lse = upstream
    device, tile = out.get_device(), TILE.value
    config = configure(variant)
    batch, query_tokens, _ = arguments.queries.shape
    key_tokens = arguments.keys.shape[1]
    plan = arguments.queries, arguments.keys, arguments.slots
    tokens = batch * query_tokens, batch * key_tokens
    tiles, by_row = config.tiles(*tokens), config.has_rows and not config.tiles_fit(*tokens)
    # Never empty, since a tensor map needs an address.
    partials = empty(lse, query.numel() if by_row else max(tiles * tile * config.head_width, 4))
    counters = empty(arguments.slots, 1 + tiles)
    pieces = allocate_pieces(arguments, config.split)
    normalisers = delta_pass.prepare(
        arguments, variant, upstream, gradients, counters, config.short, pieces, config.split
    )
    if config.halves == 1:
        portable.backward_short(arguments, variant, upstream, gradients)
    query_box, key_box = [1, 1, config.tokens, config.pack, config.box_columns], [1, 1, tile, 1, config.box_columns]
    panel_box, partial_box = [*query_box[:4], tile], [*config.partial_box]
    partial_rows = max(tiles, 1) * tile * config.head_width // partial_box[1]
    hopper_backward_kernel.launch(
        machine.processors(device),
        (
            *(*plan, arguments.sinks, lse, normalisers, grad_lse, gradients.delta, counters, partials, arguments.seed),
            pieces,
            *[_clipped(tensor, query_box) for tensor in (query, grad_out)],
            *[_clipped(tensor, key_box) for tensor in (key, value, gradients.key, gradients.value)],
            _clipped(gradients.query, panel_box),
            TensorMap(partials, [partial_rows, partial_box[1]], [partial_box[1], 1], partial_box, PARTIAL_LAYOUT.value),
            _clipped(gradients.query, panel_box, partials) if config.has_rows else None,
            *(map(_batch_tokens, (query, grad_out, key, value)) if batch > 1 else (0, 0, 0, 0)),
            *(query_tokens, key_tokens, int(by_row), arguments.score_scale, float(arguments.softcap)),
            *(dropout_constants(arguments.dropout_p) if variant.dropout else (None, None)),
            config,
        ),
        OPTIONS,
    )
    if variant.holes:
        portable.backward_long(arguments, variant, upstream, gradients, normalisers, portable.IRREGULAR_CLASS)
