"""Wraps the `forward` of one model, and keeps it wrapped whatever replaces it.

The model gets a subclass of the same name, as under FSDP2, so its class and the other models of that class are
untouched. Forward hooks would not do: a direct call of `forward` passes them by.
"""

import copyreg
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from transformers import GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_masks_for_generate

from packattn.compat import transformers as compat
from packattn.compat.dynamo import never_a_graph_of_its_own, own_code
from packattn.hf.auto import default
from packattn.hf.forward import run
from packattn.hf.models.profile import chosen_backend, why_adapter_counts_rows
from packattn.hf.models.signature import Signature, builds_two_way_masks, eager_keywords, shipped_classes
from packattn.hf.patch import overrides
from packattn.hf.state import State

Forward = Callable[..., Any]


class Wrapped:
    """The first base of every wrapped model."""

    packattn_wraps: type
    packattn_stands_in: str | None = None
    """Why the model was built on its default backend, though it chose `packattn_auto`, if it was."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Liger, TRL and accelerate each give the instance a forward of their own.
        if name == "forward":
            overrides.forward_replaced(self, value)
            value = _wrap_replacement(self, value)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass cannot be imported by name, so a pickle or a copy is of the original, and is wrapped again."""
        reduced: Any = super().__reduce_ex__(2)
        attributes, *rest = reduced[2:]
        state = {name: value for name, value in attributes.items() if name != "packattn_state"}, *rest
        if "packattn_wraps" not in vars(type(self)):
            return copyreg.__newobj__, (type(self),), *state  # type: ignore[attr-defined]
        return object.__new__ if isinstance(self, PreTrainedModel) else _new_wrapped, (self.packattn_wraps,), *state


class _BuildsMasks:
    """What `generate` takes for a model that has no such method, so that every model has one to override."""

    create_masks_for_generate = staticmethod(create_masks_for_generate)


def _new_wrapped(cls: type) -> Any:
    return object.__new__(_subclass(cls, cls.forward))  # type: ignore[attr-defined]


def wrap(model: Any) -> None:
    cls: Any = type(model)
    if not issubclass(cls, Wrapped):
        model.__class__ = _subclass(cls, cls.forward)
    compat.replace_gradient_hooks(model, overrides.require_gradient)
    if isinstance(model, PreTrainedModel):
        vars(model).setdefault("packattn_state", State())
        # A model of the user's may have a configuration of transformers', and says nothing of that family.
        is_its_own = len(shipped_classes(cls)) > 0 or not type(model.config).__module__.startswith("transformers.")
        if is_its_own and compat.default_backend(model) == "eager":
            default.EAGER.add(type(model.config))
        overrides.prepare_layers(model)
    if "forward" in vars(model):
        model.forward = vars(model)["forward"]


@functools.cache
def _subclass(cls: Any, forward: Forward) -> type:
    """`forward` is part of the key, because Liger replaces it on the class."""
    bases: tuple[type, ...] = (Wrapped, cls)
    shipped = next((base for base in shipped_classes(cls) if issubclass(base, PreTrainedModel)), cls)
    if shipped.forward is not forward and shipped_classes(cls) and Signature.of(shipped, shipped.forward).shipped:
        # A subclass may make marks of its own, so its `super().forward` is wrapped too.
        bases = (*bases, _with_forward(shipped, (shipped,)))
    wrapped: Any = _with_forward(cls, (*bases, _BuildsMasks) if issubclass(cls, GenerationMixin) else bases)
    wrapped.packattn_eager_keywords = eager_keywords(cls)
    wrapped.packattn_may_see_ahead = builds_two_way_masks(cls)
    if issubclass(cls, PreTrainedModel):
        wrapped.can_generate = staticmethod(cls.can_generate)
        wrapped.packattn_has_shipped_forward = any("forward" in vars(base) for base in shipped_classes(cls))
        for names, replacement in overrides.OVERRIDES.items():
            if name := next((name for name in names.split() if hasattr(wrapped, name)), None):
                setattr(wrapped, name, _override(wrapped, name, replacement))
    return wrapped


def _with_forward(cls: Any, bases: tuple[type, ...]) -> type:
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass = type(cls)(cls.__name__, bases, names | {"packattn_wraps": cls})

    @functools.wraps(cls.forward)
    def inherited(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(subclass, model).forward(*args, **kwargs)

    subclass.forward = _wrap_forward(cls, own_code(inherited, cls), Signature.of(cls, cls.forward))
    return subclass


def _override(cls: Any, name: str, replacement: Forward) -> Forward:
    @functools.wraps(getattr(cls, name))
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(model, getattr(super(cls, model), name), *args, **kwargs)

    return method


def _wrap_forward(cls: type, forward: Forward, signature: Signature) -> Forward:
    """`forward` takes the model first, as the result does."""
    lead = run if issubclass(cls, PreTrainedModel) else _run_adapter

    @functools.wraps(forward)
    def wrapped(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return lead(model, forward, signature, args, kwargs)

    # `functools.wraps` copies attributes to whatever wraps this, so the attribute names the one function that it is of.
    wrapped.packattn_wrapper = wrapped  # type: ignore[attr-defined]
    return own_code(wrapped, cls)


def _wrap_replacement(model: Any, forward: Any) -> Any:
    if isinstance(forward, MethodType) and forward.__self__ is model:
        function = forward.__func__
        if getattr(function, "packattn_wrapper", None) is function:
            return forward
        return MethodType(_wrap_forward(type(model), function, Signature.of(type(model), function)), model)
    if isinstance(forward, functools.partial) and forward.func is _run_bound:
        return forward
    signature = Signature.of(type(model), forward, bound=True)
    # Unlike a closure, a partial follows a deep copy of its model.
    return functools.update_wrapper(functools.partial(_run_bound, model, forward, signature), forward)


@never_a_graph_of_its_own
def _run_bound(model: Any, forward: Forward, signature: Signature, /, *args: Any, **kwargs: Any) -> Any:
    lead = run if isinstance(model, PreTrainedModel) else _run_adapter
    return lead(model, lambda _, /, *args, **kwargs: forward(*args, **kwargs), signature, args, kwargs)


@never_a_graph_of_its_own
def _run_adapter(
    adapter: Any, forward: Forward, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A `PeftModel` with a prompt method: refuse packed rows, and hand on no marks that its new tokens would shift."""
    inputs = signature.by_name(args, kwargs)
    model, reason = adapter.base_model, why_adapter_counts_rows(adapter)
    if reason and chosen_backend(model):
        return forward(
            adapter, *args[len(signature.positional) :], **overrides.one_text_a_row(model, inputs, reason.cause)
        )
    return forward(adapter, *args, **kwargs)
