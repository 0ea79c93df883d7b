"""Has a group of ranks run each of their micro-batches together, with the backbone's tokens split among them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from accelerate.utils import DistributedType, send_to_device
from torch import Tensor

from packattn.compat.trl import counting_tokens_once
from packattn.hf.state import wrapped_models


def split_steps(trainer: Any, size: int) -> None:
    """Every rank of a group computes the whole loss of each micro-batch, so each takes a `size`th of it."""
    group, step, compute = dist.new_subgroups(size)[0], trainer.training_step, trainer.compute_loss
    is_ddp = trainer.accelerator.distributed_type in (DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)

    def share(*args: Any, **kwargs: Any) -> Tensor:
        return compute(*args, **kwargs) / size

    def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        batches: list[Any] = [None] * size
        dist.all_gather_object(batches, send_to_device(inputs, "cpu"), group)
        losses = []
        with _splitting(trainer, group, share), counting_tokens_once(trainer, size):
            for number, batch in enumerate(batches, 1):
                with trainer.accelerator.no_sync(model) if is_ddp and number < size else contextlib.nullcontext():
                    losses.append(step(model, batch, *args, **kwargs))
        return sum(losses[1:], losses[0])

    trainer.training_step = training_step


@contextlib.contextmanager
def _splitting(trainer: Any, group: Any, compute_loss: Callable[..., Tensor]) -> Any:
    """Evaluation, between the steps, is not split."""
    models = [each for each in (trainer.model, getattr(trainer, "ref_model", None)) if each is not None]
    states = [part.packattn_state for model in models for part in wrapped_models(model)]
    trainer.compute_loss = compute_loss
    for state in states:
        state.group = group
    try:
        yield
    finally:
        del trainer.compute_loss
        for state in states:
            state.group = None
