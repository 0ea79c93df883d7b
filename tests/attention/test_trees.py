"""Shared prefixes: `parents` keeps every promise, with a tree as the document."""

from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from arrange import INPUTS, part, spans, take
from configs import CONFIGS, build, each_config
from oracle import Result, assert_accurate, assert_same_bits, make_case, offsets
from packattn.api import plan_tree

# Each GPU kernel: Hopper's at several head sizes, every option, the forward's narrower tiles, and the portable ones.
TREE_CONFIGS = ["size128", "group3", "extras", "size256", "everything80", "everything192", "everything"]

# Lengths and parents. The first tree has a branch that skips whole tiles of its sibling, and a branch with no tokens.
# Then come a plain document, a tiny tree, a tree whose root has no tokens, and another plain document.
FOREST = (
    [150, 100, 130, 70, 0, 90, 40, 3, 1, 2, 1, 0, 20, 130, 140],
    [-1, 0, 1, 1, 0, 0, -1, -1, 7, 7, 7, -1, 11, 11, -1],
)


def grow(config, device, forest=FOREST, **changes):
    return build(config, device, forest[0], parents=forest[1], **changes)


@each_config(TREE_CONFIGS, every_arch=["size128"])
@pytest.mark.parametrize("window", [-1, 75])
def test_a_forest_is_accurate_and_repeatable(device, config, window):
    case = grow(config, device, window_size=(window, 0), tail=5)
    result = case.run()
    assert_accurate(case, result)
    assert_same_bits(case.run(), result)


def test_a_tree_gives_what_its_sequences_give_alone():
    tree = make_case([5, 3, 4], parents=[-1, 0, 0], dtype=torch.float64, window_size=(5, 0))
    copies = torch.tensor([*range(8), *range(5), *range(8, 12)])
    alone = tree.but(parents=None, cu_seqlens=torch.tensor([0, 8, 17]))
    alone = alone.but(**{name: getattr(tree, name)[copies] for name in INPUTS})
    torch.testing.assert_close(tree.forward()[0][copies], alone.forward()[0])


@each_config(["size128", "everything"])
@pytest.mark.parametrize("window", [-1, 75])
def test_a_tree_has_the_same_bits_alone_and_beside_nan(device, config, window):
    lengths, parents = [7, 30, 2, *FOREST[0][:6], 9], [-1, 0, 0, -1, 3, 4, 4, 3, 3, -1]
    case = grow(config, device, (lengths, parents), window_size=(window, 0), dropout_p=0.0, tail=3)
    alone = take(case, 3, 9).but(parents=case.parents.new_tensor(FOREST[1][:6])).run()
    tokens, _ = spans(case, 3, 9)
    for name in INPUTS:
        getattr(case, name)[: tokens.start] = getattr(case, name)[tokens.stop :] = torch.nan
    assert_same_bits(part(case.run(), tokens, tokens), alone[:5])


@each_config(["plain"], every_arch=["plain"])
def test_a_branch_finds_its_prompt_across_a_long_sibling(device, config):
    """The kernels search 32 slots at a time. The window keeps the sibling cheap."""
    case = grow(config, device, ([140, 4300, 60], [-1, 0, 0]), window_size=(50, 0))
    case.grad_out[140:4440] = 0
    path = torch.cat([torch.arange(140), torch.arange(4440, 4500)]).to(device)
    alone = case.but(parents=None, cu_seqlens=offsets([200]), **{name: getattr(case, name)[path] for name in INPUTS})
    assert_accurate(alone, part(case.run(), path, path))


@st.composite
def forests(draw):
    lengths = st.integers(0, 5) | st.integers(0, 150) | st.sampled_from([63, 64, 65, 127, 128, 129, 256])
    lengths, parents, path = draw(st.lists(lengths, min_size=1, max_size=9)), [], [-1]
    for segment in range(len(lengths)):
        del path[len(path) - draw(st.integers(0, min(len(path) - 1, 1)) | st.integers(0, len(path) - 1)) :]
        parents.append(path[-1])
        path.append(segment)
    return lengths, parents


@pytest.mark.xdist_group("size128")
def test_random_forests(device):
    on_cpu = device == "cpu"

    @settings(
        max_examples=80 if on_cpu else 12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(
        st.sampled_from([name for name in CONFIGS if name not in ("size512", "alibi")] if on_cpu else ["size128"]),
        forests(),
        st.just(-1) | st.integers(0, 300),
        st.sampled_from([0, 1, 70]),
    )
    def check(config, forest, window, tail):
        assert_accurate(grow(config, device, forest, window_size=(window, 0), tail=tail))

    check()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hardware)])
def test_eighty_thousand_segments_in_a_chain_and_in_a_star(device):
    count = 80_000
    chain = grow("fp32", device, ([1] * count, list(range(-1, count - 1))), window_size=(9, 0))
    torch.testing.assert_close(chain.run()[:5], chain.but(parents=None, cu_seqlens=offsets([count])).run()[:5])
    star = grow("plain", device, ([20] + [2] * count, [-1] + [0] * count))
    path = torch.tensor([*range(20), -2, -1], device=device)
    alone = star.but(parents=None, cu_seqlens=offsets([22]), **{name: getattr(star, name)[path] for name in INPUTS})
    assert_accurate(alone, Result(star.forward()[0][path]))


def subtree_ends_by_walking(parents):
    """Or None, if the order is not depth-first."""
    path, ends = [-1], [0] * len(parents)
    for segment, parent in enumerate(parents):
        if parent not in path:
            return None
        path = [*path[: path.index(parent) + 1], segment]
        for ancestor in path[1:]:
            ends[ancestor] = segment + 1
    return ends


def find_subtree_ends(parents):
    """With a token in each segment, a key's span ends where its subtree does."""
    count = len(parents)
    return plan_tree(torch.arange(count + 1), parents, count, -1, parents.device).keys[0, :, 1]


def test_exactly_the_depth_first_orders_are_taken():
    small = [parents for count in range(5) for parents in product(range(-2, count + 1), repeat=count)]
    backward = list(product(*(range(-1, segment) for segment in range(6))))
    chains = [range(-1, count) for count in range(40)]
    for parents in small + backward + chains:
        tensor, ends = torch.tensor(parents, dtype=torch.int64), subtree_ends_by_walking(parents)
        if ends is None:
            with pytest.raises(ValueError, match="parents"):
                find_subtree_ends(tensor)
        else:
            assert find_subtree_ends(tensor).tolist() == ends


@pytest.mark.parametrize(("lengths", "parents", "tail"), [([], [], 0), ([], [], 3), ([0, 0], [-1, 0], 0)])
@pytest.mark.parametrize("window", [-1, 1])
def test_a_forest_with_no_tokens(lengths, parents, tail, window):
    assert_accurate(make_case(lengths, parents=parents, tail=tail, window_size=(window, 0)))


def test_gradcheck_and_opcheck():
    case = make_case([3, 2, 1, 2], parents=[-1, 0, 0, -1], head_size=3, dtype=torch.float64, window_size=(3, 0))
    leaves = [tensor.requires_grad_() for tensor in (case.query, case.key, case.value)]
    torch.autograd.gradcheck(lambda *inputs: case.but(**dict(zip(INPUTS, inputs, strict=False))).forward(), leaves)
    options = {"parents": case.parents, "window_size": case.window_size}
    torch.library.opcheck(torch.ops.packattn.varlen_attention.default, (*leaves, case.cu_seqlens), options)
    # A plan has unwritten rows, so only its shapes can be compared.
    tree = case.cu_seqlens, case.parents, 8, 3, case.query.device
    torch.library.opcheck(torch.ops.packattn.plan_tree.default, tree, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.xdist_group("size128")
def test_one_graph_serves_every_forest(device, fresh_compiler):
    compiled = torch.compile(lambda *a, **k: torch.ops.packattn.varlen_attention(*a, **k), fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for forest in (([30, 20, 10], [-1, 0, 0]), ([5, 50, 5], [-1, -1, 1])):
            case = grow("size128", device, forest)
            assert_same_bits(case.run(compiled), case.run())


@pytest.mark.cuda
@pytest.mark.xdist_group("size128")
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_no_host_sync_wherever_the_tree_is_described(where):
    case = grow("size128", "cuda", ([30, 20, 10], [-1, 0, 0]), window_size=(25, 0))
    expected = case.run()
    case = case.but(cu_seqlens=case.cu_seqlens.to(where), parents=case.parents.to(where))
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = case.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(result, expected)
