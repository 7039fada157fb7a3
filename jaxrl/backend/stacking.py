"""One computation for a list of equal things, such as a team's networks, so that a program does not grow with it."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import PyTree, trees
from jaxrl.backend import devices, forms
from jaxrl.distributions import split_branches

MOST_UNSTACKED_ON_A_CPU = 4  # Up to this many are traced one by one. That copies nothing, and each core can take one.


def map_alike(
    function: Callable[..., PyTree], kinds: Sequence[object], *columns: Sequence[PyTree], is_large: bool = False
) -> list[PyTree]:
    """`function(like, *row)` for each row of `columns`. Rows of equal kind and shapes are stacked and traced once.

    `like` is the index of a row of the same kind, with which `function` can look up what is not an array. If the
    function `is_large`, even two rows are stacked, since it would take long to compile twice.

    >>> names = ["sum", "max", "sum"]
    >>> results = map_alike(lambda like, x: getattr(x, names[like])(), names, list(np.arange(6).reshape(3, 2)))
    >>> [int(result) for result in results]
    [1, 3, 9]
    """
    rows = list(zip(*columns, strict=True))
    signatures = [(kind, _shapes(row)) for kind, row in zip(kinds, rows, strict=True)]
    groups: dict[int, list[int]] = {}
    for index, signature in enumerate(signatures):
        groups.setdefault(signatures.index(signature), []).append(index)
    results: dict[int, PyTree] = {}
    for like, members in groups.items():
        if len(members) == 1 or (_are_few(len(members)) and not is_large):
            results |= {index: function(index, *rows[index]) for index in members}
        else:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(rows[index] for index in members))
            mapped = forms.map_runs(functools.partial(function, like), *stacked)
            results |= zip(members, unstack(mapped), strict=True)
    return [results[index] for index in range(len(rows))]


def unstack(stacked: PyTree) -> list[PyTree]:
    """A pytree of arrays [N, ...] as N pytrees."""
    count = len(jax.tree.leaves(stacked)[0])
    if _are_few(count) or not devices.is_cpu():
        return [trees.take(stacked, index) for index in range(count)]
    return [_row(stacked, index) for index in _hidden_range(count)]


def split(joined: Array, widths: Sequence[int]) -> list[Array]:
    """`joined` [..., sum(widths)] as an array [..., width] for each of `widths`."""
    if _are_few(len(widths)) or len(set(widths)) > 1:
        return split_branches(joined, widths)
    return unstack(jnp.moveaxis(joined.reshape(*joined.shape[:-1], len(widths), widths[0]), -2, 0))


def _are_few(count: int) -> bool:
    return count <= (MOST_UNSTACKED_ON_A_CPU if devices.is_cpu() else 1)


def _shapes(tree: PyTree) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(kind.shape, kind.dtype) for kind in map(jax.typeof, leaves)]


def _hidden_range(count: int) -> tuple[Array, ...]:
    """0 … count − 1 out of a loop, so that XLA does not see constants.

    Its CPU compiler makes a kernel for each constant index, and one for all indices that are arguments.
    """
    return jax.lax.fori_loop(0, 2, lambda _, indices: indices[::-1], tuple(np.arange(count, dtype=np.int32)))


@jax.jit
def _row(stacked: PyTree, index: Array) -> PyTree:
    return jax.tree.map(
        lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False), stacked
    )
