"""Speed beside Rejax, RLtools, Stable-Baselines3 and SBX, on whatever devices JAX finds. Keep the machine quiet.

It prints tables, and writes speed.md, speed.json and speed.png.
"""

import argparse
import math
import sys
from pathlib import Path

from benchmarks.speed import environments, machine, report, turns, worker, workloads
from benchmarks.speed.processes import Contender, beside
from benchmarks.speed.turns import Contenders, Row
from benchmarks.speed.workloads import SMALL, WIDE, Work


def more_of(work: Work, field: str, lengths: dict[int, int]) -> Contenders:
    """jaxrl with each value of `field`. `lengths` has the values, and the updates for each."""
    works = {value: work._replace(**{field: value} | {"updates": updates}) for value, updates in lengths.items()}
    return {f"jaxrl, {field}={value}": Contender("jaxrl", own) for value, own in works.items()}


_DEVICE_COUNTS = [2**k for k in range(worker.cores().bit_length())]
ROWS = {
    "small": beside(SMALL, "Rejax"),
    "relu": beside(workloads.RELU, "Rejax"),
    "wide": beside(WIDE, "Rejax"),
    "sweep": beside(workloads.SWEEP, "Rejax"),
    "compile": beside(workloads.COMPILE, "Rejax"),
    "solve": beside(workloads.SOLVE, "Rejax", "SBX", "SB3"),
    "pendulum": beside(workloads.PENDULUM, "RLtools"),
    "pendulum-relu": beside(workloads.PENDULUM_RELU, "RLtools"),
    "breakout": beside(workloads.BREAKOUT, "Rejax"),
    "host-cartpole": beside(workloads.HOST_CARTPOLE, "SBX", "SB3"),
    "host-hopper": beside(workloads.HOST_HOPPER, "SBX", "SB3"),
    "sac": beside(workloads.SAC_PENDULUM, "Rejax"),
    "sac-host": beside(workloads.SAC_HOST, "SBX"),
    "sac-small": beside(workloads.SAC_SMALL, "Rejax"),
    "sac-host-small": beside(workloads.SAC_HOST_SMALL, "SBX"),
    "kernels": beside(SMALL, "Rejax"),
    "start": {},
    "envs": more_of(SMALL, "num_envs", {4: 600, 40: 100, 400: 10}),
    "seeds": more_of(SMALL, "seeds", {2: 500, 20: 50, 200: 5}),
    "devices": more_of(WIDE, "devices", dict.fromkeys(_DEVICE_COUNTS, WIDE.updates)),
    "steps": more_of(SMALL, "updates", {500: 500, 5000: 5000}),
}
DEFAULT_ROWS = list(ROWS)[:6]


def measure(name: str, count: int) -> tuple[str, Row]:
    """The kind of the row, which chooses its table, and its results over `count` turns."""
    contenders = ROWS[name]
    match name:
        case "compile":
            return "seconds", turns.compile_time(contenders, count)
        case "solve":
            return "solve", turns.time_to_solve(contenders, count)
        case "kernels":
            return "kernels", turns.task("kernels", contenders, 1)  # They are counts, and never vary.
        case "start":
            return "seconds", turns.two_starts(count)
        case "steps":
            return "seconds", turns.task("long_run", contenders, count)
    return "speed", turns.throughput(contenders, count)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"all, or some of {', '.join(ROWS)}; the first six by default"
    )
    parser.add_argument(
        "--turns", type=int, default=3, help="of each library; 3 by default, and fewer are only a trial"
    )
    parser.add_argument("--out", type=Path, default=environments.ROOT / "benchmarks" / "results")
    options = parser.parse_args()
    if unknown := set(options.rows) - {"all", *ROWS}:
        parser.error(f"there is no row {min(unknown)!r}; choose all, or from {', '.join(ROWS)}")
    if options.turns < 1:
        parser.error(f"--turns {options.turns} must be at least 1")
    names = list(ROWS if "all" in options.rows else dict.fromkeys(options.rows or DEFAULT_ROWS))
    results = {"machine": machine.describe(math.inf), "rows": {}}
    machine.refuse_an_unused_card(results["machine"]["backend"])
    report.write(results, options.out / "speed")
    for library in dict.fromkeys(contender.library for name in names for contender in ROWS[name].values()):
        environments.install(library)
    for name in names:
        print(f"Measuring {name}.", file=sys.stderr)
        kind, row = measure(name, options.turns)
        results["rows"].setdefault(kind, {})[name] = row
        report.write(results, options.out / "speed")
    print(report.markdown(results))
    if "speed" in results["rows"]:
        report.draw(results["rows"]["speed"], options.out / "speed.png")


if __name__ == "__main__":
    main()
