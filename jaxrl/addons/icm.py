"""The intrinsic curiosity module (Pathak et al. 2017, arXiv 1705.05363), in the form that ML-Agents gives it."""

from dataclasses import KW_ONLY
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl._base import Metrics, Observation, Params, PyTree, records, settings
from jaxrl._base.settings import choice, count, flag, number
from jaxrl.addons import inputs
from jaxrl.backend import forms
from jaxrl.core import Optimizer, RewardSignal
from jaxrl.distributions import Branches, Sample
from jaxrl.experience import Rollout
from jaxrl.losses import masked_mean
from jaxrl.networks import Model
from jaxrl.networks.body import Body
from jaxrl.networks.layers import Dense, apply
from jaxrl.networks.spec import DEEPEST, ENCODERS, WIDEST
from jaxrl.policies import create_normalizers
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features

_HIDDEN = 256


class Prediction(NamedTuple):
    """Both models' outputs for a batch [...] of transitions.

    Attributes:
        forward_error: [...], ½‖φ(s′) − φ̂‖².
        inverse_error: [...], the squared error of `continuous` plus the cross-entropy of `probabilities`.
        next_embedding: [..., D], φ̂.
        continuous: [..., C], the guessed action.
        probabilities: [..., N], of each choice having been made.
    """

    forward_error: Array
    inverse_error: Array
    next_embedding: Array
    continuous: Array
    probabilities: Array


class Dynamics(nn.Module):
    """The encoder φ, the forward model and the inverse model. Nothing is detached: both errors train φ."""

    model: Model

    @nn.compact
    def __call__(self, features: Features, next_features: Features, action: Sample) -> Prediction:
        def dense(width: int, name: str, role: str = "value") -> Dense:
            return Dense(width, "mlagents", role, name=name)

        encode, branches = Body(self.model.network, self.model.observation_space, name="encoder"), self.model.branches
        (before, _), (after, _) = encode(features), encode(next_features)
        chosen = encoding.one_hot(action.discrete, branches)
        hidden = dense(_HIDDEN, "forward_hidden", "hidden")(jnp.concatenate([before, action.continuous, chosen], -1))
        predicted = dense(after.shape[-1], "forward_output")(jax.nn.swish(hidden))

        hidden = jax.nn.swish(dense(_HIDDEN, "inverse_hidden", "hidden")(jnp.concatenate([before, after], -1)))
        continuous, probabilities = action.continuous, chosen
        if self.model.continuous_size:
            continuous = dense(self.model.continuous_size, "inverse_continuous")(hidden)
        if branches:
            probabilities = Branches(branches).map(jax.nn.softmax, dense(sum(branches), "inverse_discrete")(hidden))
        inverse = ((action.continuous - continuous) ** 2).sum(-1) - (chosen * jnp.log(probabilities + 1e-10)).sum(-1)
        return Prediction(0.5 * ((after - predicted) ** 2).sum(-1), inverse, predicted, continuous, probabilities)


class ICMState(struct.PyTreeNode):
    """The weights of `Dynamics`, their Adam, and whether they have been `updated` yet."""

    params: Params
    opt_state: optax.OptState
    updated: Array


@records.register("icm")
@settings.documented
class ICM(RewardSignal):
    """Curiosity: a bonus for transitions whose outcome a learned forward model fails to predict.

    The bonus is strength·½‖φ(s′) − φ̂(φ(s), a)‖², at most 1, and zero until the first update. It is never negative,
    so `ignore_done` is on. Each minibatch takes one Adam step on 10·(0.2·forward + 0.8·inverse loss).
    """

    strength: float = number(1.0, "multiplies the bonus. At 0 it has no effect on learning.")
    _: KW_ONLY
    learning_rate: float = number(3e-4, "of the module's own Adam.")
    feature_size: int = count(64, "the width of φ and of its layers.", limit=WIDEST)
    num_layers: int = count(2, "how many layers φ has.", limit=DEEPEST)
    encoder: str = choice("auto", ENCODERS, "φ's image encoder, as in `Network`.")
    clip_observations: bool = flag(False, "clip vectors to ±5, which is all that `normalize` does in ML-Agents' ICM.")

    def dynamics(self, model: Model) -> Dynamics:
        network = inputs.body(self.feature_size, self.num_layers, self.encoder)
        return Dynamics(Model(model.observation_space, model.action_space, network, streams=()))

    def set_up(self, model: Model, name: str) -> Self:
        self.dynamics(model)  # Refuses an image that is too small for the encoder.
        return self

    def init(self, key: Array, model: Model, num_envs: int) -> ICMState:
        blank = model.blank_features()
        action = Sample(jnp.zeros((1, model.continuous_size)), jnp.zeros((1, len(model.branches)), jnp.int32))
        params = self.dynamics(model).init(key, blank, blank, action)["params"]
        return ICMState(params, Optimizer(self.learning_rate).init(params), jnp.zeros((), bool))

    def predict(self, params: Params, model: Model, rollout: Rollout) -> Prediction:
        """Both models on each row of `rollout`. They see the unclipped sample, squashed if the policy squashes."""
        action = rollout.sample
        if model.network.squash:
            action = action._replace(continuous=jnp.tanh(action.continuous))

        def predict(steps: PyTree) -> Prediction:
            return apply(self.dynamics(model), params, *(self._features(model, obs) for obs in steps[:2]), steps[2])

        steps = rollout.obs, rollout.next_obs, action
        return forms.map_rows(predict, steps) if action.continuous.ndim == 3 else predict(steps)

    def reward(self, state: ICMState, model: Model, rollout: Rollout) -> Array:
        error = self.predict(state.params, model, rollout).forward_error
        return jnp.where(state.updated, jnp.minimum(error, 1 / jnp.maximum(self.strength, 1e-30)), 0.0)

    def loss(self, params: Params, model: Model, minibatch: Rollout) -> tuple[Array, Metrics]:
        prediction = self.predict(params, model, minibatch)
        forward = masked_mean(prediction.forward_error, minibatch.valid)
        inverse = masked_mean(prediction.inverse_error, minibatch.valid)
        return 10 * (0.2 * forward + 0.8 * inverse), {"forward_loss": forward, "inverse_loss": inverse}

    def update(self, state: ICMState, model: Model, minibatch: Rollout) -> tuple[ICMState, Metrics]:
        grads, metrics = jax.grad(self.loss, has_aux=True)(state.params, model, minibatch)
        params, opt_state, _ = Optimizer(self.learning_rate).step(state.params, grads, state.opt_state)
        return ICMState(params, opt_state, jnp.ones((), bool)), metrics

    def _features(self, model: Model, obs: Observation) -> Features:
        features = model.encode(obs)
        if not self.clip_observations:
            return features
        clips = create_normalizers(model.observation_space, epsilon=0.0, clip=inputs.CLIP)
        return inputs.normalized(clips, features)
