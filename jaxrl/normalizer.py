"""A running mean and variance, merged batch by batch (Chan, Golub and LeVeque 1979)."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import checks, records
from jaxrl._base.counter import Counter

__all__ = ["Normalizer"]


@records.register("normalizer")
class Normalizer(struct.PyTreeNode):
    """A running mean and variance that maps x to clip((x − mean) / sqrt(variance + epsilon), −clip, clip).

    >>> normalizer = Normalizer.create((1,)).update(jnp.array([[0.0], [10.0]]))
    >>> float(normalizer.mean[0]), float(normalizer.variance[0]), int(normalizer.count)
    (5.0, 25.0, 2)

    Attributes:
        mean: [*shape].
        variance: [*shape], of the population.
        count: how many rows have been seen.
        rounding: [2, *shape], the float32 rounding errors of the mean and the variance. Carrying them keeps both
            accurate even when one batch is a billionth of the count.
    """

    mean: Array
    variance: Array
    count: Counter
    rounding: Array
    epsilon: float = struct.field(pytree_node=False, default=1e-8)
    clip: float = struct.field(pytree_node=False, default=10.0)

    @classmethod
    def create(cls, shape: tuple[int, ...], count: int = 0, epsilon: float = 1e-8, clip: float = 10.0) -> "Normalizer":
        """Mean 0 and variance 1, with the weight of `count` rows."""
        mean, variance = jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32)
        return cls(mean, variance, Counter.of(count), jnp.zeros((2, *shape), jnp.float32), epsilon, clip)

    @property
    def std(self) -> Array:
        """The divisor, [*shape]. Never zero, even without an epsilon."""
        return jnp.sqrt(jnp.maximum(self.variance + self.epsilon, 1e-30))

    def __call__(self, values: Array) -> Array:
        """Normalise `values` [..., *shape]."""
        mean, std = (jnp.broadcast_to(array, values.shape) for array in (self.mean, self.std))
        scaled = (values - mean) / std
        return scaled if math.isinf(self.clip) else jnp.clip(scaled, -self.clip, self.clip)

    def update(self, values: Array, mask: Array | None = None) -> "Normalizer":
        """Return the statistics updated with the rows of `values` [..., *shape] that `mask` [...] keeps.

        No gradient flows into the statistics.
        """
        batch = values.shape[: values.ndim - jnp.ndim(self.mean)]
        checks.shape("values", values, batch + jnp.shape(self.mean))
        kept = jnp.ones(batch, bool) if mask is None else jnp.asarray(mask) != 0
        checks.shape("mask", kept, batch)
        rows = jax.lax.stop_gradient(jnp.asarray(values, jnp.float32)).reshape(-1, *jnp.shape(self.mean))
        kept = kept.reshape((-1,) + (1,) * jnp.ndim(self.mean))
        size = kept.sum()

        def average(array: Array) -> Array:
            return (jnp.where(kept, array, 0.0) / jnp.maximum(size, 1)).sum(0)

        batch_mean = average(rows)
        batch_variance = average((rows - batch_mean[None]) ** 2)
        count = self.count.add(size)
        # Shares, not sums: a variance times a huge count would overflow.
        share = size / jnp.maximum(count.as_float(), 1.0)
        shift = batch_mean - self.mean
        mean, mean_rounding = _blend(self.mean, batch_mean, share, self.rounding[0])
        spread = batch_variance + (1 - share) * shift**2
        variance, variance_rounding = _blend(self.variance, spread, share, self.rounding[1])
        rounding = jnp.stack([mean_rounding, variance_rounding])
        return self.replace(mean=mean, variance=variance, count=count, rounding=rounding)


def _blend(old: Array, new: Array, share: Array, rounding: Array) -> tuple[Array, Array]:
    """old + share·(new − old) by Kahan's summation, and what was rounded off this time."""
    change = share * (new - old) + rounding
    result = old + change
    # The first batch replaces the starting value, which would otherwise swallow a tiny variance.
    return jnp.where(share == 1, new, result), jnp.where(share == 1, 0.0, change - (result - old))
