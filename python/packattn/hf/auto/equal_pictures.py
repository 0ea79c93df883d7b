"""Has a vision tower encode each distinct picture once, and copies its results to the others."""

from typing import Any, NamedTuple

import torch
from numpy import ndarray
from torch import Tensor, nn

from packattn.compat.torch import is_abstract, is_exported_or_transformed
from packattn.hf.auto import decide
from packattn.hf.auto.inputs import fingerprints
from packattn.hf.batch.call import Call
from packattn.hf.batch.marks import MARKS, PASSING_THROUGH
from packattn.hf.models import families, towers
from packattn.hf.models.layers import walk
from packattn.prefixes.copies import take_rows

# Beside those that act on each token alone, the layers of torch's that act on each picture alone.
LAYERS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.AvgPool2d, nn.Unfold, nn.MultiheadAttention),
    nn.modules.linear.NonDynamicallyQuantizableLinear,
)


class EqualPictures(NamedTuple):
    ranks: list[int]
    """For each picture, which of the distinct ones it is."""
    shares: dict[str | None, list[int]]
    """How an output divides among the distinct pictures: by its name, or else as the pixels do."""
    is_flat: bool
    """Whether the patches of all pictures lie along one dimension."""

    def distinct(self) -> int:
        return len(self.shares[None])


def narrow(call: Call, outer: Call | None) -> tuple[dict[str, Any], EqualPictures] | None:
    """The tower's inputs with one picture of each kind, if nothing could tell. This waits once for a GPU."""
    if not call.signature.shipped or call.profile.has_parts or not families.is_tower(call.profile.config):
        return None
    given, name = call.given, call.signature.positional[0]
    if not isinstance(pixels := given.get(name), Tensor) or pixels.dim() < 2 or not _may_share(call, outer, pixels):
        return None
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor) and key != name}
    sizes = {key: value for key, value in tensors.items() if key in call.signature.declared}
    grid = next((key for key in towers.GRIDS if key in sizes), None)
    count = len(pixels if grid is None else sizes[grid])
    if count < 2 or any(value.shape[:1] != (count,) for value in sizes.values()) or pixels.numel() == 0:
        return None
    if any(key not in sizes and (key not in PASSING_THROUGH or key in MARKS) for key in tensors):
        return None
    # Sizes may come as lists. And on transformers 5.17, MiniMax-M3's pictures attend to each other.
    has_lists = any(isinstance(given.get(key), list | tuple | ndarray) for key in call.signature.declared)
    if has_lists or (grid is not None and not towers.takes_offsets(call.profile.config)):
        return None
    dim = 0 if grid is None else towers.GRIDS[grid] or int(len(pixels) == 1)
    columns: dict[Any, Tensor] = {None: torch.ones(count) if grid is None else sizes[grid].prod(1)}
    columns |= towers.shares(call.profile.config, given)
    # A large picture is hashed a line at a time.
    lines = pixels.flatten(0, -2) if grid is None else pixels.movedim(dim, 0).flatten(1)
    parts = [fingerprints([lines[None]]), *(fingerprints([each.reshape(count, 1, -1)]) for each in sizes.values())]
    parts += columns.values()
    whole = torch.cat([part.flatten().to(parts[0], non_blocking=part.is_cpu) for part in parts]).cpu()
    prints, numbers = whole[: len(lines)], whole[len(lines) :].view(-1, count).tolist()
    shares = dict(zip(columns, numbers[len(sizes) :], strict=True))

    if min(shares[None]) < 1 or pixels.shape[dim] % sum(shares[None]):
        return None  # The tower says what is wrong.
    kinds: dict[Any, int] = {}
    keys = zip(
        (part.numpy().tobytes() for part in _divide(prints, 0, shares[None])), *numbers[: len(sizes)], strict=True
    )
    ranks = [kinds.setdefault(key, len(kinds)) for key in keys]
    firsts = sorted({rank: index for index, rank in reversed(list(enumerate(ranks)))}.values())
    inputs = given
    if len(firsts) < count:
        pictures = _divide(pixels, dim, shares[None])
        inputs = given | {key: torch.stack([value[index] for index in firsts]) for key, value in sizes.items()}
        inputs[name] = torch.cat([pictures[index] for index in firsts], dim)
    distinct = {key: [each[index] for index in firsts] for key, each in shares.items()}
    return inputs | {"return_dict": True}, EqualPictures(ranks, distinct, grid is not None)


def _may_share(call: Call, outer: Call | None, pixels: Tensor) -> bool:
    model, config = call.model, call.profile.config
    if is_abstract(pixels) or is_exported_or_transformed(pixels):
        return False
    if call.given.get("output_attentions", config.output_attentions):
        return False
    # LLaVA asks for the hidden states itself. A script that does may take their gradients.
    is_asked = decide.wants_hidden_states(call) and (outer is None or decide.wants_hidden_states(outer))
    if torch.is_grad_enabled() and (pixels.requires_grad or is_asked):
        return False
    layers = walk(model, model.children(), LAYERS)
    return not (layers.obstacle or layers.noise or layers.vouched)


def _divide(tensor: Tensor, dim: int, shares: list[int]) -> tuple[Tensor, ...]:
    return tensor.split([tensor.shape[dim] * share // sum(shares) for share in shares], dim)


def look_alike(output: Any, pictures: EqualPictures) -> list[Tensor]:
    """If the tower learns: whether two distinct pictures have one result, as under a new channel with zero weights."""
    hidden = output.get("last_hidden_state")
    if not isinstance(hidden, Tensor) or not hidden.requires_grad:
        return []
    prints = fingerprints([hidden.flatten(0, -2)[None]])[0]
    parts = _divide(prints, 0, pictures.shares.get("last_hidden_state", pictures.shares[None]))
    return [(torch.stack([part.sum() for part in parts]).sort().values.diff() == 0).any()]


def set_apart(output: Any) -> Any:
    """The first copy of a shared picture gets the gradient of all. So a script that asks for that must get an error."""

    def apart(value: Any) -> Any:
        if isinstance(value, dict):
            return type(value)(**{name: apart(each) for name, each in value.items()})
        if isinstance(value, tuple | list):
            return type(value)(map(apart, value))
        return value.view_as(value) if isinstance(value, Tensor) and value.requires_grad else value

    for name in list(output) if isinstance(output, dict) else ():
        if name.startswith(("image_", "video_", "audio_")):
            output[name] = apart(output[name])
    return output


def widen(output: Any, pictures: EqualPictures, model_type: str) -> Any:
    """A tower's named results for all the pictures. Each result of the distinct ones is let go once it is copied."""
    done: dict[int, Tensor] = {}

    def copy(name: str, value: Any, is_kept: bool = False) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in done:
            return done[id(value)]
        shares = pictures.shares.get(name, pictures.shares[None])
        # Some towers put a dimension of one before all the patches.
        dim = int(value.dim() == 3 and len(value) == 1 and (pictures.is_flat or name in pictures.shares))
        if any(value.shape[dim] * share % sum(shares) for share in shares):
            raise ValueError(f'packattn: this tower\'s {name} does not follow its pictures. Use "packattn" or "sdpa"')
        rows = _divide(torch.arange(value.shape[dim], device="cpu"), 0, shares)
        index = torch.cat([rows[rank] for rank in pictures.ranks])
        copied = take_rows(value.movedim(dim, 0), index.to(value.device, non_blocking=True)).movedim(0, dim)
        if is_kept:
            done[id(value)] = copied
        return copied

    if pictures.distinct() == len(pictures.ranks):
        return output
    singles = {name: value for name, value in output.items() if isinstance(value, Tensor)}
    for name, value in singles.items():
        output[name] = value if (model_type, name) in towers.OF_ALL_PICTURES else copy(name, value, True)
    for name in output.keys() - singles:
        kind, parts = type(output[name]), list(output[name])
        output[name] = ()
        for index in range(len(parts)):
            parts[index] = copy(name, parts[index])
        output[name] = kind(parts)
    return output
