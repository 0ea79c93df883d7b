"""Reads the mask that transformers describes to a mask function, as one interval of keys for each query."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from packattn.hf.batch.documents import document_begins, document_ends
from packattn.hf.masks.planned import Geometry, PackattnMask, Spans
from packattn.hf.models.families import has_cross_attention
from packattn.hf.reason import refuse


def read_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    config: PreTrainedConfig | None = None,
    overlay_window: int | None = None,
    **options: Any,
) -> PackattnMask:
    """Turn the arguments of a transformers mask function into spans, without building `[Tq, Tk]`.

    An overlay could be anything, and is built in full unless it is known to be blocks within `overlay_window`.
    """
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"packattn: attention_mask must be 2-D or 4-D, got shape {tuple(attention_mask.shape)}")
    # Only the bidirectional mask builders pass this keyword.
    causal = "allow_is_bidirectional_skip" not in options
    cross = not causal and (q_length != kv_length or has_cross_attention(config))
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    index = torch.arange(q_length, device=device)
    own = index + (q_offset - kv_offset)
    dense = None
    if use_vmap and causal and overlay_window is not None:
        first, last = _probe(mask_function, batch_size, own, kv_offset, kv_length, causal, None)
        first = torch.maximum(first, own - overlay_window + 1)
        _check_ends(mask_function, first, last, own, kv_offset, kv_length)
    elif use_vmap:
        first, last = own.new_zeros(batch_size, q_length), own.new_full((batch_size, q_length), kv_length)
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        dense = sdpa_mask(
            *sizes, mask_function, attention_mask, allow_is_causal_skip=False, use_vmap=True, device=device
        )
    elif mask_function is causal_mask_function and local_size is None:
        first, last = own.new_zeros(batch_size, q_length), (own + 1).expand(batch_size, -1)
    elif mask_function is bidirectional_mask_function and local_size is None:
        first, last = own.new_zeros(batch_size, q_length), own.new_full((batch_size, q_length), kv_length)
    else:
        window = None if chunked else local_size
        first, last = _probe(mask_function, batch_size, own, kv_offset, kv_length, causal, window)

    has_cache = not cross and (isinstance(q_offset, Tensor) or q_offset != 0)
    begin, until = own.new_full((batch_size, 1), -kv_offset), None
    cached = own[:1] - begin if has_cache else None
    if attention_mask is not None:
        # It starts at the row's first token, and stops short of a static cache's unwritten tail.
        real = pad(attention_mask, (0, max(kv_offset + kv_length - attention_mask.shape[1], 0))).expand(batch_size, -1)
        until = real[:, kv_offset : kv_offset + kv_length] * q_length
        seen = real.cumsum(1)
        begin = begin + (seen == 0).sum(1, keepdim=True)
        if has_cache:
            cached = pad(seen, (1, 0))[:, own[:1] + kv_offset]
    selects = hasattr(config, "index_topk") or hasattr(config, "indexer_budget")
    geometry = Geometry(kv_length, kv_offset, cross, local_size if chunked else None, selects)
    return PackattnMask(Spans(first, last, until, own, begin, cached, dense), geometry)


def _probe(
    mask_function: Callable[..., Any],
    batch: int,
    own: Tensor,
    key_offset: int,
    key_tokens: int,
    causal: bool,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """Each query's interval, from whether neighbouring tokens see each other.

    Apart from its window, transformers' own mask is made of runs: documents, and blocks that see both ways.
    """
    tokens = own.shape[0]
    rows, token = torch.arange(batch, device=own.device)[:, None], (own + key_offset)[None]
    # The first token stands in for its own neighbour, which keeps every index within the closure's tensors.
    before, later = torch.maximum(token - 1, token[:, :1]), token > token[:, :1]
    head = rows.new_zeros(())
    opens_run = ~mask_function(rows, head, token, before).expand(batch, tokens) & later
    opens_block = ~mask_function(rows, head, before, token).expand(batch, tokens) & later

    run, block_end = document_begins(opens_run), document_ends(opens_block)
    first, last = (run + own[0]) * (run > 0), block_end + own[0]
    if not causal:
        last = last.masked_fill(block_end == tokens, key_tokens)
    if window is None:
        return first, last
    if causal:
        # A block is added to the window, and may reach past it.
        return torch.maximum(first, torch.minimum(own - window + 1, document_begins(opens_block) + own[0])), last
    return torch.maximum(first, own - window), torch.minimum(last, own + window + 1)


def _check_ends(
    mask_function: Callable[..., Any], first: Tensor, last: Tensor, own: Tensor, key_offset: int, key_tokens: int
) -> None:
    """Each query must see the ends of its interval, and neither key beyond them."""
    keys = torch.stack([first - 1, first, last - 1, last]).clamp(0, key_tokens - 1)
    rows = torch.arange(len(first), device=own.device)[:, None]
    seen = mask_function(rows, rows.new_zeros(()), own + key_offset, keys + key_offset)
    refuse(seen != ((first <= keys) & (keys < last)), 'this model has an unknown overlay on its mask. Use "sdpa"')
