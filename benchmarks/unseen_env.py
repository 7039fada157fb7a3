"""How the preset for a kind of env learns: Gymnasium's Pendulum under another id, by the command with no settings.

    python -m benchmarks.unseen_env
    python -m benchmarks.unseen_env --no-preset

It fails unless four seeds of five reach the goal.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile

import gymnasium

ENV = "benchmarks.unseen_env:SwingUp-v0"
SEEDS, STEPS, EPISODES, GOAL = range(5), 500_000, 100, -300

gymnasium.registry["SwingUp-v0"] = dataclasses.replace(gymnasium.spec("Pendulum-v1"), id="SwingUp-v0")


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "jaxrl", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def mean_return(seed: int, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as run:
        command("train", ENV, "--steps", STEPS, "--seed", seed, "--out", run, *flags)
        return json.loads(command("eval", run, "--env", ENV, "--episodes", EPISODES, "--json"))["mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-preset", action="store_true", help="train with the algorithm's defaults")
    flags = ["--no-preset"] if parser.parse_args().no_preset else []
    reached = 0
    for seed in SEEDS:
        score = mean_return(seed, flags)
        reached += score >= GOAL
        print(f"Seed {seed}: {score:.1f}", flush=True)
    print(f"{reached} of {len(SEEDS)} seeds reach {GOAL} in {STEPS:,} steps.")
    sys.exit(reached < len(SEEDS) - 1)


if __name__ == "__main__":
    main()
