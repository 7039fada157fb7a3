"""Checking an expert's arrays against an env's spaces, and converting them to the form of a rollout."""

import math
import warnings
from collections.abc import Mapping

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import Action, Observation, PyTree, UsageError
from jaxrl.envs import EnvSpec
from jaxrl.envs.host import values
from jaxrl.networks import Model
from jaxrl.spaces import Box, Leaf, Space, encoding

_ROUNDING = 1e-6


def observations(obs: Observation, recorded: Space | None, model: Model, owner: str) -> Observation:
    """`obs` [N, ...] for `model.actor_space`. Named parts are matched by name, and others by position."""
    space, arrays = model.actor_space, by_path(obs)
    boxes = {} if recorded is None else spaces.by_path(recorded)
    if isinstance(obs, tuple) and isinstance(space, Box) and all(array.ndim == 2 for array in arrays.values()):
        arrays = {"": np.concatenate(list(arrays.values()), -1)}  # As Unity's own Gym wrapper joins vector sensors.
    paths = _paths(obs, arrays, space)
    if not isinstance(obs, Mapping) and len(paths) == len(spaces.leaves(model.observation_space)):
        paths = model.seen_by_actor(paths)
    if len(paths) != len(leaves := spaces.leaves(space)) or not set(paths) <= set(arrays):
        raise _mismatch("observations", obs, space, owner)
    parts = [_as_image(arrays[path], boxes.get(path), leaf) for path, leaf in zip(paths, leaves, strict=True)]
    if not all(map(_has_shape, parts, leaves)):
        raise _mismatch("observations", obs, space, owner)
    names = [f"{spaces.label('obs', path)} of {owner}" for path in spaces.paths(space)]
    fitted = spaces.join(space, map(_converted, parts, leaves, map(encoding.observed_dtype, leaves), names))
    values.warn_of_far_values(EnvSpec(owner, space, model.action_space), fitted)
    return fitted


def actions(action: Action, recorded: Space | None, space: Space, owner: str) -> Action:
    """`action` [N, ...] for `space`, clipped to its bounds as the env would get it."""
    arrays, leaves = by_path(action), spaces.leaves(space)
    paths = _paths(action, arrays, space)
    if len(paths) != len(leaves) or set(paths) != set(arrays):
        raise _mismatch("actions", action, space, owner)
    own = {} if recorded is None else spaces.by_path(recorded)
    kinds = [type(own.get(path)) for path in paths], [type(leaf) for leaf in leaves]
    if isinstance(action, tuple) and kinds == ([Box, spaces.Discrete], [spaces.Discrete, Box]):
        paths = paths[::-1]  # Unity's continuous part comes first, wherever the env has it.
    parts = [arrays[path] for path in paths]
    if not all(map(_has_shape, parts, leaves)):
        raise _mismatch("actions", action, space, owner)
    if recorded is not None and not all(map(_means_the_same, map(own.get, paths), leaves)):
        raise UsageError(
            f"The actions of {owner} were recorded in {spaces.describe(recorded)}, but the env has "
            f"{spaces.describe(space)}; use demonstrations of this env, with the same wrappers."
        )
    names = [f"{spaces.label('action', path)} of {owner}" for path in spaces.paths(space)]
    parts = list(map(_clipped, parts, leaves, names))
    return spaces.join(space, map(_converted, parts, leaves, map(encoding.device_dtype, leaves), names))


def by_path(tree: PyTree, path: str = "") -> dict[str, np.ndarray]:
    """The arrays in nested dicts and tuples, by paths as `spaces.paths` has them."""
    if not isinstance(tree, Mapping | tuple):
        return {path: tree}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {k: x for key, part in items for k, x in by_path(part, f"{path}.{key}" if path else str(key)).items()}


def _paths(value: PyTree, arrays: Mapping[str, np.ndarray], space: Space) -> tuple[str, ...]:
    """Where the `arrays` of `value` have each leaf of `space`: under its own path, or else at its position."""
    own = spaces.paths(space)
    return own if isinstance(value, Mapping) or set(own) == set(arrays) else tuple(arrays)


def _mismatch(kind: str, given: PyTree, space: Space, owner: str) -> UsageError:
    own, wanted = jax.tree.map(lambda array: array.shape[1:], given), spaces.map_leaves(lambda leaf: leaf.shape, space)
    return UsageError(
        f"The {kind} of {owner} have the shape {own} at each step, but the env's have {wanted}; use demonstrations "
        "of this env, with the steps on the first axis."
    )


def _has_shape(array: np.ndarray, leaf: Leaf) -> bool:
    """A single number may come with an axis of its own or without."""
    return array.shape[1:] == leaf.shape or math.prod(array.shape[1:]) == leaf.size == 1


def _as_image(array: np.ndarray, own: Leaf | None, leaf: Leaf) -> np.ndarray:
    """An image whose layout was recorded, as Unity's is, in the layout and the scale of the env's."""
    if not (isinstance(own, Box) and isinstance(leaf, Box) and own.layout and own.is_image and leaf.is_image):
        return array
    if own == leaf or own.image_shape != leaf.image_shape or array.shape[1:] != own.shape:
        return array
    array = array.transpose(0, *(1 + axis for axis in own.image_order))
    array = array.reshape(len(array), *(leaf.shape[axis] for axis in leaf.image_order))
    array = array.transpose(0, *(1 + np.argsort(leaf.image_order)))
    is_unit = array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1
    return np.round(array * 255) if leaf.is_pixels and is_unit else array


def _means_the_same(own: Leaf | None, leaf: Leaf) -> bool:
    """The same choices, or the same bounds on every axis where both have some."""
    if isinstance(own, Box) and isinstance(leaf, Box) and own.size == leaf.size:
        mine, theirs = own.bounds(), leaf.bounds()
        compared = encoding.is_bounded(*mine) & encoding.is_bounded(*theirs)
        return np.allclose(np.array(mine)[:, compared], np.array(theirs)[:, compared], _ROUNDING, 0)
    both_choose = isinstance(own, spaces.Discrete) and isinstance(leaf, spaces.Discrete)
    return both_choose and (own.sizes, own.start) == (leaf.sizes, leaf.start)  # type: ignore[union-attr]


def _clipped(array: np.ndarray, leaf: Leaf, name: str) -> np.ndarray:
    if not isinstance(leaf, Box):
        return array
    rows = array.reshape(len(array), -1)
    clipped = np.clip(rows, *leaf.bounds())
    if (outside := ~np.isclose(rows, clipped, _ROUNDING, _ROUNDING)).any():
        warnings.warn(
            f"{name} is outside {spaces.describe(leaf)} in {outside.any(1).sum():,} of {len(rows):,} steps, as with "
            f"{rows[outside][0]:g}, and is clipped. Give actions in the env's own units.",
            stacklevel=2,
        )
    return clipped


def _converted(array: np.ndarray, leaf: Leaf, dtype: np.dtype, name: str) -> np.ndarray:
    """[N, *leaf.shape] in `dtype`. A value that the cast would change, or that is not a valid choice, is refused."""
    rows = array.reshape(len(array), -1)
    with np.errstate(invalid="ignore"):
        converted = rows.astype(dtype, copy=False)
    wrong = np.zeros((), bool) if dtype.kind == "f" else converted != rows
    if isinstance(leaf, spaces.Discrete):
        wrong = wrong | (rows < np.array(leaf.start)) | (rows >= np.add(leaf.start, leaf.sizes))
    if wrong.any():
        raise UsageError(
            f"{name} holds {rows[wrong][0].item():g} at step {wrong.any(1).argmax()}, which is not in "
            f"{spaces.describe(leaf)}; give the values as the env has them."
        )
    return converted.reshape(len(array), *leaf.shape)
