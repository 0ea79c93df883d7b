"""`savings`: what `packattn_auto` has saved a model. The log says, once for each reason, why it did not save more."""

import functools
import logging
import threading

from torch.nn import Module

from packattn.hf.reason import Reason
from packattn.hf.state import Savings, wrapped_models

# Of every model of this process, even one that is gone.
TOTAL = Savings()
# `nn.DataParallel` runs a model on several threads.
_lock = threading.Lock()


def record(
    model: Module,
    given: int,
    computed: int,
    unpacked: Reason | None = None,
    unshared: str | None = None,
    padded: Reason | None = None,
) -> None:
    batch = Savings(given, computed)
    for counter, cause in ((batch.unpacked, unpacked), (batch.unshared, unshared), (batch.padded, padded)):
        if cause:
            counter[cause.cause if isinstance(cause, Reason) else cause] = 1
    _add(model, batch)
    if unpacked or padded:
        _log(
            type(model).__name__, "runs a batch as it is given" if unpacked else "computes padding", unpacked or padded
        )


def record_pictures(model: Module, given: int, computed: int) -> None:
    _add(model, Savings(pictures_given=given, pictures_computed=computed))


def _add(model: Module, batch: Savings) -> None:
    with _lock:
        for total in (vars(model)["packattn_state"].savings, TOTAL):
            total.add(batch)


@functools.cache
def _log(name: str, what: str, reason: Reason) -> None:
    """Only what the user can mend is a warning."""
    level = logging.INFO if reason.remedy is None else logging.WARNING
    logging.getLogger("packattn").log(level, "packattn_auto: %s %s, because %s", name, what, reason.text())


def savings(model: Module, reset: bool = False) -> Savings:
    """What `packattn_auto` has saved this model, or the models within it, in this process. `reset` then starts anew."""
    total = Savings()
    with _lock:
        for each in wrapped_models(model):
            total.add(each.packattn_state.savings)
            if reset:
                each.packattn_state.savings = Savings()
    return total
