"""Whether training that is killed at random moments loses nothing that it had saved.

`python -m benchmarks.faults` spreads 100 kills over PPO, SAC, MAPPO, MADDPG, a sweep and a host env. The runs save at
every log point, so many kills fall inside a write. After each kill the run must open, hold every step that it had
reported, and go on from there. In a JAX env it must also end bit for bit as a run that never stopped. The exit status
is 1 if one does not.
"""

import argparse
import contextlib
import csv
import multiprocessing
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import load_file
from tqdm import tqdm

import jaxrl
from jaxrl import Network, maddpg, ppo, sac
from jaxrl.addons import ICM
from jaxrl.backend import trace_cache
from jaxrl.core import Agent
from jaxrl.schedules import Linear
from jaxrl.training.folder import Folder

SCENARIOS = ("ppo", "sac", "mappo", "maddpg", "sweep", "host")
_UPDATES, _STEPS_PER_UPDATE, _KILLS_PER_RUN = 120, 32, 9
_STEPS, _LOG_EVERY = _UPDATES * _STEPS_PER_UPDATE, 3 * _STEPS_PER_UPDATE
_TIMED = ("seconds", "steps_per_second")

# Each start is a fork of a process that has imported everything and computed nothing, which saves most of its time.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["jaxrl.training.api", "jaxrl.addons"])


def make_agent(scenario: str) -> Agent:
    small, remembering = Network(hidden=(16,)), Network(hidden=(16,), memory_size=8)
    common: dict[str, Any] = {"num_envs": 4, "rollout_length": 8, "learning_rate": Linear(1e-3)}
    normalized = common | {"normalize_observations": True, "normalize_rewards": True}
    replay: dict[str, Any] = {"buffer_size": 1000, "batch_size": 32, "update_period": 16, "network": small}
    match scenario:
        case "ppo":
            return ppo.standard("CueRecall", **normalized, network=remembering, addons={"icm": ICM(feature_size=8)})
        case "sac" | "host":
            env = "Pendulum-v1" if scenario == "sac" else "gymnasium:Pendulum-v1"
            return sac.standard(env, **normalized, **replay, learning_starts=64)
        case "mappo":
            return ppo.multiagent("simple_spread", **normalized, network=small)
        case "maddpg":  # With self-imitation, whose best episodes are further state to lose.
            return maddpg.gasil("Miscoordination", **common, **replay)
        case _:
            return ppo.standard("Pendulum-v1", **normalized, network=small)


def train(scenario: str, out: Path, reports: Connection) -> None:
    """Start or go on with a run, and send its steps at each log point."""
    (cache := out.parent / "cache").mkdir(exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    trace_cache.store_in(cache)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore of the system, which each kill would leave behind.
    options: dict[str, Any] = {"out": out, "resume": True, "progress": False, "log_every": _LOG_EVERY}
    options |= {"checkpoint_seconds": 0, "callback": lambda metrics: reports.send(int(np.max(metrics["steps"])))}
    if scenario == "sweep":
        jaxrl.sweep(make_agent(scenario), _STEPS, seeds=range(2), gamma=[0.9, 0.99], **options)
    else:
        jaxrl.train(make_agent(scenario), _STEPS, **options)


def stored_steps(out: Path) -> int:
    folder = Folder(out)
    return int(folder.read().arrays["state/steps/words"].max()) if folder.has_checkpoint else 0


@contextlib.contextmanager
def started(scenario: str, out: Path) -> Iterator[tuple[BaseProcess, Iterator[int]]]:
    """A process that trains, and the steps that it reports. Once it has ended, nothing may have been lost."""
    before, reported = stored_steps(out), []
    receiver, sender = _PROCESSES.Pipe(duplex=False)
    process = _PROCESSES.Process(target=train, args=(scenario, out, sender), daemon=True)
    process.start()
    sender.close()

    def receive() -> Iterator[int]:
        with receiver, contextlib.suppress(EOFError):
            while True:
                reported.append(receiver.recv())
                yield reported[-1]

    yield process, (reports := receive())
    list(reports)
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"The {scenario} run failed with status {process.exitcode}.")
    if reported and reported[0] <= before:
        raise RuntimeError(f"The {scenario} run had {before} steps, and went back to {reported[0]}.")
    if (after := stored_steps(out)) < (reached := max([before, *reported])):
        raise RuntimeError(f"The {scenario} run had reached {reached} steps, and has kept {after}.")


def finish(scenario: str, out: Path) -> tuple[float, float]:
    """Run to the end. The result is the seconds until the first log point, and the mean between two."""
    with started(scenario, out) as (_, reports):
        began = time.monotonic()
        times = [time.monotonic() for _ in reports] or [began]
    return times[0] - began, (times[-1] - times[0]) / len(times)


def kill(scenario: str, out: Path, pace: tuple[float, float], dice: random.Random) -> bool:
    """Kill one start: one in five while it sets up, the rest in its next few updates. False if it had finished."""
    with started(scenario, out) as (process, reports):
        if dice.random() < 0.2:
            time.sleep(dice.uniform(0, pace[0]))
        else:
            next(reports, None)
            time.sleep(dice.uniform(0, 3 * pace[1]))
        process.kill()
    return process.exitcode != 0 and stored_steps(out) < _STEPS


def contents(out: Path, exactly: bool = True) -> Any:
    """The stored arrays, the table's rows and the files' names, without times. Of a host env only the steps repeat."""
    arrays = load_file(out / "checkpoint.safetensors") if exactly else {}
    with (out / "metrics.csv").open() as file:
        rows = [{name: cell for name, cell in row.items() if name not in _TIMED} for row in csv.DictReader(file)]
    stored = {key: array.tobytes() for key, array in arrays.items() if key.removeprefix("metrics/") not in _TIMED}
    files = sorted(path.name for path in out.iterdir() if path.name != ".lock")
    return stored, rows if exactly else [row["steps"] for row in rows], files


def trial(scenario: str, kills: int, folder: Path, seed: int = 0) -> list[bool]:
    """For each run, which takes up to nine of the `kills`, whether it ends as the one that was left alone."""
    pace, dice, results = finish(scenario, folder / "undisturbed"), random.Random(seed), []
    exactly = scenario != "host"
    while kills:
        out = folder / f"run_{len(results)}"
        for _ in range(min(kills, _KILLS_PER_RUN)):
            kills -= kill(scenario, out, (min(pace[0], 1.5), pace[1]), dice)  # Later starts find their programs cached.
        finish(scenario, out)
        results.append(contents(out, exactly) == contents(folder / "undisturbed", exactly))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, results = parser.parse_args().kills, []
    for index, scenario in enumerate(SCENARIOS):
        own = len(range(index, kills, len(SCENARIOS)))
        with tempfile.TemporaryDirectory() as folder:
            same = trial(scenario, own, Path(folder), seed=index)
        how = "with the same log points" if scenario == "host" else "bit for bit the same"
        print(f"{scenario}: {own} kills lost nothing; {sum(same)} of {len(same)} runs end {how}", flush=True)
        results += same
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
