"""The benchmark of the convolution and of linear attention: their cases, their peers, and the result to match.

Both have the shape of a Qwen3.5 layer, whose convolution runs over its queries, keys and values. KDA and
Mamba-2 have shapes of their own.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

import packattn
from cases.workloads import Case, Shape
from peers.common import Attend, Skip, import_peer, require, require_tensor_cores
from reporting.ratios import OURS
from runner.checking import Inputs, check_results
from runner.measure import Suite
from runner.timing import both

CONVOLUTION_WIDTH = 4
SHORT_WORKLOADS = ("tiny", "short", "instruct")
RULES = {"delta": "gated delta rule", "kda": "KDA", "mamba": "Mamba-2"}
SHAPE_OPTIONS = {"device", "dtype", "tokens", "heads", "key_heads", "head_size", "value_size"}


@dataclass(frozen=True)
class LinearShape(Shape):
    convolution: bool = False
    rule: str = "delta"

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.head_size + self.heads * self.value_size

    def __str__(self) -> str:
        if self.convolution:
            return f"convolution with SiLU, {self.dtype}, {self.tokens:,} tokens, {self.channels:,} channels"
        heads = f"{self.key_heads}/{self.heads} heads of {self.head_size}"
        values = f" (values {self.value_size})" * (self.value_size != self.head_size)
        return f"{RULES[self.rule]}, {self.dtype}, {self.tokens:,} tokens, {heads}{values}"


STANDARD_SHAPES = {
    "cuda": [LinearShape("cuda", "bfloat16", 16384, 32, 16, convolution=each) for each in (False, True)],
    "cpu": [
        LinearShape("cpu", dtype, 4096, 4, 2, convolution=each)
        for each in (False, True)
        for dtype in ("float32", "bfloat16")
    ],
}
# The layers of Kimi Linear and of Nemotron 3 Nano.
OTHER_SHAPES = {
    "kda": LinearShape("cuda", "bfloat16", 16384, 32, 32, rule="kda"),
    "mamba": LinearShape("cuda", "bfloat16", 16384, 64, 8, value_size=64, rule="mamba"),
}


@dataclass(frozen=True)
class LinearCase(Case):
    shape: LinearShape

    def flops(self) -> dict[str, float]:
        """Useful FLOPs: those of the recurrence token by token, in which the state is in two or three products."""
        shape = self.shape
        token = (
            CONVOLUTION_WIDTH * shape.channels
            if shape.convolution
            else (2 if shape.rule == "mamba" else 3) * shape.heads * shape.head_size * shape.value_size
        )
        return {"forward": 2 * token * shape.tokens, "both": 6 * token * shape.tokens}

    def least_bytes(self) -> dict[str, int]:
        """The forward moves the inputs and the output. The backward moves the inputs and the gradients of all."""
        shape = self.shape
        inputs, out = shape.channels, shape.channels if shape.convolution else shape.heads * shape.value_size
        column = shape.tokens * shape.torch_dtype.itemsize
        return {"forward": column * (inputs + out), "both": column * (3 * inputs + 2 * out)}


def adopt(case: Any) -> LinearCase:
    """A case whose shape is a `LinearShape`, with these operators' targets."""
    target = case.target and 1
    if target and case.shape in STANDARD_SHAPES[case.shape.device]:
        target = 4 if case.shape.device == "cpu" else 2 if case.workload in SHORT_WORKLOADS else 1.25
    return LinearCase(case.variant, case.workload, case.shape, case.lengths, target)


def random_inputs(shape: LinearShape) -> Inputs:
    """x, the weight and the bias; or unit queries and keys, values, and float32 log decays and betas."""
    draw = partial(torch.randn, device=shape.device)
    if shape.convolution:
        rows = [draw(shape.tokens, shape.channels), draw(shape.channels, CONVOLUTION_WIDTH) / 2, draw(shape.channels)]
        gates, grad = [], draw(shape.tokens, shape.channels)
    else:
        query, key = normalize(draw(2, shape.tokens, shape.key_heads, shape.head_size), dim=3)
        value, grad = draw(2, shape.tokens, shape.heads, shape.value_size)
        rows, gate = [query, key, value], draw(2, shape.tokens, shape.heads)
        logits = draw(shape.tokens, shape.heads, shape.head_size) if shape.rule == "kda" else gate[0]
        gates = [logsigmoid(logits) / 16] + [gate[1].sigmoid()] * (shape.rule != "mamba")
    leaves = [row.to(shape.torch_dtype, copy=True) for row in rows] + gates
    return Inputs([leaf.requires_grad_() for leaf in leaves], grad.to(shape.torch_dtype, copy=True))


def ours(case: LinearCase, inputs: Inputs) -> Attend:
    offsets = case.offsets.to(case.shape.device)
    if case.shape.convolution:
        return lambda x, weight, bias: packattn.varlen_conv1d(x, weight, offsets, bias, "silu")
    return lambda q, k, v, log_decay, *beta: packattn.varlen_linear_attention(q, k, v, log_decay, offsets, *beta)


def transformers_loop(case: LinearCase, inputs: Inputs) -> Attend:
    """The PyTorch functions of transformers' Qwen3.5, whatever kernels are installed, on each document."""
    require(case.shape.rule == "delta", "is set up for the gated delta rule only")
    model = import_peer("transformers.models.qwen3_5.modeling_qwen3_5", "transformers")
    convolution, rule = inspect.unwrap(model.causal_conv1d_fn), inspect.unwrap(model.torch_chunk_gated_delta_rule)
    lengths, group = list(case.lengths), case.shape.heads // case.shape.key_heads

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([convolution(rows.T[None], weight, bias, "silu")[0].T for rows in x.split(lengths)])

    def recur(query: Tensor, key: Tensor, *others: Tensor) -> Tensor:
        tensors = query.repeat_interleave(group, 1), key.repeat_interleave(group, 1), *others
        documents = zip(*(tensor[None].split(lengths, 1) for tensor in tensors), strict=True)
        return torch.cat([rule(*document)[0] for document in documents], 1).squeeze(0)

    return convolve if case.shape.convolution else recur


def one_row(function: Callable[..., Any], case: LinearCase) -> Attend:
    """A recurrence that takes a batch of one row, and returns a state too."""
    offsets = case.offsets.to(case.shape.device, torch.int64)
    return lambda *tensors: function(*(tensor[None] for tensor in tensors), cu_seqlens=offsets)[0].squeeze(0)


def fla(case: LinearCase, inputs: Inputs) -> Attend:
    """It keeps its chunk indices for as long as the offsets are the same tensor, so it waits for the GPU only once."""
    require_tensor_cores(case.shape)
    if case.shape.rule == "kda":
        return one_row(import_peer("fla.ops.kda", "fla-core").chunk_kda, case)
    if case.shape.rule == "mamba":
        # It takes a query and a key for each head.
        recur = one_row(import_peer("fla.ops.simple_gla", "fla-core").chunk_simple_gla, case)
        group = case.shape.heads // case.shape.key_heads
        return lambda q, k, *others: recur(q.repeat_interleave(group, 1), k.repeat_interleave(group, 1), *others)
    if not case.shape.convolution:
        return one_row(import_peer("fla.ops.gated_delta_rule", "fla-core").chunk_gated_delta_rule, case)
    try:
        function = import_peer("fla.modules.convolution", "fla-core").causal_conv1d
    except Skip:
        # Its place in 0.6.2.
        function = import_peer("fla.modules.causal_conv1d", "fla-core").causal_conv1d
    options = {"activation": "silu", "cu_seqlens": case.offsets.to(case.shape.device, torch.int64)}
    return lambda x, weight, bias: function(x[None], weight, bias, **options)[0].squeeze(0)


def flash_qla(case: LinearCase, inputs: Inputs) -> Attend:
    require_tensor_cores(case.shape)
    require(not case.shape.convolution, "has no convolution")
    require(case.shape.rule == "delta", "has only the gated delta rule")
    return one_row(import_peer("flash_qla", "flash-qla").chunk_gated_delta_rule, case)


def causal_conv1d(case: LinearCase, inputs: Inputs) -> Attend:
    require(case.shape.device == "cuda", "needs a GPU")
    require(case.shape.convolution, "has only a convolution")
    function = import_peer("causal_conv1d", "causal-conv1d").causal_conv1d_fn
    documents = torch.repeat_interleave(case.offsets.diff()).to(case.shape.device, torch.int32)[None]
    return lambda x, weight, bias: function(x.T[None], weight, bias, documents, activation="silu").squeeze(0).T


PEERS = {"transformers": transformers_loop, "fla": fla, "flash-qla": flash_qla, "causal-conv1d": causal_conv1d}


def expected_results(case: LinearCase, inputs: Inputs) -> list[Tensor]:
    """In float32: transformers' functions, or for the other rules packattn's own, which tests/linear checks."""
    wide = Inputs([leaf.detach().float().requires_grad_() for leaf in inputs.leaves], inputs.grad.float())
    return both((transformers_loop if case.shape.rule == "delta" else ours)(case, wide), wide)


def check(shape: LinearShape, results: list[Tensor], expected: list[Tensor]) -> float:
    names = ("x", "weight", "bias") if shape.convolution else ("query", "key", "value", "log_decay", "beta")
    gradients = (f"the gradient of {name}" for name in names[: len(expected) - 1])
    return check_results(shape, results, expected, ("the output", *gradients))


SUITE = Suite({OURS: ours, **PEERS}, random_inputs, expected_results, check)
