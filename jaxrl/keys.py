"""Random keys as they are kept in a state: plain uint32 [2] arrays, which NumPy and every file format can hold."""

import jax
import jax.numpy as jnp
from jax import Array


def from_seed(seed: int) -> Array:
    """`jax.random.key(seed)`, except that a seed past 2^32 keeps its high bits."""
    key = jax.random.key(seed % 2**32)
    return jax.random.fold_in(key, seed // 2**32 % 2**32) if seed >= 2**32 else key


def store(key: Array) -> Array:
    """A key of any kind as uint32 [2]."""
    data = jax.random.key_data(key)
    return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def advance(stored: Array, count: int = 1) -> tuple[Array, Array]:
    """The next stored key, and `count` fresh keys [count] to use now."""
    keys = jax.random.split(jax.random.wrap_key_data(stored, impl="threefry2x32"), count + 1)
    return jax.random.key_data(keys[0]), keys[1:]
