"""Behavioural cloning (Pomerleau 1988) as a loss term for reinforcement learning, with ML-Agents' loss."""

import warnings
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, PyTree, keys, records, settings
from jaxrl.addons import inputs
from jaxrl.backend import forms
from jaxrl.core import LossTerm
from jaxrl.distributions import Hybrid
from jaxrl.experience import Minibatch, Rollout, demonstrations
from jaxrl.experience.demonstrations import Demonstrations
from jaxrl.losses import masked_mean
from jaxrl.networks import Model
from jaxrl.policies import Policy
from jaxrl.schedules import Coefficient
from jaxrl.spaces import encoding


class Draws(NamedTuple):
    """For each step of the rollout, the `row` [T, B] of an expert step, and standard normal `noise` [T, B, C]."""

    row: Array
    noise: Array


@records.register("behavior_cloning")
@settings.documented
class BehaviorCloning(LossTerm):
    """A loss term that pulls the policy towards an expert's demonstrations.

    For each minibatch it draws equally many expert steps, and adds `coefficient` times the policy's error on them. For
    continuous actions, the error is the mean squared difference between a sampled action and the expert's, with the
    bounds scaled to ±1. For discrete actions, it is the mean cross-entropy over the branches. A recurrent policy reads
    consecutive expert steps, starting from an empty memory.
    """

    _reads_next_obs: ClassVar[bool] = False

    demonstrations: Demonstrations = demonstrations.declared()
    coefficient: Coefficient = schedules.coefficient(1.0, "the weight of the term, as a number or a schedule.")

    def set_up(self, model: Model, name: str) -> Self:
        if model.network.memory_size and not self.demonstrations.ended.any():
            warnings.warn(
                f"The demonstrations of {name!r} mark no episode's end, so the policy's memory runs through all of "
                "them. If they hold several episodes, give `ended`.",
                stacklevel=2,
            )
        return self.replace(demonstrations=self.demonstrations.fitted(model, name))

    def init(self, key: Array, model: Model, num_envs: int) -> Array:
        return keys.store(key)

    def prepare(self, state: Array, model: Model, rollout: Rollout) -> tuple[Array, Draws]:
        shape, count = rollout.valid.shape, len(self.demonstrations)
        state, (index_key, noise_key) = keys.advance(state, 2)
        if model.network.memory_size:
            index = (jax.random.randint(index_key, (1, shape[1]), 0, count) + jnp.arange(shape[0])[:, None]) % count
        else:
            index = jax.random.randint(index_key, shape, 0, count)
        noise = jax.random.normal(noise_key, (*shape, model.continuous_size), jnp.float32)
        return state, Draws(index, noise * (model.network.std != "none"))

    def loss(
        self, policy: Policy, minibatch: Minibatch, distribution: Hybrid, prepared: Draws
    ) -> tuple[Array, Metrics]:
        actor = policy.actor_only()
        obs, action, ended = self.demonstrations.rows(prepared.row)
        ended |= prepared.row == len(self.demonstrations) - 1

        def embed(steps: PyTree, _: None) -> Array:
            return actor.model.embed(actor.params, "actor", actor.features(steps[0]), None, *steps[1:])[0]

        embedding = forms.map_sequences(embed, (obs, ended, jnp.ones_like(ended)))
        own = actor.model.distribution(actor.params, embedding)
        expert, errors = encoding.encode_action(actor.model.action_space, action, None), []
        if own.gaussian is not None:
            errors.append(_squared_error(actor.model, own.gaussian.from_noise(prepared.noise), expert.continuous))
        if own.discrete is not None:
            errors.append(-own.discrete.log_prob_columns(expert.discrete).mean(-1))
        error = masked_mean(jnp.stack(errors).sum(0), minibatch.valid)
        return schedules.current(self.coefficient) * error, {"error": error}


def _squared_error(model: Model, draw: Array, expert: Array) -> Array:
    """The mean squared error [...] between a raw `draw` [..., C] and the `expert`'s action in the env's units.

    The draw is not clipped, since it would lose its gradient. Overshooting a bound that the expert is at costs nothing.
    """
    space = model.action_space
    scaling = encoding.action_scaling(space, model.network.output_range)
    center, scale, low, high = (jnp.broadcast_to(array, draw.shape) for array in scaling)
    action = center + scale * (jnp.tanh(draw) if model.network.squash else draw)
    is_right = ((action >= high) & (expert >= high)) | ((action <= low) & (expert <= low))
    miss = inputs.in_unit_range(space, action) - inputs.in_unit_range(space, expert)
    return (jnp.where(is_right, 0.0, miss) ** 2).mean(-1)
