"""Wraps the `forward` of one model, and keeps it wrapped whatever replaces it.

The model gets a subclass of the same name, as under FSDP2, so its class and the other models of that class are
untouched. Forward hooks would not do: a direct call of `forward` passes them by.
"""

import copyreg
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from packattn.compat import transformers as compat
from packattn.compat.dynamo import never_a_graph_of_its_own
from packattn.hf import call, limits, pictures
from packattn.hf.batch import BOUNDARIES, read_batch
from packattn.hf.documents import refuse
from packattn.hf.traits import Traits, chosen_backend, eager_keywords, first_position, shipped_classes

Forward = Callable[..., Any]


class Wrapped:
    """The first base of every wrapped model."""

    packattn_wraps: type

    def __setattr__(self, name: str, value: Any) -> None:
        # Liger, TRL and accelerate each give the instance a forward of their own.
        super().__setattr__(name, _wrap_replacement(self, value) if name == "forward" else value)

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
        for name, replacement in (
            ("generate", _generate),
            ("get_rope_index", _get_rope_index),
            ("init_continuous_batching", _init_continuous_batching),
        ):
            if hasattr(cls, name):
                setattr(wrapped, name, _override(wrapped, name, replacement))
    return wrapped


def _with_forward(cls: Any, bases: tuple[type, ...]) -> type:
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass = type(cls)(cls.__name__, bases, names | {"packattn_wraps": cls})

    @functools.wraps(cls.forward)
    def inherited(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super(subclass, model).forward(*args, **kwargs)

    subclass.forward = _wrap_forward(cls, _own_code(inherited, cls), Traits.of(cls, cls.forward))
    return subclass


def _override(cls: Any, name: str, replacement: Forward) -> Forward:
    @functools.wraps(getattr(cls, name))
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(model, getattr(super(cls, model), name), *args, **kwargs)

    return method


def _own_code(function: Any, cls: type) -> Forward:
    """Dynamo keeps a few graphs for each code object, which the classes must not share."""
    function.__code__ = function.__code__.replace(co_name=f"{cls.__name__}_{function.__code__.co_name}")
    return function


def _wrap_forward(cls: type, forward: Forward, traits: Traits) -> Forward:
    """`forward` takes the model first, as the result does."""
    run = _run if issubclass(cls, PreTrainedModel) else _run_adapter

    @functools.wraps(forward)
    def wrapped(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(model, forward, traits, args, kwargs)

    # `functools.wraps` copies attributes to whatever wraps this, so the attribute names the one function that it is of.
    wrapped.packattn_wrapper = wrapped  # type: ignore[attr-defined]
    return _own_code(wrapped, cls)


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
    if not chosen_backend(model.config):
        call.refuse_packattn_masks(*args, *kwargs.values())
        return forward(model, *args, **kwargs)
    begun = call.begin(model, traits, args, kwargs)
    return call.end(begun, begun.run(forward))


@never_a_graph_of_its_own
def _run_adapter(adapter: Any, forward: Forward, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A `PeftModel` with a prompt method: refuse packed rows, and hand on no marks that its new tokens would shift."""
    inputs = {**dict(zip(traits.positional, args, strict=False)), **kwargs}
    model, reason = adapter.base_model, limits.why_adapter_counts_rows(adapter)
    if reason and chosen_backend(model.config):
        return forward(adapter, *args[len(traits.positional) :], **_one_text_a_row(model, inputs, reason))
    return forward(adapter, *args, **kwargs)


def _generate(model: Any, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """`generate` extends a mask and positions as if each row were one text, and leaves the other marks as they are."""
    if not chosen_backend(model.config):
        return generate(*args, **kwargs)
    tokens = args[0] if args else kwargs.get("inputs")
    given = {"input_ids": tokens} if isinstance(tokens, Tensor) and not tokens.is_floating_point() else {}
    reason = "generate continues one document a row, as a cache that holds tokens does"
    marks = _one_text_a_row(model, given | kwargs, reason)
    return generate(*args, **{name: marks[name] for name in kwargs if name in marks})


def _init_continuous_batching(model: Any, init: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Only transformers' own backends read a paged cache, so the model has its default until the manager stops."""
    configs = {"": model.config} | {name: getattr(model.config, name, None) for name in model.config.sub_configs}
    if not any(map(chosen_backend, configs.values())):
        return init(*args, **kwargs)
    chosen = {name: compat.backend(config) for name, config in configs.items() if config is not None}
    model.set_attn_implementation(model.get_correct_attn_implementation(None))
    try:
        manager = init(*args, **kwargs)
        compat.restore_on_stop(manager, chosen)
    except BaseException:
        model.set_attn_implementation(chosen)
        raise
    return manager


def _one_text_a_row(model: Any, inputs: dict[str, Any], reason: str) -> dict[str, Any]:
    """Refuse packed rows, and return the inputs with a 0/1 mask and without offsets."""
    if (tokens := call.find_tokens(inputs)) is None:
        return inputs
    batch = read_batch(inputs, (tokens.shape[0], tokens.shape[1]), tokens.device, first_position(model))
    if batch.form != "rows":
        raise ValueError(f"packattn: {reason}, so it cannot take a {batch.form}. {limits.UNPACK}")
    if batch.starts is not None:
        refuse(batch.starts, f"{reason}. {limits.UNPACK}", wait=True)
    inputs = {name: value for name, value in inputs.items() if name not in BOUNDARIES}
    return inputs if batch.mask is None else inputs | {"attention_mask": batch.mask}


def _get_rope_index(model: Any, get_rope_index: Forward, /, *args: Any, **kwargs: Any) -> Any:
    running = call.running()
    own = running if running is not None and running.model is model else None
    return pictures.rope_index(own, get_rope_index, *args, **kwargs)
