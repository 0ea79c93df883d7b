"""The CPU plans a mask of intervals in C++, and must make the plan that torch's ops make for other devices."""

import pytest
import torch

from packattn.api import plan_intervals
from packattn.plan import HEADER_ROWS, planners
from packattn.plan.intervals import find_documents


def written(queries, keys, slots):
    return queries, keys, slots[: HEADER_ROWS + slots[HEADER_ROWS - 1, -1]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("cuts", ["none", "holes", "any"])
def test_the_two_planners_agree(dtype, cuts):
    torch.manual_seed(0)
    for _ in range(150):
        batch, queries, keys, width = (int(torch.randint(1, most, ())) for most in (4, 24, 40, 8))
        first = torch.randint(-2, keys + 2, (batch, queries), dtype=dtype).sort().values
        last = first + torch.randint(-1, width, (batch, queries), dtype=dtype)
        until = torch.randint(-1, queries + 2, (keys, batch), dtype=dtype).T
        if cuts == "none":
            last, until = torch.maximum(last, first + 1).cummax(1).values, None
        elif cuts == "holes":
            until = (until > queries // 4) * queries
        else:
            first -= torch.randint(0, width, first.shape, dtype=dtype)
        documents = find_documents(first, last, until, keys)
        expected = written(*documents[:2], planners.list_slots(documents))
        torch.testing.assert_close(written(*plan_intervals(first, last, until, keys)[:3]), expected)


def test_ends_far_outside_the_keys_are_clipped():
    far = torch.full((1, 2), 2**40)
    plan = plan_intervals(-far, far, far, 2)
    assert plan.queries.tolist() == plan.keys.tolist() == [[[0, 2], [0, 2]]]
