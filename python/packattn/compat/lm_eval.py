"""The private name of lm-evaluation-harness that packattn replaces."""

import functools
from collections.abc import Callable
from typing import Any

# A request's texts, the tokens of its context, and those that are scored.
Request = tuple[Any, list[int], list[int]]


def wrap_scoring(model: Any, wrapper: Callable[..., list[Any]]) -> None:
    """Have `wrapper(model, score, requests, ...)` score an `HFLM`'s tokenised requests, where `score` did."""
    if not hasattr(model, "_loglikelihood_tokens"):
        raise NotImplementedError(
            "packattn: group_by_prompt cannot work with this release of lm-eval. "
            "Upgrade packattn, or leave the call out, which only costs speed"
        )
    if "_loglikelihood_tokens" not in vars(model):
        model._loglikelihood_tokens = functools.partial(wrapper, model, model._loglikelihood_tokens)
