"""The work that is timed, and how. It is the same for jaxrl and for every peer."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

SOLVED, SOLVE_EPISODES, SOLVE_UPDATES, SOLVE_RATE, MOST_SOLVE_ROUNDS = 475, 128, 20, 1e-3, 50


class Work(NamedTuple):
    """PPO in float32, with a separate actor and critic: 64 × 64 with tanh, or for images a convolution and 128 × 128.

    Attributes:
        updates: of each seed, in one timed call.
        repeats: timed calls after the first.
        devices: how many CPU devices to make; 0 for one for each core, and None to leave JAX as it installs.
    """

    env: str = "CartPole-v1"
    num_envs: int = 4
    rollout_length: int = 128
    num_minibatches: int = 4
    num_epochs: int = 4
    updates: int = 400
    seeds: int = 1
    on_host: bool = False
    repeats: int = 3
    devices: int | None = None

    @property
    def steps(self) -> int:
        """Of each seed."""
        return self.num_envs * self.rollout_length * self.updates

    @property
    def has_images(self) -> bool:
        return self.env.endswith("MinAtar")


SMALL = Work(updates=1000, repeats=2)  # The usual length of a CartPole run, 500k steps.
WIDE = Work(num_envs=1024, rollout_length=32, num_minibatches=8, updates=16, repeats=2)
SWEEP = Work(seeds=32, updates=40, repeats=1)
BREAKOUT = Work("Breakout-MinAtar", num_envs=64, num_minibatches=8, updates=2, repeats=1)
HOST_CARTPOLE = Work(on_host=True, updates=30, repeats=1)
HOST_HOPPER = Work("Hopper-v5", 1, 2048, 32, 10, updates=2, on_host=True, repeats=1)


def measure(work: Work, call: Callable[[], Any]) -> dict[str, float]:
    """`call` trains from scratch and waits for the result. What its first use takes beyond the rest is compiling."""
    seconds = []
    for _ in range(1 + work.repeats):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    warm = statistics.median(seconds[1:])
    return {"seconds": warm, "steps_per_second": work.steps * work.seeds / warm, "compile": seconds[0] - warm}


def serve(tasks: dict[str, Callable[[Work], dict[str, Any]]]) -> None:
    """Do the task that the command line names, and print its result with this process's peak memory."""
    result = tasks[sys.argv[1]](Work(**json.loads(sys.argv[2])))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps(result | {"peak_megabytes": peak / 1e6}))
