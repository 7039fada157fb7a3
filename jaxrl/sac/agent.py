"""SAC's settings and its temperatures, on the base that it shares with TD3."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, PyTree, UsageError
from jaxrl._base.settings import number
from jaxrl.backend import sharding
from jaxrl.core import OffPolicyState, TrainState, TrainStates, builder, notices
from jaxrl.core.actor_critic import ActorCritic
from jaxrl.policies import Policy
from jaxrl.sac.step import SoftStep
from jaxrl.schedules import Coefficient, coefficient


class SAC(ActorCritic):
    """Build a SAC agent. It maximises the return plus the policy's entropy, weighted by a learned temperature.

    The default networks are 256 × 256 with ReLU, and there is one gradient step for each env transition. All continuous
    actions share one temperature, and each discrete branch has its own. The temperatures are trained at the critics'
    learning rate.

    >>> standard("Pendulum-v1").buffer_size
    1000000
    """

    algorithm = "sac"
    std = "state"
    diagnostics = ("q_value", "q_target", "entropy", "temperature")

    temperature: Coefficient | None = coefficient(
        None, "a fixed weight for the entropy, often called α. None learns it."
    )
    initial_temperature: float = number(
        1.0, "the first value of a learned temperature, unless `init_from` has one.", above=True
    )
    target_entropy: float | None = number(
        None,
        "the target entropy of the continuous actions, after scaling them to [−1, 1]. None means −1 per dimension.",
        low=-float("inf"),
    )
    target_entropy_share: float = number(
        0.5,
        "the target entropy of a discrete branch, as a fraction of the largest that its allowed choices can have.",
        high=1,
    )

    @property
    def rhythm(self) -> tuple[int, int]:
        return self.update_period, self.gradient_steps

    def first_state(self, weight_key: Array, **common: PyTree) -> OffPolicyState:
        state, model = super().first_state(weight_key, **common), self.model
        if self.temperature is not None:
            return state
        start = jnp.full(bool(model.continuous_size) + len(model.branches), jnp.log(self.initial_temperature))
        if self.inherited is not None and self.inherited.log_temperature is not None:
            factor = self.inherited_factor
            start = self.inherited.log_temperature + jnp.log(jnp.where(factor == 0, 1.0, factor))
        temperature = TrainState.without_target(start.astype(jnp.float32), self.critic_optimizer)
        return state.replace(learners=state.learners._replace(temperature=temperature))

    def minibatch_step(self) -> SoftStep:
        return SoftStep(
            *self.step_parts(),
            temperature=None if self.temperature is None else schedules.current(self.temperature),
            target_entropy=-self.model.continuous_size if self.target_entropy is None else self.target_entropy,
            target_entropy_share=self.target_entropy_share,
        )

    def draw_round(self, state: OffPolicyState, key: Array) -> tuple[Array, Array]:
        return self.draw_minibatch(state, jax.random.split(key), 2)

    def train_round(self, state: OffPolicyState, learners: TrainStates, draws: PyTree) -> tuple[TrainStates, Metrics]:
        places, noise = draws
        batch, learners, reward_metrics = self.batch_at(state, learners, places)
        learners, metrics = self.minibatch_step()(learners, batch, *sharding.split(noise, axis=2))
        return learners, metrics | reward_metrics

    def as_own_actor(self, policy: Policy) -> Policy:
        if policy.model.continuous_size and policy.model.network.std == "none":
            raise UsageError("The actor of SAC samples, but init_from is deterministic; continue it with TD3.")
        return super().as_own_actor(policy)

    def check(self) -> None:
        super().check()
        highest = self.model.continuous_size * 0.6931  # log 2 for each action, as uniform actions have it.
        if self.model.continuous_size and self.target_entropy is not None and self.target_entropy >= highest:
            raise UsageError(
                f"target_entropy={self.target_entropy} cannot be reached, so the temperature would grow for ever. "
                f"Uniform actions have {highest:.2f}; use less."
            )
        unused = {"target_entropy": "there is no continuous action"} if not self.model.continuous_size else {}
        unused |= {"target_entropy_share": "there is no discrete action"} if not self.model.branches else {}
        if self.temperature is not None:
            names = "initial_temperature", "target_entropy", "target_entropy_share"
            unused = dict.fromkeys(names, "the temperature is fixed")
        for name, reason in unused.items():
            if getattr(self, name) != getattr(SAC, name):
                notices.warn_of_no_effect(name, getattr(self, name), reason)


standard = builder(SAC, "standard")
