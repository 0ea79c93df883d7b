"""Turns results into Markdown, JSON and a chart. `python bench/report.py RESULTS.json` redraws saved results."""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from tabulate import tabulate

from modelled.tables import count_rows, kernel_rows, notice
from provenance import describe_source, source
from reporting.chart import draw
from reporting.ratios import OURS, Result, fastest_peer, grouped, speedup, timed

PACKAGES = (
    *("packattn", "triton", "nvidia-cudnn-frontend", "flash-attn", "flash-attn-3", "flash-attn-4"),
    *("fla-core", "flash-qla", "causal-conv1d"),
)
NOISY_SPREAD = 0.1
MODELLED_COLUMNS = (
    *("fwd ms", "fwd+bwd ms", "over floor", "TFLOP/s", "our speed-up"),
    *("packattn ms", "peer ms", "speed-up", "fwd speed-up"),
)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def environment(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    hardware = f"{processor()} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    if device == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        hardware = torch.cuda.get_device_name()
        if os.environ.get("GPUSIM"):
            hardware = "a simulated GPU, whose times mean nothing"
    date = datetime.date.today().isoformat()
    return {"hardware": hardware, "host": processor(), "date": date, "versions": versions, "source": source(device)}


def heading(run: dict[str, Any]) -> str:
    """When a run was made, of which code, and with what."""
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['date']}; {describe_source(run)}; {versions}."


def digits(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-3 else f"{value:.4f}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def spread(timing: dict[str, float]) -> float:
    return (timing["high"] - timing["low"]) / timing["median"] / 2


def milliseconds(timing: dict[str, float]) -> str:
    return digits(timing["median"] * 1e3) + (f" ±{spread(timing):.0%}" if timing["samples"] > 1 else "")


def labelled(result: Result, row: dict[str, str]) -> dict[str, str]:
    """The row, with each modelled figure's heading saying so."""
    marked = MODELLED_COLUMNS if result.get("modelled") else ()
    return {
        f"modelled {column.removeprefix('our ')}" if column in marked else column: cell for column, cell in row.items()
    }


def table(rows: list[dict[str, str]]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True)


def detail_row(result: Result, name: str) -> dict[str, str]:
    entry, floor = result["contenders"][name], result["h100_floor"]
    unit, scale = ("TFLOP/s", 1e12) if floor else ("GFLOP/s", 1e9)
    rates = [digits(flops / entry[step]["median"] / scale) for step, flops in result["flops"].items()]
    ratios = [times(speedup(result, step, name)) for step in result["flops"]]
    return {
        "workload": result["workload"],
        "contender": name,
        "fwd ms": milliseconds(entry["forward"]),
        "fwd+bwd ms": milliseconds(entry["both"]),
        **({"over floor": times(entry["both"]["median"] / floor["both"])} if floor else {}),
        unit: " / ".join(rates),
        "peak MiB": f"{entry['peak_bytes'] / 2**20:,.0f}",
        **({"setup ms": f"{entry['setup'] * 1e3:,.1f}"} if "setup" in entry else {}),
        "our speed-up": " / ".join(ratios) if name != OURS and all(ratios) else "",
    }


def verdict(ratio: float | None, target: float | None) -> str:
    if ratio is None or target is None:
        return ""
    return f"{target:.3g}x {'met' if ratio >= target else 'missed'}"


def summary_row(result: Result) -> dict[str, str]:
    entries, peer, floor = timed(result), fastest_peer(result, "both"), result["h100_floor"]
    return {
        "workload": result["workload"],
        "documents": f"{result['documents']:,}",
        **({"H100 floor ms": digits(floor["both"] * 1e3)} if floor else {}),
        "packattn ms": milliseconds(entries[OURS]["both"]) if OURS in entries else "failed",
        "fastest peer": peer or "none",
        "peer ms": milliseconds(entries[peer]["both"]) if peer else "",
        "speed-up": times(speedup(result, "both")),
        "target": verdict(speedup(result, "both"), result["target"]),
        "fwd speed-up": times(speedup(result, "forward")),
    }


def mean_speedup(results: list[Result], step: str) -> float | None:
    """The geometric mean, unless a case has no ratio."""
    ratios = [ratio for result in results if (ratio := speedup(result, step))]
    return geometric_mean(ratios) if len(ratios) == len(results) else None


def summary(results: list[Result]) -> str:
    rows = [summary_row(result) for result in results]
    if len(results) > 1:
        mean, targets = mean_speedup(results, "both"), [result["target"] for result in results]
        target = results[0].get("mean_target") or (geometric_mean(targets) if all(targets) else None)
        means = {"speed-up": times(mean), "fwd speed-up": times(mean_speedup(results, "forward"))}
        rows.append({"workload": "geometric mean", "target": verdict(mean, target), **means})
    typical = median([spread(entry["both"]) for result in results for entry in timed(result).values()] or [0])
    warning = f"\n\nThe samples typically vary by ±{typical:.0%}, so these ratios are unreliable. Was the machine busy?"
    if results[0].get("modelled"):
        rows = [{column: cell for column, cell in row.items() if column != "target"} for row in rows]
    return table([labelled(results[0], row) for row in rows]) + warning * (typical > NOISY_SPREAD)


def absences(results: list[Result]) -> str:
    """Who was not timed, why, and where."""
    places = defaultdict(list)
    for result in results:
        for name, entry in result["contenders"].items():
            for outcome in entry.keys() & {"skipped", "failed"}:
                places[name, outcome, entry[outcome]].append(result)
    lines = []
    for (name, outcome, reason), found in places.items():
        labels = dict.fromkeys(
            shape_label(result) if all(result in found for result in group) else case_label(result)
            for group in grouped(results).values()
            for result in group
            if result in found
        )
        where = "" if len(found) == len(results) else f" on {', '.join(labels)}"
        lines.append(f"- {name} {'FAILED' if outcome == 'failed' else outcome}{where}: {reason}")
    return "\n".join(lines)


def kernels(results: list[Result]) -> str:
    """What each contender that has a choice chose, and where."""
    places = defaultdict(list)
    for result in results:
        for name, entry in timed(result).items():
            if entry.get("kernels"):
                places[name, entry["kernels"]].append(result["workload"])
    return "\n".join(
        f"- {name}{'' if len(found) == len(results) else ' on ' + ', '.join(found)} ran {choice}"
        for (name, choice), found in sorted(places.items(), key=lambda item: (item[0][0] != OURS, item[0][0]))
    )


def peers_timed(results: list[Result]) -> tuple[list[str], list[str]]:
    """The peers that were timed on some workload, and those that were asked for and timed on none."""
    asked = dict.fromkeys(name for result in results for name in result["contenders"] if name != OURS)
    ran = [name for name in asked if any(name in timed(result) for result in results)]
    return ran, [name for name in asked if name not in ran]


def verb(results: list[Result]) -> str:
    return "modelled" if any(result.get("modelled") for result in results) else "timed"


def roll_call(results: list[Result]) -> str:
    ran, absent = peers_timed(results)
    how = verb(results)
    return f"Peers {how}: {', '.join(ran) or 'none'}." + f" Not {how}: {', '.join(absent)}." * bool(absent)


def own_data(run: dict[str, Any]) -> str:
    documents, tokens, longest = (run["lengths"][name] for name in ("documents", "tokens", "longest"))
    text = f"Your lengths: {documents:,} documents and {tokens:,} tokens, with a longest of {longest:,}."
    pack = min(result["shape"]["tokens"] for result in run["results"])
    text += " The numbered packs are sampled from all of them, from the least work to the most." * (tokens > pack)
    return text + f" Those longer than a pack were cut to its {pack:,} tokens (--tokens)." * (longest > pack)


def shape_label(result: Result) -> str:
    """A run may have several standard shapes, which their titles' first words tell apart."""
    return result["title"].partition(",")[0] if result["variant"] == "standard" else result["variant"]


def case_label(result: Result) -> str:
    return result["workload"] if result["variant"] == "standard" else f"{result['variant']}/{result['workload']}"


def modelled_sections(groups: dict[str, list[Result]]) -> list[str]:
    counts = "Counted on the simulator, forward / backward. Bytes are those that kernels ask for, before any cache."
    busy = "From SMs to DRAM, each column is the modelled share of the launch for which that unit is busy."
    parts = []
    for section, text, rows_of in ("Counts", counts, count_rows), ("Every kernel", busy, kernel_rows):
        parts += [f"## {section}", text]
        for title, results in groups.items():
            parts += [f"### {title}", table([row for result in results for row in rows_of(result)])]
    return parts


def markdown(run: dict[str, Any]) -> str:
    """The summaries come last, where a terminal leaves them in view."""
    parts = [f"# packattn on {run['hardware']}", heading(run), notice(run) if "modelled" in run else ""]
    parts += ["## Every contender", "Pairs of figures are forward / forward plus backward."]
    groups = grouped(run["results"])
    for title, results in groups.items():
        rows = [labelled(result, detail_row(result, name)) for result in results for name in timed(result)]
        parts += [f"### {title}", table(rows), kernels(results)]
    if "modelled" in run:
        parts += modelled_sections(groups)
    if missing := absences(run["results"]):
        parts += [f"## Not {verb(run['results'])}", missing]
    parts += ["## Forward plus backward, against the fastest peer", own_data(run) if "lengths" in run else ""]
    for title, results in groups.items():
        parts += [f"### {title}", summary(results), roll_call(results)]
    return "\n\n".join(filter(None, parts)) + "\n"


def save(run: dict[str, Any], stem: Path) -> None:
    """Write `stem.json` and `stem.md`."""
    Path(f"{stem}.json").write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    Path(f"{stem}.md").write_text(markdown(run), encoding="utf-8")


def load(path: Path, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Saved results, or the command line's error."""
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        markdown(saved)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{path} holds no timings of attention or linear attention ({type(error).__name__}: {error})")
    return saved


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the tables and the chart of saved results again.")
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json")
    for path in parser.parse_args().results:
        saved = load(path, parser)
        path.with_suffix(".md").write_text(markdown(saved), encoding="utf-8")
        draw(saved, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
