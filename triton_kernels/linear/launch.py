"""Launches linear attention's kernels.

The forward is `prepare` and `walk`. The backward keeps nothing from it, and is `prepare`, `walk` and `gradients`.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from packattn.attention.arguments import strides
from packattn.linear.arguments import Recurrence, RecurrenceGradients
from packattn.linear.paths import CHUNK_TOKENS, most_forks
from packattn.plan import SLOT_TOKENS
from packattn.triton_kernels.linear.gradients import Gradients, gradients_kernel
from packattn.triton_kernels.linear.prepare import prepare_kernel
from packattn.triton_kernels.linear.tiles import CHUNKS_IN_SLOT, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.variant import COLUMNS, Launch, Variant
from packattn.triton_kernels.linear.walk import walk_kernel
from packattn.triton_kernels.plan.slots import grid_size
from packattn.triton_kernels.tiles import View

MOST_GRID_ROWS = 65535


def _options(launch: Launch) -> dict[str, Any]:
    return {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": False}


def _view(tensor: Tensor) -> View:
    return View(tensor, *strides(tensor))


def _inputs(arguments: Recurrence) -> Inputs:
    return Inputs(
        query=_view(arguments.query),
        key=_view(arguments.key),
        value=_view(arguments.value),
        log_decay=arguments.log_decay,
        beta=arguments.beta,
        key_spans=arguments.keys,
        slots=arguments.slots,
        chunks_before=arguments.chunks_before,
        chunks=arguments.chunks,
        scale=arguments.output_scale,
    )


def _rounds(arguments: Recurrence, variant: Variant, backward: bool, room: int) -> Iterator[tuple[Scratch, Round]]:
    """Takes the heads in as few rounds as keep the scratch within `room` bytes."""
    rows = arguments.value.shape[0] * arguments.value.shape[1]
    forks = most_forks(arguments.chunks, rows)
    dtype, state = arguments.value.dtype, variant.value_blocks * COLUMNS * variant.key_block
    states = (rows // CHUNK_TOKENS + forks) * backward
    layout = Scratch(
        weights=(rows * CHUNK_TOKENS, dtype),
        inverse=(rows * CHUNK_TOKENS * variant.delta, torch.float32),
        states=(states * state, dtype),
        grad_states=(states * state, dtype),
        forks=(forks * state, torch.float32),
        grad_forks=(forks * state * backward, torch.float32),
    )
    team_bytes = variant.team * sum(size * kind.itemsize for size, kind in layout)
    teams = variant.heads // variant.team
    heads = variant.team * cdiv(teams, cdiv(teams, max(room // team_bytes, 1)))
    scratch = Scratch._make(arguments.value.new_empty(heads * size, dtype=kind) for size, kind in layout)
    for first_head in range(0, variant.heads, heads):
        scratch.grad_forks.zero_()
        yield scratch, Round(first_head, min(heads, variant.heads - first_head), arguments.value.shape[1])


def _prepare_and_walk(inputs: Inputs, scratch: Scratch, results: Results, round: Round, variant: Variant) -> None:
    batch, tokens = inputs.key_spans.shape[:2]
    arguments = inputs, scratch, results, *round, variant
    prepare_kernel.launch(_items(inputs, round, variant), arguments, _options(variant.tuning.prepare))
    # The slots of long documents come first, and each gets a row of the grid to itself.
    walks = round.heads * variant.value_blocks * (2 if results.out is None else 1)
    grid = walks, min(cdiv(2 * batch * tokens, SLOT_TOKENS), MOST_GRID_ROWS)
    walk_kernel.launch(grid, arguments, _options(variant.tuning.walk))


def _items(inputs: Inputs, round: Round, variant: Variant) -> int:
    return grid_size(inputs.slots, round.heads // variant.team * CHUNKS_IN_SLOT.value)


def _room(arguments: Recurrence) -> int:
    """Twice the inputs, the output and their gradients, less a sixteenth for the plan and for small copies."""
    return 4 * (2 * arguments.key.nbytes + 2 * arguments.value.nbytes + arguments.log_decay.nbytes) * 15 // 16


def forward(arguments: Recurrence, variant: Variant, out: Tensor) -> None:
    inputs = _inputs(arguments)
    for scratch, round in _rounds(arguments, variant, False, _room(arguments)):
        _prepare_and_walk(inputs, scratch, Results(out=_view(out)), round, variant)


def backward(arguments: Recurrence, variant: Variant, grad_out: Tensor, gradients: RecurrenceGradients) -> None:
    # A gradient to which several programs contribute is written in float32 parts, and summed here.
    teams, key_parts = variant.group // variant.team, variant.key_parts
    counts = {"query": teams, "key": teams, "log_decay": 1 if variant.by_channel else key_parts, "beta": key_parts}
    parts = {
        name: whole.new_empty(*whole.shape[:3], count, *whole.shape[3:], dtype=torch.float32)
        for name, count in counts.items()
        if count > 1 and (whole := getattr(gradients, name)) is not None
    }
    room = _room(arguments) - sum(part.nbytes for part in parts.values())
    _differentiate(arguments, variant, grad_out, gradients._replace(**parts), room)
    for name, part in parts.items():
        # One at a time: the order of torch's own sum may depend on the number of tokens.
        getattr(gradients, name).copy_(functools.reduce(Tensor.add_, part.unbind(3)))


def _differentiate(
    arguments: Recurrence, variant: Variant, grad_out: Tensor, gradients: RecurrenceGradients, room: int
) -> None:
    inputs, written = _inputs(arguments), torch.empty_like(gradients.value) if variant.delta else arguments.value
    results = Results(grad_out=_view(grad_out), written=_view(written), grad_value=_view(gradients.value))
    query, key = (_view(each.flatten(2, -2)) for each in (gradients.query, gradients.key))
    others = Gradients(query, key, gradients.log_decay, gradients.beta)
    for scratch, round in _rounds(arguments, variant, True, room - written.nbytes * variant.delta):
        _prepare_and_walk(inputs, scratch, results, round, variant)
        gradients_kernel.launch(
            (_items(inputs, round, variant), variant.key_parts),
            (inputs, scratch, results, others, *round, variant),
            _options(variant.tuning.gradients),
        )
