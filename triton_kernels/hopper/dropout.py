"""Dropout. No weight is negative, so a dropped one is *marked* by its sign, and the mask takes no registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.hopper.barriers import stage_of
from packattn.triton_kernels.hopper.memory import Buffers, KernelArguments
from packattn.triton_kernels.hopper.messages import Step
from packattn.triton_kernels.weights import key_bits, query_bits, survives


@gluon.jit
def hash_queries(args: KernelArguments, step: Step, rows: gl.tensor, C: gl.constexpr) -> gl.tensor:
    V: gl.constexpr = C.variant
    return query_bits(gl.load(args.seed), step.batch, step.head + rows % C.pack, step.begin + rows // C.pack, V)


@gluon.jit
def hash_keys(args: KernelArguments, tokens: gl.tensor) -> gl.tensor:
    return key_bits(gl.load(args.seed), tokens)


@gluon.jit
def mark_dropped(
    args: KernelArguments, buffers: Buffers, use: gl.tensor, weights: gl.tensor, row_bits: gl.tensor
) -> gl.tensor:
    """The loader has hashed the tile's columns. `row_bits` is None without dropout."""
    if row_bits is not None:
        column_bits = stage_of(buffers.column_bits, use).load(gl.SliceLayout(0, weights.type.layout))
        weights = gl.where(survives(row_bits[:, None], column_bits[None, :], args.dropout_threshold), weights, -weights)
    return weights


@gluon.jit
def kept(marked: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Marked weights in 16 bits, with zeros for the dropped ones. They still lack the gain."""
    if C.variant.dropout:
        PAIR: gl.constexpr = "f16x2" if marked.dtype == gl.float16 else "bf16x2"
        CODE: gl.constexpr = "{ .reg .b32 zero; mov.b32 zero, 0; max.NaN." + PAIR + " $0, $1, zero; }"
        marked = gl.inline_asm_elementwise(CODE, "=r,r", [marked], marked.dtype, False, 2)
    return marked


@gluon.jit
def gained(args: KernelArguments, values: gl.tensor) -> gl.tensor:
    return values if args.dropout_gain is None else values * args.dropout_gain
