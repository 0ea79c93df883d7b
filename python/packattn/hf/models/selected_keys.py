"""Models whose queries each select some keys, such as DeepSeek-V3.2.

In a document that is within the budget, a query selects every earlier key. So packattn's mask stands in for the
selection, the indexer is skipped, and nothing is `T x T`. A longer one needs the default backend.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from transformers.masking_utils import create_causal_mask

from packattn.compat.transformers import backend
from packattn.hf import AUTO
from packattn.hf.masks.planned import PackattnMask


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
        if mask is not None:
            return mask
        # For any name but SDPA's it builds eager attention's mask, and `packattn_auto` may stand for either.
        dense = build(*args, **kwargs)
        return dense == 0 if backend(args[0] if args else kwargs["config"]) == AUTO else dense

    create_compression_mask.packattn_reroutes = True  # type: ignore[attr-defined]
    names.update(create_compression_mask=create_compression_mask)
    names.update(build_attention_mask_from_topk=build_attention_mask_from_topk)


def _mask_among(*arguments: Any) -> PackattnMask | None:
    masks = [each for each in arguments if isinstance(each, PackattnMask)]
    return masks[0] if len(masks) > 0 else None


def _index(indexer: Any, /, *args: Any, **kwargs: Any) -> Tensor | PackattnMask:
    mask = _mask_among(*args, *kwargs.values())
    return type(indexer).forward(indexer, *args, **kwargs) if mask is None else mask
