"""Hints that spread one run's work over devices. Without a mesh they do nothing.

The state is whole on every device and the program is the one that a single device runs, so statistics and gradients
are global by construction: XLA adds the communication.
"""

from typing import Any

import jax
from jax.sharding import PartitionSpec

ENVS = "envs"


def device_count() -> int:
    """How many devices share the work that is being traced."""
    return jax.sharding.get_abstract_mesh().shape.get(ENVS, 1)


def split(tree: Any, axis: int = 0) -> Any:
    """Give each device its share of `axis` of every leaf, where that axis divides."""
    count, spec = device_count(), PartitionSpec(*[None] * axis, ENVS)

    def constrain(leaf: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(leaf, spec) if leaf.size and leaf.shape[axis] % count == 0 else leaf

    return tree if count == 1 else jax.tree.map(constrain, tree)


def replicate(tree: Any) -> Any:
    """Give each device the whole of every leaf."""
    return tree if device_count() == 1 else jax.lax.with_sharding_constraint(tree, PartitionSpec())
