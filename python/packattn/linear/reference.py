"""The two ops in plain PyTorch, for float64 and for devices with no kernel. They wait for the device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packattn.linear.arguments import (
    NORM_EPSILON,
    Convolution,
    ConvolutionGradients,
    Recurrence,
    RecurrenceGradients,
    States,
)
from packattn.linear.paths import Links, find_links

# The backward keeps the states of this many tokens at once.
CHUNK_TOKENS = 32


def _previous(keys: Tensor) -> tuple[Tensor, Tensor]:
    """With the batch as one row: the real tokens, and for every token the one before it on its path, or -1."""
    links = find_links(keys)
    batch, tokens, _ = keys.shape
    previous, starts = Links(*links.unbind(1)).previous[:, :-1], torch.arange(batch, device=keys.device) * tokens
    real = (keys[..., 0] < keys[..., 1]).flatten().nonzero()[:, 0]
    return real, torch.where(previous < 0, -1, previous + starts[:, None]).flatten()


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _fill(result: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """Write some tokens' rows of a contiguous `[B, T, ...]` tensor, and zeros in the others."""
    result.zero_().flatten(0, 1)[tokens] = rows.to(result.dtype)


# The convolution


def _taps(arguments: Convolution) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The real tokens, the `[tokens, W]` that they read, those tokens' `[tokens, W, C]` rows, and their totals."""
    real, previous = _previous(arguments.keys)
    # Token -1 is a row of zeros, which is its own predecessor.
    previous, x = torch.cat([previous, previous.new_full((1,), -1)]), _widen(arguments.x).flatten(0, 1)
    steps = [real]
    for _ in range((arguments.weight.shape[1] - 1) * arguments.dilation):
        steps.append(previous[steps[-1]])
    sources = torch.stack(steps[:: -arguments.dilation], 1)
    rows = torch.cat([x, x.new_zeros(1, x.shape[1])])[sources]
    total = sum((rows * arguments.weight.T).unbind(1), 0 if arguments.bias is None else arguments.bias)
    return real, sources, rows, torch.as_tensor(total)


def convolve(arguments: Convolution, out: Tensor, gradients: ConvolutionGradients | None) -> None:
    real, sources, rows, total = _taps(arguments)
    if gradients is None:
        _fill(out, real, total * total.sigmoid() if arguments.silu else total)
        return
    upstream = _widen(out).flatten(0, 1)[real]
    if arguments.silu:
        upstream = upstream * total.sigmoid() * (1 + total * (-total).sigmoid())
    grad_x = upstream.new_zeros(arguments.keys[..., 0].numel() + 1, upstream.shape[1])
    grad_x.index_put_((sources,), upstream[:, None] * arguments.weight.T, accumulate=True)
    _fill(gradients.x, real, grad_x[real])
    gradients.taps[:-1], gradients.taps[-1] = (upstream[:, None] * rows).sum(0), upstream.sum(0)


# Linear attention


class _Rows(NamedTuple):
    """A recurrence's tensors or their gradients, by token and head, shaped to broadcast with a `[K, V]` state."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor


def _norm_factors(rows: Tensor) -> Tensor:
    return (rows.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def _keys(tensor: Tensor, normalize: bool) -> Tensor:
    rows = _widen(tensor).flatten(0, 1)
    return rows * _norm_factors(rows) if normalize else rows


def _through_norm(tensor: Tensor, grad_units: Tensor, real: Tensor) -> Tensor:
    rows, grad = _widen(tensor).flatten(0, 1)[real], grad_units[real]
    units = rows * (factors := _norm_factors(rows))
    return grad_units.index_put_((real,), (grad - units * (units * grad).sum(-1, keepdim=True)) * factors)


def _rows(arguments: Recurrence) -> _Rows:
    value = _widen(arguments.value).flatten(0, 1)
    tokens, heads, _ = value.shape
    query, key = (
        _keys(part, arguments.normalize).repeat_interleave(heads // part.shape[2], 1)
        for part in (arguments.query, arguments.key)
    )
    log_decay = arguments.log_decay.to(value.dtype).reshape(tokens, heads, -1, 1)
    beta = value.new_ones(tokens, heads) if arguments.beta is None else arguments.beta.to(value.dtype).flatten(0, 1)
    return _Rows(
        query[..., None] * arguments.output_scale, key[..., None], value[:, :, None], log_decay, beta[..., None, None]
    )


class _Chunk(NamedTuple):
    parent: int
    """The token that it continues, which ends an earlier chunk, or -1."""
    tokens: list[int]
    segment: int


def _chunks(real: Tensor, previous: Tensor, states: States | None) -> list[_Chunk]:
    segments = torch.zeros_like(real) if states is None else states.segments[real]
    steps = list(zip(real.tolist(), previous[real].tolist(), segments.tolist(), strict=True))
    ends = {parent for token, parent, _ in steps if parent != token - 1}
    chunks: list[_Chunk] = []
    for token, parent, segment in steps:
        if parent < 0 or parent in ends or len(chunks[-1].tokens) == CHUNK_TOKENS or segment != chunks[-1].segment:
            chunks.append(_Chunk(parent, [], segment))
        chunks[-1].tokens.append(token)
    return chunks


def _steps(rows: _Rows, delta: bool, state: Tensor, tokens: list[int]) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Each token, the decayed state that it meets, its value less what that state holds, and the state after it."""
    for token in tokens:
        decayed = state * rows.log_decay[token].exp()
        residual = rows.value[token] - (rows.key[token] * decayed).sum(1, keepdim=True) if delta else rows.value[token]
        state = decayed + rows.key[token] * (rows.beta[token] * residual)
        yield token, decayed, residual, state


def _walk(
    rows: _Rows, delta: bool, chunks: list[_Chunk], initial: Tensor | None, out: Tensor, final: Tensor | None
) -> list[Tensor]:
    """Write the output and each segment's last state, and return the state that each chunk starts from."""
    left, entering = {-1: rows.key.new_zeros(rows.key.shape[1:3] + out.shape[-1:])}, []
    for parent, tokens, segment in chunks:
        entering.append(left[parent] if parent >= 0 or initial is None else initial[segment])
        for token, _, _, state in _steps(rows, delta, entering[-1], tokens):
            out[token] = (rows.query[token] * state).sum(1)
        left[token] = state
        if final is not None:
            final[segment] = state
    return entering


def recur(arguments: Recurrence, out: Tensor, gradients: RecurrenceGradients | None, states: States | None) -> None:
    real, previous = _previous(arguments.keys)
    rows, delta, chunks = _rows(arguments), arguments.beta is not None, _chunks(real, previous, states)
    initial, carried = (None, None) if states is None else (states.initial, states.carried)
    if gradients is None:
        _walk(rows, delta, chunks, initial, out.zero_().flatten(0, 1), carried)
        return
    upstream, grads = _widen(out).flatten(0, 1), _Rows._make(map(torch.zeros_like, rows))
    entering = _walk(rows, delta, chunks, initial, torch.empty_like(upstream), None)
    grad_states: dict[int, Tensor | float] = {}
    for parent, tokens, segment in reversed(chunks):
        grad_state = grad_states.pop(tokens[-1], 0.0)
        if carried is not None:
            # Only a segment's last chunk finds anything there.
            grad_state = carried[segment] + grad_state
            carried[segment] = 0
        for token, decayed, residual, state in reversed(list(_steps(rows, delta, entering.pop(), tokens))):
            grads.query[token] = arguments.output_scale * (state * upstream[token, :, None]).sum(2, keepdim=True)
            grad_state = rows.query[token] * upstream[token, :, None] + grad_state
            grad_written = (rows.key[token] * grad_state).sum(1, keepdim=True)
            grads.key[token] = (grad_state * rows.beta[token] * residual).sum(2, keepdim=True)
            grads.value[token] = rows.beta[token] * grad_written
            if delta:
                grads.beta[token] = (grad_written * residual).sum(2, keepdim=True)
                grads.key[token] -= (decayed * grads.value[token]).sum(2, keepdim=True)
                grad_state = grad_state - rows.key[token] * grads.value[token]
            grads.log_decay[token] = (grad_state * decayed).sum_to_size(rows.log_decay.shape[1:])
            grad_state = grad_state * rows.log_decay[token].exp()
        if parent >= 0:
            grad_states[parent] = grad_state + grad_states.get(parent, 0.0)
        elif carried is not None:
            carried[segment] = grad_state

    by_group = [grad[..., 0].unflatten(1, (arguments.key.shape[2], -1)).sum(2) for grad in (grads.query, grads.key)]
    if arguments.normalize:
        by_group = [_through_norm(*pair, real) for pair in zip(arguments[:2], by_group, strict=True)]
    for result, grad in zip(gradients, (*by_group, grads.value, grads.log_decay, grads.beta), strict=True):
        if result is not None:
            result.copy_(grad.view(result.shape))
