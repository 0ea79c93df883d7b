"""Keeps the completions of a prompt in one micro-batch, in TRL's GRPO and RLOO trainers.

TRL samples a generation batch, shuffles its rows and cuts them into micro-batches. That decides which optimizer step
trains on which row, and is left alone. The rows of each optimizer step are then dealt out again, in order of prompt.
"""

import math
import warnings
from collections import deque
from typing import Any

import torch
from torch import Tensor

from packattn.compat import trl as compat
from packattn.compat.trl import Batch
from packattn.hf.tools.harness import group_requests, is_harness

# Each row's place in its generation batch, which TRL shuffles and cuts along with the rest.
ROW = "packattn_row"


def group_by_prompt(trainer: Any) -> None:
    """Make a `GRPOTrainer` or `RLOOTrainer` keep a prompt's completions in the same micro-batch.

    `attn_implementation="packattn_auto"` then computes the prompt once for all of them. Each optimizer step trains on
    the same rows as before, on each process. A loss term that TRL normalises within a micro-batch does change with the
    grouping, and a warning names any that the trainer has.

    It also takes lm-evaluation-harness's `HFLM`, which then scores the choices of a question in one batch.
    """
    if is_harness(trainer):
        return group_requests(trainer)
    if compat.sampling_class(trainer) is None:
        found = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(
            f"packattn: trainer must be an instance of TRL's GRPOTrainer or RLOOTrainer, got {found}. "
            "It also takes lm-evaluation-harness's HFLM. The DPO and reward trainers keep a pair together by themselves"
        )
    if hasattr(trainer, "packattn_grouping"):
        return
    compat.probe(trainer)
    if compat.makes_own_micro_batches(trainer):
        raise ValueError(
            f"packattn: trainer, a {type(trainer).__name__}, replaces TRL's _prepare_inputs, "
            "so group_by_prompt cannot tell which rows an optimizer step trains on"
        )
    if terms := _terms_by_micro_batch(trainer):
        warnings.warn(
            f"packattn: TRL computes {' and '.join(terms)} within each micro-batch. group_by_prompt changes which rows "
            "share one, and so changes the loss, though each optimizer step keeps its rows",
            stacklevel=2,
        )
    grouping = trainer.packattn_grouping = _Grouping(trainer)
    compat.filter_batches(trainer, grouping.sampled, grouping.prepared)


def _terms_by_micro_batch(trainer: Any) -> list[str]:
    """Every other term is a sum over rows with a divisor that the grouping does not change."""
    option = vars(trainer.args).get
    terms = {
        'the mean of loss_type="bnpo"': option("loss_type") == "bnpo",
        "the threshold of top_entropy_quantile": option("top_entropy_quantile", 1) < 1,
        "the entropy bonus": option("entropy_coef") or option("use_adaptive_entropy"),
        "the router's loss": getattr(trainer, "aux_loss_enabled", False),
    }
    return [term for term, present in terms.items() if present and trainer.args.gradient_accumulation_steps > 1]


class _Grouping:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.generation: Batch = {}
        self.dealt: deque[Batch] = deque()
        # The optimizer step under way, as the run's state and a count, and how many micro-batches it still takes.
        self.state: Any = None
        self.step = self.left = 0

    def sampled(self, generation: Batch) -> Batch:
        self.generation = generation
        return generation | {ROW: torch.arange(len(generation["prompt_ids"]))}

    def prepared(self, batch: Batch) -> Batch:
        trainer = self.trainer
        if trainer.state is not self.state or trainer.state.global_step != self.step:
            # An epoch's last step may be short, so no count of micro-batches tells where a step starts.
            self.state, self.step = trainer.state, trainer.state.global_step
            self.left = trainer.current_gradient_accumulation_steps
            self.dealt.clear()
        self.left -= 1
        if ROW not in batch:  # It was sampled before `group_by_prompt` was called.
            return batch
        if not self.dealt:
            upcoming = compat.upcoming_micro_batches(trainer)
            if upcoming[0] is not batch:
                raise compat.unknown_release("it takes its micro-batches in another order")
            self.dealt.extend(self.deal(upcoming[: 1 + max(self.left, 0)]))
        return self.dealt.popleft()

    def deal(self, batches: list[Batch]) -> list[Batch]:
        """As many micro-batches of the same rows. Sorting by tokens also joins prompts that only start alike."""
        ids, masks = (self.generation[name].cpu() for name in ("prompt_ids", "prompt_mask"))
        rows = torch.cat([batch[ROW] for batch in batches]).tolist()
        # Equal tokens may stand for different pictures. A prompt's rows were neighbours when they were sampled.
        rows.sort(key=lambda row: (ids[row][masks[row] != 0].tolist(), row))
        # TRL has cut the padding off each tensor that has a column for each token of the completions.
        cut = {name for batch in batches for name, whole in self.generation.items() if _is_cut(batch[name], whole)}
        groups = torch.tensor(rows).view(len(batches), -1)
        return [self.trim(compat.take_rows(self.generation, group), cut) for group in groups]

    def trim(self, batch: Batch, names: set[str]) -> Batch:
        multiple = self.trainer.pad_to_multiple_of or 1
        last = max(batch["completion_mask"].any(0).nonzero().flatten().tolist(), default=0)
        width = math.ceil((last + 1) / multiple) * multiple
        return batch | {name: batch[name][:, :width] for name in names}


def _is_cut(part: Any, whole: Any) -> bool:
    return isinstance(whole, Tensor) and part.shape[1:] != whole.shape[1:]
