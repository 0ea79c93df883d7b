"""The tuned backwards cut long walks into pieces, and keep every promise."""

import pytest
import torch

from arrange import INPUTS, part, spans, take
from configs import build, each_config
from oracle import assert_accurate, assert_same_bits
from packattn.__main__ import describe

pytestmark = pytest.mark.cuda

# One token over many rows, then a plain document, and a prompt that ends inside a key tile with two answers.
FOREST = [1, *[50] * 14, 40, 300, 170, 130], [-1, *[0] * 14, -1, -1, 16, 16]


@pytest.fixture
def counts(monkeypatch):
    """A function that gives the pieces of each key tile in the last backward, in the order of their tickets."""
    query = torch.empty(1, 1, 64, dtype=torch.bfloat16, device="cuda")
    if "Gluon" not in describe(query, query):
        pytest.skip("needs a Gluon backward")
    from packattn.core.replay import forget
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
    length = 2600 // build(config, "cpu", [1]).query.shape[1]
    assert_cut_and_isolated(counts, build(config, "cuda", [9, 140, length, 70], tail=3), 2, 3)


@each_config(["size128"], every_arch=["size128"])
@pytest.mark.parametrize("window", [-1, 75])
def test_a_tree_in_pieces_is_accurate_and_isolated(counts, config, window):
    case = build(config, "cuda", FOREST[0], parents=FOREST[1], window_size=(window, 0), tail=3)
    assert_cut_and_isolated(counts, case, 0, 15, parents=case.parents[:15])
