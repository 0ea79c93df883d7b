"""Wraps the `forward` of one model, and keeps it wrapped whatever replaces it.

The model gets a subclass of the same name, as under FSDP2, so its class and the other models of that class are
untouched. Forward hooks would not do: a direct call of `forward` passes them by.
"""

import copyreg
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from transformers import PreTrainedModel

from packattn.compat import transformers as compat
from packattn.compat.dynamo import may_break_graph, never_a_graph_of_its_own, own_code
from packattn.hf import AUTO, call, limits, overrides
from packattn.hf.auto import backbone
from packattn.hf.traits import Traits, chosen_backend, eager_keywords, shipped_classes

Forward = Callable[..., Any]
WHOLE_GRAPH = (
    "packattn: packattn_auto cannot pack within torch.compile(fullgraph=True), so this model computes its padding. "
    "Call packattn.compile(model) instead, which compiles the layers whole beneath the packing"
)


class Wrapped:
    """The first base of every wrapped model."""

    packattn_wraps: type

    def __setattr__(self, name: str, value: Any) -> None:
        # Liger, TRL and accelerate each give the instance a forward of their own.
        if name == "forward":
            overrides.forward_replaced(self, value)
            value = _wrap_replacement(self, value)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass cannot be imported by name, so a pickle or a copy is of the original, and is wrapped again."""
        state = super().__reduce_ex__(2)[2:]
        if "packattn_wraps" not in vars(type(self)):
            return copyreg.__newobj__, (type(self),), *state  # type: ignore[attr-defined]
        return object.__new__ if isinstance(self, PreTrainedModel) else _new_wrapped, (self.packattn_wraps,), *state


def _new_wrapped(cls: type) -> Any:
    return object.__new__(_subclass(cls, cls.forward))  # type: ignore[attr-defined]


def wrap(model: Any) -> None:
    cls: Any = type(model)
    if not issubclass(cls, Wrapped):
        model.__class__ = _subclass(cls, cls.forward)
    compat.replace_gradient_hooks(model, overrides.require_gradient)
    if isinstance(model, PreTrainedModel):
        overrides.prepare_layers(model)
    if "forward" in vars(model):
        model.forward = vars(model)["forward"]


@functools.cache
def _subclass(cls: Any, forward: Forward) -> type:
    """`forward` is part of the key, because Liger replaces it on the class."""
    bases: tuple[type, ...] = (Wrapped, cls)
    shipped = next((base for base in shipped_classes(cls) if issubclass(base, PreTrainedModel)), cls)
    if shipped.forward is not forward and shipped_classes(cls) and Traits.of(shipped, shipped.forward).shipped:
        # A subclass may make marks of its own, so its `super().forward` is wrapped too.
        bases = (*bases, _with_forward(shipped, (shipped,)))
    wrapped: Any = _with_forward(cls, bases)
    wrapped.packattn_eager_keywords = eager_keywords(cls)
    if issubclass(cls, PreTrainedModel):
        wrapped.can_generate = staticmethod(cls.can_generate)
        wrapped.packattn_has_shipped_forward = any("forward" in vars(base) for base in shipped_classes(cls))
        for name, replacement in overrides.OVERRIDES.items():
            if hasattr(cls, name):
                setattr(wrapped, name, _override(wrapped, name, replacement))
    return wrapped


def _with_forward(cls: Any, bases: tuple[type, ...]) -> type:
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass = type(cls)(cls.__name__, bases, names | {"packattn_wraps": cls})

    @functools.wraps(cls.forward)
    def inherited(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(subclass, model).forward(*args, **kwargs)

    subclass.forward = _wrap_forward(cls, own_code(inherited, cls), Traits.of(cls, cls.forward))
    return subclass


def _override(cls: Any, name: str, replacement: Forward) -> Forward:
    @functools.wraps(getattr(cls, name))
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(model, getattr(super(cls, model), name), *args, **kwargs)

    return method


def _wrap_forward(cls: type, forward: Forward, traits: Traits) -> Forward:
    """`forward` takes the model first, as the result does."""
    run = _run if issubclass(cls, PreTrainedModel) else _run_adapter

    @functools.wraps(forward)
    def wrapped(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(model, forward, traits, args, kwargs)

    # `functools.wraps` copies attributes to whatever wraps this, so the attribute names the one function that it is of.
    wrapped.packattn_wrapper = wrapped  # type: ignore[attr-defined]
    return own_code(wrapped, cls)


def _wrap_replacement(model: Any, forward: Any) -> Any:
    if isinstance(forward, MethodType) and forward.__self__ is model:
        function = forward.__func__
        if getattr(function, "packattn_wrapper", None) is function:
            return forward
        return MethodType(_wrap_forward(type(model), function, Traits.of(type(model), function)), model)
    if isinstance(forward, functools.partial) and forward.func is _run_bound:
        return forward
    traits = Traits.of(type(model), forward, bound=True)
    # Unlike a closure, a partial follows a deep copy of its model.
    return functools.update_wrapper(functools.partial(_run_bound, model, forward, traits), forward)


@never_a_graph_of_its_own
def _run_bound(model: Any, forward: Forward, traits: Traits, /, *args: Any, **kwargs: Any) -> Any:
    run = _run if isinstance(model, PreTrainedModel) else _run_adapter
    return run(model, lambda _, /, *args, **kwargs: forward(*args, **kwargs), traits, args, kwargs)


@never_a_graph_of_its_own
def _run(model: Any, forward: Forward, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    backend = chosen_backend(model.config)
    if not backend:
        call.refuse_packattn_masks(*args, *kwargs.values())
        return forward(model, *args, **kwargs)
    packs = backend == AUTO
    if packs and torch.compiler.is_compiling():
        # The row's length depends on the data. After this break the packing runs eagerly, and the layers are one graph.
        packs = may_break_graph(WHOLE_GRAPH)
        if packs:
            _break_graph()
    begun = call.begin(model, traits, args, kwargs)
    return call.end(begun, backbone.run(begun, forward) if packs else begun.run(forward))


@torch.compiler.disable
def _break_graph() -> None:
    pass


@never_a_graph_of_its_own
def _run_adapter(adapter: Any, forward: Forward, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A `PeftModel` with a prompt method: refuse packed rows, and hand on no marks that its new tokens would shift."""
    inputs = {**dict(zip(traits.positional, args, strict=False)), **kwargs}
    model, reason = adapter.base_model, limits.why_adapter_counts_rows(adapter)
    if reason and chosen_backend(model.config):
        return forward(adapter, *args[len(traits.positional) :], **overrides.one_text_a_row(model, inputs, reason))
    return forward(adapter, *args, **kwargs)
