"""Makes a differentiable op and its backward from a record of arguments and four functions.

A trip from Python through torch's dispatcher and back costs as much as attention on a short document. So a *plain*
call, which no mode, subclass, tracer or transform is watching, takes the *eager path*: it calls the same functions
directly.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import DispatchKeySet, Tensor

from packattn import _C
from packattn.compat import torch as compat
from packattn.core import library
from packattn.core.replay import empty, replayed, step

_TENSORS = {Tensor: "Tensor", Tensor | None: "Tensor?"}
_SCHEMA_TYPES = _TENSORS | {float: "float", float | None: "float?", int: "int", bool: "bool", str: "str"}
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
# These fields are not an op's own. They hold integers, so autograd is not shown them, and `with_verified_plan` checks
# their storage.
_PLAN = ("queries", "keys", "slots")


class Operator:
    """The ops `packattn::<name>` and `packattn::<name>_backward`, and the autograd that joins them.

    Args:
        arguments: A NamedTuple class. Its fields, with their types and defaults, are the op's schema. Exported programs
            hold that schema, so a new field comes last and has a default.
        results: The names of the tensors that the op returns, as a tuple if there are several.
        upstream: A NamedTuple class of what the backward takes besides the arguments: `grad_<result>` for each
            differentiable result, and then each result that it needs, by name. A gradient that is not optional is
            made of zeros when there is none, and then needs its result too, unless it is the only gradient.
        differentiable: The arguments that have gradients.
        forward: Checks the arguments, and returns the results. It and `backward` keep the rules of `replay.py`.
        backward: Checks the arguments and `upstream`, and returns a gradient for each of `differentiable`. That of an
            absent argument may be None, for which the op returns an empty tensor.
        fake_forward, fake_backward: The same for fake tensors, with results that are unwritten.
    """

    def __init__(
        self,
        name: str,
        *,
        arguments: Any,
        results: Sequence[str],
        upstream: Any,
        differentiable: Sequence[str],
        forward: Callable[[Any], Any],
        backward: Callable[[Any, Any], Sequence[Tensor | None]],
        fake_forward: Callable[[Any], Any],
        fake_backward: Callable[[Any, Any], Sequence[Tensor | None]],
    ) -> None:
        self.name, self._arguments, self._upstream = name, arguments, upstream
        self._forward, self._backward = forward, backward
        self._run, self._run_backward = replayed(self._checked_forward), replayed(self._flat_backward)
        self.op = library.define(
            f"{name}({_declare(arguments)}) -> ({', '.join(f'Tensor {result}' for result in results)})",
            lambda *inputs: self._run(arguments(*inputs)),
            lambda *inputs: fake_forward(arguments(*inputs)),
        )
        self.backward_op = library.define(
            f"{name}_backward({_declare(upstream)}, {_declare(arguments)}) "
            f"-> ({', '.join(['Tensor'] * len(differentiable))})",
            lambda *inputs: self._run_backward(inputs),
            lambda *inputs: _without_none(fake_backward(*self.split_backward_inputs(inputs)), inputs[0]),
        )
        fields = arguments.__annotations__
        self._own_names = tuple(name for name, kind in fields.items() if kind in _TENSORS and name not in _PLAN)
        self._pick_own = _picker(list(fields), self._own_names)
        self._apply = self._make_apply(results, differentiable)
        library.implement(name, lambda keyset, *inputs: self.call(keyset, arguments(*inputs)), "Autograd", True)
        library.implement(f"{name}_backward", self._call_backward, "Autograd", True)

    def call(self, keyset: DispatchKeySet, arguments: Any) -> Any:
        """The op's autograd kernel."""
        keys = keyset.raw_repr()
        if compat.is_plain(keys):
            return self.call_plainly(keys, arguments)
        run = compat.below_autograd(self.op, keyset)
        return (
            self._apply((run, arguments), *self._pick_own(arguments))
            if _is_tracked(keys, arguments)
            else run(arguments)
        )

    def call_plainly(self, keys: int, arguments: Any) -> Any:
        """The eager path. A composite op whose own call is plain comes here directly, with its dispatch keys."""
        if _is_tracked(keys, arguments):
            return self._apply((self._run, arguments), *self._pick_own(arguments))
        return self._run(arguments)

    def split_backward_inputs(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        """The backward op's inputs, as the records of the arguments and of `upstream`."""
        count = len(self._upstream._fields)
        return self._arguments(*inputs[count:]), self._upstream(*inputs[:count])

    def _checked_forward(self, arguments: Any) -> Any:
        step(_C.check_storage, self._own_names, self._pick_own(arguments))
        return self._forward(arguments)

    def _checked_backward(self, arguments: Any, upstream: Any) -> Sequence[Tensor | None]:
        step(_C.check_storage, self._own_names + upstream._fields, self._pick_own(arguments) + upstream)
        return self._backward(arguments, upstream)

    def _flat_backward(self, inputs: tuple[Any, ...]) -> tuple[Tensor, ...]:
        return _without_none(self._checked_backward(*self.split_backward_inputs(inputs)), inputs[0])

    def _call_backward(self, keyset: DispatchKeySet, *inputs: Any) -> Any:
        keys = keyset.raw_repr()
        run = self._run_backward if compat.is_plain(keys) else compat.below_autograd(self.backward_op, keyset)
        return _apply_backward(run, *inputs) if _is_tracked(keys, inputs) else run(inputs)

    def _make_apply(self, results: Sequence[str], differentiable: Sequence[str]) -> Callable[..., Any]:
        """The autograd function's `apply`. Names become positions here, so that a call has only to pick."""
        fields, wanted = self._arguments.__annotations__, self._upstream.__annotations__
        tensors = [name for name, kind in fields.items() if kind in _TENSORS]
        constants = [name for name in self._own_names if name not in differentiable]
        saved = [name for name in wanted if name in results] + tensors
        options = [name for name in fields if name not in tensors]
        grads = [f"grad_{result}" for result in results]
        required = [(grads.index(name), name[5:]) for name in grads if wanted.get(name) is Tensor]
        inputs = ["call", *self._own_names]

        pick_saved, pick_options = _picker([*results, *fields], saved), _picker(list(fields), options)
        pick_constants = _picker(inputs, constants)
        undifferentiable = [index for index, name in enumerate(grads) if name not in wanted]
        several_results = len(results) > 1
        # Compiled autograd traces the backward, and cannot trace a picker.
        known = grads + saved + options
        to_arguments, to_upstream = ([known.index(name) for name in record] for record in (fields, wanted))
        positions = [inputs.index(name) for name in differentiable]

        def forward(ctx: Any, call: tuple[Callable[[Any], Any], Any], *_: Tensor | None) -> Any:
            run, arguments = call
            if True in (needed := pick_constants(ctx.needs_input_grad)):
                raise NotImplementedError(f"packattn: {constants[needed.index(True)]} has no gradient, so detach it")
            returned = run(arguments)
            outputs = returned if several_results else (returned,)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*pick_saved(outputs + arguments))
            if undifferentiable:
                ctx.mark_non_differentiable(*[outputs[index] for index in undifferentiable])
            ctx.options, ctx.plain = pick_options(arguments), run is self._run
            return returned

        def differentiate(plain: bool, needed: Any, given: Any, kept: Any, options: Any) -> tuple[Tensor | None, ...]:
            found: list[Tensor | None] = [None] * len(inputs)
            for index, result in required:
                if given[index] is None:
                    if all(grad is None for grad in given):
                        return tuple(found)
                    given = *given[:index], torch.zeros_like(kept[saved.index(result)]), *given[index + 1 :]
            values = given + kept + options
            arguments = self._arguments(*[values[index] for index in to_arguments])
            upstream = self._upstream(*[values[index] for index in to_upstream])
            gradients = (
                self._checked_backward(arguments, upstream) if plain else self.backward_op(*upstream, *arguments)
            )
            for position, gradient in zip(positions, gradients, strict=True):
                if needed[position]:
                    found[position] = gradient
            return tuple(found)

        differentiate_plainly = replayed(differentiate)

        def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
            kept = ctx.saved_tensors
            plain = ctx.plain and _is_plain_backward(given, kept)
            return (differentiate_plainly if plain else differentiate)(
                plain, ctx.needs_input_grad, given, kept, ctx.options
            )

        # The profiler and `grad_fn` show this name.
        title = f"packattn_{self.name}".title().replace("_", "")
        return compat.applier(
            title, forward=forward, backward=compat.hide_from_dynamo(backward), jvp=_refuse_forward_mode
        )


def is_autocast_on(tensor: Tensor) -> bool:
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors in autocast's dtype, if it is on for the first one's device. As in torch, float64 is left alone."""
    if not is_autocast_on(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return [each.to(dtype) if each.is_floating_point() and each.dtype != torch.float64 else each for each in tensors]


def _without_none(gradients: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(empty(like, 0) if gradient is None else gradient for gradient in gradients)


def _declare(record: Any) -> str:
    """A record's fields, as a schema lists them."""
    defaults = {name: f"={value!r}" for name, value in record._field_defaults.items()}
    fields = record.__annotations__.items()
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}" for name, kind in fields)


def _picker(names: Sequence[str], chosen: Sequence[str]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function from a tuple whose items have these names to a tuple of the chosen ones."""
    positions = [names.index(name) for name in chosen]
    return itemgetter(*positions) if len(positions) > 1 else lambda items: (items[positions[0]],) if positions else ()


def _is_tracked(keys: int, inputs: tuple[Any, ...]) -> bool:
    """Whether autograd may have to record a call."""
    reverse = torch.is_grad_enabled() and compat.any_requires_grad(*inputs)
    return (reverse or compat.in_forward_mode()) and keys & compat.AUTOGRAD_BITS != 0


def _is_plain_backward(grads: tuple[Tensor | None, ...], saved: tuple[Tensor | None, ...]) -> bool:
    """Whether a plain forward's backward is plain too. The profiler sees only what goes through the dispatcher."""
    for grad in grads:
        if grad is not None and not compat.is_plain_tensor(grad):
            return False
    if torch.is_grad_enabled() or compat.in_forward_mode() or compat.is_profiling():
        return False
    # A saved-tensor hook may have handed back a subclass.
    return _PLAIN_TYPES.issuperset(map(type, saved))


def _refuse_forward_mode(ctx: Any, *tangents: Any) -> NoReturn:
    raise NotImplementedError("packattn has no forward-mode derivative")


def _refuse_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise NotImplementedError(
        "packattn has no second derivative: its gradients cannot be differentiated again. A model under "
        '"packattn_auto" has one within torch.nn.attention.sdpa_kernel(SDPBackend.MATH)'
    )


# Stands in the graph for a backward op, so that a second derivative is an error and not zero.
_apply_backward = compat.applier(
    "PackattnGradient",
    forward=lambda ctx, run, *inputs: run(inputs),
    backward=_refuse_second_derivative,
    jvp=_refuse_forward_mode,
)
