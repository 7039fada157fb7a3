"""Between the values of single host envs and NumPy batches. The usual space, a single array, takes short cuts."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from jaxrl import spaces
from jaxrl._base import Action, Observation, PyTree
from jaxrl.spaces import Leaf, Space, encoding


def converter(space: Space, dtype_of: Callable[[Leaf], DTypeLike]) -> Callable[[PyTree], PyTree]:
    """A function that copies a batch of `space` into new arrays, since an env may reuse its own."""
    if isinstance(space, Leaf):
        dtype = np.dtype(dtype_of(space))
        return lambda batch: np.array(batch, dtype)
    return lambda batch: spaces.map_leaves(lambda leaf, array: np.array(array, dtype_of(leaf)), space, batch)


def stacker(space: Space) -> Callable[[Sequence[Observation]], Observation]:
    """A function from B observations to one batch [B, ...], in the dtypes that JAX holds."""
    convert = converter(space, encoding.device_dtype)
    if isinstance(space, Leaf):
        return convert
    return lambda rows: convert(spaces.join(space, zip(*(spaces.split(space, row) for row in rows), strict=True)))


def unstacker(space: Space) -> Callable[[Action], Sequence[Action]]:
    """A function from a batch [B, ...] to B actions, each in the form that `space` contains."""
    if isinstance(space, spaces.Discrete) and not space.shape:
        return lambda batch: batch.tolist()
    if isinstance(space, Leaf):
        convert = converter(space, lambda leaf: leaf.dtype)
        if space.shape:
            return lambda batch: list(convert(batch))
        return lambda batch: [np.array(row) for row in convert(batch)]  # A Box of no axes must stay an array.
    columns = [unstacker(leaf) for leaf in spaces.leaves(space)]

    def unstack(batch: Action) -> list[Action]:
        parts = (rows(array) for rows, array in zip(columns, spaces.split(space, batch), strict=True))
        return [spaces.join(space, row) for row in zip(*parts, strict=True)]

    return unstack
