"""Promise 6 for the convolution and linear attention: bad input gets an error that names the argument."""

import pytest
import torch
from linear_oracle import build, convolution_case, each_config, recurrence_case

CHANGES = {
    "none": lambda tensor: None,
    "flat": lambda tensor: tensor.flatten() if tensor.ndim > 1 else tensor[None],
    "batched": lambda tensor: tensor[None, None],
    "integer": lambda tensor: tensor.int(),
    "half": lambda tensor: tensor.half(),
    "short": lambda tensor: tensor[:-1],
    "elsewhere": lambda tensor: tensor.to("meta"),
}
NAMES = {"conv": ["x", "weight", "bias"], "kda": ["query", "key", "value", "log_decay", "beta"]}
# An absent bias or beta is legal, and the first tensor is what the others must match.
FINE = {("bias", "none"), ("beta", "none")} | {
    (name, change) for name in ("x", "query") for change in ("half", "short", "elsewhere")
}


@pytest.mark.parametrize(
    ("config", "name", "change"),
    [
        (config, name, change)
        for config in NAMES
        for name in NAMES[config]
        for change in CHANGES
        if (name, change) not in FINE
    ],
)
def test_a_bad_tensor_is_named(config, name, change):
    case = build(config, "cpu", [3, 5])
    with pytest.raises((TypeError, ValueError), match=f"packattn: {name} must"):
        case.but(**{name: CHANGES[change](case.tensors[name])}).forward()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (recurrence_case, dict(heads=3, key_heads=2), "must divide value's 3 heads"),
        (recurrence_case, dict(key_size=257), "key's head size"),
        (recurrence_case, dict(value_size=257), "value's head size"),
        (recurrence_case, dict(value_size=0), "value's head size"),
        (recurrence_case, dict(scale=float("nan")), "scale"),
        (recurrence_case, dict(scale=1e39), "scale"),
        (recurrence_case, dict(scale=torch.ones((), requires_grad=True)), "scale"),
        (convolution_case, dict(width=0), "weight's width"),
        (convolution_case, dict(width=65), "weight's width"),
        (convolution_case, dict(channels=0), "x must have"),
        (convolution_case, dict(dilation=0), "dilation"),
        (convolution_case, dict(dilation=2**31), "dilation"),
        (convolution_case, dict(activation="relu"), "activation"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_a_bad_size_or_option_is_named(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make([3, 5], **options).forward()


def test_a_decay_by_channel_must_have_the_keys_size():
    case = build("kda", "cpu", [3, 5])
    with pytest.raises(ValueError, match="log_decay must have shape"):
        case.but(log_decay=case.tensors["log_decay"][..., :8]).forward()


@each_config(["delta", "conv"])
@pytest.mark.parametrize("cu_seqlens", [[0, 3, 9], [0, 5, 3], [3, 5], [-1, 8], [0.0, 8.0], [[0, 8]]], ids=str)
def test_bad_offsets_are_named(device, config, cu_seqlens):
    with pytest.raises((TypeError, ValueError), match="cu_seqlens"):
        build(config, device, [3, 5]).but(cu_seqlens=torch.tensor(cu_seqlens)).forward()


@each_config(["delta", "conv"])
@pytest.mark.parametrize("parents", [[-1, 2, 0], [-1, 0], [0, 0, 0]], ids=str)
def test_bad_parents_are_named(config, parents):
    with pytest.raises(ValueError, match="parents"):
        build(config, "cpu", [3, 5, 1], parents=parents).forward()


@each_config(["delta", "conv"])
def test_a_second_derivative_is_refused(config):
    case = build(config, "cpu", [3, 5])
    leaf = next(iter(case.tensors.values())).requires_grad_()
    (gradient,) = torch.autograd.grad(case.forward().sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()
