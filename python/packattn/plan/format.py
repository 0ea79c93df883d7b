"""The plan: the one form in which every kernel learns what attends to what. docs/glossary.md defines its words.

A plan depends on the mask alone, so every layer and the backward can share it. Kernels only read it.

Every query and key of a batch row belongs to one document. Padding is a document too, with no keys or with no queries.
A document is *regular* when both ends of its queries' spans rise with the query, and no `until` hides a key inside a
span. The keys' spans then describe the same mask as the queries', and a kernel may use whichever suits it.

A document takes one *slot* for each `SLOT_TOKENS` of its queries or of its keys, whichever are more. Slots are sorted
by *class*, and by position within a class. Class 0 holds the irregular documents. The last class holds those of up to
16 tokens, and each class before it doubles that bound, so long documents come first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packattn.core.replay import empty, step

# csrc/params.h mirrors these.
SLOT_TOKENS = 128
SLOT_WORDS = 8
CLASSES = 16
HEADER_ROWS = CLASSES // SLOT_WORDS
# Positions are 32-bit, with room to add a window to one.
MAX_TOKENS = 2**29

CUTS = ("", "branches", "holes")


class Plan(NamedTuple):
    """Query `i` sees key `j` when `j` is in the span `queries[i]` and `i` is in the span `keys[j]`."""

    queries: Tensor
    """`[B, Tq, 2]` int32: the keys that each query sees, as begin and end."""
    keys: Tensor
    """`[B, Tk, 2]` int32: the queries that may see each key. A key whose span is empty loads as zeros."""
    slots: Tensor
    """`[rows, SLOT_WORDS]` int32. The first `HEADER_ROWS` hold the number of slots up to the end of each class.

    Each later row is a slot. Words 0 to 6 describe its document: the span of its queries, the span of its keys, its
    batch row, its first slot and its number of slots. For trees, word 7 is the slot's *reach*, the latest end of its
    own keys' spans, and otherwise it is 0. Rows past the end of the last class are unwritten.
    """
    cuts: str
    """What may make a document irregular: nothing (""), a tree's "branches", or any `until`, such as "holes"."""


class Documents(NamedTuple):
    """What a planner lists the slots from: a plan's spans, and its documents as `[B, documents + 1]` offsets."""

    queries: Tensor
    keys: Tensor
    query_offsets: Tensor
    key_offsets: Tensor
    irregular: Tensor | None
    """`[B, documents]` flags, or None if all are regular."""


class Document(NamedTuple):
    batch: int
    queries: slice
    keys: slice


def window_side(distance: int) -> int:
    """One side of a window as the planners take it: unlimited is a distance that no document has."""
    return distance if 0 <= distance < MAX_TOKENS else MAX_TOKENS


def count_slot_rows(batch: int, documents: int, query_tokens: int, key_tokens: int) -> int:
    """Room for the header, the slots of any `documents` documents a row, and those of the padding on each side."""
    return HEADER_ROWS + batch * (documents + 2 + (query_tokens + key_tokens) // SLOT_TOKENS)


def empty_slots(batch: int, documents: int, query_tokens: int, key_tokens: int, device: torch.device) -> Tensor:
    rows = count_slot_rows(batch, documents, query_tokens, key_tokens)
    return step(torch.empty, rows, SLOT_WORDS, dtype=torch.int32, device=device)


def empty_plan(
    documents: int, query_tokens: int, key_tokens: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The unwritten tensors of a plan for one row."""
    slots = empty_slots(1, documents, query_tokens, key_tokens, device)
    return empty(slots, 1, query_tokens, 2), empty(slots, 1, key_tokens, 2), slots


def empty_intervals_plan(first: Tensor, key_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same for a mask of `[B, Tq]` intervals, which has room for two documents a query."""
    batch, query_tokens = first.shape
    slots = empty_slots(batch, 2 * query_tokens, query_tokens, key_tokens, first.device)
    return empty(slots, batch, query_tokens, 2), empty(slots, batch, key_tokens, 2), slots


def read_documents(slots: Tensor) -> list[Document]:
    """Copy the documents to the host, which waits for the device."""
    rows = slots.tolist()
    used = rows[HEADER_ROWS : HEADER_ROWS + rows[HEADER_ROWS - 1][-1]]
    return [
        Document(slot[4], slice(*slot[0:2]), slice(*slot[2:4])) for index, slot in enumerate(used) if slot[5] == index
    ]


def count_visible_pairs(queries: Tensor, keys: Tensor) -> int:
    """How many pairs of a query and a key the mask lets through. This waits for the device."""
    total, step = 0, 256
    for query_spans, key_spans in zip(queries.cpu(), keys.cpu(), strict=True):
        for start in range(0, len(query_spans), step):
            first, last = query_spans[start : start + step, :, None].unbind(1)
            rows, columns = (
                torch.arange(start, start + len(first))[:, None],
                torch.arange(int(first.min()), int(last.max())),
            )
            total += int(((first <= columns) & (columns < last) & (rows < key_spans[columns, 1])).sum())
    return total
