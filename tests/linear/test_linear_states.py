"""States in and out, for the convolution and linear attention."""

import random

import pytest
import torch
from linear_oracle import (
    KINDS,
    assert_accurate,
    assert_same_bits,
    build,
    convolution_case,
    each_config,
    recurrence_case,
    rows_of,
)
from test_linear_paths import FOREST, random_forest
from test_linear_promises import poison

from oracle import offsets
from test_graphs import capture
from test_scale import needs_linux, peak_bytes

cuda, slow = pytest.mark.cuda, pytest.mark.slow
BOTH = each_config(["delta", "conv"])
each_layout = pytest.mark.parametrize("parents", [None, [-1, 0, 0]], ids=["documents", "tree"])


def each_device_and(*configs, quick=("delta", "conv")):
    """On a GPU, each config compiles kernels of its own for states."""
    on_gpu = [pytest.param("cuda", each, marks=[cuda] + [slow] * (each not in quick)) for each in configs]
    return pytest.mark.parametrize(("device", "config"), [("cpu", each) for each in configs] + on_gpu)


ALL = each_device_and("delta", "mamba", "kda", "conv")
ON_TREES = each_device_and("delta", "mamba", "kda", "conv", quick=("conv",))


@ALL
@pytest.mark.parametrize("initial", [False, True], ids=["from_zeros", "from_states"])
def test_documents(device, config, initial):
    assert_accurate(build(config, device, [0, 1, 2, 0, 64, 65, 130, 0], tail=3).with_states(initial))


@ON_TREES
@pytest.mark.parametrize("initial", [False, True], ids=["from_zeros", "from_states"])
def test_a_forest(device, config, initial):
    assert_accurate(build(config, device, **FOREST, tail=3).with_states(initial))


@each_device_and("delta", "conv", quick=("conv",))
@pytest.mark.parametrize("seed", range(6))
def test_random_forests(device, config, seed):
    case = build(config, device, **random_forest(random.Random(seed)), tail=seed % 2)
    assert_accurate(case.with_states(seed > 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_odd_sizes_with_the_norm_on_the_cpu(kind, dtype):
    sizes = dict(heads=4, key_heads=2, key_size=19, value_size=21, normalize=True, dtype=dtype)
    assert_accurate(recurrence_case([35, 0, 2, 300], kind, parents=[-1, 0, 1, 0], **sizes).with_states())


@pytest.mark.parametrize(("width", "dilation"), [(1, 1), (2, 1), (3, 3)])
@pytest.mark.parametrize("parents", [None, FOREST["parents"]], ids=["documents", "tree"])
@pytest.mark.parametrize("initial", [False, True], ids=["from_zeros", "from_states"])
def test_how_far_a_convolution_looks_back(width, dilation, parents, initial):
    case = convolution_case(FOREST["lengths"], parents=parents, width=width, dilation=dilation, channels=3)
    assert_accurate(case.with_states(initial))


@ALL
@pytest.mark.parametrize("cut", [0, 1, 31, 64, 99, 100])
def test_a_document_that_is_cut_and_continued_equals_the_whole(device, config, cut):
    case = build(config, device, [100]).with_states()

    def in_two(cu_seqlens, initial_state, **arguments):
        outputs = []
        for tokens in (slice(0, cut), slice(cut, 100)):
            part = arguments | rows_of({name: arguments[name] for name in case.tensors if name in arguments}, tokens)
            cu_seqlens = offsets([tokens.stop - tokens.start], device)
            out, initial_state = case.function(**part, cu_seqlens=cu_seqlens, initial_state=initial_state)
            outputs.append(out)
        return torch.cat(outputs), initial_state

    result, whole = case.run(in_two), case.run()
    assert_accurate(case, result)
    if case.is_convolution or cut % 64 == 0:
        assert_same_bits(result, {name: whole[name] for name in ("out", "state")})


@each_device_and("delta", "conv")
def test_a_document_is_the_same_bits_alone_and_among_poison(device, config):
    case = build(config, device, [37, 70, 3], tail=2).with_states()
    alone = case.by_token(lambda tensor: tensor[37:107], cu_seqlens=offsets([70], device))
    alone = alone.but(initial_state=case.tensors["initial_state"][1:2], grad_state=case.grad_state[1:2]).run()
    others = poison([0, 2], torch.nan)
    case = case.but(initial_state=others(case.tensors["initial_state"]), grad_state=others(case.grad_state))
    packed = case.by_token(poison([*range(37), *range(107, 112)], torch.nan)).run()
    assert_same_bits(rows_of(packed, slice(37, 107)), rows_of(alone, slice(None)))
    assert_same_bits(alone, {name: packed[name][1:2] for name in ("state", "initial_state")})


@BOTH
def test_only_roots_read_their_states(config):
    case = build(config, "cpu", [0, 5, 2], parents=[-1, 0, 0]).with_states()
    result = case.but(initial_state=poison([1, 2], torch.nan)(case.tensors["initial_state"])).run()
    assert_same_bits(result, case.run())
    assert not result["initial_state"][1:].any()


@each_device_and("delta", "conv")
@pytest.mark.parametrize(("lengths", "tail"), [([], 0), ([], 3), ([0, 0], 0), ([0], 3)], ids=str)
@pytest.mark.parametrize("initial", [False, True], ids=["from_zeros", "from_states"])
@pytest.mark.parametrize("tree", [False, True], ids=["documents", "tree"])
def test_packs_with_no_tokens_hand_their_states_on(device, config, lengths, tail, initial, tree):
    if tree and device == "cuda" and config == "delta":
        pytest.skip("compiles kernels of its own")
    case = build(config, device, lengths, tail=tail, parents=[-1] * len(lengths) if tree else None).with_states(initial)
    result = case.run()
    assert not result["out"].any()
    assert torch.equal(result["state"], case.tensors.get("initial_state", torch.zeros_like(case.grad_state)))
    assert torch.equal(result.get("initial_state", case.grad_state), case.grad_state)


@BOTH
def test_either_result_may_go_unused(config):
    case = build(config, "cpu", [5, 40]).with_states()
    assert_same_bits(case.but(grad_state=case.grad_state * 0).run(), case.but(grad_state=None).run())
    leaf = case.tensors["initial_state"].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(case.but(initial_state=leaf).forward()[1], leaf, case.grad_state)
    assert torch.equal(gradient, case.but(grad_out=case.grad_out * 0).run()["initial_state"])


@each_device_and("delta", "conv")
def test_strided_states_and_offsets_on_the_host(device, config):
    case = build(config, device, [5, 40]).with_states()
    state = case.tensors["initial_state"].mT.contiguous().mT
    moved = case.but(initial_state=state, grad_state=case.grad_state.mT.contiguous().mT)
    assert_same_bits(moved.but(cu_seqlens=case.cu_seqlens.cpu().long()).run(), case.run())


def test_any_number_of_threads_gives_the_same_bits(set_threads):
    case = recurrence_case([2100, 0, 33, 700], parents=[-1, 0, 1, 0], heads=4, normalize=True).with_states()
    expected = case.run()
    set_threads(7)
    assert_same_bits(case.run(), expected)


@BOTH
@each_layout
@pytest.mark.parametrize(
    "change",
    [lambda state: state[1:], lambda state: state[0], lambda state: state.half(), lambda state: state.to("meta")],
    ids=["short", "flat", "half", "elsewhere"],
)
def test_a_bad_state_is_named(config, parents, change):
    case = build(config, "cpu", [3, 5, 1], parents=parents).with_states()
    with pytest.raises((TypeError, ValueError), match="packattn: initial_state must"):
        case.but(initial_state=change(case.tensors["initial_state"])).forward()


@BOTH
@each_layout
def test_a_sparse_tensor_is_named(config, parents):
    case = build(config, "cpu", [3, 5, 1], parents=parents).with_states()
    for name, tensor in {**case.tensors, "cu_seqlens": case.cu_seqlens}.items():
        with pytest.raises(ValueError, match=f"packattn: {name} must be a strided tensor"):
            case.but(**{name: tensor.to_sparse()}).forward()


@each_device_and("delta", "conv")
@pytest.mark.parametrize("cu_seqlens", [[0, 3, 9], [0, 5, 4], [1, 3, 5], [0.0, 3.0, 8.0], [[0, 3, 8]]], ids=str)
def test_bad_offsets_are_named(device, config, cu_seqlens):
    with pytest.raises((TypeError, ValueError), match="cu_seqlens"):
        build(config, device, [3, 5]).with_states().but(cu_seqlens=torch.tensor(cu_seqlens)).forward()


@pytest.mark.parametrize("kind", ["delta", "gated", "conv"])
@each_layout
def test_gradcheck(kind, parents):
    shared = dict(lengths=[3, 0, 1], parents=parents, tail=1, dtype=torch.float64)
    sizes = dict(kind=kind, key_size=2, value_size=2, normalize=True)
    case = convolution_case(**shared, channels=2, width=3) if kind == "conv" else recurrence_case(**shared, **sizes)
    case = case.with_states()

    def function(*tensors):
        return case.but(**dict(zip(case.tensors, tensors, strict=True))).forward()

    assert torch.autograd.gradcheck(function, [tensor.requires_grad_() for tensor in case.tensors.values()])


@BOTH
@each_layout
def test_vmap_over_the_state_alone(config, parents):
    case = build(config, "cpu", [3, 5, 1], parents=parents).with_states()

    def forward(state):
        return case.but(initial_state=state).forward()

    states = torch.stack([case.tensors["initial_state"], case.grad_state])
    for mapped, alone in zip(torch.func.vmap(forward)(states), zip(*map(forward, states), strict=True), strict=True):
        assert torch.equal(mapped, torch.stack(alone))


@BOTH
@each_layout
@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_packing(config, parents):
    compiled = torch.compile(build(config, "cpu", []).function, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, lengths in enumerate([[5, 34, 2, 9, 1, 7, 3], [9, 0, 20, 4, 1, 1, 2, 3, 8, 1, 1]]):
        tree = parents and [-1] + [0] * (len(lengths) - 1)
        case = build(config, "cpu", lengths, parents=tree).with_states()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_bits(case.run(compiled), case.run())


@slow
@BOTH
@each_layout
def test_opcheck(config, parents):
    case, ops = build(config, "cpu", [5, 34, 2], parents=parents).with_states(), torch.ops.packattn
    op = ops.varlen_conv1d_with_states if case.is_convolution else ops.varlen_linear_attention_with_states
    tensors = {name: tensor.requires_grad_() for name, tensor in case.tensors.items()}
    arguments = {**tensors, **case.options, "cu_seqlens": case.cu_seqlens, "parents": case.parents}
    assert set(torch.library.opcheck(op.default, (), arguments).values()) == {"SUCCESS"}


@pytest.mark.caching_allocator
@pytest.mark.parametrize(
    ("config", "parents"),
    [("delta", None), ("conv", None), ("conv", [-1, 0, 0]), pytest.param("delta", [-1, 0, 0], marks=slow)],
    ids=str,
)
def test_one_cuda_graph_serves_every_packing(config, parents):
    case = build(config, "cuda", [70, 10, 0], parents=parents).with_states()
    graph, result = capture(case)
    for lengths in ([0, 0, 80], [1, 40, 9]):
        case.cu_seqlens.copy_(offsets(lengths))
        graph.replay()
        assert_same_bits(result, case.run())


@pytest.mark.parametrize(
    ("device", "config", "lengths"),
    [
        pytest.param("cpu", "delta", [16] * 2048, marks=needs_linux),
        pytest.param("cuda", "delta", [2] * 40, marks=cuda),
        pytest.param("cuda", "delta", [256], marks=cuda),
        pytest.param("cuda", "conv", [16] * 16, marks=cuda),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
@pytest.mark.parametrize("initial", [False, True], ids=["from_zeros", "from_states"])
def test_memory_is_at_most_three_times_the_tensors_and_their_gradients(device, config, lengths, initial):
    build(config, device, [3, 70]).with_states().run()
    case = build(config, device, lengths).with_states(initial)
    inputs = sum(tensor.nbytes for tensor in (*case.tensors.values(), case.grad_out, case.grad_state))
    assert inputs + peak_bytes(device, case.run) <= 3 * (2 * inputs)
