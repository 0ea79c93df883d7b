"""What the warps of a block share: the configuration, the buffers, the barriers and the messages between them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from packattn.triton_kernels.config import Variant
from packattn.triton_kernels.hopper.releases import barrier, load_from_global, reinterpret, store_to_global

TILE = gl.constexpr(64)
"""The rows of a step, the keys of a consumer, and the columns of a panel of `dq`."""


@dataclass(frozen=True, eq=False)
class Config:
    variant: Variant
    size: int
    """The head size in shared memory."""
    halves: int
    """2 when each consumer takes half of a key tile, and 1 when each takes one of its gradients."""
    keys: int
    """In a long document's key tile."""
    panels: int
    """Of `dq`."""
    short: int
    """The longest document that is not long."""
    pack: int
    """The query heads in a step's rows."""
    tokens: int
    packs: int
    group_packs: int
    section_slots: int
    """Key heads are interleaved while a document's slots, times those heads, stay under this."""
    stages: int
    """Of queries, and of their `dS`. A consumer that skips steps relies on the two being equal."""
    registers: tuple[int, int, int]
    """Of a thread in a consumer, in the warpgroup for `dq`, and in the single warps."""


REACH = gl.constexpr(2**30)


class ClippedMap(NamedTuple):
    """A tensor map that stops at a document's end. csrc/cuda/tma.cuh explains its dimensions."""

    descriptor: Any
    batch_tokens: Any


class Arguments(NamedTuple):
    query: ClippedMap
    grad_out: ClippedMap
    key: ClippedMap
    value: ClippedMap
    grad_key: ClippedMap
    grad_value: ClippedMap
    grad_query: ClippedMap
    partial_map: Any
    query_spans: Any
    key_spans: Any
    slots: Any
    sinks: Any
    lse: Any
    grad_lse: Any
    delta: Any
    counters: Any
    """The ticket counter, and then one for each partial `dq`: one past the last key tile to have added to it."""
    partials: Any
    query_tokens: Any
    key_tokens: Any
    scale: Any
    softcap: Any


class Item(NamedTuple):
    """One key tile of a long document, or a short document for two key heads. Each consumer takes a half."""

    first_step: Any
    """A use of the steps' rings. It is negative in the loader's last message."""
    first_half_steps: Any
    second_half_steps: Any
    short: Any
    """The halves of a short item take its steps in turn. Those of a long one share them, until the second runs out."""
    batch: Any
    head: Any
    key_begin: Any
    key_end: Any


class Step(NamedTuple):
    """A tile of queries that an item visits."""

    flags: Any
    """0 in the loader's last message."""
    batch: Any
    head: Any
    begin: Any
    end: Any
    item: Any
    """The item's use of its rings."""
    tile: Any
    """Numbers the partial `dq` and its counter."""
    key_tile: Any


# A step's flags. The first two are shifted left by one for the second half.
ACTIVE = gl.constexpr(1)  # the half takes part
FINAL = gl.constexpr(4)  # it is the half's last step
FOLLOWS = gl.constexpr(16)  # an earlier key tile adds to this dq
PRECEDES = gl.constexpr(32)  # a later key tile does
MASKED = gl.constexpr(64)  # some query misses some key
LARGE = gl.constexpr(128)  # some lse is too large to be scaled before it is subtracted
WINDOWED = gl.constexpr(256)  # in a tree, some query's window starts past the first key
SKIPPED_SHIFT = gl.constexpr(9)  # in a tree, the bits from here count the key tiles since the last that adds to this dq
BOTH = gl.constexpr(3)

WORDS = gl.constexpr(8)
MOVERS = gl.constexpr(2)
# The loader leads the slowest reader of a step's message by at most twice the stages, and four.
MESSAGE_STAGES = gl.constexpr(16)


class Buffers(NamedTuple):
    key_tiles: Any
    value_tiles: Any
    queries: Any
    grad_outs: Any
    lses: Any
    deltas: Any
    firsts: Any
    """For trees: how many of the tile's keys lie before each row's window."""
    grad_scores: Any
    panels: Any
    items: Any
    steps: Any


class Barriers(NamedTuple):
    item_full: Any
    item_empty: Any
    values_full: Any
    values_empty: Any
    """These two have a barrier for each consumer's input that has one stage: past head size 128 the first's is keys."""
    keys_read: Any
    """One for each half: `dq` no longer needs its keys."""
    step_sent: Any
    step_full: Any
    step_empty: Any
    weights_full: Any
    """Past head size 128: the first consumer has left the weights for the second."""
    scores_full: Any
    scores_empty: Any
    turn: Any
    """The step's partial `dq` is this block's to add to."""
    panel_full: Any
    panel_empty: Any


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    # ptxas holds one instruction to the 128 registers that each thread starts with.
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(columns, 128), 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([TILE, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.constexpr_function
def tile_layout(rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


@gluon.jit
def make_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The same value, which the compiler now keeps once a warp and cannot hoist from a loop with all that follows."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def stage_of(ring: gl.shared_memory_descriptor, use: gl.tensor) -> Any:
    """The n-th use of a ring takes stage n modulo its length."""
    return ring.index((use.to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    mbarrier.wait(stage_of(barriers, use), (use.to(gl.uint32) // barriers.shape[0] % 2).to(gl.int32))


@gluon.jit
def wait_for_previous(barriers: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    """Wait for the use that had this stage before, if there was one."""
    wait(barriers, use + barriers.shape[0])


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    """One thread arrives for the whole partition, once all of it is here."""
    barrier()
    mbarrier.arrive(stage_of(barriers, use))


@gluon.jit
def send(ring: gl.shared_memory_descriptor, use: gl.tensor, message: gl.tuple) -> None:
    index = gl.arange(0, WORDS, gl.BlockedLayout([1], [32], [1], [0]))
    words = gl.zeros_like(index)
    for word in gl.static_range(len(message)):
        words = gl.where(index == word, message[word], words)
    stage_of(ring, use).store(words)


@gluon.jit
def receive(ring: gl.shared_memory_descriptor, use: gl.tensor) -> gl.tuple:
    # Every thread reads the whole message, so picking a word moves no data.
    layout: gl.constexpr = gl.BlockedLayout([WORDS], [32], [gl.num_warps()], [0])
    words, index = stage_of(ring, use).load(layout), gl.arange(0, WORDS, layout)
    return [gl.sum(gl.where(index == word, words, 0)) for word in (0, 1, 2, 3, 4, 5, 6, 7)]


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
    """Where a half's keys lie, as `load_box` and `store_box` take it."""
    return item.batch, item.key_begin + HALF * TILE * (1 - item.short), item.key_end, item.head + HALF * item.short


@gluon.jit
def _box(tensor: ClippedMap, tile: gl.shared_memory_descriptor, place: gl.tuple, COLUMN: gl.constexpr) -> gl.tuple:
    batch, begin, end, head = place
    at = [REACH, batch * tensor.batch_tokens + end, REACH - (end - begin), head, COLUMN]
    return at, reinterpret(tile, tile.dtype, tensor.descriptor.block_shape, tile_layout(5))


@gluon.jit
def load_box(
    tensor: ClippedMap, tile: gl.shared_memory_descriptor, place: gl.tuple, full: gl.shared_memory_descriptor
) -> None:
    """`place` is a batch row, the first token, the token where zeros begin, and a head."""
    at, box = _box(tensor, tile, place, 0)
    load_from_global(tensor.descriptor, at, full, box)


@gluon.jit
def store_box(tensor: ClippedMap, tile: gl.shared_memory_descriptor, place: gl.tuple, COLUMN: gl.constexpr = 0) -> None:
    at, box = _box(tensor, tile, place, COLUMN)
    store_to_global(tensor.descriptor, at, box)
