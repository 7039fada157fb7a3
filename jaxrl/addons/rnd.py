"""Random network distillation (Burda et al. 2018, arXiv 1810.12894), in the form that ML-Agents gives it."""

from dataclasses import KW_ONLY
from typing import ClassVar, Self

import jax
import optax
from flax import struct
from jax import Array

from jaxrl._base import Metrics, Observation, Params, records, settings
from jaxrl._base.settings import choice, count, flag, number
from jaxrl.addons import inputs
from jaxrl.backend import forms
from jaxrl.core import Optimizer, RewardSignal
from jaxrl.experience import Rollout
from jaxrl.losses import masked_mean
from jaxrl.networks import Model
from jaxrl.networks.body import Body
from jaxrl.networks.layers import apply
from jaxrl.networks.spec import DEEPEST, ENCODERS, WIDEST
from jaxrl.policies import Normalizers, create_normalizers, update_normalizers


class RNDState(struct.PyTreeNode):
    """The weights of the fixed `target` and of the predictor, the latter's Adam, and the statistics that both use."""

    target: Params
    params: Params
    opt_state: optax.OptState
    normalizers: Normalizers


@records.register("rnd")
@settings.documented
class RND(RewardSignal):
    """Novelty: a bonus for observations on which a learned network fails to predict a fixed, random one.

    The bonus is strength·‖f̂(s) − f(s)‖². It is never negative, so `ignore_done` is on. Each minibatch takes one Adam
    step on its mean.
    """

    _reads_next_obs: ClassVar[bool] = False

    strength: float = number(1.0, "multiplies the bonus. At 0 it has no effect on learning.")
    _: KW_ONLY
    learning_rate: float = number(1e-4, "of the predictor's own Adam.")
    feature_size: int = count(64, "the width of f and of its layers.", limit=WIDEST)
    num_layers: int = count(2, "how many layers f has.", limit=DEEPEST)
    encoder: str = choice("auto", ENCODERS, "f's image encoder, as in `Network`.")
    normalize_observations: bool = flag(True, "standardise vectors by running statistics, and clip them to ±5.")

    def set_up(self, model: Model, name: str) -> Self:
        self._body(model)  # Refuses an image that is too small for the encoder.
        return self

    def init(self, key: Array, model: Model, num_envs: int) -> RNDState:
        target, params = (self._body(model).init(x, model.blank_features())["params"] for x in jax.random.split(key))
        normalizers = create_normalizers(model.observation_space, count=1, epsilon=0.0, clip=inputs.CLIP)
        normalizers = normalizers if self.normalize_observations else (None,) * len(normalizers)
        return RNDState(target, params, Optimizer(self.learning_rate).init(params), normalizers)

    def reward(self, state: RNDState, model: Model, rollout: Rollout) -> Array:
        def error(obs: Observation) -> Array:
            features = inputs.normalized(state.normalizers, model.encode(obs))
            predicted, target = (apply(self._body(model), x, features)[0] for x in (state.params, state.target))
            return ((predicted - target) ** 2).sum(-1)

        return forms.map_rows(error, rollout.obs)

    def update(self, state: RNDState, model: Model, minibatch: Rollout) -> tuple[RNDState, Metrics]:
        def loss(params: Params) -> Array:
            return masked_mean(self.reward(state.replace(params=params), model, minibatch), minibatch.valid)

        value, grads = jax.value_and_grad(loss)(state.params)
        params, opt_state, _ = Optimizer(self.learning_rate).step(state.params, grads, state.opt_state)
        normalizers = update_normalizers(state.normalizers, model.observation_space, minibatch.obs, minibatch.valid)
        return RNDState(state.target, params, opt_state, normalizers), {"loss": value}

    def _body(self, model: Model) -> Body:
        network = inputs.body(self.feature_size, self.num_layers, self.encoder)
        return Model(model.observation_space, model.action_space, network, ()).body("critic")
