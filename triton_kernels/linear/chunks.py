"""A document's runs and chunks, and the lists from which kernels take their work.

A document that is no tree is one run. A run's chunks start at its first token. A *leaf* is a run that continues a fork
and is none itself. One program walks all of a tree but its leaves, which are walked side by side in another launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from packattn.linear import paths
from packattn.triton_kernels.linear.arguments import Inputs, Round, Scratch
from packattn.triton_kernels.plan.slots import load_spans

RUN_WORDS = tl.constexpr(len(paths.Runs._fields))
# What a launch of a walk takes.
DOCUMENTS, LEAVES, LEAVES_IN_REVERSE, PHASES = (tl.constexpr(index) for index in range(4))
# The scratch's counters: its documents, how many of those are long, its leaves, its chunks, and the tickets that
# have been drawn: for items, and for each phase's walks.
WALKS, LONG_WALKS, LEAF_WALKS, CHUNKS, ITEM_TICKETS, TICKETS = (tl.constexpr(index) for index in range(6))
COUNTERS = TICKETS.value + PHASES.value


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
    number: tl.tensor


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
def read_run(inputs: Inputs, number: tl.tensor) -> tl.tuple:
    """A row of the table of runs."""
    words = inputs.runs + tl.cast(number, tl.int64) * RUN_WORDS
    return tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)


@triton.jit
def load_run(inputs: Inputs, document: Document, number: tl.tensor, V: tl.constexpr) -> Run:
    none = document.batch * 0 - 1
    begin, end, fork, resumes = read_run(inputs, number) if V.branches else (document.begin, document.end, none, none)
    segment = tl.load(inputs.segments + begin, begin < end, 0) if V.states else none
    return Run(document.batch, begin, end, fork, resumes, segment, number)


@triton.jit
def is_leaf(fork: tl.tensor, resumes: tl.tensor) -> tl.tensor:
    return (fork < 0) & (resumes >= 0)


@triton.jit
def walks_run(document: Document, run: Run, V: tl.constexpr) -> tl.tensor:
    """A leaf is listed as a document of its own."""
    return ~is_leaf(run.fork, run.resumes) | (run.begin == document.begin) if V.branches else True


@triton.jit
def next_sibling(inputs: Inputs, number: tl.tensor) -> tl.tensor:
    """The first later run that does not descend from this one. A run's first child is the very next."""
    begin = read_run(inputs, number)[0]
    return tl.load(inputs.runs_before + tl.maximum(tl.load(inputs.key_spans + 2 * begin + 1), begin + 1))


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
def listed_walks(scratch: Scratch, phase: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Where a phase's walks start in their list, how many they are, and how many of those count as long."""
    count, long_count = tl.load(scratch.counters + WALKS), tl.load(scratch.counters + LONG_WALKS)
    first = count * 0
    if V.branches:  # noqa: SIM102
        if phase != DOCUMENTS:
            first, count = count, tl.load(scratch.counters + LEAF_WALKS)
            long_count = count
    return first, count, long_count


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
