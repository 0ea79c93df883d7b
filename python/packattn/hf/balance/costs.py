"""What each row of a dataset costs once it is packed, and how far it starts like another.

These are estimates. They decide only where a row is computed, and every rank works out the same ones.
"""

import itertools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

# The columns of a row's tokens: a text, DPO's prompt with two answers, or a reward model's two texts.
LAYOUTS = (("prompt_ids", "chosen_ids", "rejected_ids"), ("chosen_ids", "rejected_ids"), ("input_ids",))
# The lengths at which prefixes are compared, and the bits of a row's signature for each.
DEPTHS, BITS = np.array([round(16 * 2 ** (level / 2)) for level in range(22)]), 16
ROWS_AT_A_TIME = 8192
Integers = NDArray[np.int64]


class Costs(NamedTuple):
    """By row."""

    work: list[float]
    tokens: list[int]
    longest: list[int]
    """The length to which it pads its micro-batch."""
    signatures: list[int]
    """Two rows have as many leading words in common as the `DEPTHS` to which they are equal."""
    saved: list[float]
    """By the number of such words: the work of that prefix."""
    depths: list[int]
    """Likewise, its tokens."""

    def level(self, one: int, other: int) -> int:
        """How many leading words two signatures have in common."""
        return len(DEPTHS) - ((one ^ other).bit_length() + BITS - 1) // BITS


class Column(NamedTuple):
    """Row `i` is `values[begins[i] : begins[i] + lengths[i]]`."""

    values: NDArray[Any]
    begins: Integers
    lengths: Integers

    @staticmethod
    def of(values: Any, lengths: Any) -> "Column":
        lengths = np.asarray(lengths, np.int64)
        return Column(np.asarray(values), lengths.cumsum() - lengths, lengths)


def quadratic_scale(config: Any) -> float:
    """The length `K` for which a row of `L` tokens costs `L + L^2 / K`, by the model's FLOPs."""
    width, heads = config.hidden_size, getattr(config, "num_attention_heads", None)
    kinds = getattr(config, "layer_types", None) or ["full_attention"]
    if not isinstance(heads, int) or "full_attention" not in kinds:
        return float("inf")
    size = getattr(config, "head_dim", None) or width // heads
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    if isinstance(experts := getattr(config, "num_experts_per_tok", None), int):
        inner = experts * (getattr(config, "moe_intermediate_size", None) or inner)
    weights = 2 * width * size * (heads + (getattr(config, "num_key_value_heads", None) or heads)) + 3 * width * inner
    # With the backward, a weight takes 6 FLOPs a token, and a visible pair 14 for each column of a head.
    return 6 * weights / (7 * heads * size) * len(kinds) / kinds.count("full_attention")


def read_costs(dataset: Any, scale: float, limit: int | None, shares: bool) -> Costs:
    """`limit` is the length at which the collator cuts a row."""
    parts = [_measure(columns, limit or 2**62, shares) for columns in _read(dataset)]
    first, second, shared, words = (np.concatenate(each) for each in zip(*parts, strict=True))
    # Past its end a row is like no other.
    noise = np.random.default_rng(0).integers(0, 2**BITS, words.shape, np.uint16)
    signatures = np.where(words >= 0, words, noise).astype(">u2").view(f"V{len(DEPTHS) * BITS // 8}").ravel().tolist()
    depths = np.array([0, *DEPTHS])

    def work(lengths: Integers) -> NDArray[np.float64]:
        return lengths + lengths**2 / scale

    return Costs(
        (work(first) + work(second) - work(shared)).tolist(),
        (first + second - shared).tolist(),
        np.maximum(first, second).tolist(),
        [int.from_bytes(each, "big") for each in signatures],
        work(depths).tolist(),
        depths.tolist(),
    )


def _measure(columns: dict[str, Column], limit: int, shares: bool) -> tuple[Integers, Integers, Integers, Integers]:
    """The lengths of each row's two texts and of their common prefix, and the words of its signature."""
    mask = columns.pop("attention_mask", None)
    text, *rest = columns.values()
    if mask is not None and not rest and len(mask.values):  # The rows may be padded already.
        places = mask.begins.clip(max=len(mask.values) - 1)
        real = np.add.reduceat(mask.values != 0, places, dtype=np.int64).clip(max=text.lengths)
        text = Column(text.values, text.begins + (text.lengths - real) * (mask.values[places] == 0), real)
    words = _words(text, limit * shares)
    if len(rest) == 2:
        first, second, shared = text.lengths + rest[0].lengths, text.lengths + rest[1].lengths, text.lengths * shares
    elif rest:
        alike = ((words == _words(rest[0], limit)) & (words >= 0)).sum(1)
        first, second, shared = text.lengths, rest[0].lengths, np.array([0, *DEPTHS])[alike]
    else:
        first, second, shared = text.lengths, 0 * text.lengths, 0 * text.lengths
    return first.clip(max=limit), second.clip(max=limit), shared.clip(max=limit), words


def _words(text: Column, limit: int) -> Integers:
    """`[rows, depths]`: a running hash of the three tokens before each depth, or -1 past the end."""
    rows, levels = np.nonzero(text.lengths.clip(max=limit)[:, None] >= DEPTHS)
    ends, sums = text.begins[rows] + DEPTHS[levels], np.zeros((len(text.lengths), len(DEPTHS)), np.int64)
    for back, weight in enumerate((0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB), 1):
        sums[rows, levels] += text.values[ends - back].astype(np.int64) * weight
    words = np.full(sums.shape, -1)
    words[rows, levels] = (sums.cumsum(1)[rows, levels] >> 40) % 2**BITS
    return words


def _read(dataset: Any) -> Iterator[dict[str, Column]]:
    """The columns of tokens, some rows at a time."""
    if hasattr(dataset, "with_format") and dataset.format["type"] != "custom":
        names = _choose(dataset.column_names)
        for table in dataset.select_columns(names).with_format("arrow").iter(ROWS_AT_A_TIME):
            lists = {name: table[name].combine_chunks() for name in names}
            yield {name: Column.of(each.flatten(), _arrow_lengths(each)) for name, each in lists.items()}
        return
    for begin in range(0, len(dataset), ROWS_AT_A_TIME):
        with _same_draws():
            rows = [dataset[index] for index in range(begin, min(begin + ROWS_AT_A_TIME, len(dataset)))]
        names = _choose(list(rows[0]) if isinstance(rows[0], Mapping) else [])
        texts = {name: [np.asarray(row[name], np.int64).ravel() for row in rows] for name in names}
        yield {name: Column.of(np.concatenate(each), [*map(len, each)]) for name, each in texts.items()}


def _arrow_lengths(lists: Any) -> Any:
    import pyarrow.compute

    return pyarrow.compute.list_value_length(lists)


def _choose(names: list[str]) -> list[str]:
    for layout in LAYOUTS:
        if set(layout) <= set(names):
            return list(itertools.chain(layout, {"attention_mask"} & set(names)))
    raise ValueError(
        f"packattn: balance needs the length of each row, and the training data has no input_ids, only {names}. "
        "Tokenize it first, with dataset.map"
    )


@contextmanager
def _same_draws() -> Iterator[None]:
    """A dataset may draw as it is read. Every rank must read the same, and the run's own draws must not move."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
