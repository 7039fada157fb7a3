"""How well the presets learn: train, export to TorchScript, and score that file in the env's own library.

    python -m benchmarks.learning                             # every task
    python -m benchmarks.learning CartPole-v1 Pendulum-v1 --seeds 3

It goes on where it stopped, also within a run. Give another --out, or delete the folder, after changing the code.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import export
import jaxrl
from benchmarks import learning_report, learning_scores
from benchmarks.learning_tasks import TASKS, Task
from jaxrl import presets
from jaxrl._base import files


def measure(env_id: str, task: Task, seed: int, steps: int | None, out: Path, algorithm: str = "ppo") -> dict[str, Any]:
    """One seed's curve and scores. A result that is in `out` already is not measured again."""
    preset = presets.find(algorithm, env_id)
    asked = {"preset": preset, "steps": steps or preset["steps"], "episodes": task.episodes}
    folder = out / env_id.replace(":", "-") / f"seed-{seed}"
    policy_file, result_file = folder / "policy.pt", folder / "result.json"
    if not result_file.exists():
        print(f"{env_id}, seed {seed}", file=sys.stderr, flush=True)
        agent, run_folder = presets.load(algorithm, env_id).agent, folder / "run"
        run = jaxrl.train(agent, asked["steps"], seed, run_folder, run_folder.exists(), progress=sys.stderr.isatty())
        policy_file.unlink(missing_ok=True)
        export.save(run.policy, policy_file)
        curve = {name: run.metrics[name].tolist() for name in ("steps", "episode_return")}
        scores = learning_scores.score(policy_file, run.policy, env_id, task.episodes)
        files.write_text(result_file, json.dumps({"asked": asked, "curve": curve, **scores}))
    result = json.loads(result_file.read_text())
    if result["asked"] != asked:
        raise jaxrl.UsageError(f"{folder} was measured with other settings; delete it, or give another --out.")
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, help="how many, from 0, in place of each task's own number")
    parser.add_argument("--steps", type=int, help="in place of each preset's own")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/learning"), help="for runs and reports")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.envs) - set(TASKS):
        parser.error(f"unknown env {min(unknown)!r}; choose from {', '.join(TASKS)}")
    if any(value is not None and value < 1 for value in (arguments.seeds, arguments.steps)):
        parser.error("--seeds and --steps must be at least 1")
    results = {}
    try:
        for env_id in arguments.envs or TASKS:
            task = TASKS[env_id]
            seeds = range(arguments.seeds or task.seeds)
            results[env_id] = [measure(env_id, task, seed, arguments.steps, arguments.out) for seed in seeds]
    except jaxrl.UsageError as error:
        parser.exit(2, f"{error}\n")
    table = learning_report.table(results)
    files.write_text(arguments.out / "table.md", table)
    learning_report.figure(results).savefig(arguments.out / "curves.png", dpi=100)
    print(f"{table}\nThe table and curves.png are in {arguments.out}.")


if __name__ == "__main__":
    main()
