"""`balance`: every rank of a `Trainer` gets the same work."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from packattn.hf import AUTO
from packattn.hf.state import wrapped_models


def balance(trainer: Any, split: int = 1) -> None:
    """Deal each optimizer step's rows to the ranks and micro-batches by the work that they cost once packed.

    Each step trains on the rows that it would have had, and gives the same update up to rounding. Every rank makes
    the call, before `train`. With one process it only checks that it could.

    Args:
        trainer: A `Trainer`, or TRL's SFT, DPO or reward trainer, whose model has `"packattn_auto"`.
        split: Groups of so many neighbouring ranks run each of their micro-batches together, split along its tokens.
    """
    from transformers import Trainer

    from packattn.hf.balance import losses, splitting
    from packattn.hf.models.profile import chosen_backend

    if not isinstance(trainer, Trainer):
        found = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(f"packattn: trainer must be an instance of transformers' Trainer, got {found}")
    if "packattn_split" in vars(trainer):
        if split != vars(trainer)["packattn_split"]:
            raise ValueError(
                f"packattn: this trainer is balanced already, with split={vars(trainer)['packattn_split']}"
            )
        return
    model = next((each for each in wrapped_models(trainer.model) if chosen_backend(each) == AUTO), None)  # type: ignore[arg-type]
    if model is None:
        raise ValueError(f'packattn: balance needs a model that was loaded with attn_implementation="{AUTO}"')
    _refuse_change(trainer, losses.why_update_changes(trainer, model))
    _check_split(trainer, split)
    if trainer.train_dataset is None:
        raise ValueError("packattn: balance needs a trainer that has a train_dataset")
    if isinstance(trainer.train_dataset, IterableDataset) or not hasattr(trainer.train_dataset, "__len__"):
        raise ValueError(
            "packattn: balance needs the length of each row beforehand, so train_dataset cannot be a stream"
        )
    if losses.has_router_loss(trainer, model):
        warnings.warn(
            "packattn: the router's loss is computed within each micro-batch. balance changes which rows share one, "
            "and so changes that loss, though each optimizer step keeps its rows",
            stacklevel=2,
        )
    if split > 1:
        splitting.split_steps(trainer, split)
    dealt = functools.partial(_dealt_loader, trainer, model, split, trainer.get_train_dataloader)
    vars(trainer).update(get_train_dataloader=dealt, packattn_split=split)


def _refuse_change(trainer: Any, cause: str | None) -> None:
    if cause:
        raise ValueError(f"packattn: balance would change the update of this {type(trainer).__name__}: {cause}")


def _check_split(trainer: Any, split: Any) -> None:
    ranks = trainer.accelerator.num_processes
    if not isinstance(split, int) or isinstance(split, bool) or split < 1 or ranks % split:
        raise ValueError(f"packattn: split must be a whole number that divides the {ranks} ranks, got {split!r}")
    has_other_groups = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    if split > 1 and (trainer.is_deepspeed_enabled or has_other_groups):
        raise ValueError("packattn: split works under DDP and FSDP2, without tensor, context or sequence parallelism")
    if split > 1 and trainer.args.ddp_static_graph:
        raise ValueError("packattn: split accumulates gradients, which DDP cannot do with ddp_static_graph=True")


def _dealt_loader(trainer: Any, model: Any, split: int, make: Callable[[], Any]) -> Any:
    from accelerate.data_loader import BatchSamplerShard

    from packattn.hf.balance.costs import has_ignored_labels, quadratic_scale, read_costs
    from packattn.hf.balance.losses import classifies
    from packattn.hf.balance.padding import why_padding_counts
    from packattn.hf.balance.sampler import DealtShard

    loader, args = make(), trainer.args
    shard: Any = getattr(loader, "batch_sampler", None)
    is_alone, is_dispatched = trainer.accelerator.num_processes == 1, bool(trainer.accelerator.dispatch_batches)
    is_sharded = is_alone or type(shard) is BatchSamplerShard
    if not is_sharded or is_dispatched or args.train_sampling_strategy == "batch_rebalance":
        raise ValueError(
            "packattn: balance deals the rows of accelerate's own sampler. Leave out dispatch_batches, "
            'train_sampling_strategy="batch_rebalance" and any data loader that accelerate has not prepared'
        )
    scale = quadratic_scale(model.config.get_text_config())
    costs = read_costs(loader.dataset, scale, getattr(args, "max_length", None), _shares_prefixes(trainer, model))
    if args.per_device_train_batch_size > 1:
        _refuse_change(trainer, why_padding_counts(loader, costs))
        if classifies(trainer, model) and has_ignored_labels(loader.dataset):
            _refuse_change(trainer, "some rows have the label -100, and its loss is a mean over the others of a batch")
    if not is_alone:
        shard.costs, shard.accumulation, shard.__class__ = costs, args.gradient_accumulation_steps, DealtShard
    return loader


def _shares_prefixes(trainer: Any, model: Any) -> bool:
    """An encoder shares none, and nor does a model with noise."""
    from torch.nn import Dropout

    has_dropout = any(isinstance(module, Dropout) and module.p > 0 for module in model.modules())
    return not (has_dropout or trainer.args.neftune_noise_alpha or model.packattn_may_see_ahead)
