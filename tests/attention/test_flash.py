"""`flash_attn_varlen_func` takes flash-attn's arguments in flash-attn's order."""

import pytest
import torch

from configs import build
from oracle import Result, assert_accurate, assert_same_bits
from packattn import flash_attn_varlen_func


def required(case):
    key_offsets = case.cu_seqlens if case.cu_seqlens_k is None else case.cu_seqlens_k
    return case.query, case.key, case.value, case.cu_seqlens, key_offsets, 70, 70


def test_it_is_not_causal_by_default(device):
    case = build("plain", device, [5, 70], causal=False)
    assert torch.equal(flash_attn_varlen_func(*required(case)), case.forward()[0])


@pytest.mark.parametrize("by_name", [False, True], ids=["by_position", "by_name"])
def test_every_option_reaches_the_op(by_name):
    case = build("extras", "cpu", [5, 70], [9, 60], scale=0.3, window_size=(9, 4), sinks=False)
    options = dict(dropout_p=0.0, softmax_scale=0.3, causal=True, window_size=(9, 4), softcap=case.softcap)
    options |= dict(alibi_slopes=None, deterministic=True, return_attn_probs=True, block_table=None)
    names = "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"

    def flash(query, key, value, *_, **__):
        arguments = dict(zip(names, required(case.but(query=query, key=key, value=value)), strict=True)) | options
        out, lse, probs = (
            flash_attn_varlen_func(**arguments) if by_name else flash_attn_varlen_func(*arguments.values())
        )
        assert probs.numel() == 0
        return out, lse

    assert_accurate(case, case.run(flash))


@pytest.mark.parametrize("alibi", ["by_head", "by_document"])
def test_alibi(alibi):
    case = build("alibi", "cpu", [5, 70], [9, 60], causal=False, alibi=alibi)
    out, lse, _ = flash_attn_varlen_func(*required(case), alibi_slopes=case.alibi_slopes, return_attn_probs=True)
    assert_accurate(case, Result(out, lse))


def test_dropout(device):
    case = build("dropout", device, [5, 70])
    torch.manual_seed(case.dropout_seed)
    assert torch.equal(flash_attn_varlen_func(*required(case), case.dropout_p, causal=True), case.run().out)


@pytest.mark.parametrize("longest", [1, None, torch.tensor(70)])
def test_the_maximum_lengths_do_not_matter(longest):
    case = build("plain", "cpu", [5, 70], causal=False)
    assert torch.equal(flash_attn_varlen_func(*required(case)[:5], longest, longest), case.forward()[0])


def test_shared_offsets_on_keys_with_spare_rows():
    case = build("plain", "cpu", [5, 70], causal=False, tail=3)
    out = flash_attn_varlen_func(*required(case.but(query=case.query[:75])))
    assert torch.equal(out, case.forward()[0][:75])


def test_it_compiles_whole_and_once(fresh_compiler):
    compiled = torch.compile(flash_attn_varlen_func, backend="aot_eager", fullgraph=True)
    case = build("plain", "cpu", [5, 70], causal=False)
    assert_same_bits(compiled(*required(case), return_attn_probs=True)[:2], case.forward())
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(*required(case)[:5], 33, 34, return_attn_probs=True)


@pytest.mark.parametrize(
    "options",
    [
        {"block_table": torch.zeros(2, 1)},
        {"return_attn_probs": True, "dropout_p": 0.1},
        {"seqused_k": torch.ones(2)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_it_cannot_honour_raises(options):
    with pytest.raises((NotImplementedError, TypeError), match=next(iter(options))):
        flash_attn_varlen_func(*required(build("plain", "cpu", [5, 70])), **options)
