"""Generative adversarial imitation (Ho and Ermon 2016, arXiv 1606.03476), in the form that ML-Agents gives it."""

from dataclasses import KW_ONLY
from typing import ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, Metrics, Observation, Params, PyTree, keys, records, settings
from jaxrl._base.settings import choice, count, flag, number
from jaxrl.addons import inputs
from jaxrl.backend import forms
from jaxrl.core import Optimizer, RewardSignal
from jaxrl.experience import Rollout, demonstrations
from jaxrl.experience.demonstrations import Demonstrations
from jaxrl.losses import masked_mean
from jaxrl.networks import Model, Network
from jaxrl.networks.body import Body
from jaxrl.networks.initializers import parameter
from jaxrl.networks.layers import Dense, apply
from jaxrl.networks.spec import DEEPEST, ENCODERS, WIDEST
from jaxrl.policies import Normalizers, create_normalizers, update_normalizers
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features

_DELTA = 1e-7
_FIRST_GAIN = 0.2
_CODE_SIZE, _INFORMATION, _BETA_RATE = 128, 0.5, 5e-4  # Of the variational bottleneck.

_Steps = tuple[Observation, Action, Array]
"""Observations, the env's actions and whether the episode ended there, each [L, n, ...]."""


class Discriminator(nn.Module):
    """The logit [...] of a step being the expert's.

    With a `bottleneck` (Peng et al. 2019, arXiv 1810.00821) it is read from a code μ + σ·`noise`, and the second
    result is twice that code's KL [...] from a standard normal, as ML-Agents counts it. Otherwise it is zero.
    """

    network: Network
    space: spaces.Space
    bottleneck: bool

    @nn.compact
    def __call__(self, features: Features, noise: Array | None = None) -> tuple[Array, Array]:
        code, _ = Body(self.network, self.space, name="encoder")(features)
        kl = jnp.zeros(code.shape[:-1])
        if self.bottleneck:
            mean = Dense(_CODE_SIZE, "mlagents", "logits", name="mean")(code)
            std = jnp.broadcast_to(parameter(self, "std", nn.initializers.ones, (_CODE_SIZE,)), mean.shape)
            code, kl = mean if noise is None else mean + std * noise, (std**2 + mean**2 - 1 - jnp.log(std**2)).sum(-1)
        return Dense(1, "mlagents", "value", name="logit")(code)[..., 0], kl


class GAILState(struct.PyTreeNode):
    """The discriminator's weights and Adam, the demonstrations' statistics, a key, and the bottleneck's weight β."""

    params: Params
    opt_state: optax.OptState
    normalizers: Normalizers
    key: Array
    beta: Array


@records.register("gail")
@settings.documented
class GAIL(RewardSignal):
    """Imitation: a reward for steps that a discriminator D takes for the expert's.

    The reward is −strength·ln(1 − D). It is never negative and ends with the episode, so it favours staying alive.
    Each minibatch takes one Adam step on D's cross-entropy against as many of the expert's steps, plus the penalty.
    """

    _reads_next_obs: ClassVar[bool] = False

    demonstrations: Demonstrations = demonstrations.declared()
    _: KW_ONLY
    ignore_done: bool = False
    learning_rate: float = number(3e-4, "of the discriminator's own Adam.")
    use_actions: bool = flag(True, "D also sees the action, and whether the episode ended.")
    use_vail: bool = flag(False, "D decides from a noisy code whose information is limited, which keeps it weaker.")
    gradient_penalty: float = number(10.0, "the weight of (‖∇D‖ − 1)² between the policy's and the expert's steps.")
    feature_size: int = count(64, "the width of D's layers.", limit=WIDEST)
    num_layers: int = count(2, "how many hidden layers D has.", limit=DEEPEST)
    encoder: str = choice("auto", ENCODERS, "D's image encoder, as in `Network`.")
    normalize_observations: bool = flag(True, "standardise vectors by the demonstrations' statistics, and clip to ±5.")

    def set_up(self, model: Model, name: str) -> Self:
        self._discriminator(model)  # Refuses an image that is too small for the encoder.
        return self.replace(demonstrations=self.demonstrations.fitted(model, name, self.use_actions))

    def init(self, key: Array, model: Model, num_envs: int) -> GAILState:
        weight_key, own_key = jax.random.split(key)
        normalizers = create_normalizers(model.actor_space, clip=inputs.CLIP)
        normalizers = normalizers if self.normalize_observations else (None,) * len(normalizers)
        normalizers = update_normalizers(normalizers, model.actor_space, self.demonstrations.obs, None)
        one_step = self._features(normalizers, model, self.demonstrations.rows(jnp.zeros(1, jnp.int32)))
        params = self._discriminator(model).init(weight_key, one_step)["params"]
        params["logit"]["kernel"] *= _FIRST_GAIN
        opt_state = Optimizer(self.learning_rate).init(params)
        return GAILState(params, opt_state, normalizers, keys.store(own_key), jnp.zeros((), jnp.float32))

    def reward(self, state: GAILState, model: Model, rollout: Rollout) -> Array:
        def logit(steps: _Steps) -> Array:
            return apply(self._discriminator(model), state.params, self._features(state.normalizers, model, steps))[0]

        logits = forms.map_rows(logit, (rollout.obs, rollout.action, rollout.ended))
        return -jnp.log(jax.nn.sigmoid(-logits) + _DELTA * jax.nn.sigmoid(logits))

    def update(self, state: GAILState, model: Model, minibatch: Rollout) -> tuple[GAILState, Metrics]:
        shape = minibatch.valid.shape
        next_key, fresh = keys.advance(state.key, 1 + shape[1])
        expert = self.demonstrations.rows(jax.random.randint(fresh[0], shape, 0, len(self.demonstrations)))
        pairs = (minibatch.obs, minibatch.action, minibatch.ended), expert

        def loss(params: Params) -> tuple[Array, tuple[Metrics, Array]]:
            def of_block(block: tuple[_Steps, _Steps], own_keys: Array) -> Metrics:
                own, theirs = (self._features(state.normalizers, model, steps) for steps in block)
                return self._terms(params, model, own, theirs, own_keys[0])

            by_step = forms.map_sequences(of_block, pairs, keys.store(fresh[1:]))
            means = {name: masked_mean(values, minibatch.valid) for name, values in by_step.items()}
            total, beta = means["loss"] + self.gradient_penalty * means["gradient_penalty"], state.beta
            if self.use_vail:
                beta = jnp.maximum(beta + _BETA_RATE * (jax.lax.stop_gradient(means["kl"]) - _INFORMATION), 0.0)
                total, means["beta"] = total + beta * (means["kl"] - _INFORMATION), beta
            return total, (means, beta)

        grads, (metrics, beta) = jax.grad(loss, has_aux=True)(state.params)
        params, opt_state, _ = Optimizer(self.learning_rate).step(state.params, grads, state.opt_state)
        return GAILState(params, opt_state, state.normalizers, next_key, beta), metrics

    def _terms(self, params: Params, model: Model, policy: Features, expert: Features, key: Array) -> Metrics:
        """The parts [L, n] of the loss, and D's estimates, for pairs of steps. `key` is a stored one."""
        discriminator = self._discriminator(model)
        noise_key, *mix_keys = jax.random.split(keys.wrap(key), 1 + len(policy))
        noises: PyTree = [None] * 3
        if self.use_vail:
            batch = policy[0].shape[:2]
            noises = jax.random.normal(noise_key, (3, *batch, _CODE_SIZE), jnp.float32)
        own, own_kl = apply(discriminator, params, policy, noises[0])
        theirs, their_kl = apply(discriminator, params, expert, noises[1])

        shares = [jax.random.uniform(each, part.shape) for each, part in zip(mix_keys, policy, strict=True)]
        mixed = tuple(share * a + (1 - share) * b for share, a, b in zip(shares, policy, expert, strict=True))
        slopes = jax.grad(lambda x: jax.nn.sigmoid(apply(discriminator, params, x, noises[2])[0]).sum())(mixed)
        squared = sum((slope**2).sum(range(2, slope.ndim)) for slope in slopes)
        return {
            "loss": -jnp.log(jax.nn.sigmoid(theirs) + _DELTA) - jnp.log(jax.nn.sigmoid(-own) + _DELTA),
            "gradient_penalty": (jnp.sqrt(squared + _DELTA) - 1) ** 2,
            "policy_estimate": jax.nn.sigmoid(own),
            "expert_estimate": jax.nn.sigmoid(theirs),
        } | ({"kl": (own_kl + their_kl) / 2} if self.use_vail else {})

    def _features(self, normalizers: Normalizers, model: Model, steps: _Steps) -> Features:
        """What D sees. The expert's steps, the policy's and those that are paid for all come through here."""
        obs, action, ended = steps
        features = inputs.normalized(normalizers, encoding.encode_observation(model.actor_space, obs))
        if not self.use_actions:
            return features
        continuous, discrete = inputs.unit_action(model.action_space, action)
        parts = continuous, encoding.one_hot(discrete, model.branches), ended[..., None].astype(jnp.float32)
        return *features, jnp.concatenate(parts, -1)

    def _discriminator(self, model: Model) -> Discriminator:
        parts = spaces.leaves(model.actor_space)
        parts += (spaces.Box((model.continuous_size + sum(model.branches) + 1,)),) * self.use_actions
        own = Model(
            spaces.Tuple(parts), model.action_space, inputs.body(self.feature_size, self.num_layers, self.encoder)
        )
        return Discriminator(own.network, own.observation_space, self.use_vail)
