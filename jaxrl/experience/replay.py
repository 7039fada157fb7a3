"""A ring buffer on the device. Under `jit` with the state donated, adding rows changes it in place."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import PyTree


class Replay(struct.PyTreeNode):
    """The newest `capacity` rows of any pytree.

    >>> replay = Replay.create(jnp.zeros(()), capacity=3).add(jnp.arange(5.0), jnp.ones(5, bool))
    >>> sorted(replay.rows.tolist())
    [2.0, 3.0, 4.0]

    Attributes:
        rows: a pytree of arrays [capacity, ...].
        size: how many rows are filled.
        cursor: where the next row goes.
    """

    rows: PyTree
    size: Array
    cursor: Array

    @classmethod
    def create(cls, row: PyTree, capacity: int) -> "Replay":
        """An empty buffer for rows with the shapes and dtypes of `row`."""
        rows = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape), leaf.dtype), row)
        return cls(rows, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def add(self, rows: PyTree, valid: Array) -> "Replay":
        """Append those of `rows` [n, ...] that `valid` [n] keeps, over the oldest ones."""
        capacity, rank = self.capacity, jnp.cumsum(valid, dtype=jnp.int32) - 1
        count = rank[-1] + 1
        # Two writes to one place have no defined order, so what would be overwritten at once is dropped.
        places = jnp.where(valid & (rank >= count - capacity), (self.cursor + rank) % capacity, capacity)
        stored = jax.tree.map(lambda old, new: old.at[places].set(new.astype(old.dtype), mode="drop"), self.rows, rows)
        return Replay(stored, jnp.minimum(self.size + count, capacity), (self.cursor + count) % capacity)

    def sample(self, key: Array, count: int) -> PyTree:
        """`count` rows [count, ...], uniformly and with replacement. An empty buffer gives zeros."""
        return self.take(self.draw_places(key, count))

    def draw_places(self, key: Array, count: int) -> Array:
        """[count], the rows of a `sample`."""
        return jax.random.randint(key, (count,), 0, jnp.maximum(self.size, 1))

    def take(self, places: Array) -> PyTree:
        return jax.tree.map(lambda stored: stored.at[places].get(mode="promise_in_bounds"), self.rows)
