"""How well MADDPG and GASIL learn: train with the real command, export each actor alone, and play the real env.

    python -m benchmarks.maddpg_learning                      # every task
    python -m benchmarks.maddpg_learning spread --seeds 3

It goes on where it stopped. Give another --out, or delete the folder, after changing the code.
"""

import argparse
import collections
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from mpe2 import simple_speaker_listener_v4, simple_spread_v4

import export
import jaxrl

EPISODES = 200
NEAR = 0.2  # A listener that hears only two different messages ends about twice as far from its goal.


def train(out: Path, *arguments: object) -> Any:
    """The run or the sweep of `jaxrl train` with these arguments."""
    words = ["train", *map(str, arguments)]
    folder = out / "_".join(word.removeprefix("--") for word in words[1:])
    command = [sys.executable, "-m", "jaxrl", *words, "--out", str(folder), "--resume"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"jaxrl {' '.join(words)} failed:\n{done.stderr}")
    return jaxrl.load(folder)


def exported(policy: jaxrl.Policy) -> Any:
    """One actor's TorchScript file, as a function from an observation to an action."""
    with tempfile.TemporaryDirectory() as folder:
        export.save(policy, Path(folder, "actor.pt"), target="torch")
        module = torch.jit.load(Path(folder, "actor.pt"))
    return lambda obs: module(torch.as_tensor(obs)[None]).numpy()[0]


def play(env: Any, actors: dict[str, Any]) -> np.ndarray:
    """The rewards [episodes, steps, agents] in a PettingZoo env."""
    episodes = []
    for seed in range(EPISODES):
        (obs, _), rewards = env.reset(seed=seed), []
        while env.agents:
            obs, reward, *_ = env.step({name: act(obs[name]) for name, act in actors.items()})
            rewards.append(list(reward.values()))
        episodes.append(rewards)
    return np.array(episodes)


def actors_of(run: jaxrl.Run) -> dict[str, Any]:
    return {name: exported(run.policy[name]) for name in run.policy}


def summary(scores: list[float]) -> str:
    return f"median {np.median(scores):.1f}; each seed: {', '.join(f'{score:.1f}' for score in scores)}"


def spread(out: Path, seeds: int = 5) -> None:
    runs = (train(out, "simple_spread", "--algo", "maddpg", "--steps", 1_500_000, "--seed", k) for k in range(seeds))
    scores = [play(simple_spread_v4.parallel_env(), actors_of(run)).sum() / EPISODES for run in runs]
    print(f"simple_spread, team return in mpe2: {summary(scores)}")


def speaker_listener(out: Path, seeds: int = 10) -> None:
    scores, distances, solved = [], [], 0
    colours = 0.15 + 0.5 * np.eye(3, dtype=np.float32)
    # Seeds 0 to 19 took part in choosing the preset.
    for run in train(out, "simple_speaker_listener", "--algo", "maddpg", "--seed", 20, "--seeds", seeds):
        actors = actors_of(run)
        rewards = play(simple_speaker_listener_v4.parallel_env(), actors)
        scores.append(rewards.sum() / EPISODES)
        distances.append(np.sqrt(-rewards[:, -1, 0]).mean())
        solved += distances[-1] < NEAR and len({int(actors["speaker_0"](colour)) for colour in colours}) == 3
    print(f"simple_speaker_listener, team return in mpe2: {summary(scores)}")
    print(f"  mean last distance to the goal: {', '.join(f'{distance:.2f}' for distance in distances)}")
    print(f"  {solved} of {seeds} seeds have a message for each goal and end within {NEAR}")


def pendulum(out: Path, seeds: int = 5) -> None:
    scores, env = [], gymnasium.make("Pendulum-v1")
    for run in train(out, "Pendulum-v1", "--algo", "maddpg", "--seeds", seeds):
        act, total = exported(run.policy), 0.0
        for seed in range(EPISODES // 2):
            (obs, _), ended = env.reset(seed=seed), False
            while not ended:
                obs, reward, _, ended, _ = env.step(act(obs))
                total += float(reward)
        scores.append(total / (EPISODES // 2))
    print(f"Pendulum-v1, return in Gymnasium: {summary(scores)}")


def miscoordination(out: Path, seeds: int = 20) -> None:
    variants = {
        "MADDPG": ["--algo", "maddpg"],
        "GASIL": ["--algo", "gasil"],
        "GASIL with one joint discriminator": ["--algo", "gasil", "--set", "independent=false"],
    }
    for name, flags in variants.items():
        runs = train(out, "Miscoordination", *flags, "--seeds", seeds)
        payoffs = collections.Counter(round(jaxrl.evaluate(run.policy, "Miscoordination", 1)[0] / 2) for run in runs)
        counts = ", ".join(f"{count} at {payoff}" for payoff, count in sorted(payoffs.items(), reverse=True))
        print(f"Miscoordination, {name}: {payoffs[11]} of {seeds} seeds find the best payoff ({counts})", flush=True)


TASKS = {task.__name__.replace("_", "-"): task for task in (spread, speaker_listener, pendulum, miscoordination)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, help="how many, in place of each task's own number")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/maddpg-learning"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown task {min(unknown)!r}; choose from {', '.join(TASKS)}")
    if arguments.seeds is not None and arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    warnings.filterwarnings("ignore", "`torch.jit")  # TorchScript is deprecated upstream, and works.
    with torch.no_grad():
        for name in arguments.tasks or TASKS:
            TASKS[name](arguments.out, *[arguments.seeds] if arguments.seeds else [])
            sys.stdout.flush()


if __name__ == "__main__":
    main()
