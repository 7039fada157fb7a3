"""Between the values of single host envs and NumPy batches. The usual space, a single array, takes short cuts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.spaces import Leaf, Space, encoding


def converter(space: Space, dtype_of: Callable[[Leaf], Any]) -> Callable[[Any], Any]:
    """A function that copies a batch of `space` into new arrays, since an env may reuse its own."""
    if isinstance(space, Leaf):
        dtype = np.dtype(dtype_of(space))
        return lambda batch: np.array(batch, dtype)
    return lambda batch: spaces.map_leaves(lambda leaf, array: np.array(array, dtype_of(leaf)), space, batch)


def stacker(space: Space) -> Callable[[Sequence[Any]], Any]:
    """A function from B observations to one batch [B, ...], in the dtypes that JAX holds."""
    convert = converter(space, encoding.device_dtype)
    if isinstance(space, Leaf):
        return convert
    return lambda rows: convert(spaces.join(space, zip(*(spaces.split(space, row) for row in rows), strict=True)))


def unstacker(space: Space) -> Callable[[Any], Sequence[Any]]:
    """A function from a batch [B, ...] to B actions, each in the form that `space` contains."""
    if isinstance(space, spaces.Discrete) and not space.shape:
        return lambda batch: batch.tolist()
    if isinstance(space, Leaf):
        convert = converter(space, lambda leaf: leaf.dtype)
        if space.shape:
            return lambda batch: list(convert(batch))
        return lambda batch: [np.array(row) for row in convert(batch)]  # A Box of no axes must stay an array.
    columns = [unstacker(leaf) for leaf in spaces.leaves(space)]

    def unstack(batch: Any) -> list[Any]:
        parts = (rows(array) for rows, array in zip(columns, spaces.split(space, batch), strict=True))
        return [spaces.join(space, row) for row in zip(*parts, strict=True)]

    return unstack
