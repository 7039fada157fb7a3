"""GASIL (Hao et al. 2019, arXiv 1909.11468): MADDPG that is also paid for resembling its own best episodes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base.types import Metrics
from jaxrl.backend import sharding
from jaxrl.core.agent import static
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.training_parts import Trained, TrainingParts
from jaxrl.experience.rollout import Rollout
from jaxrl.maddpg.batches import Batch, reorder
from jaxrl.maddpg.best_episodes import BestEpisodes
from jaxrl.maddpg.core import MADDPG, MADDPGState
from jaxrl.maddpg.networks import QNetwork
from jaxrl.maddpg.updates import TrainState, TrainStates

_EPSILON = 1e-3


def _log_share(logit: Array) -> Array:
    return jnp.log(jax.nn.sigmoid(logit) + _EPSILON)


REWARD_SHAPES: dict[str, Callable[[Array], Array]] = {
    "signed": lambda logit: _log_share(logit) - _log_share(-logit),
    "negative": _log_share,
    "positive": lambda logit: -_log_share(-logit),
}
"""The imitation reward for a discriminator's logit. With D its sigmoid: ln D − ln(1 − D), ln D and −ln(1 − D)."""

Pairs = tuple[Sequence[Any], ...]
"""Each agent's encoded observations, and each agent's actions."""


class GASIL(MADDPG, kw_only=True):
    """The further settings that `maddpg.gasil` explains."""

    algorithm = "gasil"
    own_metrics = ("imitation_reward", "discriminator_loss")

    best_episodes: int = static()
    episode_length: int = static()
    expert_batch_size: int = static()
    discriminator_steps: int = static()
    independent: bool = static()
    reward_shape: str = static()
    dynamic: bool = static()
    discriminator_learning_rate: Any
    reward_weight: Any
    imitation_weight: Any

    @property
    def discriminators(self) -> list[QNetwork]:
        """One that sees all agents, or one for each. Batch norm would tell two batches apart by their statistics."""
        network, everyone = dataclasses.replace(self.critic(0).network, batch_norm=False), range(len(self.names))
        views = [(index,) for index in everyone] if self.independent else [tuple(everyone)]
        return [QNetwork(network, self.models, seen) for seen in views]

    @property
    def discriminator_optimizer(self) -> Optimizer:
        return self.actor_optimizer._replace(learning_rate=self.discriminator_learning_rate)

    def check_memory(self, copies: int) -> None:
        super().check_memory(copies)
        # A step that is kept is at most a row of replay, and each env's latest steps are kept as well.
        step_bytes = len(self.discriminators) * self._row_bytes
        self._check_fits("episode_length", (1 + self.num_envs) * step_bytes, copies)
        self._check_fits("best_episodes", self.episode_length * step_bytes, copies)

    def create_state(self, weight_key: Array, **common: Any) -> MADDPGState:
        state, blank = super().create_state(weight_key, **common), self.team.blank_transition()
        optimizer, judges = schedules.evaluate(self, 0).discriminator_optimizer, self.discriminators
        weights = map(QNetwork.init, judges, jax.random.split(_own_key(weight_key), len(judges)))
        discriminators = tuple(TrainState(params, None, optimizer.init(params)) for params in weights)
        sizes = self.best_episodes, self.episode_length, self.num_envs
        return state.replace(
            learners=state.learners._replace(discriminators=discriminators),
            best=tuple(BestEpisodes.create((blank.obs, blank.action), *sizes) for _ in judges),
        )

    def training_parts(self, state: MADDPGState) -> TrainingParts:
        own = tuple(Trained(x.params, self.discriminator_optimizer, x.opt_state) for x in state.learners.discriminators)
        return super().training_parts(state)._replace(discriminators=own)

    def remember(self, state: MADDPGState, rollout: Rollout) -> MADDPGState:
        """Discriminator k learns from the best episodes of agent k, so opponents do not imitate their defeats."""
        rollout = sharding.replicate(rollout)
        steps, rewards = (rollout.obs, rollout.action), rollout.reward.reshape(*rollout.valid.shape, -1)
        best = tuple(own.add(steps, rewards[..., k], rollout) for k, own in enumerate(state.best))
        return super().remember(state, rollout).replace(best=best)

    def train_networks(self, state: MADDPGState, learners: TrainStates, key: Array) -> tuple[TrainStates, Metrics]:
        """The discriminators' steps, which count only once there is a best episode, and then MADDPG's."""

        def step(discriminators: tuple[TrainState, ...], key: Array) -> tuple[tuple[TrainState, ...], Array]:
            replay_key, expert_key, order_key = jax.random.split(key, 3)
            rows = sharding.split(state.replay.sample(replay_key, self.batch_size))
            drawn = sharding.split([best.sample(expert_key, self.expert_batch_size) for best in state.best])
            experts, replayed = [self.team.encode(*steps) for steps in drawn], self.team.encode(rows.obs, rows.action)
            orders = None if self.independent else self.draw_orders(order_key)
            discriminators, losses = self.train_discriminators(discriminators, experts, replayed, orders)
            return discriminators, jnp.stack([(own["expert"] + own["replay"]).mean() for own in losses])

        before, is_empty = learners.discriminators, state.best[0].is_empty
        after, losses = jax.lax.scan(step, before, jax.random.split(_own_key(key), self.discriminator_steps))
        after = jax.tree.map(lambda old, new: jnp.where(is_empty, old, new), before, after)
        learners, metrics = super().train_networks(state, learners._replace(discriminators=after), key)
        return learners, metrics | {"discriminator_loss": jnp.where(is_empty, 0.0, losses.mean())}

    def train_discriminators(
        self, discriminators: Sequence[TrainState], experts: Sequence[Pairs], replayed: Pairs, orders: Array | None
    ) -> tuple[tuple[TrainState, ...], tuple[Metrics, ...]]:
        """A step for each of `orders` [P, N] on mean softplus(−f(expert)) + mean softplus(f(replayed))."""

        def train(judge: QNetwork, discriminator: TrainState, expert: Pairs) -> tuple[TrainState, Metrics]:
            def step(discriminator: TrainState, order: Array | None) -> tuple[TrainState, Metrics]:
                good, usual = reorder(expert, order), reorder(replayed, order)

                def loss(params: Any) -> tuple[Array, Metrics]:
                    on_expert = jax.nn.softplus(-judge(params, *good)).mean()
                    on_replay = jax.nn.softplus(judge(params, *usual)).mean()
                    return on_expert + on_replay, {"expert": on_expert, "replay": on_replay}

                return discriminator.gradient_step(self.discriminator_optimizer, loss)

            return step(discriminator, None) if orders is None else jax.lax.scan(step, discriminator, orders)

        trained, losses = zip(*map(train, self.discriminators, discriminators, experts), strict=True)
        return trained, losses

    def reshape_rewards(self, state: MADDPGState, learners: TrainStates, batch: Batch) -> tuple[Batch, Metrics]:
        """`reward_weight`·r + `imitation_weight`·ρ for each agent, where ρ is 0 until an episode has ended."""
        pairs = zip(self.discriminators, learners.discriminators, strict=True)
        logits = jnp.stack([judge(own.params, batch.obs, batch.action) for judge, own in pairs])
        imitation = jnp.where(state.best[0].is_empty, 0.0, REWARD_SHAPES[self.reward_shape](logits))
        weight = self.imitation_weight * (1 - 1 / (state.best[0].episodes.as_float() + 1) if self.dynamic else 1.0)
        rewards = self.reward_weight * jnp.stack(batch.reward) + weight * imitation
        return batch._replace(reward=list(rewards)), {"imitation_reward": imitation.mean()}


def _own_key(key: Array) -> Array:
    """A key that leaves MADDPG's own draws from `key` as they are."""
    return jax.random.fold_in(key, 2**31 - 1)
