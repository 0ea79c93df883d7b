"""The converters among lengths, offsets, position ids and segment ids."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oracle import offsets
from packattn import packing


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), max_size=6), st.integers(0, 3), st.sampled_from([torch.int32, torch.int64]))
def test_every_conversion_against_plain_python(lengths, tail, dtype):
    cu_seqlens = packing.lengths_to_offsets(torch.tensor(lengths, dtype=dtype))
    assert (cu_seqlens.tolist(), cu_seqlens.dtype) == (offsets(lengths).tolist(), dtype)
    assert packing.offsets_to_lengths(cu_seqlens).tolist() == lengths

    tokens = sum(lengths) + tail
    segment_ids = packing.offsets_to_segment_ids(cu_seqlens, tokens)
    position_ids = packing.offsets_to_position_ids(cu_seqlens, tokens)
    assert segment_ids.tolist() == [index for index, length in enumerate(lengths) for _ in range(length)] + [-1] * tail
    assert position_ids.tolist() == [position for length in lengths for position in range(length)] + [0] * tail

    def filled_out(lengths, room):
        return offsets(lengths + [0] * (room - len(lengths))).tolist()

    real = [length for length in lengths if length]
    assert packing.segment_ids_to_offsets(segment_ids).tolist() == filled_out(real, tokens)
    assert packing.segment_ids_to_offsets(segment_ids, len(real)).tolist() == filled_out(real, len(real))
    assert packing.position_ids_to_offsets(position_ids, 9).tolist() == filled_out(real + [1] * tail, 9)


@pytest.mark.parametrize(
    ("converter", "ids", "expected"),
    [
        (packing.position_ids_to_offsets, [2, 3, 4, 2, 3], [0, 3, 5, 5, 5]),
        (packing.position_ids_to_offsets, [7, 8, 0, 1, 5], [0, 2, 5, 5, 5]),
        (packing.position_ids_to_offsets, [0, 0, 1, 1, 2], [0, 1, 5, 5, 5]),
        (packing.position_ids_to_offsets, [2, 2, 3, 3, 2], [0, 1, 4, 5, 5]),
        (packing.position_ids_to_offsets, [[0, 1, 2], [3, 4, 0]], [0, 3, 5, 6, 6]),
        (packing.segment_ids_to_offsets, [4, 4, 0, 4, 4], [0, 2, 3, 5, 5]),
        (packing.segment_ids_to_offsets, [[1, 1, 1], [1, 1, 2]], [0, 3, 5, 6, 6]),
        (packing.segment_ids_to_offsets, [[0, 0, -1], [0, -1, -2]], [0, 2, 3, 4, 4]),
        (packing.segment_ids_to_offsets, [-1, -1], [0, 0, 0, 0, 0]),
    ],
)
def test_where_documents_start(device, converter, ids, expected):
    result = converter(torch.tensor(ids, device=device), 4)
    assert (result.tolist(), result.dtype, result.device.type) == (expected, torch.int32, device)


def round_trip(lengths, tokens):
    cu_seqlens = packing.lengths_to_offsets(lengths)
    by_position = packing.position_ids_to_offsets(packing.offsets_to_position_ids(cu_seqlens, tokens), len(lengths))
    by_segment = packing.segment_ids_to_offsets(packing.offsets_to_segment_ids(by_position, tokens))
    return packing.offsets_to_lengths(by_segment)[: len(lengths)]


def test_they_compile_once_for_every_packing(device, fresh_compiler):
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, lengths in (("default", [3, 1, 4]), ("fail_on_recompile", [20, 2, 9, 1, 1])):
        with torch.compiler.set_stance(stance):
            assert compiled(torch.tensor(lengths, device=device), sum(lengths)).tolist() == lengths


@pytest.mark.cuda
def test_they_do_not_wait_for_the_gpu():
    lengths = torch.tensor([3, 1, 4], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = round_trip(lengths, 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(result, lengths.int())


@pytest.mark.parametrize(
    ("name", "converter", "arguments"),
    [
        ("lengths", packing.lengths_to_offsets, ([3, 2],)),
        ("lengths", packing.lengths_to_offsets, (torch.tensor([3.0]),)),
        ("lengths", packing.lengths_to_offsets, (torch.tensor([[3]]),)),
        ("cu_seqlens", packing.offsets_to_lengths, (torch.zeros(0, dtype=torch.int32),)),
        ("cu_seqlens", packing.offsets_to_position_ids, (torch.tensor([0, 5]), 4)),
        ("cu_seqlens", packing.offsets_to_position_ids, (torch.tensor([1, 4]), 4)),
        ("cu_seqlens", packing.offsets_to_segment_ids, (torch.tensor([0, 3, 2]), 4)),
        ("tokens", packing.offsets_to_segment_ids, (torch.tensor([0]), -1)),
        ("position_ids", packing.position_ids_to_offsets, (torch.zeros(3, 1, 4, dtype=torch.int64),)),
        ("segment_ids", packing.segment_ids_to_offsets, (torch.tensor([True]),)),
        ("max_documents", packing.position_ids_to_offsets, (torch.tensor([0, 1, 0, 0]), 2)),
        ("max_documents", packing.segment_ids_to_offsets, (torch.tensor([0, 1, -1]), 1)),
        ("max_documents", packing.segment_ids_to_offsets, (torch.tensor([0]), -1)),
    ],
)
def test_bad_input_is_named(name, converter, arguments):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=name):
        converter(*arguments)
