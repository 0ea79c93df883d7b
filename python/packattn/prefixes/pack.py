"""`pack_prefixes`: sequences as one row in which each common prefix appears once, and the way back."""

import math
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.prefixes.copies import take_rows
from packattn.prefixes.log_probs import pick_log_probs
from packattn.prefixes.tree_mask import TreeMask
from packattn.prefixes.trie import merge


class Scored(NamedTuple):
    """The tokens that follow the prompts. One that several sequences share is scored once."""

    rows: Tensor
    """The indices in the row whose logits predict any of them."""
    slots: Tensor
    """For each, which of `rows` predicts it."""
    tokens: Tensor
    order: Tensor
    """Which of them each sequence has, in turn."""


@dataclass(frozen=True, eq=False)
class PrefixPack:
    """What `pack_prefixes` returns."""

    inputs: dict[str, Any]
    """A model's keyword arguments: `[1, T]` `input_ids` and `position_ids`, and the tree as `attention_mask`."""
    logits_to_keep: Tensor
    """Pass this to the model too, and it computes only the logits that `log_probs` reads."""
    _index: Tensor = field(repr=False)
    _lengths: list[int] = field(repr=False)
    _scored: Scored = field(repr=False)
    _scored_lengths: list[int] = field(repr=False)

    @property
    def cu_seqlens(self) -> Tensor:
        """With `parents`, the tree as `varlen_attention` takes it."""
        return self.inputs["attention_mask"].cu_seqlens

    @property
    def parents(self) -> Tensor:
        return self.inputs["attention_mask"].parents

    def unpack(self, tensor: Tensor) -> list[Tensor]:
        """`[1, T, ...]` or `[T, ...]` becomes one `[length, ...]` tensor for each sequence, in the order given."""
        tokens = self.inputs["input_ids"].shape[1]
        if not isinstance(tensor, Tensor) or (tensor.shape[:2] != (1, tokens) and tensor.shape[:1] != (tokens,)):
            raise ValueError(f"packattn: tensor must be [1, {tokens}, ...] or [{tokens}, ...], got {_describe(tensor)}")
        row = tensor.squeeze(0) if tensor.shape[:2] == (1, tokens) else tensor
        return list(take_rows(row, self._index.to(row.device)).split(self._lengths))

    def log_probs(self, logits: Tensor, temperature: float = 1.0) -> list[Tensor]:
        """For each sequence, the log-probability of each token after its prompt, in at least fp32.

        `logits` is the model's `[1, T, vocabulary]` output, or what it gives under `logits_to_keep`.
        """
        tokens, kept = self.inputs["input_ids"].shape[1], self.logits_to_keep.shape[0]
        if not isinstance(logits, Tensor) or logits.shape[:-1] not in ((1, tokens), (1, kept)):
            raise ValueError(
                f"packattn: logits must be [1, {tokens}, vocabulary], or [1, {kept}, vocabulary] under this pack's "
                f"logits_to_keep, got {_describe(logits)}"
            )
        if not 0 < temperature < math.inf:
            raise ValueError(f"packattn: temperature must be positive and finite, got {temperature}")
        rows, slots, targets, order = (part.to(logits.device) for part in self._scored)
        if logits.shape[1] != tokens:
            rows = torch.arange(rows.shape[0], device=logits.device)
        # Unlike indexing, squeezing does not copy the gradient.
        scores = pick_log_probs(logits.squeeze(0), rows, slots, targets, temperature)
        return list(take_rows(scores, order).split(self._scored_lengths))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PrefixPack":
        """The pack on that device."""

        def move(part: Any) -> Any:
            return part.to(device, non_blocking=non_blocking)

        return replace(
            self,
            inputs={name: move(value) for name, value in self.inputs.items()},
            logits_to_keep=move(self.logits_to_keep),
            _index=move(self._index),
            _scored=Scored(*map(move, self._scored)),
        )


def pack_prefixes(
    sequences: Iterable[Sequence[int] | Tensor],
    length: int | None = None,
    pad_token_id: int = 0,
    *,
    prompt_lengths: int | Sequence[int] | Tensor = 1,
    logits_length: int | None = None,
) -> PrefixPack:
    """Pack sequences into one row on the CPU, as a tree in which each common prefix appears once.

    Args:
        sequences: Lists or 1-D tensors of token ids. They may repeat, and be prefixes of one another.
        length: Pad the row to this many tokens. Packs of one `length` have the same `inputs` shapes, and compile once.
        pad_token_id: What the padding holds. It costs no attention work.
        prompt_lengths: How many tokens `log_probs` leaves out at the start of every sequence, or of each.
        logits_length: Pad `logits_to_keep` to this many, so that its shape is fixed too.

    Example:
        >>> pack = pack_prefixes([[5, 6, 7], [5, 6, 8, 9]])
        >>> pack.inputs["input_ids"], pack.inputs["position_ids"]
        (tensor([[5, 6, 7, 8, 9]]), tensor([[0, 1, 2, 2, 3]]))
    """
    arrays = _read_sequences(sequences)
    lengths = [len(each) for each in arrays]
    prompts = _read_prompt_lengths(prompt_lengths, lengths)
    forest = merge(arrays)
    ids, offsets, parents, shifts, counts = (torch.frombuffer(part, dtype=torch.int64) for part in forest)

    # These run through every sequence in turn.
    sizes = torch.tensor(lengths)
    owner = torch.repeat_interleave(sizes)
    position = torch.arange(len(owner)) - (sizes.cumsum(0) - sizes)[owner]
    index = position + shifts.repeat_interleave(counts)
    if ids.min() < 0:
        place = int((ids[index] < 0).nonzero()[0])
        raise ValueError(f"packattn: sequences[{owner[place]}] holds {ids[index[place]]}, which is not a token id")
    scored = _find_scored(ids, index, (position >= torch.tensor(prompts)[owner]).nonzero()[:, 0])

    tokens = _room("length", length, len(ids), "tokens once their prefixes are merged")
    kept = _room("logits_length", logits_length, len(scored.rows), "tokens whose logits are needed")
    if kept > tokens:
        raise ValueError(f"packattn: logits_length={kept} is more than the row's {tokens} tokens")
    if length is not None:
        # No tree has more segments than tokens. Empty roots fill the rest.
        spare = (0, tokens - len(parents))
        offsets, parents = pad(offsets, spare, value=len(ids)), pad(parents, spare, value=-1)
    positions = torch.zeros(1, tokens, dtype=torch.int64).scatter_(1, index[None], position[None])
    inputs = {
        "input_ids": pad(ids, (0, tokens - len(ids)), value=_whole("pad_token_id", pad_token_id))[None],
        "position_ids": positions.clone(),
        "attention_mask": TreeMask(offsets.int(), parents.int(), positions),
    }
    # `log_probs` tells kept logits from a whole row's by their number, so as many must mean the same.
    keep = torch.arange(tokens) if kept == tokens else pad(scored.rows, (0, kept - len(scored.rows)))
    return PrefixPack(inputs, keep, index, lengths, scored, list(map(operator.sub, lengths, prompts)))


def _find_scored(ids: Tensor, index: Tensor, places: Tensor) -> Scored:
    """`index[places]` are the tokens to score, and the place before each holds the token that predicts it."""
    targets = index[places]
    unique, order = _number(targets, len(ids))
    rows, slots = _number(torch.empty_like(unique).scatter_(0, order, index[places - 1]), len(ids))
    return Scored(rows, slots, ids[unique], order)


def _number(values: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """As `unique(return_inverse=True)`, without its sort."""
    present = torch.zeros(bound, dtype=torch.bool).index_fill_(0, values, True)
    return present.nonzero()[:, 0], present.cumsum(0)[values] - 1


def _read_sequences(sequences: Any) -> list[array]:
    if isinstance(sequences, str | Mapping) or not isinstance(sequences, Iterable):
        raise TypeError(f"packattn: sequences must be a list of lists of token ids, got {_describe(sequences)}")
    arrays = [_read_integers(f"sequences[{number}]", sequence) for number, sequence in enumerate(sequences)]
    if not arrays:
        raise ValueError("packattn: sequences is empty")
    if not all(arrays):
        raise ValueError(f"packattn: sequences[{arrays.index(array('q'))}] is empty")
    return arrays


def _read_integers(name: str, values: Any) -> array:
    listed = values.tolist() if hasattr(values, "tolist") else values
    try:
        if not isinstance(listed, list | tuple | range) or (listed and isinstance(listed[0], bool)):
            raise TypeError(f"got {_describe(values)}")
        return array("q", listed)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"packattn: {name} must be a list or a 1-D tensor of integers: {error}") from None


def _read_prompt_lengths(prompt_lengths: Any, lengths: list[int]) -> list[int]:
    if isinstance(prompt_lengths, Sequence) or getattr(prompt_lengths, "ndim", 0) > 0:
        prompts = _read_integers("prompt_lengths", prompt_lengths).tolist()
    else:
        prompts = [_whole("prompt_lengths", prompt_lengths)] * len(lengths)
    if len(prompts) != len(lengths):
        raise ValueError(f"packattn: prompt_lengths has {len(prompts)} entries for {len(lengths)} sequences")
    for number, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
        if not 1 <= prompt <= length:
            raise ValueError(
                f"packattn: prompt_lengths must be from 1 to the {length} tokens of sequences[{number}], got {prompt}"
            )
    return prompts


def _room(name: str, asked: int | None, needed: int, what: str) -> int:
    room = needed if asked is None else _whole(name, asked)
    if room < needed:
        raise ValueError(f"packattn: the sequences have {needed} {what}, more than {name}={room}")
    return room


def _whole(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"packattn: {name} must be an integer, got {_describe(value)}") from None
    if number < 0:
        raise ValueError(f"packattn: {name} must not be negative, got {number}")
    return number


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
