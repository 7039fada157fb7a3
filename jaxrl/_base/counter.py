"""A count that stays exact past 2^31 without JAX's 64-bit mode."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import records


@records.register("counter")
class Counter(struct.PyTreeNode):
    """An unsigned 64-bit count, as `words` [2]: the high and the low 32 bits.

    >>> int(Counter.of(2**32 - 1).add(2))
    4294967297
    """

    words: Array

    @classmethod
    def of(cls, count: int = 0) -> "Counter":
        return cls(jnp.asarray(np.array(divmod(count, 2**32), np.uint32)))

    def add(self, amount: ArrayLike) -> "Counter":
        """The count plus `amount`, a scalar below 2^32."""
        low = self.words[1] + jnp.asarray(amount, jnp.uint32)
        return Counter(jnp.stack([self.words[0] + (low < self.words[1]), low]))

    def as_float(self) -> Array:
        """The nearest float32, for weights and schedules."""
        return self.words[0].astype(jnp.float32) * 2.0**32 + self.words[1].astype(jnp.float32)

    def __int__(self) -> int:
        high, low = np.asarray(self.words).tolist()
        return high * 2**32 + low
