"""TD3's settings, its exploration and its delay, on the base that it shares with SAC."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules, spaces
from jaxrl._base import Metrics, PyTree, UsageError, trees
from jaxrl._base.settings import count
from jaxrl.backend import sharding
from jaxrl.core import MOST_EPOCHS, OffPolicyState, TrainStates, builder, builders
from jaxrl.core.actor_critic import ActorCritic, Batch
from jaxrl.core.actor_critic.exploration import Explorer
from jaxrl.policies import Policy, adapt
from jaxrl.schedules import Coefficient, coefficient
from jaxrl.td3.step import DelayedStep


class TD3(ActorCritic):
    """Build a TD3 agent, whose deterministic actor explores with Gaussian noise.

    The default networks are 256 × 256 with ReLU, and the critics take one gradient step for each env transition. All
    noise is measured as a fraction of half the action range. For DDPG, use `standard(env, num_critics=1,
    policy_delay=1, target_noise=0)`.

    >>> standard("Pendulum-v1").network.std
    'none'
    """

    algorithm = "td3"
    std = "none"

    noise_scale: Coefficient = coefficient(0.1, "the standard deviation of the exploration noise.")
    policy_delay: int = count(2, "the number of critic updates per actor update.", limit=MOST_EPOCHS)
    target_noise: Coefficient = coefficient(0.2, "the standard deviation of the noise on the target actor's actions.")
    target_noise_clip: Coefficient = coefficient(0.5, "`target_noise` is clipped to this size.")

    @property
    def rhythm(self) -> tuple[int, int]:
        return self.update_period * self.policy_delay, self.gradient_steps

    def first_state(self, weight_key: Array, **common: PyTree) -> OffPolicyState:
        state = super().first_state(weight_key, **common)
        (actor,), target = state.learners.actors, self.inherited and self.inherited.actor_target
        actor = actor.replace(target=jax.tree.map(jnp.copy, target or actor.params))
        return state.replace(learners=state.learners._replace(actors=(actor,)))

    def actor(self, state: OffPolicyState) -> Explorer:
        return super().actor(state).replace(noise_scale=schedules.value_at(self.noise_scale, state.steps.as_float()))

    def minibatch_step(self) -> DelayedStep:
        return DelayedStep(*self.step_parts(), *map(schedules.current, (self.target_noise, self.target_noise_clip)))

    def draw_round(self, state: OffPolicyState, key: Array) -> tuple[Array, Array]:
        return jax.vmap(lambda pair: self.draw_minibatch(state, pair))(jax.random.split(key, (self.policy_delay, 2)))

    def train_round(self, state: OffPolicyState, learners: TrainStates, draws: PyTree) -> tuple[TrainStates, Metrics]:
        """Update the critics `policy_delay` times, then the actor on the last minibatch. Report that one's metrics."""
        step = self.minibatch_step()

        def step_critics(learners: TrainStates, own: tuple[Array, Array]) -> tuple[TrainStates, Batch, Metrics]:
            batch, learners, reward_metrics = self.batch_at(state, learners, own[0])
            learners, metrics = step.of_critics(learners, batch, sharding.split(own[1], axis=1))
            return learners, batch, metrics | reward_metrics

        if self.policy_delay > 1:
            earlier = trees.take(draws, slice(-1))
            learners, _ = jax.lax.scan(lambda *pair: (step_critics(*pair)[0], None), learners, earlier)
        learners, batch, critic_metrics = step_critics(learners, trees.take(draws, -1))
        learners, actor_metrics = step.of_actor(learners, batch)
        return learners, critic_metrics | actor_metrics

    def as_own_actor(self, policy: Policy) -> Policy:
        return adapt.without_noise(super().as_own_actor(policy))

    def check_spaces(self) -> None:
        super().check_spaces()
        if spaces.branches(space := self.env_spec.action_space):
            raise UsageError(
                f"TD3 needs continuous actions, but those of {self.env_spec.name} are {spaces.describe(space)}; "
                "use SAC or PPO."
            )


standard = builder(TD3, "standard")
builders.ALIASES["ddpg"] = TD3.algorithm, {"num_critics": 1, "policy_delay": 1, "target_noise": 0.0}
