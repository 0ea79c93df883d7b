"""The inner ops: `plan`, `plan_tree` and `plan_intervals` make a plan, and `attend` runs on one. Each has a fake."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from packattn import backends, checks
from packattn.intervals import find_documents
from packattn.plan import MAX_TOKENS, Cuts, Plan, empty_intervals_plan, empty_plan
from packattn.problem import Gradients, Problem, empty_gradients, empty_outputs, lse_dtype

# The compiler may hand an op any strides: the backends copy what they cannot read, and outputs are contiguous.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
PLAN = "Tensor queries, Tensor keys, Tensor slots"
INPUTS = (
    f"Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? seed, {PLAN}, "
    "str cuts, float? scale, float softcap, float dropout_p"
)

library = torch.library.Library("packattn", "DEF")


def reach(window_size: Sequence[int]) -> tuple[int, int]:
    """A window as the planners take it: unlimited is a distance that no document has."""
    left, right = window_size
    return left if 0 <= left < MAX_TOKENS else MAX_TOKENS, right if 0 <= right < MAX_TOKENS else MAX_TOKENS


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling a function that runs eagerly, and all that it calls.

    Dynamo compiles whatever Python runs beneath a frame that it gave up on, and would free tensors whose addresses are
    still in use. `torch.compiler.disable` prevents that too, but imports the compiler and slows every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def implement(name: str, function: Callable[..., Any], dispatch_key: str, with_keyset: bool = False) -> None:
    hide_from_dynamo(function)
    library.impl(name, function, dispatch_key, with_keyset=with_keyset)


def define(schema: str, real: Any, fake: Any) -> None:
    name = library.define(schema, tags=TAGS)
    implement(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"packattn::{name}", fake, lib=library)


def plan_offsets(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    query_tokens: int,
    key_tokens: int,
    window_size: Sequence[int],
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_offsets(cu_seqlens, cu_seqlens_k, (query_tokens, key_tokens), device)
    checks.check_window(window_size)
    return backends.plan_offsets(cu_seqlens, cu_seqlens_k, query_tokens, key_tokens, reach(window_size), device)


def _plan_fake(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    query_tokens: int,
    key_tokens: int,
    window_size: Sequence[int],
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_offsets(cu_seqlens, cu_seqlens_k, (query_tokens, key_tokens), device)
    checks.check_window(window_size)
    return empty_plan(cu_seqlens.shape[0] - 1, query_tokens, key_tokens, device)


def _plan_tree(
    cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device
) -> tuple[Tensor, ...]:
    checks.check_tree(cu_seqlens, parents, tokens, window, device)
    return backends.plan_tree(cu_seqlens, parents, tokens, reach((window, 0))[0], device)


def _plan_tree_fake(
    cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device
) -> tuple[Tensor, ...]:
    checks.check_tree(cu_seqlens, parents, tokens, window, device)
    return empty_plan(parents.shape[0], tokens, tokens, device)


def _plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> tuple[Tensor, ...]:
    checks.check_intervals(first, last, until, key_tokens)
    if first.is_cpu:
        return backends.cpu.plan_intervals(first, last, until, key_tokens)
    documents = find_documents(first, last, until, key_tokens)
    return documents.queries, documents.keys, backends.plan_documents(documents)


def _plan_intervals_fake(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> tuple[Tensor, ...]:
    checks.check_intervals(first, last, until, key_tokens)
    return empty_intervals_plan(first, key_tokens)


def make_problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
    cuts: Cuts,
    scale: float | None,
    softcap: float,
    dropout_p: float,
    own_plan: bool = False,
) -> Problem:
    """`own_plan` says that `plan_offsets` has just made the plan for these tensors, so that it needs no check."""
    checks.check_tensors(query, key, value, slots)
    if not own_plan:
        checks.check_plan(query, key, queries, keys, slots)
        queries, keys, slots = queries.contiguous(), keys.contiguous(), slots.contiguous()
    checks.check_options(query, scale, softcap, sinks, dropout_p, seed)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    if sinks is not None:
        sinks = sinks.to(lse_dtype(query)).contiguous()
    plan = Plan(queries, keys, slots, cuts)
    return Problem(query, key, value, plan, scale, softcap, sinks, dropout_p, seed if dropout_p else None)


def run_forward(problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse = empty_outputs(problem.query, problem.value)
    backends.choose(problem.query).forward(problem, out, lse)
    return out, lse


def run_backward(problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    gradients = empty_gradients(problem.query, problem.key, problem.value, lse)
    backends.choose(problem.query).backward(problem, out, lse, grad_out, grad_lse, gradients)
    return gradients


def _attend(*inputs: Any) -> tuple[Tensor, Tensor]:
    return run_forward(make_problem(*inputs))


def _attend_fake(*inputs: Any) -> tuple[Tensor, Tensor]:
    problem = make_problem(*inputs)
    return empty_outputs(problem.query, problem.value)


def attend_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *inputs: Any
) -> tuple[Tensor, ...]:
    problem = make_problem(*inputs)
    checks.check_results(problem.query, problem.value, grad_out, grad_lse, out, lse)
    gradients = run_backward(
        problem, out, lse.contiguous(), grad_out, None if grad_lse is None else grad_lse.contiguous()
    )
    return *gradients[:3], _sink_gradient(problem.sinks, lse, gradients.delta)


def _sink_gradient(sinks: Tensor | None, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient in each row is its probability times `-delta`."""
    if sinks is None:
        return lse.new_empty(0)
    # A sink of -inf has no weight, even in a row whose lse is -inf too.
    weights = (sinks[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
    terms = (weights * delta).movedim(-2, 0).flatten(1)
    # On the CPU the order of a sum depends on the thread count, and that of a running sum does not.
    return -(torch.nn.functional.pad(terms, (1, 0)).cumsum(1)[:, -1] if terms.is_cpu else terms.sum(1))


def _attend_backward_fake(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *inputs: Any
) -> tuple[Tensor, ...]:
    query, key, value, sinks = inputs[:4]
    return *empty_gradients(query, key, value, lse)[:3], lse.new_empty(0 if sinks is None else sinks.shape)


define(
    "plan(Tensor cu_seqlens, Tensor? cu_seqlens_k, SymInt query_tokens, SymInt key_tokens, SymInt[] window_size, "
    f"Device device) -> ({PLAN})",
    plan_offsets,
    _plan_fake,
)
define(
    f"plan_tree(Tensor cu_seqlens, Tensor parents, SymInt tokens, SymInt window, Device device) -> ({PLAN})",
    _plan_tree,
    _plan_tree_fake,
)
define(
    f"plan_intervals(Tensor first, Tensor last, Tensor? until, SymInt key_tokens) -> ({PLAN})",
    _plan_intervals,
    _plan_intervals_fake,
)
define(f"attend({INPUTS}) -> (Tensor out, Tensor lse)", _attend, _attend_fake)
define(
    f"attend_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {INPUTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    attend_backward,
    _attend_backward_fake,
)
