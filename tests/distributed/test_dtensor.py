"""DTensor inputs give what one process gives, to the bit, because a head's results do not depend on the others."""

import copy
import subprocess
import sys
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import packattn
from oracle import Result, assert_accurate, assert_same_bits, make_case
from packattn.api import attend, plan_intervals
from ranks import gather, on_two_ranks, stop_ranks

LENGTHS = [13, 0, 40, 1, 9]
OPTIONS = {
    "plain": {},
    "everything": dict(sinks=True, grad_lse=True, window_size=(7, 0), softcap=5.0, scale=0.3, value_size=8, tail=3),
    "cross": dict(key_lengths=[5, 3, 0, 30, 9], causal=False, dtype=torch.bfloat16),
    "tree": dict(parents=[-1, 0, 0, 2, -1], sinks=True),
    "alibi": dict(alibi="by_head"),
    "alibi by document": dict(alibi="by_document"),
    "dropout": dict(dropout_p=0.3, grad_lse=True),
}
HEADS, TOKENS, WHOLE = Shard(1), Shard(0), Replicate()
op = torch.ops.packattn.varlen_attention


def wrapper(*arguments, **options):
    return packattn.varlen_attention(*arguments, **options, return_lse=True)


def build(name="everything", **changes):
    defaults = dict(heads=8, key_heads=2, head_size=16, dtype=torch.float32)
    return make_case(LENGTHS, **defaults | OPTIONS[name] | changes)


def spread(tensor, mesh, *placements):
    if tensor is None:
        return None
    if Partial() in placements:
        return DTensor.from_local(tensor / 2, mesh, placements)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def distribute(case, mesh, *placements):
    """Sinks and the gradient of `lse` have their heads first."""
    first = [Shard(0) if placement == HEADS else WHOLE for placement in placements]
    inputs = {name: spread(getattr(case, name), mesh, *placements) for name in ("query", "key", "value", "grad_out")}
    return case.but(**inputs, sinks=spread(case.sinks, mesh, *first), grad_lse=spread(case.grad_lse, mesh, *first))


def whole(result):
    return Result(*(part.full_tensor() if isinstance(part, DTensor) else part for part in result))


@cache
def line():
    return init_device_mesh("cpu", (2,))


@pytest.mark.parametrize("name", OPTIONS)
@on_two_ranks
def test_sharded_heads_stay_sharded_with_no_communication(name):
    case = build(name)
    sharded = distribute(case, line(), HEADS)
    for attention in (op, wrapper):
        with CommDebugMode() as communication:
            result = sharded.run(attention)
        assert communication.get_total_counts() == 0
        dimensions = [part.placements[0].dim for part in result if part is not None]
        assert dimensions == [1, 0, 1, 1, 1] + [0] * (case.sinks is not None)
        assert_same_bits(whole(result), case.run())
    assert_accurate(case, whole(result))


@pytest.mark.parametrize("name", ["everything", "dropout"])
@on_two_ranks
def test_other_placements_are_moved(name):
    case, mesh = build(name), line()
    expected = case.run()
    for placement in (WHOLE, TOKENS, Shard(2), Partial()):
        assert_same_bits(whole(distribute(case, mesh, placement).run()), expected)
    sharded = distribute(case, mesh, HEADS)
    mixed = sharded.but(key=spread(case.key, mesh, WHOLE), value=spread(case.value, mesh, TOKENS), sinks=case.sinks)
    assert_same_bits(whole(mixed.run()), expected)


@on_two_ranks
def test_the_backward_is_placed_as_the_forward_whatever_its_gradient():
    """Scattering a partial gradient by head would be cheaper, and wrong for these heads and this seed."""
    case, mesh = build("dropout", heads=6, key_heads=3), line()
    for placement in (Partial(), HEADS, TOKENS):
        replicated = distribute(case, mesh, WHOLE).but(grad_out=spread(case.grad_out, mesh, placement))
        assert_same_bits(whole(replicated.run()), case.run())


@on_two_ranks
def test_offsets_may_be_dtensors_too():
    mesh = line()
    for name, other in (("cross", "cu_seqlens_k"), ("tree", "parents")):
        case = build(name)
        indices = {
            "cu_seqlens": spread(case.cu_seqlens, mesh, WHOLE),
            other: spread(getattr(case, other), mesh, TOKENS),
        }
        assert_same_bits(whole(distribute(case, mesh, HEADS).but(**indices).run()), case.run())


@pytest.fixture
def new_ranks():
    stop_ranks()


@pytest.mark.usefixtures("new_ranks")
@on_two_ranks
def test_inference_mode_from_the_first_call():
    for name in OPTIONS:
        case = build(name)
        expected, outside = case.run(), distribute(case, line(), HEADS)
        with torch.inference_mode():
            for sharded in (distribute(case, outside.query.device_mesh, HEADS), outside):
                for attention in (op, wrapper):
                    torch.manual_seed(case.dropout_seed)
                    assert_same_bits(whole(sharded.forward(attention))[:2], expected)


@on_two_ranks
def test_autocast_and_flash_attn_varlen_func():
    case = build("plain")
    sharded, outs = distribute(case, line(), HEADS), []
    with torch.autocast("cpu", torch.bfloat16):
        for each in (case, sharded):
            outs.append(packattn.flash_attn_varlen_func(each.query, each.key, each.value, *[each.cu_seqlens] * 2))
    assert outs[0].dtype == torch.bfloat16
    assert_same_bits([outs[1].full_tensor()], outs)


@on_two_ranks
def test_replicas_drop_the_same_weights_whatever_their_seeds():
    case = build("dropout")
    result = distribute(case, line(), WHOLE).but(dropout_seed=dist.get_rank()).run()
    assert_same_bits([part.to_local() for part in result[:5]], case.run())


@on_two_ranks
def test_rows_of_a_batch_shard_by_head_and_never_share_a_dropout_mask():
    mesh, tokens = line(), 32
    last = torch.arange(1, tokens + 1).expand(3, -1)
    plan = plan_intervals(torch.zeros_like(last), last, None, tokens)
    query = torch.randn(tokens, 1, 8, generator=torch.Generator().manual_seed(0)).expand(3, -1, 4, -1).contiguous()
    sharded = spread(query, mesh, Shard(2))
    out, lse = attend(sharded, sharded, sharded, plan)
    assert (out.placements, lse.placements) == ((Shard(2),), (Shard(1),))
    assert_same_bits(whole([out, lse])[:2], attend(query, query, query, plan))
    torch.manual_seed(0)
    dropped = gather(attend(sharded, sharded, sharded, plan, dropout_p=0.5)[0].to_local(), 2)
    assert len(dropped.transpose(1, 2).flatten(0, 1).unique(dim=0)) == 3 * 4


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
@on_two_ranks
def test_two_dimensional_meshes(shape):
    mesh, case = init_device_mesh("cpu", shape, mesh_dim_names=("data", "heads")), build(dropout_p=0.2)
    expected = case.run()
    for placements in ((WHOLE, HEADS), (HEADS, HEADS), (TOKENS, HEADS), (HEADS, WHOLE)):
        assert_same_bits(whole(distribute(case, mesh, *placements).run()), expected)
    # Beside data parallelism, each group of ranks has its own pack.
    own = build(seed=mesh.get_local_rank("data"))
    assert_same_bits(whole(distribute(own, mesh["heads"], HEADS).run()), own.run())


@on_two_ranks
def test_a_layer_under_torchs_tensor_parallelism():
    torch.manual_seed(0)
    layer = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in "qkvo"}).double()
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"} | {"o": RowwiseParallel()}
    sharded, results = parallelize_module(copy.deepcopy(layer), line(), plan), []
    tokens = torch.randn(sum(LENGTHS), 32, dtype=torch.float64, requires_grad=True)
    for each in (layer, sharded):
        heads = [each[name](tokens).view(len(tokens), 4, 8) for name in "qkv"]
        out = each.o(packattn.varlen_attention(*heads, build().cu_seqlens).flatten(1))
        grads = torch.autograd.grad(out.square().sum(), [tokens, each.q.weight, each.k.weight, each.v.weight])
        results.append(whole([out, *grads]))
    torch.testing.assert_close(*results)


@on_two_ranks
def test_one_graph_serves_every_packing():
    compiled, case = torch.compile(wrapper, fullgraph=True, backend="aot_eager"), build(dropout_p=0.3)
    repacked = case.but(cu_seqlens=torch.tensor([0, 30, 31, 31, 50, 63], dtype=torch.int32))
    for each, stance in ((case, "default"), (repacked, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            result = distribute(each, line(), HEADS).run(compiled)
        assert result.out.placements == (HEADS,)
        assert_same_bits(whole(result), each.run())


@pytest.mark.usefixtures("new_ranks")
@on_two_ranks
def test_a_rank_does_not_take_the_graph_that_inductor_cached_for_another():
    case = build()
    with_plain_sinks = distribute(case, line(), HEADS).but(sinks=case.sinks)
    for turn in range(2):
        if turn == dist.get_rank():
            results = with_plain_sinks.forward(torch.compile(wrapper, fullgraph=True))
        dist.barrier()
    assert_same_bits(whole(results)[:2], case.run())


@on_two_ranks
def test_refusals():
    mesh, case = line(), build()
    for heads, key_heads in ((6, 3), (4, 1)):
        with pytest.raises(ValueError, match=f"key's {key_heads} heads cannot be sharded 2 ways"):
            distribute(build(heads=heads, key_heads=key_heads), mesh, HEADS).forward()
    sharded = distribute(case, mesh, HEADS)
    with pytest.raises(TypeError, match="all three must be"):
        sharded.but(key=case.key).forward()
    with pytest.raises(ValueError, match="value must be on query's device mesh"):
        sharded.but(value=spread(case.value, init_device_mesh("cpu", (1, 2)), WHOLE, HEADS)).forward()
    with pytest.raises(ValueError, match="sinks cannot be Partial"):
        case.but(sinks=spread(case.sinks, mesh, Partial())).forward()
    with pytest.raises((ValueError, RuntimeError), match=r"sinks must have shape \(8,\)"):
        sharded.but(sinks=case.sinks[:4]).forward()
    with pytest.raises(ValueError, match="cu_seqlens"):
        sharded.but(cu_seqlens=case.cu_seqlens.flip(0)).forward()


def test_packattn_needs_nothing_of_torch_distributed():
    program = """
import sys, torch, torch.distributed as dist
sys.modules["transformers"] = None
before = set(sys.modules)
for name in [name for name in vars(dist) if not name.startswith("__")]:
    delattr(dist, name)
dist.is_available = lambda: False
import packattn
query = torch.ones(2, 1, 4, requires_grad=True)
packattn.varlen_attention(query, query, query, torch.tensor([0, 2])).sum().backward()
print([name for name in set(sys.modules) - before if name.startswith("torch.distributed")])
packattn.split_tokens(query)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "[]\n", run.stderr
    assert "packattn: group needs torch.distributed" in run.stderr
