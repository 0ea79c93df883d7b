"""What a model has learned decides how it packs, but a call that is run again must be packed as it was at first.

Checkpointing runs a call again within the backward. A cached loss, such as sentence-transformers', runs it without
gradients and then with them, for the same dropout. Both restore the random generators, whose state so names the call.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packattn.compat.torch import is_in_backward
from packattn.hf.auto.noise import generator_states
from packattn.hf.models.layers import Layers
from packattn.hf.state import State

REMEMBERED = 4096


class Learned(NamedTuple):
    padding_is_read: bool | None
    is_quiet: bool
    """Whether the code that the user has vouched for draws no noise."""


def recall(state: State, layers: Layers, tokens: Tensor) -> Learned:
    learned = Learned(state.padding_is_read, not layers.vouched or layers.vouched in state.quiet)
    if state.group is not None:  # Its ranks must decide alike, and the addresses of their tensors differ.
        return learned
    # Calls that draw nothing have one state. Their tokens tell them apart, unless those are made anew as well.
    loose = hash((tokens.shape, *(each.numpy().tobytes() for each in generator_states(tokens.device))))
    exact = hash((loose, tokens.data_ptr()))
    before, had_gradients = state.calls.get(exact) or state.calls.get(loose) or (learned, True)
    is_noisy = bool(layers.noise) or not learned.is_quiet
    is_repeat = torch.is_grad_enabled() and (exact in state.calls or not had_gradients)
    if is_in_backward() or (is_noisy and is_repeat):
        return before
    for key in (loose, exact):
        state.calls.pop(key, None)
        state.calls[key] = learned, torch.is_grad_enabled()
    while len(state.calls) > REMEMBERED:
        state.calls.popitem(last=False)
    return learned
