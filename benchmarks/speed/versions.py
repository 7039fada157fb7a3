"""This checkout's speed over that of another: `python -m benchmarks.speed.versions OTHER [small wide ...]`.

Three warm processes take turns: this checkout, the other, and the other again as a control for the machine's noise.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.speed import workloads
from benchmarks.speed.workloads import Work

WORKS = {"small": workloads.SMALL, "wide": workloads.WIDE, "sweep": workloads.SWEEP, "host": workloads.HOST_CARTPOLE}
# It runs in a checkout's root, and so imports that checkout's jaxrl. Each line of input asks for one timed call.
_WORKER = """
import json, sys, time, jaxrl
from benchmarks.speed import ours, workloads
work = workloads.Work(**json.loads(sys.argv[1]))
agent, quiet = ours.build(work), {"progress": False, "log_every": work.steps}
for _ in sys.stdin:
    began = time.perf_counter()
    if work.seeds == 1:
        jaxrl.train(agent, work.steps, **quiet)
    else:
        jaxrl.sweep(agent, work.steps, range(work.seeds), **quiet)
    print(time.perf_counter() - began, flush=True)
"""


def compare(work: Work, other: Path, turns: int) -> tuple[list[float], list[float]]:
    """For each turn, this checkout's speed over the other's, and the control's over the other's."""
    command = [sys.executable, "-c", _WORKER, json.dumps(work._replace(devices=0)._asdict())]
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for root in (other, Path(__file__).parents[2], other)
        ]

        def seconds(index: int) -> float:
            workers[index].stdin.write(b"\n")
            workers[index].stdin.flush()
            return float(workers[index].stdout.readline())

        # The order rotates, so that no side always follows the same one. The first turn compiles.
        timed = [{k % 3: seconds(k % 3) for k in range(turn, turn + 3)} for turn in range(turns + 1)][1:]
    return [turn[0] / turn[1] for turn in timed], [turn[0] / turn[2] for turn in timed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of another checkout")
    parser.add_argument("works", nargs="*", default=["small", "wide"], help=f"any of {', '.join(WORKS)}")
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    if not (arguments.other / "jaxrl").is_dir() or not set(arguments.works) <= set(WORKS):
        parser.error(f"give the root of a checkout, and then any of {', '.join(WORKS)}")
    for name in arguments.works:
        for label, ratios in zip(
            ("this", "control"), compare(WORKS[name], arguments.other, arguments.turns), strict=True
        ):
            print(
                f"{name}, {label}: {statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
