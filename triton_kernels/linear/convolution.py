"""The causal depthwise convolution. A program takes a tile of tokens and channels, whatever documents it holds.

Each element is a sum of its own, in one order, and a tap that would leave the token's path is never loaded.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from packattn.attention.arguments import strides
from packattn.linear.arguments import Convolution, ConvolutionGradients
from packattn.linear.paths import Links
from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.plan.slots import load_spans
from packattn.triton_kernels.tiles import View

TOKENS, CHANNELS = tl.constexpr(64), tl.constexpr(64)
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
# The weights' gradient is a sum over tokens. So there a thread has its own channels, and takes a few tokens at a time.
SUMMED_TOKENS, SUMMED_CHANNELS = tl.constexpr(4), tl.constexpr(256)
SUMMING_OPTIONS = OPTIONS | {"num_warps": 1, "num_stages": 1}
LINK_ROWS = tl.constexpr(len(Links._fields))
PREVIOUS, RANK, TOKEN, FIRST_CHILD = (
    tl.constexpr(Links._fields.index(name)) for name in ("previous", "rank", "token", "first_child")
)


@dataclass(frozen=True)
class Variant:
    """The shape and the options of a call, as compile-time constants."""

    channels: int
    width: int
    dilation: int
    silu: bool
    alignment: int
    """Every row starts at a multiple of this many elements."""


class Inputs(NamedTuple):
    x: View
    weight: Any
    """`[W, C]`, so that a tap is one row."""
    bias: Any
    query_spans: Any
    key_spans: Any
    links: Any
    last: None = None
    """arguments.py says why."""


class Tile(NamedTuple):
    batch: tl.tensor
    row_tokens: tl.tensor
    tokens: tl.tensor
    channels: tl.tensor
    real: tl.tensor
    """Which tokens are not padding."""
    first: tl.tensor
    """With `end`, the span of each token's document, if there are no links."""
    end: tl.tensor


@triton.jit
def _own_channels(WIDTH: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % tl.cdiv(V.channels, WIDTH) * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _own_tile(inputs: Inputs, row_tokens: tl.tensor, offsets: tl.tensor, WIDTH: tl.constexpr, V: tl.constexpr) -> Tile:
    """Those of the program's `TOKENS` tokens that lie at some offsets."""
    rows, row = tl.cdiv(row_tokens, TOKENS), tl.program_id(0) // tl.cdiv(V.channels, WIDTH)
    batch, tokens = row // rows, row % rows * TOKENS + offsets
    seen_from, seen_to = load_spans(inputs.key_spans, batch, row_tokens, tokens, tokens < row_tokens)
    real, channels = seen_from < seen_to, _own_channels(WIDTH, V)
    first, _ = load_spans(inputs.query_spans, batch, row_tokens, tokens, tokens < row_tokens)
    # Padding after a document may see it, so the document ends with the keys of the last query that does.
    _, end = load_spans(inputs.query_spans, batch, row_tokens, seen_to - 1, real)
    return Tile(batch, row_tokens, tokens, channels, real, first, end)


@triton.jit
def _rows(view: View, tile: Tile, tokens: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ALIGNMENT: tl.constexpr = V.alignment
    offsets = tile.batch.to(tl.int64) * view.batch_stride + tokens.to(tl.int64) * view.token_stride
    addresses = view.data + tl.multiple_of(offsets, ALIGNMENT)[:, None] + tile.channels[None, :]
    return addresses, wanted[:, None] & (tile.channels < V.channels)[None, :]


@triton.jit
def _load(view: View, tile: Tile, tokens: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The tile's channels of some tokens, and zeros where a token is -1."""
    addresses, mask = _rows(view, tile, tokens, tokens >= 0, V)
    return tl.load(addresses, mask, 0.0)


@triton.jit
def _store(view: View, tile: Tile, values: tl.tensor, V: tl.constexpr) -> None:
    addresses, mask = _rows(view, tile, tile.tokens, tile.tokens < tile.row_tokens, V)
    tl.store(addresses, tl.where(tile.real[:, None], values, 0.0), mask)


@triton.jit
def _link(inputs: Inputs, tile: Tile, ROW: tl.constexpr, indices: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(
        inputs.links + (tile.batch.to(tl.int64) * LINK_ROWS + ROW) * (tile.row_tokens + 1) + indices, wanted, -1
    )


@triton.jit
def _load_weights(inputs: Inputs, tile: Tile, V: tl.constexpr) -> tl.tuple:
    """A row for each tap, the token's own first, and then any bias."""
    channels = tile.channels[None, :]
    rows: tl.tuple = ()
    for back in tl.static_range(tl.constexpr(V.width)):
        rows += (tl.load(inputs.weight + (V.width - 1 - back) * V.channels + channels, channels < V.channels, 0.0),)
    if inputs.bias is not None:
        rows += (tl.load(inputs.bias + channels, channels < V.channels, 0.0),)
    return rows


@triton.jit
def _step_back(inputs: Inputs, tile: Tile, sources: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The tokens one tap further back along each path, or -1."""
    if inputs.links is None:
        sources = tl.where(sources - V.dilation >= tile.first, sources - V.dilation, -1)
    else:
        for _ in range(V.dilation):
            sources = _link(inputs, tile, PREVIOUS, sources, sources >= 0)
    return sources


@triton.jit
def _load_taps(inputs: Inputs, tile: Tile, V: tl.constexpr) -> tl.tuple:
    """The rows that the tile's tokens read, their own first."""
    sources = tl.where(tile.real, tile.tokens, -1)
    taps = (_load(inputs.x, tile, sources, V),)
    for _tap in tl.static_range(tl.constexpr(V.width - 1)):
        sources = _step_back(inputs, tile, sources, V)
        taps += (_load(inputs.x, tile, sources, V),)  # type: ignore[assignment]
    return taps


@triton.jit
def _add_tap(total: tl.tensor, rows: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.fma(rows.to(tl.float32), weights.to(tl.float32), total)


@triton.jit
def _convolve(taps: tl.tuple, weights: tl.tuple) -> tl.tensor:
    total = tl.zeros(taps[0].shape, tl.float32)
    if len(weights) > len(taps):
        total += weights[len(taps)]
    for back in tl.static_range(len(taps)):
        total = _add_tap(total, taps[back], weights[back])
    return total


@CachedKernel
@triton.jit(do_not_specialize=["row_tokens"])
def convolution_kernel(inputs: Inputs, out: View, row_tokens: tl.tensor, V: tl.constexpr) -> None:
    tile = _own_tile(inputs, row_tokens, tl.arange(0, TOKENS), CHANNELS, V)
    total = _convolve(_load_taps(inputs, tile, V), _load_weights(inputs, tile, V))
    _store(out, tile, total * tl.sigmoid(total) if V.silu else total, V)


@triton.jit
def _add_products(sums: tl.tuple, upstream: tl.tensor, taps: tl.tuple) -> tl.tuple:
    """The sums are in the order of the weights, and then the bias."""
    added: tl.tuple = ()
    for index in tl.static_range(len(taps)):
        added += (sums[index] + tl.sum(upstream * taps[len(taps) - 1 - index], 0),)
    return added + (sums[len(taps)] + tl.sum(upstream, 0),)  # noqa: RUF005


@CachedKernel
@triton.jit(do_not_specialize=["row_tokens"])
def weight_gradient_kernel(
    inputs: Inputs, grad_out: View, grad_total: View, parts: tl.tensor, row_tokens: tl.tensor, V: tl.constexpr
) -> None:
    """Write the gradient from before the activation, and the tile's part of those of each tap and of the bias."""
    sums = (tl.zeros([SUMMED_CHANNELS], tl.float32),) * tl.constexpr(V.width + 1)
    tile = _own_tile(inputs, row_tokens, tl.arange(0, SUMMED_TOKENS), SUMMED_CHANNELS, V)
    weights = _load_weights(inputs, tile, V)
    for done in range(SUMMED_TOKENS, TOKENS + 1, SUMMED_TOKENS):
        upstream, taps = _load(grad_out, tile, tl.where(tile.real, tile.tokens, -1), V), _load_taps(inputs, tile, V)
        following = _own_tile(inputs, row_tokens, done + tl.arange(0, SUMMED_TOKENS), SUMMED_CHANNELS, V)
        upstream = upstream.to(tl.float32)
        if V.silu:
            total = _convolve(taps, weights)
            gate = tl.sigmoid(total)
            upstream *= gate * (1 + total * (1 - gate))
            _store(grad_total, tile, upstream, V)
        sums, tile = _add_products(sums, upstream, taps), following
    channels, row = _own_channels(SUMMED_CHANNELS, V), tl.program_id(0) // tl.cdiv(V.channels, SUMMED_CHANNELS)
    parts += row.to(tl.int64) * (V.width + 1) * V.channels + channels
    for index in tl.static_range(len(sums)):
        tl.store(parts + index * V.channels, sums[index], channels < V.channels)


@CachedKernel
@triton.jit(do_not_specialize=["row_tokens"])
def input_gradient_kernel(
    inputs: Inputs, grad_total: View, grad_x: View, row_tokens: tl.tensor, V: tl.constexpr
) -> None:
    """Each token gathers from those that read it. In a tree they may be several for one tap."""
    tile = _own_tile(inputs, row_tokens, tl.arange(0, TOKENS), CHANNELS, V)
    total, weights = tl.zeros([TOKENS, CHANNELS], tl.float32), _load_weights(inputs, tile, V)
    if inputs.links is not None:
        first_rank = _link(inputs, tile, RANK, tile.tokens, tile.real)
        end_rank = first_rank + tile.real.to(tl.int32)
    for back in tl.static_range(tl.constexpr(V.width)):
        if inputs.links is None:
            readers = tile.tokens + back * V.dilation
            total = _add_tap(
                total, _load(grad_total, tile, tl.where(readers < tile.end, readers, -1), V), weights[back]
            )
        else:
            for index in range(tl.max(end_rank - first_rank)):
                readers = _link(inputs, tile, TOKEN, first_rank + index, first_rank + index < end_rank)
                added = _add_tap(total, _load(grad_total, tile, readers, V), weights[back])
                total = tl.where((readers >= 0)[:, None], added, total)
            for _ in range(V.dilation):
                first_rank = _link(inputs, tile, FIRST_CHILD, first_rank, tile.real)
                end_rank = _link(inputs, tile, FIRST_CHILD, end_rank, tile.real)
    _store(grad_x, tile, total, V)


def _view(tensor: Tensor) -> View:
    return View(tensor, *strides(tensor.unsqueeze(2))[:2], None)


def _inputs(arguments: Convolution) -> Inputs:
    weight = arguments.weight.T.clone(memory_format=torch.contiguous_format)
    return Inputs(_view(arguments.x), weight, arguments.bias, arguments.queries, arguments.keys, arguments.links)


def _tiles(x: Tensor, width: tl.constexpr = CHANNELS) -> tuple[int, int]:
    """How many tiles the tokens of all rows make, and how many the channels."""
    batch, tokens, channels = x.shape
    return batch * triton.cdiv(tokens, TOKENS.value), triton.cdiv(channels, width.value)


def forward(arguments: Convolution, variant: Variant, out: Tensor) -> None:
    rows, columns = _tiles(out)
    convolution_kernel.launch(rows * columns, (_inputs(arguments), _view(out), out.shape[1], variant), OPTIONS)


def backward(arguments: Convolution, variant: Variant, grad_out: Tensor, gradients: ConvolutionGradients) -> None:
    (rows, columns), inputs, tokens = _tiles(grad_out), _inputs(arguments), grad_out.shape[1]
    grad_total = _view(torch.empty_like(gradients.x) if arguments.silu else grad_out)
    parts = grad_out.new_empty(rows, variant.width + 1, variant.channels, dtype=torch.float32)
    weight_gradient_kernel.launch(
        rows * _tiles(grad_out, SUMMED_CHANNELS)[1],
        (inputs, _view(grad_out), grad_total, parts, tokens, variant),
        SUMMING_OPTIONS,
    )
    input_gradient_kernel.launch(rows * columns, (inputs, grad_total, _view(gradients.x), tokens, variant), OPTIONS)
    torch.sum(parts, 0, out=gradients.taps)
