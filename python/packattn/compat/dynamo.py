"""The private names of Dynamo that the transformers backend uses. Without one, only its own feature is lost."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo

from packattn.compat import find

SETTING = "skip_fwd_side_effects_in_bwd_under_checkpoint"


def _trace() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


@torch.compiler.assume_constant_result
def allow_side_effects_under_checkpoint() -> None:
    """Let checkpointed code set a variable, until the present trace ends in any way. Call it only while compiling.

    With the `kernels` package, each attention layer sets and resets a variable, which would break the graph.
    """
    config = torch._dynamo.config
    with contextlib.suppress(AttributeError, ImportError):
        if not getattr(config, SETTING):
            _trace().output.add_cleanup_hook(lambda: setattr(config, SETTING, False))
            setattr(config, SETTING, True)


def never_a_graph_of_its_own(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo may trace through this function. After a graph break it runs eagerly, and what it calls is compiled."""
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def own_code(function: Any, cls: type) -> Callable[..., Any]:
    """Dynamo keeps only a few graphs for each code object, so give this closure one that is its class's alone."""
    function.__code__ = function.__code__.replace(co_name=f"{cls.__name__}_{function.__code__.co_name}")
    return function


@torch.compiler.assume_constant_result
def may_break_graph(warning: str) -> bool:
    """Whether the present trace allows a graph break. If it does not, this warns. Call it only while compiling."""
    try:
        allowed = not (_trace().one_graph or _trace().error_on_graph_break)
    except (AttributeError, ImportError):
        allowed = False
    if not allowed:
        warnings.warn(warning, stacklevel=1)
    return allowed


_maybe_mark_dynamic = find("torch._dynamo:maybe_mark_dynamic", "one graph for every length", lambda *_: None)
# Truthy within the call of a compiled function, even in a frame that runs eagerly.
is_intercepting = find("torch:_C._dynamo.eval_frame.get_eval_frame_callback", "sparing the head", lambda: True)


def mark_dynamic(value: Any, dim: int) -> None:
    """If this tensor goes into a graph, let that graph take any size along `dim`."""
    if isinstance(value, torch.Tensor):
        _maybe_mark_dynamic(value, dim % value.dim())
