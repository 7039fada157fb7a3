"""How much a device holds, and how much of a run or a sweep it should take."""

import contextlib
import math
import os
from pathlib import Path

import jax

from jaxrl._base import PyTree
from jaxrl.backend import devices

_CPU_GROUP_BYTES = 2**24  # Of the runs that one core takes at a time. More would fall out of the cache.
_CPU_REPLICA_BYTES = 2**28  # Of all the cores' copies of a state.


def size_in_bytes(tree: PyTree) -> int:
    """Of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def device_bytes() -> int:
    """How much one device can hold. CPU devices share the machine's memory, or what a container may use of it."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**62]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) // jax.local_device_count()


def group_bytes() -> int:
    """The room for those runs of a sweep that one device steps together."""
    return _CPU_GROUP_BYTES if devices.is_cpu() else device_bytes() // 2


def should_offload(bytes_per_device: float) -> bool:
    """Whether a sweep's states should wait in the host's memory between their turns."""
    return not devices.is_cpu() and bytes_per_device > device_bytes() / 4


def useful_devices(rows: int, policy_bytes: int, state_bytes: int) -> float:
    """The most devices that pay for one run, whose gradient steps have so many `rows`."""
    if not devices.is_cpu():
        return math.inf
    # A core needs enough rows to pay for an exchange of gradients, and room for a state of its own.
    least_rows = 1024 if policy_bytes < 200_000 else 128
    return max(min(rows // least_rows, _CPU_REPLICA_BYTES // state_bytes), 1)
