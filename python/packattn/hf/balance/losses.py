"""Whether a trainer's update stays the same when its rows change their micro-batches."""

import sys
from typing import Any

from transformers import Trainer

from packattn.hf.models.profile import profile_of

TRL = {"sft": "SFTTrainer", "dpo": "DPOTrainer", "reward": "RewardTrainer"}
OWN_STEPS = ("compute_loss", "_compute_loss", "training_step", "get_batch_samples")
# Each of these is a mean over the pairs of a term that depends on one pair alone.
BY_PAIR = """
    apo_down apo_zero bco_pair discopop exo_pair hinge ipo nca_pair robust sigmoid sigmoid_norm sppo_hard udpo
"""
CAUSES = {
    "KTOTrainer": "KTO estimates its divergence from the other rows of a micro-batch",
    "SentenceTransformerTrainer": "its losses take the other rows of a micro-batch as negatives",
    "GRPOTrainer": "its rows are sampled, and have no lengths beforehand. See group_by_prompt",
    "RLOOTrainer": "its rows are sampled, and have no lengths beforehand. See group_by_prompt",
}


def kind_of(trainer: Any) -> tuple[str, type]:
    """The nearest class that is known, and its name here. This imports nothing."""
    for kind, name in TRL.items():
        if isinstance(trainer, cls := getattr(sys.modules.get(f"trl.trainer.{kind}_trainer"), name, ())):
            return kind, cls  # type: ignore[return-value]
    return "plain", Trainer


def why_update_changes(trainer: Any, model: Any) -> str | None:
    """`model` is the transformers model within the trainer's."""
    (kind, known), profile = kind_of(trainer), profile_of(model)
    if cause := next((CAUSES[base.__name__] for base in type(trainer).__mro__ if base.__name__ in CAUSES), None):
        return cause
    for name in OWN_STEPS:
        if getattr(getattr(trainer, name, None), "__func__", None) is not getattr(known, name, None):
            return f"it has a {name} of its own, which may compare the rows of a micro-batch"
    if kind == "dpo":
        others = sorted(set(trainer.loss_types) - set(BY_PAIR.split()))
        return f'loss_type="{others[0]}" depends on which pairs share a micro-batch' if others else None
    if kind != "reward" and trainer.compute_loss_func is not None:
        return "its compute_loss_func may compare the rows of a micro-batch"
    if kind == "reward" or type(model).__name__.endswith(("ForSequenceClassification", "ForMultipleChoice")):
        return None
    if not profile.shifts_labels or not trainer.model_accepts_loss_kwargs:
        return f"{profile.name}'s loss is a mean over the tokens of one micro-batch"
    if not trainer.args.average_tokens_across_devices:
        return "its loss is a mean over the tokens of one rank. Set average_tokens_across_devices=True"
    return None


def has_router_loss(trainer: Any, model: Any) -> bool:
    config = model.config.get_text_config()
    return bool(getattr(trainer, "aux_loss_enabled", getattr(config, "output_router_logits", False)))
