"""Which devices and processes take part in training."""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl._base import PyTree, UsageError, checks


def use_all_cores(count: int | None = None) -> None:
    """Make each CPU core a JAX device, which is faster for training than XLA's own threads.

    Call it before anything else that uses JAX. It has no effect on GPUs and TPUs.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = checks.count("count", (cores or 1) if count is None else count)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        if jax.local_device_count("cpu") != count:
            raise UsageError("JAX has already started; call use_all_cores() first, after a restart.") from error


def is_cpu() -> bool:
    """The one place that asks which device this is. Only this package calls it."""
    return jax.default_backend() == "cpu"


def named(name: str | None) -> jax.Device | None:
    """The device that PyTorch calls `name`, such as "cpu" or "cuda:1". None is the default one."""
    if name is None:
        return None
    kind, _, index = name.lower().partition(":")
    try:
        return jax.local_devices(backend=kind)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        raise UsageError(f"JAX has no device {name!r} here; leave the device out to use {jax.devices()[0]}.") from None


def mesh(count: int, axis: str) -> Mesh:
    return Mesh(np.array(jax.devices()[:count]), (axis,))


def place(tree: PyTree, on: Mesh, spec: PartitionSpec) -> PyTree:
    """Put `tree`, which every process holds whole, on the devices.

    The result takes over the buffers of large JAX arrays, so that a replay buffer is never there twice.
    """
    sharding = NamedSharding(on, spec)
    if jax.process_count() > 1:
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(np.shape(leaf), sharding, lambda index: np.array(leaf[index])),
            tree,
        )
    tree = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else np.array(leaf), tree)
    return jax.device_put(tree, sharding, may_alias=jax.tree.map(lambda leaf: leaf.nbytes > 2**20, tree))


def fetch(tree: PyTree, copy: bool = True) -> PyTree:
    """`tree` as whole NumPy arrays. Without `copy` they may be views, which keep the originals from being donated."""

    def get(leaf: PyTree) -> PyTree:
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return multihost_utils.process_allgather(leaf, tiled=True)
        return np.array(leaf) if copy else np.asarray(leaf)

    return jax.tree.map(get, tree)


def is_writer() -> bool:
    """One process alone writes the run folder and shows progress."""
    return jax.process_index() == 0


def agree(*values: int) -> list[int]:
    """The maximum of each value over all processes, so that they take the same steps despite their own clocks."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()
