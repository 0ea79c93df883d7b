"""The questions that tables and charts ask of a saved result."""

from collections import defaultdict
from typing import Any

OURS = "packattn"

Result = dict[str, Any]


def timed(result: Result) -> dict[str, dict[str, Any]]:
    return {name: entry for name, entry in result["contenders"].items() if "both" in entry}


def fastest_peer(result: Result, step: str) -> str | None:
    peers = {name: entry[step]["median"] for name, entry in timed(result).items() if name != OURS}
    return min(peers, key=peers.__getitem__, default=None)


def speedup(result: Result, step: str, peer: str | None = None) -> float | None:
    """A peer's time over packattn's. The default is the fastest peer."""
    entries, peer = timed(result), peer or fastest_peer(result, step)
    return entries[peer][step]["median"] / entries[OURS][step]["median"] if peer and OURS in entries else None


def grouped(results: list[Result]) -> dict[str, list[Result]]:
    """The results of each shape, by its description."""
    groups = defaultdict(list)
    for result in results:
        groups[result["title"]].append(result)
    return groups
