"""Between an env's values and a network's: observations into features, and samples into actions."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, AnyArray, Observation, PyTree, UsageError
from jaxrl.distributions import Branches, Sample
from jaxrl.spaces import Box, Leaf, Space

Features = tuple[Array, ...]
"""One float32 array for each leaf of an observation space: a vector [..., D] or an image [..., H, W, C]."""

ActionRange = float | str | None
"""The half-width of the outputs that are stretched over the action bounds, or `FIT`. None stretches nothing."""

FIT = "fit"
FITTED_RANGE = 2.0
"""With a range of 1, a third of a new policy's noise is clipped, and a best action near a bound stays overshot."""

_FLOAT32 = np.dtype(np.float32)


def device_dtype(leaf: Leaf) -> np.dtype:
    """The dtype in which JAX holds values of `leaf`: never wider than 32 bits."""
    dtype = np.dtype(leaf.dtype)
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize == 8 else dtype


def observed_dtype(leaf: Leaf) -> np.dtype:
    """`device_dtype` for an observation. Whole numbers that may not fit it are float32, as the network sees them."""
    dtype = device_dtype(leaf)
    if isinstance(leaf, Box) and dtype.kind in "iu" and dtype != leaf.dtype:
        return dtype if np.iinfo(dtype).min <= min(leaf.low) <= max(leaf.high) <= np.iinfo(dtype).max else _FLOAT32
    return dtype


def without_wide_integers(space: Space, obs: Observation) -> Observation:
    """`obs` with NumPy's 64-bit whole numbers in a Box as float32. On their way into `jit` they would wrap around."""

    def narrow(leaf: Leaf, array: AnyArray) -> AnyArray:
        is_wide = isinstance(array, np.ndarray) and array.dtype in (np.int64, np.uint64)
        return (
            array.astype(_FLOAT32) if is_wide and isinstance(leaf, Box) and observed_dtype(leaf).kind == "f" else array
        )

    return spaces.map_leaves(narrow, space, obs)


def zeros(space: Space, batch: tuple[int, ...] = (), dtype_of: Callable[[Leaf], np.dtype] = device_dtype) -> PyTree:
    """A value [*batch, ...] of `space` as JAX holds it, all zeros."""
    return spaces.join(space, [jnp.zeros(batch + leaf.shape, dtype_of(leaf)) for leaf in spaces.leaves(space)])


def batch_shape(space: Space, value: PyTree, name: str = "obs") -> tuple[int, ...]:
    """The axes that `value` has in front of the space's own. Any other mismatch is an error."""
    found = set()
    for leaf, array in zip(spaces.leaves(space), spaces.split(space, value), strict=True):
        shape = np.shape(array)
        rank = len(shape) - len(leaf.shape)
        if rank < 0 or shape[rank:] != leaf.shape:
            raise UsageError(f"{name} has shape {shape}, but the space needs {('batch', *leaf.shape)}.")
        found.add(shape[:rank])
    if len(found) > 1:
        raise UsageError(f"The parts of {name} have different batch shapes: {sorted(found)}.")
    return found.pop()


def feature_shape(leaf: Leaf) -> tuple[int, ...]:
    """The shape of one row of a leaf's features."""
    if isinstance(leaf, Box):
        return leaf.image_shape if leaf.is_image else (leaf.size,)
    return (leaf.size if leaf.binary else sum(leaf.sizes),)


def encode_observation(space: Space, obs: Observation) -> Features:
    """Features of `obs` [..., *shape]: pixels are divided by 255, choices become one-hot, all but images are flat."""
    batch = batch_shape(space, obs)

    def encode(leaf: Leaf, array: AnyArray) -> Array:
        if not isinstance(leaf, Box) and not leaf.binary:
            return one_hot(_indices(leaf, array, batch), leaf.sizes)
        values = jnp.asarray(array, jnp.float32)
        if isinstance(leaf, Box) and leaf.is_image:
            values = values.transpose(*range(len(batch)), *(len(batch) + axis for axis in leaf.image_order))
        values = values.reshape(batch + feature_shape(leaf))
        return values / 255.0 if isinstance(leaf, Box) and leaf.is_pixels else values

    return tuple(map(encode, spaces.leaves(space), spaces.split(space, obs)))


def one_hot(indices: Array, sizes: tuple[int, ...]) -> Array:
    """`indices` [..., K] as K joined one-hot vectors, float32 [..., sum(sizes)]."""
    return Branches(sizes).one_hot(indices) if sizes else jnp.zeros(indices.shape, jnp.float32)


class ActionScaling(NamedTuple):
    """The map from a continuous output x [..., C] to the env: clip(center + scale * x, low, high). All are [C]."""

    center: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray


def action_scaling(space: Space, action_range: ActionRange) -> ActionScaling:
    """How outputs reach the Box parts of `space`.

    Without an `action_range` outputs are in the env's units and are only clipped. With one, [-range, range] is
    stretched over the bounds, and an axis that lacks a bound gets [-1, 1], cut to the bound that it has. `FIT`
    is `FITTED_RANGE` for the axes that have both bounds, and only moves the others' zero inside their bound.
    """
    bounds = [leaf.bounds() for leaf in spaces.leaves(space) if isinstance(leaf, Box)]
    low, high = (np.concatenate([np.zeros(0, np.float32), *(pair[side] for pair in bounds)]) for side in (0, 1))
    if action_range is None:
        return ActionScaling(np.zeros_like(low), np.ones_like(low), low, high)
    if isinstance(action_range, str):
        fitted = is_fitted(low, high)
        half = np.where(fitted, high, np.float32(1)) / 2 - np.where(fitted, low, np.float32(-1)) / 2
        center = np.where(fitted, low + half, np.clip(np.float32(0), low, high))
        return ActionScaling(center, np.where(fitted, half / FITTED_RANGE, half), low, high)
    bounded = is_bounded(low, high)
    start, end = np.where(bounded, low, np.float32(-1)), np.where(bounded, high, np.float32(1))
    half = end / 2 - start / 2
    return ActionScaling(start + half, half / action_range, np.clip(start, low, high), np.clip(end, low, high))


def is_bounded(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Which axes have both bounds. Some envs write "none" as the largest float32."""
    return (low > -1e30) & (high < 1e30)


def is_fitted(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Which axes `FIT` stretches over. A bound near the limit of a 32-bit integer, or past it, stands for none."""
    return (low > -2e9) & (high < 2e9)


def decode_action(space: Space, output: Sample, action_range: ActionRange) -> Action:
    """The env's action, in the structure of `space`, for an `output` that is already squashed if it is to be."""
    batch = output.continuous.shape[:-1]
    center, scale, low, high = (_row(array, batch) for array in action_scaling(space, action_range))
    continuous = output.continuous if action_range is None else center + scale * output.continuous
    continuous, discrete = jnp.clip(continuous, low, high), output.discrete
    arrays = []
    for leaf in spaces.leaves(space):
        if isinstance(leaf, Box):
            values, continuous = continuous[..., : leaf.size], continuous[..., leaf.size :]
            values = values if np.dtype(leaf.dtype).kind == "f" else jnp.round(values)
        else:
            values, discrete = discrete[..., : leaf.size], discrete[..., leaf.size :]
            values = values + _row(np.array(leaf.start, np.int32), batch)
        arrays.append(values.astype(device_dtype(leaf)).reshape(batch + leaf.shape))
    return spaces.join(space, arrays)


def encode_action(space: Space, action: Action, action_range: ActionRange) -> Sample:
    """The inverse of `decode_action`, as far as clipping and rounding have left one."""
    batch = batch_shape(space, action, "action")
    continuous, discrete = [jnp.zeros((*batch, 0), jnp.float32)], [jnp.zeros((*batch, 0), jnp.int32)]
    for leaf, array in zip(spaces.leaves(space), spaces.split(space, action), strict=True):
        if isinstance(leaf, Box):
            continuous.append(jnp.asarray(array, jnp.float32).reshape(*batch, leaf.size))
        else:
            discrete.append(_indices(leaf, array, batch))
    center, scale, _, _ = action_scaling(space, action_range)
    outputs = (jnp.concatenate(continuous, axis=-1) - _row(center, batch)) / _row(scale + (scale == 0), batch)
    return Sample(outputs, jnp.concatenate(discrete, axis=-1))


def _indices(leaf: spaces.Discrete, array: AnyArray, batch: tuple[int, ...]) -> Array:
    """Choices counted from zero, int32 [..., K]."""
    return jnp.asarray(array, jnp.int32).reshape(*batch, leaf.size) - _row(np.array(leaf.start, np.int32), batch)


def _row(array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    return array.reshape((1,) * len(batch) + array.shape)
