"""The mask object that travels from transformers' mask function to every layer of one type."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn.core.placeholder import Form, PlaceholderMask
from packattn.hf.batch.documents import document_begins, document_ends, same_document
from packattn.hf.batch.marks import Batch, text_positions
from packattn.hf.reason import UNPACK, refuse
from packattn.plan import Plan, plan_intervals


class Spans(NamedTuple):
    """Query `i` sees key `j` when `first[i] <= j < last[i]`, `i < until[j]` and `dense[i, j]`.

    Indices count from the first key that the layer holds, so those of tokens that left a sliding cache are negative.
    """

    first: Tensor
    last: Tensor
    until: Tensor | None
    own: Tensor
    """`[Tq]`: each query's own key."""
    begin: Tensor
    """`[B, 1]` or `[B, Tq]`: the first token of each query's document."""
    cached: Tensor | None = None
    """`[B, 1]`: how many real tokens come before the first query, if there is a cache."""
    dense: Tensor | None = None
    """`[B, 1, Tq, Tk]` booleans, for a pattern that is not one interval a query."""


class Geometry(NamedTuple):
    key_tokens: int
    key_offset: int = 0
    """The first key's index in its row."""
    cross: bool = False
    """Whether the keys come from another sequence than the queries."""
    chunk: int | None = None
    selects: bool = False
    """Whether the model selects keys, as DeepSeek-V3.2 does."""
    tree: bool = False
    """Whether the plan is a tree's. The spans then only hold each token's position, as `own - begin`."""
    group: Any = None
    """The ranks across which the rows are split, if they are. The mask is still that of the whole rows."""


class PackattnMask(PlaceholderMask):
    """Not a tensor, so that a model which would bypass the backend fails, where with None it would see future tokens.

    `plan` is None until the documents are known. A mask with a plan is final: nothing cuts it again.
    """

    ndim = 4  # Tells transformers that the mask is prepared.

    def __init__(
        self, spans: Spans, geometry: Geometry, plan: Plan | None = None, unread: tuple[str, ...] = ()
    ) -> None:
        self.spans, self.geometry, self.plan = spans, geometry, plan
        self.unread = unread
        """Marks that the model was not given. If a layer gets one, the model made it where packattn did not see."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.spans.first.shape[0], 1, self.spans.first.shape[1], self.geometry.key_tokens

    @property
    def form(self) -> Form:  # type: ignore[override]
        return "split" if self.geometry.group is not None else "tree" if self.geometry.tree else "rows"

    def real_tokens(self) -> Tensor | None:
        until, own = self.spans.until, self.spans.own
        return None if until is None or self.geometry.cross else until[:, own] > 0

    def __getitem__(self, index: Any) -> "PackattnMask":
        """Only `mask[:, :, -n:, :]`, with which Gemma 4 drops the queries whose logits are not needed."""
        whole = slice(None)
        if self.geometry.selects and index == (whole, 0, whole, whole):
            return self  # On its way to an indexer, which hands it back.
        if not isinstance(index, tuple) or len(index) != 4 or not all(isinstance(part, slice) for part in index):
            self._refuse()
        rows = index[2]
        if index != (whole, whole, slice(rows.start, None), whole):
            self._refuse()
        if not rows.start:
            return self
        self._check_not_a_tree()
        first, last, until, own, begin, _, dense = self.spans
        kept = own[rows]
        spans = Spans(
            first[:, rows],
            last[:, rows],
            None if until is None else until - (own.shape[0] - kept.shape[0]),
            kept,
            begin.expand_as(first)[:, rows],
            dense=None if dense is None else dense[:, :, rows],
        )
        return PackattnMask(spans, self.geometry).planned(None)

    def is_floating_point(self) -> bool:
        """With `&`, how qwen4 on transformers 5.17 joins its mask to its selection of keys, which is the mask again."""
        return False if self.geometry.selects else self._refuse()

    def __and__(self, other: Any) -> "PackattnMask":  # type: ignore[override]
        return self if other is self else self._refuse()

    def planned(self, batch: Batch | None, unread: tuple[str, ...] = ()) -> "PackattnMask":
        """This mask cut into the batch's documents, and planned."""
        spans, geometry = self.spans, self.geometry
        first, last, until, own, begin, cached, dense = spans
        starts = None if batch is None or batch.starts is None or geometry.cross else batch.starts.to(own.device)
        if batch is not None and cached is not None:
            _check_continuation(cached, batch)
        if batch is not None and batch.attending is not None:
            last = last * batch.attending.to(own.device)
            # Padding has no keys, and only a mask with `until` may hold such queries.
            until = last.new_full((last.shape[0], geometry.key_tokens), last.shape[1]) if until is None else until
        if starts is not None:
            opened = document_begins(starts)
            begin = torch.where(opened > 0, opened + own[0], begin)
            first, last = torch.maximum(first, begin), torch.minimum(last, document_ends(starts) + own[0])
            if dense is not None:
                keys = torch.arange(geometry.key_tokens, device=own.device) - own[0]
                dense = dense & same_document(starts)[..., keys.clamp(0, own.shape[0] - 1)]
        if geometry.chunk is not None:
            first = own - (own - begin) % geometry.chunk
        spans = Spans(first, last, until, own, begin, cached, dense)
        return PackattnMask(spans, geometry, plan_intervals(first, last, until, geometry.key_tokens), unread)

    def to_dense(self) -> Tensor:
        self._check_not_a_tree()
        first, last, until, *_, dense = self.spans
        if dense is not None:
            return dense
        keys = torch.arange(self.geometry.key_tokens, device=first.device)
        seen = (first[..., None] <= keys) & (keys < last[..., None])
        if until is not None:
            seen = seen & (torch.arange(first.shape[1], device=first.device)[:, None] < until[:, None])
        return seen[:, None]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackattnMask":
        """The mask on another device, for models that are spread over several."""
        if isinstance(device, torch.dtype):
            self._refuse()

        def move(parts: tuple[Any, ...]) -> list[Any]:
            return [part.to(device, non_blocking=non_blocking) if isinstance(part, Tensor) else part for part in parts]

        return PackattnMask(Spans(*move(self.spans)), self.geometry, self.plan and Plan(*move(self.plan)), self.unread)

    def _check_not_a_tree(self) -> None:
        if self.geometry.tree:
            raise ValueError(f"packattn: this model's attention depends on a token's index in the row. {UNPACK}")


def _check_continuation(cached: Tensor, batch: Batch) -> None:
    """A cache does not record where its documents start, so only one document a row may continue from it."""
    message = (
        "a cache that holds tokens can only continue one document a row, and these inputs mark another, or their "
        "positions lag behind it. Give each sequence its own row, and pad prompts on the left"
    )
    marks = [flags.to(cached.device) for flags in (batch.starts, batch.needs_empty_cache) if flags is not None]
    if batch.positions is not None and batch.positions.shape[-1] == batch.shape[1]:
        positions = batch.positions.to(cached.device)
        text = text_positions(positions)
        lags = (positions == 0).all(0) if text is None else text < cached
        marks.append(lags if batch.real is None else lags & batch.real.to(cached.device))
    for flags in marks:
        refuse(flags & (cached > 0), message)
