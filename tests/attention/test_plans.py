"""A plan that users hold: it may be moved or copied, and one that no planner could have made is refused."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bad_plans import BAD_PLANS, attend_under, make_plan, make_tree, rounded
from configs import build
from oracle import assert_accurate, offsets
from packattn.api import attend, plan_intervals, plan_tree
from packattn.plan import HEADER_ROWS, Plan, plan_pack, planners
from packattn.plan.verify import with_verified_plan
from test_trees import FOREST, grow


def moved(plan, device):
    return Plan(*(part.to(device, copy=True) for part in (plan.queries, plan.keys, plan.slots)), plan.cuts)


def written(plan):
    queries, keys, slots, _ = moved(plan, "cpu")
    return queries, keys, slots[: HEADER_ROWS + slots[HEADER_ROWS - 1, -1]]


def random_plans(device, count):
    """Of offsets, trees and intervals, with every kind of empty document, window, hole and padding."""
    device = torch.empty(0, device=device).device
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(count):
        lengths, key_lengths = ([draw.choice([0, 1, 5, 17, 130]) for _ in range(7)] for _ in range(2))
        window, tail = (draw.choice([-1, 0, 3, 140]), draw.choice([-1, 0, 2])), draw.choice([0, 3])
        tokens = sum(lengths) + tail, sum(key_lengths) + tail
        yield plan_pack(offsets(lengths), offsets(key_lengths), None, tokens, False, window, device)
        parents, path = [], [-1]
        for segment in range(len(lengths)):
            del path[draw.randint(1, len(path)) :]
            parents.append(path[-1])
            path.append(segment)
        yield plan_tree(offsets(lengths), torch.tensor(parents), tokens[0], window[0], device)
        first, widths, until = (torch.randint(-2, most, (2, 30), generator=generator) for most in (32, 6, 40))
        first = first.sort().values - widths.flip(1) * draw.randint(0, 1)
        yield plan_intervals(first.to(device), (first + widths).to(device), until.to(device), 30)


def test_every_planner_s_plans_pass_the_check(device):
    for plan in random_plans(device, 100 if device == "cpu" else 6):
        copy = moved(plan, device)
        assert with_verified_plan(copy).slots is copy.slots


@pytest.mark.cuda
def test_the_two_planners_write_the_same_plans():
    for on_cpu, on_gpu in zip(random_plans("cpu", 6), random_plans("cuda", 6), strict=True):
        torch.testing.assert_close(written(on_gpu), written(on_cpu))


@pytest.mark.cuda
@pytest.mark.parametrize("climb", [1, 3, 50], ids=["deep", "mixed", "wide"])
def test_a_gpu_plans_a_large_forest_as_the_cpu_does(climb):
    """More segments than the planner takes at once, described on the GPU."""
    draw, parents, path = random.Random(climb), [], [-1]
    for segment in range(1100):
        del path[max(len(path) - draw.choice([0, 0, draw.randint(0, climb)]), 1 + (draw.random() < 0.9)) :]
        parents.append(path[-1])
        path.append(segment)
    cu_seqlens, parents = offsets([draw.choice([0, 0, 1, 2]) for _ in parents]), torch.tensor(parents)
    tokens = int(cu_seqlens[-1]) + 3
    for window in (-1, 9):
        on_cpu, on_gpu = (plan_tree(cu_seqlens.to(on), parents.to(on), tokens, window, on) for on in ("cpu", "cuda"))
        torch.testing.assert_close(written(on_gpu), written(on_cpu))


@pytest.mark.cuda
@pytest.mark.skipif(os.environ.get("GPUSIM") != "1", reason="the simulator counts launches")
@pytest.mark.parametrize("count", [0, 3])
def test_a_tree_is_planned_in_two_launches(count):
    import gpusim

    cu_seqlens, parents = torch.arange(count + 1, device="cuda"), torch.arange(-1, count - 1, device="cuda")
    with gpusim.launches() as launches:
        plan = plan_tree(cu_seqlens, parents, 5, 1, "cuda")
    assert [launch["name"] for launch in launches] == ["relate_kernel", "tree_spans_kernel"]
    torch.testing.assert_close(written(plan), written(plan_tree(cu_seqlens.cpu(), parents.cpu(), 5, 1, "cpu")))


@pytest.mark.cuda
@pytest.mark.xdist_group("size128")
def test_a_tree_that_is_planned_on_the_cpu_serves_the_gpu():
    def on_a_moved_plan(query, key, value, cu_seqlens, parents, **_):
        plan = plan_tree(cu_seqlens.cpu(), parents.cpu(), len(query), -1, torch.device("cpu"))
        out, lse = attend(query[None], key[None], value[None], moved(plan, "cuda"))
        return out[0], lse[0]

    case = grow("size128", "cuda", (FOREST[0][:6], FOREST[1][:6]))
    assert_accurate(case, case.run(on_a_moved_plan))


def test_a_device_may_be_named_in_any_way(device):
    cu_seqlens, parents = torch.tensor([0, 3, 5], device=device), torch.tensor([-1, 0], device=device)
    for name in (torch.device(device), torch.device(device, 0), device):
        assert plan_tree(cu_seqlens, parents, 5, -1, name).slots.device == cu_seqlens.device
        assert torch.ops.packattn.plan(cu_seqlens, None, 5, 5, (-1, 0), name)[0].device == cu_seqlens.device


def test_a_plan_is_checked_once_and_a_planner_s_own_never(monkeypatch):
    checked, planner = [], planners.for_device(torch.device("cpu"))[0]
    monkeypatch.setattr(planner, "verify", checked.append)
    build("fp32", "cpu", [5, 70]).run()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            attend_under(make_plan("cpu")), attend_under(make_tree("cpu"))
    assert not checked
    copy = moved(make_plan("cpu"), "cpu")
    attend_under(copy), attend_under(copy)
    assert len(checked) == 1


@pytest.mark.parametrize("kept_bytes", [0, 4])
@pytest.mark.parametrize("name", ["queries", "keys", "slots"])
def test_a_sealed_plan_whose_storage_was_freed_is_named(name, kept_bytes):
    plan = make_plan("cpu")
    attend_under(plan)
    getattr(plan, name).untyped_storage().resize_(kept_bytes)
    with pytest.raises(ValueError, match=f"the plan's {name} has a storage of {kept_bytes} bytes"):
        attend_under(plan)


@pytest.mark.parametrize("fault", BAD_PLANS)
def test_a_bad_plan_is_named(fault):
    with pytest.raises(ValueError, match=rf"the plan's.*\b{fault.split()[-1]}\b"):
        attend_under(BAD_PLANS[fault]("cpu"))


@pytest.mark.cuda
def test_a_bad_plan_stops_the_gpu_with_its_name():
    script = Path(__file__).parents[1] / "bad_plans.py"
    run = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    reports = run.stdout.split("trying ")[1:]
    assert len(reports) == len(BAD_PLANS), run.stdout
    for report in reports:
        heading, _, output = report.partition("\n")
        assert "stopped: " in output and "assert" in output.lower(), report
        assert "the plan's" in output and heading.split()[-1] in output, report


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cuts", lambda plan: plan._replace(cuts="tree")),
        ("slots", lambda plan: plan._replace(slots=plan.slots[:1])),
        ("slots", lambda plan: plan._replace(slots=plan.slots.flatten())),
        ("slots", lambda plan: plan._replace(slots=plan.slots.float())),
        ("keys", lambda plan: plan._replace(keys=plan.keys[:1])),
    ],
)
def test_what_shapes_and_types_show_is_refused_on_the_host(device, name, change):
    with pytest.raises((TypeError, ValueError), match=f"the plan's {name}"):
        attend_under(change(make_plan(device)))


def test_no_word_of_a_plan_can_send_a_kernel_out_of_bounds():
    """Each wrong word is refused, or else leaves a plan under which every row is written. The sanitizers run this."""
    draw, refused = random.Random(0), 0
    for plan in random_plans("cpu", 60):
        plan = Plan(*written(plan), plan.cuts)
        part = draw.choice([part for part in (plan.queries, plan.keys, plan.slots) if part.numel()]).view(-1)
        part[draw.randrange(len(part))] += draw.choice([-(2**30), -200, -1, 1, 200, 2**30])
        query, key = (torch.ones(*spans.shape[:2], 1, 4, requires_grad=True) for spans in (plan.queries, plan.keys))
        try:
            out, _ = attend(query, key, key, plan)
        except ValueError:
            refused += 1
            continue
        out.sum().backward()
        assert ((out == 0) | ((out - 1).abs() < 1e-5)).all() and key.grad.isfinite().all()
    assert refused > 100


@pytest.mark.parametrize("cast", [torch.Tensor.half, torch.Tensor.long, rounded], ids=["half", "long", "rounded"])
def test_a_saved_tensor_hook_that_casts_the_plan_is_caught(cast):
    case = build("fp32", "cpu", [512])
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved if saved.is_floating_point() else cast(saved), lambda packed: packed
    )
    with hooks, pytest.raises((TypeError, ValueError), match="the plan's"):
        case.run()
