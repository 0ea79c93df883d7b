"""Promise 4 for the convolution and linear attention, and the tools that rest on it."""

import io
import random

import pytest
import torch
from linear_oracle import assert_same_bits, build, each_config
from test_linear_paths import HOLES, on_plan, plan_rows
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import packattn
from oracle import offsets
from packattn.linear import paths
from packattn.plan import plan_intervals, plan_tree
from test_graphs import capture
from test_streams import SLOW_CYCLES

ops = torch.ops.packattn
pytestmark = pytest.mark.usefixtures("fresh_compiler")
BOTH = each_config(["delta", "conv"])
each_layout = pytest.mark.parametrize("parents", [None, [-1, 0, 0]], ids=["documents", "tree"])


@pytest.mark.cuda
@BOTH
@each_layout
def test_no_host_sync(config, parents):
    case = build(config, "cuda", [5, 40, 2], parents=parents, tail=1)
    expected, holes = case.run(), plan_rows(HOLES, True, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = case.run()
        paths.plan_paths(holes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(result, expected)


@each_config()
@each_layout
def test_meta_tensors_get_the_real_shapes_dtypes_and_strides(config, parents):
    def describe(device):
        case = build(config, device, [5, 9, 2], parents=parents)
        result = case.by_token(lambda tensor: tensor.transpose(0, 1).contiguous().transpose(0, 1)).run()
        return [(part.shape, part.dtype, part.stride()) for part in result.values()]

    assert describe("meta") == describe("cpu")


@BOTH
@pytest.mark.parametrize(
    ("device", "parents"),
    [("cpu", None), ("cpu", [-1, 0, 0]), pytest.param("cuda", [-1, 0, 0], marks=pytest.mark.cuda)],
    ids=str,
)
def test_opcheck(device, config, parents):
    case = build(config, device, [5, 34, 2], parents=parents)
    op = ops.varlen_conv1d if case.is_convolution else ops.varlen_linear_attention
    tensors = {name: tensor.requires_grad_() for name, tensor in case.tensors.items()}
    arguments = {**tensors, **case.options, "cu_seqlens": case.cu_seqlens, "parents": case.parents}
    assert set(torch.library.opcheck(op.default, (), arguments).values()) == {"SUCCESS"}


def test_opcheck_on_the_inner_ops():
    convolution, recurrence = (build(config, "cpu", [5, 34, 2], parents=[-1, 0, 0]) for config in ("conv", "mamba"))
    plan = plan_tree(convolution.cu_seqlens, convolution.parents, 41, -1, torch.device("cpu"))
    links, *chunks = ops.plan_branches(*plan)
    convolving = *convolution.tensors.values(), *plan, links, True, 1
    recurring = *recurrence.tensors.values(), None, *plan, *chunks, None
    calls = {
        ops.plan_links: plan,
        ops.plan_branches: plan,
        ops.convolve: convolving,
        ops.convolve_backward: (convolution.grad_out, *convolving),
        ops.recur: recurring,
        ops.recur_backward: (recurrence.grad_out, *recurring),
    }
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def packings(steps):
    generator = random.Random(0)
    for _ in range(steps):
        yield [2] + [generator.randint(0, generator.choice([1, 16, 70])) for _ in range(generator.randint(1, 4))]


@BOTH
@pytest.mark.parametrize("tree", [False, True], ids=["documents", "tree"])
def test_fifty_packings_compile_twice(config, tree):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(build(config, "cpu", []).function, backend=counter, fullgraph=True)
    for lengths in [[30, 9], [7, 0, 20], *packings(48)]:
        case = build(config, "cpu", lengths, parents=[-1] + [0] * (len(lengths) - 1) if tree else None)
        assert_same_bits(case.run(compiled), case.run())
    assert counter.frame_count <= 2


@pytest.mark.cuda
@BOTH
@pytest.mark.parametrize("tree", [False, True], ids=["documents", "tree"])
def test_no_packing_compiles_a_triton_kernel_after_the_first(monkeypatch, config, tree):
    import triton

    def run(lengths):
        build(config, "cuda", lengths, parents=[-1] + [0] * (len(lengths) - 1) if tree else None).run()

    run([30, 9, 2])
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda *, src, **_: compiled.append(src.name))
    for lengths in [[1], [16], [1] * 15, [1] * 16, [64], *packings(4)]:
        run(lengths)
    assert not compiled


@pytest.mark.parametrize("cuts", ["holes", "branches"])
def test_compiled_layers_share_paths_that_are_found_once(monkeypatch, cuts):
    found, find_links = [], paths.find_links
    monkeypatch.setattr(paths, "find_links", lambda keys: found.append(keys) or find_links(keys))
    convolution, recurrence = (build(config, "cpu", [5, 34, 2], parents=[-1, 0, 0]) for config in ("conv", "delta"))
    own = torch.arange(41)[None]
    intervals = own * 0, own + 1, (own != 7) * 41, 41

    def layers(x, value):
        tree = convolution.cu_seqlens, convolution.parents, 41, -1, x.device
        plan = plan_intervals(*intervals) if cuts == "holes" else plan_tree(*tree)
        function = on_plan(paths.plan_paths(plan))
        for _ in range(2):
            x, value = convolution.but(x=x).forward(function), recurrence.but(value=value).forward(function)
        return x, value

    results = []
    for function in (layers, torch.compile(layers, fullgraph=True)):
        leaves = [tensor.clone().requires_grad_() for tensor in (convolution.tensors["x"], recurrence.tensors["value"])]
        outputs = function(*leaves)
        gradients = torch.autograd.grad(outputs, leaves, (convolution.grad_out, recurrence.grad_out))
        results.append(dict(enumerate([*outputs, *gradients])))
    assert_same_bits(*results)
    assert len(found) == 2


@BOTH
def test_an_exported_program_is_saved_loaded_and_run_on_another_packing(config):
    class Layer(torch.nn.Module):
        def forward(self, tensors, cu_seqlens, parents):
            return case.but(**tensors, cu_seqlens=cu_seqlens, parents=parents).forward()

    case, file = build(config, "cpu", [5, 34, 2], parents=[-1, 0, 0]), io.BytesIO()
    program = torch.export.export(Layer(), (case.tensors, case.cu_seqlens, case.parents)).run_decompositions()
    torch.export.save(program, file)
    file.seek(0)
    other = case.but(cu_seqlens=offsets([1, 3, 37]), parents=torch.tensor([-1, -1, 1]).int())
    assert torch.equal(torch.export.load(file).module()(case.tensors, other.cu_seqlens, other.parents), other.forward())


@BOTH
@each_layout
def test_checkpointing_inference_mode_and_torch_func(config, parents):
    case = build(config, "cpu", [5, 34, 2], parents=parents)
    expected = case.run()
    assert_same_bits(
        case.run(lambda **arguments: checkpoint(case.function, **arguments, use_reentrant=False)), expected
    )
    with torch.inference_mode():
        assert torch.equal(case.forward(), expected["out"])
    _, pull_back = torch.func.vjp(lambda tensors: case.but(**tensors).forward(), case.tensors)
    assert_same_bits(expected, pull_back(case.grad_out)[0])


@pytest.mark.parametrize(("config", "forward"), [("delta", 7 * 2 * 16 * 48 * 6), ("conv", 7 * 72 * 4 * 2)])
def test_the_flop_counter(config, forward):
    case = build(config, "cpu", [3, 4])
    with FlopCounterMode(display=False) as counter:
        case.run()
    assert counter.get_total_flops() == 3 * forward


@pytest.mark.caching_allocator
@each_config()
@each_layout
def test_one_cuda_graph_serves_every_packing(config, parents):
    case = build(config, "cuda", [256, 256, 0], parents=parents)
    graph, result = capture(case)
    for lengths in ([500, 12, 0], [0, 0, 512], [1, 40, 9], [0, 0, 0]):
        case.cu_seqlens.copy_(offsets(lengths))
        graph.replay()
        assert_same_bits(result, case.run())


@pytest.mark.caching_allocator
@each_config(["conv"])
def test_compiled_graphs_follow_a_tree_on_the_host(in_graphs, config):
    compiled = in_graphs(packattn.varlen_conv1d)
    for lengths in ([40, 20, 4], [1, 3, 60], [0, 32, 32]):
        case = build(config, "cuda", lengths, parents=[-1, 0, 0])
        torch.compiler.cudagraph_mark_step_begin()
        on_host = case.but(cu_seqlens=case.cu_seqlens.cpu(), parents=case.parents.cpu())
        assert_same_bits(on_host.run(compiled), case.run())


@pytest.mark.caching_allocator
@BOTH
@each_layout
def test_a_side_stream_waits_for_its_slow_producer(config, parents):
    case = build(config, "cuda", [40, 70, 9], parents=parents)
    expected, late = case.run(), case.but(cu_seqlens=torch.zeros_like(case.cu_seqlens))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        late.cu_seqlens.copy_(case.cu_seqlens)
        result = late.run()
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.hardware
@each_config()
@each_layout
def test_many_runs_on_a_side_stream_give_the_same_bits(config, parents):
    case = build(config, "cuda", [3000, 700, 20], parents=parents)
    expected = case.run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            assert_same_bits(case.run(), expected)
