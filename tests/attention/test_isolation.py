"""Promises 1 and 2: a document's results are the same bits wherever it lies, whatever lies beside it, on every run."""

import threading

import pytest
import torch

from arrange import INPUTS, part, spans, take
from configs import MAIN, WITH_DROPOUT, WITHOUT_DROPOUT, build, each_config
from oracle import assert_same_bits, offsets

MASKS = {
    "causal": ([3, 5, 37, 150, 1, 70], None, {}),
    "full": ([3, 5, 37, 150, 1, 70], None, {"causal": False}),
    "window": ([3, 5, 37, 150, 1, 70], None, {"causal": False, "window_size": (20, 3)}),
    "cross": ([2, 5, 0, 140, 9, 1], [5, 2, 6, 70, 0, 133], {}),
}


def poison(case, regions, filler):
    """Fill every input of these queries and keys."""
    tensors = {name: getattr(case, name).clone() for name in (*INPUTS, "grad_lse") if getattr(case, name) is not None}
    for queries, keys in regions:
        for name, tensor in tensors.items():
            (tensor.T if name == "grad_lse" else tensor)[keys if name in ("key", "value") else queries] = filler
    return case.but(**tensors)


@each_config(WITHOUT_DROPOUT, every_arch=["plain", "size128"])
def test_documents_among_nan_give_the_bits_that_they_give_alone(device, config):
    case = build(config, device, [3, 5, 37, 131, 1, 40], tail=2)
    tail = slice(-2, None)
    result = poison(case, [*(spans(case, index, index + 1) for index in (0, 2, 4)), (tail, tail)], torch.nan).run()
    for index in (1, 3, 5):
        assert_same_bits(part(result, *spans(case, index, index + 1))[:5], take(case, index, index + 1).run())


@each_config(MAIN)
@pytest.mark.parametrize("mask", MASKS)
def test_neighbours_of_nan_and_inf_change_nothing(device, config, mask):
    lengths, key_lengths, options = MASKS[mask]
    case = build(config, device, lengths, key_lengths, **options)
    clean, regions = case.run(), [spans(case, index, index + 1) for index in range(len(lengths))]
    for parity, filler in ((0, torch.inf), (1, torch.nan)):
        result = poison(case, regions[parity::2], filler).run()
        for region in regions[1 - parity :: 2]:
            assert_same_bits(part(result, *region), part(clean, *region))


@each_config(WITH_DROPOUT)
def test_neighbours_of_nan_change_nothing_under_dropout(device, config):
    case = build(config, device, [3, 70, 5])
    result = poison(case, [spans(case, 0, 1), spans(case, 2, 3)], torch.nan).run()
    assert_same_bits(part(result, *spans(case, 1, 2)), part(case.run(), *spans(case, 1, 2)))


@each_config(["plain", "group3"])
def test_a_short_document_gives_the_same_bits_among_short_and_long(device, config):
    case = build(config, device, [300, 2, 7, 1, 11, 4, 4, 16, 3])
    result = case.run()
    for start, stop in ((1, 9), (2, 6), (4, 5)):
        assert_same_bits(part(result, *spans(case, start, stop)), take(case, start, stop).run())


def test_a_long_document_gives_the_same_bits_alone_first_and_second(device):
    case = build("fp16", device, [37, 1024, 37])
    alone = take(case, 1, 2).run()
    assert_same_bits(part(take(case, 1, 3).run(), slice(1024), slice(1024)), alone)
    assert_same_bits(part(case.run(), *spans(case, 1, 2)), alone)


def test_empty_documents_and_the_kind_of_offsets_change_nothing(device):
    case = build("plain", device, [5, 130])
    padded = offsets([0, 5, 0, 0, 130, *[0] * 300], device)
    assert_same_bits(case.but(cu_seqlens=padded).run(), case.run())
    assert_same_bits(case.but(cu_seqlens_k=case.cu_seqlens.clone()).run(), case.run())


@each_config(
    ["size128", "extras", "dropout", "everything80", "everything192", "group7", "size192", "fp32"],
    every_arch=["size128"],
)
def test_every_run_gives_the_same_bits(device, config):
    case = build(config, device, [400, 9], causal=config != "extras")
    first = case.run()
    for _ in range(2 if device == "cuda" else 10):  # The hardware tests make a thousand runs.
        assert_same_bits(case.run(), first)


@each_config(["fp16", "size128", "extras", "everything"])
@pytest.mark.parametrize("lengths", [[1024], [3, 200, 0, 65] * 5], ids=["one", "many"])
def test_every_thread_count_gives_the_same_bits(config, lengths):
    case, before = build(config, "cpu", lengths), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 3, 8):
            torch.set_num_threads(threads)
            results.append(case.run())
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same_bits(result, results[0])


@each_config(["plain", "fp32"])
def test_a_fresh_thread_gives_the_same_bits(device, config):
    case, results = build(config, device, [5, 130]), []
    expected = case.run()
    thread = threading.Thread(target=lambda: results.append(case.run()))
    thread.start()
    thread.join()
    assert_same_bits(results[0], expected)


def test_inputs_are_left_as_they_were(device):
    case = build("extras", device, [5, 130], tail=2)
    names = (*INPUTS, "grad_lse", "sinks", "cu_seqlens")
    before = {name: getattr(case, name).clone() for name in names}
    case.run()
    assert [name for name in names if not torch.equal(getattr(case, name), before[name])] == []
