"""How much a device holds, and how much of a run or a sweep it should take."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from jaxrl._base import PyTree
from jaxrl.backend import devices

_CPU_GROUP_BYTES = 2**24  # The memory of the runs that one core steps at a time. More would not fit in its cache.
_CPU_REPLICA_BYTES = 2**28  # The memory of all the cores' copies of a state together.
_CPU_BLOCK_SIZE, _ACCELERATOR_BLOCK_SIZE = 2**22, 2**26  # About 150 and 2,400 frames of 84 × 84 × 4.
_ALIGNMENT = 64
_WAY_OUT = "lower num_envs, rollout_length, buffer_size, the network's widths or the number of seeds"


class OutOfMemoryError(jax.errors.JaxRuntimeError, MemoryError):
    """A device's memory has run out."""


def size_in_bytes(tree: PyTree) -> int:
    """The size of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty` at an address where JAX on a CPU reads it in place."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def block_size() -> int:
    """The most input numbers that a network processes at a time. Its activations take many times their memory."""
    return _CPU_BLOCK_SIZE if devices.is_cpu() else _ACCELERATOR_BLOCK_SIZE


def fewest_blocks(length: int, size: int, least: int = 1) -> int:
    """The fewest equal blocks, at least `least`, that cut `size` numbers along an axis of `length` to `block_size`."""
    least = max(least, min(math.ceil(size / block_size()), length))
    return next(count for count in range(least, length + 1) if length % count == 0)


def device_bytes() -> int:
    """How much one device can hold. CPU devices share the host's memory."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return host_bytes() // jax.local_device_count()


def host_bytes() -> int:
    """The machine's memory, or what a container may use of it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**62]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def room_for_runs(count: int) -> int:
    """The bytes that the states of `count` runs can take together, if each fits a device.

    The runs of a sweep that do not fit an accelerator at once wait for their turn in the host's memory.
    """
    on_devices = device_bytes() * min(count, jax.device_count())
    return on_devices if devices.is_cpu() else min(max(on_devices, host_bytes()), count * device_bytes())


def check_program(program: jax.stages.Compiled, count: int = 1) -> None:
    """Refuse a `program` for `count` devices of this process, if XLA has laid out more memory than there is."""
    if (sizes := program.memory_analysis()) is None:
        return
    needed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    needed, room = needed + sizes.temp_size_in_bytes, host_bytes() // count if devices.is_cpu() else device_bytes()
    if needed > room:
        raise OutOfMemoryError(
            f"An update needs {needed / 1e9:,.1f} GB on each device, and there are {room / 1e9:,.1f} GB; {_WAY_OUT}."
        )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Turn XLA's report that a device has run out of memory, which fills a page, into one line."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemoryError(
            f"The device has run out of memory ({str(error).splitlines()[0][:160].rstrip('.')}); {_WAY_OUT}, "
            "or end other programs on it."
        ) from error


def group_bytes() -> int:
    """The room for those runs of a sweep that one device steps together."""
    return _CPU_GROUP_BYTES if devices.is_cpu() else device_bytes() // 2


def should_offload(bytes_per_device: float) -> bool:
    """Whether a sweep's states should wait in the host's memory between their turns."""
    return not devices.is_cpu() and bytes_per_device > device_bytes() / 4


def useful_devices(rows: int, policy_bytes: int, state_bytes: int) -> float:
    """The most devices that speed up one run whose gradient steps have this many `rows`."""
    if not devices.is_cpu():
        return math.inf
    # A core needs enough rows to pay for an exchange of gradients, and room for a state of its own.
    by_rows = math.ceil(rows / 1024) if policy_bytes < 200_000 else rows // 128
    return max(min(by_rows, _CPU_REPLICA_BYTES // state_bytes), 1)
