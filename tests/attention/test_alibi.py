"""ALiBi, against the oracle and against SDPA with the bias written out."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from arrange import part, spans, take
from configs import EXTRAS, build, each_config
from oracle import assert_accurate, assert_same_bits, make_case


def test_a_score_loses_its_slope_times_the_distance_between_aligned_positions():
    case = make_case([2], [4], heads=1, dtype=torch.float64, causal=False, alibi_slopes=torch.tensor([0.5]))
    bias = -0.5 * torch.tensor([[2, 1, 0, 1], [3, 2, 1, 0]], dtype=torch.float64)
    expected = scaled_dot_product_attention(case.query[:, 0], case.key[:, 0], case.value[:, 0], bias)
    torch.testing.assert_close(case.forward()[0][:, 0], expected)


@each_config(["alibi"], every_arch=["alibi"])
@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window_size": (40, 0)}], ids=["causal", "full", "window"])
def test_slopes_by_document_in_cross_attention(device, config, options):
    case = build(config, device, [1, 0, 20, 150, 70], [90, 4, 7, 140, 0], alibi="by_document", tail=3, **options)
    assert_accurate(case.but(cu_seqlens=case.cu_seqlens.cpu()))


@pytest.mark.parametrize("dropout_p", [0.2, 0.0], ids=["kernels", "reference"])
def test_with_every_other_option(device, dropout_p):
    dtype = torch.float32 if dropout_p else torch.float64
    options = dict(heads=3, key_heads=1, head_size=20, dropout_p=dropout_p, scale=-0.3, causal=False, **EXTRAS)
    case = make_case([9, 70], [3, 50], dtype=dtype, device=device, alibi="by_head", **options)
    assert_accurate(case.but(alibi_slopes=-case.alibi_slopes.repeat_interleave(2).half()[::2]))


@each_config(["alibi"])
def test_a_document_has_the_same_bits_alone(device, config):
    case = build(config, device, [33, 100, 9], [5, 130, 9], alibi="by_document")
    alone = take(case, 1, 2).but(alibi_slopes=case.alibi_slopes[1]).run()
    assert_same_bits(part(case.run(), *spans(case, 1, 2)), alone[:5])


@each_config(["alibi"])
def test_weights_sum_to_one_where_the_bias_makes_lse_huge(device, config):
    """The first queries lie far before every key, and give the nearest all of their weight."""
    case = build(config, device, [200], [70], causal=False)
    case = case.but(alibi_slopes=torch.full_like(case.alibi_slopes, 4096), grad_out=torch.ones_like(case.grad_out))
    expected = torch.tensor([2 * 131] + [2] * 69, device=device)
    assert torch.equal(case.run().grad_value, expected[:, None, None].expand_as(case.value).bfloat16())


def test_slopes_for_no_documents():
    case = build("alibi", "cpu", [], alibi="by_document", tail=3)
    assert not case.forward()[0].any()


@pytest.mark.parametrize("alibi", ["by_head", "by_document"])
def test_it_compiles_whole_for_any_packing(fresh_compiler, alibi):
    op = torch.ops.packattn.varlen_attention
    compiled = torch.compile(lambda *a, **k: op(*a, **k), backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths, stance in (([5, 70, 9, 1, 1], "default"), ([130, 3, 1, 8, 0, 2, 4], "fail_on_recompile")):
        case = build("alibi", "cpu", lengths, alibi=alibi)
        with torch.compiler.set_stance(stance):
            assert_same_bits(case.run(compiled), case.run())


def test_vmap_over_slopes():
    case = build("alibi", "cpu", [5, 20])
    slopes = torch.stack([case.alibi_slopes, 2 * case.alibi_slopes])
    found = torch.func.vmap(lambda each: case.but(alibi_slopes=each).forward()[0])(slopes)
    assert torch.equal(found[1], case.but(alibi_slopes=slopes[1]).forward()[0])
