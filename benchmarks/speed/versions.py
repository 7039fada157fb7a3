"""This checkout's speed over that of another: `python -m benchmarks.speed.versions OTHER [small wide ...]`.

Three warm processes take turns: this checkout, the other, and the other again as a control for the machine's noise.
All run this checkout's worker, and so the same work after `jaxrl.use_all_cores()`.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.speed import report, turns, workloads
from benchmarks.speed.environments import ROOT
from benchmarks.speed.processes import Contender

WORKS = {
    "small": workloads.SMALL,
    "relu": workloads.RELU,
    "wide": workloads.WIDE,
    "sweep": workloads.SWEEP,
    "host": workloads.HOST_CARTPOLE,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.versions", description=__doc__)
    parser.add_argument("other", type=Path, help="the root of another checkout")
    parser.add_argument("works", nargs="*", default=["small", "wide"], help=f"any of {', '.join(WORKS)}")
    parser.add_argument("--turns", type=int, default=9)
    options = parser.parse_args()
    if not (options.other / "jaxrl" / "__init__.py").is_file() or not set(options.works) <= set(WORKS):
        parser.error(f"give the root of a checkout, and then any of {', '.join(WORKS)}")
    if options.turns < 1:
        parser.error(f"--turns {options.turns} must be at least 1")
    roots = {"other": options.other.resolve(), "this": ROOT, "control": options.other.resolve()}
    for work in options.works:
        row = turns.throughput(
            {name: Contender("jaxrl", WORKS[work], root) for name, root in roots.items()}, options.turns
        )
        for name, own in row.items():
            if "missing" in own or Path(own["root"]) != roots[name]:
                sys.exit(
                    f"The jaxrl in {roots[name]} did not run: {own.get('missing') or own['root'] + ' was imported'}"
                )
        for name in ("this", "control"):
            print(f"{work}, {name}: {report.ratio(row[name], row['other'], 'steps_per_second')}", flush=True)


if __name__ == "__main__":
    main()
