"""Random keys as they are kept in a state: plain uint32 [2] arrays, which NumPy and every file format can hold."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import trees
from jaxrl._base.types import PyTree


def from_seed(seed: int) -> Array:
    """`jax.random.key(seed)`, except that a seed past 2^32 keeps its high bits."""
    key = jax.random.key(seed % 2**32)
    return jax.random.fold_in(key, seed // 2**32 % 2**32) if seed >= 2**32 else key


def store(key: Array) -> Array:
    """A key of any kind as uint32 [2]. Threefry keys may have leading axes."""
    data = jax.random.key_data(key)
    return data if data.shape[-1] == 2 else jax.random.bits(key, (2,), jnp.uint32)


def wrap(stored: Array) -> Array:
    """The inverse of `store`, for any leading axes."""
    return jax.random.wrap_key_data(stored, impl="threefry2x32")


def advance(stored: Array, count: int = 1) -> tuple[Array, Array]:
    """The next stored key, and `count` fresh keys [count] to use now. `stored` must have begun as a result of `split`.

    The stored key counts through the 64-bit numbers from that random start. Threefry's streams are independent
    for any distinct keys, consecutive ones included (Salmon et al. 2011), and `split` costs a CPU 16 kernels.
    """
    low = stored[1] + jnp.arange(count + 1, dtype=jnp.uint32)
    words = jnp.stack([stored[0] + (low < stored[1]), low], axis=-1)
    return words[-1], wrap(words[:-1])


class _KeyData(NamedTuple):
    key_data: Array


def unwrap_all(tree: PyTree) -> PyTree:
    """The state of a user's env or add-on, with each typed key in it as a plain array that `wrap_all` recognises."""
    return jax.tree.map(lambda leaf: _KeyData(store(leaf)) if is_typed(leaf) else leaf, tree)


def wrap_all(tree: PyTree) -> PyTree:
    return trees.map_instances(lambda node: wrap(node.key_data), tree, _KeyData)


def is_typed(leaf: PyTree) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
