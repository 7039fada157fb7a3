"""Rewards in units of the spread of their discounted sums."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import Scalar, loops
from jaxrl._base.counter import Counter
from jaxrl.experience.rollout import Rollout, carried_over
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Normalizers

_SETTLED_COUNT = 1_000_000
"""The number of steps assumed to be behind an inherited reward scale, if no observation normaliser tells."""


class RewardScaler(struct.PyTreeNode):
    """Divides rewards by the running standard deviation of the discounted return, and clips them to ±10.

    Attributes:
        discounted: [B], each env's discounted return so far. It is cleared when an episode ends in either way.
    """

    normalizer: Normalizer
    discounted: Array

    @classmethod
    def create(cls, num_envs: int) -> "RewardScaler":
        return cls(Normalizer.create(()), jnp.zeros(num_envs, jnp.float32))

    def continuing(self, scale: Array, normalizers: Normalizers) -> "RewardScaler":
        """This new scaler, set to a trained policy's `scale` and to the count of its `normalizers`. 1 is no scale."""
        seen = next((each.count for each in normalizers if each is not None), Counter.of(_SETTLED_COUNT))
        count = Counter(jnp.where(scale == 1, self.normalizer.count.words, seen.words))
        return self.replace(normalizer=self.normalizer.replace(variance=scale**2, count=count))

    def update(self, rollout: Rollout, gamma: Scalar) -> "RewardScaler":
        def accumulate(before: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            reward, ended, valid = row
            discounted = jnp.where(valid, gamma * before + reward, before)
            return jnp.where(ended, 0.0, discounted), discounted

        start = carried_over(rollout, self.discounted)
        discounted, history = loops.light_scan(accumulate, start, (rollout.reward, rollout.ended, rollout.valid))
        return RewardScaler(self.normalizer.update(history, rollout.valid), discounted)

    def __call__(self, rewards: Array) -> Array:
        return jnp.clip(rewards / self.normalizer.std, -self.normalizer.clip, self.normalizer.clip)
