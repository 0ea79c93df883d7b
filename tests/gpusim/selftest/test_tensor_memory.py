"""One tcgen05 product, right as written and a race when its result is read without waiting."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

pytestmark = pytest.mark.skipif(torch.cuda.get_device_capability() != (10, 0), reason="tcgen05")


@gluon.jit
def square(a, out, WAITS: gl.constexpr):
    by_row: gl.constexpr = gl.BlockedLayout([1, 128], [32, 1], [4, 1], [0, 1])
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, by_row)), gl.arange(0, 128, gl.SliceLayout(0, by_row))
    offsets = rows[:, None] * 128 + columns[None, :]
    tile = gl.allocate_shared_memory(gl.float16, [128, 128], gl.NVMMASharedLayout(128, 16), gl.load(a + offsets))
    done = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(done, count=1)
    fence_async_shared()
    total = blackwell.allocate_tensor_memory(gl.float32, [128, 128], blackwell.TensorMemoryLayout((128, 128), 1))
    blackwell.tcgen05_mma(tile, tile, total, use_acc=False, mbarriers=[done])
    if WAITS:
        mbarrier.wait(done, 0)
    gl.store(out + offsets, total.load(by_row))


def multiply(waits):
    a, out = torch.randint(-2, 3, (128, 128)).float(), torch.empty(128, 128, device="cuda")
    square[(1,)](a.half().cuda(), out, waits)
    assert torch.equal(out.cpu(), a @ a)


def test_product():
    multiply(waits=True)


def test_reading_without_waiting_is_a_race():
    with pytest.raises(RuntimeError, match="race"):
        multiply(waits=False)
