"""What the loader tells the other warps: which keys an item has, and which queries each of its steps has."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.hopper.barriers import Barriers, stage_of, wait
from packattn.triton_kernels.hopper.config import TILE
from packattn.triton_kernels.hopper.memory import Buffers, KernelArguments
from packattn.triton_kernels.words import load_words, store_words


class Item(NamedTuple):
    """A piece of a long document's key tile, or a short document for two key heads. Each consumer takes a half."""

    first_step: Any
    """Its first step's use of the steps' rings. A negative one means that the work is over."""
    first_half_steps: Any
    second_half_steps: Any
    piece: Any
    """Its `Piece.row`, or `SHORT` for a short document. The consumers then take alternate steps, and else the same.

    In a long item the second consumer may stop sooner, because its keys come later and fewer queries see them.
    """
    batch: Any
    head: Any
    key_begin: Any
    key_end: Any


class Step(NamedTuple):
    """A tile of queries that an item visits."""

    flags: Any
    """The bits below, or 0 when the work is over."""
    batch: Any
    head: Any
    begin: Any
    end: Any
    item: Any
    """The item's use of its rings."""
    tile: Any
    """Numbers the partial `dq` and its counter."""
    key_tile: Any


# A step's flags. The first two are the first consumer's. The second consumer's are one bit to the left.
ACTIVE = gl.constexpr(1)  # the consumer takes part
FINAL = gl.constexpr(4)  # it is the consumer's last step of the item
FOLLOWS = gl.constexpr(16)  # an earlier key tile adds to this dq
PRECEDES = gl.constexpr(32)  # a later key tile adds to this dq
MASKED = gl.constexpr(64)  # some query misses some key
LARGE = gl.constexpr(128)  # some lse is too large to be scaled before it is subtracted
WINDOWED = gl.constexpr(256)  # in a tree, some query's window starts past the first key
SKIPPED_SHIFT = gl.constexpr(9)  # in a tree, the bits from here count the key tiles since the last that adds to this dq
BOTH = gl.constexpr(3)  # both consumers' ACTIVE

SHORT = gl.constexpr(-1)
WORDS = gl.constexpr(8)  # in a message
MOVERS = gl.constexpr(2)


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """Lane 0's value, for a value that all lanes share. It saves registers in two ways.

    The compiler keeps the result in one register for the warp, and cannot hoist what depends on it out of a loop.
    """
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def send(ring: gl.shared_memory_descriptor, use: gl.tensor, message: gl.tuple) -> None:
    store_words(stage_of(ring, use), message)


@gluon.jit
def receive(ring: gl.shared_memory_descriptor, use: gl.tensor) -> gl.tuple:
    return load_words(stage_of(ring, use))


@gluon.jit
def next_step(buffers: Buffers, barriers: gl.shared_memory_descriptor, use: gl.tensor) -> Step:
    wait(barriers, use)
    return Step(*receive(buffers.steps, use))


@gluon.jit
def next_item(buffers: Buffers, barriers: Barriers, use: gl.tensor) -> Item:
    wait(barriers.item_full, use)
    return Item(*receive(buffers.items, use))


@gluon.jit
def half_keys(item: Item, HALF: gl.constexpr) -> gl.tuple:
    """Where a half's keys lie, as `load_tile` and `store_tile` take it."""
    short = (item.piece == SHORT).to(gl.int32)
    return item.batch, item.key_begin + HALF * TILE * (1 - short), item.key_end, item.head + HALF * short


@gluon.jit
def locate_rows(args: KernelArguments, step: Step, rows: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Where some rows of a step lie in a tensor shaped like `lse`, and their tokens."""
    tokens = step.begin + rows // C.pack
    return (step.batch * C.variant.heads + step.head + rows % C.pack) * args.query_tokens + tokens, tokens
