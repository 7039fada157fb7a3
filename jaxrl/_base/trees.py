"""Small operations on pytrees."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base.types import PyTree


def map_instances(function: Callable[[Any], PyTree], tree: PyTree, kind: Any) -> PyTree:
    """`tree` with `function(node)` in place of each node that is an instance of `kind`."""
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, kind) else node, tree, is_leaf=lambda x: isinstance(x, kind)
    )


def instances(tree: PyTree, kind: Any) -> list[Any]:
    """The nodes of `tree` that are instances of `kind`."""
    return [node for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind)) if isinstance(node, kind)]


def take(tree: PyTree, index: Any) -> PyTree:
    """`leaf[index]` for each leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def select_rows(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    """Take rows from `chosen` where `condition` holds, and else from `other`. It indexes the leading axes."""

    def select(yes: Array, no: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, no.ndim)), yes, no)

    return jax.tree.map(select, chosen, other)


def zero_rows(condition: Array, tree: PyTree) -> PyTree:
    """`tree` with zeros in the rows where `condition` holds."""
    return select_rows(condition, jax.tree.map(jnp.zeros_like, tree), tree)
