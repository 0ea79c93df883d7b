"""Finds the documents in a mask given as one interval of keys a query, at fixed shapes and with no host sync."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.compat.torch import assert_async
from packattn.plan import cpu, planners
from packattn.plan.format import Documents


def plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    if first.is_cpu:
        return cpu.plan_intervals(first, last, until, key_tokens)
    documents = find_documents(first, last, until, key_tokens)
    return documents.queries, documents.keys, planners.list_slots(documents)


def find_documents(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> Documents:
    """Split each row wherever the queries on the two sides share no key. Most of the documents are empty."""
    batch, query_tokens = first.shape
    first, last = first.long().clamp(0, key_tokens), last.long().clamp(0, key_tokens)
    key_positions = torch.arange(key_tokens, device=first.device).repeat(batch, 1)
    if until is not None:
        first, last = _trim_holes(first, last, until > 0, key_positions)

    # From `low` to `high`: the narrowest intervals that contain the real ones, and whose ends never fall.
    blind = first >= last
    low = _least_from_here(first.masked_fill(blind, key_tokens))
    high = last.masked_fill(blind, 0).cummax(1).values
    high_before = pad(high, (1, 0))

    # Shapes must not depend on data, so each query gets two documents: one for the unseen keys before it, and one that
    # starts at it. Both are empty unless the query opens a document. A run of queries that see no key opens only one.
    opens = (high_before[:, :-1] <= low) & ~(blind & pad(blind, (1, 0))[:, :-1])
    query_starts = torch.arange(query_tokens, device=first.device) * opens
    key_starts = torch.stack([high_before[:, :-1], torch.where(blind, high, low)], 2) * opens[..., None]
    query_offsets = pad(query_starts.cummax(1).values.repeat_interleave(2, 1), (0, 1), value=query_tokens)
    key_offsets = torch.cat([key_starts.flatten(1).cummax(1).values, high_before[:, -1:]], 1)

    # A document is irregular if a query's interval is narrower than `low` to `high`, or `until` shortens a key's span.
    queries = torch.stack([torch.where(blind, high, first), torch.where(blind, high, last)], 2).int()
    seen_from = torch.searchsorted(high, key_positions, right=True)
    seen_to = torch.searchsorted(low, key_positions, right=True)
    uneven = torch.where(blind, low < high, (first != low) | (last != high))
    irregular = None
    if until is None:
        assert_async(~uneven.any(), "packattn: without until, first and last must rise within a document")
    else:
        cut = (until < seen_to) & (seen_from < seen_to)
        irregular = _any_between(uneven, query_offsets) | _any_between(cut, key_offsets)
        seen_to = torch.minimum(seen_to, until.clamp(min=0))
    return Documents(queries, torch.stack([seen_from, seen_to], 2).int(), query_offsets, key_offsets, irregular)


def _trim_holes(first: Tensor, last: Tensor, real: Tensor, key_positions: Tensor) -> tuple[Tensor, Tensor]:
    """Move both ends of each interval onto real keys, so that padding around a document leaves it regular."""
    key_tokens = real.shape[1]
    next_real = pad(_least_from_here(key_positions.masked_fill(~real, key_tokens)), (0, 1), value=key_tokens)
    end_of_real = pad(((key_positions + 1) * real).cummax(1).values, (1, 0))
    return next_real.gather(1, first), end_of_real.gather(1, last)


def _least_from_here(values: Tensor) -> Tensor:
    return values.flip(1).cummin(1).values.flip(1)


def _any_between(flags: Tensor, offsets: Tensor) -> Tensor:
    return pad(flags.cumsum(1), (1, 0)).gather(1, offsets).diff() > 0
