"""Lengths, heads, sizes, layouts and options, drawn together."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from arrange import INPUTS, LAYOUTS, lay_out
from configs import CONFIGS
from oracle import assert_accurate, assert_same_bits, make_case

edges = st.sampled_from([tile + step for tile in (16, 32, 64, 128, 256) for step in (-1, 0, 1)])
lengths = st.integers(0, 9) | st.integers(0, 150) | edges
sides = st.just(-1) | lengths
sizes = st.sampled_from([8, 16, 32, 64, 96, 128, 192, 256]) | st.integers(1, 80) | st.integers(1, 512)


@st.composite
def any_config(draw):
    key_heads = draw(st.integers(1, 2))
    return {
        "dtype": draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
        "heads": key_heads * draw(st.sampled_from([1, 2, 3, 4, 7, 8, 16])),
        "key_heads": key_heads,
        "head_size": draw(sizes),
        "value_size": draw(st.none() | sizes),
        "softcap": draw(st.sampled_from([0.0, 0.0, 1.0, 30.0])),
        "dropout_p": draw(st.sampled_from([0.0, 0.0, 0.0, 0.3])),
        "sinks": draw(st.booleans()),
        "alibi": draw(st.sampled_from([None, None, None, "by_head", "by_document"])),
        "grad_lse": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, 0.05, -0.1])),
    }


@st.composite
def calls(draw, configs):
    queries = draw(st.lists(lengths, min_size=1, max_size=4))
    return draw(configs) | {
        "lengths": queries,
        "key_lengths": draw(st.none() | st.lists(lengths, min_size=len(queries), max_size=len(queries))),
        "tail": draw(st.sampled_from([0, 1, 70])),
        "causal": draw(st.booleans()),
        "window_size": draw(st.just((-1, -1)) | st.tuples(sides, sides)),
        "seed": draw(st.integers(0, 1000)),
    }


# Triton compiles again when a stride starts or stops being a multiple of 16, as a layout can make it at other sizes.
shared_configs = st.sampled_from([config for config in CONFIGS.values() if config["head_size"] % 16 == 0])


def for_each(configs, examples, device, action):
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        # On a GPU, shrinking a failure would compile kernels for minutes.
        phases=list(Phase) if device == "cpu" else [Phase.generate],
    )
    @given(calls(configs), st.fixed_dictionaries(dict.fromkeys(INPUTS, st.sampled_from(list(LAYOUTS)))))
    def draw(call, layouts):
        action(call | {"device": device}, layouts)

    draw()


def check(call, layouts):
    case = lay_out(make_case(**call), **layouts)
    result = case.run()
    assert_accurate(case, result)
    torch.manual_seed(case.dropout_seed)
    assert_same_bits(case.forward(), result)  # With no gradient to record, a call may take a shorter way.


def test_any_call_on_the_cpu():
    for_each(any_config(), 200, "cpu", check)


@pytest.mark.parametrize(
    "examples", [pytest.param(30, marks=pytest.mark.cuda), pytest.param(100, marks=pytest.mark.hardware)]
)
def test_calls_with_shared_configs_on_the_gpu(examples):
    for_each(shared_configs, examples, "cuda", check)


@pytest.mark.hardware
@pytest.mark.parametrize("index", range(4))
def test_any_call_on_the_gpu(index):
    """Each compiles its own kernels, so each is a test that a worker can take. The first draws are the plainest."""
    drawn = []
    for_each(any_config(), 40, "cuda", lambda *arguments: drawn.append(arguments))
    check(*drawn[-1 - 8 * index])
