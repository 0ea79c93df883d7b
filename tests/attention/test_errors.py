"""Promise 6, second half: bad input gets an error that names the argument, before anything reads it."""

import functools
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import packattn
from bad_offsets import BAD_OFFSETS, TRIES
from configs import build
from oracle import assert_accurate
from packattn.api import attend, plan_intervals


def resized(tensor, size):
    return tensor.new_zeros(*tensor.shape[:2], size)


def with_tokens(tensor, tokens):
    return tensor[:1].expand(tokens, -1, -1)


# The argument that the error must name, and the changes to a good call on 8 tokens with 4 and 2 heads.
BAD = {
    "query_none": ("query", lambda c: dict(query=None)),
    "value_none": ("value", lambda c: dict(value=None)),
    "query_2d": ("query", lambda c: dict(query=c.query[0])),
    "query_4d": ("query", lambda c: dict(query=c.query[None], key=c.key[None], value=c.value[None])),
    "key_4d": ("key", lambda c: dict(key=c.key[None])),
    "value_2d": ("value", lambda c: dict(value=c.value.flatten(1))),
    "integers": ("query", lambda c: dict(query=c.query.int(), key=c.key.int(), value=c.value.int())),
    "fp8": ("query", lambda c: {n: getattr(c, n).view(torch.float8_e4m3fn) for n in ("query", "key", "value")}),
    "key_dtype": ("key", lambda c: dict(key=c.key.float())),
    "value_dtype": ("value", lambda c: dict(value=c.value.bfloat16())),
    "key_device": ("key", lambda c: dict(key=c.key.to("meta"))),
    "value_device": ("value", lambda c: dict(value=c.value.to("meta"))),
    "key_size": ("key", lambda c: dict(key=resized(c.key, 32))),
    "value_tokens": ("value", lambda c: dict(value=c.value[:7])),
    "value_heads": ("value", lambda c: dict(value=c.value[:, :1])),
    "heads_not_divided": ("heads", lambda c: dict(query=c.query[:, :3])),
    "more_key_heads": ("heads", lambda c: dict(query=c.query[:, :1])),
    "no_heads": ("heads", lambda c: dict(query=c.query[:, :0])),
    "no_key_heads": ("heads", lambda c: dict(key=c.key[:, :0], value=c.value[:, :0])),
    "size_0": ("query's head size", lambda c: dict(query=resized(c.query, 0), key=resized(c.key, 0))),
    "size_513": ("query's head size", lambda c: dict(query=resized(c.query, 513), key=resized(c.key, 513))),
    "value_size_0": ("value's head size", lambda c: dict(value=resized(c.value, 0))),
    "value_size_513": ("value's head size", lambda c: dict(value=resized(c.value, 513))),
    "too_many_tokens": ("query.*limit", lambda c: dict(query=with_tokens(c.query, 2**29 + 1))),
    "too_many_keys": ("key.*limit", lambda c: {n: with_tokens(c.key, 2**32 + 8) for n in ("key", "value")}),
    "too_many_heads": ("query is too large", lambda c: dict(query=c.query[:, :1].expand(-1, 2**30, -1))),
    "key_tokens_without_offsets": ("cu_seqlens_k", lambda c: dict(key=c.key[:7], value=c.value[:7])),
    "offsets_float": ("cu_seqlens", lambda c: dict(cu_seqlens=c.cu_seqlens.float())),
    "offsets_int16": ("cu_seqlens", lambda c: dict(cu_seqlens=c.cu_seqlens.short())),
    "offsets_2d": ("cu_seqlens", lambda c: dict(cu_seqlens=c.cu_seqlens[None])),
    "offsets_0d": ("cu_seqlens", lambda c: dict(cu_seqlens=c.cu_seqlens[0])),
    "offsets_empty": ("cu_seqlens", lambda c: dict(cu_seqlens=c.cu_seqlens[:0])),
    "offsets_list": ("cu_seqlens", lambda c: dict(cu_seqlens=[0, 3, 8])),
    "offsets_none": ("cu_seqlens", lambda c: dict(cu_seqlens=None)),
    "offsets_device": ("cu_seqlens", lambda c: dict(cu_seqlens=c.cu_seqlens.to("meta"))),
    "key_offsets_float": ("cu_seqlens_k", lambda c: dict(cu_seqlens_k=c.cu_seqlens.float())),
    "key_offsets_count": ("cu_seqlens_k", lambda c: dict(cu_seqlens_k=c.cu_seqlens[:2])),
    "max_seqlen_for_key_offsets": ("cu_seqlens_k", lambda c: dict(cu_seqlens_k=5)),
    "window_below_minus_one": ("window_size", lambda c: dict(window_size=(-2, 0))),
    "window_right_below_minus_one": ("window_size", lambda c: dict(window_size=(0, -2))),
    "window_of_one": ("window_size", lambda c: dict(window_size=(3,))),
    "window_of_three": ("window_size", lambda c: dict(window_size=(3, 0, 0))),
    "window_number": ("window_size", lambda c: dict(window_size=3)),
    "window_float": ("window_size", lambda c: dict(window_size=(3.5, 0))),
    "scale_nan": ("scale", lambda c: dict(scale=torch.nan)),
    "scale_inf": ("scale", lambda c: dict(scale=torch.inf)),
    "softcap_negative": ("softcap", lambda c: dict(softcap=-1.0)),
    "softcap_nan": ("softcap", lambda c: dict(softcap=torch.nan)),
    "softcap_inf": ("softcap", lambda c: dict(softcap=torch.inf)),
    "softcap_past_float32": ("softcap", lambda c: dict(softcap=1e39)),
    "softcap_below_float32": ("softcap", lambda c: dict(softcap=1e-39)),
    "scale_past_float32": ("scale", lambda c: dict(scale=-1e39)),
    "scale_below_float32": ("scale", lambda c: dict(scale=1e-46)),
    "scale_over_softcap_past_float32": ("softcap", lambda c: dict(scale=1e20, softcap=1e-20)),
    "sinks_by_key_head": ("sinks", lambda c: dict(sinks=c.query.new_zeros(2))),
    "sinks_2d": ("sinks", lambda c: dict(sinks=c.query.new_zeros(1, 4))),
    "sinks_integer": ("sinks", lambda c: dict(sinks=c.cu_seqlens.new_zeros(4))),
    "sinks_device": ("sinks", lambda c: dict(sinks=torch.zeros(4, device="meta"))),
    "slopes_by_key_head": ("alibi_slopes", lambda c: dict(alibi_slopes=c.query.new_ones(2))),
    "slopes_by_token": ("alibi_slopes", lambda c: dict(alibi_slopes=c.query.new_ones(8, 4))),
    "slopes_0d": ("alibi_slopes", lambda c: dict(alibi_slopes=c.query.new_ones(()))),
    "slopes_integer": ("alibi_slopes", lambda c: dict(alibi_slopes=c.cu_seqlens.new_ones(4))),
    "slopes_device": ("alibi_slopes", lambda c: dict(alibi_slopes=torch.ones(4, device="meta"))),
    "slopes_with_gradient": ("alibi_slopes", lambda c: dict(alibi_slopes=c.query.new_ones(4).requires_grad_())),
    "slopes_with_parents": (
        "alibi_slopes",
        lambda c: dict(alibi_slopes=c.query.new_ones(4), parents=torch.tensor([-1, 0])),
    ),
    "parents_float": ("parents", lambda c: dict(parents=torch.tensor([-1.0, 0.0]))),
    "parents_like_offsets": ("parents", lambda c: dict(parents=torch.tensor([-1, 0, 0]))),
    "parents_2d": ("parents", lambda c: dict(parents=torch.tensor([[-1, 0]]))),
    "parents_list": ("parents", lambda c: dict(parents=[-1, 0])),
    "parents_device": ("parents", lambda c: dict(parents=torch.tensor([-1, 0], device="meta"))),
    "parents_out_of_order": ("parents", lambda c: dict(parents=torch.tensor([1, -1]))),
    "parents_not_causal": ("parents", lambda c: dict(parents=torch.tensor([-1, 0]), causal=False)),
    "parents_key_offsets": ("parents", lambda c: dict(parents=torch.tensor([-1, 0]), cu_seqlens_k=c.cu_seqlens)),
    "parents_fewer_keys": ("parents", lambda c: dict(parents=torch.tensor([-1, 0]), key=c.key[:7], value=c.value[:7])),
    "dropout_negative": ("dropout_p", lambda c: dict(dropout_p=-0.1)),
    "dropout_one": ("dropout_p", lambda c: dict(dropout_p=1.0)),
    "dropout_nan": ("dropout_p", lambda c: dict(dropout_p=torch.nan)),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_arguments_are_named(device, fault):
    name, changes = BAD[fault]
    case = build("fp16", device, [3, 5])
    # torch's own type errors go on to quote the whole schema, so only the first line counts.
    with pytest.raises((TypeError, ValueError, RuntimeError), match=rf"\A.*\b{name}\b"):
        case.but(**changes(case)).forward()


@pytest.mark.parametrize("options", [{"softcap": 1e30}, {"softcap": 1e-30}, {"scale": 1e-30}], ids=str)
def test_factors_at_their_limits_are_honoured(device, options):
    case = build("extras", device, [5, 70], **options)
    assert_accurate(case)


@pytest.mark.parametrize("name", ["scale", "softcap", "dropout_p"])
def test_a_number_that_needs_a_gradient_is_refused(name):
    case, number = build("fp32", "cpu", [3, 5]), torch.tensor(0.5, requires_grad=True)
    last = torch.arange(1, 9)[None]
    with pytest.raises(TypeError, match=name):
        case.but(**{name: number}).forward(packattn.varlen_attention)
    with pytest.raises(TypeError, match=name):
        attend(case.query, case.key, case.value, plan_intervals(last * 0, last, None, 8), **{name: number})
    with pytest.raises(TypeError, match=name):
        torch.func.jvp(lambda dual: case.but(**{name: dual}).forward(packattn.varlen_attention), (number,), (number,))


def test_a_scale_may_be_a_tensor_that_needs_no_gradient():
    case = build("fp32", "cpu", [3, 5], scale=0.5)
    assert torch.equal(case.but(scale=torch.tensor(0.5)).forward(packattn.varlen_attention), case.forward()[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("kept_bytes", [0, 4])
@pytest.mark.parametrize("name", ["query", "key", "value", "sinks", "cu_seqlens", "parents"])
def test_a_tensor_whose_storage_was_freed_is_named(device, name, kept_bytes, dtype):
    case = build("extras", device, [3, 5], parents=[-1, 0], dtype=dtype)
    getattr(case, name).untyped_storage().resize_(kept_bytes)
    with pytest.raises(ValueError, match=f"{name} has a storage of {kept_bytes} bytes"):
        case.forward()


@pytest.mark.parametrize("name", ["key", "out"])
def test_a_storage_that_is_freed_before_the_backward_is_named(device, name):
    case = build("plain", device, [3, 5])
    case.key = case.key.repeat(2, 1, 1)[8:].requires_grad_()
    out, _ = case.forward()
    (case.key if name == "key" else out).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} has a storage of 0 bytes"):
        out.backward(case.grad_out)


@functools.cache
def one_good_call_of_each_op():
    ops, calls = torch.ops.packattn, {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "packattn":
                calls[op] = args
            return op(*args, **(kwargs or {}))

    query, x = torch.randn(4, 2, 8, requires_grad=True), torch.randn(4, 8, requires_grad=True)
    cu_seqlens, last = torch.tensor([0, 2, 4]), torch.arange(1, 5)[None]
    composites = {
        ops.varlen_attention.default: (query, query, query, cu_seqlens),
        ops.varlen_conv1d.default: (x, torch.randn(8, 3), cu_seqlens),
        ops.varlen_linear_attention.default: (query, query, query, torch.zeros(4, 2), cu_seqlens),
    }
    for name in ("varlen_conv1d", "varlen_linear_attention"):
        composites[getattr(ops, f"{name}_with_states").default] = composites[getattr(ops, name).default]
    with Watch():
        for (op, inputs), parents in itertools.product(composites.items(), (None, torch.tensor([-1, 0]))):
            op(*inputs, parents=parents)[0].sum().backward()
        ops.plan_links(*ops.plan_intervals(0 * last, last, 0 * last + 4, 4), "holes")
    return calls | composites | {ops.upload.default: (cu_seqlens, "indices", 4, torch.device("cuda"))}


@pytest.mark.parametrize("spoil", [lambda tensor: None, torch.Tensor.to_sparse], ids=["none", "sparse"])
def test_every_op_names_a_tensor_that_is_none_or_sparse(spoil):
    calls = one_good_call_of_each_op()
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("packattn::")}
    assert {op.name() for op in calls} == registered
    for op, inputs in calls.items():
        for index, argument in enumerate(op._schema.arguments):
            if str(argument.type) == "Tensor":
                with pytest.raises(ValueError, match=rf"packattn: .*\b{argument.name}\b"):
                    op(*inputs[:index], spoil(inputs[index].detach()), *inputs[index + 1 :])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["key", "value", "sinks"])
def test_an_input_left_on_the_host_is_named(name):
    case = build("extras", "cuda", [3, 5])
    with pytest.raises(ValueError, match=name):
        case.but(**{name: getattr(case, name).cpu()}).forward()


@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seqlens_k"])
@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_bad_offsets_on_the_host_raise_and_do_no_harm(device, name, fault):
    case = build("plain", device, [3, 4, 1], [3, 4, 1])
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        case.but(**{name: torch.tensor(BAD_OFFSETS[fault])}).forward()
    assert_accurate(case)


@pytest.mark.parametrize("fault", BAD_OFFSETS)
def test_bad_offsets_raise_after_a_good_call_of_the_same_shapes(fault):
    case = build("plain", "cpu", [3, 4, 1])
    case.but(cu_seqlens=case.cu_seqlens.long()).forward()
    with pytest.raises(ValueError, match="cu_seqlens"):
        case.but(cu_seqlens=torch.tensor(BAD_OFFSETS[fault])).forward()


@pytest.mark.cuda
def test_bad_offsets_on_the_gpu_stop_the_kernel_with_their_name():
    script = Path(__file__).parents[1] / "bad_offsets.py"
    run = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    reports = run.stdout.split("trying ")[1:]
    assert len(reports) == len(TRIES), run.stdout
    for report in reports:
        heading, _, output = report.partition("\n")
        assert "stopped: " in output, report
        # A tree is checked by torch's own assertion, which the simulator raises on the host.
        assert "assert" in output.lower() or heading.startswith("tree"), report
        assert heading.split()[-1] in output, report
