"""The peers that search for their settings. They search on a small pack, as the whole one would take hours."""

import itertools
from dataclasses import replace
from functools import cache

import torch
from gpusim_clock import multiprocessors
from torch import Tensor

from cases import linear
from cases.workloads import Case, fit
from modelled.clock import faults, run_once, seconds
from peers import Attend, flex
from peers.common import described
from runner.checking import Inputs, random_inputs

FLEX_TOKENS = 4096
FLA_LENGTHS = (1024, 1024)


def flex_sample(case: Case) -> Case:
    """One key head's group, on the pack's first documents. None takes over half, so that the others have a say."""
    shape, lengths = case.shape, case.lengths
    if shape.tokens > FLEX_TOKENS:
        lengths = fit(itertools.cycle(min(length, FLEX_TOKENS // 2) for length in lengths), FLEX_TOKENS)
    heads = shape.heads // shape.key_heads
    return replace(case, shape=replace(shape, tokens=sum(lengths), heads=heads, key_heads=1), lengths=lengths)


def flex_trial(function: Attend, inputs: Inputs) -> tuple[list[Tensor], float, float]:
    call = run_once(function, inputs)
    return call.results, seconds(call.forward), seconds(call.backward)


def tuned_flex(case: Case, inputs: Inputs) -> Attend:
    """The best block size, with its best forward and backward. The sample gets its own share of the card."""
    sample = flex_sample(case)
    binders = {block: flex.binder(sample, block) for block in flex.CANDIDATES}
    sample_inputs, found, failures = random_inputs(sample.shape), {}, []
    part = sample.shape.tokens / case.shape.tokens / case.shape.key_heads
    with multiprocessors(max(1, round(part * torch.cuda.get_device_properties().multi_processor_count))):
        for block, bind in binders.items():
            try:
                found[block] = flex.search(sample, sample_inputs, block, bind, flex_trial)
            except flex.NoCandidate as error:
                failures.append(error)
    if not found:
        raise failures[0]
    block = min(found, key=lambda each: found[each].seconds)
    function = flex.binder(case, block)(found[block].options)

    def attend(*tensors: Tensor) -> Tensor:
        # The backward is compiled with the forward, so that it too finds the defaults cut.
        with flex.defaults_cut_to(block), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            return function(*tensors)

    tried, total = sum(each.tried for each in found.values()), sum(map(len, flex.CANDIDATES.values()))
    return described(attend, lambda: f"blocks of {block} with {flex.choice(found[block].options, tried, total)}")


def tuned_fla(case: linear.LinearCase, inputs: Inputs) -> Attend:
    """Its autotuners choose once for a shape, whatever the documents are, as they do on a GPU."""
    attend = linear.fla(case, inputs)
    choice = tune_fla(replace(case.shape, tokens=sum(FLA_LENGTHS)))
    return described(attend, lambda: choice)


@cache
def tune_fla(shape: linear.LinearShape) -> str:
    sample, inputs = linear.LinearCase("", "", shape, FLA_LENGTHS, None), linear.random_inputs(shape)
    faults.clear()
    run_once(linear.fla(sample, inputs), inputs)
    passed_over = (f", less {count} of {kernel} that the simulator stops" for kernel, count in faults.items())
    return "its autotuners' best settings" + "".join(passed_over)
