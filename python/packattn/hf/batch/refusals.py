"""What a model would get wrong in a packed row however attention is masked, and so must refuse."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn.hf.batch.marks import Batch, holds_segments
from packattn.hf.models import families
from packattn.hf.models.profile import Profile, why_adapter_counts_rows
from packattn.hf.models.signature import Signature
from packattn.hf.reason import UNPACK, Reason, refuse


class Refusal(NamedTuple):
    condition: Tensor
    reason: Reason


def make(refusals: list[Refusal]) -> None:
    for condition, reason in refusals:
        refuse(condition, reason.text())


def of_model(model: Any, profile: Profile, starts: Tensor) -> list[Refusal]:
    """Those of every model that packed tokens pass through."""
    reasons = [why_adapter_counts_rows(model), families.why_never_packed(profile.config)]
    if model.packattn_stands_in:
        reasons.append(Reason(model.packattn_stands_in, UNPACK))
    if profile.one_result_a_row:
        remedy = "Run its base model and call packattn.pool_documents, or pad the batch"
        reasons.append(Reason(f"{profile.name} gives one result a row, not one a packed document", remedy))
    return [Refusal(starts, reason) for reason in reasons if reason is not None]


def of_rope(config: Any, starts: Tensor, positions: Tensor | None) -> list[Refusal]:
    return [
        Refusal(
            starts & (starts.shape[1] > limit if positions is None else (positions >= limit).any().to(starts.device)),
            Reason(
                f"{config.model_type}'s {kind} rotary embedding follows the longest document in the batch, which "
                "would change the others",
                "Run each document that is longer than the model's original context in its own batch",
            ),
        )
        for kind, limit in families.rope_limits(config)
    ]


def of_backbone(
    profile: Profile, signature: Signature, inputs: Mapping[str, Any], batch: Batch, routed: bool = False
) -> list[Refusal]:
    """Those of the innermost model, which embeds the tokens and their positions."""
    name, config, first, starts = profile.name, profile.config, profile.first_position, batch.starts
    assert starts is not None
    positions = None if batch.positions is None else batch.positions.to(starts.device)
    found = of_rope(config, starts, positions)
    if families.is_hybrid(config) and not routed:
        cause = "has convolution or recurrent layers, which would carry one packed document into the next"
        remedy = "They can be packed with the model's own forward, and no cache or 4-D mask"
        found.append(Refusal(starts, Reason(f"{config.model_type} {cause}", remedy)))
    takes_positions = "position_ids" in signature.declared
    if not takes_positions and not routed and not hasattr(config, "relative_attention_num_buckets"):
        cause = f"{name} takes no position_ids, so it cannot restart them for each packed document"
        found.append(Refusal(starts, Reason(cause, UNPACK)))
    elif positions is None and takes_positions and not batch.is_dense():
        cause = "pass position_ids with a mask of segment ids: see packattn.position_ids_from_mask"
        found.append(Refusal(starts, Reason(cause)))
    elif positions is not None and first:
        cause = f"{name}'s positions start at {first}, so those of each packed document must too"
        remedy = f"Use DataCollatorWithFlattening(position_ids_start={first})"
        found.append(Refusal(starts & (positions < first), Reason(cause, remedy)))
    if getattr(config, "token_dropout", False) and inputs.get("input_ids") is not None:
        has_masks = (inputs["input_ids"] == config.mask_token_id).any(1, keepdim=True)
        cause = f"{name}'s token_dropout rescales a whole row by its share of mask tokens"
        found.append(Refusal(starts & has_masks, Reason(cause, UNPACK)))
    return found


def check_applied(name: str, starts: Tensor, applied: Tensor | None) -> None:
    """After a forward: every document must have reached a mask."""
    if starts is not applied:
        refuse(
            starts if applied is None else starts & ~applied.to(starts.device),
            f"{name} did not ask packattn to mask its packed documents, so they would mix. {UNPACK}",
        )


def check_no_segments(mask: Any, cause: str) -> None:
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.dtype != torch.bool and mask.numel():
        refuse(holds_segments(mask), f"{cause}. {UNPACK}")
