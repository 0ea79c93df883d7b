"""The convolution and linear attention on trees, and on the padded rows of a plan that is made once."""

import random

import pytest
import torch
from linear_oracle import assert_accurate, assert_same_bits, build, each_config, rows_of, slow_on_a_gpu

from oracle import offsets
from packattn.linear.api import convolve, plan_paths, recur
from packattn.plan import plan_intervals, plan_tree

# Empty and short parents, forks at several depths, a root with no tokens, and a chain.
FOREST = dict(lengths=[40, 3, 0, 35, 1, 2, 70, 0, 33, 5, 7, 64], parents=[-1, 0, 0, 2, 3, 3, 0, -1, 7, 7, -1, 10])


@each_config(["delta", "conv"], every_arch=["delta"])
def test_a_forest(device, config):
    assert_accurate(build(config, device, **FOREST, tail=3))


@slow_on_a_gpu
def test_a_dilated_convolution_looks_back_through_several_parents(device):
    assert_accurate(build("conv", device, **FOREST, width=3, dilation=3))


def random_forest(generator):
    parents, path = [], []
    for segment in range(generator.randint(1, 9)):
        del path[generator.randint(0 if generator.random() < 0.3 else min(len(path), 1), len(path)) :]
        parents.append(path[-1] if path else -1)
        path.append(segment)
    return dict(lengths=[generator.choice([0, 1, 1, 2, 5, 32, 33]) for _ in parents], parents=parents)


@each_config(["delta", "conv"])
@pytest.mark.parametrize("seed", range(10))
def test_random_forests(device, config, seed):
    assert_accurate(build(config, device, **random_forest(random.Random(seed)), tail=seed % 2))


@each_config(["delta", "conv"])
def test_as_many_forks_as_the_segments_allow(device, config):
    """A comb: each spine segment has a leaf and then the rest of the spine."""
    parents = [-1, *(spine for spine in range(0, 16, 2) for _ in range(2))]
    assert_accurate(build(config, device, [1] * len(parents), parents=parents))


@each_config(["delta"])
def test_more_leaves_than_are_listed_at_once(device, config):
    assert_accurate(build(config, device, [3] + [1] * 130 + [2], parents=[-1] + [0] * 130 + [-1]))


@each_config(["delta", "conv"])
def test_a_tree_is_the_same_bits_alone_and_after_poison(device, config):
    alone = build(config, device, [40, 35, 3], parents=[-1, 0, 0])
    packed = alone.by_token(
        lambda tensor: torch.cat([torch.full_like(tensor[:37], torch.nan), tensor]),
        cu_seqlens=offsets([30, 3, 4, 40, 35, 3], device),
        parents=torch.tensor([-1, 0, 0, -1, 3, 3]),
    )
    assert_same_bits(rows_of(packed.run(), slice(37, None)), rows_of(alone.run(), slice(None)))


def on_plan(paths):
    """The inner functions, called as the documented ones are."""

    def function(cu_seqlens, parents, **arguments):
        return (convolve if "x" in arguments else recur)(**arguments, paths=paths)

    return function


def plan_rows(documents, with_until, device):
    """Plan rows whose tokens name their document, or are -1 for padding."""
    ids = torch.tensor(documents)
    own = torch.arange(ids.shape[1]).expand_as(ids)
    first = (ids[:, :, None] == ids[:, None]).int().argmax(2)
    if with_until:
        # As a model's mask has it: padding continues the document before it, and no query sees it.
        first = first.masked_fill(ids < 0, 0).cummax(1).values
        spans = first, own + 1, torch.where(ids < 0, 0, ids.shape[1]).to(device)
    else:
        # Padding sees the document before it, or nothing if there is none.
        first, last = (each.masked_fill(ids < 0, 0).cummax(1).values for each in (first, own + 1))
        spans = first, last, None
    return plan_intervals(spans[0].to(device), spans[1].to(device), spans[2], ids.shape[1])


ENDS = [[-1] * 3 + [0] * 40 + [1] * 2 + [-1] * 35, [2] * 33 + [-1] * 5 + [3] * 42, [-1] * 80]
HOLES = [[0] * 2 + [-1] * 34 + [0] * 20 + [-1, 0, -1] + [0] * 21, [1] * 3 + [-1] + [1] * 2 + [2] * 74]


@each_config(["delta", "conv"])
@pytest.mark.parametrize(
    ("documents", "with_until"), [(ENDS, False), (ENDS, True), (HOLES, True)], ids=["no_until", "ends", "holes"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_padded_rows_skip_their_padding(device, config, documents, with_until, dtype):
    ids = torch.tensor(documents)
    real = (ids >= 0).to(device)
    case = build(config, device, ids[ids >= 0].bincount().tolist(), dtype=dtype)

    def spread(tensor):
        return tensor.new_full((*ids.shape, *tensor.shape[1:]), torch.nan).index_put_((real,), tensor)

    result = case.by_token(spread).run(on_plan(plan_paths(plan_rows(documents, with_until, device))))
    assert not any(rows.any() for rows in rows_of(result, ~real).values())
    assert_accurate(case, result | rows_of(result, real))


@each_config(["delta", "conv"])
def test_tables_that_were_changed_are_found_again(device, config):
    case = build(config, device, [40, 35, 3], parents=[-1, 0, 0])
    paths = plan_paths(plan_tree(case.cu_seqlens, case.parents, 78, -1, case.cu_seqlens.device))
    paths.links.fill_(2**30)
    damaged = paths._replace(runs=paths.runs[:1], runs_before=None)
    assert_same_bits(case.run(on_plan(damaged)), case.run())


def test_a_plan_of_another_shape_or_with_a_window_is_refused():
    case = build("delta", "cpu", [100, 35, 3], parents=[-1, 0, 0])
    with pytest.raises(RuntimeError, match="no window"):
        plan_paths(plan_tree(case.cu_seqlens, case.parents, 138, 4, torch.device("cpu")))
    with pytest.raises(ValueError, match="queries are its keys"):
        plan_paths(plan_intervals(torch.zeros(1, 2).long(), torch.ones(1, 2).long(), None, 3))
    with pytest.raises(ValueError, match="the plan's"):
        case.forward(on_plan(plan_paths(plan_rows([[0] * 5], False, "cpu"))))
