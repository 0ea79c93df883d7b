"""Checks of the two ops' arguments. They read shapes, dtypes and devices only, so they also run on fake tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from packattn.attention.arguments import LARGEST_FACTOR
from packattn.core.checks import DTYPES, INDEX_DTYPES, check_like, is_dtensor
from packattn.linear.arguments import Convolution, Recurrence, StatefulRecurrence
from packattn.plan import HEADER_ROWS, MAX_TOKENS
from packattn.plan.checks import check_plan

MAX_HEAD_SIZE = 256
MAX_WIDTH = 64
MAX_DILATION = 2**16
MAX_CHANNELS = 2**24
# Work items are numbered in 32 bits, and a slot makes at most four a head.
MAX_SLOT_HEADS = 2**28
# So are a tensor's rows: its batch times its tokens times its heads.
MAX_ROWS = 2**30


class ConvolutionOptions(NamedTuple):
    silu: bool


class ConvolutionSignature(NamedTuple):
    """All that the choice of a kernel rests on. It holds no length."""

    device: torch.device
    dtype: torch.dtype
    channels: int
    width: int
    dilation: int
    options: ConvolutionOptions


class RecurrenceOptions(NamedTuple):
    delta: bool
    """Whether there is a `beta`."""
    by_channel: bool
    branches: bool
    holes: bool
    normalize: bool
    states: bool = False


class RecurrenceSignature(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    options: RecurrenceOptions


def check_dimensions(name: str, tensor: Tensor, *dimensions: str) -> None:
    # torch's dispatcher lets None stand for any tensor.
    if tensor is None or tensor.ndim != len(dimensions):
        found = None if tensor is None else f"shape {tuple(tensor.shape)}"
        raise ValueError(f"packattn: {name} must be [{', '.join(dimensions)}], got {found}")


def check_dispatchable(**arguments: object) -> None:
    """Refuse what would fail in torch's dispatcher or its operators, before the op could name it."""
    for name, each in arguments.items():
        if each is None and name in ("x", "weight", "query", "key", "value", "log_decay"):
            raise ValueError(f"packattn: {name} must be a tensor, got None")
        if isinstance(each, Tensor) and is_dtensor(each):
            raise NotImplementedError(f"packattn: {name} is a DTensor, so pass its local heads or channels")
        if isinstance(each, Tensor) and each.layout != torch.strided:
            raise ValueError(f"packattn: {name} must be a strided tensor, got {each.layout}")


def _check_first(name: str, tensor: Tensor, *dimensions: str) -> tuple[list[int], int, int]:
    """Check the tensor that the others must match, and return its batch dimensions, its rows and its tokens."""
    batched = tensor is not None and tensor.ndim > len(dimensions) + 1
    check_dimensions(name, tensor, *(["batch"] if batched else []), "tokens", *dimensions)
    if tensor.dtype not in DTYPES:
        raise TypeError(f"packattn: {name} must be bfloat16, float16, float32 or float64, got {tensor.dtype}")
    *batch, tokens = tensor.shape[: -len(dimensions)]
    if tokens > MAX_TOKENS:
        raise ValueError(f"packattn: {name} has {tokens} tokens in a row, and the limit is {MAX_TOKENS}")
    return batch, batch[0] if batch else 1, tokens


def _or_float32(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    return (dtype,) if dtype == torch.float32 else (dtype, torch.float32)


def find_reach(width: int, dilation: int) -> int:
    """How far back a convolution looks, if its width and dilation are within the limits."""
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"packattn: weight's width must be from 1 to {MAX_WIDTH}, got {width}")
    if not 1 <= dilation <= MAX_DILATION:
        raise ValueError(f"packattn: dilation must be from 1 to {MAX_DILATION}, got {dilation}")
    return (width - 1) * dilation


def check_convolution(arguments: Convolution) -> ConvolutionSignature:
    x, weight, dilation = arguments.x, arguments.weight, arguments.dilation
    _, rows, tokens = _check_first("x", x, "channels")
    check_dimensions("weight", weight, "channels", "width")
    dtype, device, channels, width = x.dtype, x.device, x.shape[-1], weight.shape[1]
    check_like("weight", weight, (channels, width), _or_float32(dtype), device)
    if arguments.bias is not None:
        check_like("bias", arguments.bias, (channels,), _or_float32(dtype), device)
    if not 1 <= channels <= MAX_CHANNELS:
        raise ValueError(f"packattn: x must have from 1 to {MAX_CHANNELS} channels, got {channels}")
    find_reach(width, dilation)
    check_plan(arguments, rows, tokens, tokens, device)
    return ConvolutionSignature(device, dtype, channels, width, dilation, ConvolutionOptions(arguments.silu))


def check_recurrence(arguments: Recurrence) -> RecurrenceSignature:
    query, value, log_decay, scale = arguments.query, arguments.value, arguments.log_decay, arguments.scale
    batch, rows, tokens = _check_first("query", query, "key heads", "key size")
    check_dimensions("value", value, *(["batch"] if batch else []), "tokens", "heads", "value size")
    dtype, device = query.dtype, query.device
    (key_heads, key_size), (heads, value_size) = query.shape[-2:], value.shape[-2:]
    check_like("key", arguments.key, query.shape, (dtype,), device)
    check_like("value", value, (*batch, tokens, heads, value_size), (dtype,), device)
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"packattn: the {key_heads} heads of query and key must divide value's {heads} heads")
    for name, size in (("key", key_size), ("value", value_size)):
        if not 1 <= size <= MAX_HEAD_SIZE:
            raise ValueError(f"packattn: {name}'s head size must be from 1 to {MAX_HEAD_SIZE}, got {size}")
    if rows * tokens * heads > MAX_ROWS:
        raise ValueError(f"packattn: value is too large: batch x tokens x heads must not pass {MAX_ROWS}")

    by_channel = log_decay is not None and log_decay.ndim == value.ndim
    gate_shape, gate_dtypes = (*batch, tokens, heads), _or_float32(dtype)
    check_like("log_decay", log_decay, (*gate_shape, key_size) if by_channel else gate_shape, gate_dtypes, device)
    if arguments.beta is not None:
        check_like("beta", arguments.beta, gate_shape, gate_dtypes, device)
    if scale is not None and not abs(scale) <= LARGEST_FACTOR:
        raise ValueError(f"packattn: scale must be at most {LARGEST_FACTOR} in size, got {scale}")

    check_plan(arguments, rows, tokens, tokens, device)
    if (arguments.slots.shape[0] - HEADER_ROWS) * heads > MAX_SLOT_HEADS:
        raise ValueError(
            f"packattn: value is too large: (documents + tokens / 64) x heads must not pass {MAX_SLOT_HEADS}"
        )
    cuts = arguments.cuts
    delta = arguments.beta is not None
    options = RecurrenceOptions(delta, by_channel, cuts == "branches", cuts == "holes", arguments.normalize)
    return RecurrenceSignature(device, dtype, heads, key_heads, key_size, value_size, options)


def check_state(name: str, state: Tensor | None, arguments: StatefulRecurrence) -> None:
    if state is not None:
        check_like(name, state, arguments.state_shape, (arguments.state_dtype,), arguments.value.device)


def check_stateful_recurrence(arguments: StatefulRecurrence) -> RecurrenceSignature:
    check_dimensions("query", arguments.query, "tokens", "key heads", "key size")
    signature, offsets = check_recurrence(arguments.recurrence), arguments.offsets
    if signature.options.holes:
        raise ValueError("packattn: states need a plan with no holes")
    check_dimensions("offsets", offsets, "segments + 1")
    check_like("offsets", offsets, (max(offsets.shape[0], 1),), INDEX_DTYPES, signature.device)
    check_state("initial_state", arguments.initial_state, arguments)
    return signature._replace(options=signature.options._replace(states=True))
