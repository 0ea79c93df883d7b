"""Whether anything reads a backbone's results at its padding: the user's word, and what each backward shows."""

import functools

import torch
from torch import Tensor

from packattn.compat.torch import at_end_of_backward, is_batched
from packattn.hf.state import State, wrapped_models

READ = (
    "packattn: this loss reads the model's results at masked tokens, which packattn_auto had dropped because {}. "
    "So its gradients are wrong: take no step with them. The model computes its padding from now on. To have that "
    'from the start, mask the padding out of the loss, or load the model with attn_implementation="packattn"'
)


def ignore_padding(model: torch.nn.Module) -> None:
    """Say that nothing reads this model's results at masked tokens, so that `packattn_auto` drops them at once.

    It is for inference without labels, where no backward can show it, as in `SentenceTransformer.encode`. A backward
    that does read them still raises. A copy of the model needs the call again.

    Args:
        model: The model, or any module that holds it, such as a `PeftModel` or a `SentenceTransformer`.
    """
    if not (models := wrapped_models(model)):
        raise ValueError(
            f"packattn: {type(model).__name__} holds no model that uses packattn. "
            'Load it with attn_implementation="packattn_auto"'
        )
    for each in models:
        each.packattn_state.padding_is_read = False


def watch(result: Tensor, padding: Tensor, state: State, dropped_because: str | None) -> None:
    """Look at a result's gradient where `padding` is true, which broadcasts over all its dimensions but the last.

    If the padding was dropped, a gradient there raises. If it was computed, the model learns whether it may be dropped.
    """
    if result.requires_grad:
        result.register_hook(functools.partial(_look, padding, state, dropped_because))


def _look(padding: Tensor, state: State, dropped_because: str | None, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    size = torch.maximum(gradient.amax(-1), -gradient.amin(-1))
    # Under a loss scaler an overflow makes NaN of zeros too. That is not a read, and no evidence of the opposite.
    finite, padding = size.isfinite(), padding.to(size.device)
    found = finite & (size > 0)
    if is_batched(gradient):
        # Nothing can bring these flags to the host, so a read of dropped padding shows as NaN.
        return gradient * torch.where((found & padding).any(), torch.nan, 1) if dropped_because else None
    flags = torch.stack([(found & padding).any(), found.any() & finite.all()]).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(size.device).record_event() if size.is_cuda else None

    def conclude() -> None:
        if copied is not None:
            copied.synchronize()
        is_read, is_telling = flags.tolist()
        if is_read:
            state.padding_is_read = True
            if dropped_because:
                raise ValueError(READ.format(dropped_because))
        elif is_telling and not dropped_because and state.padding_is_read is None:
            state.padding_is_read = False

    at_end_of_backward(conclude)
    return None
