"""A backbone's inputs that differ from token to token: which tokens have equal ones, and the inputs of a few."""

import functools
from typing import Any

import torch
from torch import Tensor

from packattn.hf.batch.call import Call
from packattn.hf.batch.marks import BOUNDARIES

# Those that are `[B, T, ...]`.
OF_EACH_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "per_layer_inputs", "visual_pos_masks")
# Qwen3-VL's: for each of its first layers, one entry for each token that `visual_pos_masks` marks.
OF_PICTURES = "deepstack_visual_embeds"
PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")
# Values that are widened at a time, to be hashed.
CHUNK = 2**24


class TokenInputs:
    def __init__(self, inputs: dict[str, Any], shape: tuple[int, int]) -> None:
        self.inputs, self.shape = inputs, shape
        tensors = {name: inputs[name] for name in OF_EACH_TOKEN if isinstance(inputs.get(name), Tensor)}
        self.by_name = {name: value.expand(*shape, *value.shape[2:]) for name, value in tensors.items()}
        self.first = next(iter(self.by_name.values()))
        self.layers = list(inputs.get(OF_PICTURES) or ()) if "visual_pos_masks" in tensors else []

    @functools.cached_property
    def marked(self) -> Tensor:
        return self.by_name["visual_pos_masks"].flatten().bool()

    def misses_pictures(self) -> Tensor:
        """Whether a layer has more or fewer entries than there are tokens to add them to."""
        return torch.stack([self.marked.sum() != len(layer) for layer in self.layers]).any()

    def fingerprints(self, *more: Tensor) -> Tensor:
        every = torch.arange(self.shape[0] * self.shape[1], device=self.first.device).view(self.shape)
        layers = [self._by_token(fingerprints([layer[None]]).T, every) for layer in self.layers]
        return fingerprints([*self.by_name.values(), *layers, *more])

    def take(self, sources: Tensor) -> dict[str, Any]:
        """All the inputs, for a batch of these `[rows, tokens]` of the flattened one."""
        inputs = {name: value for name, value in self.inputs.items() if name not in BOUNDARIES}
        inputs |= {name: take(value, sources) for name, value in self.by_name.items()}
        if self.layers:
            # Every token gets an entry, of zeros outside the pictures, so that the host need not count them.
            inputs[OF_PICTURES] = [self._by_token(layer, sources).flatten(0, 1) for layer in self.layers]
            inputs["visual_pos_masks"] = torch.ones_like(inputs["visual_pos_masks"])
        return inputs

    def _by_token(self, entries: Tensor, sources: Tensor) -> Tensor:
        ranks = (self.marked.cumsum(0) * self.marked).clamp(max=len(entries)).to(entries.device)
        return take(torch.nn.functional.pad(entries, (0, 0, 1, 0))[None], take(ranks[None], sources))


def take(tensor: Tensor, sources: Tensor) -> Tensor:
    """`[B, T, ...]` becomes `[*sources.shape, ...]`."""
    return tensor.flatten(0, 1).index_select(0, sources.flatten().to(tensor.device)).unflatten(0, sources.shape)


def pictures_look_alike(call: Call) -> Tensor | None:
    """Whether a tower that learns may give two pictures one embedding, as it does while its projector is zero.

    Equal tokens may then come from different pictures, each of which needs its own gradient.
    """
    embeddings, outer = call.inputs.get("inputs_embeds"), call.chain()[1:]
    if not outer or embeddings is None or not embeddings.requires_grad or not torch.is_grad_enabled():
        return None
    marks = {getattr(each.profile.config, name, None) for each in outer for name in PLACEHOLDERS}
    if not (placeholders := [mark for mark in marks if isinstance(mark, int)]):
        return None
    ids = next((each.given["input_ids"] for each in outer if each.given.get("input_ids") is not None), None)
    if ids is None:
        return torch.ones((), dtype=torch.bool)
    repeats = (embeddings[:, 1:] == embeddings[:, :-1]).all(2).to(ids.device)
    # Some put a token of their own after each line of a picture, so not all of it need repeat.
    pairs = [(ids[:, 1:] == mark) & (ids[:, :-1] == mark) for mark in placeholders]
    flags = [(each & repeats).sum() * 4 > each.sum() for each in pairs]
    return torch.stack([*flags, *(flag.to(ids.device) for each in outer for flag in each.notes.alike)]).any()


def fingerprints(inputs: list[Tensor]) -> Tensor:
    """`[B, T]` int64, equal where all of these `[B, T, ...]` inputs have the same bits.

    Each is a sum of the token's 16-bit words, times random odd weights. Two tokens that differ in one word never agree,
    and otherwise their chance of it is at most 2^-47.
    """
    shape, device = inputs[0].shape[:2], inputs[0].device
    total = torch.zeros(shape.numel(), dtype=torch.int64, device=device)
    for number, tensor in enumerate(inputs):
        tensor = tensor.detach() if tensor.is_floating_point() else tensor.long()
        words = tensor.to(device).contiguous().view(-1).view(torch.int16).view(shape.numel(), -1)
        weights, step = _weights(number, words.shape[1], device), max(CHUNK // words.shape[1], 1)
        for sums, part in zip(total.split(step), words.split(step), strict=True):
            sums += (part * weights).sum(1)
    return total.view(shape)


@functools.cache
def _weights(seed: int, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        weights = torch.empty(count, dtype=torch.int64, device="cpu")
        weights.random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
        return (weights | 1).to(device, non_blocking=True)
