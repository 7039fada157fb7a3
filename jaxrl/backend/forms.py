"""Which form of a computation suits the device. All forms give the same result, to rounding."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.sharding import PartitionSpec

from jaxrl._base import Observation, PyTree, loops, trees
from jaxrl.backend import accelerator, cpu, devices, memory, sharding
from jaxrl.networks import operations

PRECISIONS = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}
"""How matrix products are computed. Weights, sums and everything else stay float32."""

_FILLED_SHARE = 1 / 16


@contextlib.contextmanager
def for_training(precision: str) -> Iterator[None]:
    """A context in which networks and loops use this device's fastest forms, and products have this `precision`."""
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


def skips_rows() -> bool:
    """Whether `fill_rows` saves the work for the rows that are not needed."""
    return devices.is_cpu()


def fill_rows(
    function: Callable[[PyTree, PyTree], PyTree], whole: PyTree, rows: PyTree, needed: Array, others: PyTree
) -> PyTree:
    """`function(whole, rows)` where it is `needed` [B], and else `others` [B, ...]. It must treat each row alone.

    A CPU computes a few of the needed rows at a time. An accelerator computes all rows, so that no host waits.
    """
    if not skips_rows():
        return trees.select_rows(needed, function(whole, rows), others)

    def on_one_device(whole: PyTree, rows: PyTree, needed: Array, others: PyTree) -> PyTree:
        def fill(carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            (chosen,) = jnp.nonzero(carry[1], size=math.ceil(len(needed) * _FILLED_SHARE), fill_value=len(needed))
            found = function(whole, trees.take(rows, jnp.minimum(chosen, len(needed) - 1))), False
            return jax.tree.map(lambda old, new: old.at[chosen].set(new, mode="drop"), carry, found)

        return jax.lax.while_loop(lambda carry: carry[1].any(), fill, (others, needed))[0]

    if sharding.device_count() == 1 or len(needed) % sharding.device_count():
        return on_one_device(whole, rows, needed, others)
    by_env = PartitionSpec(sharding.ENVS)
    shared_out = sharding.shard_map(on_one_device, (PartitionSpec(), by_env, by_env, by_env), by_env)
    return shared_out(whole, rows, needed, others)


def map_sequences(function: Callable[[PyTree, PyTree], PyTree], steps: PyTree, starts: PyTree = None) -> PyTree:
    """`function(steps, starts)` [L, n, ...] for n sequences `steps` [L, n, ...] that begin at `starts` [n, ...].

    The function must treat each sequence alone. Large frames are taken in blocks, and a gradient computes each block
    again, so that they are never all there as floats.
    """
    leaves = jax.tree.leaves(steps)
    size = sum(leaf.size for leaf in leaves)
    # Computing twice takes time, so this starts later than the blocks of `sharding`, and never cuts one of those.
    if size <= 2 * memory.block_size() or (count := memory.fewest_blocks(leaves[0].shape[1], size)) == 1:
        return function(steps, starts)

    def block(tree: PyTree, axis: int, index: Array) -> PyTree:
        """Every `count`-th sequence, so that each device keeps its share."""

        def take(leaf: Array) -> Array:
            cut = leaf.reshape(*leaf.shape[:axis], leaf.shape[axis] // count, count, *leaf.shape[axis + 1 :])
            return jax.lax.dynamic_index_in_dim(cut, index, axis + 1, keepdims=False)

        return jax.tree.map(take, tree)

    one = jax.checkpoint(lambda index: function(block(steps, 1, index), block(starts, 0, index)), prevent_cse=False)
    blocks = jax.lax.map(one, jnp.arange(count))
    return jax.tree.map(lambda leaf: jax.lax.collapse(jnp.moveaxis(leaf, 0, 2), 1, 3), blocks)


def map_rows(function: Callable[[PyTree], PyTree], steps: PyTree) -> PyTree:
    """`map_sequences` for a `function` of `steps` [L, n, ...] that treats each step alone.

    One long column, as a Unity game gives, can then be taken in blocks too.
    """
    if jax.tree.leaves(steps)[0].shape[1] > 1:
        return map_sequences(lambda block, _: function(block), steps)
    turned = functools.partial(jax.tree.map, lambda leaf: jnp.swapaxes(leaf, 0, 1))
    return turned(map_sequences(lambda block, _: function(block), turned(steps)))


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
