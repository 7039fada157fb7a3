"""Random orders without a sort, which is slow on a CPU and takes many kernels on a GPU."""

import jax
import jax.numpy as jnp
from jax import Array


def permutations(key: Array, count: int, size: int) -> Array:
    """`count` independent random orders of range(size), int32 [count, size].

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012, arXiv 1208.1176). Each round pairs x with
    (pivot − x) mod size and lets a hash of the pair decide whether the two swap, so it is a bijection for any size.
    """
    rounds = size.bit_length() + 8
    bits = jax.random.bits(key, (rounds, 2, count, 1), jnp.uint32)

    def swap_or_not(position: Array, round_keys: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = round_keys
        partner = jnp.where(pivot >= position, pivot - position, pivot + size - position)
        mixed = (jnp.maximum(position, partner) ^ salt) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        return jnp.where(mixed >> 31, partner, position), None

    start = jnp.broadcast_to(jnp.arange(size, dtype=jnp.uint32), (count, size))
    return jax.lax.scan(swap_or_not, start, (bits[:, 0] % size, bits[:, 1]))[0].astype(jnp.int32)
