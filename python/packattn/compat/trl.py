"""Every private name of TRL that packattn reads or replaces. `probe` finds any that has gone."""

import functools
import importlib.metadata
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

Batch = dict[str, Any]

TRAINERS = {"trl.trainer.grpo_trainer": "GRPOTrainer", "trl.trainer.rloo_trainer": "RLOOTrainer"}
NEEDED = [
    "_buffered_inputs",
    "_generate_and_score_completions",
    "_prepare_inputs",
    "_step",
    "args.steps_per_generation",
    "num_iterations",
    "pad_to_multiple_of",
]
TAKE_ROWS = "trl.trainer.utils:permute_sequence_dict"


def sampling_class(trainer: Any) -> Any:
    """`GRPOTrainer` or `RLOOTrainer` if `trainer` is one, and else None. This imports nothing."""
    classes = (getattr(sys.modules.get(module), name, ()) for module, name in TRAINERS.items())
    return next((cls for cls in classes if isinstance(trainer, cls)), None)


def probe(trainer: Any) -> None:
    try:
        operator.attrgetter(*NEEDED)(trainer)
        pkgutil.resolve_name(TAKE_ROWS)
    except (ImportError, AttributeError) as error:
        raise unknown_release(str(error)) from error


def unknown_release(cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"packattn: group_by_prompt cannot work with TRL {importlib.metadata.version('trl')}: {cause}. "
        "Upgrade packattn or TRL, or leave the call out, which only costs speed"
    )


def makes_own_micro_batches(trainer: Any) -> bool:
    """Whether a subclass, or a patch of this instance, has replaced TRL's way of making micro-batches."""
    return getattr(trainer._prepare_inputs, "__func__", None) is not sampling_class(trainer)._prepare_inputs


def filter_batches(trainer: Any, sampled: Callable[[Batch], Batch], prepared: Callable[[Batch], Batch]) -> None:
    """In training, pass each generation batch through `sampled`, and then each micro-batch through `prepared`."""

    def follow(name: str, change: Callable[[Batch], Batch]) -> None:
        method = getattr(trainer, name)

        @functools.wraps(method)
        def changed(*args: Any, **kwargs: Any) -> Batch:
            batch = method(*args, **kwargs)
            return change(batch) if trainer.model.training else batch

        setattr(trainer, name, changed)

    follow("_generate_and_score_completions", sampled)
    follow("_prepare_inputs", prepared)


def upcoming_micro_batches(trainer: Any) -> list[Batch]:
    """The present micro-batch and those that follow it, until one repeats or TRL samples again."""
    buffer, step, size = trainer._buffered_inputs, trainer._step, trainer.args.steps_per_generation
    period = size * trainer.num_iterations
    return [buffer[(step + ahead) % size] for ahead in range(min(size, period - step % period))]


@contextmanager
def counting_tokens_once(trainer: Any, ranks: int) -> Iterator[None]:
    """TRL logs the sum of all ranks' tokens, and within this so many ranks see each micro-batch."""
    before = getattr(trainer, "_total_train_tokens", None)
    yield
    if before is not None:
        trainer._total_train_tokens = before + (trainer._total_train_tokens - before) // ranks
        trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]


def take_rows(batch: Batch, rows: Tensor) -> Batch:
    return pkgutil.resolve_name(TAKE_ROWS)(batch, rows)
