"""A document's runs and chunks, and the lists from which kernels take their work.

A document that is no tree is one run. A run's chunks start at its first token.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from packattn.linear import paths
from packattn.triton_kernels.linear.arguments import Inputs, Round, Scratch
from packattn.triton_kernels.plan.slots import load_spans

RUN_WORDS = tl.constexpr(len(paths.Runs._fields))
# The scratch's counters: its documents, how many of those are long, its chunks, and the tickets that walks have drawn.
WALKS, LONG_WALKS, CHUNKS, TICKETS, COUNTERS = (tl.constexpr(index) for index in range(5))


class Document(NamedTuple):
    batch: tl.tensor
    begin: tl.tensor
    end: tl.tensor


DOCUMENT_WORDS = tl.constexpr(len(Document._fields))


class Run(NamedTuple):
    """`packattn.linear.paths.Runs` describes the four after `batch`."""

    batch: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    fork: tl.tensor
    resumes: tl.tensor
    segment: tl.tensor
    """-1 in a call that has no states."""


class Place(NamedTuple):
    """Where a chunk lies."""

    batch: tl.tensor
    begin: tl.tensor
    length: tl.tensor
    source: tl.tensor
    """The number of the state that it starts from, or -1."""
    target: tl.tensor
    """The number of the gradient of the state that it leaves, or -1."""


# A listed chunk is a `Place`, and whether its document is walked.
CHUNK_WORDS = tl.constexpr(len(Place._fields) + 1)


class Chunk(NamedTuple):
    """A `Place`, and the masks of its tiles."""

    batch: tl.tensor
    begin: tl.tensor
    length: tl.tensor
    source: tl.tensor
    target: tl.tensor
    inside: tl.tensor
    """Which rows are tokens of the chunk."""
    real: tl.tensor
    """Which of those are not holes."""


@triton.jit
def runs_of(inputs: Inputs, span: Document, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The range of the numbers of the runs that have some of these tokens."""
    if V.branches:
        first = tl.load(inputs.runs_before + span.begin + 1, span.begin < span.end, 1) - 1
        return tl.maximum(first, 0), tl.load(inputs.runs_before + span.end, span.begin < span.end, 0)
    else:
        return 0, 1


@triton.jit
def load_run(inputs: Inputs, document: Document, number: tl.tensor, V: tl.constexpr) -> Run:
    none = document.batch * 0 - 1
    begin, end, fork, resumes = document.begin, document.end, none, none
    if V.branches:
        words = inputs.runs + tl.cast(number, tl.int64) * RUN_WORDS
        begin, end, fork, resumes = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    segment = tl.load(inputs.segments + begin, begin < end, 0) if V.states else none
    return Run(document.batch, begin, end, fork, resumes, segment)


@triton.jit
def place_at(round: Round, run: Run, begin: tl.tensor, V: tl.constexpr) -> Place:
    # Only a whole chunk is continued by its own run, so no two such chunks start within a chunk's length.
    own = round.edges + (run.batch * round.tokens + begin) // V.chunk
    source = tl.where(begin > run.begin, own - 1, run.segment if V.states else run.resumes)
    target = tl.where(begin + V.chunk < run.end, own, run.segment if V.states else run.fork)
    return Place(run.batch, begin, tl.minimum(run.end - begin, V.chunk), source, target)


@triton.jit
def with_masks(inputs: Inputs, round: Round, place: Place, V: tl.constexpr) -> Chunk:
    inside = tl.arange(0, V.chunk) < place.length
    real = inside
    if V.holes:
        tokens = place.begin + tl.arange(0, V.chunk)
        seen_from, seen_to = load_spans(inputs.key_spans, place.batch, round.tokens, tokens, inside)
        real = seen_from < seen_to
    return Chunk(place.batch, place.begin, place.length, place.source, place.target, inside, real)


@triton.jit
def load_walk(scratch: Scratch, index: tl.tensor) -> Document:
    words = scratch.walks + index * DOCUMENT_WORDS
    return Document(tl.load(words), tl.load(words + 1), tl.load(words + 2))


class Item(NamedTuple):
    """The share of a program in a kernel that takes the chunks in any order."""

    chunk: Place
    first_head: tl.tensor
    walked: tl.tensor


@triton.jit
def count_items(scratch: Scratch, round: Round, HEADS: tl.constexpr) -> tl.tensor:
    return tl.load(scratch.counters + CHUNKS) * (round.heads // HEADS)


@triton.jit
def load_item(scratch: Scratch, round: Round, index: tl.tensor, HEADS: tl.constexpr) -> Item:
    """A chunk, for so many heads."""
    teams = round.heads // HEADS
    words = scratch.chunks + (index // teams).to(tl.int64) * CHUNK_WORDS
    place = Place(tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3), tl.load(words + 4))
    return Item(place, round.first_head + index % teams * HEADS, tl.load(words + 5) != 0)
