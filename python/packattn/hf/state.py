"""What packattn remembers of a model between its calls. `nn.DataParallel`'s replicas share it, and copies do not."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module


@dataclass
class Savings:
    """Totals over a model's forward passes."""

    tokens_given: int = 0
    """Rows times their length, padding included. Calls that continue a cache are left out."""
    tokens_computed: int = 0
    unpacked: Counter[str] = field(default_factory=Counter)
    """How many batches ran as they were given, by the reason."""
    unshared: Counter[str] = field(default_factory=Counter)
    """How many batches were packed without sharing their prefixes, by the reason."""
    padded: Counter[str] = field(default_factory=Counter)
    """How many batches were packed with their padding, by the reason."""
    pictures_given: int = 0
    """Those of the calls in which a vision tower looked for equal ones. A video is one, or one a frame."""
    pictures_computed: int = 0

    def __str__(self) -> str:
        lines = [f"{self.tokens_given:,} tokens given, {self.tokens_computed:,} computed"]
        if self.pictures_given:
            lines.append(f"{self.pictures_given:,} pictures given, {self.pictures_computed:,} computed")
        counts = {"not packed": self.unpacked, "not shared": self.unshared, "padding computed": self.padded}
        for what, reasons in counts.items():
            lines += [f"{what} in {count:,} of the batches: {reason}" for reason, count in reasons.most_common()]
        return "\n".join(lines)

    def add(self, other: "Savings") -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


@dataclass
class State:
    savings: Savings = field(default_factory=Savings)
    padding_is_read: bool | None = None
    """What a backward has shown or the user has said, if either has."""
    cache_is_read: bool = False
    """Whether the script has used a `DeferredCache`."""
    quiet: set[Hashable] = field(default_factory=set)
    """The sets of layers and hooks, among those that the user vouches for, which have been seen to draw no noise."""
    calls: OrderedDict[int, tuple[Any, bool]] = field(default_factory=OrderedDict)
    """What the model had learned at each of its latest calls, and whether that had gradients on."""
    group: Any = None
    """The ranks that split each packed row among them, while a step of `balance` runs."""
    compiled: Callable[[Hashable], Callable[..., Any]] | None = None
    """From `packattn.compile`: for each kind of call, a compiled function of a `forward`, the model and its inputs."""


def wrapped_models(model: Module) -> list[Any]:
    """Those within a module that use packattn, or once did. Each has a `State`, as `packattn_state`."""
    if not isinstance(model, Module):
        raise TypeError(f"packattn: model must be a torch.nn.Module, such as trainer.model, got {type(model).__name__}")
    return [each for each in model.modules() if "packattn_state" in vars(each)]
