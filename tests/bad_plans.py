"""Plans that no planner made. As a script it gives them to the GPU, each in its own process, as bad_offsets.py does."""

import multiprocessing
import sys

import torch

TOKENS = 512


def make_plan(device, rows=2):
    """Causal rows of one document and of two."""
    from packattn.api import plan_intervals

    positions = torch.arange(TOKENS, device=device).expand(rows, -1)
    first = torch.where(positions >= 300, 300, 0) * torch.arange(rows, device=device)[:, None]
    return plan_intervals(first, positions + 1, None, TOKENS)


def make_tree(device):
    from packattn.api import plan_tree

    return plan_tree(torch.tensor([0, 200, 400, TOKENS]), torch.tensor([-1, 0, 0]), TOKENS, -1, torch.device(device))


def with_spans(plan, change):
    return plan._replace(queries=change(plan.queries), keys=change(plan.keys))


def written(plan, name, index, value):
    getattr(plan, name)[index] = value
    return plan


def rounded(part):
    return part.bfloat16().int()


# Each takes the device. The last word of its name is the part that the error must name.
BAD_PLANS = {
    "the first row of a batch: slots": lambda on: with_spans(make_plan(on), lambda spans: spans[:1]),
    "the second row of a batch: slots": lambda on: with_spans(make_plan(on), lambda spans: spans[1:]),
    "fewer tokens: slots": lambda on: with_spans(make_plan(on), lambda spans: spans[:, :400]),
    "more tokens: slots": lambda on: with_spans(make_plan(on), lambda spans: spans.repeat(1, 2, 1)),
    "expanded rows: slots": lambda on: with_spans(make_plan(on, 1), lambda spans: spans.expand(3, -1, -1)),
    "fewer slots": lambda on: (plan := make_plan(on))._replace(slots=plan.slots[:5]),
    "rounded queries": lambda on: with_spans(make_plan(on, 1), rounded),
    "another plan's keys": lambda on: make_plan(on, 1)._replace(keys=make_tree(on).keys),
    "a span written in place: queries": lambda on: written(make_plan(on), "queries", (1, 7, 1), 2**30),
    "a slot written in place: slots": lambda on: written(make_plan(on), "slots", (3, 4), -1),
    "a tree without its cuts": lambda on: make_tree(on)._replace(cuts=""),
}


def attend_under(plan):
    from packattn.api import attend

    tokens = torch.zeros(*plan.queries.shape[:2], 2, 64, dtype=torch.bfloat16, device=plan.slots.device)
    return attend(tokens, tokens, tokens, plan)


def attend_on_the_gpu(fault):
    try:
        attend_under(BAD_PLANS[fault]("cuda"))
        torch.cuda.synchronize()
    except RuntimeError as error:
        print("stopped:", error, flush=True)


if __name__ == "__main__":
    sys.modules["transformers"] = None  # Each try would spend seconds importing it.
    import packattn  # noqa: F401

    for heading in BAD_PLANS:
        print("trying", heading, flush=True)
        process = multiprocessing.get_context("fork").Process(target=attend_on_the_gpu, args=(heading,))
        process.start()
        process.join()
