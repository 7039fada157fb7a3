"""Actors as an update sees them. With `Network.batch_norm`, each pass normalises by its own batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Scalar
from jaxrl.distributions import Branches, Hybrid, joined_scores
from jaxrl.networks import Model
from jaxrl.networks.batch_norm import standardize
from jaxrl.networks.initializers import uniform
from jaxrl.networks.spec import BATCH_NORM_EPSILON
from jaxrl.policies import Policy, create_normalizers
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features

_LAST_LAYER_BOUND = 3e-3


def first_policy(model: Model, key: Array) -> Policy:
    """A new actor. Its continuous outputs start near the middle, far from where tanh saturates."""
    key, last_key = jax.random.split(key)
    params = model.init(key)
    if model.continuous_size:
        layer = params["action"]["mean"]
        layer["kernel"] = uniform(_LAST_LAYER_BOUND)(last_key, layer["kernel"].shape)
    normalizers = create_normalizers(model.observation_space, epsilon=BATCH_NORM_EPSILON, clip=np.inf)
    return Policy(model, params, normalizers if model.network.batch_norm else (None,) * len(normalizers))


def output_bounds(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The continuous outputs [1, C] past which the env's action no longer changes."""
    center, scale, low, high = encoding.action_scaling(model.action_space, model.network.output_range)
    scale = scale + (scale == 0)
    return ((low - center) / scale)[None], ((high - center) / scale)[None]


class Output(NamedTuple):
    """An actor's `distribution` for a batch, and the ways to turn it into an action [B, A] for a critic."""

    model: Model
    distribution: Hybrid
    embedding: Array | None = None

    @classmethod
    def in_training(cls, policy: Policy, features: Features) -> "Output":
        """The pass of an update, on encoded observations [B, ...] that are not yet normalised."""
        model = policy.model
        features = standardize(features) if model.network.batch_norm else policy.normalize(features)
        embedding, _ = model.embed(policy.params, "actor", features)
        return cls(model, model.distribution(policy.params, embedding), embedding)

    def raw(self) -> Array:
        """The continuous outputs after any squash, and then the logits."""
        return jnp.concatenate([*self._continuous(), *self._logits()], axis=-1)

    def greedy(self) -> Array:
        """The deterministic action. Of tied logits the first wins."""
        choices = [self._by_branch(_one_hot_of_largest, logits) for logits in self._logits()]
        return jnp.concatenate([*self._within_bounds(), *choices], axis=-1)

    def relaxed(self, gumbel: Array, hard: bool) -> Array:
        """An action with a gradient: softmax(logits + `gumbel` [B, N]), with the value of its one-hot if `hard`."""

        def choose(scores: Array) -> Array:
            soft = jax.nn.softmax(scores)
            return _straight_through(_one_hot_of_largest(soft), soft) if hard else soft

        choices = [self._by_branch(choose, logits + gumbel) for logits in self._logits()]
        return jnp.concatenate([*self._within_bounds(), *choices], axis=-1)

    def overshoot(self) -> Scalar:
        """The mean square of how far unsquashed outputs lie outside the bounds, where no critic has seen an action."""
        if self.model.network.squash or not self.model.continuous_size:
            return 0.0
        return jnp.mean((self._continuous()[0] - jax.lax.stop_gradient(self._within_bounds()[0])) ** 2)

    def _continuous(self) -> list[Array]:
        return [] if self.distribution.continuous is None else [self.distribution.continuous.mode()]

    def _within_bounds(self) -> list[Array]:
        if self.model.network.squash:
            return self._continuous()
        return [_straight_through(jnp.clip(part, *output_bounds(self.model)), part) for part in self._continuous()]

    def _logits(self) -> list[Array]:
        return [] if self.distribution.discrete is None else [joined_scores(self.distribution.discrete)]

    def _by_branch(self, function: Callable[[Array], Array], scores: Array) -> Array:
        return Branches(self.model.branches).map(function, scores)


def _one_hot_of_largest(scores: Array) -> Array:
    return jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=jnp.float32)


def _straight_through(value: Array, carrier: Array) -> Array:
    """`value`, with the gradient of `carrier`."""
    return jax.lax.stop_gradient(value) + (carrier - jax.lax.stop_gradient(carrier))
