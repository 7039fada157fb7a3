"""The forms of loops for a GPU or a TPU.

The host launches each pass of a loop, and must wait for the device wherever a loop's length or a branch depends on
data. A small update is bound by that and not by arithmetic, so these forms do more arithmetic in fewer launches.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base import PyTree
from jaxrl._base.loops import Loops


def discounted_sums(terms: Array, ends: Array, discount: ArrayLike) -> Array:
    """Discounted sums in log₂ T steps. Each step doubles the span that a row has summed (Hillis and Steele 1986)."""

    def ahead(array: Array, span: int) -> Array:
        return jnp.pad(array[span:], [(0, span)] + [(0, 0)] * (array.ndim - 1))

    sums, factors, span = terms, jnp.where(ends, 0.0, discount), 1
    while span < len(terms):
        # As in the plain loop, not even a NaN gets past the end of an episode.
        sums += jnp.where(factors == 0, 0.0, factors * ahead(sums, span))
        factors, span = factors * ahead(factors, span), 2 * span
    return sums


LOOPS = Loops(discounted_sums, light_unroll=32, network_unroll=8)


def select(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda *pair: jnp.where(condition, *pair), chosen, other)


def repeat(count: Array, usual: int, most: int, body: Callable[[Array, PyTree], PyTree], first: PyTree) -> PyTree:
    """Run `body` `count` times. It always makes `usual` passes and discards the surplus, so the host need not wait."""

    def masked(number: Array, carry: PyTree) -> PyTree:
        return select(number < count, body(number, carry), carry)

    carry = jax.lax.fori_loop(0, usual, masked, first) if usual else first
    if most == usual:
        return carry
    return jax.lax.cond(count > usual, lambda carry: jax.lax.fori_loop(usual, most, masked, carry), lambda x: x, carry)
