"""Discrete actions: one choice or several, under a mask."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import checks
from jaxrl.distributions.base import EXACT, Epsilons, distrax

_Array = TypeVar("_Array", Array, np.ndarray)
_FORBIDDEN = -1e30  # Finite, so that a probability of zero times its logarithm is zero and not NaN.


class Categorical(distrax.Distribution):
    """One choice from `logits` [..., N], among those that `mask` [..., N] marks with a nonzero entry.

    A row that allows nothing is uniform over all N, and has no gradient. `logits` holds the normalised
    log-probabilities [..., N], without any epsilon.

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
        logits = jax.nn.log_softmax(self.scores)
        self.logits = jnp.where(logits < 2 * _FORBIDDEN, 2 * _FORBIDDEN, logits)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return ()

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

    def kl_divergence(self, other_dist: "Categorical", **_: object) -> Array:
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

    def kl_divergence(self, other_dist: "MultiCategorical", **_: object) -> Array:
        pairs = zip(self.branches, other_dist.branches, strict=True)
        return jnp.stack([own.kl_divergence(other) for own, other in pairs]).sum(0)

    def mode(self) -> Array:
        return jnp.stack([branch.mode() for branch in self.branches], -1)


def split_branches(joined: _Array, sizes: Sequence[int]) -> list[_Array]:
    """`joined` [..., sum(sizes)] as one array for each branch."""
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [joined[..., start:end] for start, end in edges]
