"""Whether a row's loss depends on how far its collator pads it, and so on the rows beside it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from packattn.hf.balance.costs import Costs, same_draws
from packattn.hf.batch.documents import IGNORED_LABEL


def why_padding_counts(loader: Any, costs: Costs) -> str | None:
    """Collates the shortest row beside itself, and beside the longest. Every rank finds the same."""
    shortest, longest = (costs.longest.index(pick(costs.longest)) for pick in (min, max))
    batches = []
    for other in (shortest, longest):
        with same_draws():
            batches.append(loader.collate_fn([loader.dataset[shortest], loader.dataset[other]]))
    if not all(isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor) for batch in batches):
        return "its collator gives no input_ids"
    (narrow, wide), shape = batches, batches[1]["input_ids"].shape
    width = narrow["input_ids"].shape[-1]
    if shape[0] == 1 or shape[-1] <= width:  # It joins the rows, or pads them all alike.
        return None
    mask, labels = (wide.get(name) for name in ("attention_mask", "labels"))
    has_labels = isinstance(labels, Tensor) and labels.shape == shape
    if isinstance(mask, Tensor) and mask.shape == shape:
        if mask[0, ..., width:].any():
            return 'its collator pads on the left, by as much as the other rows need. Set padding_side="right"'
    elif not has_labels:
        return "its collator pads without a 2-D attention_mask"
    if has_labels and (wide["labels"][0, ..., width:] != IGNORED_LABEL).any():
        return f"its collator gives labels to the padding, or pads on the left. Pad on the right, with {IGNORED_LABEL}"
    return None
