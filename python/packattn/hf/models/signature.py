"""Facts about one `forward` of a model class, which are found once, when it is wrapped."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from packattn.compat.torch import hide_from_dynamo
from packattn.hf.models.allow_list import is_known_head

SHIPPED = ("transformers.models.", "transformers.modeling_layers")
ATTENTION_OPTIONS = ("alibi_slopes", "indices", "sinks")


class Signature(NamedTuple):
    positional: tuple[str, ...]
    declared: tuple[str, ...]
    """The names of its parameters."""
    shipped: bool
    """Whether it is transformers' own, as opposed to a subclass's or a patch."""
    known: bool
    """Whether it reads no more of a backbone's results than transformers' own does, as TRL's and Liger's do not."""

    @staticmethod
    def of(cls: Any, forward: Callable[..., Any], bound: bool = False) -> "Signature":
        parameters = list(inspect.signature(forward).parameters.values())[0 if bound else 1 :]
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        declared = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        originals = [vars(base)["forward"] for base in shipped_classes(cls) if "forward" in vars(base)]
        known = is_known_head(forward)
        shipped = known and forward in originals and inspect.unwrap(forward).__module__.startswith(SHIPPED)
        if originals and any(each.kind is each.VAR_POSITIONAL for each in parameters):
            # It hands its arguments on. A subclass does so to a wrapper, and a patch may do so to the original.
            names = list(inspect.signature(originals[0]).parameters.values())[1:]
            inherited = [each.name for each in names if each.kind <= each.POSITIONAL_OR_KEYWORD]
            positional += inherited[len(positional) :]
            if forward is not cls.forward or forward is originals[0]:
                declared += inherited or ["position_ids"]
        return Signature(tuple(positional), tuple(declared), shipped, known)

    @hide_from_dynamo
    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.positional, args, strict=False)), **kwargs}


def shipped_classes(cls: type) -> list[Any]:
    """The classes among these bases that come with transformers, nearest first."""
    return [base for base in cls.__mro__ if base.__module__.startswith(SHIPPED) and "packattn_wraps" not in vars(base)]


def builds_two_way_masks(cls: type) -> bool:
    """Whether this model's code can. Some do so only if their configuration says."""
    return any("create_bidirectional_mask" in vars(sys.modules[base.__module__]) for base in shipped_classes(cls))


def eager_attention(cls: type) -> Callable[..., Any] | None:
    """The eager attention function of the module that defines this class, or one of its bases."""
    for base in cls.__mro__:
        if (function := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None)) is not None:
            return function
    return None


def eager_keywords(cls: type) -> tuple[str, ...]:
    """The keywords that this model's eager attention reads, or another's would. packattn must not ignore one."""
    function = eager_attention(cls)
    return *ATTENTION_OPTIONS, *(inspect.signature(function).parameters if function else ())
