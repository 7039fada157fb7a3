"""How well SAC and TD3 learn with their presets: train, export to TorchScript, and score that file in Gymnasium.

    python -m benchmarks.off_policy                           # every task
    python -m benchmarks.off_policy sac-pendulum --seeds 5

It goes on where it stopped, also within a run. Give another --out, or delete the folder, after changing the code.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks import learning
from benchmarks.learning_tasks import Task

TASKS = {
    "sac-pendulum": ("sac", "Pendulum-v1", Task(3, 100, {"SB3 zoo": -157})),
    "td3-pendulum": ("td3", "Pendulum-v1", Task(3, 100, {"SB3 zoo, DDPG": -152})),
    "sac-cartpole": ("sac", "CartPole-v1", Task(3, 100, {})),
    "sac-halfcheetah": ("sac", "HalfCheetah-v5", Task(3, 20, {"SAC in the SimbaV2 paper": 6156})),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3, help="how many, from 0")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/off-policy"), help="for the runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown task {min(unknown)!r}; choose from {', '.join(TASKS)}")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    print("| Algorithm | Task | Steps | Median | Each seed | Published |\n|---|---|---|---|---|---|")
    for name in arguments.tasks or TASKS:
        algorithm, env_id, task = TASKS[name]
        out = arguments.out / algorithm
        results = [learning.measure(env_id, task, seed, None, out, algorithm) for seed in range(arguments.seeds)]
        scores = [statistics.fmean(result["returns"]) for result in results]
        each, published = ", ".join(f"{x:,.1f}" for x in scores), [f"{k} {x:,}" for k, x in task.published.items()]
        steps, median = f"{results[0]['asked']['steps']:,}", f"{statistics.median(scores):,.1f}"
        print(f"| {' | '.join([algorithm.upper(), env_id, steps, median, each, ', '.join(published)])} |", flush=True)


if __name__ == "__main__":
    main()
