"""How well the presets learn: train with the real command, export, and score the file in Gymnasium's own env.

    python -m benchmarks.learning                             # every task
    python -m benchmarks.learning cartpole pendulum --seeds 3

It goes on where it stopped. Give another --out, or delete the folder, after changing the code.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from jaxrl import files

SCORER = Path(__file__).parents[1] / "examples" / "score.py"


class Task(NamedTuple):
    """Seeds 0 to `seeds` − 1 are trained for `steps`, and each should reach `bar` as its mean over `episodes`."""

    env: str
    steps: int
    seeds: int
    episodes: int
    bar: float


TASKS = {
    "cartpole-200k": Task("CartPole-v1", 200_000, 10, 20, 475),
    "cartpole-host": Task("gymnasium:CartPole-v1", 200_000, 5, 20, 475),
    "pendulum-500k": Task("Pendulum-v1", 500_000, 5, 20, -200),
    "cartpole": Task("CartPole-v1", 100_000, 5, 100, 490),
    "acrobot": Task("Acrobot-v1", 500_000, 5, 100, -86),
    "mountain-car": Task("MountainCar-v0", 1_000_000, 5, 100, -120),
    "mountain-car-continuous": Task("MountainCarContinuous-v0", 500_000, 5, 100, 88),
    "pendulum": Task("Pendulum-v1", 300_000, 5, 100, -180),
}


def python(*arguments: object) -> str:
    """The output of a Python process, which must succeed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"python {' '.join(map(str, arguments))} failed:\n{done.stderr}")
    return done.stdout


def score(task: Task, seed: int, out: Path) -> float:
    """The mean return of one seed's exported file. A result that is in `out` already is not measured again."""
    folder = out / f"{task.env.replace(':', '-')}-{task.steps}" / f"seed-{seed}"
    policy, result = folder / "policy.pt", folder / f"score-{task.episodes}.json"
    if not result.exists():
        flags = ["--steps", task.steps, "--seed", seed, "--out", folder, "--export", policy, "--resume"]
        python("-m", "jaxrl", "train", task.env, *flags)
        line = python(SCORER, policy, task.env.removeprefix("gymnasium:"), "--episodes", task.episodes)
        files.write_text(result, json.dumps({"format": 1, "return": float(re.findall(r"return (\S+)", line)[0])}))
    return json.loads(result.read_text())["return"]


def interquartile_mean(scores: list[float]) -> tuple[float, float, float]:
    """The mean of the middle half, and the ends of its 95% percentile bootstrap interval over seeds."""
    resampled = np.random.default_rng(0).choice(scores, (10_000, len(scores)))
    low, high = np.percentile(stats.trim_mean(resampled, 0.25, axis=1), [2.5, 97.5])
    return stats.trim_mean(scores, 0.25), low, high


def row(task: Task, scores: list[float]) -> str:
    mean, low, high = interquartile_mean(scores)
    cells = [task.env, f"{task.steps:,}", str(task.episodes), f"{mean:.1f} ({low:.1f} to {high:.1f})"]
    cells += [f"{sum(each >= task.bar for each in scores)} of {len(scores)} ≥ {task.bar:g}"]
    return f"| {' | '.join(cells)} | {', '.join(f'{each:.1f}' for each in scores)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, help="how many, in place of each task's own number")
    parser.add_argument("--steps", type=int, help="in place of each task's own")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/learning"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown task {min(unknown)!r}; choose from {', '.join(TASKS)}")
    changes = {name: value for name in ("seeds", "steps") if (value := getattr(arguments, name)) is not None}
    if min(changes.values(), default=1) < 1:
        parser.error("--seeds and --steps must be at least 1")
    print("| Env | Steps | Episodes | Interquartile mean (95% interval) | Seeds at the bar | Each seed |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in arguments.tasks or TASKS:
        task = TASKS[name]._replace(**changes)
        print(row(task, [score(task, seed, arguments.out) for seed in range(task.seeds)]), flush=True)


if __name__ == "__main__":
    main()
