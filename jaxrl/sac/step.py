"""SAC's losses (Haarnoja et al. 2018, arXiv 1812.05905; for discrete actions Christodoulou 2019, arXiv 1910.07207)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import Metrics, Scalar
from jaxrl.core import TrainStates
from jaxrl.core.actor_critic import Batch, MinibatchStep
from jaxrl.core.actor_critic.step import Value
from jaxrl.distributions import Hybrid
from jaxrl.distributions.categorical import branch_entropies, joined_probs
from jaxrl.losses import masked_mean


class Draw(NamedTuple):
    """What a policy does at [L, n] observations. Continuous actions are drawn, and choices are summed over exactly.

    Each of P parts has its own temperature: the continuous actions together, and then each discrete branch.

    Attributes:
        continuous: [L, n, C], within [−1, 1].
        choices: [L, n, N], their probabilities. None without discrete actions.
        entropies: [L, n, P]. That of the continuous part is −log π of the draw.
        wanted: [L, n, P], the entropies that the temperatures aim at.
    """

    continuous: Array
    choices: Array | None
    entropies: Array
    wanted: Array

    def bonus(self, temperatures: Array) -> Array:
        """[L, n], the entropies weighted by `temperatures` [P]."""
        return (self.entropies * temperatures[None, None]).sum(-1)


@dataclass(frozen=True)
class SoftStep(MinibatchStep):
    """A step of the critics, then of the actor, then of the temperatures. `temperature` is None if they are learned."""

    temperature: Scalar | None
    target_entropy: Scalar
    target_entropy_share: Scalar

    def __call__(
        self, learners: TrainStates, batch: Batch, noise: Array, next_noise: Array
    ) -> tuple[TrainStates, Metrics]:
        """`noise` and `next_noise` [L, n, C] are standard normal, for the actions at each observation and the next."""
        valid, then = batch.steps.valid, self.draw(self.next_distribution(learners.actors[0].params, batch), next_noise)
        if self.temperature is not None:
            temperatures = jnp.full(then.entropies.shape[-1], self.temperature, jnp.float32)
        else:
            assert learners.temperature is not None
            temperatures = jnp.exp(learners.temperature.params)
        # The bonus counts once, so it goes into the env's stream alone.
        next_values = self.next_values(learners, batch, *then[:2]).at[..., 0].add(then.bonus(temperatures))
        learners, critic_metrics = self.step_critics(learners, batch, next_values, weight=0.5)

        def actor_losses(distribution: Hybrid, value: Value) -> tuple[Array, Draw]:
            now = self.draw(distribution, noise)
            return -now.bonus(temperatures) - self.total(value(now.continuous, now.choices).min(0)), now

        learners, actor_metrics, now = self.step_actor(learners, batch, actor_losses)
        if learners.temperature is not None:
            # The gradient of Σ log α · (entropy − target).
            excess = jax.vmap(masked_mean, (-1, None))(now.entropies - now.wanted, valid)
            learners = learners._replace(
                temperature=learners.temperature.with_gradient_applied(self.critic_optimizer, excess)
            )
        own = {"entropy": masked_mean(now.entropies.sum(-1), valid), "temperature": temperatures.mean()}
        return learners, critic_metrics | actor_metrics | own

    def draw(self, distribution: Hybrid, noise: Array) -> Draw:
        continuous, choices, entropies, wanted = noise, None, [], []
        if distribution.continuous is not None:
            continuous = distribution.continuous.from_noise(noise)
            entropies.append(-distribution.continuous.log_prob_of_noise(noise)[..., None])
            wanted.append(jnp.full_like(entropies[0], self.target_entropy))
        if distribution.discrete is not None:
            choices, (own, largest) = joined_probs(distribution.discrete), branch_entropies(distribution.discrete)
            entropies.append(own)
            wanted.append(self.target_entropy_share * largest)
        return Draw(continuous, choices, jnp.concatenate(entropies, axis=-1), jnp.concatenate(wanted, axis=-1))
