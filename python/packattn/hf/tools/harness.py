"""Keeps the choices of a question in one batch, in lm-evaluation-harness.

It sorts all requests by length, which parts a question's choices. So it is handed them one batch at a time.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tqdm import tqdm


def is_harness(model: Any) -> bool:
    """Whether this is an `HFLM`. This imports nothing."""
    return isinstance(model, getattr(sys.modules.get("lm_eval.models.huggingface"), "HFLM", ()))


def group_requests(model: Any) -> None:
    if not isinstance(model.batch_size, int):
        raise ValueError(f"packattn: group_by_prompt needs a number as batch_size, got {model.batch_size!r}")
    if "loglikelihood" not in vars(model):
        model.loglikelihood = functools.partial(_score, model, model.loglikelihood)


def _score(model: Any, score: Callable[..., list[Any]], requests: list[Any], disable_tqdm: bool = False) -> list[Any]:
    results: dict[int, Any] = {}
    with tqdm(total=len(requests), disable=disable_tqdm or model.rank != 0, desc="Scoring by prompt") as bar:
        for batch in _deal(model, [request.args for request in requests]):
            results.update(zip(batch, score([requests[index] for index in batch], disable_tqdm=True), strict=True))
            bar.update(len(batch))
    return [results[index] for index in range(len(requests))]


def _deal(model: Any, pairs: list[tuple[str, str]]) -> list[list[int]]:
    """Whole questions, with the longest first, since the harness pads without a mask."""
    questions = defaultdict(list)
    for index, (context, _) in enumerate(pairs):
        questions[context].append(index)
    batches: list[list[int]] = []
    room = 0
    for context in sorted(questions, key=lambda context: -len(model.tok_encode(context))):
        # The harness runs one row for the choices that differ only in their last token.
        heads = [tuple(model.tok_encode(pairs[index][1])[:-1]) for index in questions[context]]
        rows = len(set(heads) if model.logits_cache else heads)
        if rows > room:
            batches.append([])
            room = model.batch_size
        batches[-1] += questions[context]
        room -= rows
    return batches
