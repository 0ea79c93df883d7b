"""The two ops in plain PyTorch, for float64 and for devices with no kernel. They wait for the device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from packattn.linear.arguments import Convolution, ConvolutionGradients, Recurrence, RecurrenceGradients
from packattn.linear.paths import CHUNK_TOKENS, Links, find_links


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


def _rows(arguments: Recurrence) -> _Rows:
    value = _widen(arguments.value).flatten(0, 1)
    tokens, heads, _ = value.shape
    query, key = (
        _widen(part).flatten(0, 1).repeat_interleave(heads // part.shape[2], 1)
        for part in (arguments.query, arguments.key)
    )
    log_decay = arguments.log_decay.to(value.dtype).reshape(tokens, heads, -1, 1)
    beta = value.new_ones(tokens, heads) if arguments.beta is None else arguments.beta.to(value.dtype).flatten(0, 1)
    return _Rows(
        query[..., None] * arguments.output_scale, key[..., None], value[:, :, None], log_decay, beta[..., None, None]
    )


def _chunks(real: Tensor, previous: Tensor) -> list[tuple[int, list[int]]]:
    """Runs of tokens, each with the token that it continues, which ends an earlier run."""
    steps = list(zip(real.tolist(), previous[real].tolist(), strict=True))
    ends = {parent for token, parent in steps if parent != token - 1}
    chunks: list[tuple[int, list[int]]] = []
    for token, parent in steps:
        if parent < 0 or parent in ends or len(chunks[-1][1]) == CHUNK_TOKENS:
            chunks.append((parent, []))
        chunks[-1][1].append(token)
    return chunks


def _steps(rows: _Rows, delta: bool, state: Tensor, tokens: list[int]) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Each token, the decayed state that it meets, its value less what that state holds, and the state after it."""
    for token in tokens:
        decayed = state * rows.log_decay[token].exp()
        residual = rows.value[token] - (rows.key[token] * decayed).sum(1, keepdim=True) if delta else rows.value[token]
        state = decayed + rows.key[token] * (rows.beta[token] * residual)
        yield token, decayed, residual, state


def _walk(rows: _Rows, delta: bool, chunks: list[tuple[int, list[int]]], out: Tensor) -> dict[int, Tensor]:
    """Write the output, and return the states that chunks start from, by the token that leaves them."""
    states = dict.fromkeys((parent for parent, _ in chunks), rows.key.new_zeros(rows.key.shape[1:3] + out.shape[-1:]))
    for parent, tokens in chunks:
        for token, _, _, state in _steps(rows, delta, states[parent], tokens):
            out[token] = (rows.query[token] * state).sum(1)
        if token in states:
            states[token] = state
    return states


def recur(arguments: Recurrence, out: Tensor, gradients: RecurrenceGradients | None) -> None:
    rows, delta, chunks = _rows(arguments), arguments.beta is not None, _chunks(*_previous(arguments.keys))
    if gradients is None:
        _walk(rows, delta, chunks, out.zero_().flatten(0, 1))
        return
    upstream = _widen(out).flatten(0, 1)
    states, grads = _walk(rows, delta, chunks, torch.empty_like(upstream)), _Rows._make(map(torch.zeros_like, rows))
    grad_states: dict[int, Tensor | float] = {}
    for parent, tokens in reversed(chunks):
        grad_state = grad_states.pop(tokens[-1], 0.0)
        for token, decayed, residual, state in reversed(list(_steps(rows, delta, states[parent], tokens))):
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
        grad_states[parent] = grad_state + grad_states.get(parent, 0.0)

    by_group = (grad.unflatten(1, (arguments.key.shape[2], -1)).sum(2) for grad in (grads.query, grads.key))
    for result, grad in zip(gradients, (*by_group, grads.value, grads.log_decay, grads.beta), strict=True):
        if result is not None:
            result.copy_(grad.view(result.shape))
