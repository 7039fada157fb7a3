"""Whether training that is killed at random moments ends, once resumed, bit for bit as if it had never stopped.

`python -m benchmarks.faults` deals 100 kills to PPO with curiosity and memory, a sweep and GASIL. The runs save after
every update, so most kills fall inside a write. The exit status is 1 if any run differs.
"""

import argparse
import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

SCENARIOS = ("ppo", "sweep", "gasil")
_UPDATES, _STEPS_PER_UPDATE = 200, 32
_TIMED = ("seconds", "steps_per_second")


def train(scenario: str, out: str) -> None:
    """Start or go on with a run, and print a line at each log point."""
    import jaxrl
    from jaxrl import maddpg, ppo
    from jaxrl.addons import ICM
    from jaxrl.schedules import Linear

    agent: dict[str, Any] = {"num_envs": 4, "rollout_length": 8, "learning_rate": Linear(1e-3)}
    run: dict[str, Any] = {"steps": _UPDATES * _STEPS_PER_UPDATE, "out": out, "resume": True, "progress": False}
    run |= {"log_every": 3 * _STEPS_PER_UPDATE, "checkpoint_seconds": 0, "callback": lambda _: print(flush=True)}
    if scenario == "ppo":
        network, addons = jaxrl.Network(hidden=(16,), memory_size=8), {"curiosity": ICM(feature_size=8)}
        jaxrl.train(ppo.standard("CueRecall", **agent, network=network, addons=addons, normalize_rewards=True), **run)
    elif scenario == "sweep":
        base = ppo.standard("Pendulum-v1", **agent, network=jaxrl.Network(hidden=(16,)), normalize_observations=True)
        jaxrl.sweep(base, seeds=range(2), gamma=[0.9, 0.99], **run)
    else:
        replay = {"buffer_size": 1000, "batch_size": 32, "update_period": 32, "network": jaxrl.Network(hidden=(16,))}
        jaxrl.train(maddpg.gasil("Miscoordination", **agent, **replay), **run)


def launch(scenario: str, out: Path) -> subprocess.Popen[bytes]:
    cache = {"JAX_COMPILATION_CACHE_DIR": str(out.parent / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    code = "import sys; from benchmarks.faults import train; train(*sys.argv[1:])"
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    return subprocess.Popen([sys.executable, "-c", code, scenario, out], env=os.environ | cache, **pipes)


def finish(scenario: str, out: Path) -> tuple[float, float]:
    """Run to the end. The result is the seconds until the first log point, and the mean between two."""
    began, process = time.monotonic(), launch(scenario, out)
    assert process.stdout is not None
    times = [time.monotonic() for _ in process.stdout] or [began]
    if (errors := process.communicate()[1]) is not None and process.returncode:
        raise RuntimeError(f"The {scenario} run failed:\n{errors.decode()}")
    return times[0] - began, (times[-1] - times[0]) / len(times)


def kill(scenario: str, out: Path, pace: tuple[float, float], dice: random.Random) -> bool:
    """Kill one start: one in five while it sets up, the rest in its next few updates. False if it had finished."""
    process = launch(scenario, out)
    assert process.stdout is not None
    if dice.random() < 0.2:
        time.sleep(dice.uniform(0, pace[0]))
    else:
        process.stdout.readline()
        time.sleep(dice.uniform(0, 4 * pace[1]))
    process.kill()
    if (errors := process.communicate()[1]) is not None and process.returncode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"The {scenario} run did not resume:\n{errors.decode()}")
    return process.returncode != 0


def contents(out: Path) -> Any:
    """Every stored array and every cell of the table, except for the two that measure time, and any stray file."""
    arrays = load_file(out / "checkpoint.safetensors")
    with (out / "metrics.csv").open() as file:
        rows = [{name: cell for name, cell in row.items() if name not in _TIMED} for row in csv.DictReader(file)]
    stored = {key: array.tobytes() for key, array in arrays.items() if key.removeprefix("metrics/") not in _TIMED}
    return stored, rows, sorted(path.name for path in out.iterdir() if path.name != ".lock")


def trial(scenario: str, kills: int, folder: Path, seed: int = 0) -> list[bool]:
    """For each run, which takes up to ten of the `kills`, whether it ends as the one that was left alone."""
    pace, dice, results = finish(scenario, folder / "undisturbed"), random.Random(seed), []
    while kills:
        out = folder / f"run_{len(results)}"
        for _ in range(min(kills, 10)):
            kills -= kill(scenario, out, (min(pace[0], 4.0), pace[1]), dice)
        finish(scenario, out)
        results.append(contents(out) == contents(folder / "undisturbed"))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills = parser.parse_args().kills

    def run(index: int) -> bool:
        scenario, own = SCENARIOS[index], len(range(index, kills, len(SCENARIOS)))
        with tempfile.TemporaryDirectory() as folder:
            results = trial(scenario, own, Path(folder), seed=index)
        print(f"{scenario}: {own} kills; {sum(results)} of {len(results)} runs end bit for bit the same", flush=True)
        return all(results)

    with ThreadPoolExecutor() as pool:
        return int(not all(list(pool.map(run, range(len(SCENARIOS))))))


if __name__ == "__main__":
    sys.exit(main())
