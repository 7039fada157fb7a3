"""Spreading one run's work over devices, and on a CPU over blocks that fit the cache.

The state is whole on every device, and only acting, passes over a rollout and gradients are shared out. So
statistics and minibatches are those of a single device by construction. A function that is shared out takes its
arrays in `whole`, since `shard_map` cannot index or differentiate one that it finds in a closure.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec

ENVS = "envs"
CPU_BLOCK_ROWS = 1024


def device_count() -> int:
    """How many devices share the work that is being traced."""
    return jax.sharding.get_abstract_mesh().shape.get(ENVS, 1)


def memory_bytes() -> int:
    """How much one device can hold. CPU devices share the machine's memory, or what a container may use of it."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**62]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // jax.local_device_count()


def split(tree: Any, axis: int = 0) -> Any:
    """Give each device its share of `axis` of every leaf, where that axis divides."""
    count, spec = device_count(), PartitionSpec(*[None] * axis, ENVS)

    def constrain(leaf: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(leaf, spec) if leaf.size and leaf.shape[axis] % count == 0 else leaf

    return tree if count == 1 else jax.tree.map(constrain, tree)


def replicate(tree: Any) -> Any:
    """Give each device the whole of every leaf."""
    return tree if device_count() == 1 else jax.lax.with_sharding_constraint(tree, PartitionSpec())


def map_steps(function: Callable[[Any, Any], Any], whole: Any, steps: Any) -> Any:
    """`function(whole, steps)` for a pytree `steps` [T, B, ...] and a function that treats each row alone.

    Each device takes its share of the envs, and on a CPU goes through them in blocks of time that fit the cache.
    """

    def in_blocks(whole: Any, steps: Any) -> Any:
        length, width = jax.tree.leaves(steps)[0].shape[:2]
        count = _block_count(length, width)
        if count == 1:
            return function(whole, steps)
        blocks = jax.lax.map(functools.partial(function, whole), jax.tree.map(lambda leaf: _cut(leaf, count), steps))
        return jax.tree.map(lambda leaf: leaf.reshape(length, *leaf.shape[2:]), blocks)

    if device_count() == 1 or jax.tree.leaves(steps)[0].shape[1] % device_count():
        return in_blocks(whole, steps)
    by_env = PartitionSpec(None, ENVS)
    shared_out = jax.shard_map(in_blocks, in_specs=(PartitionSpec(), by_env), out_specs=by_env, check_vma=False)
    return replicate(shared_out(whole, steps))


def sum_over_rows(function: Callable[[Any, Any], Any], whole: Any, rows: Any, steps_per_row: int = 1) -> Any:
    """`function(whole, rows)` for a pytree `rows` [n, ...] and a function whose float32 results are sums over them.

    Each device takes its share of the rows, on a CPU in blocks that fit the cache, and one exchange adds them up.
    """

    def in_blocks(whole: Any, rows: Any) -> Any:
        count = _block_count(len(jax.tree.leaves(rows)[0]), steps_per_row)
        if count == 1:
            return function(whole, rows)
        once, blocks = functools.partial(jax.jit(function), whole), jax.tree.map(lambda leaf: _cut(leaf, count), rows)
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(once, jax.tree.map(lambda leaf: leaf[0], blocks)))
        return jax.lax.scan(lambda total, block: (jax.tree.map(jnp.add, total, once(block)), None), zero, blocks)[0]

    def on_one_device(whole: Any, rows: Any) -> Any:
        flat, unflatten = ravel_pytree(in_blocks(whole, rows))
        return unflatten(jax.lax.psum(flat, ENVS))

    if device_count() == 1 or len(jax.tree.leaves(rows)[0]) % device_count():
        return in_blocks(whole, rows)
    specs = PartitionSpec(), PartitionSpec(ENVS)
    # Unchecked, a gradient is that of the device's own rows, and the sum above is the only one.
    return jax.shard_map(on_one_device, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)(whole, rows)


def _block_count(length: int, rows_each: int) -> int:
    """The most equal blocks into which `length` divides while each has at least half of `CPU_BLOCK_ROWS`."""
    if jax.default_backend() != "cpu" or length * rows_each <= CPU_BLOCK_ROWS:
        return 1
    most = min(length, 2 * length * rows_each // CPU_BLOCK_ROWS)
    return max(count for count in range(1, most + 1) if length % count == 0)


def _cut(leaf: jax.Array, count: int) -> jax.Array:
    return leaf.reshape(count, len(leaf) // count, *leaf.shape[1:])
