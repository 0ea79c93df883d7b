"""Walks through a model's modules and hooks, and holds each against the allow-list."""

import functools
import re
import sys
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.fsdp import FSDPModule

from packattn.compat.torch import child_modules, global_hooks, has_per_sample_weight, module_hooks
from packattn.compat.transformers import accelerate_hooks, has_hub_kernel
from packattn.hf.models import allow_list
from packattn.hf.models.allow_list import home, is_vouched, is_within, strangers
from packattn.hf.models.signature import shipped_classes
from packattn.hf.reason import Reason

NOISE = re.compile("drop|jitter|noise")


class Layers(NamedTuple):
    """What a walk has found."""

    obstacle: Reason | None
    noise: str | None
    """A module that draws random numbers for each token."""
    vouched: frozenset[tuple[int, bool]]
    """The code that is known by the user's word alone, each with whether its module is training."""
    directions: frozenset[bool]
    """The `is_causal` of the attention layers."""
    neftune: Any
    """The embedding to which NEFTune adds its noise."""
    is_sharded: bool


def walk(model: Any, modules: Iterable[Any], also: tuple[type, ...] = (), hooks: Iterable[Any] = ()) -> Layers:
    """Through these modules of a model and all beneath them, and these further hooks.

    `also` are the classes of torch's that the model's own layers may hold, beside those on the allow-list.

    Hooks and modules come and go, and dropout is switched, so this runs for each batch.
    """
    found = _Walk(_model_homes(model.__class__), also)
    for hook in (*global_hooks(), *hooks):
        found.check_code(hook, allow_list.HOOKS, "hook", model)
    for base in shipped_classes(type(model)):  # A script may patch the class after the model is wrapped.
        found.check_code(vars(base).get("forward"), allow_list.HEADS, "forward", model)
    for name in found.homes:
        for key, function in tuple(vars(sys.modules[name[:-1]]).items()):
            if isinstance(function, FunctionType) and not key.startswith("__"):  # Dynamo keeps its graphs here too.
                found.check_code(function, allow_list.LIBRARIES, "function", model)
    found.visit(modules, model, False)
    if model.training:
        found.check_noise(model, vars(model))
    noise = found.noise or ("attention" if model.training and getattr(model.config, "attention_dropout", 0) else None)
    sets = frozenset(found.vouched), frozenset(found.directions)
    return Layers(found.obstacle, noise, *sets, found.neftune, found.is_sharded or _is_sharded(type(model)))


def has_unknown_hooks(modules: Iterable[Any]) -> bool:
    """On these modules or beneath them, vouched for or not."""
    hooks = (hook for module in modules for each in module.modules() for hook in module_hooks(vars(each)))
    return any(strangers(hook, allow_list.HOOKS) for hook in hooks)


@functools.cache
def _model_homes(cls: Any) -> tuple[str, ...]:
    """The modelling modules of a model, and those from which they import a layer, in the allow-list's form."""
    own = [base.__module__ for base in shipped_classes(cls)]
    values = [value for name in own for value in vars(sys.modules[name]).values()]
    layers = [value for value in values if isinstance(value, type) and issubclass(value, nn.Module)]
    lent = [layer.__module__ for layer in layers if layer.__module__.startswith("transformers.models.")]
    return tuple(dict.fromkeys(f"{name}." for name in own + lent))


class _Walk:
    def __init__(self, homes: tuple[str, ...], also: tuple[type, ...]) -> None:
        self.homes, self.also = homes, also
        self.obstacle: Reason | None = None
        self.noise: str | None = None
        self.vouched: set[tuple[int, bool]] = set()
        self.directions: set[bool] = set()
        self.neftune: Any = None
        self.is_sharded = False

    def visit(self, modules: Iterable[Any], parent: Any, is_covered: bool) -> None:
        """The user's word for a class covers the classes of the modules that it holds."""
        for module in modules:
            if module is None:
                continue
            cls: Any = type(module)
            own = vars(module)
            covers = is_covered
            if not _is_listed(cls, cls.forward, self.homes):
                covers = self.check_class(module, parent, is_covered)
            if "forward" in own:
                self.check_forward(module, own)
            for hook in module_hooks(own):
                self.check_hook(module, hook)
            if own.get("lora_variant") or "sample_at_inference" in own:
                self.check_adapter(module, own)
            if own.get("scale_grad_by_freq") or has_per_sample_weight(own):
                self.obstacle = Reason(f"the gradient of its {cls.__name__} depends on the batch's rows")
            if "is_causal" in own:
                self.directions.add(bool(own["is_causal"]))
            if own["training"] and not self.noise:
                self.check_noise(module, own)
            if children := child_modules(own):
                self.visit(children, module, covers)

    def refuse(self, what: str, argument: str) -> None:
        remedy = f"If it acts on each token alone, call packattn.tokenwise({argument})"
        self.obstacle = self.obstacle or Reason(f"packattn cannot tell whether {what} mixes tokens", remedy)

    def check_class(self, module: Any, parent: Any, is_covered: bool) -> bool:
        cls: Any = type(module)
        if _is_sharded(cls):  # FSDP2 gives a module a subclass of its own.
            cls, self.is_sharded = cls.__bases__[-1], True
        is_adapter = cls.__module__.startswith("peft.")
        if is_vouched(cls) or (is_covered and not is_adapter):
            self.vouched.add((id(cls), module.training))
            return True
        is_shipped = is_within(type(parent).__module__, self.homes) or type(parent) in self.also
        if _is_listed_class(cls, self.homes) or is_vouched(cls.forward):
            self.check_code(cls.forward, _forward_homes(cls), "forward", module)
        elif is_adapter:
            self.obstacle = Reason(f"PEFT's {cls.__module__.split('.')[2]} does not act on each token alone")
        elif not (is_shipped and (cls in self.also or (cls is nn.Softmax and module.dim == -1))):
            self.refuse(f"the layer {cls.__name__} from {cls.__module__}", "type(the_layer)")
        return is_covered

    def check_forward(self, module: Any, own: dict[str, Any]) -> None:
        """One that the instance has been given."""
        forwards = [own["forward"], *accelerate_hooks(own)]
        if has_hub_kernel(own):
            if any(isinstance(child, nn.Conv1d) for child in module.children()):
                cause = f"a kernel from the hub has replaced {type(module).__name__}, which mixes tokens"
                self.obstacle = Reason(cause, "Load the model with use_kernels=False")
            forwards = forwards[1:-1]
        for forward in forwards:
            known = _forward_homes(module.__class__)
            if isinstance(forward, MethodType) and forward.__self__ is not module:
                known = allow_list.PLUMBING
            self.check_code(forward, known, "forward", module)

    def check_hook(self, module: Any, hook: Any) -> None:
        if is_within(home(hook), allow_list.NOISY_HOOKS):
            self.neftune = module
            self.noise = self.noise or ("NEFTune" if module.training else None)
        self.check_code(hook, allow_list.HOOKS, "hook", module)

    def check_code(self, code: Any, known: tuple[str, ...], kind: str, module: Any) -> None:
        for part in strangers(code, known):
            name = getattr(part, "__name__", type(part).__name__)
            if is_vouched(part):
                self.vouched.add((id(getattr(part, "__code__", type(part))), module.training))
            elif home(part).startswith("peft.") and kind == "hook":
                self.obstacle = self.obstacle or Reason(f"PEFT's hook {name} works row by row")
            else:
                name = getattr(getattr(part, "__code__", None), "co_name", name)
                self.refuse(f"the {kind} {name} of {type(module).__name__}", f"the_{kind}")

    def check_adapter(self, module: Any, own: dict[str, Any]) -> None:
        for variant in own.get("lora_variant", {}).values():
            if not type(variant).__name__.startswith(allow_list.LORA_VARIANTS):
                self.obstacle = Reason(f"PEFT's {type(variant).__name__} does not act on each token alone")
        if "sample_at_inference" in own and (module.training or any(own["sample_at_inference"].values())):
            self.noise = "PVeRA"

    def check_noise(self, module: Any, own: dict[str, Any]) -> None:
        if type(module) in allow_list.TORCH_LAYERS:
            names: tuple[str, ...] = ("p",) if "p" in own else ()
        else:
            names = _noise_settings(tuple(own))
        for name in names:
            if isinstance(own[name], float | int) and own[name] > 0:
                self.noise = type(module).__name__


@functools.cache
def _is_listed(cls: Any, forward: Any, homes: tuple[str, ...]) -> bool:
    """Whether a class is known, and has the `forward` that it came with. A script may replace that at any time."""
    return _is_listed_class(cls, homes) and not _is_sharded(cls) and not strangers(forward, _forward_homes(cls))


def _is_listed_class(cls: Any, homes: tuple[str, ...]) -> bool:
    return cls in allow_list.TORCH_LAYERS or is_within(cls.__module__, (*homes, *allow_list.LAYERS))


def _is_sharded(cls: Any) -> bool:
    return FSDPModule in cls.__bases__


@functools.cache
def _forward_homes(cls: Any) -> tuple[str, ...]:
    """Where a `forward` of this class may come from."""
    own = (f"{base.__module__}." for base in cls.__mro__ if base.__module__.startswith(("torch.", "transformers.")))
    return *own, *allow_list.LAYERS, *allow_list.PLUMBING


@functools.cache
def _noise_settings(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(NOISE.search, names))
