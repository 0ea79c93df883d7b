"""`check_model`: does a packed row give what its documents give alone?"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from packattn.hf import NAMES, rounding

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_model(model: "PreTrainedModel", lengths: Sequence[int] = (37, 5, 70, 18)) -> float:
    """Run random documents packed, as the model is set up, and alone under eager attention.

    Returns the largest relative error of a document's output. Raises `ValueError`, with the cause and the first module
    that differs, if one document reaches another or the error is more than rounding. Choose `lengths` longer than the
    model's windows to exercise those too.
    """
    from packattn.hf.models.profile import profile_of

    if len(lengths) < 2 or min(lengths) < 1:
        raise ValueError(f"packattn: lengths must hold at least two lengths of 1 or more, got {tuple(lengths)}")
    embedding = model.get_input_embeddings()
    allowed = torch.ones(model.config.get_text_config().vocab_size)
    for name, token in (model.config.to_dict() | model.config.get_text_config().to_dict()).items():
        if name.endswith(("_token_id", "_token_index")) and isinstance(token, int) and 0 <= token < len(allowed):
            allowed[token] = 0
    ids = allowed.multinomial(sum(lengths), True, generator=torch.Generator().manual_seed(0))[None].to(model.device)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(ids) + profile_of(model).first_position

    with _evaluating(model), torch.compiler.set_stance("force_eager"):
        with _recording(model, sum(lengths)) as packed_trace, _tapping(embedding) as tapped, torch.enable_grad():
            packed = model(input_ids=ids, position_ids=positions)[0]
            leaks = _leaks(packed, tapped[0], lengths)
        # The last document has the most before it, so it is the one that is traced.
        with _eager(model), torch.no_grad():
            *others, last = ids.split(list(lengths), 1)
            alone = [model(input_ids=document)[0] for document in others]
            with _recording(model, lengths[-1]) as alone_trace:
                alone.append(model(input_ids=last)[0])

    tolerance = rounding.tolerance(model)
    error = max(_error(*pair) for pair in zip(packed.detach().split(list(lengths), 1), alone, strict=True))
    if not leaks and error <= tolerance:
        return error
    differing = (
        name
        for name, output in alone_trace.items()
        if name in packed_trace and not _error(packed_trace[name][:, -lengths[-1] :], output) <= tolerance
    )
    raise ValueError(_explain(model, error, leaks, next(differing, None)))


def _explain(model: "PreTrainedModel", error: float, leaks: bool, module: str | None) -> str:
    from packattn.compat.transformers import backend

    implementation = backend(model.config.get_text_config())
    if implementation not in NAMES:
        cause = f'It uses {implementation} attention: load it with attn_implementation="packattn"'
    elif leaks:
        cause = "One document reaches another, through a layer that mixes tokens. Pad its batches, and do not pack them"
    else:
        cause = (
            "No document reaches another, so its result depends on where it lies in the row, or its attention has a "
            "term that packattn is not told of. Do not pack it, and compare a padded batch with eager attention"
        )
    place = "" if module is None else f", first in {module} ({type(model.get_submodule(module)).__name__})"
    return f"packattn: packed, {type(model).__name__} differs from its documents alone by {error:.1e}{place}. {cause}"


def _leaks(output: Tensor, embeddings: Tensor, lengths: Sequence[int]) -> bool:
    """A gradient shows a leak of any size, where rounding would hide a small one in the outputs."""
    begin, end = lengths[0], lengths[0] + lengths[1]
    (gradient,) = torch.autograd.grad(output[:, begin:end].float().square().sum(), embeddings)
    gradient = gradient.reshape(sum(lengths), -1)
    return bool(gradient[:begin].any() or gradient[end:].any())


def _error(actual: Tensor, expected: Tensor) -> float:
    return float(rounding.relative_errors(actual[None], expected[None]))


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _eager(model: "PreTrainedModel") -> Iterator[None]:
    from packattn.compat.transformers import backend

    config = model.config
    before = {name: backend(part) for name in config.sub_configs if (part := getattr(config, name))}
    before[""] = backend(config)
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(before)


@contextmanager
def _tapping(embedding: torch.nn.Module) -> Iterator[list[Tensor]]:
    """Make the token embeddings differentiable, even in a frozen model."""
    tapped: list[Tensor] = []

    def tap(module: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
        tapped.append(output.detach().requires_grad_())
        return tapped[-1].clone()

    with embedding.register_forward_hook(tap):
        yield tapped


@contextmanager
def _recording(model: torch.nn.Module, tokens: int) -> Iterator[dict[str, Tensor]]:
    """The `[1, tokens, ...]` output of each module, in the order in which they finish."""
    trace: dict[str, Tensor] = {}

    def record(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and output.shape[:2] == (1, tokens):
            trace.setdefault(name, output.detach().to("cpu", copy=True))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield trace
