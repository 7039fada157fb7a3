"""TD3's losses (Fujimoto et al. 2018, arXiv 1802.09477)."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrl._base import Metrics, Scalar
from jaxrl.core import TrainStates
from jaxrl.core.actor_critic import Batch, MinibatchStep
from jaxrl.core.actor_critic.step import Value
from jaxrl.distributions import Hybrid


@dataclass(frozen=True)
class DelayedStep(MinibatchStep):
    """Actions are within [−1, 1] here, so the noise is in units of half the distance between each one's bounds."""

    target_noise: Scalar
    target_noise_clip: Scalar

    def target_actions(self, learners: TrainStates, batch: Batch, noise: Array) -> Array:
        """The target actor's actions [L, n, C] at each next observation, smoothed by standard normal `noise`."""
        actions = _actions(self.next_distribution(learners.actors[0].target, batch))
        offsets = jnp.clip(self.target_noise * noise, -self.target_noise_clip, self.target_noise_clip)
        return jnp.clip(actions + offsets, -1, 1)

    def of_critics(self, learners: TrainStates, batch: Batch, noise: Array) -> tuple[TrainStates, Metrics]:
        next_values = self.next_values(learners, batch, self.target_actions(learners, batch, noise), None)
        return self.step_critics(learners, batch, next_values, weight=1.0)

    def of_actor(self, learners: TrainStates, batch: Batch) -> tuple[TrainStates, Metrics]:
        """Step the actor, using the first critic only."""

        def losses(distribution: Hybrid, value: Value) -> tuple[Array, None]:
            return -self.total(value(_actions(distribution), None)[0]), None

        first = dataclasses.replace(self, critics=dataclasses.replace(self.critics, size=1))
        return first.step_actor(learners, batch, losses)[:2]


def _actions(distribution: Hybrid) -> Array:
    assert distribution.continuous is not None
    return distribution.continuous.mode()
