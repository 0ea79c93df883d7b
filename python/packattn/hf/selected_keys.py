"""Models whose queries each select some keys, such as DeepSeek-V3.2.

In a document that is within the budget, a query selects every earlier key. So packattn's mask stands in for the
selection, the indexer is skipped, and nothing is `T x T`. A longer document is refused.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_causal_mask

from packattn.hf.batch import Batch
from packattn.hf.documents import count_within, refuse
from packattn.hf.mask import PackattnMask
from packattn.hf.tree_mask import TreeMask

SELECTING = (
    *("deepseek_v32", "glm_moe_dsa", "axk2", "dots3_note_text", "hy_v4"),
    *("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"),
)


def selects_keys(config: Any) -> bool:
    return config.model_type in SELECTING


def budget(config: Any) -> int:
    return getattr(config, "indexer_budget", None) or config.index_topk


def check_budget(config: Any, batch: Batch, device: torch.device, wait: bool) -> None:
    """Masked tokens are no keys, and take none of the budget."""
    if batch.form == "rows" and batch.shape[1] <= budget(config):
        return
    if isinstance(batch.mask, TreeMask):
        earlier = batch.mask.positions
    else:
        ones = torch.ones(batch.shape, dtype=torch.bool, device=device)
        starts = ~ones if batch.starts is None or batch.form != "rows" else batch.starts
        earlier = count_within(starts, ones if batch.real is None else batch.real)
    refuse(
        earlier >= budget(config),
        f"{config.model_type} selects {budget(config)} keys for each query, and packattn cannot select within a "
        'longer document. Shorten it, or use attn_implementation="sdpa" and pad the batch',
        wait,
    )


def install(model: Any, module: ModuleType, is_dense: Callable[[Any], bool]) -> None:
    """`is_dense(config)` says whether the running call is of that configuration, and may skip the selection."""
    for indexer in model.modules():
        if type(indexer).__name__.endswith("Indexer") and "forward" not in vars(indexer):
            indexer.forward = functools.partial(_index, indexer)
    names = vars(module)
    if "create_compression_mask" not in names or hasattr(names["create_compression_mask"], "packattn_reroutes"):
        return
    create, build = names["create_compression_mask"], names["build_attention_mask_from_topk"]

    def create_compression_mask(*args: Any, **kwargs: Any) -> Any:
        if args or not is_dense(kwargs["config"]):
            return create(*args, **kwargs)
        return create_causal_mask(kwargs["config"], kwargs["inputs_embeds"], kwargs["attention_mask"], None)

    def build_attention_mask_from_topk(*args: Any, **kwargs: Any) -> Any:
        mask = _mask_among(*args, *kwargs.values())
        return build(*args, **kwargs) if mask is None else mask

    create_compression_mask.packattn_reroutes = True  # type: ignore[attr-defined]
    names.update(create_compression_mask=create_compression_mask)
    names.update(build_attention_mask_from_topk=build_attention_mask_from_topk)


def _mask_among(*arguments: Any) -> PackattnMask | None:
    masks = [each for each in arguments if isinstance(each, PackattnMask)]
    return masks[0] if len(masks) > 0 else None


def _index(indexer: Any, /, *args: Any, **kwargs: Any) -> Tensor | PackattnMask:
    mask = _mask_among(*args, *kwargs.values())
    return type(indexer).forward(indexer, *args, **kwargs) if mask is None else mask
