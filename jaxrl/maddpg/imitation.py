"""GASIL (Hao et al. 2019, arXiv 1909.11468): MADDPG with a reward for resembling its own best episodes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import Metrics, Params, PyTree
from jaxrl._base.settings import choice, count, flag
from jaxrl.backend import sharding
from jaxrl.core import MOST_ROWS, OffPolicyState, Optimizer, TrainingParts, TrainState, TrainStates, builder
from jaxrl.experience import BestEpisodes, Rollout, Transitions
from jaxrl.experience import rollout as rollouts
from jaxrl.experience.transitions import Pairs, encode, reorder
from jaxrl.maddpg.agent import MADDPG
from jaxrl.networks import QNetwork
from jaxrl.schedules import Coefficient, coefficient, current

_EPSILON = 1e-3


def _log_share(logit: Array) -> Array:
    return jnp.log(jax.nn.sigmoid(logit) + _EPSILON)


REWARD_SHAPES: dict[str, Callable[[Array], Array]] = {
    "signed": lambda logit: _log_share(logit) - _log_share(-logit),
    "negative": _log_share,
    "positive": lambda logit: -_log_share(-logit),
}
"""The imitation reward for a discriminator's logit. With D its sigmoid: ln D − ln(1 − D), ln D and −ln(1 − D)."""


class GASIL(MADDPG):
    """Build a GASIL agent: MADDPG with an extra reward for imitating its own best episodes.

    It learns from reward_weight·r + imitation_weight·ρ. The imitation reward ρ comes from a discriminator D, which
    learns to tell steps of the best episodes from steps in replay. The other defaults are those of `standard`.
    """

    algorithm = "gasil"
    losses = ("imitation_reward", "discriminator_loss", *MADDPG.losses)

    imitation_weight: Coefficient = coefficient(0.1, "the weight of ρ. At 0 the agent trains exactly as MADDPG does.")
    reward_weight: Coefficient = coefficient(1.0, "the weight of the env's reward.")
    dynamic: bool = flag(False, "also multiply ρ by 1 − 1 / (episodes so far + 1).")
    reward_shape: str = choice(
        "signed",
        REWARD_SHAPES,
        '"signed" is ln D − ln(1 − D). "negative" is ln D, which favours short episodes, and "positive" is '
        "−ln(1 − D), which favours long ones. Each logarithm has 1e-3 added inside.",
    )
    independent: bool = flag(
        False,
        "give each agent its own best episodes, and a discriminator on its own observation and action. Otherwise one "
        "discriminator sees all agents, and episodes are ranked by the first agent's return.",
    )
    best_episodes: int = count(25, "the number of best episodes to keep, ranked by undiscounted return.")
    episode_length: int = count(
        None,
        "keep this many steps from the end of an episode. None means a JAX env's time limit, or 200.",
        limit=MOST_ROWS,
    )
    expert_batch_size: int = count(128, "the number of steps from the best episodes in a discriminator's minibatch.")
    discriminator_steps: int = count(
        1, "the discriminator's minibatches per round. Each also has `batch_size` steps from replay."
    )
    discriminator_learning_rate: Coefficient = coefficient(3e-4, "the discriminator's learning rate.")

    def completed(self) -> Self:
        length = self.episode_length or getattr(self.env, "max_episode_steps", None) or 200
        return super().completed().replace(episode_length=int(length))

    @property
    def discriminators(self) -> list[QNetwork]:
        """One discriminator for the team, or one per agent. None has batch norm, which would give the batch away."""
        everyone = tuple(range(len(self.critics)))
        critics = map(self.q_network, [(index,) for index in everyone] if self.independent else [everyone])
        return [dataclasses.replace(q, network=dataclasses.replace(q.network, batch_norm=False)) for q in critics]

    @property
    def discriminator_optimizer(self) -> Optimizer:
        return self.actor_optimizer._replace(learning_rate=self.discriminator_learning_rate)

    def check_memory(self, copies: int) -> None:
        super().check_memory(copies)
        # A step that is kept is at most a row of replay, and each env's latest steps are kept as well.
        self.check_fits("episode_length", (1 + self.num_envs) * len(self.discriminators), copies)
        self.check_fits("best_episodes", self.episode_length * len(self.discriminators), copies)

    def first_state(self, weight_key: Array, **common: PyTree) -> OffPolicyState:
        state, blank = super().first_state(weight_key, **common), rollouts.blank(self.env_spec)
        optimizer, networks = self.discriminator_optimizer, self.discriminators
        weights = map(QNetwork.init, networks, jax.random.split(_own_key(weight_key), len(networks)))
        discriminators = tuple(TrainState(params, None, optimizer.init(params)) for params in weights)
        sizes = self.best_episodes, self.episode_length, self.num_envs
        return state.replace(
            learners=state.learners._replace(discriminators=discriminators),
            best=tuple(BestEpisodes.create((blank.obs, blank.action), *sizes) for _ in networks),
        )

    def training_parts(self, state: OffPolicyState) -> TrainingParts:
        own = tuple(each.trained_by(self.discriminator_optimizer) for each in state.learners.discriminators)
        return super().training_parts(state)._replace(discriminators=own)

    def store(self, state: OffPolicyState, rollout: Rollout) -> OffPolicyState:
        """Discriminator k learns from the best episodes of agent k, so opponents do not imitate their defeats."""
        rollout = sharding.replicate(rollout)
        steps, rewards = (rollout.obs, rollout.action), rollout.reward.reshape(*rollout.valid.shape, -1)
        best = tuple(own.add(steps, rewards[..., k], rollout) for k, own in enumerate(state.best))
        return super().store(state, rollout).replace(best=best)

    def train_round(self, state: OffPolicyState, learners: TrainStates, draws: Array) -> tuple[TrainStates, Metrics]:
        """The discriminators' steps, which count only once there is a best episode, and then MADDPG's."""

        def step(discriminators: tuple[TrainState, ...], key: Array) -> tuple[tuple[TrainState, ...], Array]:
            replay_key, expert_key, order_key = jax.random.split(key, 3)
            rows = self.sample(state, replay_key)
            drawn = sharding.split([best.sample(expert_key, self.expert_batch_size) for best in state.best])
            *experts, replayed = (
                encode(self.env_spec.team, self.models, *x) for x in [*drawn, (rows.obs, rows.action)]
            )
            orders = None if self.independent else self.draw_orders(order_key)
            discriminators, losses = self.train_discriminators(discriminators, experts, replayed, orders)
            return discriminators, jnp.stack([(own["expert"] + own["replay"]).mean() for own in losses])

        before, is_empty = learners.discriminators, state.best[0].is_empty
        after, losses = jax.lax.scan(step, before, jax.random.split(_own_key(draws), self.discriminator_steps))
        after = jax.tree.map(lambda old, new: jnp.where(is_empty, old, new), before, after)
        learners, metrics = super().train_round(state, learners._replace(discriminators=after), draws)
        return learners, metrics | {"discriminator_loss": jnp.where(is_empty, 0.0, losses.mean())}

    def train_discriminators(
        self, discriminators: Sequence[TrainState], experts: Sequence[Pairs], replayed: Pairs, orders: Array | None
    ) -> tuple[tuple[TrainState, ...], tuple[Metrics, ...]]:
        """A step for each of `orders` [P, N] on mean softplus(−f(expert)) + mean softplus(f(replayed))."""

        def train(network: QNetwork, discriminator: TrainState, expert: Pairs) -> tuple[TrainState, Metrics]:
            def step(discriminator: TrainState, order: Array | None) -> tuple[TrainState, Metrics]:
                good, usual = reorder(expert, order), reorder(replayed, order)

                def loss(params: Params) -> tuple[Array, Metrics]:
                    on_expert = jax.nn.softplus(-network(params, *good)).mean()
                    on_replay = jax.nn.softplus(network(params, *usual)).mean()
                    return on_expert + on_replay, {"expert": on_expert, "replay": on_replay}

                return discriminator.gradient_step(self.discriminator_optimizer, loss)

            return step(discriminator, None) if orders is None else jax.lax.scan(step, discriminator, orders)

        trained, losses = zip(*map(train, self.discriminators, discriminators, experts), strict=True)
        return trained, losses

    def reshape_rewards(
        self, state: OffPolicyState, learners: TrainStates, batch: Transitions
    ) -> tuple[Transitions, Metrics]:
        """`reward_weight`·r + `imitation_weight`·ρ for each agent, where ρ is 0 until an episode has ended."""
        pairs = zip(self.discriminators, learners.discriminators, strict=True)
        logits = jnp.stack([network(own.params, batch.obs, batch.action) for network, own in pairs])
        imitation = jnp.where(state.best[0].is_empty, 0.0, REWARD_SHAPES[self.reward_shape](logits))
        weight = current(self.imitation_weight) * (
            1 - 1 / (state.best[0].episodes.as_float() + 1) if self.dynamic else 1.0
        )
        rewards = current(self.reward_weight) * jnp.stack(batch.reward) + weight * imitation
        return batch._replace(reward=list(rewards)), {"imitation_reward": imitation.mean()}


def _own_key(key: Array) -> Array:
    """A key that leaves MADDPG's own draws from `key` as they are."""
    return jax.random.fold_in(key, 2**31 - 1)


gasil = builder(GASIL, "gasil")
