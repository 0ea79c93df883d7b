"""The one reading of a batch. `read_batch` turns a model's inputs into a `Batch`, and nothing else reads their marks.

A *mark* is an input that tells where packed documents start. docs/transformers.md gives the rules that this follows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.core.checks import INDEX_DTYPES
from packattn.core.placeholder import Form, Placeholder, PlaceholderMask
from packattn.hf.batch.documents import (
    IGNORED_LABEL,
    at,
    document_begins,
    earliest,
    latest,
    previous_real,
    restrict,
    segment_starts,
    token_index,
    visible,
)
from packattn.hf.reason import refuse
from packattn.packing import restart
from packattn.prefixes.tree_mask import TreeMask

# The marks that do nothing else. The other two are the positions and the mask.
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
CACHES = ("cache", "past_key_values", "cache_params")
MARKS = ("attention_mask", "position_ids", *BOUNDARIES)
# Inputs that models hand down to every layer, and that mean nothing to attention.
PASSING_THROUGH = (
    *MARKS,
    *("cache_position", "encoder_attention_mask", "encoder_hidden_states", "image_grid_thw", "labels"),
    *("logits_to_keep", "max_length_k", "max_length_q", "mm_token_type_ids", "num_items_in_batch", "shift_labels"),
    *("token_type_ids", "video_grid_thw"),
    "margin",  # TRL's reward trainer hands the model its whole batch.
)
# The keyword that names the tensors of the caller's own, and travels down with them.
IGNORED = "packattn_ignored"
# Set on a cache: whether packed documents have filled it.
HOLDS_PACK = "packattn_holds_pack"


class Batch(NamedTuple):
    """What a model's inputs say about their `[B, T]` tokens. A tensor is None where there is nothing to say."""

    shape: tuple[int, int]
    mask: Any = None
    """The `attention_mask` for the model's own code: of 0 and 1 if it is 2-D, and cut into documents if it is 4-D."""
    positions: Tensor | None = None
    real: Tensor | None = None
    """The tokens that the mask shows, which alone are keys."""
    attending: Tensor | None = None
    """The tokens that are queries: all but the padding of a packed row. A masked token may belong to a document."""
    starts: Tensor | None = None
    """The first token of each document but a row's first."""
    needs_empty_cache: Tensor | None = None
    """True anywhere if the marks say that these tokens are not of the one document that a cache holds."""
    has_boundaries: bool = False
    """Whether offsets or `seq_idx` were given, which only a caller who packs does."""
    form: Form = "rows"
    tree: TreeMask | None = None
    """If the tokens lie in a tree. `real` is then None unless a masked token lies on one of its paths."""

    def is_dense(self) -> bool:
        """Whether the mask is a 4-D tensor, which is honoured as it stands."""
        return any(_is_dense(each) for each in each_mask(self.mask))

    def within(self, outer: "Batch") -> "Batch":
        """With what an outer model has read of the same tokens, from marks that it did not hand on."""
        # After a graph break this result outlives its graph, and Dynamo cannot rebuild one that `_replace` has made.
        return Batch(
            self.shape,
            self.mask,
            self.positions,
            self.real,
            form=self.form,
            attending=_join(torch.logical_and, self.attending, outer.attending),
            starts=_join(torch.logical_or, self.starts, outer.starts),
            needs_empty_cache=_join(_either, self.needs_empty_cache, outer.needs_empty_cache),
            has_boundaries=self.has_boundaries or outer.has_boundaries,
        )

    def may_be_packed(self) -> Tensor | None:
        """A single flag: whether some row is more than one text. None if the inputs have no way to say so."""
        flags = _join(_either, self.starts, self.needs_empty_cache)
        return None if flags is None else flags.any()

    def restarted(self, positions: Tensor, first: int) -> Tensor:
        """Positions that run through each row, made to count from `first` in each document of a packed row."""
        assert self.starts is not None
        starts = self.starts.to(positions.device)
        attending = torch.ones_like(starts) if self.attending is None else self.attending.to(starts.device)
        positions = positions.expand(*positions.shape[:-2], *self.shape)
        begins = latest(starts | (attending & (attending.cumsum(1) == 1))).clamp(min=0)
        within = (positions - positions.gather(-1, begins.expand_as(positions))).clamp(min=0) * attending + first
        return torch.where(starts.any(1, keepdim=True), within, positions)

    def shifted(self, labels: Tensor, already: bool = False) -> Tensor:
        """The label that each token predicts: that of the next token in its document. They may be `already` shifted."""
        starts = torch.zeros_like(labels, dtype=torch.bool) if self.starts is None else self.starts.to(labels.device)
        if self.real is None:
            ends = pad(starts, (-1, 1), value=not already)
            return (labels if already else labels.roll(-1, 1)).masked_fill(ends, IGNORED_LABEL)
        real = self.real.to(labels.device)
        attending = torch.ones_like(real) if self.attending is None else self.attending.to(labels.device)
        following = pad(earliest(attending), (-1, 1), value=self.shape[1])
        # A shifted label on a row's last token is its caller's to give, as when a document goes on in the next row.
        ends = torch.where(following < self.shape[1], at(starts, following), not already)
        has_no_key = starts.any(1, keepdim=True) & (latest(real) < document_begins(starts))
        return (labels if already else at(labels, following)).masked_fill(ends | has_no_key | ~attending, IGNORED_LABEL)


class Reading(NamedTuple):
    """What one mark says."""

    starts: Tensor
    key: Tensor | None
    """Equal for a masked token and the real token beside it, if by this mark they are of one document."""
    roots: Tensor
    """The starts that cannot be branches of a tree."""
    repeats: Tensor | None = None
    """The starts that only repeat a position, as the tokens of a picture may."""


def read_batch(
    inputs: Mapping[str, Any], shape: tuple[int, int], device: torch.device, first: int = 0, strict: bool = True
) -> Batch:
    """Read the marks among a model's keyword arguments. `first` is the position of a text's first token.

    What may be a hole or a new document is refused, or unless `strict` is a hole, as it is for other backends.
    """
    mask, positions = inputs.get("attention_mask"), _tensor("position_ids", inputs.get("position_ids"), device)
    own = [each for each in each_mask(mask) if isinstance(each, PlaceholderMask)]
    if own and own[0].form != "rows":
        # Any token may begin a branch or a rank's run, so whatever is refused at a document's start is refused.
        starts = torch.ones(shape, dtype=torch.bool, device=device)
        tree = mask if isinstance(mask, TreeMask) else None
        return Batch(shape, mask, positions, starts=starts, has_boundaries=True, form=own[0].form, tree=tree)
    if not own and not isinstance(mask, dict):
        mask = _tensor("attention_mask", mask, device)
    cache = given_cache(inputs)
    dense = [each for each in each_mask(mask) if _is_dense(each)]

    real, segments, needs_empty_cache = None, None, None
    if own:
        real = own[0].real_tokens()
    elif dense:
        real = _seen_keys(dense[0], shape[1], cache, 0)
    elif isinstance(mask, Tensor) and mask.dim() == 2:
        mask, real, segments, needs_empty_cache = _read_2d_mask(mask, shape[1], cache)
    real = None if real is None or real.shape[1] != shape[1] else real.to(device).expand(shape)

    needs_empty_cache = _join(_either, needs_empty_cache, getattr(cache, HOLDS_PACK, None))
    readings = _read_boundaries(inputs, real, shape, device)
    has_boundaries = len(readings) > 0
    if inputs.get("seq_idx") is not None and has_boundaries and (numbers := readings[0].key) is not None:
        needs_empty_cache = _join(_either, needs_empty_cache, numbers != 0)
    if positions is not None and shape[1] > 1:
        readings += _read_positions(positions.to(device), real, shape, first)
    batch = Batch(shape, mask, positions, real, None, None, needs_empty_cache, has_boundaries)
    if shape[1] <= 1:
        return batch
    if dense:
        return _under_dense_mask(batch, readings, dense[0], cache)
    if segments is not None:
        readings.append(_read_segments(segments.to(device).expand(shape), real))
    if len(readings) == 0:
        return batch
    starts = _any([each.starts for each in readings])
    if strict and real is not None and positions is not None and not has_boundaries:
        _refuse_ambiguous_hole(positions.to(device), real, starts, first)
    return batch._replace(starts=starts) if real is None else _place_masked_tokens(batch, starts, readings)


def each_mask(mask: Any) -> list[Any]:
    """A model may be given one mask, or one for each layer type."""
    return list(mask.values()) if isinstance(mask, dict) else [mask]


def given_cache(inputs: Mapping[str, Any]) -> Any:
    for name in CACHES:
        if inputs.get(name) is not None:
            return inputs[name]
    return None


def find_tokens(inputs: Mapping[str, Any]) -> Tensor | None:
    """`[B, T]` ids or `[B, T, width]` embeddings, if a model was given either."""
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    if ids is not None:
        return ids if isinstance(ids, Tensor) and ids.dim() > 1 else None
    return embeddings if isinstance(embeddings, Tensor) and embeddings.dim() > 1 else None


def holds_segments(mask: Tensor) -> Tensor:
    """`[B, 1]`: whether a row of a 2-D mask numbers more than one document."""
    return ((mask != 0) & (mask != mask.amax(1, keepdim=True))).any(1, keepdim=True)


def _tensor(name: str, value: Any, device: torch.device) -> Tensor | None:
    """A mark as a tensor, from a list or a NumPy array too."""
    if value is None or isinstance(value, Tensor):
        return value
    try:
        return torch.as_tensor(value).to(device, non_blocking=True)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"packattn: {name} must be a tensor, and is a {type(value).__name__}") from None


def _is_dense(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 4


def _join(how: Any, one: Tensor | None, other: Tensor | None) -> Tensor | None:
    if one is None or other is None:
        return other if one is None else one
    return how(one, other.to(one.device))


def _either(one: Tensor, other: Tensor) -> Tensor:
    return one.any() | other.any()


def _any(flags: list[Tensor]) -> Tensor:
    return flags[0] if len(flags) == 1 else torch.stack(flags).any(0)


def _own_keys(keys: int, tokens: int, cache: Any, device: torch.device) -> Tensor:
    """Where the tokens lie among the keys: last, unless a static cache has an unwritten tail."""
    index = torch.arange(tokens, device=device)
    if keys > tokens and getattr(cache, "is_compileable", False):
        return torch.minimum(index + cache.get_seq_length(), index + (keys - tokens))
    return index + (keys - tokens)


def _read_2d_mask(mask: Tensor, tokens: int, cache: Any) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The mask as 0 and 1, its real tokens, their segment ids, and the rows that number several documents."""
    numbers = mask.dtype != torch.bool and mask.numel() > 0
    several = holds_segments(mask) if numbers and mask.shape[1] != tokens else None
    if several is not None and (cache is None or mask.shape[1] < tokens):
        refuse(several, "an attention_mask of segment ids must have one entry for each token")
    whole = (mask != 0).to(mask.dtype) if numbers else mask
    if mask.shape[1] < tokens:
        return whole, None, None, None
    own = mask if mask.shape[1] == tokens else mask[:, _own_keys(mask.shape[1], tokens, cache, mask.device)]
    return whole, own != 0, own if numbers else None, several


def _read_segments(ids: Tensor, real: Tensor | None) -> Reading:
    starts = segment_starts(ids, real)
    # Among segment ids 0 is padding. A row of 0 and 1 leaves it to the other marks what a masked token is.
    numbered = ((ids != 0) & (ids != 1)).any(1, keepdim=True)
    return Reading(starts, ids * numbered, starts)


def _read_boundaries(
    inputs: Mapping[str, Any], real: Tensor | None, shape: tuple[int, int], device: torch.device
) -> list[Reading]:
    given = [None if isinstance(inputs.get(name), Placeholder) else inputs.get(name) for name in BOUNDARIES]
    offsets, key_offsets, numbers = [
        _tensor(name, value, device) for name, value in zip(BOUNDARIES, given, strict=True)
    ]
    readings = []
    if numbers is not None:
        if numbers.dim() > 2 or numbers.shape[-1:] != shape[1:] or numbers.shape[:-1] not in ((), (1,), shape[:1]):
            raise ValueError(f"packattn: seq_idx must be {list(shape)} like the tokens, got {list(numbers.shape)}")
        numbers = numbers.to(device).expand(shape)
        starts = segment_starts(numbers, real)
        readings.append(Reading(starts, numbers, starts))
    if offsets is not None or key_offsets is not None:
        starts = _offset_starts(offsets, key_offsets, shape, device)
        readings.append(Reading(starts, None if real is None else starts.cumsum(1), starts))
    return readings


def _offset_starts(
    offsets: Tensor | None, key_offsets: Tensor | None, shape: tuple[int, int], device: torch.device
) -> Tensor:
    """`cu_seq_lens_q` counts through the rows, and may repeat an offset or stop short of the end."""
    unequal = "cu_seq_lens_k must equal cu_seq_lens_q. For packed cross attention, call packattn.varlen_attention"
    if offsets is None or (key_offsets is not None and key_offsets.shape != offsets.shape):
        raise ValueError(f"packattn: {unequal}")
    if offsets.dtype not in INDEX_DTYPES or offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(
            "packattn: cu_seq_lens_q must be [documents + 1] int32 or int64 offsets, "
            f"got {offsets.dtype} of shape {tuple(offsets.shape)}"
        )
    total = shape[0] * shape[1]
    wrong = (offsets != offsets.cummax(0).values) | (offsets > total) | (offsets[0] != 0)
    refuse(wrong, "cu_seq_lens_q must rise from 0 to at most batch size x length")
    if key_offsets is not None and key_offsets is not offsets:
        refuse(key_offsets.to(offsets.device) != offsets, unequal)
    index = offsets.to(device, torch.int64, non_blocking=offsets.is_cpu).clamp(0, total)
    marked = torch.zeros(total + 1, dtype=torch.bool, device=device).index_fill(0, index, True)[:total].view(shape)
    return marked & (token_index(marked) > 0)


def text_positions(positions: Tensor) -> Tensor | None:
    """The positions that count one for each token, if there are any. Of four axes, the first is the text's."""
    if positions.dim() < 3:
        return positions
    return positions[0] if positions.dim() == 3 and positions.shape[0] in (1, 4) else None


def _read_positions(positions: Tensor, real: Tensor | None, shape: tuple[int, int], first: int) -> list[Reading]:
    if positions.dim() > 3 or positions.shape[-1:] != shape[1:] or positions.shape[-2:-1] not in ((), (1,), shape[:1]):
        # The model adds tokens of its own, or has a layout of its own.
        if positions.dim() and positions.shape[-1] > 1:
            message = f"position_ids that restart must be [batch, {shape[1]}] or [axes, batch, {shape[1]}]"
            refuse((positions[..., 1:] <= first) & (positions[..., :-1] > first), message)
        return []
    text = text_positions(positions)
    counts = (positions[0] if text is None else text).expand(shape)
    previous, follows = previous_real(counts, real)
    roots = counts <= first
    starts = restart(counts, previous, first)
    if positions.dim() == 3:
        # Within a picture the axes differ, and stall and fall. Only a document's first token is 0 on all of them.
        origin = (positions == 0).all(0)
        if text is None:
            is_text = (positions == counts).all(0)
            roots, starts = origin.expand(shape), starts & is_text & is_text.roll(1, 1) & is_text.roll(2, 1)
        starts = starts | origin
    starts = starts & follows
    repeats = starts & (counts == previous)
    if real is None:
        return [Reading(starts, None, starts & roots, repeats)]
    # Padding may count as a document of its own, as that of `pad_packed` does. A constant filler marks nothing.
    counts_up = pad(~real & (counts == counts.roll(1, 1) + 1), (-1, 1))
    starts = starts | (~real & roots & counts_up & (real.cumsum(1) > 0))
    key = torch.where(real | (counts >= first), counts - token_index(counts), -2 * shape[1])
    return [Reading(starts, key, starts & roots, repeats)]


def _refuse_ambiguous_hole(positions: Tensor, real: Tensor, starts: Tensor, first: int) -> None:
    """Positions 0, 0, 1 with the middle token masked may be one text with a hole, or two texts."""
    counts = text_positions(positions)
    if counts is None or counts.shape[-1:] != real.shape[1:] or counts.shape[:-1] not in ((), (1,), real.shape[:1]):
        return
    counts = counts.expand(real.shape)
    previous, follows = previous_real(counts, real)
    after_masked_first = (~real & (counts == first)).roll(1, 1)
    refuse(
        follows & (previous == first) & (counts == first + 1) & after_masked_first & ~starts,
        "a masked token repeats the first position just after a text's first token, which may or may not start a "
        "document. Pass seq_idx too, or give a hole another position",
    )


def _place_masked_tokens(batch: Batch, starts: Tensor, readings: list[Reading]) -> Batch:
    """In a packed row a masked token is padding, unless every mark puts it in the document before or after it."""
    assert batch.real is not None
    before, after = latest(batch.real), earliest(batch.real)
    with_earlier, with_later = before >= 0, after < batch.shape[1]
    if batch.positions is None:
        # Offsets and `seq_idx` have no way to leave out the padding on a row's left.
        with_later = with_later & with_earlier
    for key in [each.key for each in readings if each.key is not None]:
        with_earlier, with_later = with_earlier & (key == at(key, before)), with_later & (key == at(key, after))
    owner = torch.where((with_later & ~with_earlier) | (before < 0), after, before)
    document = at(starts.cumsum(1), owner).cummax(1).values
    attending = with_earlier | with_later | ~starts.any(1, keepdim=True)
    return batch._replace(attending=attending, starts=pad(document.diff() > 0, (1, 0)))


def _seen_keys(mask: Tensor, tokens: int, cache: Any, back: int | Tensor) -> Tensor | None:
    """Whether each token sees the one that lies `back` before it, under a 4-D mask."""
    if mask.shape[3] < tokens or mask.shape[2] not in (1, tokens):
        return None
    keys = (_own_keys(mask.shape[3], tokens, cache, mask.device) - back).clamp(min=0).view(-1, 1, tokens, 1)
    rows, heads = max(mask.shape[0], keys.shape[0]), mask.shape[1]
    return visible(mask.expand(rows, -1, tokens, -1).gather(3, keys.expand(rows, heads, -1, -1))).any(1)[..., 0]


def _under_dense_mask(batch: Batch, readings: list[Reading], dense: Tensor, cache: Any) -> Batch:
    """A 4-D mask stands as it is, and may describe a tree. It gains only the boundaries that it has plainly missed."""
    real, (_, tokens) = batch.real, batch.shape
    if real is None:
        for reading in readings:
            refuse(reading.starts, "packed documents need a 4-D attention_mask with a row for each token")
        return batch
    dense, index = dense.to(real.device), token_index(real)
    previous, follows = previous_real(index.expand(batch.shape), real)
    keys = torch.arange(dense.shape[3], device=real.device)
    own = _own_keys(dense.shape[3], tokens, cache, real.device)
    sees_earlier = (visible(dense).any(1) & (keys < own[:, None])).any(2)
    starts = follows & ~sees_earlier
    if len(readings) == 0:
        return batch._replace(starts=starts)
    sees_previous = _seen_keys(dense, tokens, cache, index - previous)
    assert sees_previous is not None

    def find_missed(marks: list[Tensor]) -> tuple[Tensor, Tensor]:
        # A boundary at padding is one at the next real token.
        marked = segment_starts(_any(marks).cumsum(1), real)
        roots = segment_starts((_any(marks) & _any([each.roots for each in readings])).cumsum(1), real)
        return marked, (marked & sees_previous) | (roots & sees_earlier)

    # A repeated position may be a picture's. It is a document's only if the mask has missed a plainer boundary too.
    plain = [each.starts if each.repeats is None else each.starts & ~each.repeats for each in readings]
    misses_some = find_missed(plain)[1].any()
    marked, missed = find_missed([*plain, _any([each.starts for each in readings]) & misses_some])
    return batch._replace(mask=_cut(batch.mask, missed, cache), starts=starts | marked)


def _cut(mask: Any, starts: Tensor, cache: Any) -> Any:
    if isinstance(mask, dict):
        return {layer_type: _cut(each, starts, cache) for layer_type, each in mask.items()}
    if not _is_dense(mask):
        return mask
    document, tokens = starts.to(mask.device).cumsum(1), starts.shape[1]
    keys = torch.arange(mask.shape[3], device=mask.device) - _own_keys(mask.shape[3], tokens, cache, mask.device)[0]
    return restrict(mask, (document[:, :, None] == document[:, None, keys.clamp(0, tokens - 1)])[:, None])
