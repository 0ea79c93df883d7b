"""Launches linear attention's kernels, and gives them their scratch.

The forward is `survey`, `prepare` and `walk`. The backward keeps nothing from it, and is those and `gradients`.
"""

import functools
import importlib
from collections.abc import Iterator

import torch
from torch import Tensor
from triton import cdiv

from packattn.attention.arguments import strides
from packattn.linear.arguments import Recurrence, RecurrenceGradients, States
from packattn.linear.paths import most_forks
from packattn.triton_kernels.linear import norm
from packattn.triton_kernels.linear.arguments import Gradients, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import CHUNK_WORDS, COUNTERS, DOCUMENT_WORDS
from packattn.triton_kernels.linear.decays import STORED
from packattn.triton_kernels.linear.grids import item_programs, most_chunks, most_runs, most_walks, options
from packattn.triton_kernels.linear.survey import survey_kernel
from packattn.triton_kernels.linear.variant import Variant
from packattn.triton_kernels.tiles import View

# For each multiprocessor.
SURVEY_PROGRAMS = 32


def _view(tensor: Tensor) -> View:
    return View(tensor, *strides(tensor))


def _inputs(arguments: Recurrence, states: States | None) -> Inputs:
    segments, initial, carried = states or (None, None, None)
    return Inputs(
        query=_view(arguments.query),
        key=_view(arguments.key),
        value=_view(arguments.value),
        log_decay=arguments.log_decay,
        beta=arguments.beta,
        key_spans=arguments.keys,
        slots=arguments.slots,
        runs_before=arguments.chunks_before,
        runs=arguments.chunks,
        segments=segments,
        initial=initial,
        carried=carried,
        scale=arguments.output_scale,
    )


def _between(variant: Variant) -> torch.dtype:
    """The dtype of what one kernel leaves for the next."""
    return torch.bfloat16 if variant.narrow else torch.float32


def _rounds(inputs: Inputs, variant: Variant, backward: bool, room: int) -> Iterator[tuple[Scratch, Round]]:
    """Takes the heads in as few rounds as keep the scratch within `room` bytes."""
    batch, tokens = inputs.key_spans.shape[:2]
    rows, state = batch * tokens, variant.value_blocks * variant.columns * variant.key_block
    forks = most_forks(len(inputs.runs), rows, variant.states) if variant.branches else 0
    edges = len(inputs.carried) if variant.states else forks
    states = (edges + rows // variant.chunk) * backward
    layout = {
        "weights": (rows * variant.chunk, _between(variant)),
        "inverse": (
            rows * variant.chunk * variant.terms * variant.delta,
            torch.float32 if variant.exact else torch.bfloat16,
        ),
        "decays": (
            rows * variant.key_block if variant.by_channel else rows * STORED.value + variant.chunk,
            torch.float32,
        ),
        "decayed": (rows * 3 * variant.key_block * variant.by_channel, _between(variant)),
        "states": (states * state, _between(variant)),
        "grad_states": (states * state, _between(variant)),
        "forks": (forks * state, torch.float32),
        "grad_branches": (most_runs(inputs, variant) * state * backward, torch.float32),
    }
    team_bytes = variant.team * sum(size * kind.itemsize for size, kind in layout.values())
    teams = variant.heads // variant.team
    heads = variant.team * cdiv(teams, cdiv(teams, max(room // team_bytes, 1)))
    scratch = Scratch(
        **{name: inputs.slots.new_empty(heads * size, dtype=kind) for name, (size, kind) in layout.items()},
        counters=inputs.slots.new_empty(COUNTERS),
        chunks=inputs.slots.new_empty(CHUNK_WORDS.value * most_chunks(inputs, variant)),
        walks=inputs.slots.new_empty(DOCUMENT_WORDS.value * most_walks(inputs, variant)),
    )
    for first_head in range(0, variant.heads, heads):
        scratch.counters.zero_()
        yield scratch, Round(first_head, min(heads, variant.heads - first_head), tokens, edges)


def _run(inputs: Inputs, results: Results, gradients: Gradients | None, variant: Variant, room: int) -> None:
    # Gluon is imported only on a release of Triton that has been tested.
    kernels = importlib.import_module(f"{__package__}.{'tuned' if variant.tuned else 'portable'}.launch")
    for scratch, round in _rounds(inputs, variant, gradients is not None, room):
        programs = item_programs(inputs, round, variant, variant.surveyed_heads, SURVEY_PROGRAMS)
        survey_kernel.launch(programs, (inputs, scratch, results, gradients, *round, variant), options(2))
        kernels.run(inputs, scratch, results, gradients, round, variant)


def _room(arguments: Recurrence, variant: Variant) -> int:
    """Twice the inputs, the output and their gradients, less a sixteenth for the plan and for small copies."""
    room = 4 * (2 * arguments.key.nbytes + 2 * arguments.value.nbytes + arguments.log_decay.nbytes) * 15 // 16
    return room - 2 * arguments.key.nbytes * _takes_unit_copies(arguments, variant)


def _takes_unit_copies(arguments: Recurrence, variant: Variant) -> bool:
    return arguments.normalize and not variant.normalize


def _call_inputs(arguments: Recurrence, variant: Variant, states: States | None) -> Inputs:
    copies = _takes_unit_copies(arguments, variant)
    return _inputs(norm.normalized(arguments, variant) if copies else arguments, states)


def forward(arguments: Recurrence, variant: Variant, out: Tensor, states: States | None) -> None:
    _run(_call_inputs(arguments, variant, states), Results(out=_view(out)), None, variant, _room(arguments, variant))


def backward(
    arguments: Recurrence, variant: Variant, grad_out: Tensor, gradients: RecurrenceGradients, states: States | None
) -> None:
    # A gradient to which several programs contribute is written in float32 parts, and summed here.
    teams, key_parts = variant.group // variant.team, variant.key_parts
    decay_parts = 1 if variant.by_channel else key_parts
    counts = {"query": teams, "key": teams, "value": 1, "log_decay": decay_parts, "beta": key_parts}
    # So is one that a later kernel reads, if float16 would limit its range.
    normed, half = _takes_unit_copies(arguments, variant), variant.dtype == torch.float16
    widened = {"query": half and normed, "key": half and normed, "value": half and variant.delta}
    parts = {
        name: whole.new_empty(*whole.shape[:3], count, *whole.shape[3:], dtype=torch.float32)
        for name, count in counts.items()
        if (count > 1 or widened.get(name)) and (whole := getattr(gradients, name)) is not None
    }
    room = _room(arguments, variant) - sum(part.nbytes for part in parts.values())
    _differentiate(_call_inputs(arguments, variant, states), variant, grad_out, gradients._replace(**parts), room)
    # One at a time: the order of torch's own sum may depend on the number of tokens.
    sums = {name: functools.reduce(Tensor.add_, part.unbind(3)) for name, part in parts.items()}
    if normed:
        of_units = sums.pop("query", gradients.query), sums.pop("key", gradients.key)
        norm.differentiate(arguments, variant, of_units, gradients)
    for name, total in sums.items():
        getattr(gradients, name).copy_(total)


def _differentiate(
    inputs: Inputs, variant: Variant, grad_out: Tensor, gradients: RecurrenceGradients, room: int
) -> None:
    query, key, value = (each.flatten(2, -2) for each in (gradients.query, gradients.key, gradients.value))
    written = inputs.value
    if variant.delta:
        written = _view(torch.empty_like(value, dtype=_between(variant)))
        room -= written.data.nbytes
    results = Results(grad_out=_view(grad_out), written=written, grad_value=_view(value))
    _run(inputs, results, Gradients(_view(query), _view(key), gradients.log_decay, gradients.beta), variant, room)
