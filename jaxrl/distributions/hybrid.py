"""Continuous and discrete actions together, which is the form that every policy gives."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl._base import PyTree
from jaxrl.distributions.categorical import MultiCategorical
from jaxrl.distributions.gaussian import Gaussian, SquashedGaussian


class Sample(NamedTuple):
    """A raw action, before it is squashed, scaled or clipped.

    `continuous` is float32 [..., C]. `discrete` is int32 [..., K], with choices counted from zero.
    """

    continuous: Array
    discrete: Array


class Hybrid(NamedTuple):
    """The action distribution of a policy, with a continuous part, a discrete part or both.

    Its samples are raw `Sample`s. A deterministic policy is represented by a unit Gaussian around its output.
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
        """The log-probability of each action column, [..., C + K], with the continuous columns first."""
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
        """The entropy [...] before any squash. `average_continuous` averages the dimensions, as ML-Agents does."""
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


def _sample(continuous: PyTree, discrete: PyTree) -> Sample:
    """A `Sample` whose absent part has width 0."""
    empty = (*(discrete if continuous is None else continuous).shape[:-1], 0)
    return Sample(
        jnp.zeros(empty, jnp.float32) if continuous is None else continuous,
        jnp.zeros(empty, jnp.int32) if discrete is None else discrete,
    )
