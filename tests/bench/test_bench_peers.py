"""The GPU's peers are called rightly. Stand-ins on the CPU take the place of kernels that need a real GPU."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from test_bench import contenders, small_case

import packattn
from cases.workloads import Case, Shape
from peers import flash, flex, sdpa_loop
from runner import measure, timing
from runner.checking import random_inputs


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    for module in (measure, timing):
        monkeypatch.setattr(module, "SAMPLE_SECONDS", 1e-9)


def flash_function(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window_size, softcap):
    assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
    window = tuple(-1 if side is None else side for side in window_size)
    return packattn.varlen_attention(q, k, v, cu_seqlens_q, causal=causal, window_size=window, softcap=softcap)


def torch_forward(q, k, v, offsets, _, longest, __, dropout, causal, debug, **options):
    window = options.get("window_size_left", -1), options.get("window_size_right", -1)
    out, lse = packattn.varlen_attention(q, k, v, offsets, causal=causal, window_size=window, return_lse=True)
    return out, lse, *(torch.zeros(2, dtype=torch.uint64) for _ in range(3))


def torch_backward(grad, q, k, v, out, lse, offsets, _, longest, __, dropout, causal, *state, **options):
    """Autograd is off inside an op, so this writes the gradients out."""
    left = options.get("window_size_left", -1)
    case = small_case(causal=causal or options.get("window_size_right") == 0, window=None if left < 0 else left)
    grad, q, k, v, out = (x.float().transpose(0, 1) for x in (grad, q, k, v, out))
    k, v = k.repeat_interleave(2, 0), v.repeat_interleave(2, 0)
    weights = (q @ k.mT / 4 - lse[..., None]).exp() * case.visible(slice(None), slice(None))
    scores = weights * (grad @ v.mT - (grad * out).sum(-1, True)) / 4
    dk, dv = (x.unflatten(0, (2, 2)).sum(1) for x in (scores.mT @ q, weights.mT @ grad))
    return tuple(x.transpose(0, 1).bfloat16().contiguous() for x in (scores @ k, dk, dv))


@pytest.fixture
def stand_ins(monkeypatch):
    functions = {
        "flash_attn.flash_attn_interface": lambda *tensors, dropout_p, **options: flash_function(*tensors, **options),
        "flash_attn_interface": flash_function,
        "flash_attn.cute": lambda *tensors, learnable_sink, **options: (flash_function(*tensors, **options), None),
    }
    for name, function in functions.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(flash_attn_varlen_func=function))
    monkeypatch.setattr(flash, "require_tensor_cores", lambda shape: None)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", torch_forward, "CPU")
        library.impl("_flash_attention_backward", torch_backward, "CPU")
        yield


@pytest.mark.parametrize("changes", [{}, {"causal": False}, {"window": 7}, {"window": 7, "causal": False}], ids=str)
def test_each_flash_attention_is_given_the_case(stand_ins, changes):
    names = ["flash-2", "flash-attn", "flash-3", "flash-4", "varlen-attn"]
    entries = contenders(small_case(dtype="bfloat16", **changes), names)
    assert {name: entry for name, entry in entries.items() if "both" not in entry} == {}
    assert entries["varlen-attn"]["kernels"] == "Flash Attention"


def test_the_search_joins_the_fastest_halves_and_passes_over_a_wrong_candidate(monkeypatch):
    case = small_case()
    inputs = random_inputs(case.shape)
    right = sdpa_loop(case, inputs)
    candidates = [({"forward": forward}, {"backward": backward}) for forward, backward in ((2, 9), (3, 5), (1, 1))]

    def bind(options):
        def attend(*tensors):
            return right(*tensors) * (2 if options["forward"] == 1 else 1)

        attend.options = options
        return attend

    def clock(device, call):
        options = call.args[0].options
        return options["forward"] + options["backward"] * (call.func is timing.both)

    monkeypatch.setitem(flex.CANDIDATES, 16, candidates)
    monkeypatch.setattr(flex, "_unfit", {})
    monkeypatch.setattr(flex, "quick_time", clock)
    assert flex.search(case, inputs, 16, bind) == ({"forward": 2, "backward": 5}, 7, 2)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("block", flex.CANDIDATES)
def test_every_flex_candidate_compiles_and_is_right(block):
    case = Case("standard", "own", Shape("cuda", "bfloat16", 256, 2, 1), (5, 130, 40, 81), None)
    entry, count = contenders(case, [f"flex-{block}"])[f"flex-{block}"], len(flex.CANDIDATES[block])
    # A card with little shared memory has no room for the largest tiles.
    least = count if torch.cuda.get_device_capability() == (9, 0) else 1
    assert any(f"({ran} of {count} " in entry.get("kernels", "") for ran in range(least, count + 1)), entry
