"""The mask object that travels from transformers' mask function to every layer of one type."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from packattn.api import plan_intervals, plan_tree
from packattn.hf.batch import Batch, text_positions
from packattn.hf.documents import UNPACK, document_begins, document_ends, refuse, same_document
from packattn.hf.placeholder import Form, PlaceholderMask
from packattn.hf.traits import has_cross_attention
from packattn.hf.tree_mask import TreeMask
from packattn.plan import Plan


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


class Layout(NamedTuple):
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

    def __init__(self, spans: Spans, layout: Layout, plan: Plan | None = None, unread: tuple[str, ...] = ()) -> None:
        self.spans, self.layout, self.plan = spans, layout, plan
        self.unread = unread
        """Marks that the model was not given. If a layer gets one, the model made it where packattn did not see."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.spans.first.shape[0], 1, self.spans.first.shape[1], self.layout.key_tokens

    @property
    def form(self) -> Form:  # type: ignore[override]
        return "split" if self.layout.group is not None else "tree" if self.layout.tree else "rows"

    def real_tokens(self) -> Tensor | None:
        until, own = self.spans.until, self.spans.own
        return None if until is None or self.layout.cross else until[:, own] > 0

    def __getitem__(self, index: Any) -> "PackattnMask":
        """Only `mask[:, :, -n:, :]`, with which Gemma 4 drops the queries whose logits are not needed."""
        whole = slice(None)
        if self.layout.selects and index == (whole, 0, whole, whole):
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
        return PackattnMask(spans, self.layout).planned(None)

    def is_floating_point(self) -> bool:
        """With `&`, how qwen4 on transformers 5.17 joins its mask to its selection of keys, which is the mask again."""
        return False if self.layout.selects else self._refuse()

    def __and__(self, other: Any) -> "PackattnMask":  # type: ignore[override]
        return self if other is self else self._refuse()

    def planned(self, batch: Batch | None, unread: tuple[str, ...] = ()) -> "PackattnMask":
        """This mask cut into the batch's documents, and planned."""
        spans, layout = self.spans, self.layout
        first, last, until, own, begin, cached, dense = spans
        starts = None if batch is None or batch.starts is None or layout.cross else batch.starts.to(own.device)
        if batch is not None and cached is not None:
            _check_continuation(cached, batch)
        if batch is not None and batch.attending is not None:
            last = last * batch.attending.to(own.device)
            # Padding has no keys, and only a mask with `until` may hold such queries.
            until = last.new_full((last.shape[0], layout.key_tokens), last.shape[1]) if until is None else until
        if starts is not None:
            opened = document_begins(starts)
            begin = torch.where(opened > 0, opened + own[0], begin)
            first, last = torch.maximum(first, begin), torch.minimum(last, document_ends(starts) + own[0])
            if dense is not None:
                keys = torch.arange(layout.key_tokens, device=own.device) - own[0]
                dense = dense & same_document(starts)[..., keys.clamp(0, own.shape[0] - 1)]
        if layout.chunk is not None:
            first = own - (own - begin) % layout.chunk
        spans = Spans(first, last, until, own, begin, cached, dense)
        return PackattnMask(spans, layout, plan_intervals(first, last, until, layout.key_tokens), unread)

    def along(self, tree: TreeMask, window: int | None) -> "PackattnMask":
        """Plan a tree in place of this mask of its whole row, whose `window` counts a token and those before it."""
        first, last, _, own, _, cached, dense = self.spans
        tokens = tree.positions.shape[1]
        if cached is not None or self.shape != (1, 1, tokens, tokens):
            raise ValueError(f"packattn: this model attends over other tokens than its tree's {tokens}. {UNPACK}")
        # Qwen2-MoE builds a mask that it does not use, with a window of 0.
        earlier = -1 if window is None else max(window - 1, 0)
        low = torch.zeros_like(own) if window is None else (own - earlier).clamp(min=0)
        if dense is None:
            differs = (first != low) | (last != own + 1)
        else:
            differs = dense != ((low[:, None] <= own) & (own <= own[:, None]))
        refuse(differs, f"this model's mask is not plainly causal, so it cannot take a tree. {UNPACK}")
        plan = plan_tree(tree.cu_seqlens, tree.parents, tokens, earlier, own.device)
        spans = Spans(first, last, None, own, own - tree.positions.to(own.device))
        return PackattnMask(spans, Layout(tokens, selects=self.layout.selects, tree=True), plan)

    def to_dense(self) -> Tensor:
        self._check_not_a_tree()
        first, last, until, *_, dense = self.spans
        if dense is not None:
            return dense
        keys = torch.arange(self.layout.key_tokens, device=first.device)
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

        return PackattnMask(Spans(*move(self.spans)), self.layout, self.plan and Plan(*move(self.plan)), self.unread)

    def _check_not_a_tree(self) -> None:
        if self.layout.tree:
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


def read_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    config: PreTrainedConfig | None = None,
    **options: Any,
) -> PackattnMask:
    """Turn the arguments of a transformers mask function into spans, without building `[Tq, Tk]`."""
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"packattn: attention_mask must be 2-D or 4-D, got shape {tuple(attention_mask.shape)}")
    # Only the bidirectional mask builders pass this keyword.
    causal = "allow_is_bidirectional_skip" not in options
    cross = not causal and (q_length != kv_length or has_cross_attention(config))
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    index = torch.arange(q_length, device=device)
    own = index + (q_offset - kv_offset)
    dense = None
    if use_vmap:
        first, last = own.new_zeros(batch_size, q_length), own.new_full((batch_size, q_length), kv_length)
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        dense = sdpa_mask(
            *sizes, mask_function, attention_mask, allow_is_causal_skip=False, use_vmap=True, device=device
        )
    elif mask_function is causal_mask_function and local_size is None:
        first, last = own.new_zeros(batch_size, q_length), (own + 1).expand(batch_size, -1)
    elif mask_function is bidirectional_mask_function and local_size is None:
        first, last = own.new_zeros(batch_size, q_length), own.new_full((batch_size, q_length), kv_length)
    else:
        window = None if chunked else local_size
        first, last = _probe(mask_function, batch_size, own, kv_offset, kv_length, causal, window)

    has_cache = not cross and (isinstance(q_offset, Tensor) or q_offset != 0)
    begin, until = own.new_full((batch_size, 1), -kv_offset), None
    cached = own[:1] - begin if has_cache else None
    if attention_mask is not None:
        # It starts at the row's first token, and stops short of a static cache's unwritten tail.
        real = pad(attention_mask, (0, max(kv_offset + kv_length - attention_mask.shape[1], 0))).expand(batch_size, -1)
        until = real[:, kv_offset : kv_offset + kv_length] * q_length
        seen = real.cumsum(1)
        begin = begin + (seen == 0).sum(1, keepdim=True)
        if has_cache:
            cached = pad(seen, (1, 0))[:, own[:1] + kv_offset]
    selects = hasattr(config, "index_topk") or hasattr(config, "indexer_budget")
    layout = Layout(kv_length, kv_offset, cross, local_size if chunked else None, selects)
    return PackattnMask(Spans(first, last, until, own, begin, cached, dense), layout)


def read_tree(tree: TreeMask, batch_size: int, q_length: int, **arguments: Any) -> PackattnMask:
    """Plan a tree, from the arguments of a transformers mask function."""
    if "allow_is_bidirectional_skip" in arguments:
        raise ValueError(
            "packattn: this model attends both ways, so a prefix depends on what follows it and cannot be shared. "
            "Pack whole documents instead"
        )
    window = arguments.get("local_size")
    if window is None and arguments.get("use_vmap"):
        # Gemma 3 passes its window as an overlay. If this is another overlay, the mask is refused.
        window = getattr(arguments.get("config"), "sliding_window", None)
    return read_mask(batch_size, q_length, **arguments).along(tree, window)


def _probe(
    mask_function: Callable[..., Any],
    batch: int,
    own: Tensor,
    key_offset: int,
    key_tokens: int,
    causal: bool,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """Each query's interval, from whether neighbouring tokens see each other.

    Apart from its window, transformers' own mask is made of runs: documents, and blocks that see both ways.
    """
    tokens = own.shape[0]
    rows, token = torch.arange(batch, device=own.device)[:, None], (own + key_offset)[None]
    # The first token stands in for its own neighbour, which keeps every index within the closure's tensors.
    before, later = torch.maximum(token - 1, token[:, :1]), token > token[:, :1]
    head = rows.new_zeros(())
    opens_run = ~mask_function(rows, head, token, before).expand(batch, tokens) & later
    opens_block = ~mask_function(rows, head, before, token).expand(batch, tokens) & later

    run, block_end = document_begins(opens_run), document_ends(opens_block)
    first, last = (run + own[0]) * (run > 0), block_end + own[0]
    if not causal:
        last = last.masked_fill(block_end == tokens, key_tokens)
    if window is None:
        return first, last
    if causal:
        # A block is added to the window, and may reach past it.
        return torch.maximum(first, torch.minimum(own - window + 1, document_begins(opens_block) + own[0])), last
    return torch.maximum(first, own - window), torch.minimum(last, own + window + 1)
