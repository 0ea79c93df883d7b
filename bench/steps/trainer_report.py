"""The tables of the trainers' benchmark."""

from typing import Any

import report

AUTO, BY_HAND = "packattn_auto", "packed by hand"
DISAGREES = f"it disagrees with {AUTO}"

# One case at one size. `steps` has each contender's timed steps, and `failed` the reasons of those that have none.
Result = dict[str, Any]


def is_whole(result: Result) -> bool:
    """Whether packattn_auto was timed beside another contender, and none got another loss."""
    return len(result["steps"]) > 1 and not any(DISAGREES in reason for reason in result["failed"].values())


def total(steps: list[dict[str, float]], name: str) -> float:
    return sum(step[name] for step in steps)


def speed_up(result: Result, name: str, clock: str) -> float:
    """Over the steps that both have run."""
    theirs = result["steps"][name]
    return total(theirs, clock) / total(result["steps"][AUTO][: len(theirs)], clock)


def label(result: Result) -> dict[str, str]:
    vocabulary = "{vocabulary:,}" + ", for {full_vocabulary:,}" * (result["vocabulary"] != result["full_vocabulary"])
    return {"step": result["title"], "layers": str(result["layers"]), "vocabulary": vocabulary.format(**result)}


def summary_row(result: Result, clock: str) -> dict[str, str]:
    steps, ours = result["steps"], result["steps"][AUTO]
    # One that fell far behind has fewer steps.
    rivals = [name for name in steps if name != AUTO]
    rival = min(rivals, key=lambda name: (-len(steps[name]), speed_up(result, name, clock)))
    ratios = [theirs[clock] / own[clock] for theirs, own in zip(steps[rival], ours, strict=False)]
    ratio, target = speed_up(result, rival, clock), result["target"]
    return label(result) | {
        "tokens given": f"{total(ours, 'tokens_given') / len(ours):,.0f}",
        "computed": f"{total(ours, 'tokens_computed') / len(ours):,.0f}",
        "against": rival,
        "speed-up": report.times(ratio),
        "by step": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "target": f"{target:.3g}x, {'met' if ratio >= target else 'MISSED'}" if target else "",
    }


def detail_row(result: Result, name: str) -> dict[str, str]:
    steps = result["steps"][name]
    return label(result) | {
        "contender": name,
        "steps": str(len(steps)),
        "wall s": report.digits(total(steps, "seconds") / len(steps)),
        "CPU s": report.digits(total(steps, "cpu_seconds") / len(steps)),
        "speed-up in wall time": report.times(None if name == AUTO else speed_up(result, name, "seconds")),
        "in CPU time": report.times(None if name == AUTO else speed_up(result, name, "cpu_seconds")),
    }


def markdown(record: dict[str, Any]) -> str:
    results = record["trainers"]
    title = "Steps under packattn_auto, in {dtype}, on {hardware}.".format(**record)
    if record["clock"] == "cpu_seconds":
        title += " The first table compares the process's CPU time."
    if record["scale"] != 1:
        title += f" Every length is scaled by {record['scale']}."
    failures = [
        "- {step}, {layers} layers, vocabulary {vocabulary}: ".format(**label(result)) + f"{name} has no result: {why}"
        for result in results
        for name, why in result["failed"].items()
    ]
    summary = report.table([summary_row(result, record["clock"]) for result in results if is_whole(result)])
    details = report.table([detail_row(result, name) for result in results for name in result["steps"]])
    return "\n\n".join(filter(None, [title, report.heading(record), summary, details, "\n".join(failures)])) + "\n"
