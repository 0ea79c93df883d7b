"""Finds where documents start in a transformers batch, at fixed shapes and with no host sync.

Documents are held as `starts`: `[B, T]` booleans, true at the first token of each document but a row's first.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.compat.torch import is_plain_tensor
from packattn.core.checks import INDEX_DTYPES


class Marks(NamedTuple):
    """The model inputs that can mark documents. A token that any of them marks starts one."""

    position_ids: Tensor | None = None
    cu_seq_lens_q: Tensor | None = None
    cu_seq_lens_k: Tensor | None = None
    seq_idx: Tensor | None = None
    attention_mask: Tensor | None = None

    @staticmethod
    def among(inputs: Mapping[str, Any]) -> "Marks":
        values = [inputs.get(name) for name in Marks._fields]
        return Marks(*[value if isinstance(value, Tensor) else None for value in values])


def refuse(condition: Tensor, message: str, wait: bool = True) -> None:
    """Raise if any of `condition` is true. Under compile, and on a GPU unless `wait`, assert on the device."""
    if torch.compiler.is_compiling() or condition.is_meta:
        wait = False
    elif condition.is_cuda:
        wait = wait and not torch.cuda.is_current_stream_capturing()
    else:
        wait = True
    if not wait:
        # CUDA's assertion holds 255 characters.
        torch._assert_async(~condition.any(), f"packattn: {message}"[:254])
    elif condition.any():
        raise ValueError(f"packattn: {message}")


def unless_ones(attention_mask: Tensor | None) -> Tensor | None:
    """None for a 2-D mask that marks nothing, where looking is cheaper than searching it: on the CPU, untraced."""
    if attention_mask is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return attention_mask
    plain = attention_mask.is_cpu and attention_mask.dim() == 2 and is_plain_tensor(attention_mask)
    return None if plain and (attention_mask == 1).all() else attention_mask


def real_tokens(attention_mask: Tensor | None, tokens: int) -> Tensor | None:
    """Which of the last `tokens` tokens are not padding, where the mask says so."""
    if attention_mask is None:
        return None
    if attention_mask.dim() == 2 and attention_mask.shape[1] >= tokens:
        return attention_mask[:, -tokens:] != 0
    if is_square(attention_mask, tokens):
        return sees(attention_mask, 0)
    return None


def is_square(attention_mask: Tensor | None, tokens: int) -> bool:
    """Whether this is a 4-D mask over the model's own tokens, with no cache."""
    return attention_mask is not None and attention_mask.dim() == 4 and attention_mask.shape[3] == tokens


def visible(mask: Tensor) -> Tensor:
    """A boolean or additive mask as booleans. Additive masks hide with anything from -1e4 down."""
    return mask > -5e3 if mask.is_floating_point() else mask.bool()


def sees(mask: Tensor, offset: int) -> Tensor:
    """Whether each token sees the one `offset` after it, under a square 4-D mask."""
    return visible(mask.expand(-1, -1, mask.shape[3], -1).diagonal(offset, 2, 3)).any(1)


def find_starts(marks: Marks, real: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    """The starts that the marks give, or None if there is no mark to read."""
    tokens, found = shape[1], []
    real = None if real is None else real.to(device).expand(shape)
    positions, mask = marks.position_ids, marks.attention_mask
    if positions is not None and positions.shape[-1] == tokens:
        positions = positions.to(device)
        if positions.dim() == 3:
            # Multimodal positions stall and fall within an image, but only a document's first token is 0 on every axis.
            found.append((positions == 0).all(0) & previous_real(positions[0].expand(shape), real)[1])
        else:
            previous, follows = previous_real(positions.expand(shape), real)
            found.append((positions <= previous) & follows)
    if marks.seq_idx is not None:
        found.append(segment_starts(marks.seq_idx.to(device).expand(shape), real))
    if has_segment_ids(mask) and mask is not None and real is not None:
        found.append(segment_starts(mask[:, -tokens:].to(device).expand(shape), real))
    if marks.cu_seq_lens_q is not None:
        found.append(_offset_starts(marks.cu_seq_lens_q, marks.cu_seq_lens_k, shape, device))
    if len(found) < 2:
        return found[0] if found else None
    return torch.stack(found).any(0)


def has_segment_ids(attention_mask: Tensor | None) -> bool:
    """Whether the mask's dtype and shape let it number documents, as in (1, 1, 2, 2, 3, 0)."""
    return attention_mask is not None and attention_mask.dim() == 2 and attention_mask.dtype != torch.bool


def segment_starts(ids: Tensor, real: Tensor | None) -> Tensor:
    previous, follows = previous_real(ids, real)
    return (ids != previous) & follows


def previous_real(values: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The value at the last real token before each token, and which real tokens have one."""
    index = torch.arange(values.shape[1], device=values.device)
    if real is None:
        return values.roll(1, 1), (index > 0).expand(values.shape)
    before = torch.where(real, index, -1).cummax(1).values.roll(1, 1)
    return values.gather(1, before.clamp(min=0)), real & (before >= 0) & (index > 0)


def _offset_starts(offsets: Tensor, key_offsets: Tensor | None, shape: tuple[int, int], device: torch.device) -> Tensor:
    """`cu_seq_lens_q` counts through the rows, and may repeat an offset or stop short of the end."""
    if offsets.dtype not in INDEX_DTYPES or offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(
            "packattn: cu_seq_lens_q must be [documents + 1] int32 or int64 offsets, "
            f"got {offsets.dtype} of shape {tuple(offsets.shape)}"
        )
    total = shape[0] * shape[1]
    wrong = (offsets != offsets.cummax(0).values) | (offsets > total) | (offsets[0] != 0)
    refuse(wrong, "cu_seq_lens_q must rise from 0 to at most batch size x length", wait=False)
    if key_offsets is not None and key_offsets is not offsets:
        message = "cu_seq_lens_k must equal cu_seq_lens_q. For packed cross attention, call packattn.varlen_attention"
        if key_offsets.shape != offsets.shape:
            raise ValueError(f"packattn: {message}")
        refuse(key_offsets.to(offsets.device) != offsets, message, wait=False)
    index = offsets.to(device, torch.int64, non_blocking=offsets.is_cpu).clamp(0, total)
    marked = torch.zeros(total + 1, dtype=torch.bool, device=device).index_fill(0, index, True)[:total].view(shape)
    return marked & (torch.arange(shape[1], device=device) > 0)


def document_begins(starts: Tensor) -> Tensor:
    """The index at which each token's document begins."""
    return (torch.arange(starts.shape[1], device=starts.device) * starts).cummax(1).values


def document_ends(starts: Tensor) -> Tensor:
    """The index just after each token's document."""
    tokens = starts.shape[1]
    return tokens - document_begins(pad(starts.flip(1), (1, -1))).flip(1)


def positions_within(starts: Tensor) -> Tensor:
    return torch.arange(starts.shape[1], device=starts.device) - document_begins(starts)


def same_document(starts: Tensor) -> Tensor:
    """The `[B, 1, T, T]` mask, for the cases that are dense already."""
    document = starts.cumsum(1)
    return (document[:, :, None] == document[:, None, :])[:, None]


def restrict(mask: Tensor, allowed: Tensor) -> Tensor:
    """A boolean or additive mask that also hides whatever `allowed` does."""
    if mask.is_floating_point():
        return torch.where(allowed, mask, torch.finfo(mask.dtype).min)
    return mask.bool() & allowed
