"""Dropout. No factor of `dS` is negative, so a dropped weight's is *marked* by its sign, and the mask takes no room."""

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
def drop_weights(
    args: KernelArguments, buffers: Buffers, use: gl.tensor, weights: gl.tensor, factors: gl.tensor, row_bits: gl.tensor
) -> gl.tuple:
    """Clear the dropped 16-bit weights, and mark their factors. The loader has hashed the tile's columns."""
    column_bits = stage_of(buffers.column_bits, use).load(gl.SliceLayout(0, weights.type.layout))
    dropped = gl.where(survives(row_bits[:, None], column_bits[None, :], args.dropout_threshold), 0, -1)
    # In assembly, so that they stay two to a register.
    CODE: gl.constexpr = """{
        .reg .b32 mask, rest;
        prmt.b32 mask, $4, $5, 0x5410;
        not.b32 rest, mask;
        and.b32 $0, $2, rest;
        and.b32 mask, mask, 0x80008000;
        or.b32 $1, $3, mask;
    }"""
    return gl.inline_asm_elementwise(
        CODE, "=&r,=r,r,r,r,r", [weights, factors, dropped], (weights.dtype, weights.dtype), False, 2
    )


@gluon.jit
def gained(args: KernelArguments, values: gl.tensor) -> gl.tensor:
    return values if args.dropout_gain is None else values * args.dropout_gain
