"""`savings`: what `packattn_auto` has saved a model, and why it did not save more."""

from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch.nn import Module


@dataclass
class Savings:
    """Totals over a model's forward passes."""

    tokens_given: int = 0
    """Rows times their length, padding included. Calls that pass a cache or ask for one are left out."""
    tokens_computed: int = 0
    unpacked: Counter[str] = field(default_factory=Counter)
    """How many batches ran as they were given, by the reason."""
    unshared: Counter[str] = field(default_factory=Counter)
    """How many batches lost only their padding, by the reason that their prefixes were not shared."""

    def __str__(self) -> str:
        lines = [f"{self.tokens_given:,} tokens given, {self.tokens_computed:,} computed"]
        for what, reasons in (("not packed", self.unpacked), ("not shared", self.unshared)):
            lines += [f"{what} in {count:,} of the batches: {reason}" for reason, count in reasons.most_common()]
        return "\n".join(lines)


_totals: WeakKeyDictionary[Module, Savings] = WeakKeyDictionary()


def record(model: Module, given: int, computed: int, unpacked: str | None = None, unshared: str | None = None) -> None:
    total = _totals.setdefault(model, Savings())
    total.tokens_given += given
    total.tokens_computed += computed
    total.unpacked.update([unpacked] if unpacked else [])
    total.unshared.update([unshared] if unshared else [])


def savings(model: Module, reset: bool = False) -> Savings:
    """What `packattn_auto` has saved this model, or the models within it, in this process. `reset` then starts anew."""
    if not isinstance(model, Module):
        raise TypeError(f"packattn: model must be a torch.nn.Module, such as trainer.model, got {type(model).__name__}")
    total = Savings()
    for module in model.modules():
        if (own := _totals.pop(module, None) if reset else _totals.get(module)) is not None:
            total.tokens_given += own.tokens_given
            total.tokens_computed += own.tokens_computed
            total.unpacked += own.unpacked
            total.unshared += own.unshared
    return total
