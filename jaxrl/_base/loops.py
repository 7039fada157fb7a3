"""Loops over time. A trainer can swap in faster forms for its device, which agree up to rounding."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl._base.types import PyTree


def _discounted_sums_in_turn(terms: Array, ends: Array, discount: ArrayLike) -> Array:
    def step_back(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + discount * jnp.where(row[1], 0.0, later)
        return total, total

    return jax.lax.scan(step_back, jnp.zeros_like(terms[0]), (terms, ends), reverse=True)[1]


class Loops(NamedTuple):
    """The forms of the loops that are in use.

    Attributes:
        discounted_sums: x_t = terms_t + discount·(1 − ends_t)·x_{t+1} for `terms` and `ends` [T, ...].
        light_unroll: the unroll factor of a loop of a few elementwise operations.
        network_unroll: the unroll factor of a loop that runs a network.
    """

    discounted_sums: Callable[[Array, Array, ArrayLike], Array] = _discounted_sums_in_turn
    light_unroll: int = 1
    network_unroll: int = 1


in_use = jax.make_user_context(Loops())
"""`with in_use(others):` changes the forms. `jit` traces anew for another value."""


def light_scan(step: Callable[..., PyTree], first: PyTree, rows: PyTree, reverse: bool = False) -> PyTree:
    """`jax.lax.scan` for a `step` of a few elementwise operations."""
    return jax.lax.scan(step, first, rows, reverse=reverse, unroll=in_use.value.light_unroll)


def network_scan(step: Callable[..., PyTree], first: PyTree, rows: PyTree) -> PyTree:
    """`jax.lax.scan` for a `step` that runs a network forwards."""
    return jax.lax.scan(step, first, rows, unroll=in_use.value.network_unroll)
