"""How the CPU time to the first update grows with the number of action branches and of agents.

    python -m benchmarks.growth                  # every case
    python -m benchmarks.growth equal spread     # some of them

The time runs from building the agent until `train` has made one update, over all threads and without the imports.
Each measurement has a process of its own, with no compilation cache, and the two sizes take turns.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrl

BUFFER_SIZE = 2_000  # A row of 24 agents is 28 kB, so the time to clear the default buffer would hide the program's.


class Switches(jaxrl.Env):
    """`count` branches, of three choices each or of two to six. Each pays for choice 1, and a mask forbids a third."""

    count: int = 12
    unequal: bool = False
    masked: bool = False
    observation_space = gymnasium.spaces.Box(-1, 1, (8,))
    max_episode_steps = 50

    @property
    def action_space(self) -> gymnasium.spaces.MultiDiscrete:
        return gymnasium.spaces.MultiDiscrete([2 + k % 5 if self.unequal else 3 for k in range(self.count)])

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros((), jnp.int32), jax.random.uniform(key, (8,), minval=-1)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, Array, bool, bool]:
        return state + 1, self.reset(key)[1], (action == 1).mean(), False, False

    def action_mask(self, state: Array) -> Array | None:
        return (np.arange(self.action_space.nvec.sum()) + state) % 3 > 0 if self.masked else None


def with_branches(count: int, **kind: bool) -> Any:
    return jaxrl.ppo.standard(Switches(count, **kind))


def spread(count: int) -> Any:
    return jaxrl.maddpg.standard(jaxrl.envs.make("simple_spread", num_agents=count), buffer_size=BUFFER_SIZE)


def tag(count: int) -> Any:
    env = jaxrl.envs.make("simple_tag", num_good=count // 3, num_adversaries=count - count // 3)
    return jaxrl.maddpg.standard(env, buffer_size=BUFFER_SIZE)


class Case(NamedTuple):
    title: str
    build: Callable[[int], Any]
    sizes: tuple[int, int]


CASES = {
    "equal": Case("Equal branches", with_branches, (12, 120)),
    "unequal": Case("Unequal branches", functools.partial(with_branches, unequal=True), (12, 120)),
    "equal-masked": Case("Equal branches, masked", functools.partial(with_branches, masked=True), (12, 120)),
    "unequal-masked": Case(
        "Unequal branches, masked", functools.partial(with_branches, unequal=True, masked=True), (12, 120)
    ),
    "spread": Case("Agents in simple_spread", spread, (3, 24)),
    "tag": Case("Agents in simple_tag, a third of them prey", tag, (3, 24)),
}


def seconds_to_first_update(name: str, size: int) -> float:
    began = time.process_time()
    jaxrl.train(CASES[name].build(size), 1, progress=False)
    return time.process_time() - began


def in_new_process(name: str, size: int) -> float:
    command = [sys.executable, "-m", "benchmarks.growth", name, "--only", str(size)]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def row(name: str, turns: int) -> str:
    """The median time of each size, and the median and the range of their ratio over the turns."""
    title, _, sizes = CASES[name]
    pairs = [[in_new_process(name, size) for size in sizes] for _ in range(turns)]
    times = [f"{size}: {seconds:.1f} s" for size, seconds in zip(sizes, np.median(pairs, axis=0), strict=True)]
    ratios = [many / few for few, many in pairs]
    ratio = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {' | '.join([title, *times, ratio])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", type=int, metavar="SIZE", help="print the seconds of one size, in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    if arguments.only:
        print(seconds_to_first_update(arguments.cases[0], arguments.only))
        return
    print("| Work | Few | Many | Ratio |\n|---|---|---|---|")
    for name in arguments.cases or CASES:
        print(row(name, arguments.turns), flush=True)


if __name__ == "__main__":
    main()
