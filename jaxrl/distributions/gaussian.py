"""Continuous actions: a diagonal Gaussian, plain or squashed by tanh."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import checks
from jaxrl.distributions.base import EXACT, Epsilons, distrax

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Gaussian(distrax.Distribution):
    """A diagonal Gaussian with mean `loc` [..., C] and `log_std` [C] (free) or [..., C] (state-dependent).

    >>> round(float(Gaussian(jnp.zeros(2), jnp.zeros(2)).log_prob(jnp.zeros(2))), 4)
    -1.8379
    """

    def __init__(self, loc: ArrayLike, log_std: ArrayLike, epsilons: Epsilons = EXACT) -> None:
        self.loc = jnp.asarray(loc, jnp.float32)
        self.log_std = jnp.broadcast_to(jnp.asarray(log_std, jnp.float32), self.loc.shape)
        self.epsilons = epsilons

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.loc.shape[-1:]

    def from_noise(self, noise: Array) -> Array:
        """μ + σ·noise, for standard normal `noise` [..., C]."""
        return self.loc + self.stddev() * noise

    def _sample_n(self, key: Array, n: int) -> Array:
        return jax.vmap(self.from_noise)(jax.random.normal(key, (n, *self.loc.shape), jnp.float32))

    def log_prob_of_noise(self, noise: Array) -> Array:
        """The log-density [...] of `from_noise(noise)`. Its gradient is more accurate than that of `log_prob`."""
        return Gaussian(jnp.zeros_like(self.loc), self.log_std, self.epsilons).log_prob(self.stddev() * noise)

    def _sample_n_and_log_prob(self, key: Array, n: int) -> tuple[Array, Array]:
        return _draw_and_score(self, jax.random.normal(key, (n, *self.loc.shape), jnp.float32))

    def log_prob_columns(self, value: Array) -> Array:
        """The log-density of each dimension of `value` [..., C]."""
        value, loc, log_std = _broadcast_event("value", value, self.loc, self.log_std)
        if delta := self.epsilons.delta:
            std = jnp.exp(log_std)
            return -((value - loc) ** 2) / (2 * std**2 + delta) - jnp.log(std + delta) - _HALF_LOG_2PI
        # Multiplying by exp(-log σ) keeps the gradient finite where σ² would underflow.
        precision = 1 / (jnp.exp(log_std) + self.epsilons.std) if self.epsilons.std else jnp.exp(-log_std)
        return -0.5 * ((value - loc) * precision) ** 2 - log_std - _HALF_LOG_2PI

    def log_prob(self, value: Array) -> Array:
        return self.log_prob_columns(value).sum(-1)

    def entropy_columns(self) -> Array:
        if delta := self.epsilons.delta:
            return 0.5 * jnp.log(2 * math.pi * math.e * jnp.exp(2 * self.log_std) + delta)
        return self.log_std + 0.5 + _HALF_LOG_2PI

    def entropy(self) -> Array:
        return self.entropy_columns().sum(-1)

    def kl_columns(self, other: "Gaussian") -> Array:
        """KL(self ‖ other) for each dimension, [..., C]."""
        log_ratio = self.log_std - other.log_std
        return 0.5 * (jnp.expm1(2 * log_ratio) + ((self.loc - other.loc) * jnp.exp(-other.log_std)) ** 2) - log_ratio

    def kl_divergence(self, other_dist: "Gaussian", **_: object) -> Array:
        return self.kl_columns(other_dist).sum(-1)

    def mean(self) -> Array:
        return self.loc

    def mode(self) -> Array:
        return self.loc

    def stddev(self) -> Array:
        return jnp.exp(self.log_std)

    def variance(self) -> Array:
        return jnp.exp(2 * self.log_std)


class SquashedGaussian(distrax.Distribution):
    """The distribution of tanh(x), where x follows the `Gaussian` in the attribute `base`.

    In float32 tanh rounds to exactly 1 from about 8 and cannot be inverted there, so training keeps the draw from
    before the squash and scores it with `log_prob_before_squash`. The entropy has no closed form: use the base's.
    """

    def __init__(self, loc: ArrayLike, log_std: ArrayLike, epsilons: Epsilons = EXACT) -> None:
        self.base = Gaussian(loc, log_std, epsilons)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.base.event_shape

    def from_noise(self, noise: Array) -> Array:
        return jnp.tanh(self.base.from_noise(noise))

    def _sample_n(self, key: Array, n: int) -> Array:
        return jnp.tanh(self.base._sample_n(key, n))

    def _sample_n_and_log_prob(self, key: Array, n: int) -> tuple[Array, Array]:
        return _draw_and_score(self, jax.random.normal(key, (n, *self.base.loc.shape), jnp.float32))

    def log_prob_of_noise(self, noise: Array) -> Array:
        """The log-density [...] of `from_noise(noise)`."""
        stretch = distrax.Tanh().forward_log_det_jacobian(self.base.from_noise(noise))
        return self.base.log_prob_of_noise(noise) - stretch.sum(-1)

    def log_prob_before_squash(self, draw: Array) -> Array:
        """The log-density of each dimension of tanh(`draw`), [..., C]."""
        return self.base.log_prob_columns(draw) - distrax.Tanh().forward_log_det_jacobian(draw)

    def log_prob_columns(self, value: Array) -> Array:
        return self.log_prob_before_squash(unsquash(value))

    def log_prob(self, value: Array) -> Array:
        return self.log_prob_columns(value).sum(-1)

    def kl_divergence(self, other_dist: "SquashedGaussian", **_: object) -> Array:
        return self.base.kl_divergence(other_dist.base)

    def mode(self) -> Array:
        """tanh(μ), the deterministic action. Strictly it is the median."""
        return jnp.tanh(self.base.loc)


def unsquash(value: Array) -> Array:
    """atanh of `value`, which is first clipped to ±(1 − 1e-6) so that the result is finite."""
    return jnp.arctanh(jnp.clip(value, -1 + 1e-6, 1 - 1e-6))


def _draw_and_score(distribution: Gaussian | SquashedGaussian, noise: Array) -> tuple[Array, Array]:
    return jax.vmap(distribution.from_noise)(noise), jax.vmap(distribution.log_prob_of_noise)(noise)


def _broadcast_event(name: str, value: Array, *parameters: Array) -> list[Array]:
    """`value` and the `parameters` in one shape. Leading axes may broadcast, but the event axis may not."""
    checks.shape(name, value, jnp.shape(value)[:-1] + parameters[0].shape[-1:])
    return jnp.broadcast_arrays(value, *parameters)
