"""Spreading one run's work over devices, and on a CPU over blocks that fit the cache.

The state is whole on every device, and only acting, passes over a rollout and gradients are shared out. So
statistics and minibatches are those of a single device by construction. A function that is shared out takes its
arrays in `whole`, since `shard_map` cannot index or differentiate one that it finds in a closure.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec

from jaxrl._base import PyTree, trees
from jaxrl.backend import devices, memory

ENVS = "envs"
CPU_BLOCK_ROWS = 1024


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Empty:
    shape: tuple[int, ...]
    dtype: np.dtype


def shard_map(
    function: Callable[..., PyTree], specs: tuple[PartitionSpec, ...], out_spec: PartitionSpec, mesh: Mesh | None = None
) -> Callable[..., PyTree]:
    """`jax.shard_map` over a mesh of one axis. Arrays of size zero pass it as shapes, since they crash jax 0.11.2.

    It is unchecked, so a gradient is that of the device's own rows until `function` sums it.
    """
    count = device_count() if mesh is None else mesh.size

    def on_one_device(*arguments: PyTree) -> PyTree:
        shares = (_with_empty_arrays(tree, spec, 1 / count) for tree, spec in zip(arguments, specs, strict=True))
        return _without_empty_arrays(function(*shares))

    mapped = jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=out_spec, check_vma=False)
    return lambda *arguments: _with_empty_arrays(mapped(*_without_empty_arrays(arguments)), out_spec, count)


def _without_empty_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if jnp.size(leaf) else _Empty(leaf.shape, leaf.dtype), tree)


def _with_empty_arrays(tree: PyTree, spec: PartitionSpec, factor: float) -> PyTree:
    """The axis that `spec` shares out, which is its last, becomes `factor` times as long."""

    def restore(node: _Empty) -> jax.Array:
        shape = [round(size * factor) if axis == len(spec) - 1 else size for axis, size in enumerate(node.shape)]
        return jnp.zeros(shape, node.dtype)

    return trees.map_instances(restore, tree, _Empty)


def device_count() -> int:
    """How many devices share the work that is being traced."""
    return jax.sharding.get_abstract_mesh().shape.get(ENVS, 1)


def split(tree: PyTree, axis: int = 0) -> PyTree:
    """Give each device its share of `axis` of every leaf, where that axis divides."""
    count, spec = device_count(), PartitionSpec(*[None] * axis, ENVS)

    def constrain(leaf: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(leaf, spec) if leaf.size and leaf.shape[axis] % count == 0 else leaf

    return tree if count == 1 else jax.tree.map(constrain, tree)


def replicate(tree: PyTree) -> PyTree:
    """Give each device the whole of every leaf."""
    return tree if device_count() == 1 else jax.lax.with_sharding_constraint(tree, PartitionSpec())


def map_steps(function: Callable[[PyTree, PyTree], PyTree], whole: PyTree, steps: PyTree) -> PyTree:
    """`function(whole, steps)` for a pytree `steps` [T, B, ...] and a function that treats each row alone.

    Each device takes its share of the envs, and on a CPU goes through them in blocks of time that fit the cache.
    Large frames are taken in blocks on any device.
    """

    def in_blocks(whole: PyTree, steps: PyTree) -> PyTree:
        length, width = jax.tree.leaves(steps)[0].shape[:2]
        count = _block_count(length, width, sum(leaf.size for leaf in jax.tree.leaves(steps)))
        if count == 1:
            return function(whole, steps)
        blocks = jax.lax.map(functools.partial(function, whole), jax.tree.map(lambda leaf: _cut(leaf, count), steps))
        return jax.tree.map(lambda leaf: leaf.reshape(length, *leaf.shape[2:]), blocks)

    if device_count() == 1 or jax.tree.leaves(steps)[0].shape[1] % device_count():
        return in_blocks(whole, steps)
    by_env = PartitionSpec(None, ENVS)
    shared_out = shard_map(in_blocks, (PartitionSpec(), by_env), by_env)
    return replicate(shared_out(whole, steps))


def sum_over_rows(
    function: Callable[[PyTree, PyTree], PyTree], whole: PyTree, rows: PyTree, steps_per_row: int = 1, row_size: int = 0
) -> PyTree:
    """`function(whole, rows)` for a pytree `rows` [n, ...] and a function whose float32 results are sums over them.

    Each device takes its share of the rows, on a CPU in blocks that fit the cache, and one exchange adds them up.
    If the `row_size` numbers that a network takes in for each row are many, any device takes them in blocks.
    """

    def in_blocks(whole: PyTree, rows: PyTree) -> PyTree:
        length = len(jax.tree.leaves(rows)[0])
        count = _block_count(length, steps_per_row, length * row_size)
        if count == 1:
            return function(whole, rows)
        once, blocks = functools.partial(jax.jit(function), whole), jax.tree.map(lambda leaf: _cut(leaf, count), rows)
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(once, jax.tree.map(lambda leaf: leaf[0], blocks)))
        return jax.lax.scan(lambda total, block: (jax.tree.map(jnp.add, total, once(block)), None), zero, blocks)[0]

    def on_one_device(whole: PyTree, rows: PyTree) -> PyTree:
        flat, unflatten = ravel_pytree(in_blocks(whole, rows))
        return unflatten(jax.lax.psum(flat, ENVS))

    if device_count() == 1 or len(jax.tree.leaves(rows)[0]) % device_count():
        return in_blocks(whole, rows)
    specs = PartitionSpec(), PartitionSpec(ENVS)
    return shard_map(on_one_device, specs, PartitionSpec())(whole, rows)


def _block_count(length: int, rows_each: int, size: int) -> int:
    """The most equal blocks into which `length` divides while each has at least half of `CPU_BLOCK_ROWS`.

    There are more if the `size` numbers of all rows would otherwise take too much memory.
    """
    if not devices.is_cpu() or length * rows_each <= CPU_BLOCK_ROWS:
        return memory.fewest_blocks(length, size)
    most = min(length, 2 * length * rows_each // CPU_BLOCK_ROWS)
    return memory.fewest_blocks(length, size, max(count for count in range(1, most + 1) if length % count == 0))


def _cut(leaf: jax.Array, count: int) -> jax.Array:
    return leaf.reshape(count, len(leaf) // count, *leaf.shape[1:])
