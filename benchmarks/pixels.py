"""The peak memory of a process that trains on 256 envs of 84 × 84 × 4 frames.

    python -m benchmarks.pixels                       # a JAX env and a host env
    python -m benchmarks.pixels jax --length 256      # one of them, with a longer rollout
    python -m benchmarks.pixels --curiosity           # with ICM, which keeps the next observations too

Each case has a process of its own, which uses all cores as the command does, and makes two updates of one epoch. The
goal is 1.5 times the size of the rollout's frames, plus 1.5 GB.
"""

import argparse
import resource
import subprocess
import sys
import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxrl

SHAPE, NUM_ENVS, LIMIT = (84, 84, 4), 256, 100
FRAMES = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)


class Fading(jaxrl.Env):
    """A frame of one shade, which the action moves. An episode ends at white, or at the time limit."""

    observation_space, action_space, max_episode_steps = FRAMES, gymnasium.spaces.Discrete(4), LIMIT

    def reset(self, key: Array) -> tuple[Array, Array]:
        shade = jax.random.randint(key, (), 0, 200)
        return shade, jnp.full(SHAPE, shade, jnp.uint8)

    def step(self, key: Array, shade: Array, action: Array) -> tuple[Array, Array, Array, Array, bool]:
        shade = jnp.minimum(shade + action, 255)
        return shade, jnp.full(SHAPE, shade, jnp.uint8), action == 1, shade == 255, False


class HostFading(gymnasium.Env):
    """The same in NumPy."""

    observation_space, action_space = FRAMES, gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.shade, self.time = int(self.np_random.integers(200)), 0
        return np.full(SHAPE, self.shade, np.uint8), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.shade, self.time = min(self.shade + action, 255), self.time + 1
        return np.full(SHAPE, self.shade, np.uint8), float(action == 1), self.shade == 255, self.time == LIMIT, {}


ENVS = {"jax": Fading(), "host": HostFading}


def measure(kind: str, length: int, curiosity: bool) -> str:
    """The row of one case. It must be the only one in this process."""
    jaxrl.use_all_cores()
    addons = {"curiosity": jaxrl.addons.ICM()} if curiosity else {}
    agent = jaxrl.ppo.standard(ENVS[kind], num_envs=NUM_ENVS, rollout_length=length, num_epochs=1, addons=addons)
    began = time.monotonic()
    jaxrl.train(agent, 2 * agent.steps_per_update, progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    frames = agent.steps_per_update * np.prod(SHAPE) / 1e9
    return f"| {kind} | {frames:.2f} | {peak:.2f} | {1.5 * frames + 1.5:.2f} | {time.monotonic() - began:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help=f"among {', '.join(ENVS)}; both by default")
    parser.add_argument("--length", type=int, default=128, help="of a rollout")
    parser.add_argument("--curiosity", action="store_true")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.kinds) - set(ENVS):
        parser.error(f"unknown kind {min(unknown)!r}; choose from {', '.join(ENVS)}")
    if given.here:
        print(measure(given.kinds[0], given.length, given.curiosity))
        return
    print("| Env | Frames, GB | Peak memory, GB | Goal, GB | Seconds |\n|---|---|---|---|---|", flush=True)
    options = ["--here", "--length", str(given.length), *["--curiosity"] * given.curiosity]
    for kind in given.kinds or ENVS:
        subprocess.run([sys.executable, "-m", "benchmarks.pixels", kind, *options], check=True)


if __name__ == "__main__":
    main()
