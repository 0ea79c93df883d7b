"""On the CPU a mask of ones is not searched for documents. Nothing that records a graph may learn that."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from packattn.hf.batch import read_batch


def unless_ones(mask):
    return read_batch({"attention_mask": mask}, (mask.shape[0], mask.shape[-1]), mask.device).real


@pytest.mark.parametrize(
    ("mask", "dropped"),
    [([[1, 1]], True), ([[True, True]], True), ([[1, 1], [1, 0]], False), ([[1, 2]], False), ([[[[1, 1]]]], False)],
    ids=str,
)
def test_only_a_2d_mask_of_ones_is_dropped(mask, dropped):
    assert (unless_ones(torch.tensor(mask)) is None) == dropped


RECORDERS = {"fx": lambda function, mask: make_fx(function)(mask)}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    RECORDERS["jit"] = torch.jit.trace


@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
def test_a_graph_recorded_on_ones_still_reads_the_mask(record):
    def count(mask):
        return torch.tensor(-1) if unless_ones(mask) is None else mask.sum()

    assert record(count, torch.ones(1, 3))(torch.tensor([[1.0, 1.0, 0.0]])) == 2
