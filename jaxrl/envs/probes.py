"""Tiny tasks with known answers, for debugging an algorithm. A failure points at the part that the task tests.

`task.answers(gamma)` lists some observations `obs` and their `mask`, with the `value` and the `action` that a trained
policy should give there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from jaxrl.envs.protocol import Env, StepResult

__all__ = ["ConstantReward", "DelayedReward", "MaskedChoice", "MatchingChoice", "MatchingNumber", "ObservedReward"]

_SIGNS = np.array([[-1], [1]], np.float32)


class Answers(NamedTuple):
    """At each of `obs` [K, 1]: the best policy's `value` [K], and its `action` [K, ...] under `mask` [K, N] or None."""

    obs: np.ndarray
    value: np.ndarray
    action: np.ndarray
    mask: np.ndarray | None = None


class Probe(Env):
    """Unless a probe says otherwise, it shows −1 or +1 at random, has one action, and ends after one step."""

    @property
    def observation_space(self) -> spaces.Space:
        return spaces.Box(-1, 1, (1,))

    @property
    def action_space(self) -> spaces.Space:
        return spaces.Discrete(1)

    def answers(self, gamma: float) -> Answers:
        """What `policy.value` and `policy.act` should give after training with the discount `gamma`."""
        raise NotImplementedError

    def reset(self, key: Array) -> tuple[Array, Array]:
        sign = jax.random.rademacher(key, (1,), jnp.float32)
        return sign, sign


class ObservedReward(Probe):
    """The reward is the observation. Tests that the critic reads its input and stops at a termination."""

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        return state, state, state[0], True, False

    def answers(self, gamma: float) -> Answers:
        return Answers(_SIGNS, _SIGNS[:, 0], np.zeros(2, int))


class DelayedReward(Probe):
    """It shows −1, 0 and +1 in turn, and then pays 1. Tests discounting."""

    def reset(self, key: Array) -> tuple[Array, Array]:
        return -jnp.ones(1), -jnp.ones(1)

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        following = jnp.minimum(state + 1, 1)
        return following, following, state[0] == 1, state[0] == 1, False

    def answers(self, gamma: float) -> Answers:
        return Answers(
            np.array([[-1], [0], [1]], np.float32), np.array([gamma**2, gamma, 1], np.float32), np.zeros(3, int)
        )


class ConstantReward(Probe):
    """Every step pays 1, until a time limit cuts the episode. Tests bootstrapping at a truncation."""

    max_episode_steps: int = 5

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        return state, state, 1.0, False, False

    def answers(self, gamma: float) -> Answers:
        return Answers(_SIGNS, np.full(2, 1 / (1 - gamma), np.float32), np.zeros(2, int))


class MatchingChoice(Probe):
    """Choice 0 pays 1 at the observation −1, and choice 1 at +1. Tests the policy gradient for discrete actions."""

    action_space = spaces.Discrete(2)

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        return state, state, action == (state[0] > 0), True, False

    def answers(self, gamma: float) -> Answers:
        return Answers(_SIGNS, np.ones(2, np.float32), np.array([0, 1]))


class MaskedChoice(Probe):
    """Choice k pays k, and the best one is allowed only at +1. Tests the mask in acting and in learning."""

    action_space = spaces.Discrete(3)

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        return state, state, action, True, False

    def action_mask(self, state: Array) -> Array:
        return jnp.array([True, True, state[0] > 0])

    def answers(self, gamma: float) -> Answers:
        return Answers(_SIGNS, np.array([1, 2], np.float32), np.array([1, 2]), np.array([[1, 1, 0], [1, 1, 1]], bool))


class MatchingNumber(Probe):
    """The reward is −(action − 1 − observation)², for an action in [−1, 3]. Tests continuous actions."""

    action_space = spaces.Box(-1, 3, (1,))

    def step(self, key: Array, state: Array, action: Array) -> StepResult:
        return state, state, -((action[0] - 1 - state[0]) ** 2), True, False

    def answers(self, gamma: float) -> Answers:
        return Answers(_SIGNS, np.zeros(2, np.float32), _SIGNS + 1)
