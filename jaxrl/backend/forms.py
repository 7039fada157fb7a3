"""Which form of a computation suits the device. All forms give the same result, to rounding."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from jaxrl._base import Observation, PyTree, loops
from jaxrl.backend import accelerator, cpu, devices, sharding
from jaxrl.networks import operations

PRECISIONS = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}
"""How matrix products are computed. Weights, sums and everything else stay float32."""


@contextlib.contextmanager
def for_training(precision: str) -> Iterator[None]:
    """In the block, networks and loops take this device's fastest forms, and products have one of the `PRECISIONS`."""
    chosen = operations.in_use(cpu.OPERATIONS) if devices.is_cpu() else loops.in_use(accelerator.LOOPS)
    with jax.default_matmul_precision(PRECISIONS[precision]), chosen:
        yield


def unless(skip: Array, function: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`function()`, or `otherwise` if `skip` holds. An accelerator computes it in any case, so that no host waits."""
    if devices.is_cpu():
        return jax.lax.cond(skip, lambda: otherwise, function)
    return accelerator.select(skip, otherwise, function())


def repeat(count: Array, usual: int, most: int, body: Callable[[Array, PyTree], PyTree], first: PyTree) -> PyTree:
    """`jax.lax.fori_loop` from 0 to a `count` that is at most `most`, and seldom less than `usual`."""
    if devices.is_cpu():
        return jax.lax.fori_loop(0, count, body, first)
    return accelerator.repeat(count, usual, most, body, first)


def loops_over_updates() -> bool:
    """Whether one call runs a chunk of updates. An accelerator gets a call for each, without any waiting."""
    return devices.is_cpu()


def safe_under_vmap(initialize: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """On a CPU, `vmap` then initialises run by run: the batched QR factorisation of orthogonal weights can hang."""
    return sequential_vmap(initialize) if devices.is_cpu() else initialize


def map_runs(function: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    """`vmap` for an update. A CPU multiplies one run's matrices faster than a batch of them, so it loops."""
    return jax.lax.map(lambda run: function(*run), stacked) if devices.is_cpu() else jax.vmap(function)(*stacked)


def map_transitions(
    function: Callable[[PyTree, Observation], Array],
    whole: PyTree,
    obs: Observation,
    next_obs: Observation,
    needed: Array,
) -> tuple[Array, Array]:
    """`function(whole, x)` [T, B, K] at `obs` and at `next_obs` [T, B, ...], for a function that treats each row alone.

    The second result is right where it is `needed` [T, B], and finite elsewhere. A next observation is usually the
    observation of the next step, so a CPU reuses that result. An accelerator would lose more by the extra loop.
    """
    if not devices.is_cpu():
        return sharding.map_steps(lambda whole, pair: tuple(function(whole, x) for x in pair), whole, (obs, next_obs))
    now = sharding.map_steps(function, whole, obs)
    return now, _at_next_observations(functools.partial(function, whole), now, obs, next_obs, needed)


def _at_next_observations(
    function: Callable[[Observation], Array], now: Array, obs: Observation, next_obs: Observation, needed: Array
) -> Array:
    """`now` shifted by one step. Where `next_obs` is not the next step's `obs`, `function` fills in B at a time."""
    (length, width), pending = needed.shape, jnp.zeros_like(needed[:-1])
    for leaf, next_leaf in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True):
        pending |= (leaf[1:] != next_leaf[:-1]).any(range(2, leaf.ndim))
    pending = needed & jnp.concatenate([pending, jnp.ones((1, width), bool)])

    def fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        results, pending = carry
        time = pending.argmax(0)
        found = function(jax.tree.map(lambda leaf: leaf[time, jnp.arange(width)], next_obs))
        chosen = pending & (jnp.arange(length)[:, None] == time[None])
        return jnp.where(chosen[..., None], found[None], results), pending & ~chosen

    return jax.lax.while_loop(lambda carry: carry[1].any(), fill, (jnp.roll(now, -1, 0), pending))[0]
