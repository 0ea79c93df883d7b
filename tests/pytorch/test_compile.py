"""Promise 4, and the tools that rest on it: fakes, opcheck, torch.compile and torch.export."""

import gc
import io
import os
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import packattn
from arrange import INPUTS, lay_out
from configs import MAIN, build, each_config
from oracle import assert_same_bits
from packattn.api import attend, plan_intervals

attention = partial(packattn.varlen_attention, return_lse=True)
ops = torch.ops.packattn
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.cuda
@each_config([*MAIN, "dropout"])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_no_host_sync(config, home):
    case = build(config, "cuda", [5, 70], tail=1)
    expected, case = case.run(), case.but(cu_seqlens=case.cu_seqlens.to(home))
    last = torch.arange(1, 77, device="cuda")[None]
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = case.run()
        for until in (None, torch.full_like(last, 76)):
            plan_intervals(torch.zeros_like(last), last, until, 76)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(result, expected)


@each_config(["extras", "size192", "dropout"])
def test_meta_tensors_get_the_real_shapes_dtypes_and_strides(device, config):
    def describe(device):
        case = build(config, device, [5, 9], [3, 20])
        result = lay_out(case, **dict.fromkeys(INPUTS, "head_major")).run()
        return [(part.shape, part.dtype, part.stride()) for part in result if part is not None]

    assert describe("meta") == describe(device)


def test_meta_tensors_get_the_same_errors():
    case = build("plain", "meta", [3, 5])
    with pytest.raises(TypeError, match="value"):
        case.but(value=case.value.float()).forward()
    with pytest.raises(TypeError, match="cu_seqlens"):
        case.but(cu_seqlens=case.cu_seqlens.float()).forward()


@each_config(["plain", "extras"])
def test_opcheck(device, config):
    case = build(config, device, [5, 9], [3, 20] if config == "extras" else None, window_size=(4, 0))
    case = lay_out(case, query="head_major", key="fused_qkv")
    tensors = [tensor.detach().requires_grad_() for tensor in (case.query, case.key, case.value)]
    options = case.options | {"sinks": case.sinks if case.sinks is None else case.sinks.requires_grad_()}
    report = torch.library.opcheck(ops.varlen_attention.default, (*tensors, case.cu_seqlens), options)
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_on_the_inner_ops(device):
    case = lay_out(build("extras", device, [5, 9]), **dict.fromkeys(INPUTS, "head_major"))
    last = torch.arange(1, 15, device=device)[None]
    planning = case.cu_seqlens, None, 14, 14, [-1, 0], case.query.device
    inputs = case.query, case.key, case.value, case.sinks, None, *ops.plan(*planning), "", None, case.softcap, 0.0
    # A plan's spare rows are unwritten, so two plans cannot be compared.
    structure = "test_schema", "test_faketensor"
    reports = [
        torch.library.opcheck(ops.plan.default, planning, test_utils=structure),
        torch.library.opcheck(ops.plan_intervals.default, (last * 0, last, last + 3, 14), test_utils=structure),
        torch.library.opcheck(ops.attend.default, inputs),
        torch.library.opcheck(
            ops.attend_backward.default, (case.grad_out, case.grad_lse, *ops.attend(*inputs), *inputs)
        ),
    ]
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


def packings(steps, longest):
    generator = random.Random(0)
    for _ in range(steps):
        limit = generator.choice([1, 16, longest])
        yield [2] + [generator.randint(0, limit) for _ in range(generator.randint(0, 4))]


def live_tensors():
    gc.collect()
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


def test_fifty_packings_compile_twice_and_leave_nothing_behind(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, backend=counter, fullgraph=True)
    live = []
    for step, lengths in enumerate([[30, 9], [7, 0, 20], *packings(48, 70)]):
        case = build("plain", device, lengths)
        # Autograd's own thread may hold a task's tensors for a moment after it has handed them back.
        with torch.autograd.set_multithreading_enabled(False):
            assert_same_bits(case.run(compiled), case.run())
        if step in (5, 49):
            live.append(live_tensors())
    assert counter.frame_count <= 2
    assert live[1] <= live[0]


@pytest.mark.cuda
def test_no_packing_compiles_a_triton_kernel_after_the_first(monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda *, src, **_: compiled.append(src.name))
    # No other test has this shape, so none has compiled its kernels.
    shape = dict(heads=1, key_heads=1, head_size=16, dtype=torch.float16)
    build("plain", "cuda", [30, 9], **shape).run()
    assert compiled
    compiled.clear()
    for lengths in [[1], [16], [256], [1] * 15, [1] * 16, [], [600, 1], *packings(20, 140)]:
        build("plain", "cuda", lengths, **shape).run()
    assert compiled == []


def test_inductor_with_dynamic_shapes(device):
    compiled = torch.compile(attention, fullgraph=True, dynamic=True)
    for step, lengths in enumerate([([5, 70], [9, 80]), ([130, 0, 3, 1], [100, 2, 3, 1]), ([20], [33])]):
        case = lay_out(build("extras", device, *lengths, window_size=(40 + step, 0)), query="head_major")
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_bits(case.run(compiled), case.run())


def test_inductor_honours_each_scale_and_softcap_at_one_shape(device):
    compiled = torch.compile(attention, fullgraph=True)
    for scale, softcap in ((0.1, 5.0), (0.2, 5.0), (0.3, 5.0), (0.3, 1.0), (0.3, 2.0)):
        case = build("extras", device, [5, 70], scale=scale, softcap=softcap)
        assert_same_bits(case.run(compiled), case.run())


def test_the_inner_interface_compiles_whole(device):
    def layer(query, key, value, cu_seqlens, **_):
        positions = torch.arange(len(query), device=device)
        first = cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True) - 1]
        plan = plan_intervals(first[None], positions[None] + 1, None, len(key))
        out, lse = attend(query[None], key[None], value[None], plan)
        return out[0], lse[0]

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths, stance in (([5, 70], "default"), ([130, 3, 1, 8], "fail_on_recompile")):
        case = build("plain", device, lengths)
        # Dynamo may restart its first compilation, so the test forbids a second one and counts nothing.
        with torch.compiler.set_stance(stance):
            assert_same_bits(case.run(compiled), case.run())


def test_autocast_under_compile(device):
    case = build("plain", device, [5, 70])
    mixed = case.but(query=case.query.float())
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_same_bits(mixed.run(torch.compile(attention, backend="aot_eager", fullgraph=True)), mixed.run())


@pytest.mark.parametrize("recompute", [False, True], ids=["saved", "recomputed"])
# Otherwise torch 2.16 gives a compiled checkpoint on a GPU a generator of its own, which no later seed reaches.
@torch._functorch.config.patch(graphsafe_rng_functionalization=False)
def test_dropout_under_inductor(device, recompute):
    """With one-hot inputs, the output shows the forward's mask, and the value's gradient shows the backward's."""
    case = build("dropout", device, [64], causal=False)
    one_hot = torch.eye(64, device=device).bfloat16()[:, None]
    case = case.but(query=torch.zeros_like(case.query), value=one_hot, grad_out=one_hot.repeat(1, 2, 1))

    @torch.compile(fullgraph=True)
    def twice(*args, **kwargs):
        once = partial(checkpoint, attention, use_reentrant=False) if recompute else attention
        return once(*args, **kwargs)[0], attention(*args, **kwargs)[0].detach()

    result = case.run(twice)
    first, second = result[:2]
    assert not torch.equal(first, second)
    assert 0.2 < (first == 0).float().mean() < 0.3
    assert torch.equal((first != 0).any(1), result.grad_value[:, 0].T != 0)
    assert_same_bits(case.run(twice), result)
    assert not torch.equal(case.but(dropout_seed=None).run(twice).out, first)


def test_selective_checkpointing_under_compile_runs_the_forward_once(device):
    contexts = partial(create_selective_checkpoint_contexts, [ops.attend.default])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer(*args, **kwargs):
        return checkpoint(attention, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    case = build("plain", device, [5, 70])
    assert_same_bits(case.run(layer), case.run())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        case.run(layer)
    calls = [event.name for event in profile.events() if event.name.startswith("packattn::attend")]
    assert set(calls) == {"packattn::attend", "packattn::attend_backward"}
    assert calls.count("packattn::attend") == calls.count("packattn::attend_backward")


@pytest.mark.parametrize("strict", [False, True])
def test_export_serves_other_packings(device, strict):
    class Layer(torch.nn.Module):
        def forward(self, query, key, value, cu_seqlens):
            return packattn.varlen_attention(query, key, value, cu_seqlens, window_size=(20, 0), return_lse=True)

    def arguments(lengths):
        case = build("plain", device, lengths)
        return case.query, case.key, case.value, case.cu_seqlens

    tokens = {0: torch.export.Dim("tokens", max=2**20)}
    shapes = tokens, tokens, tokens, {0: torch.export.Dim("offsets", min=2, max=2**20)}
    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), arguments([5, 70]), dynamic_shapes=shapes, strict=strict), file)
    file.seek(0)
    program = torch.export.load(file)
    for module in (program.module(), program.run_decompositions().module()):
        assert_same_bits(module(*arguments([130, 0, 3])), Layer()(*arguments([130, 0, 3])))


UPGRADE = """
import sys
from concurrent.futures import ThreadPoolExecutor
sys.modules["transformers"] = None
import torch, packattn

def compile_and_run(size):
    op = torch.compile(lambda *inputs: torch.ops.packattn.varlen_attention(*inputs), options={"cpp.vec_isa_ok": False})
    print(op(*[torch.ones(2, 1, size)] * 3, torch.tensor([0, 2]))[1][0, 0].item())
    torch.compiler.reset()

compile_and_run(4)
ThreadPoolExecutor(1).submit(compile_and_run, 16).result()
torch.compiler.config.cache_key_tag = "the user's own"
compile_and_run(64)
assert torch.compiler.config.cache_key_tag.startswith("the user's own")
"""


def test_an_upgrade_does_not_get_the_old_release_from_the_compile_cache(tmp_path):
    """On the thread that imported packattn, on another, and under the user's own tag. The change is in a subpackage."""
    shutil.copytree(Path(packattn.__file__).parent, tmp_path / "packattn")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def first_lses():
        return [*map(float, subprocess.check_output([sys.executable, "-c", UPGRADE], env=environment).split())]

    assert first_lses() == [2, 4, 8]
    source = tmp_path / "packattn/attention/arguments.py"
    source.write_text(source.read_text().replace("*plan, scale,", "*plan, 1.0,"))
    assert first_lses() == [4, 16, 64]
