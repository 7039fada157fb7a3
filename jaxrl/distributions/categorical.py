"""Discrete actions: one choice or several, under a mask."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import UsageError, checks
from jaxrl.distributions.base import EXACT, Epsilons, distrax
from jaxrl.distributions.branches import Branches

_FORBIDDEN = -1e30  # Finite, so that a probability of zero times its logarithm is zero and not NaN.


class Categorical(distrax.Distribution):
    """A choice among N actions with `logits` [..., N]. Only those with a nonzero `mask` [..., N] can be chosen.

    If a mask allows nothing, that row is uniform over all N and has no gradient. The attribute `logits` holds the
    normalised log-probabilities [..., N], without any epsilon.

    >>> int(Categorical(jnp.array([1e9, 0.0, 0.0]), mask=jnp.array([0, 1, 0])).mode())
    1
    """

    def __init__(self, logits: ArrayLike, mask: ArrayLike | None = None, epsilons: Epsilons = EXACT) -> None:
        self.scores = jnp.asarray(logits, jnp.float32)
        self.epsilons = epsilons
        if mask is not None:
            checks.shape("mask", mask, self.scores.shape)
            self.scores = _masked(self.scores, jnp.asarray(mask) != 0)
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
        """The log-probability of the choices `value` [...]. A forbidden or invalid one gets −1e30 instead of −∞."""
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
    """K independent choices, called branches, with `sizes` actions each.

    `logits` and `mask` are [..., sum(sizes)], with the branches one after another. A sample is [..., K].
    """

    def __init__(
        self,
        logits: ArrayLike,
        sizes: Sequence[int],
        mask: ArrayLike | None = None,
        epsilons: Epsilons = EXACT,
    ) -> None:
        logits = jnp.asarray(logits, jnp.float32)
        checks.shape("logits", logits, (*logits.shape[:-1], sum(sizes)))
        self._layout = layout = Branches(tuple(map(int, sizes)))
        stacks = layout.stack(logits, -np.inf)
        if mask is not None:
            checks.shape("mask", mask, logits.shape)
            allowed = layout.stack(jnp.asarray(mask) != 0, False)
            exists = layout.stack(jnp.ones(logits.shape, bool), False)
            stacks = [jnp.where(e, _masked(s, a), -np.inf) for s, a, e in zip(stacks, allowed, exists, strict=True)]
        self._stacks = tuple(Categorical(scores, None, epsilons) for scores in stacks)

    @property
    def branches(self) -> tuple[Categorical, ...]:
        found = {
            branch: Categorical(stack.scores[..., row, : self._layout.sizes[branch]], None, stack.epsilons)
            for group, stack in zip(self._layout.groups, self._stacks, strict=True)
            for row, branch in enumerate(group)
        }
        return tuple(found[branch] for branch in sorted(found))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (len(self._layout.sizes),)

    def from_noise(self, noise: Array) -> Array:
        """The choices, int32 [..., K], for standard Gumbel `noise` [..., sum(sizes)]."""
        return self._columns(Categorical.from_noise, self._layout.stack(noise, 0.0))

    def _sample_n(self, key: Array, n: int) -> Array:
        keys = jax.random.split(key, self.event_shape)
        return jnp.stack([branch._sample_n(keys[k], n) for k, branch in enumerate(self.branches)], -1)

    def log_prob_columns(self, value: Array) -> Array:
        checks.shape("value", value, jnp.shape(value)[:-1] + self.event_shape)
        columns = self._columns(Categorical.log_prob, self._layout.stack_columns(value))
        if len(set(self._layout.sizes)) == 1:
            return columns
        return jnp.where(value < jnp.broadcast_to(np.array(self._layout.sizes), value.shape), columns, _FORBIDDEN)

    def log_prob(self, value: Array) -> Array:
        return self.log_prob_columns(value).sum(-1)

    def entropy(self) -> Array:
        return self._columns(Categorical.entropy).sum(-1)

    def kl_divergence(self, other_dist: "MultiCategorical", **_: object) -> Array:
        return sum_over_branches(Categorical.kl_divergence, self, other_dist)

    def mode(self) -> Array:
        return self._columns(Categorical.mode)

    def _columns(self, function: Callable[..., Array], *by_stack: Sequence[object]) -> Array:
        """[..., K], from a `function` that gives [..., G] for a stack and its entry in each of `by_stack`."""
        return self._layout.join_columns([function(*own) for own in zip(self._stacks, *by_stack, strict=True)])


def sum_over_branches(
    function: Callable[[Categorical, Categorical], Array], first: MultiCategorical, second: MultiCategorical
) -> Array:
    """[...], the sum of `function` over pairs of branches. It gets many at once, padded with forbidden choices."""
    if first._layout != second._layout:
        raise UsageError(f"Branches of sizes {first._layout.sizes} cannot be compared with {second._layout.sizes}.")
    return first._columns(function, second._stacks).sum(-1)


def joined_scores(distribution: MultiCategorical) -> Array:
    """The `scores` of all branches, [..., sum(sizes)]."""
    return distribution._layout.join([stack.scores for stack in distribution._stacks])


def joined_probs(distribution: MultiCategorical) -> Array:
    """The probabilities in all branches, [..., sum(sizes)]."""
    return distribution._layout.join([stack.probs for stack in distribution._stacks])


def branch_entropies(distribution: MultiCategorical) -> tuple[Array, Array]:
    """The entropy of each branch [..., K], and the largest that its allowed choices could have."""
    allowed = distribution._columns(lambda stack: (~stack.forbidden).sum(-1, dtype=jnp.float32))
    return distribution._columns(Categorical.entropy), jnp.log(allowed)


def _masked(scores: Array, allowed: Array) -> Array:
    """`scores` [..., N] with −1e30 where a choice is not `allowed`, and zeros in a row that allows nothing."""
    forbidden = jnp.where(allowed.any(-1, keepdims=True), jnp.float32(_FORBIDDEN), jnp.float32(0))
    return jnp.where(allowed, scores, forbidden)
