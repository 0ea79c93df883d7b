"""Any strides, any alignment and any kind of offsets give the same bits, and nothing is read outside a view."""

import pytest
import torch

from arrange import INPUTS, LAYOUTS, lay_out
from configs import build, each_config
from oracle import assert_same_bits

LENGTHS = [3, 17, 70]


@each_config(["fp16", "fp32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_input_in_each_layout(device, config, layout):
    case = build(config, device, LENGTHS)
    expected = case.run()
    for name in INPUTS:
        result = lay_out(case, **{name: layout}).run()
        assert result.out.is_contiguous()
        assert_same_bits(result, expected)


@each_config(["plain", "size128", "size192"], every_arch=["plain", "size128"])
@pytest.mark.parametrize("layout", ["fused_qkv", "head_major", "sixteen_wider"])
def test_all_inputs_in_one_layout(device, config, layout):
    case = build(config, device, [*LENGTHS, 129])
    assert_same_bits(lay_out(case, **dict.fromkeys(INPUTS, layout)).run(), case.run())


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 1, 2)], ids=["token", "head", "size", "all"])
def test_stride_zero(device, name, dims):
    case = build("fp16", device, LENGTHS)
    tensor = getattr(case, name)
    expanded = tensor[tuple(slice(1 if dim in dims else None) for dim in range(3))].expand_as(tensor)
    assert_same_bits(case.but(**{name: expanded}).run(), case.but(**{name: expanded.contiguous()}).run())


def test_any_stride_on_a_dimension_of_one(device):
    case = build("size192", device, [1])
    views = {name: getattr(case, name) for name in INPUTS}
    views = {name: tensor.as_strided(tensor.shape, (7, 3, 1)) for name, tensor in views.items()}
    assert_same_bits(case.but(**views).run(), case.run())


def test_layouts_of_the_gradient_of_lse(device):
    case = build("extras", device, LENGTHS)
    for grad_lse in (case.grad_lse.T.contiguous().T, case.grad_lse[:1, :1].expand_as(case.grad_lse)):
        assert_same_bits(case.but(grad_lse=grad_lse).run(), case.but(grad_lse=grad_lse.contiguous()).run())


@each_config(["odd"])
def test_an_odd_head_size_in_mixed_layouts(device, config):
    case = build(config, device, LENGTHS)
    mixed = lay_out(case, query="offset_one", key="fused_qkv", value="last_stride_two", grad_out="one_wider")
    assert_same_bits(mixed.run(), case.run())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hardware)])
def test_a_negated_view_is_read_as_negated(device):
    case = build("fp32", device, LENGTHS)
    assert_same_bits(case.but(key=torch._neg_view(case.key)).run(), case.but(key=-case.key).run())


@each_config(["fp16", "fp32"])
@pytest.mark.parametrize("layout", ["fused_qkv", "fused_by_head", "head_major", "sixteen_wider"])
def test_what_a_kernel_can_read_is_not_copied(device, config, layout):
    def copies(case):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
            case.run()
        return sum(event.name == "aten::copy_" for event in profile.events())

    case = build(config, device, LENGTHS)
    assert copies(lay_out(case, **dict.fromkeys(INPUTS, layout))) <= copies(case)


OFFSETS = {
    "int64": lambda offsets: offsets.long(),
    "on_the_host": lambda offsets: offsets.cpu(),
    "int64_strided_on_the_host": lambda offsets: offsets.cpu().long().repeat_interleave(3)[::3],
    "strided": lambda offsets: torch.stack([offsets, torch.full_like(offsets, 2**30)], 1)[:, 0],
    "between_huge_numbers": lambda offsets: torch.nn.functional.pad(offsets, (1, 1), value=2**30)[1:-1],
}


@pytest.mark.parametrize("kind", OFFSETS)
def test_kinds_of_offsets(device, kind):
    case = build("plain", device, LENGTHS)
    assert_same_bits(case.but(cu_seqlens=OFFSETS[kind](case.cu_seqlens)).run(), case.run())
    case = build("plain", device, LENGTHS, [20, 0, 66])
    for name in ("cu_seqlens", "cu_seqlens_k"):
        assert_same_bits(case.but(**{name: OFFSETS[kind](getattr(case, name))}).run(), case.run())


def test_offsets_may_change_between_forward_and_backward(device):
    case = build("plain", device, LENGTHS)

    def reuse_the_offsets(query, key, value, cu_seqlens, **options):
        scratch = cu_seqlens.clone()
        outputs = torch.ops.packattn.varlen_attention(query, key, value, scratch, **options)
        scratch.fill_(2**30)
        return outputs

    assert_same_bits(case.run(reuse_the_offsets), case.run())
