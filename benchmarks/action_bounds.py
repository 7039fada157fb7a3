"""How near PPO's defaults come to the best action inside far, wide and narrow bounds.

    python -m benchmarks.action_bounds [--action-range R]

It fails unless every seed is within 5% of the range on every axis after 200k steps.
"""

import argparse
import sys

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

import jaxrl
from jaxrl import ppo

BOUNDS = {
    "far": ([15], [30]),
    "wide": ([-900, -900], [900, 900]),
    "narrow": ([0, 0, 0], [0.001] * 3),
    "mixed": ([15, -900, 0], [30, 900, 0.001]),
}
BEST = np.float32([7 / 15, 0.85, 0.2])  # For each axis, as a share of the way from its lower bound to its upper one.


class Aim(jaxrl.Env):
    """Pays for being near the best action."""

    bounds: str
    observation_space = Box(0, 1, (1,))
    action_space = property(lambda self: Box(*np.float32(BOUNDS[self.bounds])))
    max_episode_steps = 10

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, Array, Array, bool, bool]:
        return state, state, -self.miss(action).mean(), False, False

    def miss(self, action: Array) -> Array:
        """The distance [C] from the best action, as a share of the range."""
        low, high = self.action_space.low, self.action_space.high
        return abs((action - low) / (high - low) - BEST[: len(low)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--action-range", type=float, help="in place of the builder's choice")
    given = parser.parse_args().action_range
    network, worst = None if given is None else jaxrl.Network(action_range=given), 0.0
    for env in map(Aim, BOUNDS):
        runs = jaxrl.sweep(ppo.standard(env, network=network), 200_000, range(3), progress=False)
        misses = [float(env.miss(run.policy.act(np.zeros((1, 1), np.float32))[0][0]).max()) for run in runs]
        worst = max(worst, *misses)
        print(f"{env.bounds}: {', '.join(f'{miss:.1%}' for miss in misses)}", flush=True)
    sys.exit(worst >= 0.05)


if __name__ == "__main__":
    main()
