"""A pack that is split along its tokens gives what one process gives."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import packattn
from oracle import Result, assert_accurate, assert_same_bits, make_case
from packattn import split_tokens
from packattn.distributed.ulysses import Deal
from ranks import gather, on_two_ranks, total

# An odd number of tokens, with the ranks' boundary inside a document.
LENGTHS = [13, 0, 40, 1, 9]
EVERYTHING = dict(sinks=True, grad_lse=True, window_size=(25, 0), softcap=5.0, scale=0.3, value_size=8, tail=2)
OPTIONS = {
    "plain": {},
    "everything": EVERYTHING,
    "both ways": dict(causal=False, window_size=(3, 20), dtype=torch.bfloat16),
    "cross": dict(key_lengths=[5, 3, 30, 0, 9], dtype=torch.float16),
    "tree": dict(parents=[-1, 0, 0, 2, 0], window_size=(20, 0)),
    "alibi": dict(alibi="by_document", key_lengths=[5, 3, 30, 0, 9]),
    "dropout": dict(dropout_p=0.3, grad_lse=True),
}


def build(lengths=LENGTHS, **options):
    return make_case(lengths, **dict(heads=8, key_heads=2, head_size=16, dtype=torch.float32) | options)


def ulysses(*arguments, **options):
    return packattn.ulysses_attention(*arguments, **options, return_lse=True)


def split(case):
    inputs = {name: split_tokens(getattr(case, name)) for name in ("query", "key", "value", "grad_out")}
    return case.but(**inputs, grad_lse=None if case.grad_lse is None else split_tokens(case.grad_lse, dim=-1))


def run_split(case, attention=ulysses):
    """The ranks' results, joined."""
    out, lse, grad_query, grad_key, grad_value, grad_sinks = split(case).run(attention)
    assert out.is_contiguous() and lse.is_contiguous()
    queries, keys = len(case.query), len(case.key)
    return Result(
        gather(out)[:queries],
        gather(lse, 1)[:, :queries],
        gather(grad_query)[:queries],
        gather(grad_key)[:keys],
        gather(grad_value)[:keys],
        None if grad_sinks is None else total(grad_sinks),
    )


@pytest.mark.parametrize("name", OPTIONS)
@on_two_ranks
def test_the_same_bits_as_one_process(name):
    case = build(**OPTIONS[name])
    result = run_split(case)
    assert_same_bits(result, case.run())
    assert_accurate(case, result)


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 1), (9, 3), (6, 3), (3, 3), (3, 1), (1, 1)])
@on_two_ranks
def test_heads_that_the_ranks_do_not_divide(heads, key_heads):
    for dtype in (torch.float32, torch.bfloat16):
        case = build(heads=heads, key_heads=key_heads, dtype=dtype, **EVERYTHING)
        assert_accurate(case, run_split(case))


def test_any_ranks_get_a_fair_deal_that_keeps_each_query_head_with_its_key():
    for ranks, key_heads, group in product((1, 2, 3, 4, 8, 16), range(1, 10), range(1, 9)):
        heads = key_heads * group
        deal = Deal.best(ranks, heads, key_heads)
        numbers = torch.arange(1, heads + 1)[:, None]
        queries, keys = deal.deal_queries(numbers), deal.deal_keys(numbers[:key_heads])
        assert torch.equal(deal.collect_queries(queries), numbers)
        partners = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
        assert torch.equal(partners[queries > 0], (numbers[:, 0] - 1) // group + 1)
        assert queries.shape[1] < 2 * heads / ranks + 1
        if heads % ranks == 0:
            assert queries.shape[1] == heads // ranks
        if key_heads % ranks == 0:
            assert keys.shape[1] == key_heads // ranks


@pytest.mark.parametrize("lengths", [[1], [32, 32], [2, 3], [], [301]])
@on_two_ranks
def test_boundaries(lengths):
    case = build(lengths, tail=40 * (lengths == [2, 3]))
    assert_same_bits(run_split(case), case.run())


@on_two_ranks
def test_a_neighbour_of_nan_does_not_reach_a_document():
    case = build(heads=3, key_heads=1)
    spoiled = {name: getattr(case, name).clone() for name in ("query", "key", "value", "grad_out")}
    for tensor in spoiled.values():
        tensor[:13] = tensor[53:] = torch.nan
    clean, dirty = (run_split(each) for each in (case, case.but(**spoiled)))
    for name in ("out", "grad_query", "grad_key", "grad_value"):
        assert torch.equal(getattr(dirty, name)[13:53], getattr(clean, name)[13:53])


@on_two_ranks
def test_two_exchanges_each_way_and_any_kind_of_group():
    case = build()
    own, expected = split(case), split_tokens(case.run().out)
    for group in (None, dist.group.WORLD, init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "split"))["split"]):
        leaves = [tensor.clone().requires_grad_() for tensor in (own.query, own.key, own.value)]
        with CommDebugMode() as communication:
            out = packattn.ulysses_attention(*leaves, case.cu_seqlens, group=group)
            out.backward(own.grad_out)
        assert communication.get_total_counts() == 4
        assert torch.equal(out, expected)
    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "split"))["split"]
    assert_same_bits(case.run(lambda *arguments, **options: ulysses(*arguments, **options, group=alone)), case.run())


@on_two_ranks
def test_inference_mode_autocast_and_checkpointing():
    case = build(dropout_p=0.2, **EVERYTHING)
    checkpointed = run_split(
        case, lambda *inputs, **options: checkpoint(ulysses, *inputs, use_reentrant=False, **options)
    )
    assert_same_bits(checkpointed, case.run())
    case = case.but(dropout_p=0.0, value=case.value.bfloat16())
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert_same_bits([gather(split(case).forward(ulysses)[0])[: len(case.query)]], case.forward())


@on_two_ranks
def test_compiled_whole_for_any_packing_and_length():
    compiled = torch.compile(ulysses, fullgraph=True, backend="aot_eager")
    for step, lengths in enumerate([LENGTHS, LENGTHS[::-1], [20, 70], [5, 31, 100, 7, 6, 2]]):
        case = build(lengths, heads=9, key_heads=3, **EVERYTHING)
        with torch.compiler.set_stance("fail_on_recompile" if step % 2 else "default"):
            assert_accurate(case, run_split(case, compiled))


@on_two_ranks
def test_split_tokens_and_gather_tokens():
    expected = [[[1, 2]], [[3, -100]]][dist.get_rank()]
    assert split_tokens(torch.tensor([[1, 2, 3]]), dim=1, fill=-100).tolist() == expected
    whole = torch.arange(30.0).view(2, 5, 3).requires_grad_()
    gathered = packattn.gather_tokens(split_tokens(whole, dim=-2), 5, dim=-2)
    assert torch.equal(gathered, whole)
    gathered.backward(whole)
    assert torch.equal(total(whole.grad) / 2, whole)
    with pytest.raises(ValueError, match="tokens=7 does not split into 2 runs of 3"):
        packattn.gather_tokens(split_tokens(whole, dim=1), 7, dim=1)


@on_two_ranks
def test_refusals_come_on_every_rank_before_any_exchange():
    case, mesh = build(sinks=True), init_device_mesh("cpu", (2,))
    own, sharded = split(case), distribute_tensor(case.query, mesh, [Shard(0)])
    refusals = {
        "sinks must have shape": own.but(sinks=case.sinks[:4]),
        "key must be torch.float32": own.but(key=own.key.bfloat16()),
        "key's 2 heads must divide": own.but(query=own.query[:, :3]),
        "cu_seqlens": own.but(cu_seqlens=case.cu_seqlens * 2),
        "window_size": own.but(window_size=(3,)),
        "must be a plain tensor": own.but(query=sharded, key=sharded, value=sharded),
    }
    flat = init_device_mesh("cpu", (1, 2))
    with CommDebugMode() as communication:
        for message, wrong in refusals.items():
            with pytest.raises((ValueError, TypeError), match=message):
                wrong.forward(ulysses)
        with pytest.raises(TypeError, match="group must be"):
            split_tokens(case.query, flat)
    assert communication.get_total_counts() == 0


def test_a_lone_process_is_told_what_to_call():
    with pytest.raises(RuntimeError, match="init_process_group"):
        build().forward(ulysses)
