"""Triton's code generator is right on real hardware, so its output checks the simulator's reading of PTX."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

import gpusim

CAPABILITY = torch.cuda.get_device_capability()
HOPPER, BLACKWELL = CAPABILITY == (9, 0), CAPABILITY == (10, 0)
needs_hopper = pytest.mark.skipif(not HOPPER, reason="TMA")


@triton.jit
def matmul(a, b, c, K, am, ak, bk, bn, cm, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + m[:, None] * am + k[None, :] * ak)
        total = tl.dot(left, tl.load(b + k[:, None] * bk + n[None, :] * bn), total)
    tl.store(c + m[:, None] * cm + n[None, :], total)


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(
    "dtype, bm, bn, bk, warps",
    [
        (torch.bfloat16, 128, 128, 64, 8),
        (torch.float16, 64, 32, 32, 4),
        (torch.float16, 64, 128, 32, 8),
        (torch.bfloat16, 64, 16, 16, 4),
        (torch.bfloat16, 32, 32, 32, 2),
        (torch.float32, 64, 64, 32, 4),
    ],
)
def test_matmul(dtype, bm, bn, bk, warps, transpose_a, transpose_b):
    a, b = torch.randn(2, 256, 256, device="cuda").to(dtype)
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    c = torch.empty(256, 256, device="cuda")
    with gpusim.launches() as seen:
        kernel = matmul[256 // bm, 256 // bn](a, b, c, 256, *a.stride(), *b.stride(), 256, bm, bn, bk, num_warps=warps)
    assert ("wgmma" in kernel.asm["ptx"]) == (HOPPER and bm >= 64)
    assert ("tcgen05.mma" in kernel.asm["ptx"]) == (BLACKWELL and bm >= 64)
    torch.testing.assert_close(
        c.cpu(), a.cpu().float() @ b.cpu().float(), atol=0.1 if dtype == torch.float32 else 1e-3, rtol=0
    )
    assert seen[0]["tensor_flops"] == 2 * 256**3


@triton.jit
def chain(a, b, c, out, ROWS: tl.constexpr):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tall = tl.arange(0, ROWS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    first = tl.dot(tl.load(a + tall), tl.load(b + square))
    tl.store(out + tall, tl.dot(first.to(tl.float16), tl.load(c + square)))


@pytest.mark.parametrize("rows", [64, 128])
def test_a_product_as_the_next_one_s_operand(rows):
    """It stays in registers, or on Blackwell in tensor memory. Small whole numbers make every sum exact."""
    a, b, c = (torch.randint(-2, 3, (height, 64)).float() for height in (rows, 64, 64))
    out = torch.empty(rows, 64, device="cuda")
    chain[(1,)](*(matrix.half().cuda() for matrix in (a, b, c)), out, rows)
    assert torch.equal(out.cpu(), a @ b @ c)


@triton.jit
def tma_matmul(a, b, c, K, BM: tl.constexpr, BK: tl.constexpr, ON_DEVICE: tl.constexpr):
    if ON_DEVICE:
        a = tl.make_tensor_descriptor(a, [200, K], [K, 1], [BM, BK])
        b = tl.make_tensor_descriptor(b, [K, 200], [200, 1], [BK, BM])
        c = tl.make_tensor_descriptor(c, [200, 200], [200, 1], [BM, BM])
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BM
    total = tl.zeros((BM, BM), tl.float32)
    for k in range(0, K, BK):
        total = tl.dot(a.load([m, k]), b.load([k, n]), total)
    c.atomic_add([m, n], total)


@needs_hopper
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("bk", [16, 32, 64])
def test_tma_with_ragged_edges(bk, on_device):
    triton.set_allocator(lambda size, align, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    a, b = torch.randn(200, 168, device="cuda").bfloat16(), torch.randn(168, 200, device="cuda").bfloat16()
    c = torch.ones(200, 200, device="cuda")
    boxes = ((a, [64, bk]), (b, [bk, 64]), (c, [64, 64]))
    tma_matmul[4, 4](
        *(t if on_device else TensorDescriptor.from_tensor(t, box) for t, box in boxes), 168, 64, bk, on_device
    )
    torch.testing.assert_close(c.cpu(), 1 + a.cpu().float() @ b.cpu().float(), atol=1e-3, rtol=0)


@triton.jit
def copy_document(source, target, start, length):
    store_ragged(target, start, length, [0, 0], load_ragged(source, start, length, [0, 0]))


@needs_hopper
def test_ragged_descriptors_stop_at_the_document_edge():
    source, target = torch.randn(100, 64, device="cuda").half(), torch.zeros(100, 64, device="cuda").half()
    copy_document[(1,)](*(create_ragged_descriptor(t, [32, 64]) for t in (source, target)), 70, 11)
    assert torch.equal(target[70:81], source[70:81])
    assert not target[:70].any() and not target[81:].any()


@triton.jit
def mixed(x, ints, out, total, n, N: tl.constexpr):
    i = tl.arange(0, N)
    v = tl.load(x + i, i < n, other=0).to(tl.float32)
    j = tl.load(ints + i, i < n, other=0)
    y = (
        tl.cumsum(v)
        + tl.exp(v - tl.max(v))
        + tl.log(1 + v * v)
        + (j // 7 - j % 5 + (j >> 2)).to(tl.float32)
        + tl.sort(v)
    )
    tl.store(out + i, y)
    tl.atomic_add(total, tl.sum(j))


def test_reductions_scans_and_integers():
    x, ints = torch.randn(512).bfloat16(), torch.randint(-999, 999, (512,))
    out, total = torch.empty(512, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    mixed[(1,)](x.cuda(), ints.cuda(), out, total, 512, 512)
    v, whole = x.float(), ints.div(7, rounding_mode="trunc") - ints.fmod(5) + (ints >> 2)
    expected = v.cumsum(0) + (v - v.max()).exp() + (1 + v * v).log() + whole + v.sort().values
    torch.testing.assert_close(out.cpu(), expected, atol=1e-3, rtol=0)
    assert total.item() == ints.sum()


def test_out_of_bounds_is_reported():
    x, ints = torch.zeros(511, device="cuda"), torch.zeros(512, dtype=torch.int64, device="cuda")
    with pytest.raises(RuntimeError, match="out of bounds"):
        mixed[(1,)](x, ints, torch.empty(512, device="cuda"), ints, 512, 512)


@triton.jit
def accumulate(x, total, turn, ORDERED: tl.constexpr):
    i = tl.arange(0, 128)
    if ORDERED:
        while tl.atomic_add(turn, 0) != tl.program_id(0):
            pass
    tl.atomic_add(total + i, tl.load(x + tl.program_id(0) * 128 + i))
    tl.debug_barrier()
    tl.atomic_add(turn, 1)


@pytest.mark.parametrize("ordered", [False, True])
def test_only_an_ordered_sum_repeats_bit_for_bit(ordered):
    x, totals = torch.randn(32, 128, device="cuda"), torch.zeros(2, 128, device="cuda")
    for total in totals:
        accumulate[(32,)](x, total, torch.zeros(1, dtype=torch.int32, device="cuda"), ordered)
    assert torch.equal(*totals) == ordered


@triton.jit
def one_instruction(x, out, PTX: tl.constexpr):
    tl.store(out, tl.inline_asm_elementwise(PTX, "=r,r", [tl.load(x)], tl.uint32, True, 1))


@pytest.mark.parametrize(
    "ptx, x, expected",
    [
        ("cvt.rna.tf32.f32 $0, $1;", 0xFFFFFFFF, 0x7FFFE000),  # NaN stays NaN
        ("cvt.rz.f16x2.f32 $0, $1, 0fBF801FFF;", 0x7F000000, 0x7BFFBC00),
        ("cvt.rn.relu.bf16x2.f32 $0, $1, 0f3F818000;", 0xBF800000, 0x00003F82),
        ("max.f32 $0, $1, 0f00000000;", 0x80000000, 0),
        ("{ .reg .b32 t; add.cc.u32 t, $1, 1; addc.u32 $0, 5, 0; }", 0xFFFFFFFF, 6),
        ("{ .reg .b32 t; sub.cc.u32 t, $1, 1; subc.u32 $0, 5, 0; }", 0, 4),
        ("{ .reg .pred p, q; setp.lt.s32 p|q, $1, 0; selp.b32 $0, 1, 2, q; }", 7, 1),
        ("szext.wrap.s32 $0, $1, 4;", 0x1C, 0xFFFFFFFC),
    ],
)
def test_edge_cases(ptx, x, expected):
    out = torch.empty(1, dtype=torch.uint32, device="cuda")
    one_instruction[(1,)](torch.tensor([x], dtype=torch.uint32).cuda(), out, ptx)
    assert out.tolist() == [expected]


def test_host_syncs_are_reported():
    x = torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = (x + 1).cumsum(0)
        with pytest.raises(RuntimeError, match="synchroniz"):
            y[0].item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert y.tolist() == [2, 4, 6]
