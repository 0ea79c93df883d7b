"""The warpgroup that forms `dq` a panel of 64 columns at a time, and the two warps that move its panels out.

The first key tile to visit some queries stores a partial sum, later ones add to it in turn, and the last starts from it
and writes the gradient.

The partial sums lie in global memory in one of two ways, which give the same bits. *By tile* is the faster, and takes a
whole tile for a document's last queries, however few. *By row* is shaped like `dq`. `launch.py` chooses for each call.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from packattn.triton_kernels.compat.gluon import add_to_global, barrier, reinterpret, store_to_global
from packattn.triton_kernels.fragments import fragment_addresses, load_fragments
from packattn.triton_kernels.hopper.barriers import Barriers, arrive, stage_of, wait, wait_for_previous
from packattn.triton_kernels.hopper.config import TILE, Config
from packattn.triton_kernels.hopper.memory import Buffers, KernelArguments, add_box, store_box, tile_layout
from packattn.triton_kernels.hopper.messages import (
    BOTH,
    FINAL,
    FOLLOWS,
    MOVERS,
    PRECEDES,
    SKIPPED_SHIFT,
    Step,
    next_step,
    uniform,
)
from packattn.triton_kernels.hopper.products import parts_of, product_layout, zeros

# A partial panel lies in the order of the registers that hold it, as fragments.py describes.
PARTIAL_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2))


@gluon.constexpr_function
def _panel_columns(config: Config, panel: int) -> int:
    return min(config.head_width - panel * TILE.value, TILE.value)


@gluon.jit
def _execute(INSTRUCTION: gl.constexpr) -> None:
    gl.inline_asm_elementwise(INSTRUCTION, "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def _as_partial(buffers: Buffers, use: gl.tensor, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """The staging buffer, as boxes of `ROWS` rows in register order."""
    return reinterpret(stage_of(buffers.panels, use), gl.float32, [32 // ROWS, ROWS, 128], PARTIAL_LAYOUT)


@gluon.jit
def _as_rows(buffers: Buffers, use: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(stage_of(buffers.panels, use), gl.float32, [TILE, TILE], tile_layout(2, 32))


@gluon.jit
def _as_gradient(buffers: Buffers, use: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(stage_of(buffers.panels, use), buffers.panels.dtype, [2, TILE, TILE], tile_layout(2)).index(0)


@gluon.jit
def _in_register_order(panel: gl.tensor) -> gl.tensor:
    # In wgmma's layout a row is (warp, which of a thread's 2 rows, lane // 4), and a column is (block of 8, lane % 4,
    # which of a thread's 2 columns). This puts the block first, then the thread, and then that thread's 4 values.
    gl.static_assert(panel.shape[0] == 64, "the order is that of a warpgroup's 64 rows")
    BLOCKS: gl.constexpr = panel.shape[1] // 8
    return panel.reshape(4, 2, 8, BLOCKS, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(4 * BLOCKS, 128)


@gluon.jit
def _load_partial(args: KernelArguments, step: Step, C: gl.constexpr, PANEL: gl.constexpr) -> gl.tensor:
    COLUMNS: gl.constexpr = _panel_columns(C, PANEL)
    partial = args.partials + (step.tile.to(gl.int64) * C.head_width + PANEL * TILE) * TILE
    return load_fragments(fragment_addresses(partial, TILE, COLUMNS, product_layout(COLUMNS)))


@gluon.jit
def _load_rows(args: KernelArguments, step: Step, C: gl.constexpr, PANEL: gl.constexpr) -> gl.tensor:
    V: gl.constexpr = C.variant
    COLUMNS: gl.constexpr = _panel_columns(C, PANEL)
    rows = gl.arange(0, TILE, gl.SliceLayout(1, product_layout(COLUMNS)))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))[None, :] + PANEL * TILE
    tokens = step.begin + rows // C.pack
    offsets = (step.batch * args.query_tokens + tokens) * V.heads + step.head + rows % C.pack
    addresses = args.partials + offsets.to(gl.int64) * V.head_size + columns
    return gl.load(addresses, (tokens < step.end) & (columns < V.head_size), 0.0, volatile=True)


@gluon.jit
def _start_product(
    buffers: Buffers,
    use: gl.tensor,
    item_use: gl.tensor,
    half: gl.tensor,
    total: gl.tensor,
    keep: gl.tensor,
    C: gl.constexpr,
    PANEL: gl.constexpr,
) -> gl.tensor:
    key = stage_of(buffers.key_tiles, C.halves * item_use + half).slice(PANEL * TILE, _panel_columns(C, PANEL), 1)
    return warpgroup_mma(
        stage_of(buffers.grad_scores, C.halves * use + half).permute((1, 0)), key, total, use_acc=keep, is_async=True
    )


@gluon.jit
def form_grad_queries(args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr) -> None:
    PANELS: gl.constexpr = C.panels
    use, total = gl.to_tensor(0), zeros(TILE)
    step = next_step(buffers, barriers.step_sent, use)
    while uniform(step.flags) != 0:
        flags, item_use = uniform(step.flags), uniform(step.item)
        finishes = flags & (FOLLOWS | PRECEDES) == FOLLOWS
        for panel in gl.static_range(PANELS):
            if C.head_width % TILE:
                total = zeros(_panel_columns(C, panel))
            if finishes:
                if panel == 0:
                    wait(barriers.turn, use)
                if C.has_rows and args.by_row != 0:
                    total = _load_rows(args, step, C, panel)
                else:
                    total = _load_partial(args, step, C, panel)
            if panel == 0:
                wait(barriers.scores_full, use)
            if C.halves == 2 and flags & BOTH == BOTH:
                pending = _start_product(buffers, use, item_use, 0, total, finishes, C, panel)
                total = warpgroup_mma_wait(0, deps=[_start_product(buffers, use, item_use, 1, pending, True, C, panel)])
            else:
                total = warpgroup_mma_wait(
                    0, deps=[_start_product(buffers, use, item_use, (flags & BOTH) // 2, total, finishes, C, panel)]
                )
            if panel == PANELS - 1:
                arrive(barriers.scores_empty, use)
                if flags & BOTH * FINAL:
                    for half in gl.static_range(2):
                        mbarrier.arrive(barriers.keys_read.index(half), pred=flags & FINAL << half != 0)

            panel_use = use * PANELS + panel
            wait_for_previous(barriers.panel_empty, panel_use)
            if flags & PRECEDES:
                if C.has_rows and args.by_row != 0:
                    parts_of(_as_rows(buffers, panel_use), total.shape[1])[0].store(total)
                else:
                    _as_partial(buffers, panel_use, total.shape[1] // 2).index(0).store(_in_register_order(total))
            else:
                gradient = parts_of(_as_gradient(buffers, panel_use), total.shape[1])[0]
                gradient.store((total * args.scale).to(gradient.dtype))
            fence_async_shared()
            arrive(barriers.panel_full, panel_use)
        if C.head_width % TILE:
            total = zeros(TILE)
        use += 1
        step = next_step(buffers, barriers.step_sent, use)


@gluon.jit
def _move_partial(
    args: KernelArguments, buffers: Buffers, use: gl.tensor, step: Step, row: gl.tensor, COLUMNS: gl.constexpr
) -> None:
    """A `row` of the partial sums' map holds as much as two columns of a panel."""
    ROWS: gl.constexpr = args.partial_map.block_shape[0]
    for box in gl.static_range(COLUMNS // 2 // ROWS):
        at = [row + box * ROWS, 0]
        if step.flags & FOLLOWS:
            add_to_global(args.partial_map, at, _as_partial(buffers, use, ROWS).index(box))
        else:
            store_to_global(args.partial_map, at, _as_partial(buffers, use, ROWS).index(box))


@gluon.jit
def move_panels(
    args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr, FIRST_STEP: gl.constexpr
) -> None:
    """One mover. Each takes every other step, as waiting for its turn, adding and handing on can outlast one."""
    PANELS: gl.constexpr = C.panels
    use = gl.to_tensor(FIRST_STEP)
    step = next_step(buffers, barriers.step_sent, use)
    while step.flags != 0:
        counter = args.counters + 1 + step.tile
        if step.flags & FOLLOWS:
            turn = step.key_tile - (step.flags >> SKIPPED_SHIFT) if C.variant.branches else step.key_tile
            while gl.atomic_add(counter, 0, sem="acquire", scope="gpu") != turn:
                pass
            _execute("fence.proxy.async.global;")
        arrive(barriers.turn, use)

        for panel in gl.static_range(PANELS):
            panel_use, row = use * PANELS + panel, step.tile * (C.head_width // 2) + panel * TILE // 2
            wait(barriers.panel_full, panel_use)
            place = (step.batch, step.begin, step.end, step.head)
            if step.flags & PRECEDES == 0:
                store_box(args.grad_query, _as_gradient(buffers, panel_use), place, panel * TILE)
            elif C.has_rows and args.by_row != 0:
                if step.flags & FOLLOWS:
                    add_box(args.row_map, _as_rows(buffers, panel_use), place, panel * TILE)
                else:
                    store_box(args.row_map, _as_rows(buffers, panel_use), place, panel * TILE)
            else:
                _move_partial(args, buffers, panel_use, step, row, _panel_columns(C, panel))
            tma.store_wait(0)
            arrive(barriers.panel_empty, panel_use)

        if step.flags & PRECEDES:
            # store_wait tells only that the source was read. This waits for the writes.
            _execute("cp.async.bulk.wait_group 0; fence.proxy.async.global;")
            barrier()
            gl.atomic_xchg(counter, step.key_tile + 1, sem="release", scope="gpu")
        use += MOVERS
        step = next_step(buffers, barriers.step_sent, use)
