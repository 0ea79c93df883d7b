"""Keeps the noise of a packed row what it would have been on the padded rows."""

import math
from typing import Any

import torch
from torch import Tensor

from packattn.compat.torch import hide_from_dynamo
from packattn.hf.models.layers import Layers
from packattn.hf.state import State


class Noise:
    """Entered around a backbone's forward. `ratio` is the length of its row, over that of the rows given."""

    def __init__(self, layers: Layers, state: State, device: torch.device, ratio: float) -> None:
        self.layers, self.state, self.device, self.ratio = layers, state, device, ratio

    @hide_from_dynamo
    def __enter__(self) -> None:
        if self.layers.neftune is not None:
            # NEFTune divides its noise by the root of a row's length.
            self.alpha = self.layers.neftune.neftune_noise_alpha
            self.layers.neftune.neftune_noise_alpha = self.alpha * math.sqrt(self.ratio)
        if self.layers.vouched:
            self.before = generator_states(self.device)

    @hide_from_dynamo
    def __exit__(self, error: Any, *_: Any) -> None:
        if self.layers.neftune is not None:
            self.layers.neftune.neftune_noise_alpha = self.alpha
        # The user's word says nothing of noise. Code that leaves torch's generators as they were has drawn none.
        if self.layers.vouched and error is None:
            is_quiet = all(map(torch.equal, self.before, generator_states(self.device)))
            (self.state.quiet.add if is_quiet else self.state.quiet.discard)(self.layers.vouched)


def generator_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
