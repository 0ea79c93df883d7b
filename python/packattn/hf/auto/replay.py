"""What a model has learned decides how it packs, but a call that is run again must be packed as it was at first.

Checkpointing runs a call again within the backward. A cached loss, such as sentence-transformers', runs it without
gradients and then with them, for the same dropout. Both restore the random generators, whose state so names the call.
"""

from typing import NamedTuple

import torch

from packattn.compat.torch import is_in_backward
from packattn.hf.auto.noise import generator_states
from packattn.hf.models.layers import Layers
from packattn.hf.state import State

REMEMBERED = 4096


class Learned(NamedTuple):
    padding_is_read: bool | None
    is_quiet: bool
    """Whether the code that the user has vouched for draws no noise."""


def recall(state: State, layers: Layers, shape: tuple[int, int], device: torch.device) -> Learned:
    learned = Learned(state.padding_is_read, not layers.vouched or layers.vouched in state.quiet)
    key = hash((shape, *(each.numpy().tobytes() for each in generator_states(device))))
    before, had_gradients = state.calls.pop(key, (learned, True))
    is_noisy = bool(layers.noise) or not before.is_quiet
    if is_in_backward() or (is_noisy and torch.is_grad_enabled() and not had_gradients):
        learned = before
    state.calls[key] = learned, torch.is_grad_enabled()
    if len(state.calls) > REMEMBERED:
        state.calls.popitem(last=False)
    return learned
