"""Promises 1, 2, 3 and 5 for the convolution and linear attention, with strides and autocast."""

import pytest
import torch
from linear_oracle import (
    assert_accurate,
    assert_same_bits,
    build,
    convolution_case,
    each_config,
    recurrence_case,
    rows_of,
)

from arrange import LAYOUTS, among_nan
from oracle import offsets
from test_scale import needs_linux, peak_bytes


def poison(rows, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[rows] = value
        return tensor

    return change


@each_config()
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_document_is_the_same_bits_alone_and_among_poison(device, config, value):
    case = build(config, device, [37, 70, 3, 5, 40], tail=2)
    others = [*range(37), *range(107, 110), *range(115, 157)]
    packed = case.by_token(poison(others, value)).run()
    for tokens in (slice(37, 107), slice(110, 115)):
        cu_seqlens = offsets([tokens.stop - tokens.start], device)
        alone = case.by_token(lambda tensor, tokens=tokens: tensor[tokens], cu_seqlens=cu_seqlens).run()
        assert_same_bits(rows_of(packed, tokens), rows_of(alone, slice(None)))


@each_config()
def test_rows_past_the_last_offset_get_zeros_and_reach_nothing(device, config):
    case = build(config, device, [3, 40], tail=140)
    result = case.by_token(poison(slice(43, None), torch.nan)).run()
    assert_same_bits(result, case.run())
    assert not any(rows.any() for rows in rows_of(result, slice(43, None)).values())


@each_config()
@pytest.mark.parametrize(("lengths", "tail"), [([], 0), ([0], 0), ([], 3), ([0, 1, 0], 0), ([3, 0, 0], 0)], ids=str)
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_empty_documents_and_packs(device, config, lengths, tail, dtype):
    assert_accurate(build(config, device, lengths, tail=tail, **({"dtype": dtype} if dtype else {})))


@each_config()
def test_every_run_gives_the_same_bits(device, config):
    case = build(config, device, [150, 7])
    assert_same_bits(case.run(), case.run())


@each_config(["delta", "conv"])
def test_offsets_may_be_int64_strided_or_on_the_host(device, config):
    case = build(config, device, [3, 40])
    spaced = torch.tensor([0, 2**30, 3, 2**30, 43, 2**30], device=device)[::2]
    for cu_seqlens in (spaced, case.cu_seqlens.cpu()):
        assert_same_bits(case.but(cu_seqlens=cu_seqlens).run(), case.run())


@each_config(["kda", "conv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_bits(device, config, layout):
    def lay_out(tensor):
        heads = tensor.reshape(len(tensor), -1, tensor.shape[-1] if tensor.ndim > 1 else 1)
        moved = among_nan(heads, *LAYOUTS[layout](*heads.shape))
        return moved if tensor.ndim == 3 else moved[:, 0] if tensor.ndim == 2 else moved[:, 0, 0]

    case = build(config, device, [3, 40])
    moved = case.but(
        **{name: lay_out(tensor) for name, tensor in case.tensors.items()}, grad_out=lay_out(case.grad_out)
    )
    result = moved.run()
    assert_same_bits(result, case.run())
    assert result["out"].is_contiguous()


@each_config(["delta", "conv"])
def test_tensors_with_strides_of_zero(device, config):
    """As `sum().backward()` gives, and as lightning attention's decay has."""
    case = build(config, device, [3, 40])
    expanded = case.by_token(lambda tensor: tensor[:1].expand_as(tensor))
    expanded = expanded.but(grad_out=case.grad_out.new_ones(()).expand_as(case.grad_out))
    assert_same_bits(expanded.run(), expanded.by_token(lambda tensor: tensor.contiguous()).run())


@each_config(["delta", "conv"])
def test_views_that_span_more_than_two_to_the_31_elements(device, config):
    case, views = build(config, device, [3, 34]), {}
    # Only the pages that the views touch are ever backed by host memory.
    buffer = torch.empty(36 * 2**26 + 2**16, dtype=case.grad_out.dtype, device=device)
    for index, (name, tensor) in enumerate({**case.tensors, "grad_out": case.grad_out}.items()):
        if name in ("x", "query", "key", "value", "grad_out"):
            views[name] = buffer.as_strided(tensor.shape, (2**26, *tensor.stride()[1:]), index * 2**13).copy_(tensor)
    assert_same_bits(case.but(**views).run(), case.run())


def repeat(case, times):
    lengths = case.cu_seqlens.diff().tolist() * times
    cu_seqlens = offsets(lengths, case.cu_seqlens.device)
    return case.by_token(lambda tensor: tensor.repeat(times, *[1] * (tensor.ndim - 1)), cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hardware)])
@each_config(["delta", "conv"])
def test_eighty_thousand_documents(device, config):
    case = build(config, device, [1, 3, 2, 0, 5])
    assert_same_bits(rows_of(repeat(case, 16_000).run(), slice(-11, None)), rows_of(case.run(), slice(None)))


@each_config(["delta", "conv"])
def test_autocast(device, config):
    case = build(config, device, [3, 40])
    wide = case.but(**{name: tensor.float() for name, tensor in case.tensors.items() if name != "value"})
    with torch.autocast(device, torch.bfloat16):
        result = wide.run()
    assert [result[name].dtype for name in wide.tensors] == [tensor.dtype for tensor in wide.tensors.values()]
    expected = case.run()
    assert_same_bits({name: result[name].to(tensor.dtype) for name, tensor in expected.items()}, expected)


QWEN = dict(heads=4, key_heads=2, key_size=128, value_size=128)
MAMBA = dict(kind="mamba", heads=32, key_heads=1, key_size=256, value_size=64)


@pytest.mark.parametrize(
    ("device", "shape", "lengths", "times"),
    [
        pytest.param("cpu", QWEN, [16], 512, marks=needs_linux),
        pytest.param("cpu", QWEN, [8192], 1, marks=needs_linux),
        pytest.param("cpu", MAMBA, [2048], 2, marks=needs_linux),
        pytest.param("cpu", {"channels": 1024}, [16], 512, marks=needs_linux),
        pytest.param("cuda", {}, [16], 16, marks=pytest.mark.cuda),
        pytest.param("cuda", {}, [256], 1, marks=pytest.mark.cuda),
        pytest.param("cuda", {"channels": 72}, [16], 16, marks=pytest.mark.cuda),
        pytest.param("cuda", QWEN, [16], 1024, marks=pytest.mark.hardware),
        pytest.param("cuda", QWEN, [16384], 1, marks=pytest.mark.hardware),
        pytest.param("cuda", MAMBA, [2048], 2, marks=pytest.mark.hardware),
    ],
    ids=str,
)
def test_memory_is_at_most_three_times_the_tensors_and_their_gradients(device, shape, lengths, times):
    make = convolution_case if "channels" in shape else recurrence_case
    make([3, 70], device=device, **shape).run()
    case = repeat(make(lengths, device=device, **shape), times)
    inputs = sum(tensor.nbytes for tensor in (*case.tensors.values(), case.grad_out))
    assert inputs + peak_bytes(device, case.run) <= 3 * (2 * inputs)
