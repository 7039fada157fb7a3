"""`jaxrl unity` beside the real `mlagents-learn`, on the stand-in's ball game with 12 agents.

`python -m benchmarks.unity_speed` trains PPO for 200,000 steps and SAC for 30,000, with the settings of ML-Agents'
3DBall files. A time is the whole command's, from a cold compilation cache to the ONNX file. The sides take turns.
The stand-in simulates next to nothing, so a real game gains less. The exit status is 1 if a ratio misses its target.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import mlagents_learn
from benchmarks.speed.report import spread
from tests.support.unity_game import STAND_IN, free_port

COMMANDS = {"jaxrl unity": (sys.executable, "-m", "jaxrl", "unity"), "mlagents-learn": mlagents_learn.COMMAND}
STEPS = {"ppo": 200_000, "sac": 30_000}
LEAST_RATIO = 2

# The values in config/ppo/3DBall.yaml and config/sac/3DBall.yaml of Release 21, where they are not the defaults.
HYPERPARAMETERS = {
    "ppo": {"batch_size": 64, "buffer_size": 12_000, "beta": 0.001, "lambd": 0.99},
    "sac": {
        "batch_size": 64,
        "buffer_size": 200_000,
        "init_entcoef": 0.5,
        "steps_per_update": 10.0,
        "reward_signal_steps_per_update": 10.0,
        "learning_rate_schedule": "constant",
    },
}


class Result(NamedTuple):
    """`reward` is the mean return in the last summary, or NaN if the run was too short for one."""

    seconds: float
    reward: float


def trainer_file(trainer: str, steps: int, configs: Path | None = None) -> dict[str, Any]:
    """3DBall's, with `steps` as its `max_steps`."""
    if configs:
        settings = yaml.safe_load((configs / trainer / "3DBall.yaml").read_text())["behaviors"]["3DBall"]
    else:
        settings = {
            "trainer_type": trainer,
            "hyperparameters": HYPERPARAMETERS[trainer],
            "network_settings": {"normalize": True, "hidden_units": 128 if trainer == "ppo" else 64},
            "time_horizon": 1000,
            "summary_freq": 12_000,
        }
    return {"behaviors": {"3DBall": settings | {"max_steps": steps}}}


def train(side: str, settings: dict[str, Any], seed: int) -> Result:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "trainer.yaml").write_text(yaml.safe_dump(settings))
        build = folder / "build.x86_64"
        build.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(STAND_IN)])} "$@"\n')
        build.chmod(0o755)
        flags = [folder / "trainer.yaml", "--env", build, "--results-dir", folder, "--run-id", "run", "--no-graphics"]
        command = [*COMMANDS[side], *map(str, [*flags, "--base-port", free_port(), "--seed", seed])]
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
        start = time.perf_counter()
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        seconds = time.perf_counter() - start
        if done.returncode or not (folder / "run" / "3DBall.onnx").exists():
            sys.exit(f"{side} has failed:\n{done.stdout[-3000:]}")
        return Result(seconds, _last_reward(folder / "run" / "3DBall"))


def _last_reward(folder: Path) -> float:
    events, tag = EventAccumulator(str(folder)).Reload(), "Environment/Cumulative Reward"
    return events.Scalars(tag)[-1].value if tag in events.Tags()["scalars"] else float("nan")


def compare(trainer: str, steps: int, turns: int, configs: Path | None) -> float:
    """Print each run and the medians with their ranges. Returns the median of the turns' ratios."""
    settings, results = trainer_file(trainer, steps, configs), {side: [] for side in COMMANDS}
    for turn in range(turns):
        for side in sorted(COMMANDS, reverse=turn % 2 == 1):
            results[side].append(result := train(side, settings, seed=turn))
            print(f"  {trainer}, seed {turn}, {side}: {result.seconds:.1f} s, reward {result.reward:.1f}", flush=True)
    ratios = [theirs.seconds / ours.seconds for ours, theirs in zip(*results.values(), strict=True)]
    print(f"{trainer}, {steps:,} steps: {spread(ratios, '.2f')} times as fast")
    for side, runs in results.items():
        seconds, rewards = map(list, zip(*runs, strict=True))
        print(f"  {side}: {spread(seconds, '.1f', ' s')}, final mean reward {spread(rewards, '.1f')}", flush=True)
    return statistics.median(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", metavar="TRAINER", help="ppo or sac (default: both)")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of 200,000 and 30,000")
    parser.add_argument("--configs", type=Path, help="ML-Agents' config folder, to read the 3DBall files themselves")
    arguments = parser.parse_args()
    if unknown := set(arguments.trainers) - set(STEPS):
        parser.error(f"unknown trainer {min(unknown)!r}; choose from {', '.join(STEPS)}")
    if arguments.turns < 1:
        parser.error(f"--turns is {arguments.turns}; give 1 or more")
    for side in COMMANDS:  # So that Python has compiled both sides' modules, and the disk's cache holds them.
        train(side, trainer_file("ppo", 100), seed=0)
    missed = False
    for trainer in arguments.trainers or STEPS:
        if compare(trainer, arguments.steps or STEPS[trainer], arguments.turns, arguments.configs) < LEAST_RATIO:
            print(f"  [MISSED {LEAST_RATIO}×]")
            missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
