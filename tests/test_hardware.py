"""What only a real GPU shows: CUDA graphs, streams, races between blocks, and sizes that a simulator cannot reach."""

import pytest
import torch

from arrange import INPUTS, assert_repeats, repeat
from configs import MAIN, WITHOUT_DROPOUT, build, each_config
from oracle import Result, assert_accurate, assert_same_bits, offsets

pytestmark = pytest.mark.hardware

# Long enough for the host to queue all the work behind it.
SLOW_CYCLES = 200_000_000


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


def test_compiled_graphs_serve_every_packing(fresh_compiler):
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(
        lambda *args, **kwargs: torch.ops.packattn.varlen_attention(*args, **kwargs),
        mode="reduce-overhead",
        fullgraph=True,
    )
    for seed, lengths in enumerate([[256, 256], [500, 12], [1, 511], [30, 30], [0, 512]]):
        case = build("plain", "cuda", lengths, tail=512 - sum(lengths), seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_bits(case.run(compiled), case.run())
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()


@each_config(["plain", "fp32"])
def test_a_side_stream_waits_for_its_slow_producer(config):
    case = build(config, "cuda", [5, 300, 40])
    expected = case.run()
    late = case.but(**{name: torch.zeros_like(getattr(case, name)) for name in (*INPUTS, "cu_seqlens")})

    def produce(*names):
        torch.cuda._sleep(SLOW_CYCLES)
        for name in names:
            getattr(late, name).copy_(getattr(case, name))

    def then_produce_the_gradient(*args, **kwargs):
        outputs = torch.ops.packattn.varlen_attention(*args, **kwargs)
        produce("grad_out")
        return outputs

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late.run()  # Leaves wrong results in the memory that this stream's next tensors get.
        produce("query", "key", "value", "cu_seqlens")
        result = late.run(then_produce_the_gradient)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


def test_streams_that_run_at_once_share_no_scratch():
    cases = [build("size128", "cuda", [1500, 7, 300, 40 + seed] * 4, seed=seed) for seed in range(3)]
    expected = [case.run() for case in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW_CYCLES)
    results = []
    for index in [0, 1, 2] * 10:
        with torch.cuda.stream(streams[index]):
            results.append((cases[index].run(), expected[index]))
    torch.cuda.synchronize()
    for pair in results:
        assert_same_bits(*pair)


def test_offsets_on_the_host_may_be_reused_while_the_gpu_is_busy():
    case = build("plain", "cuda", [5, 300])
    expected, on_host = case.run(), offsets([5, 300]).long()
    case.but(cu_seqlens=on_host).run()
    torch.cuda._sleep(SLOW_CYCLES)
    result = case.but(cu_seqlens=on_host).run()
    on_host.zero_()
    assert_same_bits(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_config(["plain", "fp32"])
def test_tensors_on_a_device_that_is_not_current(config):
    for current, home in ((1, "cuda:0"), (0, "cuda:1")):
        with torch.cuda.device(current):
            assert_accurate(build(config, home, [5, 300]))
            assert torch.cuda.current_device() == current


@each_config(["plain", "size128", "extras", "group3", "size256", "everything80", "everything192"])
def test_a_thousand_runs_on_long_documents_give_the_same_bits(config):
    parents = [-1, 0, 0, 0, -1, 4, 5, 4] if config == "group3" else None
    case = build(config, "cuda", [4096, 37, 1024, 2500] * 2, causal=config != "extras", parents=parents)
    first, different = case.run(), torch.zeros(6, dtype=torch.int64, device="cuda")
    for _ in range(1000):
        for index, (again, expected) in enumerate(zip(case.run(), first, strict=True)):
            if expected is not None:
                different[index] += (again != expected).any()
    assert dict(zip(Result._fields, different.tolist(), strict=True)) == dict.fromkeys(Result._fields, 0)


@each_config(["plain", "size128", "size256", "dropout", "everything80", "everything192"])
def test_long_documents_are_accurate(config):
    assert_accurate(build(config, "cuda", [2100, 37, 1025]))


@each_config(WITHOUT_DROPOUT)
def test_a_pack_that_fills_the_gpu_many_times_over(config):
    case = build(config, "cuda", [1, 300, 17, 0, 64, 129, 40])
    assert_repeats(repeat(case, 300).run(), case.run())


def test_tensors_past_two_to_the_31_elements():
    case = build("plain", "cuda", [300, 7, 130])
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GiB of free GPU memory")
    assert_repeats(repeat(case, 2**31 // case.query.numel() + 3).run(), case.run())
    torch.cuda.empty_cache()
