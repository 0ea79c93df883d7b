"""The records in which linear attention's kernels take their tensors.

Each one that holds a `View` ends with `last`, which is None. Triton makes a stride of 1 a constant, and release 3.6
loses the constants of an inner tuple unless one of the outer tuple's own comes after them.
"""

from typing import Any, NamedTuple

import triton.language as tl

from packattn.triton_kernels.tiles import View


class Inputs(NamedTuple):
    query: View
    key: View
    value: View
    log_decay: Any
    """Contiguous, as `beta` and the gradients of both are."""
    beta: Any
    key_spans: Any
    slots: Any
    runs_before: Any
    runs: Any
    segments: Any
    """This field and the next two are the call's `States`, if it has any."""
    initial: Any
    carried: Any
    scale: Any
    last: None = None


class Results(NamedTuple):
    """The tensors shaped like the values. The forward has only the first, and the backward only the others."""

    out: View | None = None
    grad_out: View | None = None
    written: View | None = None
    """`E`, which without the delta rule is the values."""
    grad_value: View | None = None
    last: None = None


class Gradients(NamedTuple):
    query: View
    """With one head for each team, as `key` has."""
    key: View
    log_decay: Any
    """`[B, T, H, key parts]` unless it is by channel. `beta` always is."""
    beta: Any
    last: None = None


class Scratch(NamedTuple):
    """What one kernel leaves for the next. Its heads are those of one round."""

    weights: Any
    """`[B, heads, T, chunk]`: a row of its chunk's `P` for each token."""
    inverse: Any
    """`[B, heads, terms, T, chunk]`: the same for `T`, as the terms of a fine product."""
    decays: Any
    """`[B, heads, kinds, T]`, which decays.py names. By channel it is `[B, heads, T, key block]`, and has `whole` in
    each chunk's first row."""
    decayed: Any
    """`[B, heads, 3, T, key block]`, for a decay by channel: the queries and keys of `Decayed`."""
    states: Any
    """`[states, heads, value blocks, columns, key block]`: the transposed states between chunks."""
    grad_states: Any
    forks: Any
    """The same in float32, for the states at which a tree branches."""
    grad_branches: Any
    """The same, for what each run passes back to the fork that it continues."""
    counters: Any
    """Zeros at first. chunks.py names them, and describes the next two."""
    walks: Any
    """The documents that must be walked: trees that branch, and then the longest. The trees' leaves follow."""
    chunks: Any
    """Every chunk, in no fixed order."""


class Round(NamedTuple):
    first_head: tl.tensor
    """With `heads`, those that one launch takes."""
    heads: tl.tensor
    tokens: tl.tensor
    """The length of a batch row."""
    edges: tl.tensor
    """How many of the scratch's states lie at the ends of runs. Those inside runs follow them."""
