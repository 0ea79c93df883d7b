"""Gradients, autocast, grad modes and activation checkpointing."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from configs import build, each_config
from oracle import assert_same_bits, make_case

attention = torch.ops.packattn.varlen_attention


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False, "window_size": (1, 2), "scale": 0.7},
        {"softcap": 0.8},
        {"sinks": True, "key_lengths": [2, 1, 5], "tail": 1},
        {"dropout_p": 0.3, "sinks": True, "softcap": 2.0},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_gradcheck(options):
    case = make_case([3, 0, 4], heads=2, key_heads=1, head_size=3, value_size=2, dtype=torch.float64, **options)

    def function(query, key, value, sinks):
        torch.manual_seed(0)
        return case.but(query=query, key=key, value=value, sinks=sinks).forward()

    inputs = [
        tensor if tensor is None else tensor.requires_grad_()
        for tensor in (case.query, case.key, case.value, case.sinks)
    ]
    assert torch.autograd.gradcheck(function, inputs)


@pytest.mark.parametrize("name", ["query", "key", "value", "sinks"])
def test_one_input_alone_needs_a_gradient(device, name):
    case = build("extras", device, [5, 70])
    expected, leaf = getattr(case.run(), f"grad_{name}"), getattr(case, name).requires_grad_()
    outputs = case.forward()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(outputs, leaf, (case.grad_out, case.grad_lse), retain_graph=True)
        assert torch.equal(gradient, expected)


def test_changing_the_output_before_the_backward_is_caught(device):
    case = build("plain", device, [5])
    case.query.requires_grad_()
    out, _ = case.forward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


def test_a_second_derivative_is_refused(device):
    case = build("plain", device, [3, 5])
    case.query.requires_grad_()
    (gradient,) = torch.autograd.grad(case.forward()[0], case.query, case.grad_out, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


def test_forward_mode_is_refused():
    case = build("fp32", "cpu", [3, 5])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward"):
        case.but(query=torch.autograd.forward_ad.make_dual(case.query, case.grad_out)).forward()
    with pytest.raises(NotImplementedError, match="forward"):
        torch.func.jvp(lambda value: case.but(value=value).forward(), (case.value,), (case.key,))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_modes(device, mode):
    expected = build("extras", device, [5, 70]).run()
    with mode():
        outputs = build("extras", device, [5, 70]).forward()
    assert not any(output.requires_grad for output in outputs)
    assert_same_bits(outputs, expected)


def test_default_dtype_and_device_change_nothing(device):
    case = build("extras", device, [5, 70])
    expected = case.run()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = case.run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(result, expected)


@each_config(["extras", "sinks"])
def test_autocast_casts_query_key_and_value_but_not_the_sinks(device, config):
    case = build(config, device, [5, 70])
    expected = case.run()
    with torch.autocast(device, dtype=case.value.dtype):
        result = case.but(query=case.query.float(), key=case.key.float()).run()
    assert_same_bits(
        result, expected._replace(grad_query=expected.grad_query.float(), grad_key=expected.grad_key.float())
    )


def test_autocast_overrides_the_other_half_type(device):
    case = build("plain", device, [5, 70])
    value = case.value.half()
    with torch.autocast(device, dtype=torch.bfloat16):
        result = case.but(value=value).run()
    expected = case.but(value=value.bfloat16()).run()
    assert_same_bits(result, expected._replace(grad_value=expected.grad_value.half()))


def test_autocast_leaves_fp64_alone(device):
    case = build("plain", device, [5, 9], dtype=torch.float64)
    with torch.autocast(device, dtype=torch.bfloat16):
        result = case.run()
    assert_same_bits(result, case.run())


def test_a_backward_under_autocast_keeps_the_forward_s_dtype(device):
    case = build("fp32", device, [5, 70])
    with torch.autocast(device, dtype=torch.bfloat16):
        result = case.run(torch.autocast(device, enabled=False)(lambda *args, **kwargs: attention(*args, **kwargs)))
    assert_same_bits(result, case.run())


class CountForwards(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.packattn.attend.default
        return op(*args, **(kwargs or {}))


@each_config(["plain", "dropout"])
@pytest.mark.parametrize("selective", [False, True], ids=["full", "selective"])
def test_checkpointing_gives_the_same_bits(device, config, selective):
    case = build(config, device, [5, 70])
    saved = [torch.ops.packattn.attend.default] if selective else []
    contexts = partial(create_selective_checkpoint_contexts, saved)
    with CountForwards() as forwards:
        result = case.run(partial(checkpoint, attention, use_reentrant=False, context_fn=contexts))
    assert forwards.count == (1 if selective else 2)
    assert_same_bits(result, case.run())


def test_reentrant_checkpointing_draws_the_same_mask(device):
    case = build("dropout", device, [5, 70])
    expected, value = case.run(), case.value.clone().requires_grad_()
    torch.manual_seed(case.dropout_seed)
    checkpoint(lambda value: case.but(value=value).forward()[0], value, use_reentrant=True).backward(case.grad_out)
    assert torch.equal(value.grad, expected.grad_value)
