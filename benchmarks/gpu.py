"""Check training and export on a GPU, then time PPO beside Rejax on the same card, all within 8 minutes.

It prints the tables, and writes gpu.md and gpu.json. Installing Rejax, the first time, is not in those minutes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import environments, machine, processes, report, turns
from benchmarks.speed.environments import ROOT
from benchmarks.speed.processes import beside
from benchmarks.speed.workloads import COMPILE, SMALL, WIDE, Work

# Rejax compiles again for each length, so these aim to be long enough for a fast card from the start.
WORKS = {
    "small": SMALL._replace(updates=1000),
    "wide": WIDE._replace(updates=600),
    "sweep": Work(seeds=2048, updates=60),
}
REHEARSAL = {"small": SMALL, "wide": WIDE._replace(num_envs=64, updates=200), "sweep": Work(seeds=4, updates=250)}
TURNS = 3
_SECONDS_TO_END = 5  # For stopping the workers and writing the files.
_SHARE_OF_CHECK, _SHARE_KEPT_FOR_A_ROW = 0.25, 0.15
_LEARNED = (
    200  # Acting at random scores 22. Most seeds reach 500 but not all, and a card's rounding acts as a new seed.
)


def check_main_job(deadline: float) -> tuple[bool, str]:
    """Train CartPole with the command, export it with verification, and score the file in Gymnasium."""
    with tempfile.TemporaryDirectory() as folder:
        policy, variables = f"{folder}/policy.pt", processes.variables() | {"JAX_COMPILATION_CACHE_DIR": folder}
        train = [
            "-m",
            "jaxrl",
            "train",
            "CartPole-v1",
            "--steps",
            "200000",
            "--out",
            f"{folder}/run",
            "--export",
            policy,
        ]
        stages, printed = {"Training and export": train, "Scoring": ["examples/score.py", policy, "CartPole-v1"]}, ""
        for stage, arguments in stages.items():
            options = {"cwd": ROOT, "env": variables, "capture_output": True, "text": True}
            try:
                done = subprocess.run([sys.executable, *arguments], timeout=deadline - time.monotonic(), **options)
            except subprocess.TimeoutExpired:
                return False, f"{stage}: {processes.OUT_OF_TIME}."
            if done.returncode:
                print(done.stderr, file=sys.stderr)
                return False, f"{stage}: {processes.last_error(done.stderr, done.returncode)}"
            printed += done.stdout
    difference = re.search(r"largest difference from JAX is (\S+),", printed)[1]
    score = float(re.search(r"mean return (\S+) over", done.stdout)[1])
    return score >= _LEARNED, (
        f"The exported CartPole policy differs from JAX by {difference}, and scores {score:.0f} in Gymnasium, "
        f"where {_LEARNED} shows that it has learned."
    )


def refuse_the_cpu(given: dict[str, str]) -> None:
    """`given` is the environment as the user set it."""
    reason = "nvidia-smi finds no card either."
    if cards := machine.nvidia_cards():
        reason = (
            f"The driver reports {cards[0]}, so JAX lacks the `cuda` extra or cannot start it; that needs a driver for "
            "CUDA 13. `python -c \"import jax; jax.devices('cuda')\"` shows the error."
        )
    names = [name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in given]
    settings = "".join(f" You have set {name}={given[name]!r}." for name in names)
    sys.exit(
        f"JAX sees no GPU, so nothing was measured. {reason}{settings}\n"
        "To try this command on the CPU at small sizes, add --rehearse (with make, ARGS=--rehearse)."
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at small sizes")
    parser.add_argument("--minutes", type=float, default=8, help="what is unfinished by then is stopped and reported")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")
    options = parser.parse_args()
    if not 0 < options.minutes <= 24 * 60:
        parser.error(f"--minutes {options.minutes} must be above 0, and at most a day")
    given = dict(os.environ)
    # One card, since Rejax cannot share a run among several.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update({"JAX_PLATFORMS": "cpu"} if options.rehearse else {})
    seconds, stem = 60 * options.minutes, options.out / ("gpu-rehearsal" if options.rehearse else "gpu")
    end = time.monotonic() + seconds - _SECONDS_TO_END
    notes = ["**A rehearsal on the CPU at small sizes. These are not a GPU's figures.**"] * options.rehearse
    results = {"machine": machine.describe(end), "notes": notes, "rows": {"speed": {}}}
    if results["machine"]["backend"] == "cpu" and not options.rehearse:
        refuse_the_cpu(given)
    report.write(results, stem)
    began = time.monotonic()
    environments.install("Rejax")
    end += time.monotonic() - began

    print("Checking training and export.", file=sys.stderr)
    has_passed, outcome = check_main_job(min(end, time.monotonic() + _SHARE_OF_CHECK * seconds))
    notes.append(f"The check has {'passed' if has_passed else '**failed**'}. {outcome}")
    works = REHEARSAL if options.rehearse else WORKS
    sizes = (f"{name} is {work.seeds:,} × {work.num_envs:,} × {work.rollout_length}" for name, work in works.items())
    notes.append(f"In seeds × envs × steps, {', '.join(sizes)}.")
    for number, (name, work) in enumerate(works.items(), 1):
        report.write(results, stem)
        print(f"Measuring {name}.", file=sys.stderr)
        deadline = end - (len(works) - number) * _SHARE_KEPT_FOR_A_ROW * seconds
        results["rows"]["speed"][name] = turns.throughput(beside(work, "Rejax"), TURNS, deadline)
    report.write(results, stem)
    print("Measuring compile, in the time that is left.", file=sys.stderr)
    results["rows"]["seconds"] = {"compile": turns.compile_time(beside(COMPILE, "Rejax"), TURNS, end)}
    report.write(results, stem)
    print(f"{report.markdown(results)}\n\nWrote {stem}.md and {stem}.json.")
    if not has_passed or any("missing" in own for row in results["rows"]["speed"].values() for own in row.values()):
        sys.exit("The check has failed or a figure is missing; see above. If time ran out, raise --minutes.")


if __name__ == "__main__":
    main()
