"""Actors and critics as an update sees them.

A critic takes an action as one vector [B, A]: the continuous outputs after any squash, then a one-hot vector for each
discrete branch. With `Network.batch_norm`, every pass here normalises by its own batch, as the originals do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl._base.types import Params
from jaxrl.distributions import Hybrid, split_branches
from jaxrl.networks.body import Body
from jaxrl.networks.heads import ValueHead
from jaxrl.networks.initializers import uniform
from jaxrl.networks.model import Model
from jaxrl.networks.spec import BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM, Network
from jaxrl.policies.policy import Normalizers, Policy, create_normalizers
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features

_LAST_LAYER_BOUND = 3e-3


def standardize(features: Features) -> Features:
    """Each part [B, D] by the mean and the biased variance of its batch. Gradients flow through both."""
    return tuple(
        (part - part.mean(0, keepdims=True)) * jax.lax.rsqrt(part.var(0, keepdims=True) + BATCH_NORM_EPSILON)
        for part in features
    )


def track_statistics(normalizers: Any, features: Features) -> Normalizers:
    """Batch norm's running statistics, moved towards the mean and the unbiased variance of `features` [B, D]."""
    return tuple(
        old.replace(
            mean=old.mean + BATCH_NORM_MOMENTUM * (part.mean(0) - old.mean),
            variance=old.variance + BATCH_NORM_MOMENTUM * (part.var(0, ddof=1) - old.variance),
            count=old.count.add(1),
        )
        for old, part in zip(normalizers, features, strict=True)
    )


def first_policy(model: Model, key: Array) -> Policy:
    """A new actor. Its continuous outputs start near the middle, far from where tanh saturates."""
    key, last_key = jax.random.split(key)
    params = model.init(key)
    if model.continuous_size:
        layer = params["action"]["mean"]
        layer["kernel"] = uniform(_LAST_LAYER_BOUND)(last_key, layer["kernel"].shape)
    normalizers = create_normalizers(model.observation_space, epsilon=BATCH_NORM_EPSILON, clip=np.inf)
    return Policy(model, params, normalizers if model.network.batch_norm else (None,) * len(normalizers))


def action_size(model: Model) -> int:
    return model.continuous_size + sum(model.branches)


def output_bounds(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """The continuous outputs [1, C] past which the env's action no longer changes."""
    center, scale, low, high = encoding.action_scaling(model.action_space, model.network.output_range)
    scale = scale + (scale == 0)
    return ((low - center) / scale)[None], ((high - center) / scale)[None]


class Output(NamedTuple):
    """What an actor gives for a batch: its `distribution`, and the ways to make a critic's action [B, A] of it."""

    model: Model
    distribution: Hybrid

    @classmethod
    def in_training(cls, policy: Policy, features: Features) -> "Output":
        """The pass of an update, on encoded observations [B, ...] that are not yet normalised."""
        model = policy.model
        if model.network.batch_norm:
            features = standardize(features)
        else:
            pairs = zip(policy.normalizers, features, strict=True)
            features = tuple(part if normalize is None else normalize(part) for normalize, part in pairs)
        return cls(model, model.distribution(policy.params, model.embed(policy.params, "actor", features)[0]))

    def raw(self) -> Array:
        """The continuous outputs after any squash, and then the logits."""
        return jnp.concatenate([*self._continuous(), *self._logits()], axis=-1)

    def greedy(self) -> Array:
        """The deterministic action. Of tied logits the first wins."""
        return jnp.concatenate([*self._within_bounds(), *map(_one_hot_of_largest, self._logits())], axis=-1)

    def relaxed(self, gumbel: Array, hard: bool) -> Array:
        """An action with a gradient: softmax(logits + `gumbel` [B, N]), with the value of its one-hot if `hard`."""
        noises = split_branches(gumbel, self.model.branches)
        softs = [jax.nn.softmax(logits + noise) for logits, noise in zip(self._logits(), noises, strict=True)]
        choices = [_straight_through(_one_hot_of_largest(soft), soft) if hard else soft for soft in softs]
        return jnp.concatenate([*self._within_bounds(), *choices], axis=-1)

    def overshoot(self) -> Any:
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
        return [] if self.distribution.discrete is None else [b.scores for b in self.distribution.discrete.branches]


def _one_hot_of_largest(scores: Array) -> Array:
    return jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=jnp.float32)


def _straight_through(value: Array, carrier: Array) -> Array:
    """`value`, with the gradient of `carrier`."""
    return jax.lax.stop_gradient(value) + (carrier - jax.lax.stop_gradient(carrier))


@dataclass(frozen=True)
class QNetwork:
    """One number for what some agents see and do, from [o_1 … o_K, a_1 … a_K]: a critic, or a discriminator.

    Attributes:
        models: those of all agents.
        seen: the K agents whose observations and actions it takes.
    """

    network: Network
    models: tuple[Model, ...]
    seen: tuple[int, ...]

    @property
    def _body(self) -> Body:
        observed = (self.models[k].observation_space for k in self.seen)
        acted = (spaces.Box((action_size(self.models[k]),)) for k in self.seen)
        return Body(self.network, spaces.Tuple((*observed, *acted)))

    def init(self, key: Array) -> Params:
        body_key, head_key = jax.random.split(key)
        obs = [model.blank_features() for model in self.models]
        actions = [jnp.zeros((1, action_size(model)), jnp.float32) for model in self.models]
        (embedding, _), body = self._body.init_with_output(body_key, self._inputs(obs, actions))
        head = ValueHead(1, self.network.initializer).init(head_key, embedding)
        return {"body": body.get("params", {}), "value": head["params"]}

    def __call__(self, params: Params, obs: Sequence[Features], actions: Sequence[Array]) -> Array:
        """[B], from every agent's encoded observation [B, ...] and action [B, A]."""
        embedded: Any = self._body.apply({"params": params["body"]}, self._inputs(obs, actions))
        values: Any = ValueHead(1, self.network.initializer).apply({"params": params["value"]}, embedded[0])
        return values[:, 0]

    def _inputs(self, obs: Sequence[Features], actions: Sequence[Array]) -> Features:
        inputs = (*(part for k in self.seen for part in obs[k]), *(actions[k] for k in self.seen))
        return standardize(inputs) if self.network.batch_norm else inputs
