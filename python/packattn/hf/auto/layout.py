"""Places the tokens of a padded batch in one row. `survey` is the one place where `packattn_auto` waits for a GPU."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.hf.documents import document_lengths
from packattn.hf.log_probs import take_rows
from packattn.hf.merge_prefixes import merge
from packattn.hf.tree_mask import AdmittedTree


class Layout(NamedTuple):
    """`N` tokens in one row, and the way back to `[B, T]`."""

    shape: tuple[int, int]
    sources: Tensor
    """`[N]`: the token of the flattened batch that each place of the row holds."""
    places: Tensor
    """`[B * T]`: each token's place in the row, or `N` if it is left out."""
    starts: Tensor | None
    """`[1, N]`: where the documents start, unless they form a tree."""
    tree: AdmittedTree | None

    def gather(self, tensor: Tensor) -> Tensor:
        """`[B, T, ...]` becomes `[1, N, ...]`."""
        return tensor.flatten(0, 1).index_select(0, self.sources.to(tensor.device))[None]

    def spread(self, rows: Tensor) -> Tensor:
        """`[N, ...]` becomes `[B * T, ...]`, with zeros for the tokens that were left out."""
        table = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
        return take_rows(table, self.places.to(rows.device), constant=len(rows))


class Survey(NamedTuple):
    """What has been brought to the host."""

    kept: Tensor
    real: Tensor
    starts: Tensor
    fingerprints: Tensor | None
    flags: dict[str, bool]


def survey(kept: Tensor, real: Tensor, starts: Tensor, fingerprints: Tensor | None, flags: dict[str, Tensor]) -> Survey:
    """Copy these `[B, T]` tensors and single flags to the host in one piece."""
    states = torch.add(kept.long(), real, alpha=2).add_(starts, alpha=4)
    parts = [states, *([] if fingerprints is None else [fingerprints]), *flags.values()]
    joined = torch.cat([part.flatten().to(states) for part in parts]).cpu()
    states, *rest = joined.split([part.numel() for part in parts])
    states, prints = states.view(kept.shape), None if fingerprints is None else rest.pop(0)
    return Survey(
        states & 1 > 0, states & 2 > 0, states & 4 > 0, prints, dict(zip(flags, map(bool, rest), strict=True))
    )


def lay_out(found: Survey, share: bool, device: torch.device) -> Layout:
    """Each document follows the last, or with `share` they form a tree in which each common prefix appears once."""
    kept, shape = found.kept.flatten().nonzero()[:, 0], (found.kept.shape[0], found.kept.shape[1])
    lengths = document_lengths(found.starts, found.kept)
    position = torch.arange(len(kept), device="cpu") - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)

    def send(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    if share:
        assert found.fingerprints is not None
        texts = found.fingerprints[kept].split(lengths.tolist())
        forest = merge([array("q", text.numpy().tobytes()) for text in texts])
        _, offsets, parents, shifts, counts = (torch.frombuffer(part, dtype=torch.int64) for part in forest)
        index, size = position + shifts.repeat_interleave(counts), len(forest.tokens)
        sources = kept.new_empty(size).scatter_reduce_(0, index, kept, "amin", include_self=False)
        depths = kept.new_empty(size).scatter_(0, index, position)
        # An empty root is added, since the compiler would make a graph of its own for a single segment.
        offsets, parents = pad(offsets, (0, 1), value=size).int(), pad(parents, (0, 1), value=-1).int()
        starts, tree = None, AdmittedTree(send(offsets), send(parents), send(depths[None]))
    else:
        index, size, sources = torch.arange(len(kept), device="cpu"), len(kept), kept
        starts, tree = send(((position == 0) & (index > 0))[None]), None
    places = kept.new_full((found.kept.numel(),), size).index_copy_(0, kept, index)
    return Layout(shape, send(sources), send(places), starts, tree)
