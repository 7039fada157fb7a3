"""PPO as MushroomRL 1.10 trains it: the critic is fitted first, then the actor, each with its own optimiser."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, Params, UsageError, checks
from jaxrl._base.settings import LARGEST_INT32, count, number, setting
from jaxrl.core import MOST_EPOCHS, CustomOptimizer, Optimizer, TrainingParts, builder, checked_optimizer
from jaxrl.experience import shuffle
from jaxrl.losses import masked_mean
from jaxrl.ppo.agent import PPO, ParamGroup
from jaxrl.ppo.batch import Batch, shuffled_order
from jaxrl.ppo.objectives import ADDONS
from jaxrl.ppo.phase import EarlyStopping, Phase
from jaxrl.ppo.settings import Recipe
from jaxrl.ppo.state import PPOState
from jaxrl.schedules import Coefficient, Schedule, coefficient, fill_horizons, value_at


def _size(name: str, size: object) -> Coefficient:
    return schedules.checked(name, size, low=1) if isinstance(size, Schedule) else checks.count(name, size)


class MushroomPPO(PPO):
    """Build a PPO agent that trains as MushroomRL does.

    It has a Gaussian or Boltzmann policy, fits the critic before the actor, and does not clip gradients.

    As in the original, a schedule counts updates for `gae_lambda` and `num_epochs`, epochs for `batch_size`, and
    minibatches for `clip_range` and `entropy_coefficient`, each from 1. The default network is 64 × 64 with ReLU. Its
    `initial_log_std` is ln(std_0), and its `inverse_temperature` is β.
    """

    algorithm = "ppo-mushroom"
    recipe = Recipe(network={"activation": "relu", "shared_critic": False})

    num_epochs: int = setting(
        4, _size, "the number of passes that the actor makes over each rollout.", static=True, limit=MOST_EPOCHS
    )
    entropy_coefficient: Coefficient = 0.0
    value_clip_range: None = struct.field(default=None)  # Not a setting: the original does not clip values.
    batch_size: int | Schedule | None = setting(
        None,
        _size,
        "the number of samples in a minibatch. The default is 64, unless `num_minibatches` is given. A shorter last "
        "minibatch also gets a gradient step.",
        static=True,
        limit=LARGEST_INT32,
    )
    critic_learning_rate: Coefficient = coefficient(3e-4, "the learning rate of the critic's own Adam.")
    critic_epochs: int = count(10, "the most passes that the critic makes over a rollout.", limit=MOST_EPOCHS)
    critic_batch_size: int | None = count(None, "the size of the critic's minibatches. None uses the whole rollout.")
    critic_tolerance: float | None = number(
        None, "stop fitting the critic when an epoch improves its loss by no more than this."
    )
    critic_patience: int = count(1, "the number of such epochs in a row before the critic stops.")
    critic_validation_split: float = number(
        1.0,
        "the fraction of the rollout, from its start, that the critic trains on. The rest decides when to stop.",
        high=1,
        above=True,
        static=True,
    )
    critic_optimizer: CustomOptimizer | None = setting(
        None, checked_optimizer, "like `optimizer`, for the critic.", static=True
    )

    def completed(self) -> Self:
        return super().completed().replace(batch_size=self.batch_size or (None if self.num_minibatches else 64))

    def check(self) -> None:
        super().check()
        self.check_rate_is_used("critic_learning_rate", "critic_optimizer")
        if self.model.shared_critic:
            raise UsageError("ppo.mushroom fits its critic apart from the actor; use Network(shared_critic=False).")

    def param_groups(self) -> dict[str, ParamGroup]:
        return {
            "critic": ParamGroup(
                ("critic", "value"), Optimizer(self.critic_learning_rate, custom=self.critic_optimizer)
            ),
            "policy": ParamGroup(("actor", "action", ADDONS), Optimizer(self.learning_rate, custom=self.optimizer)),
        }

    def with_schedules_at(self, state: PPOState, steps: Array) -> Self:
        gae_lambda = value_at(self.gae_lambda, state.updates.add(1).as_float())
        by_minibatch = {"clip_range": self.clip_range, "entropy_coefficient": self.entropy_coefficient}
        return super().with_schedules_at(state, steps).replace(gae_lambda=gae_lambda, **by_minibatch)

    def phases(self, state: PPOState, batch: Batch, rollout_length: int, key: Array) -> dict[str, Phase]:
        critic_key, actor_key = jax.random.split(key)
        length, objective = self.steps_per_sequence(rollout_length), schedules.evaluate(self, 0).objective(state)

        def critic_loss(params: Params, minibatch: Batch, _: Array) -> tuple[Array, Metrics]:
            return objective.critic_loss(params, minibatch)

        def actor_loss(params: Params, minibatch: Batch, step: Array) -> tuple[Array, Metrics]:
            return schedules.evaluate(self, step).objective(state).actor_loss(params, minibatch)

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
            "policy": Phase(actor_loss, order, scheduled, is_mean=objective.is_mean),
        }

    def final_metrics(self, before: PPOState, after: PPOState, batch: Batch) -> Metrics:
        """The original's log: the fitted critic's error, the new entropy and the exact KL(new ‖ old)."""
        objective = schedules.evaluate(self, 0).objective(after)
        old, new = (
            self.model.distribution(params, objective.embed(params, "actor", batch), batch.steps.mask)
            for params in (before.params, after.params)
        )
        return {
            "value_loss": objective.critic_loss(after.params, batch)[0],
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

    def _scheduled_order(self, state: PPOState, total: int, rollout_length: int, key: Array) -> Array:
        """An order with room for the most epochs, minibatches and rows that the schedules reach, padded with −1."""
        length, most_epochs = self.steps_per_sequence(rollout_length), max(_extremes(self.num_epochs))
        if self.batch_size is None:
            smallest = largest = self.minibatch_size(rollout_length)
            sizes = jnp.full(most_epochs, largest)
        else:
            smallest, largest = (min(max(size // length, 1), total) for size in sorted(_extremes(self.batch_size)))
            reads = state.phases["policy"].epochs.as_float() + jnp.arange(1, most_epochs + 1)
            sizes = jnp.clip(jnp.broadcast_to(_whole(self.batch_size, reads), reads.shape) // length, smallest, largest)
        epoch, minibatch, row = jnp.indices((most_epochs, math.ceil(total / smallest), largest))
        position = minibatch * sizes[epoch] + row
        used = (epoch < _whole(self.num_epochs, state.updates.add(1).as_float())) & (row < sizes[epoch])
        orders = shuffle.permutations(key, most_epochs, total)
        return jnp.where(used & (position < total), orders[epoch, jnp.minimum(position, total - 1)], -1)


def _extremes(size: Any) -> tuple[int, int]:
    return (int(size.start), int(size.end)) if isinstance(size, Schedule) else (size, size)


def _whole(size: Coefficient, step: Array) -> Array:
    """The size at `step`, rounded down. A value just below a whole number, from float32 rounding, rounds up."""
    return jnp.floor(value_at(size, step) * (1 + 1e-6)).astype(jnp.int32)


mushroom = builder(MushroomPPO, "mushroom")
