"""torch.func, the FLOP counter and the profiler."""

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap
from torch.utils.flop_counter import FlopCounterMode

import packattn
from configs import build, each_config
from oracle import assert_same_bits, make_case, offsets
from packattn.api import attend, plan_intervals

NAMES = ("query", "key", "value", "sinks")
# vmap warns when it falls back on a loop of its own.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def loss_of(case):
    def loss(query, key, value, sinks, cu_seqlens=case.cu_seqlens):
        out, lse = case.but(query=query, key=key, value=value, sinks=sinks, cu_seqlens=cu_seqlens).forward()
        return (out * case.grad_out).sum() + (lse * case.grad_lse).sum()

    return loss


def inputs_of(case):
    return [getattr(case, name) for name in NAMES]


@each_config(["extras"])
def test_grad_and_vjp_give_autograd_s_bits(device, config):
    case = build(config, device, [5, 70], tail=1)
    expected = case.run()
    assert_same_bits(grad(loss_of(case), (0, 1, 2, 3))(*inputs_of(case)), expected[2:])
    outputs, pull = vjp(lambda *inputs: case.but(**dict(zip(NAMES, inputs, strict=True))).forward(), *inputs_of(case))
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_same_bits((*outputs, *pull((case.grad_out, case.grad_lse))), expected)


@each_config(["extras"])
@pytest.mark.parametrize("own_packing", [False, True])
def test_vmap_of_grad_gives_each_example_s_gradients(device, config, own_packing):
    packings = [[5, 16], [20, 1], [0, 9]] if own_packing else [[5, 16]] * 3
    case = build(config, device, [5, 16])
    queries = torch.stack([case.query * factor for factor in (1, 2, -1)], 1)
    cu_seqlens = torch.stack([offsets(lengths, device) for lengths in packings])
    dims = 1, None, None, None, 0 if own_packing else None
    each = vmap(grad(loss_of(case), (0, 1, 2, 3)), dims)
    found = each(queries, *inputs_of(case)[1:], cu_seqlens if own_packing else cu_seqlens[0])
    for index in range(3):
        expected = case.but(query=queries[:, index], cu_seqlens=cu_seqlens[index]).run()
        assert_same_bits([gradients[index] for gradients in found], expected[2:])


def test_jacrev_and_autograd_around_vmap_on_a_tree():
    case = make_case([2, 1, 2], parents=[-1, 0, 0], head_size=3, dtype=torch.float64)

    def function(value):
        return case.but(value=value).forward()[0]

    torch.testing.assert_close(jacrev(function)(case.value), torch.autograd.functional.jacobian(function, case.value))
    values = torch.stack([case.value, -case.value]).requires_grad_()
    (vmap(function)(values) * case.grad_out).sum().backward()
    torch.testing.assert_close(values.grad[1], case.run().grad_value)


def test_a_transform_s_result_stays_in_the_outer_graph():
    case = build("fp32", "cpu", [5, 9])
    query = case.query.clone().requires_grad_()
    out, _ = vjp(lambda value: case.but(query=query, value=value).forward()[0], case.value)
    out.backward(case.grad_out)
    assert torch.equal(query.grad, case.run().grad_query)


def test_dropout_under_vmap_follows_its_randomness():
    case = build("dropout", "cpu", [30])
    values = case.value.expand(2, -1, -1, -1)
    for randomness in ("same", "different"):
        first, second = vmap(lambda value: case.but(value=value).forward()[0], randomness=randomness)(values)
        assert torch.equal(first, second) == (randomness == "same")


def test_higher_derivatives_are_refused_under_every_transform():
    case = make_case([3], head_size=2, dtype=torch.float64)

    def loss(query):
        return case.but(query=query).forward()[0].square().sum()

    with pytest.raises(NotImplementedError, match="second derivative"):
        grad(lambda query: grad(loss)(query).sum())(case.query)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.hessian(loss)(case.query)
    out, pull = vjp(lambda query: case.but(query=query).forward()[0], case.query)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(pull, (out,), (out,))


@pytest.mark.usefixtures("fresh_compiler")
def test_vmap_of_grad_compiles_whole():
    case = build("extras", "cpu", [5, 9])
    each = vmap(grad(loss_of(case)), (0, None, None, None))
    inputs = torch.stack([case.query, -case.query]), *inputs_of(case)[1:]
    assert torch.equal(torch.compile(each, backend="aot_eager", fullgraph=True)(*inputs), each(*inputs))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": False, "tail": 4}, {"window_size": (7, 0)}, {"parents": [-1, 0, 0], "window_size": (40, 0)}],
    ids=["causal", "full", "window", "tree"],
)
def test_the_flop_counter_counts_the_pairs_that_the_mask_lets_through(options):
    case = make_case([30, 300, 9], heads=4, key_heads=2, head_size=16, value_size=8, **options)
    scores = 4 * sum(int(document.visible.sum()) for document in case.documents())
    with FlopCounterMode(display=False) as counter:
        case.run()
    ops = torch.ops.packattn
    expected = {ops.attend: 2 * scores * (16 + 8), ops.attend_backward: 2 * scores * (3 * 16 + 2 * 8)}
    assert counter.get_flop_counts()["Global"] == expected


def test_the_flop_counter_counts_a_batch_as_it_does_sdpa(device):
    tokens = torch.zeros(3, 20, 2, 64, dtype=torch.bfloat16, device=device)
    for on in (device, "meta"):
        first = torch.zeros(3, 20, dtype=torch.int64, device=on)
        with torch.inference_mode(), FlopCounterMode(display=False) as counter:
            attend(*[tokens.to(on)] * 3, plan_intervals(first, first + 20, None, 20))
        assert counter.get_total_flops() == 4 * 3 * 2 * 20 * 20 * 64


def test_the_profiler_names_the_forward_and_the_backward():
    case = build("fp32", "cpu", [5, 9])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        case.run(lambda *args, **kwargs: packattn.varlen_attention(*args, **kwargs, return_lse=True))
    names = {event.name for event in profile.events()}
    assert {"packattn::varlen_attention", "packattn::attend_backward", "PackattnAttendBackward"} <= names
