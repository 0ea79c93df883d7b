"""Promise 6, first half: every option is honoured."""

import pytest
import torch

import packattn
from configs import MAIN, build, each_config
from oracle import assert_accurate, assert_same_bits


def keys_seen(device, queries, keys, **options):
    """Each query's keys, read from an output whose values are one-hot."""
    case = build("plain", device, [queries], [keys], **options)
    out, _ = case.but(value=torch.eye(keys, 64, device=device).bfloat16()[:, None].repeat(1, 2, 1)).forward()
    return [row.nonzero().flatten().tolist() for row in out[:, 0].cpu()]


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ((6, 6), {"window_size": (3, 0)}, [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5]]),
        ((3, 3), {"window_size": (0, 0)}, [[0], [1], [2]]),
        ((3, 3), {"window_size": (0, 1), "causal": False}, [[0, 1], [1, 2], [2]]),
        ((3, 3), {"window_size": (1, -1), "causal": False}, [[0, 1, 2], [0, 1, 2], [1, 2]]),
        ((3, 3), {"window_size": (1, 2)}, [[0], [0, 1], [1, 2]]),
        ((2, 5), {}, [[0, 1, 2, 3], [0, 1, 2, 3, 4]]),
        ((5, 2), {}, [[], [], [], [0], [0, 1]]),
        ((2, 5), {"window_size": (1, 0)}, [[2, 3], [3, 4]]),
        ((4, 2), {"window_size": (0, 1), "causal": False}, [[], [0], [0, 1], [1]]),
        ((3, 2), {"causal": False}, [[0, 1]] * 3),
    ],
)
def test_which_keys_a_query_sees(device, lengths, options, expected):
    assert keys_seen(device, *lengths, **options) == expected


@each_config(["plain", "size128", "fp32"], every_arch=["plain"])
@pytest.mark.parametrize("window", [(0, 0), (3, 0), (63, 0), (128, 0), (17, 65), (-1, 5), (5, -1)], ids=str)
def test_windows(device, config, window):
    assert_accurate(build(config, device, [6, 50, 290], causal=False, window_size=window))


@each_config(MAIN, every_arch=["plain"])
@pytest.mark.parametrize("options", [{}, {"window_size": (40, 0)}, {"causal": False, "window_size": (70, 9)}], ids=str)
def test_different_query_and_key_lengths(device, config, options):
    assert_accurate(build(config, device, [2, 5, 1, 200, 70, 129], [5, 2, 300, 70, 200, 128], **options))


@pytest.mark.parametrize("side", [129, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1])
def test_a_window_wider_than_the_document_is_unlimited(device, side):
    case = build("plain", device, [5, 130], causal=False)
    assert_same_bits(case.but(window_size=(side, side)).run(), case.run())


@each_config(["plain", "extras", "fp32"])
def test_scales_at_one_shape(device, config):
    for scale in (None, 0.3, 1, 0.0, -0.2, 1e-6):
        assert_accurate(build(config, device, [5, 140], scale=scale))


@each_config(["extras", "everything"])
@pytest.mark.parametrize("softcap", [0.01, 1.0, 50.0, 1e6])
def test_softcap_comes_before_the_mask(device, config, softcap):
    case = build(config, device, [5, 140], softcap=softcap)
    assert_accurate(case.but(query=case.query * 4))


@each_config(["extras", "sinks", "everything"])
@pytest.mark.parametrize("sink", [-torch.inf, -1e4, 0.0, 8.0, 200.0])
def test_sinks(device, config, sink):
    case = build(config, device, [5, 140, 4], [5, 140, 2], tail=2)
    case.sinks[0] = sink
    assert_accurate(case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_sinks_of_any_float_dtype_and_stride(device, dtype):
    case = build("extras", device, [5, 70])
    assert_accurate(case.but(sinks=case.sinks.to(dtype).repeat_interleave(2)[::2]))


@each_config(["extras", "sinks", "everything"])
def test_a_loss_on_lse_alone(device, config):
    case = build(config, device, [5, 140, 4], [5, 140, 2], tail=2).but(grad_out=None)
    result = case.run()
    assert not result.grad_value.any()
    assert_accurate(case, result)


def test_halves_of_the_keys_merge_through_lse(device):
    """As ring attention merges them: right only if the gradient of lse is."""
    case = build("fp32", device, [40], [150], causal=False)

    def in_halves(query, key, value, cu_seqlens, cu_seqlens_k, **options):
        halves = zip(key.chunk(2), value.chunk(2), strict=True)
        results = [
            torch.ops.packattn.varlen_attention(query, *half, cu_seqlens, cu_seqlens_k // 2, **options)
            for half in halves
        ]
        outs, lses = (torch.stack(parts).double() for parts in zip(*results, strict=True))
        return (outs * lses.softmax(0).mT[..., None]).sum(0).float(), lses.logsumexp(0).float()

    assert_accurate(case, case.run(in_halves))


def test_the_function_and_the_op_agree_and_default_to_causal(device):
    case = build("plain", device, [5, 70])
    arguments, (out, lse) = (case.query, case.key, case.value, case.cu_seqlens), case.forward()
    assert torch.equal(packattn.varlen_attention(*arguments), out)
    assert_same_bits(torch.ops.packattn.varlen_attention(*arguments), (out, lse))

    case = build("everything", device, [5, 70], [9, 60], causal=False, scale=0.3, window_size=(9, 4))
    assert_accurate(case, case.run(lambda *args, **kwargs: packattn.varlen_attention(*args, **kwargs, return_lse=True)))
