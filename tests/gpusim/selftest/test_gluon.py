"""A warp-specialised TMA and wgmma pipeline, right as written and wrong when a buffer is released early."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

pytestmark = pytest.mark.skipif(torch.cuda.get_device_capability() != (9, 0), reason="wgmma")


@gluon.jit
def produce(a, b, a_tiles, b_tiles, full, empty, steps):
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(empty.index(slot), (step // 2 + 1) % 2)
        mbarrier.expect(full.index(slot), 2 * 64 * 64 * 2)
        tma.async_copy_global_to_shared(a, [0, step * 64], full.index(slot), a_tiles.index(slot))
        tma.async_copy_global_to_shared(b, [step * 64, 0], full.index(slot), b_tiles.index(slot))


@gluon.jit
def consume(c, a_tiles, b_tiles, full, empty, steps, IN_FLIGHT: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    total = gl.zeros([64, 64], gl.float32, layout)
    for step in range(steps):
        slot = step % 2
        mbarrier.wait(full.index(slot), step // 2 % 2)
        pending = hopper.warpgroup_mma(a_tiles.index(slot), b_tiles.index(slot), total, is_async=True)
        total = hopper.warpgroup_mma_wait(IN_FLIGHT, deps=[pending])
        mbarrier.arrive(empty.index(slot))
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 64, gl.SliceLayout(0, layout))
    gl.store(c + rows[:, None] * 64 + columns[None, :], total)


@gluon.jit
def pipeline(a, b, c, steps, IN_FLIGHT: gl.constexpr):
    a_tiles = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)
    gl.warp_specialize(
        [
            (consume, (c, a_tiles, b_tiles, full, empty, steps, IN_FLIGHT)),
            (produce, (a, b, a_tiles, b_tiles, full, empty, steps)),
        ],
        [1],
        [24],
    )


def multiply(in_flight):
    a, b = torch.randn(64, 512, device="cuda").bfloat16(), torch.randn(512, 64, device="cuda").bfloat16()
    c = torch.empty(64, 64, device="cuda")
    layout = gl.NVMMASharedLayout.get_default_for([64, 64], gl.bfloat16)
    pipeline[(1,)](*(TensorDescriptor.from_tensor(t, [64, 64], layout) for t in (a, b)), c, 8, in_flight)
    torch.testing.assert_close(c.cpu(), a.cpu().float() @ b.cpu().float(), atol=1e-3, rtol=0)


def test_pipeline():
    multiply(in_flight=0)


def test_early_release_is_a_race():
    with pytest.raises(RuntimeError, match="race"):
        multiply(in_flight=1)


@gluon.jit
def wait_for_nobody():
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.wait(barrier, 0)


def test_a_long_deadlock_report_is_an_exception():
    with pytest.raises(RuntimeError, match="deadlock"):
        wait_for_nobody[(4,)](num_warps=16)
    multiply(in_flight=0)
