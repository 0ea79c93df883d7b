"""The convolution and linear attention against their definitions, on ordinary and on hard values."""

import os
from functools import partial

import pytest
import torch
from linear_oracle import (
    KINDS,
    assert_accurate,
    assert_same_bits,
    build,
    chunked,
    convolution_case,
    each_config,
    exact_result,
    recurrence_case,
    slow_on_a_gpu,
)

slow = pytest.mark.slow
RECURRENCES = ["delta", "mamba", "kda"]
# Around the edges of chunks, of the plan's slots and of the convolution's tiles.
EDGES = [1, 2, 0, 31, 32, 33, 63, 64, 65, 127, 129]


@each_config(every_arch=["kda", "conv"])
def test_lengths_around_each_edge(device, config):
    assert_accurate(build(config, device, EDGES, tail=3))


@each_config(RECURRENCES)
@pytest.mark.parametrize("log_decay", [0, -1e-6, -100, -torch.inf])
def test_one_decay_throughout(device, config, log_decay):
    case = build(config, device, [70, 5])
    case.tensors["log_decay"].fill_(log_decay)
    assert_accurate(case)


@each_config(RECURRENCES)
def test_small_decays_survive_beside_huge_ones(device, config):
    case = build(config, device, [100])
    case.tensors["log_decay"][[3, 31, 32, 70]] = -torch.inf
    case.tensors["log_decay"][[10, 11, 50]] = -1e30
    case.tensors["log_decay"][80:84] = -100
    result = case.run()
    assert_accurate(case, result)
    assert not result["log_decay"][[3, 31, 32, 70]].any()


@each_config(RECURRENCES)
def test_positive_log_decays(device, config):
    """The large ones nearly cancel, and float16 would round each of them the same way."""
    case = build(config, device, [70, 5])
    log_decay = case.tensors["log_decay"]
    log_decay[:32:2], log_decay[1:32:2] = -4.0021, 4.0018
    log_decay[32:] = 0.05
    assert_accurate(case)


@each_config(["delta", "kda"])
def test_growth_does_not_bring_back_a_state_that_was_cleared(device, config):
    case = build(config, device, [8])
    case.tensors["log_decay"][3], case.tensors["log_decay"][4:6] = -torch.inf, 42
    case.tensors["value"][3:] = 0
    case.tensors["value"][:3] *= 1e10
    assert not case.forward()[3:].any()


@each_config(RECURRENCES)
def test_a_state_that_overflows_is_not_finite_and_stays_in_its_document(device, config):
    case = build(config, device, [70, 5])
    expected = case.forward()
    case.tensors["log_decay"][:70] = 2
    out = case.forward()
    assert not out[60:70].isfinite().any()
    assert torch.equal(out[70:], expected[70:])


@each_config(RECURRENCES)
def test_a_strong_decay_keeps_the_digits_of_its_small_gradient(device, config):
    case = build(config, device, [70])
    case.tensors["log_decay"].fill_(-8)
    found, exact = case.run()["log_decay"].cpu(), exact_result(case)["log_decay"]
    assert torch.dist(found, exact) < 0.02 * exact.norm()


@each_config(["delta", "kda"])
@pytest.mark.parametrize("beta", [0, 1, 2])
@pytest.mark.parametrize("repeated", [False, True], ids=["distinct", "repeated"])
def test_beta_at_its_ends(device, config, beta, repeated):
    """With one key, a `beta` of 2 and no decay, the state is reflected by each token and never forgets an error."""
    case = build(config, device, [100])
    case.tensors["beta"].fill_(beta)
    if repeated:
        case.tensors["key"][:] = case.tensors["key"][0].clone()
        case.tensors["log_decay"].zero_()
    assert_accurate(case)


@each_config(RECURRENCES)
def test_values_with_a_large_offset(device, config):
    case = build(config, device, [70])
    case.tensors["value"] += 16
    assert_accurate(case)


@each_config(RECURRENCES)
def test_normalize(device, config):
    """Lengths of every size, one of them zero, and NaN past the last offset."""
    case = build(config, device, [70, 5], tail=2, normalize=True)
    for name in ("query", "key"):
        case.tensors[name] *= torch.logspace(-2, 2, 77, device=device).roll(len(name) * 9)[:, None, None]
    case.tensors["key"][7] = 0
    result = case.run()
    assert_accurate(case, result)
    case.tensors["query"][75:] = case.tensors["key"][75:] = torch.nan
    assert_same_bits(case.run(), result)


def assert_float16s_digits(case, names):
    result, exact = case.run(), exact_result(case)
    for name in names:
        error = torch.dist(result[name].cpu().double(), exact[name])
        assert error < 2 * torch.finfo(torch.float16).eps * exact[name].norm(), name


@pytest.mark.parametrize("kind", ["mamba", pytest.param("delta", marks=slow), pytest.param("kda", marks=slow)])
@pytest.mark.parametrize("large", ["state", "gradient"])
def test_float16_holds_a_state_or_a_gradient_beyond_its_own_range(device, kind, large):
    """Every result fits float16."""
    case = recurrence_case([100], kind, dtype=torch.float16, device=device)
    case.tensors["log_decay"].zero_()
    factors = {"state": (1e-3, 100, 2e3, 1e-3), "gradient": (1e3, 1e-3, 1e-3, 100)}[large]
    for tensor, factor in zip((*list(case.tensors.values())[:3], case.grad_out), factors, strict=True):
        tensor *= factor
    if kind != "mamba" and large == "state":
        case.tensors["key"] /= 1e4
        case.tensors["beta"] *= 4e3
        case.tensors["value"] *= 3
    assert_float16s_digits(case, ["out", *case.tensors])


@pytest.mark.parametrize("kind", ["mamba", pytest.param("delta", marks=slow), pytest.param("kda", marks=slow)])
@pytest.mark.parametrize(("length", "value", "upstream"), [(1e3, 1e3, 1e3), (1e-3, 1e-2, 1e-3)], ids=["large", "small"])
def test_float16_holds_the_gradients_of_unit_rows_beyond_its_own_range(device, kind, length, value, upstream):
    case = recurrence_case([70], kind, dtype=torch.float16, device=device, normalize=True)
    for name, factor in (("query", length), ("key", length), ("value", value)):
        case.tensors[name] *= factor
    case.grad_out *= upstream
    assert_float16s_digits(case, ["out", "query", "key"])


@slow_on_a_gpu
@pytest.mark.parametrize("kind", ["delta", "kda"])
@pytest.mark.parametrize(("query", "value", "upstream"), [(1e3, 1e-3, 1e3), (1e-3, 1e4, 1e-3)], ids=["large", "small"])
def test_a_gradient_of_the_values_beyond_float16s_range_spoils_no_other(device, kind, query, value, upstream):
    case = recurrence_case([70], kind, dtype=torch.float16, device=device)
    case.tensors["query"] *= query
    case.tensors["value"] *= value
    case.grad_out *= upstream
    assert_float16s_digits(case, ["out", "key", "log_decay", "beta"])


@slow
def test_a_tree_whose_tensors_have_strides_of_one(device):
    tree = dict(lengths=[35, 2, 3], parents=[-1, 0, 0], device=device)
    assert_accurate(recurrence_case(**tree, kind="kda", value_size=1))
    assert_accurate(recurrence_case(**tree, heads=1, key_size=1, value_size=1).with_states())
    assert_accurate(convolution_case(**tree, channels=1))


@each_config(["delta"])
@pytest.mark.parametrize("scale", [0.0, -3.0])
def test_scale(device, config, scale):
    assert_accurate(build(config, device, [40, 3], scale=scale))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hardware)])
def test_65536_tokens(device):
    """Plain torch's error here is about one unit of bfloat16, and would take long to find."""
    case = build("delta", device, [65536], heads=1, key_size=4, value_size=4)
    case.tensors["log_decay"][:32768] = -1e-6
    result = case.run()
    for name, exact in exact_result(case, partial(chunked, size=64)).items():
        assert torch.dist(result[name].cpu(), exact) < torch.finfo(torch.bfloat16).eps * exact.norm(), name


def test_a_tiny_decay_adds_up_exactly_over_65536_tokens_on_the_cpu():
    ones, first = torch.ones(65536, 1, 1), torch.zeros(65536, 1, 1).index_fill_(0, torch.tensor(0), 1)
    out = torch.ops.packattn.varlen_linear_attention(ones, ones, first, ones[..., 0] * -1e-6, torch.tensor([0, 65536]))
    torch.testing.assert_close(out.flatten(), (torch.arange(65536) * -1e-6).exp(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_two_oracles_and_the_reference_agree(kind):
    case = recurrence_case([40, 0, 3, 35], kind, parents=[-1, 0, 1, 1], tail=2, dtype=torch.float64)
    exact = exact_result(case)
    assert_accurate(case, exact=exact)
    assert_accurate(case, exact_result(case, chunked), exact)


@slow_on_a_gpu
@pytest.mark.parametrize("normalize", [False, True])
def test_a_large_group_with_odd_sizes_and_16_bit_gates(device, normalize):
    """On a GPU the group is two teams in two rounds, and the key is two parts."""
    sizes = dict(heads=16, key_size=130, value_size=5)
    case = recurrence_case([35, 2], **sizes, dtype=torch.float16, device=device, tail=1, normalize=normalize)
    assert_accurate(case.but(log_decay=case.tensors["log_decay"].half(), beta=case.tensors["beta"].half()))


@slow_on_a_gpu
def test_float32_with_a_decay_by_channel_and_no_beta(device):
    assert_accurate(recurrence_case([35, 2], "gated", key_heads=2, value_size=8, dtype=torch.float32, device=device))


@pytest.mark.cuda
@pytest.mark.every_arch
@pytest.mark.skipif(os.environ.get("GPUSIM_ARCH") != "86" and "GPUSIM" in os.environ, reason="sm_86 has the least")
@pytest.mark.parametrize(("kind", "dtype"), [("delta", torch.bfloat16), ("kda", torch.float32)], ids=str)
def test_the_largest_heads_fit_shared_memory(kind, dtype):
    assert_accurate(recurrence_case([35], kind, heads=1, key_size=256, value_size=64, dtype=dtype, device="cuda"))


@pytest.mark.hardware
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_heads_of_real_models(kind, dtype):
    sizes = dict(heads=4, key_heads=2, key_size=128, value_size=128)
    assert_accurate(recurrence_case([*EDGES, 300], kind, dtype=dtype, device="cuda", **sizes))


@pytest.mark.parametrize(
    "options",
    [
        dict(width=3, dilation=20, bias=False, activation=None, dtype=torch.float16),
        dict(width=1, channels=3, dtype=torch.float32),
        dict(width=5, dilation=2, dtype=torch.float64),
    ],
    ids=["dilated", "narrow", "float64"],
)
def test_the_options_of_the_convolution(device, options):
    assert_accurate(convolution_case([1, 19, 0, 21, 41, 130], tail=2, device=device, **options))


@slow_on_a_gpu
def test_float32_weights_beside_16_bit_inputs(device):
    case, wide = build("conv", device, [3, 70], tail=1), build("conv", device, [3, 70], tail=1, dtype=torch.float32)
    assert_accurate(case.but(weight=wide.tensors["weight"], bias=wide.tensors["bias"]))


def test_silu_of_huge_totals_is_finite(device):
    case = build("conv", device, [9])
    case.tensors["x"] *= 1000
    assert_accurate(case)


@pytest.mark.parametrize("kind", [*KINDS, "conv"])
@pytest.mark.parametrize("parents", [None, [-1, 0, 0]], ids=["documents", "tree"])
def test_gradcheck(kind, parents):
    shared = dict(lengths=[3, 2, 1], parents=parents, tail=1, dtype=torch.float64)
    sizes = dict(kind=kind, key_size=2, value_size=2)
    case = convolution_case(**shared, channels=2, width=3) if kind == "conv" else recurrence_case(**shared, **sizes)

    def function(*tensors):
        return case.but(**dict(zip(case.tensors, tensors, strict=True))).forward()

    assert torch.autograd.gradcheck(function, [tensor.requires_grad_() for tensor in case.tensors.values()])
