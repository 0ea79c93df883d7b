"""The kernels' arguments, and loading and storing tiles of them.

A tile's rows run over a document's queries and, within each, over the heads of one group.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from packattn.triton_kernels.plan.slots import Slot, load_spans


class View(NamedTuple):
    """A `[B, T, H, D]` tensor whose last stride is 1."""

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any


class Inputs(NamedTuple):
    query: View
    key: View
    value: View
    query_spans: Any
    key_spans: Any
    slots: Any
    sinks: Any
    seed: Any
    scale: Any
    softcap: Any
    dropout_threshold: Any
    """A weight is dropped when the top 24 bits of its hash lie below this."""
    dropout_gain: Any
    alibi_slopes: Any
    """Shaped like `lse`."""


class Backward(NamedTuple):
    grad_out: View
    grad_query: View
    grad_key: View
    grad_value: View
    normalisers: Any
    """Shaped like `lse`. huge_scores.py describes them."""
    grad_lse: Any
    delta: Any


class Rows(NamedTuple):
    """The queries or the keys of a tile."""

    batch: tl.tensor
    tokens: tl.tensor
    heads: tl.tensor
    real: tl.tensor
    """False for rows past the document's end."""
    begin: tl.tensor
    """With `end`, the span of keys that each query sees, or of queries that see each key."""
    end: tl.tensor


@triton.jit
def query_rows(
    spans: tl.tensor,
    tokens: tl.tensor,
    slot: Slot,
    key_head: tl.tensor,
    first: tl.tensor,
    V: tl.constexpr,
    ROWS: tl.constexpr,
) -> Rows:
    return query_rows_at(spans, tokens, slot, key_head, first + tl.arange(0, ROWS), V)


@triton.jit
def query_rows_at(
    spans: tl.tensor, tokens: tl.tensor, slot: Slot, key_head: tl.tensor, rows: tl.tensor, V: tl.constexpr
) -> Rows:
    positions = slot.query_begin + rows // V.group
    real = positions < slot.query_end
    begin, end = load_spans(spans, slot.batch, tokens, positions, real)
    return Rows(slot.batch, positions, key_head * V.group + rows % V.group, real, begin, end)


@triton.jit
def key_rows(
    spans: tl.tensor, tokens: tl.tensor, slot: Slot, key_head: tl.tensor, first: tl.tensor, KEYS: tl.constexpr
) -> Rows:
    return key_rows_at(spans, tokens, slot, key_head, first + tl.arange(0, KEYS))


@triton.jit
def key_rows_at(spans: tl.tensor, tokens: tl.tensor, slot: Slot, key_head: tl.tensor, positions: tl.tensor) -> Rows:
    real = positions < slot.key_end
    begin, end = load_spans(spans, slot.batch, tokens, positions, real)
    return Rows(slot.batch, positions, key_head, real, begin, end)


@triton.jit
def only(rows: Rows, wanted: tl.tensor) -> Rows:
    """The rows, with all but the wanted ones as if they lay past the document's end."""
    return Rows(rows.batch, rows.tokens, rows.heads, rows.real & wanted, rows.begin, tl.where(wanted, rows.end, 0))


@triton.jit
def hull(rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    """The smallest span that holds all of the rows' spans. It is empty if they all are."""
    used = rows.begin < rows.end
    end = tl.max(tl.where(used, rows.end, 0))
    return tl.min(tl.where(used, rows.begin, end)), end


@triton.jit
def addresses(view: View, rows: Rows, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    ALIGNMENT: tl.constexpr = V.alignment
    offsets = rows.batch.to(tl.int64) * view.batch_stride + tl.cast(rows.heads, tl.int64) * view.head_stride
    offsets = tl.multiple_of(offsets + rows.tokens.to(tl.int64) * view.token_stride, ALIGNMENT)
    return view.data + offsets[:, None] + columns[None, :]


@triton.jit
def _inside(wanted: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    if SIZE == BLOCK:
        return wanted[:, None]
    else:
        return wanted[:, None] & (tl.arange(0, BLOCK) < SIZE)[None, :]


@triton.jit
def load_tile(view: View, rows: Rows, V: tl.constexpr, VALUES: tl.constexpr) -> tl.tensor:
    """Load rows of the head size, or of the value size. Padding may hold NaN, so it loads as zeros."""
    SIZE: tl.constexpr = V.value_size if VALUES else V.head_size
    BLOCK: tl.constexpr = V.value_block if VALUES else V.head_block
    # Only holes put padding inside a document, and only then must the load wait for the spans.
    wanted = rows.begin < rows.end if V.holes else rows.real
    return tl.load(addresses(view, rows, tl.arange(0, BLOCK), V), _inside(wanted, SIZE, BLOCK), 0.0)


@triton.jit
def load_columns(view: View, rows: Rows, first: tl.tensor, V: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Load some columns of queries or keys."""
    inside = rows.real[:, None] & (first + tl.arange(0, COLUMNS) < V.head_size)[None, :]
    return tl.load(addresses(view, rows, tl.arange(0, COLUMNS), V) + first, inside, 0.0)


@triton.jit
def store_tile(view: View, rows: Rows, tile: tl.tensor, V: tl.constexpr, VALUES: tl.constexpr) -> None:
    """Store rows, with exact zeros for those whose span is empty."""
    SIZE: tl.constexpr = V.value_size if VALUES else V.head_size
    BLOCK: tl.constexpr = V.value_block if VALUES else V.head_block
    tile = tl.where((rows.begin < rows.end)[:, None], tile, 0.0).to(view.data.dtype.element_ty)
    tl.store(addresses(view, rows, tl.arange(0, BLOCK), V), tile, _inside(rows.real, SIZE, BLOCK))


@triton.jit
def row_offsets(rows: Rows, tokens: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where the rows lie in a tensor shaped like `lse`."""
    return (rows.batch.to(tl.int64) * V.heads + rows.heads) * tokens + rows.tokens


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, V: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    if a.shape[1] >= 16:
        return tl.dot(a, b, total, input_precision=V.precision)
    else:
        # Too short for `tl.dot`. Only the largest heads take such tiles, to fit shared memory.
        product = tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
        return product if total is None else total + product


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.zeros([ROWS, COLUMNS], tl.float32)
