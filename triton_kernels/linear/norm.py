"""`normalize`: scales the queries and the keys to unit length, and takes their gradients back through that.

The tuned kernels need neither step: they take each row's factor into its decays.
"""

import triton
import triton.language as tl
from torch import Tensor

from packattn.attention.arguments import strides
from packattn.linear import arguments
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.variant import Variant
from packattn.triton_kernels.plan.slots import load_spans
from packattn.triton_kernels.tiles import View

EPSILON = tl.constexpr(arguments.NORM_EPSILON)
TILE_ELEMENTS = tl.constexpr(2048)
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
# A tensor for the queries, and one for the keys.
Pair = tuple[Tensor, Tensor]


@triton.jit
def unit_factor(squares: tl.tensor) -> tl.tensor:
    """What gives a row unit length, from the sum of its squares."""
    return tl.rsqrt(squares + EPSILON)


@cached_kernel(triton.jit)
def norm_kernel(
    query: View,
    key: View,
    of_units: tl.tuple,
    results: tl.tuple,
    key_spans: tl.tensor,
    rows: tl.int32,
    tokens: tl.int32,
    V: tl.constexpr,
) -> None:
    """A row is one head of one token. The forward has no `of_units`, the gradients of the unit rows.

    Those lie as the first team's part of each row, and may be where the results go.
    """
    COUNT: tl.constexpr = TILE_ELEMENTS // V.key_block
    ALIGNMENT: tl.constexpr = V.alignment
    row, channels = tl.program_id(0) * COUNT + tl.arange(0, COUNT), tl.arange(0, V.key_block)[None, :]
    position, head = (row // V.key_heads).to(tl.int64), (row % V.key_heads).to(tl.int64)
    batch, token = (row // V.key_heads // tokens).to(tl.int64), (row // V.key_heads % tokens).to(tl.int64)
    exists, row = row < rows, row.to(tl.int64)[:, None]
    stored = exists[:, None] & (channels < V.key_size)
    if of_units is not None:
        # Padding may hold NaN, and its gradients are zero.
        seen_from, seen_to = load_spans(key_spans, tl.zeros([], tl.int32), tokens, position, exists)
        exists = seen_from < seen_to
    mask = exists[:, None] & (channels < V.key_size)
    for index in tl.static_range(len(results)):
        view = key if index else query
        offsets = batch * view.batch_stride + token * view.token_stride + head * view.head_stride
        tile = tl.load(view.data + tl.multiple_of(offsets, ALIGNMENT)[:, None] + channels, mask, 0.0).to(tl.float32)
        factor = unit_factor(tl.sum(tile * tile, 1, keep_dims=True))
        tile *= factor
        if of_units is not None:
            parts = of_units[index] + row * (V.group // V.team * V.key_size)
            gradient = tl.load(parts + channels, mask, 0.0).to(tl.float32)
            tile = (gradient - tile * tl.sum(tile * gradient, 1, keep_dims=True)) * factor
        tl.store(results[index] + row * V.key_size + channels, tile, stored)


def _launch(call: arguments.Recurrence, variant: Variant, of_units: Pair | None, results: Pair) -> None:
    rows, tokens = call.key.numel() // variant.key_size, call.key.shape[1]
    views = (View(each, *strides(each)) for each in (call.query, call.key))
    programs = triton.cdiv(rows, TILE_ELEMENTS.value // variant.key_block)
    norm_kernel.launch(programs, (*views, of_units, results, call.keys, rows, tokens, variant), OPTIONS)


def normalized(call: arguments.Recurrence, variant: Variant) -> arguments.Recurrence:
    """The call on unit queries and keys."""
    query, key = call.query.new_empty(call.query.shape), call.key.new_empty(call.key.shape)
    _launch(call, variant, None, (query, key))
    return call._replace(query=query, key=key)


def differentiate(
    call: arguments.Recurrence, variant: Variant, of_units: Pair, gradients: arguments.RecurrenceGradients
) -> None:
    _launch(call, variant, of_units, (gradients.query, gradients.key))
