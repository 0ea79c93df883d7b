"""The private names of Dynamo that the transformers backend uses. Without one, only its own feature is lost."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo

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
