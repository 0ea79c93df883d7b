"""Promise 3: every row is written, and rows with nothing to attend to get exact zeros."""

import pytest
import torch

from arrange import INPUTS
from configs import MAIN, build, each_config
from oracle import assert_accurate


@pytest.fixture(autouse=True)
def new_tensors_hold_nan():
    """In deterministic mode `torch.empty` fills its memory with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@each_config([*MAIN, "dropout"], every_arch=["plain"])
@pytest.mark.parametrize(("lengths", "tail"), [([100, 61, 200, 83, 250, 250], 2), ([3], 300)], ids=["two", "many"])
def test_rows_past_the_last_offset(device, config, lengths, tail):
    case = build(config, device, lengths, tail=tail)
    for name in INPUTS:
        getattr(case, name)[-tail:] = torch.nan
    result = case.run()
    assert not any(tensor[-tail:].any() for tensor in (result.out, *result[2:5]))
    assert_accurate(case, result)


@each_config(MAIN, every_arch=["plain"])
@pytest.mark.parametrize("lengths", [[], [0], [0, 1, 0], [3, 0, 0]], ids=str)
@pytest.mark.parametrize("tail", [0, 4])
def test_empty_documents_and_empty_packs(device, config, lengths, tail):
    assert_accurate(build(config, device, lengths, tail=tail))


@each_config(["group3", "extras", "fp32"])
@pytest.mark.parametrize(
    ("lengths", "key_lengths"),
    [([0, 1, 0, 1], [0, 3, 0, 5]), ([0], [140]), ([140], [0]), ([0, 140, 2], [140, 0, 2])],
    ids=str,
)
def test_documents_with_no_queries_or_no_keys(device, config, lengths, key_lengths):
    assert_accurate(build(config, device, lengths, key_lengths))


@each_config(["plain", "fp16", "size128", "fp32"])
def test_a_one_token_document_returns_its_value(device, config):
    case = build(config, device, [1, 0, 1, 1])
    result = case.run()
    assert torch.equal(result.out, case.value.repeat_interleave(case.query.shape[1] // case.key.shape[1], 1))
    assert_accurate(case, result)


@each_config(MAIN)
def test_queries_that_see_no_key_and_keys_that_no_query_sees(device, config):
    case = build(config, device, [5, 300, 2], [2, 20, 300], window_size=(10, 0))
    result = case.run()
    floor = torch.full_like(result.lse[:, :3], -torch.inf) if case.sinks is None else case.sinks[:, None].expand(-1, 3)
    assert torch.equal(result.lse[:, :3], floor)
    assert not result.out[5:285].any()
    assert not result.grad_key[22:310].any()
    assert_accurate(case, result)
