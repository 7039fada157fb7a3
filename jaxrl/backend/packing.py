"""Many narrow arrays as one, so that a loop writes them with one kernel instead of one each."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import PyTree

_MOST_COLUMNS = 16  # Wider leaves are not packed. They are worth a kernel of their own, which saves two copies.


class Packed(struct.PyTreeNode):
    """A pytree of arrays [B, ...]. Leading axes that a `scan` adds are kept by `unpack`.

    Attributes:
        words: uint32 [..., W], the bits of the narrow leaves side by side.
        wide: the other leaves, with None in place of each narrow one.
        layout: the pytree's structure, and each leaf's shape and dtype.
    """

    words: Array
    wide: list[Array | None]
    layout: tuple[PyTree, tuple[PyTree, ...]] = struct.field(pytree_node=False)

    def unpack(self) -> PyTree:
        (structure, kinds), leaves, start = self.layout, list(self.wide), 0
        for index, (shape, dtype) in enumerate(kinds):
            if leaves[index] is None:
                end = start + math.prod(shape[1:])
                words, start = self.words[..., start:end].reshape(*self.words.shape[:-2], *shape), end
                leaves[index] = words != 0 if dtype == jnp.bool_ else jax.lax.bitcast_convert_type(words, dtype)
        return structure.unflatten(leaves)


def pack(tree: PyTree) -> Packed:
    """`tree`, whose leaves are [B, ...]. At least one must be narrow."""
    leaves, structure = jax.tree.flatten(tree)
    columns = [
        (leaf.astype(jnp.uint32) if leaf.dtype == jnp.bool_ else leaf.view(jnp.uint32)).reshape(len(leaf), -1)
        for leaf in filter(_is_narrow, leaves)
    ]
    layout = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    return Packed(jnp.concatenate(columns, axis=1), [None if _is_narrow(leaf) else leaf for leaf in leaves], layout)


def _is_narrow(leaf: Array) -> bool:
    return 0 < math.prod(leaf.shape[1:]) <= _MOST_COLUMNS and (leaf.dtype == jnp.bool_ or leaf.dtype.itemsize == 4)
