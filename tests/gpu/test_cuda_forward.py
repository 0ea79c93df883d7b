"""Every build of both CUDA forwards, with no backward, so that no test waits for Triton to compile one."""

import pytest
import torch

import packattn._C
from arrange import spans, take
from configs import FORWARD_SHAPES, bf16, fp16
from oracle import Result, assert_accurate, assert_same_bits, make_case
from packattn.__main__ import describe
from packattn.core import machine

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.every_arch,
    pytest.mark.skipif(not hasattr(packattn._C, "cuda_forward"), reason="built without CUDA"),
]

# The tree has a branch that skips whole tiles of its sibling. A plain document follows.
FOREST = dict(lengths=[40, 230, 30, 9], parents=[-1, 0, 0, -1])
CROSS = dict(lengths=[5, 70, 3], key_lengths=[40, 290, 0], causal=False)
CALLS = {
    "causal": dict(lengths=[1, 0, 17, 65, 259], dtype=bf16),
    "tree": dict(**FOREST, dtype=bf16, softcap=5.0),
    "dropout": dict(**CROSS, dtype=bf16, dropout_p=0.25),
    "tree_dropout": dict(**FOREST, dtype=fp16, dropout_p=0.5, window_size=(75, 0), sinks=True),
    "everything_else": dict(**CROSS, dtype=fp16, window_size=(150, 9), softcap=5.0, sinks=True),
}


@pytest.fixture(params=["wgmma", "mma.sync"], autouse=True)
def kernel(request, monkeypatch, fresh_choices):
    """Hopper runs both kernels."""
    architecture = machine.architecture(torch.device("cuda", 0))
    if architecture < 80 or (request.param == "wgmma" and architecture != 90):
        pytest.skip("this GPU cannot run it")
    if request.param == "mma.sync" and architecture == 90:
        monkeypatch.setattr(machine, "architecture", lambda device: 80)
    return request.param


def forward(case):
    torch.manual_seed(case.dropout_seed)
    return Result(*case.forward())


def rows(result, tokens):
    return result.out[tokens], result.lse[:, tokens]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", FORWARD_SHAPES)
def test_each_build_is_accurate(kernel, shape, call):
    case = make_case(**FORWARD_SHAPES[shape], **CALLS[call], device="cuda", tail=3)
    assert f"forward: CUDA {kernel}" in describe(case.query, case.value)
    assert_accurate(case, forward(case))


@pytest.mark.parametrize("shape", ["96", "192_128", "512"])
def test_keys_that_outgrow_the_running_maximum_from_either_end(shape):
    """Both kernels keep a stale maximum until a tile outgrows it, and they take the tiles in opposite orders."""
    case = make_case([20], [400], **FORWARD_SHAPES[shape], causal=False, device="cuda")
    case.query += 0.5
    case.key[[100, 300]], case.key[200] = 12 * case.key.shape[-1] ** -0.5, 120 * case.key.shape[-1] ** -0.5
    case.query[::2] -= 0.45
    assert_accurate(case, forward(case))


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("shape", FORWARD_SHAPES)
def test_each_build_is_isolated_and_repeatable(shape, dropout_p):
    case = make_case([3, 131, 7, 40], **FORWARD_SHAPES[shape], dropout_p=dropout_p, device="cuda")
    clean = forward(case)
    for tensor in (case.query, case.key, case.value):
        tensor[:3] = tensor[134:141] = torch.nan
    result = forward(case)
    for index in (1, 3):
        tokens, _ = spans(case, index, index + 1)
        assert_same_bits(rows(result, tokens), rows(clean, tokens))
        if not dropout_p:
            assert_same_bits(rows(result, tokens), forward(take(case, index, index + 1)))
