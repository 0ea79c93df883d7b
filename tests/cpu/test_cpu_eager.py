"""The eager path that plain calls take: it gives what the dispatcher's way gives, and skips no check."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from configs import build, each_config
from oracle import assert_same_bits, offsets
from packattn.api import attend, plan_intervals

ops = torch.ops.packattn


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "packattn":
            self.seen.append(op.overloadpacket)
        return op(*args, **(kwargs or {}))


def forward_with_leaves(case):
    leaves = {name: getattr(case, name).clone().requires_grad_() for name in ("query", "key", "value")}
    return case.but(**leaves).forward()[0], list(leaves.values())


@each_config(["plain", "odd", "dropout", "everything"])
def test_a_watched_call_shows_the_inner_ops_and_gives_the_same_bits(config):
    case = build(config, "cpu", [5, 0, 70], tail=2, window_size=(9, 0))
    with Watch() as watch:
        watched = case.run()
    assert watch.seen == [ops.plan, ops.attend, ops.attend_backward]
    assert_same_bits(case.run(), watched)
    for _ in range(2):
        torch.manual_seed(case.dropout_seed)
        assert_same_bits(case.forward(), watched)


def test_a_mode_that_starts_after_the_forward_sees_the_backward():
    case = build("plain", "cpu", [5, 70])
    out, _ = forward_with_leaves(case)
    with Watch() as watch:
        out.backward(case.grad_out)
    assert watch.seen == [ops.attend_backward]


def test_inference_tells_apart_calls_of_the_same_shapes():
    case = build("fp32", "cpu", [5, 70])
    changes = [
        {},
        {"cu_seqlens": offsets([70, 5])},
        {"cu_seqlens": case.cu_seqlens.long()},
        {"cu_seqlens": offsets([5, 0, 0, 70])[::2]},
        {"query": case.query.transpose(0, 1).contiguous().transpose(0, 1)},
        {"value": case.value.repeat_interleave(2, 2)[..., ::2]},
        {name: getattr(case, name).half() for name in ("query", "key", "value", "grad_out")},
        {"scale": 0.5},
        {"softcap": 0.5},
        {"causal": False},
        {"window_size": (3, 0)},
        {"cu_seqlens_k": offsets([40, 30])},
        {"cu_seqlens_k": offsets([1, 74]).long()},
        {"cu_seqlens_k": offsets([40, 0, 0, 30])[::2]},
        {"cu_seqlens_k": offsets([9, 1]), "key": case.key[:10], "value": case.value[:10]},
    ]
    for change in changes * 2:
        assert_same_bits(case.but(**change).forward(), case.but(**change).run())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_under_a_plan_tells_apart_calls_of_the_same_shapes(mode):
    query, key, value = torch.randn(3, 2, 20, 2, 16)
    last = torch.arange(1, 21).expand(2, -1)
    causal, windowed = (plan_intervals(last - width, last, None, 20) for width in (20, 3))
    changes = [
        {},
        {"plan": windowed},
        {"plan": windowed._replace(queries=windowed.queries.transpose(0, 1).contiguous().transpose(0, 1))},
        {"key": key.transpose(1, 2).contiguous().transpose(1, 2)},
        {"value": value.repeat_interleave(2, 3)[..., ::2]},
        {"query": query.double(), "key": key.double(), "value": value.double()},
        {"scale": 0.5},
        {"softcap": 0.5},
        {"sinks": torch.ones(2)},
    ]
    for change in changes * 2:
        inputs = {"query": query, "key": key, "value": value, "plan": causal} | change
        expected = attend(**inputs | {"query": inputs["query"].clone().requires_grad_()})
        with mode():
            assert_same_bits(attend(**inputs), expected)
    with mode(), pytest.raises(ValueError, match="plan"):
        attend(query, key, value, causal._replace(keys=causal.keys[:, :5]))


@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seqlens_k"])
def test_inference_checks_the_offsets_of_every_call(name):
    case = build("fp32", "cpu", [5, 70], [9, 80] if name == "cu_seqlens_k" else None)
    case.forward()
    getattr(case, name)[-1] += 1
    with pytest.raises(ValueError, match=f"{name} must not pass"):
        case.forward()


def test_inference_that_has_taken_key_offsets_still_asks_for_them():
    case = build("fp32", "cpu", [5, 70], [9, 80])
    case.forward()
    with pytest.raises(ValueError, match="pass cu_seqlens_k"):
        case.but(cu_seqlens_k=None).forward()


def test_the_backward_checks_a_tensor_whose_data_was_replaced():
    case = build("fp32", "cpu", [5, 70])
    out, (_, key, _) = forward_with_leaves(case)
    key.data = key.data[:3]
    with pytest.raises(ValueError, match="must have shape"):
        out.backward(case.grad_out)


def test_the_backward_takes_tensors_that_a_hook_has_laid_out_anew():
    case = build("fp32", "cpu", [5, 70])
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.mT.contiguous(), lambda packed: packed.mT):
        result = case.run()
    assert_same_bits(result, case.run())


def test_the_backward_takes_a_lazily_negated_gradient():
    case = build("fp32", "cpu", [5, 70])
    assert_same_bits(case.but(grad_out=torch._neg_view(-case.grad_out)).run(), case.run())


def test_dynamo_stays_out_of_kernels_that_run_beneath_a_frame_it_gave_up_on():
    case = build("fp32", "cpu", [5, 70])
    # The kernels read a copy of this one, which only a local variable keeps alive.
    query = case.query.repeat_interleave(2, 2).requires_grad_()

    def step():
        for _ in range(1):
            torch._dynamo.graph_break()  # in a loop, so that the whole frame is skipped
            out, lse = ops.varlen_attention(query[..., ::2], case.key, case.value, case.cu_seqlens)
            return out, lse, torch.autograd.grad(out, query, case.grad_out)[0][..., ::2]

    assert_same_bits(torch.compile(step, backend="eager")(), case.run())


def test_compiled_autograd_follows_a_plain_forward():
    case = build("fp32", "cpu", [5, 70])
    out, leaves = forward_with_leaves(case)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        gradients = torch.autograd.grad(out, leaves, case.grad_out)
    assert_same_bits(gradients, case.run()[2:5])
