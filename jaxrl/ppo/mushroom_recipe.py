"""PPO as MushroomRL 1.10 trains it: the critic is fitted first, then the actor, each with its own optimiser."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base import checks
from jaxrl._base.errors import UsageError
from jaxrl._base.types import Metrics, Params
from jaxrl.core.agent import static
from jaxrl.core.builders import builder
from jaxrl.core.optimizer import Optimizer, checked_optimizer
from jaxrl.core.training_parts import TrainingParts
from jaxrl.experience import shuffle
from jaxrl.losses import masked_mean
from jaxrl.policies.policy import Policy
from jaxrl.ppo import objectives, settings
from jaxrl.ppo.batch import Batch, shuffled_order
from jaxrl.ppo.core import PPO, ParamGroup, PPOState, Recipe
from jaxrl.ppo.phase import EarlyStopping, Phase
from jaxrl.schedules import Coefficient, Schedule, fill_horizons, value_at

_CRITIC_LEARNING_RATE = 3e-4


class MushroomPPO(PPO, kw_only=True):
    """Five settings are read on the original's clocks: `gae_lambda` and `num_epochs` count updates, `batch_size`
    counts epochs, and `clip_range` and `entropy_coefficient` count minibatches. Each count starts at 1."""

    algorithm = "ppo-mushroom"
    recipe = Recipe(network={"activation": "relu", "shared_critic": False})

    critic_epochs: int = static()
    critic_batch_size: int | None = static()
    critic_patience: int = static()
    critic_validation_split: float = static()
    critic_optimizer: Any = static()
    critic_learning_rate: Any
    critic_tolerance: Any

    def param_groups(self) -> dict[str, ParamGroup]:
        return {
            "critic": ParamGroup(
                ("critic", "value"), Optimizer(self.critic_learning_rate, custom=self.critic_optimizer)
            ),
            "policy": ParamGroup(("actor", "action"), Optimizer(self.learning_rate, custom=self.optimizer)),
        }

    def at(self, state: PPOState, steps: Array) -> PPO:
        gae_lambda = value_at(self.gae_lambda, state.updates.add(1).as_float())
        by_minibatch = {"clip_range": self.clip_range, "entropy_coefficient": self.entropy_coefficient}
        return super().at(state, steps).replace(gae_lambda=gae_lambda, **by_minibatch)

    def phases(
        self, state: PPOState, policy: Policy, batch: Batch, rollout_length: int, key: Array
    ) -> dict[str, Phase]:
        critic_key, actor_key = jax.random.split(key)
        length = self.steps_per_sequence(rollout_length)

        def critic_loss(params: Params, minibatch: Batch, _: Array) -> tuple[Array, Metrics]:
            return objectives.critic_loss(self, policy.replace(params=params), minibatch)

        def actor_loss(params: Params, minibatch: Batch, step: Array) -> tuple[Array, Metrics]:
            return objectives.actor_loss(schedules.evaluate(self, step), policy.replace(params=params), minibatch)

        trained = math.ceil(batch.size * self.critic_validation_split)
        if self.critic_batch_size is None:
            critic_order = jnp.broadcast_to(jnp.arange(trained), (self.critic_epochs, 1, trained))
        else:
            size = min(max(self.critic_batch_size // length, 1), trained)
            critic_order = shuffled_order(critic_key, trained, self.critic_epochs, size, keep_remainder=True)
        validation = batch.take(jnp.arange(trained, batch.size)) if trained < batch.size else None
        early_stopping = (
            None
            if self.critic_tolerance is None
            else EarlyStopping(self.critic_tolerance, self.critic_patience, validation)
        )

        scheduled = isinstance(self.num_epochs, Schedule) or isinstance(self.batch_size, Schedule)
        if scheduled:
            order = self._scheduled_order(state, batch.size, rollout_length, actor_key)
        else:
            order = shuffled_order(actor_key, batch.size, self.num_epochs, self.minibatch_size(rollout_length), True)
        return {
            "critic": Phase(critic_loss, critic_order, early_stopping=early_stopping),
            "policy": Phase(actor_loss, order, scheduled, is_mean=not self.loss_terms),
        }

    def review(self, before: Policy, after: Policy, batch: Batch) -> Metrics:
        """The original's log: the fitted critic's error, the new entropy and the exact KL(new ‖ old)."""
        old, new = (
            policy.model.distribution(policy.params, objectives.embed(policy, "actor", batch), batch.steps.mask)
            for policy in (before, after)
        )
        return {
            "value_loss": objectives.critic_loss(self, after, batch)[0],
            "entropy": masked_mean(new.entropy(), batch.steps.valid),
            "kl": masked_mean(new.kl_divergence(old), batch.steps.valid),
        }

    def training_parts(self, state: PPOState) -> TrainingParts:
        clocks = "gae_lambda", "num_epochs", "batch_size", "clip_range", "entropy_coefficient"
        return super().training_parts(state)._replace(own_clocks=clocks)

    def with_horizon(self, steps: int) -> Self:
        updates = math.ceil(steps / self.steps_per_update)
        epochs = updates * sum(_extremes(self.num_epochs)) / 2
        each_epoch = self.num_minibatches or math.ceil(self.steps_per_update / (sum(_extremes(self.batch_size)) / 2))
        horizons = {"gae_lambda": updates, "num_epochs": updates, "batch_size": epochs}
        horizons |= dict.fromkeys(("clip_range", "entropy_coefficient"), epochs * each_epoch)
        agent = self.replace(**{name: fill_horizons(getattr(self, name), n) for name, n in horizons.items()})
        return fill_horizons(agent, steps)

    def _scheduled_order(self, state: PPOState, count: int, rollout_length: int, key: Array) -> Array:
        """An order with room for the most epochs, minibatches and rows that the schedules reach, padded with −1."""
        length, most_epochs = self.steps_per_sequence(rollout_length), max(_extremes(self.num_epochs))
        if self.batch_size is None:
            smallest = largest = self.minibatch_size(rollout_length)
            sizes = jnp.full(most_epochs, largest)
        else:
            smallest, largest = (min(max(size // length, 1), count) for size in sorted(_extremes(self.batch_size)))
            reads = state.phases["policy"].epochs.as_float() + jnp.arange(1, most_epochs + 1)
            sizes = jnp.clip(jnp.broadcast_to(_whole(self.batch_size, reads), reads.shape) // length, smallest, largest)
        epoch, minibatch, row = jnp.indices((most_epochs, math.ceil(count / smallest), largest))
        position = minibatch * sizes[epoch] + row
        used = (epoch < _whole(self.num_epochs, state.updates.add(1).as_float())) & (row < sizes[epoch])
        orders = shuffle.permutations(key, most_epochs, count)
        return jnp.where(used & (position < count), orders[epoch, jnp.minimum(position, count - 1)], -1)


def _extremes(size: Any) -> tuple[int, int]:
    return (int(size.start), int(size.end)) if isinstance(size, Schedule) else (size, size)


def _whole(size: Any, step: Array) -> Array:
    """A size rounded down, though not for float32's sake alone."""
    return jnp.floor(value_at(size, step) * (1 + 1e-6)).astype(jnp.int32)


def _size(name: str, size: Any) -> Any:
    return schedules.checked(name, size, low=1) if isinstance(size, Schedule) else checks.count(name, size)


_CHECKS: dict[str, settings.Check] = {
    "num_epochs": _size,
    "batch_size": settings.optional(_size),
    "critic_epochs": checks.count,
    "critic_batch_size": settings.optional(checks.count),
    "critic_patience": checks.count,
    "critic_validation_split": functools.partial(checks.number, high=1, above=True),
    "critic_learning_rate": schedules.checked,
    "critic_tolerance": settings.optional(checks.number),
}


@builder("ppo-mushroom")
def mushroom(
    env: Any,
    *,
    num_envs: int = 4,
    rollout_length: int = 128,
    num_epochs: int | Schedule = 4,
    batch_size: int | Schedule | None = None,
    num_minibatches: int | None = None,
    learning_rate: Coefficient = 3e-4,
    gamma: Coefficient = 0.99,
    gae_lambda: Coefficient = 0.95,
    clip_range: Coefficient = 0.2,
    entropy_coefficient: Coefficient = 0.0,
    critic_learning_rate: Coefficient = _CRITIC_LEARNING_RATE,
    critic_epochs: int = 10,
    critic_batch_size: int | None = None,
    critic_tolerance: float | None = None,
    critic_patience: int = 1,
    critic_validation_split: float = 1.0,
    normalize_observations: bool = False,
    sequence_length: int | None = None,
    network: Any = None,
    addons: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    critic_optimizer: Any = None,
    init_from: Policy | None = None,
    target: str | None = None,
    precision: str = "float32",
) -> PPO:
    """MushroomRL's PPO: a Gaussian or Boltzmann policy, a critic that is fitted first, and no gradient clipping.

    `ppo.standard` explains the arguments that are not listed here. As in the original, the horizon of a schedule
    counts updates for `gae_lambda` and `num_epochs`, epochs for `batch_size`, and minibatches for `clip_range` and
    `entropy_coefficient`.

    Args:
        batch_size: samples in a minibatch; 64 unless `num_minibatches` is given. A short last one is a full step.
        critic_learning_rate: of the critic's own Adam.
        critic_epochs: the most passes that the critic makes over a rollout.
        critic_batch_size: samples in the critic's minibatches. None takes all at once.
        critic_tolerance: stop the critic when its loss improves by no more than this. None never stops early.
        critic_patience: how many such epochs in a row it takes.
        critic_validation_split: the leading share that the critic trains on. The rest gives the loss for stopping.
        network: the default is 64 × 64 with ReLU. `initial_log_std` is ln(std_0) and `inverse_temperature` is β.
        critic_optimizer: as `optimizer`, for the critic.
    """
    if batch_size is None and num_minibatches is None:
        batch_size = 64
    agent = settings.build(MushroomPPO, locals(), _CHECKS)
    checked_optimizer(
        "critic_optimizer", critic_optimizer, "critic_learning_rate", critic_learning_rate == _CRITIC_LEARNING_RATE
    )
    if agent.model.shared_critic:
        raise UsageError("ppo.mushroom fits its critic apart from the actor; use Network(shared_critic=False).")
    return agent
