"""CUDA graphs, captured by hand and by the compiler."""

import pytest
import torch

from arrange import INPUTS
from configs import MAIN, build, each_config
from oracle import Result, assert_accurate, assert_same_bits, offsets
from packattn.api import attend, plan_intervals, plan_tree

pytestmark = pytest.mark.caching_allocator


def capture(case):
    """A graph of the forward and backward, and the tensors that a replay fills."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        case.run()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case.run()
    return graph, result


@each_config(MAIN)
def test_one_graph_serves_every_packing(config):
    case = build(config, "cuda", [256, 256, 0])
    graph, result = capture(case)
    for seed, lengths in enumerate([[500, 12, 0], [0, 0, 512], [1, 40, 9], [0, 0, 0], [256, 256, 0]]):
        fresh = build(config, "cuda", lengths, tail=512 - sum(lengths), seed=seed + 1)
        for name in (*INPUTS, "cu_seqlens", "sinks", "grad_lse"):
            if getattr(case, name) is not None:
                getattr(case, name).copy_(getattr(fresh, name))
        graph.replay()
        assert_same_bits(result, fresh.run())


def test_one_graph_serves_every_forest():
    case = build("size128", "cuda", [256, 128, 128], parents=[-1, 0, 0], window_size=(200, 0))
    graph, result = capture(case)
    for lengths, parents in (([10, 200, 300], [-1, -1, 1]), ([300, 100, 0], [-1, 0, 1])):
        case.cu_seqlens.copy_(offsets(lengths))
        case.parents.copy_(torch.tensor(parents))
        graph.replay()
        assert_same_bits(result, case.run())


def test_dropout_in_a_graph_follows_the_seed_and_changes_with_each_replay():
    case = build("dropout", "cuda", [40, 150])
    graph, result = capture(case.but(dropout_seed=None))
    torch.manual_seed(7)
    graph.replay()
    first = Result(*(tensor.clone() for tensor in result[:5]))
    graph.replay()
    assert not torch.equal(result.out, first.out)
    assert_accurate(case.but(dropout_seed=7), first)


def test_offsets_on_the_host_are_refused_during_capture():
    case = build("plain", "cuda", [3, 5])
    case.forward()
    on_host = case.but(cu_seqlens=case.cu_seqlens.cpu())
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        case.forward()
        with pytest.raises((ValueError, RuntimeError), match="cu_seqlens"):
            on_host.forward()


def attention(*args, **kwargs):
    return torch.ops.packattn.varlen_attention(*args, **kwargs)


@each_config(["plain"])
def test_compiled_graphs_serve_every_packing(in_graphs, config):
    compiled = in_graphs(attention)
    for seed, lengths in enumerate([[256, 256], [500, 12], [1, 511], [30, 30], [0, 512]]):
        case = build(config, "cuda", lengths, tail=512 - sum(lengths), seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_bits(case.run(compiled), case.run())


PACKINGS = [40, 20, 4], [1, 3, 60], [0, 30, 30], [20, 20, 20]


@pytest.mark.parametrize("kind", ["documents", "other keys", "a tree"])
@each_config(["plain"])
def test_compiled_graphs_follow_offsets_on_the_host(in_graphs, config, kind):
    compiled = in_graphs(attention)
    for seed, lengths in enumerate(PACKINGS):
        options = {"other keys": {"key_lengths": lengths[::-1]}, "a tree": {"parents": [-1, 0, seed % 2]}}.get(kind, {})
        case = build(config, "cuda", lengths, tail=64 - sum(lengths), seed=seed, **options)
        indices = {name: getattr(case, name) for name in ("cu_seqlens", "cu_seqlens_k", "parents")}
        on_host = case.but(**{name: each.cpu() for name, each in indices.items() if each is not None})
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_bits(on_host.run(compiled), case.run())
    with pytest.raises(ValueError, match="cu_seqlens"):
        on_host.but(cu_seqlens=offsets([20, 20, 25])).run(compiled)


@pytest.mark.parametrize("planner", ["plan_tree", "plan_intervals"])
@each_config(["plain"])
def test_compiled_graphs_take_plans_that_were_made_outside(in_graphs, config, planner):
    """The warm-up runs on the sealed plan and the capture on a copy, so only the capture has to check it."""
    compiled, case = in_graphs(attend), build(config, "cuda", [64])
    tensors, last = (case.query[None], case.key[None], case.value[None]), torch.arange(1, 65, device="cuda")[None]
    for lengths in PACKINGS:
        if planner == "plan_tree":
            plan = plan_tree(offsets(lengths), torch.tensor([-1, 0, 0]), 64, -1, case.query.device)
        else:
            plan = plan_intervals(last - 1 - lengths[0], last, None, 64)
        assert_same_bits(compiled(*tensors, plan), attend(*tensors, plan))
