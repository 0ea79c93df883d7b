"""Keeps the choices of a question in one batch, in lm-evaluation-harness.

It sorts all requests by length, which parts a question's choices. So it is handed them one batch at a time.
"""

import contextlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from packattn.compat.lm_eval import Request, wrap_scoring


def is_harness(model: Any) -> bool:
    """Whether this is an `HFLM`. This imports nothing."""
    return isinstance(model, _harness_class())


def _harness_class() -> Any:
    return getattr(sys.modules.get("lm_eval.models.huggingface"), "HFLM", ())


def group_requests(model: Any) -> None:
    if not isinstance(model.batch_size, int):
        raise ValueError(f"packattn: group_by_prompt needs a number as batch_size, got {model.batch_size!r}")
    wrap_scoring(model, _score)


def _score(
    model: Any, score: Callable[..., list[Any]], requests: list[Request], disable_tqdm: bool = False, **options: Any
) -> list[Any]:
    if options:  # The windows of a perplexity task come in batches of their own.
        return score(requests, disable_tqdm=disable_tqdm, **options)
    results: dict[int, Any] = {}
    with tqdm(total=len(requests), disable=disable_tqdm or model.rank != 0, desc="Scoring by prompt") as bar:
        for indices in _deal(model, requests):
            batch = [requests[index] for index in indices]
            with _keeping_scored_logits(model, batch):
                results.update(zip(indices, score(batch, disable_tqdm=True), strict=True))
            bar.update(len(batch))
    return [results[index] for index in range(len(requests))]


def _deal(model: Any, requests: list[Request]) -> list[list[int]]:
    """Whole questions, with the longest first, since the harness pads without a mask."""
    questions = defaultdict(list)
    for index, (_, context, _) in enumerate(requests):
        questions[tuple(context)].append(index)
    batches: list[list[int]] = []
    room = 0
    for question in sorted(questions, key=len, reverse=True):
        # The harness runs one row for the choices that differ only in their last token.
        heads = [tuple(requests[index][2][:-1]) for index in questions[question]]
        rows = len(set(heads) if model.logits_cache else heads)
        if rows > room:
            batches.append([])
            room = model.batch_size
        batches[-1] += questions[question]
        room -= rows
    return batches


def _keeping_scored_logits(model: Any, batch: list[Request]) -> contextlib.AbstractContextManager[Any]:
    """The harness counts logits from the end of its batch, so those before every choice need not be computed."""
    is_plain = type(model) is _harness_class() and model.backend == "causal"
    if not is_plain or "logits_to_keep" not in inspect.signature(model.model.forward).parameters:
        return contextlib.nullcontext()
    # It cuts a long request on the left.
    spans = [(min(len(context) + len(choice), model.max_length + 1), len(choice)) for _, context, choice in batch]
    kept = max(end for end, _ in spans) - min(end - scored for end, scored in spans)

    def keep(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"logits_to_keep": kept}

    return model.model.register_forward_pre_hook(keep, with_kwargs=True)
