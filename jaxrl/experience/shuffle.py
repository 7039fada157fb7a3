"""Random orders without a sort, which is slow on a CPU and takes many kernels on a GPU."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import loops


def permutations(key: Array, count: int, size: int) -> Array:
    """`count` independent random orders of range(size), int32 [count, size].

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012, arXiv 1208.1176). Each round pairs x with
    (pivot − x) mod size and lets a hash of the pair decide whether the two swap, so it is a bijection for any size.
    """
    rounds = size.bit_length() + 8
    first, second = jax.random.key_data(key)[-2:]
    bits = _mix(_mix(jnp.arange(rounds * 2 * count, dtype=jnp.uint32) + first) ^ second).reshape(rounds, 2, count, 1)

    def swap_or_not(position: Array, round_keys: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = round_keys
        partner = jnp.where(pivot >= position, pivot - position, pivot + size - position)
        return jnp.where(_mix(jnp.maximum(position, partner) ^ salt) >> 31, partner, position), None

    start = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return loops.light_scan(swap_or_not, start, (bits[:, 0] % size, bits[:, 1]))[0].astype(jnp.int32)


def _mix(words: Array) -> Array:
    """MurmurHash3's finaliser: each bit of a uint32 changes half the bits of the result."""
    words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * jnp.uint32(0xC2B2AE35)
    return words ^ (words >> 16)
