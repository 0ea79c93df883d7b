"""Compare modelled results with those that a GPU measured, on every case and contender that both have."""

import argparse
from pathlib import Path
from typing import Any

from modelled.share import CARDS
from report import case_label, digits, load, table
from reporting.ratios import Result, timed


def passes(entry: dict[str, Any]) -> dict[str, float]:
    forward, both = entry["forward"]["median"], entry["both"]["median"]
    return {"forward": forward, "backward": both - forward, "both": both}


def identity(result: Result) -> tuple[Any, ...]:
    return result["title"], result["workload"], result["documents"], result["longest"]


def error_rows(results: list[Result]) -> list[dict[str, str]]:
    measured = {identity(result): timed(result) for result in results if not result.get("modelled")}
    rows = []
    for result in (result for result in results if result.get("modelled")):
        for name, entry in timed(result).items():
            if real := measured.get(identity(result), {}).get(name):
                cells = {
                    step: f"{digits(ours * 1e3)} / {digits(truth * 1e3)} ({ours / truth - 1:+.0%})"
                    for (step, ours), truth in zip(passes(entry).items(), passes(real).values(), strict=True)
                }
                rows.append({"contender": name, "case": case_label(result), **cells})
    return sorted(rows, key=lambda row: row["contender"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS.json", help="of one card, in any order")
    results, cards = [], set()
    for path in parser.parse_args().results:
        run = load(path, parser)
        results += run["results"]
        cards |= {card for card in CARDS if card in run["hardware"]} or {run["hardware"]}
    if len(cards) > 1:
        parser.error(f"these are of different cards: {', '.join(sorted(cards))}")
    if not (rows := error_rows(results)):
        parser.error("no case is both modelled and measured")
    print("Modelled / measured ms, and the clock's error.", table(rows), sep="\n\n")


if __name__ == "__main__":
    main()
