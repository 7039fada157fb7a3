"""Converting JAX's pytrees to the containers that PyTorch has: tuples, lists, dicts and None."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxrl._base import PyTree

from .program import Path


def numbered(tree: PyTree) -> PyTree:
    """Replace each leaf with its index, as in {"a": 0, "b": (1, 2)}.

    Named tuples become tuples, and other classes dicts.
    """
    positions = itertools.count()

    def convert(part: PyTree) -> PyTree:
        if (children := _children(part)) is None:
            return next(positions)
        if isinstance(part, tuple | list):
            return (list if isinstance(part, list) else tuple)(convert(child) for _, child in children)
        return None if part is None else {key: convert(child) for key, child in children}

    return convert(tree)


def filled(tree: PyTree, leaves: Sequence[Any]) -> PyTree:
    """Replace each index in a `numbered` tree with that entry of `leaves`."""
    if isinstance(tree, dict):
        return {key: filled(part, leaves) for key, part in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(filled(part, leaves) for part in tree)
    return None if tree is None else leaves[tree]


def items(tree: PyTree) -> list[tuple[Any, PyTree]]:
    """Return the (key, part) pairs of a dict, or the (index, part) pairs of a tuple or a list."""
    return list(tree.items() if isinstance(tree, dict) else enumerate(tree))


def leaves_like(tree: PyTree, value: PyTree) -> list[Any]:
    """List the leaves of `value`, which has the structure of the `numbered` `tree`."""
    if isinstance(tree, int):
        return [value]
    return [leaf for key, part in items(tree or ()) for leaf in leaves_like(part, value[key])]


def paths(tree: PyTree) -> Iterator[Path]:
    """Yield the path of each leaf. The path of an NNX variable ends at the variable, without `value`."""
    if (children := _children(tree)) is None:
        yield ()
        return
    is_variable = any(kind.__module__ == "flax.nnx.variablelib" for kind in type(tree).__mro__)
    for key, child in children:
        yield from (path if is_variable else (str(key), *path) for path in paths(child))


def _children(tree: PyTree) -> list[tuple[int | str, PyTree]] | None:
    """Return the (key, child) pairs of a pytree node, or None for a leaf."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda part: part is not tree)
    if children and not children[0][0]:
        return None
    keys = [getattr(path[0], "key", getattr(path[0], "idx", None)) for path, _ in children]
    if not all(type(key) is int for key in keys):
        keys = [jax.tree_util.keystr(path, simple=True) for path, _ in children]
    return [(key, child) for key, (_, child) in zip(keys, children, strict=True)]  # type: ignore[misc]
