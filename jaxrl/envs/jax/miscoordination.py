"""A cooperative game in which the best outcome lies next to the worst ones."""

import jax.numpy as jnp
from gymnasium import spaces
from jax import Array

from jaxrl._base import records
from jaxrl.envs.protocol import Env, StepResult

_PAYOFFS = ((11, -30, 0, -30), (-30, 7, 6, -20), (0, 6, 5, 0), (-30, -20, 0, 0))
_CHASERS = ("chaser_0", "chaser_1")


@records.register("miscoordination")
class Miscoordination(Env):
    """Two chasers each pick prey a, b, c or none, once, and both get the payoff of Hao et al. 2019 (arXiv 1909.11468).

    Both picking a pays 11, but a beside b or none costs 30. So against a partner who still explores, c looks best, and
    ordinary learners settle for 7, 6 or 5. There is nothing to observe: the observation is always [1].
    """

    agents = _CHASERS
    observation_space = spaces.Dict({name: spaces.Box(0, 1, (1,)) for name in _CHASERS})
    action_space = spaces.Dict({name: spaces.Discrete(len(_PAYOFFS)) for name in _CHASERS})
    max_episode_steps = 1

    def reset(self, key: Array) -> tuple[tuple[()], dict[str, Array]]:
        return (), dict.fromkeys(_CHASERS, jnp.ones(1, jnp.float32))

    def step(self, key: Array, state: tuple[()], action: dict[str, Array]) -> StepResult:
        payoff = jnp.array(_PAYOFFS, jnp.float32)[action["chaser_0"], action["chaser_1"]]
        return *self.reset(key), dict.fromkeys(_CHASERS, payoff), True, False
