"""The tuned backwards cut long walks into pieces, and keep every promise."""

import pytest
import torch

from arrange import INPUTS, assert_repeats, part, repeat, spans, take
from configs import CONFIGS, EXTRAS, build, each_config
from oracle import assert_accurate, assert_same_bits
from packattn.__main__ import describe
from packattn.core.replay import forget

pytestmark = pytest.mark.cuda

# One token over many rows, then a plain document, and a prompt that ends inside a key tile with two answers.
FOREST = [1, *[50] * 14, 40, 300, 170, 130], [-1, *[0] * 14, -1, -1, 16, 16]


@pytest.fixture
def counts(monkeypatch):
    """A function that runs a case. It gives the result, and each key tile's number of pieces, by ticket."""
    query = torch.empty(1, 1, 64, dtype=torch.bfloat16, device="cuda")
    if "Gluon" not in describe(query, query):
        pytest.skip("needs a Gluon backward")
    from packattn.triton_kernels.pieces import rule

    made, make = [], rule.Pieces.__new__

    def keep(cls, *tensors, **named):
        pieces = make(cls, *tensors, **named)
        if isinstance(pieces.table, torch.Tensor):
            made.append(pieces)
        return pieces

    def read(case):
        forget()
        made.clear()
        result = case.run()
        rows = made[0].table.cpu().view(-1, rule.WORDS.value + case.key.shape[-2])
        rows = rows[1 : 1 + rows[0, 0]]
        return result, rows[rows[:, rule.NUMBER.value] == 0, rule.COUNT.value].tolist()

    monkeypatch.setattr(rule.Pieces, "__new__", keep)
    return read


def assert_cut_and_isolated(counts, case, first, last, **alone):
    """Documents `first` to `last` have pieces, and the same bits alone as beside NaN."""
    result, found = counts(case)
    assert max(found) > 1
    assert_accurate(case, result)
    expected, found = counts(take(case, first, last).but(**alone))
    assert max(found) > 1
    queries, keys = spans(case, first, last)
    for name in INPUTS:
        own = keys if name in ("key", "value") else queries
        getattr(case, name)[: own.start] = getattr(case, name)[own.stop :] = torch.nan
    assert_same_bits(part(case.run(), queries, keys)[:5], expected[:5])


@each_config(["size128", "group7", "group8"], every_arch=["size128"])
def test_a_document_in_pieces_is_accurate_and_isolated(counts, config):
    length = 2800 // CONFIGS[config]["heads"]
    assert_cut_and_isolated(counts, build(config, "cuda", [9, 140, length, 70], tail=3), 2, 3)


@each_config(["size128"], every_arch=["size128"])
def test_a_tree_in_pieces_is_accurate_and_isolated(counts, config):
    case = build(config, "cuda", FOREST[0], parents=FOREST[1], tail=3)
    assert_cut_and_isolated(counts, case, 0, 15, parents=case.parents[:15])


@each_config(["group8"])
def test_pieces_without_causality_and_with_uneven_sides(counts, config):
    """The documents spend all of their budgets, or have none."""
    case = build(config, "cuda", [900, 700, 3, 300], [130, 20, 300, 0], causal=False)
    result, found = counts(case)
    assert max(found) > 1
    assert_accurate(case, result)


@pytest.mark.slow
@each_config(["group8"], every_arch=["group8"])
def test_a_pack_of_more_tiles_than_a_block_lists_gives_the_same_bits(counts, config):
    case = build(config, "cuda", [390], window_size=(200, 0))
    once, few = counts(case)
    result, many = counts(repeat(case, 66))
    assert max(few) > 1 and many == few * 66 and len(many) > 256
    assert_repeats(result, once)


@pytest.mark.slow
@pytest.mark.every_arch
@pytest.mark.parametrize(
    "changes",
    [
        dict(head_size=256),
        dict(head_size=192, value_size=128, dtype=torch.float16),
        dict(head_size=80, dropout_p=0.1, **EXTRAS),
        dict(heads=12, key_heads=3, head_size=64),
        dict(head_size=512),
    ],
    ids=str,
)
def test_pieces_at_other_sizes_and_with_every_option(counts, changes):
    for lengths, parents in ([700, 70], None), FOREST:
        case = build("size128", "cuda", lengths, parents=parents, **changes)
        result, found = counts(case)
        assert max(found) > 1
        assert_accurate(case, result)
        assert_same_bits(case.run(), result)
