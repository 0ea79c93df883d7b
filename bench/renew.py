"""Put packattn's entries from a new modelled run into saved results, and keep their peers, which take far longer."""

import argparse
from pathlib import Path
from typing import Any

import report
from clock_errors import identity
from reporting.ratios import OURS, timed

# A modelled peer's time depends on these, and on no machine.
PEERS_VERSIONS = ("torch", "triton")


def conditions(run: dict[str, Any]) -> dict[str, Any]:
    return {
        "card and share": run["modelled"],
        **{name: run["versions"].get(name) for name in PEERS_VERSIONS},
        "cases": [identity(result) for result in run["results"]],
    }


def renew(saved: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    if "modelled" not in saved or "modelled" not in new:
        raise ValueError("both must be modelled: measured times compare only within one run")
    if unlike := [name for name, value in conditions(saved).items() if conditions(new)[name] != value]:
        raise ValueError(f"the two runs differ in their {', '.join(unlike)}")
    if not all(OURS in timed(result) for result in new["results"]):
        raise ValueError("packattn failed in the new run")
    results = [
        {**result, "contenders": old["contenders"] | {OURS: result["contenders"][OURS]}}
        for old, result in zip(saved["results"], new["results"], strict=True)
    ]
    origin = saved.get("peers_from", {key: saved[key] for key in ("date", "source")})
    return {**new, "results": results, "peers_from": origin}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", type=Path, metavar="SAVED.json", help="is rewritten, with its tables")
    parser.add_argument("new", type=Path, metavar="NEW.json")
    args = parser.parse_args()
    try:
        run = renew(report.load(args.saved, parser), report.load(args.new, parser))
    except ValueError as error:
        parser.error(str(error))
    report.save(run, args.saved.with_suffix(""))


if __name__ == "__main__":
    main()
