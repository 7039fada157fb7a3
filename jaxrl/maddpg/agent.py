"""MADDPG (Lowe et al. 2017, arXiv 1706.02275): its losses and its exploration, on the off-policy base."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, UsageError
from jaxrl.backend import sharding, stacking
from jaxrl.core import OffPolicyState, TrainStates, UpdateResult, builder
from jaxrl.experience import Rollout, Transitions, shuffle, transitions
from jaxrl.maddpg.exploration import NoisyActor
from jaxrl.maddpg.settings import MADDPGSettings
from jaxrl.maddpg.updates import Draws, MinibatchStep


class MADDPG(MADDPGSettings):
    """Build a MADDPG agent. Each agent has an actor that sees its own observation, and a critic.

    With one agent this is DDPG. `update_period` and `gamma` default to 100 and 0.95 with several agents, and to 4 and
    0.99 with one. The default network is 64 × 64 with ReLU. If `init_from` is one agent's policy, all agents start from
    it. Add-ons must be loss terms.

    >>> standard("simple_tag", critics={"adversary": "maddpg", "agent": "ddpg"}).critics
    ('maddpg', 'maddpg', 'maddpg', 'ddpg')
    """

    algorithm = "maddpg"

    def actor(self, state: OffPolicyState) -> NoisyActor:
        scale = schedules.value_at(self.noise_scale, state.steps.as_float())
        return NoisyActor(self.env_spec.team, state.learners.policies(self.models), scale)

    def learn(self, state: OffPolicyState, rollout: Rollout, key: Array) -> UpdateResult:
        if rollout.mask is not None:
            raise UsageError("MADDPG cannot learn with action masks; leave rollout.mask out, or use PPO.")
        result = super().learn(state, rollout, key)
        if any(model.continuous_size for model in self.models):
            result.metrics["noise_scale"] = self.actor(state).scale
        return result

    def minibatch_step(self) -> MinibatchStep:
        return MinibatchStep(
            models=self.models,
            q_networks=self.q_networks(),
            centralized=self.centralized,
            shared=self.shared,
            stepwise=self.stepwise,
            gamma=schedules.current(self.gamma),
            output_penalty=schedules.current(self.output_penalty),
            actor_optimizer=self.actor_optimizer,
            critic_optimizer=self.critic_optimizer,
            loss_terms=self.terms_by_agent(),
        )

    def gradient_step(self, state: OffPolicyState, learners: TrainStates, key: Array) -> tuple[TrainStates, Metrics]:
        sample_key, order_key, gumbel_key = jax.random.split(key, 3)
        team, models, rows = self.env_spec.team, self.models, self.sample(state, sample_key)
        batch, reward_metrics = self.reshape_rewards(state, learners, transitions.by_agent(team, models, rows))
        widths = [sum(model.branches) for model in models]
        gumbel = sharding.split(jax.random.gumbel(gumbel_key, (self.batch_size, sum(widths)), jnp.float32))
        draws = Draws(self.draw_orders(order_key), stacking.split(gumbel, widths))
        for_terms = transitions.minibatches(team, models, rows) if self.addons else ()
        learners, metrics = self.minibatch_step()(learners, batch, draws, for_terms)
        means = {name: jnp.stack([value.mean() for value in values]).mean() for name, values in metrics.items()}
        return learners, means | reward_metrics

    def reshape_rewards(
        self, state: OffPolicyState, learners: TrainStates, batch: Transitions
    ) -> tuple[Transitions, Metrics]:
        """`batch` with the rewards that the critics learn from."""
        return batch, {}

    def draw_orders(self, key: Array) -> Array | None:
        """Random orders [P, N] of the agents, or None without `permutations`."""
        return shuffle.permutations(key, self.permutations, len(self.critics)) if self.permutations else None


standard = builder(MADDPG, "standard")
