"""The rows that only a modelled result has: each contender's counts, and each kernel's."""

from typing import Any

from reporting.ratios import Result, timed

UNITS = {
    **{"sms": "SMs", "tensor": "tensor", "issue": "issue", "float": "float", "integer": "integer"},
    **{"special": "special", "shared": "shared", "l2": "L2", "dram": "DRAM"},
}


def notice(run: dict[str, Any]) -> str:
    card, parts, multiprocessors = (run["modelled"][key] for key in ("card", "parts", "multiprocessors"))
    share = f"1/{parts} of the heads ran on {multiprocessors} multiprocessors, and stand for the whole card"
    origin = run.get("peers_from")
    peers = (
        f"The peers are kept from a run of {origin['date']}, at commit {origin['source']['commit']}. " if origin else ""
    )
    return (
        f"**Every time and ratio here is modelled by the simulator's clock as an {card}. No GPU measured it.** "
        + f"{share}. " * (parts > 1)
        + peers
        + "The floor is an H100's. " * (card != "H100")
        + "The clock does not see the host or torch's own operators, cannot rank unlike kernels that are within 1.4x "
        "of each other, and runs few of the peers. So no target is judged. `tests/gpusim/CLOCK.md` has its errors."
    )


def total(launches: list[dict[str, Any]], counter: str) -> int:
    return sum(launch[counter] for launch in launches)


def count_rows(result: Result) -> list[dict[str, str]]:
    """Each pass's tensor FLOPs over the useful ones, and the bytes that it asks for over the least in all."""

    def over(needed: dict[str, float], passes: dict[str, Any], counter: str) -> str:
        forward = total(passes["forward"], counter) / needed["forward"]
        backward = total(passes["backward"], counter) / (needed["both"] - needed["forward"])
        return f"{forward:.2f} / {backward:.2f}"

    return [
        {
            "workload": result["workload"],
            "contender": name,
            "tensor FLOPs over useful": over(result["flops"], entry["launches"], "tensor_flops"),
            "bytes read over least moved": over(result["least_bytes"], entry["launches"], "bytes_read"),
            "bytes written over least moved": over(result["least_bytes"], entry["launches"], "bytes_written"),
            "launches": " / ".join(str(len(launches)) for launches in entry["launches"].values()),
        }
        for name, entry in timed(result).items()
    ]


def kernel_rows(result: Result) -> list[dict[str, str]]:
    return [
        {
            "workload": result["workload"],
            "contender": name,
            "pass": step,
            "kernel": launch["name"],
            "modelled µs": f"{launch['seconds'] * 1e6:,.0f}",
            "blocks an SM": str(launch["blocks_per_sm"]),
            **{label: f"{launch['busy'][unit]:.0%}" for unit, label in UNITS.items()},
            "GFLOP": f"{launch['tensor_flops'] / 1e9:,.2f}",
            "MB read": f"{launch['bytes_read'] / 1e6:,.1f}",
            "MB written": f"{launch['bytes_written'] / 1e6:,.1f}",
            "M instructions": f"{launch['instructions'] / 1e6:,.1f}",
            "bank conflicts": f"{launch['bank_conflicts']:,}",
        }
        for name, entry in timed(result).items()
        for step, launches in entry["launches"].items()
        for launch in launches
    ]
