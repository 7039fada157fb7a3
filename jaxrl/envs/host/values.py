"""Checking what a host env returns against what it declares. Values that fit cost one comparison for a whole batch."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl._base import Observation, UsageError
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import Leaf, encoding, masks

_MOST_WIDTHS_OUTSIDE = 10
_SCALARS = (int, float, np.bool_, np.integer, np.floating, type(None))


class ObservedPart:
    """One leaf of the observations of `count` envs."""

    def __init__(self, leaf: Leaf, count: int, owner: str, path: str) -> None:
        self._leaf, self._shape, self._dtype = leaf, (count, *leaf.shape), encoding.observed_dtype(leaf)
        self._name = f"The observation of {owner}" if not path else f"The part {path!r} of {owner}'s observation"

    def convert(self, rows: Any) -> np.ndarray:
        """`rows` as a new array [count, ...] in the dtype that JAX holds. A value that this would change is refused."""
        try:
            batch = np.array(rows)
        except ValueError:  # Their shapes differ.
            raise self._misshapen(rows) from None
        if batch.shape != self._shape:
            raise self._misshapen(rows)
        if batch.dtype == self._dtype:
            return batch
        if batch.dtype.kind not in "biuf":
            batch = self._as_numbers(batch)
        if self._dtype.kind == "f":
            return batch.astype(self._dtype)
        with np.errstate(invalid="ignore"):
            converted = batch.astype(self._dtype)
        if (changed := converted != batch).any():
            raise UsageError(
                f"{self._name} holds {batch[changed][0].item():g}, which its space {spaces.describe(self._leaf)} "
                "cannot hold; declare the dtype and the bounds that it really has, also in a wrapper that changes them."
            )
        return converted

    def _as_numbers(self, batch: np.ndarray) -> np.ndarray:
        for value in batch.flat:
            if value is None or not isinstance(value, _SCALARS):
                raise UsageError(f"{self._name} holds {value!r}, where a number is needed.")
        return batch.astype(np.float64)

    def _misshapen(self, rows: Any) -> UsageError:
        needed = f"{self._leaf.shape} is needed, as its space says, after every reset and every step"
        for row in rows if np.iterable(rows) else ():
            if row is None or isinstance(row, dict):
                return UsageError(f"{self._name} is {'None' if row is None else 'a dict'}, but {needed}.")
            if (shape := _shape_of(row)) != self._leaf.shape:
                return UsageError(f"{self._name} has shape {shape}, but {needed}.")
        return UsageError(f"{self._name} has shape {_shape_of(rows)}, but {self._shape} is needed for all envs.")


def _shape_of(value: Any) -> tuple[int, ...] | str:
    try:
        return np.shape(value)
    except ValueError:
        return "(ragged)"


class ActedOn:
    """Checks on the observations that the policy acts on. The last one of an episode may be a mere placeholder."""

    def __init__(self, spec: EnvSpec, mask_source: masks.MaskSource) -> None:
        space = spec.observation_space
        self._spec, self._paths, self._leaves = spec, spaces.paths(space), spaces.leaves(space)
        self._choices = [k for k, leaf in enumerate(self._leaves) if isinstance(leaf, spaces.Discrete)]
        own = [path for part in spec.team.split(space) for path in spaces.paths(part)]
        self._masks = [k for k, path in enumerate(own) if f"obs.{path}.".startswith(f"{mask_source}.")]
        self.has_checks = bool(self._choices or self._masks)

    def check(self, obs: Observation) -> None:
        """Refuse a choice that does not exist, whose one-hot vector would be all zeros, and a mask of other numbers."""
        arrays = spaces.split(self._spec.observation_space, obs)
        for k in self._masks:
            masks.check_values(arrays[k], f"The mask obs.{self._paths[k]} of {self._spec.name}")
        for k in self._choices:
            leaf: Any = self._leaves[k]
            flat = arrays[k].reshape(-1, leaf.size)
            if (outside := (flat < leaf.start) | (flat - leaf.start >= leaf.sizes)).any():
                raise UsageError(
                    f"{spaces.label('obs', self._paths[k])} of {self._spec.name} holds {flat[outside][0]}, which is "
                    f"not in its space {spaces.describe(leaf)}; declare every value that it can have."
                )


def warn_of_far_values(spec: EnvSpec, obs: Observation) -> bool:
    """Warn, and return True, if `obs` [..., *shape] has a value far outside its Box, as unscaled pixels do.

    The network does not use a Box's bounds, so training goes on. But such values are rarely what was meant.
    """
    space = spec.observation_space
    for path, leaf, array in zip(spaces.paths(space), spaces.leaves(space), spaces.split(space, obs), strict=True):
        if not isinstance(leaf, spaces.Box) or leaf.is_pixels:
            continue
        low, high = min(leaf.low), max(leaf.high)
        room = _MOST_WIDTHS_OUTSIDE * (high - low)
        if 0 < room < np.inf and (far := [x for x in (array.min(), array.max()) if not low - room <= x <= high + room]):
            if not np.isfinite(far[0]):
                continue  # Training stops for that, and says where it was.
            warnings.warn(
                f"{spaces.label('obs', path)} of {spec.name} holds {far[0]:g}, far outside its space "
                f"{spaces.describe(leaf)}. The network gets it as it is; scale it in the env, or correct the bounds.",
                stacklevel=2,
            )
            return True
    return False


def flags(name: str, terminated: Any, truncated: Any) -> tuple[bool, bool]:
    """One env's flags as bools. Each may be a number, or an array or a list of one."""
    if isinstance(terminated, _SCALARS) and isinstance(truncated, _SCALARS):
        return bool(terminated), bool(truncated)
    arrays = np.asarray(terminated), np.asarray(truncated)
    if any(array.size != 1 or array.dtype.kind not in "biuf" for array in arrays):
        raise UsageError(
            f"{name}.step gives terminated={terminated!r} and truncated={truncated!r}, but each must be one bool; pass "
            "an env with several agents as a PettingZoo parallel env, and several envs as a vector env."
        )
    return bool(arrays[0].item()), bool(arrays[1].item())


def one_for_each(given: Sequence[Any], dtype: type, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Rewards or flags as an array of `shape`, [B] or [B, N]. Any of them may be an array of one entry."""
    try:
        return np.array(given, dtype).reshape(shape)
    except (TypeError, ValueError):
        rows: list[np.ndarray] = []
    for value in given:
        try:
            rows.append(np.array(value, dtype).reshape(shape[1:]))
        except (TypeError, ValueError):
            needed = f"{shape[1]} numbers are" if shape[1:] else "one value is"
            raise UsageError(f"{name} is {' '.join(repr(value).split())[:80]}, but {needed} needed.") from None
    return np.array(rows)
