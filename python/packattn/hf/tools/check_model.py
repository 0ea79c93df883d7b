"""`check_model`: does packattn give this model what another backend gives it?"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packattn.hf import NAMES, rounding
from packattn.hf.batch.documents import IGNORED_LABEL, document_lengths
from packattn.hf.state import State, wrapped_models
from packattn.hf.tools.helpers import REDUNDANT, read_inputs, token_dim

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_model(
    model: "PreTrainedModel", lengths: Sequence[int] = (37, 5, 70, 18), batch: Mapping[str, Any] | None = None
) -> float:
    """Run random documents packed, as the model is set up, and alone under eager attention.

    Returns the largest relative error of a document's output. Raises `ValueError`, with the cause and the first module
    that differs, if one document reaches another or the error is more than rounding. Choose `lengths` longer than the
    model's windows to exercise those too.

    With a `batch` of the model's keyword arguments, it runs that instead, with all the packing that `packattn_auto`
    would ever do. It compares the output at real tokens, the loss and the gradients with the default backend's, which
    gets each document of a packed batch in a row of its own.
    """
    if not hasattr(model, "get_input_embeddings") or not hasattr(getattr(model, "config", None), "get_text_config"):
        raise TypeError(
            f"packattn: model must be a transformers model, got a {type(model).__name__}. Pass the one within"
        )
    if batch is not None and not isinstance(batch, Mapping):
        raise TypeError(f"packattn: batch must map the model's keywords to its inputs, got a {type(batch).__name__}")
    with (
        _evaluating(model),
        _on_probation(model),
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
    ):
        return _check_documents(model, lengths) if batch is None else _check_batch(model, batch)


def _check_batch(model: "PreTrainedModel", batch: Mapping[str, Any]) -> float:
    from packattn.compat.transformers import backend

    if (name := backend(model.config.get_text_config())) not in NAMES and not wrapped_models(model):
        raise ValueError(f'packattn: the model uses {name} attention: load it with attn_implementation="packattn_auto"')
    read = read_inputs(batch, model.device)
    assert read.starts is not None and read.real is not None
    batch = {
        name: value.to(model.device, copy=True) if isinstance(value, Tensor) else value for name, value in batch.items()
    }
    apart, real = _apart(batch, read.starts, read.real) if read.starts.any() else (batch, read.real)
    with torch.no_grad():
        model(**batch)  # Prefixes are shared once the user's own layers have been seen to draw no noise.
    actual = _results(model, batch, read.real)
    with _on_backend(model, None):
        expected = _results(model, apart, real)
    errors = {name: _error(actual[name], expected[name]) for name in expected if name in actual}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > rounding.tolerance(model.dtype, model.device.type):
        raise ValueError(
            f"packattn: on this batch, {type(model).__name__}'s {worst} differs from the default backend's by "
            f"{errors[worst]:.1e}. A layer or hook mixes tokens, or depends on where a token lies in its row. Take "
            "back any packattn.tokenwise, and if the batch is packed, pad it instead"
        )
    return errors[worst]


def _apart(batch: dict[str, Any], starts: Tensor, real: Tensor) -> tuple[dict[str, Any], Tensor]:
    """A packed batch with each document in a row of its own, and which tokens of that are real."""
    lengths = document_lengths(starts, real).tolist()

    def rows(value: Tensor, fill: int = 0) -> Tensor:
        return pad_sequence(list(value.expand(*real.shape, *value.shape[2:])[real].split(lengths)), True, fill)

    apart = {name: value for name, value in batch.items() if name not in (*REDUNDANT, "position_ids", "attention_mask")}
    for name, value in apart.items():
        if isinstance(value, Tensor) and token_dim(name, value, (real.shape[0], real.shape[1])) == 1:
            apart[name] = rows(value, IGNORED_LABEL if name.endswith("labels") else 0)
    return apart | {"attention_mask": rows(real).long()}, rows(real)


def _results(model: "PreTrainedModel", batch: Mapping[str, Any], real: Tensor) -> dict[str, Tensor]:
    """The gradient is the loss's, or else that of a fixed sum of the output."""
    with torch.enable_grad():
        outputs = model(**{**batch, "return_dict": True})
        loss, output = outputs.get("loss"), next(value for name, value in outputs.items() if name != "loss")
        output = output[real] if output.shape[:2] == real.shape else output
        probe = (output.float() * torch.linspace(-1, 2, output.shape[-1], device=output.device)).sin().sum()
        found = {"output": output} if loss is None else {"output": output, "loss": loss}
        if parameters := [each for each in model.parameters() if each.requires_grad]:
            parts = torch.autograd.grad(probe if loss is None else loss, parameters, materialize_grads=True)
            # A sum over each row stands for a matrix, so that no second copy of the gradients is kept.
            found["gradient"] = torch.cat([_sketch(part).cpu() for part in parts])
    return found


def _sketch(gradient: Tensor) -> Tensor:
    gradient = torch.atleast_2d(gradient).flatten(1)
    return gradient.float() @ torch.arange(gradient.shape[1], device=gradient.device).square().float().cos()


def _check_documents(model: "PreTrainedModel", lengths: Sequence[int]) -> float:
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

    with _recording(model, sum(lengths)) as packed_trace, _tapping(embedding) as tapped, torch.enable_grad():
        packed = model(input_ids=ids, position_ids=positions)[0]
        leaks = _leaks(packed, tapped[0], lengths)
    # The last document has the most before it, so it is the one that is traced.
    with _on_backend(model, "eager"), torch.no_grad():
        *others, last = ids.split(list(lengths), 1)
        alone = [model(input_ids=document)[0] for document in others]
        with _recording(model, lengths[-1]) as alone_trace:
            alone.append(model(input_ids=last)[0])

    tolerance = rounding.tolerance(model.dtype, model.device.type)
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
    return float(rounding.relative_errors(actual.reshape(1, -1), expected.reshape(1, -1)))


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
def _on_probation(model: torch.nn.Module) -> Iterator[None]:
    """The model drops its padding, and afterwards has forgotten these calls."""
    states = {each: each.packattn_state for each in wrapped_models(model)}
    for each in states:
        each.packattn_state = State(padding_is_read=False)
    try:
        yield
    finally:
        for each, state in states.items():
            each.packattn_state = state


@contextmanager
def _on_backend(model: "PreTrainedModel", name: str | None) -> Iterator[None]:
    """None is the model's default."""
    from packattn.compat.transformers import backend, default_backend

    config = model.config
    before = {key: backend(part) for key in config.sub_configs if (part := getattr(config, key))}
    before[""] = backend(config)
    model.set_attn_implementation(name or default_backend(model))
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
