"""Action distributions, with distrax's interface: `sample(seed=key)`, `log_prob`, `entropy`, `mode`, `kl_divergence`.

Each is a pytree of arrays and crosses `jit`, `vmap` and `scan`. Methods that end in `_columns` keep one entry for
each action dimension or branch. `from_noise` turns noise that was drawn beforehand into a sample.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl import checks

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # TensorFlow Probability uses names that JAX is retiring.
    import distrax

__all__ = ["Categorical", "Epsilons", "Gaussian", "Hybrid", "MultiCategorical", "Sample", "SquashedGaussian"]

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_FORBIDDEN = -1e30  # Finite, so that a probability of zero times its logarithm is zero and not NaN.


class Sample(NamedTuple):
    """A raw draw, before squashing, scaling or clipping: float32 [..., C], and int32 [..., K] counted from zero."""

    continuous: Array
    discrete: Array


@dataclass(frozen=True)
class Epsilons:
    """The small constants that an original adds to the textbook formulas. The default adds none.

    Attributes:
        delta: added inside each logarithm and to the Gaussian's 2σ², as ML-Agents does.
        std: added to σ where it divides, as the ASAF policies do.
    """

    delta: float = 0.0
    std: float = 0.0


EXACT = Epsilons()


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

    def kl_divergence(self, other_dist: "Gaussian", **_: Any) -> Array:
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
    """tanh of a `Gaussian`, which is kept as `base`.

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
        draws = self.base._sample_n(key, n)
        return jnp.tanh(draws), self.log_prob_before_squash(draws).sum(-1)

    def log_prob_before_squash(self, draw: Array) -> Array:
        """The log-density of each dimension of tanh(`draw`), [..., C]."""
        return self.base.log_prob_columns(draw) - distrax.Tanh().forward_log_det_jacobian(draw)

    def log_prob_columns(self, value: Array) -> Array:
        return self.log_prob_before_squash(unsquash(value))

    def log_prob(self, value: Array) -> Array:
        return self.log_prob_columns(value).sum(-1)

    def kl_divergence(self, other_dist: "SquashedGaussian", **_: Any) -> Array:
        return self.base.kl_divergence(other_dist.base)

    def mode(self) -> Array:
        """tanh(μ), the deterministic action. Strictly it is the median."""
        return jnp.tanh(self.base.loc)


def unsquash(value: Array) -> Array:
    """atanh of `value`, which is first clipped to ±(1 − 1e-6) so that the result is finite."""
    return jnp.arctanh(jnp.clip(value, -1 + 1e-6, 1 - 1e-6))


class Categorical(distrax.Distribution):
    """One choice from `logits` [..., N], among those that `mask` [..., N] marks with a nonzero entry.

    A row that allows nothing is uniform over all N, and has no gradient.

    >>> int(Categorical(jnp.array([1e9, 0.0, 0.0]), mask=jnp.array([0, 1, 0])).mode())
    1
    """

    def __init__(self, logits: ArrayLike, mask: ArrayLike | None = None, epsilons: Epsilons = EXACT) -> None:
        self.scores = jnp.asarray(logits, jnp.float32)
        self.epsilons = epsilons
        if mask is not None:
            checks.shape("mask", mask, self.scores.shape)
            allowed = jnp.asarray(mask) != 0
            forbidden = jnp.where(allowed.any(-1, keepdims=True), jnp.float32(_FORBIDDEN), jnp.float32(0))
            self.scores = jnp.where(allowed, self.scores, forbidden)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def logits(self) -> Array:
        """Normalised log-probabilities [..., N], without any epsilon."""
        logits = jax.nn.log_softmax(self.scores)
        return jnp.where(logits < 2 * _FORBIDDEN, 2 * _FORBIDDEN, logits)

    @property
    def forbidden(self) -> Array:
        """[..., N], the choices that cannot be drawn."""
        return self.scores <= _FORBIDDEN

    @property
    def probs(self) -> Array:
        return jnp.exp(self.logits)

    @property
    def log_probs(self) -> Array:
        """The log-probability of every choice, [..., N]."""
        return jnp.log(self.probs + self.epsilons.delta) if self.epsilons.delta else self.logits

    def from_noise(self, noise: Array) -> Array:
        """The choice, int32 [...], for standard Gumbel `noise` [..., N]."""
        return jnp.argmax(self.scores + noise, axis=-1).astype(jnp.int32)

    def _sample_n(self, key: Array, n: int) -> Array:
        return jax.vmap(self.from_noise)(jax.random.gumbel(key, (n, *self.scores.shape), jnp.float32))

    def log_prob(self, value: Array) -> Array:
        """Of the choices `value` [...]. One that is forbidden or does not exist gets −1e30 in place of −∞."""
        batch, size = self.scores.shape[:-1], self.scores.shape[-1]
        checks.shape("value", value, jnp.shape(value)[: max(jnp.ndim(value) - len(batch), 0)] + batch)
        chosen = jax.nn.one_hot(value, size, dtype=bool)
        picked = jnp.where(chosen, jnp.broadcast_to(self.log_probs, chosen.shape), 0.0).sum(-1)
        return jnp.where((value >= 0) & (value < size), picked, _FORBIDDEN)

    def entropy(self) -> Array:
        return -(self.probs * self.log_probs).sum(-1)

    def kl_divergence(self, other_dist: "Categorical", **_: Any) -> Array:
        return (self.probs * (self.logits - other_dist.logits)).sum(-1)

    def mode(self) -> Array:
        """The likeliest allowed choice; the first on a tie."""
        return jnp.argmax(self.scores, axis=-1).astype(jnp.int32)


class MultiCategorical(distrax.Distribution):
    """K independent choices of `sizes`, whose `logits` and `mask` are joined to [..., sum(sizes)]. Events are [K]."""

    def __init__(
        self,
        logits: ArrayLike,
        sizes: Sequence[int],
        mask: ArrayLike | None = None,
        epsilons: Epsilons = EXACT,
    ) -> None:
        logits = jnp.asarray(logits)
        checks.shape("logits", logits, (*logits.shape[:-1], sum(sizes)))
        if mask is not None:
            checks.shape("mask", mask, logits.shape)
        masks = [None] * len(sizes) if mask is None else split_branches(jnp.asarray(mask), sizes)
        pairs = zip(split_branches(logits, sizes), masks, strict=True)
        self.branches = tuple(Categorical(scores, allowed, epsilons) for scores, allowed in pairs)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (len(self.branches),)

    def from_noise(self, noise: Array) -> Array:
        """The choices, int32 [..., K], for standard Gumbel `noise` [..., sum(sizes)]."""
        parts = split_branches(noise, [branch.scores.shape[-1] for branch in self.branches])
        return jnp.stack([branch.from_noise(part) for branch, part in zip(self.branches, parts, strict=True)], -1)

    def _sample_n(self, key: Array, n: int) -> Array:
        keys = jax.random.split(key, len(self.branches))
        return jnp.stack([branch._sample_n(keys[k], n) for k, branch in enumerate(self.branches)], -1)

    def log_prob_columns(self, value: Array) -> Array:
        checks.shape("value", value, jnp.shape(value)[:-1] + self.event_shape)
        return jnp.stack([branch.log_prob(value[..., k]) for k, branch in enumerate(self.branches)], -1)

    def log_prob(self, value: Array) -> Array:
        return self.log_prob_columns(value).sum(-1)

    def entropy(self) -> Array:
        return jnp.stack([branch.entropy() for branch in self.branches]).sum(0)

    def kl_divergence(self, other_dist: "MultiCategorical", **_: Any) -> Array:
        pairs = zip(self.branches, other_dist.branches, strict=True)
        return jnp.stack([own.kl_divergence(other) for own, other in pairs]).sum(0)

    def mode(self) -> Array:
        return jnp.stack([branch.mode() for branch in self.branches], -1)


def split_branches(joined: Array, sizes: Sequence[int]) -> list[Array]:
    """`joined` [..., sum(sizes)] as one array for each branch."""
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [joined[..., start:end] for start, end in edges]


class Hybrid(NamedTuple):
    """What a policy gives for a batch: a continuous part, a discrete part or both. Its events are raw `Sample`s.

    A deterministic head is a unit Gaussian around its output.
    """

    continuous: Gaussian | SquashedGaussian | None
    discrete: MultiCategorical | None

    @property
    def gaussian(self) -> Gaussian | None:
        """The continuous part before any squash."""
        return self.continuous.base if isinstance(self.continuous, SquashedGaussian) else self.continuous

    def from_noise(self, normal: Array, gumbel: Array) -> Sample:
        """The draw for standard `normal` [..., C] and `gumbel` [..., N] noise."""
        gaussian, discrete = self.gaussian, self.discrete
        return _sample(gaussian and gaussian.from_noise(normal), discrete and discrete.from_noise(gumbel))

    def mode(self) -> Sample:
        return _sample(self.gaussian and self.gaussian.loc, self.discrete and self.discrete.mode())

    def log_prob_columns(self, sample: Sample) -> Array:
        """[..., C + K], the continuous columns first."""
        columns = []
        if isinstance(self.continuous, SquashedGaussian):
            columns.append(self.continuous.log_prob_before_squash(sample.continuous))
        elif self.continuous is not None:
            columns.append(self.continuous.log_prob_columns(sample.continuous))
        if self.discrete is not None:
            columns.append(self.discrete.log_prob_columns(sample.discrete))
        return jnp.concatenate(columns, axis=-1)

    def log_prob(self, sample: Sample) -> Array:
        return self.log_prob_columns(sample).sum(-1)

    def entropy(self, average_continuous: bool = False) -> Array:
        """[...], taken before any squash. ML-Agents averages the continuous dimensions instead of adding them."""
        parts = [] if self.discrete is None else [self.discrete.entropy()]
        if self.gaussian is not None:
            columns = self.gaussian.entropy_columns()
            parts.append(columns.mean(-1) if average_continuous else columns.sum(-1))
        return sum(parts[1:], parts[0])

    def kl_divergence(self, other: "Hybrid") -> Array:
        """KL(self ‖ other), [...]."""
        pairs: Any = zip(self, other, strict=True)
        parts = [own.kl_divergence(theirs) for own, theirs in pairs if own is not None]
        return sum(parts[1:], parts[0])


def _sample(continuous: Any, discrete: Any) -> Sample:
    """A `Sample` whose absent part has width 0."""
    empty = (*(discrete if continuous is None else continuous).shape[:-1], 0)
    return Sample(
        jnp.zeros(empty, jnp.float32) if continuous is None else continuous,
        jnp.zeros(empty, jnp.int32) if discrete is None else discrete,
    )


def _broadcast_event(name: str, value: Array, *parameters: Array) -> list[Array]:
    """`value` and the `parameters` in one shape. Leading axes may broadcast, but the event axis may not."""
    checks.shape(name, value, jnp.shape(value)[:-1] + parameters[0].shape[-1:])
    return jnp.broadcast_arrays(value, *parameters)
