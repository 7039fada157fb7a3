"""Between the values of single host envs and NumPy batches. The usual space, a single array, takes short cuts."""

import copy
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxrl import spaces
from jaxrl._base import Action, Observation, PyTree
from jaxrl.envs.host import values
from jaxrl.spaces import Leaf, Space


def snapshot(obs: Observation) -> Observation:
    """A copy of one env's `obs`. The env, or another instance of it, may write into the same arrays next."""
    if isinstance(obs, np.ndarray):
        return obs.copy()
    if isinstance(obs, (int, float, np.generic)):
        return obs
    if isinstance(obs, Mapping):
        return {key: snapshot(part) for key, part in obs.items()}
    if isinstance(obs, tuple | list):
        return [snapshot(part) for part in obs]
    return copy.deepcopy(obs)


def converter(space: Space, count: int, owner: str) -> Callable[[PyTree], Observation]:
    """A function that checks a batch [count, ...] of `owner`'s observations, and copies it in the dtypes of JAX."""
    checks = [
        values.ObservedPart(leaf, count, owner, path)
        for path, leaf in zip(spaces.paths(space), spaces.leaves(space), strict=True)
    ]
    if isinstance(space, Leaf):
        return checks[0].convert
    return lambda batch: spaces.join(
        space, [part.convert(array) for part, array in zip(checks, spaces.split(space, batch), strict=True)]
    )


def stacker(space: Space, count: int, owner: str) -> Callable[[Sequence[Observation]], Observation]:
    """`converter` for a list of `count` observations."""
    convert = converter(space, count, owner)
    if isinstance(space, Leaf):
        return convert
    return lambda rows: convert(spaces.join(space, zip(*(spaces.split(space, row) for row in rows), strict=True)))


def in_own_dtypes(space: Space) -> Callable[[Action], Action]:
    """A function that copies a batch of actions into the dtypes of `space`."""
    if isinstance(space, Leaf):
        dtype = np.dtype(space.dtype)
        return lambda batch: np.array(batch, dtype)
    return lambda batch: spaces.map_leaves(lambda leaf, array: np.array(array, leaf.dtype), space, batch)


def unstacker(space: Space) -> Callable[[Action], Sequence[Action]]:
    """A function from a batch [B, ...] to B actions, each in the form that `space` contains."""
    if isinstance(space, spaces.Discrete) and not space.shape:
        return lambda batch: batch.tolist()
    if isinstance(space, Leaf):
        convert = in_own_dtypes(space)
        if space.shape:
            return lambda batch: list(convert(batch))
        return lambda batch: [np.array(row) for row in convert(batch)]  # A Box of no axes must stay an array.
    columns = [unstacker(leaf) for leaf in spaces.leaves(space)]

    def unstack(batch: Action) -> list[Action]:
        parts = (rows(array) for rows, array in zip(columns, spaces.split(space, batch), strict=True))
        return [spaces.join(space, row) for row in zip(*parts, strict=True)]

    return unstack
