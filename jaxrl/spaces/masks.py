"""Action masks in the forms that envs give them, as one flat array with an entry for each discrete choice."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError, suggest
from jaxrl.spaces import Space

MaskSource = str | bool | None
"""Where an env gives its mask: "obs.KEY", "info.KEY" or "env.METHOD". None is the usual place, and False nowhere."""

NAMES = ("action_mask", "action_masks")
"""The names that PettingZoo, RLlib, Gymnasium and sb3-contrib give to a mask. They mean nothing else."""
LOOSE_NAMES = ("mask", "legal_actions_mask", "legal_action_mask", "avail_actions", "available_actions")
"""The names that Tianshou, OpenSpiel and SMAC use. A value of such a name is a mask only if it has a mask's size."""


def checked_source(name: str, source: object) -> MaskSource:
    if source is False:
        return False
    place, _, key = source.strip().partition(".") if isinstance(source, str) else ("", "", "")
    if place not in ("obs", "info", "env") or not key:
        raise UsageError(
            f"{name}={source!r} must say where the mask is, as 'obs.KEY', 'info.KEY' or 'env.METHOD', or be False to "
            "ignore it."
        )
    return f"{place}.{key.removesuffix('()') if place == 'env' else key}"


def key_in(place: str, source: MaskSource) -> str | None:
    """The key or the method that `source` names in `place`, or None if it names another place."""
    return source.removeprefix(f"{place}.") if isinstance(source, str) and source.startswith(f"{place}.") else None


def is_beside_observation(source: MaskSource) -> bool:
    """Whether `source` names a key of `info` or a method."""
    return isinstance(source, str) and key_in("obs", source) is None


def flatten(space: Space, mask: Any, name: str) -> np.ndarray:
    """One env's `mask` for the actions `space`, as bool [N]. None allows everything, also in a part.

    It is flat already, or has the structure of the space, as Gymnasium's `space.sample` takes it.

    >>> two = spaces.Discrete((2,), (0,))
    >>> flatten(spaces.Dict(("a", "b"), (two, two)), {"b": [0, 1], "a": None}, "The mask").tolist()
    [True, True, False, True]
    """
    width = sum(spaces.branches(space))
    if mask is None:
        return np.ones(width, bool)
    if isinstance(mask, Mapping):
        needed = _with_choices(space)
        if not isinstance(space, spaces.Dict) or not set(needed) <= set(mask) <= set(space.keys):
            raise UsageError(
                f"{name} is a dict with the keys {list(mask)}, but the action is {spaces.describe(space)}; give "
                + (f"a mask for each of {needed}." if needed else "one array.")
            )
        return np.concatenate([flatten(space[key], mask.get(key), f"{name}[{key!r}]") for key in space.keys])
    if isinstance(space, spaces.Tuple) and _is_nested(mask) and len(mask) == len(space.parts):
        return np.concatenate([flatten(part, mask[k], f"{name}[{k}]") for k, part in enumerate(space.parts)])
    flat = _joined(mask)
    if flat.size != width:
        raise UsageError(
            f"{name} has {flat.size} entries, but its discrete actions have {width} choices; give one entry for each "
            "(two for a bit of a MultiBinary), with the branches joined."
        )
    check_values(flat, name)
    return flat != 0


def check_values(mask: np.ndarray, name: str) -> None:
    """Refuse a mask that is meant to be added to the logits, which would be read the wrong way round."""
    if mask.dtype.kind in "bu":
        return
    wrong = ~(mask >= 0) if mask.dtype.kind in "if" else np.ones(mask.shape, bool)
    if wrong.any():
        raise UsageError(
            f"{name} holds {mask[wrong].tolist()[0]!r}, but a mask has 1 for an allowed choice and 0 for a forbidden "
            "one; turn one that is added to the logits into `mask == 0`."
        )


def find_in_observation(observation_space: Space, action_space: Space) -> str | None:
    """The source of the mask in the observation, if it has one under a usual name."""
    if not spaces.branches(action_space):
        return None
    for wanted in (*NAMES, *LOOSE_NAMES):
        for path in spaces.paths(observation_space):
            keys = path.split(".")
            if wanted in keys:
                key = ".".join(keys[: keys.index(wanted) + 1])
                parts = [leaf for _, leaf in _below(observation_space, key).values()]
                if wanted in NAMES or _is_binary(parts, sum(spaces.branches(action_space))):
                    return f"obs.{key}"
    return None


def leaves_in_observation(observation_space: Space, action_space: Space, source: MaskSource) -> tuple[int, ...]:
    """Which leaves of the observation make up the mask, in the order of the actions. Empty if `source` is elsewhere.

    The mask is the last N of their joined entries. There are more than N if a wrapper has stacked frames.
    """
    if (key := key_in("obs", source)) is None:
        return ()
    if not (found := _below(observation_space, key)):
        known = [f"obs.{path}" for path in spaces.paths(observation_space) if path]
        hint = suggest(source, known) if known else "it needs a Dict observation."
        raise UsageError(f"action_mask={source!r} is not a part of the observation; {hint}")
    discrete = {path: x for path, x in spaces.by_path(action_space).items() if isinstance(x, spaces.Discrete)}
    if set(found) == set(discrete):
        found = {path: found[path] for path in discrete}
    sizes, width = [leaf.size for _, leaf in found.values()], sum(spaces.branches(action_space))
    in_order = list(found) == list(discrete) or all(not path or path.isdecimal() for path in found)
    is_stack = [math.prod(leaf.shape[1:]) if leaf.shape[1:] else 0 for _, leaf in found.values()] == [width]
    if not in_order or not (is_stack or sum(sizes) == width):
        parts = "" if in_order else f" in the parts {list(found)}"
        raise UsageError(
            f"The mask {source} has {sum(sizes)} entries{parts}, but the action {spaces.describe(action_space)} has "
            f"{width} discrete choices; give one entry for each, or set network.action_mask=False to ignore it."
        )
    return tuple(index for index, _ in found.values())


def _below(space: Space, key: str) -> dict[str, tuple[int, spaces.Leaf]]:
    """The position and the space of each leaf at or below `key`, by the rest of its path."""
    pairs = zip(spaces.paths(space), enumerate(spaces.leaves(space)), strict=True)
    return {path[len(key) + 1 :]: found for path, found in pairs if f"{path}.".startswith(f"{key}.")}


def _is_binary(leaves: list[spaces.Leaf], width: int) -> bool:
    def fits(leaf: spaces.Leaf) -> bool:
        return (leaf.low, leaf.high) == ((0,), (1,)) if isinstance(leaf, spaces.Box) else set(leaf.sizes) == {2}

    return all(map(fits, leaves)) and sum(leaf.size for leaf in leaves) == width


def _with_choices(space: Space) -> list[str]:
    return [key for key in space.keys if spaces.branches(space[key])] if isinstance(space, spaces.Dict) else []


def _is_nested(mask: object) -> bool:
    is_sequence = isinstance(mask, tuple | list) or (isinstance(mask, np.ndarray) and mask.dtype == object)
    return is_sequence and not all(map(np.isscalar, mask))  # type: ignore[call-overload]


def _joined(mask: Any) -> np.ndarray:
    if _is_nested(mask):
        return np.concatenate([np.zeros(0, bool), *(_joined(part) for part in mask if part is not None)])
    return np.ravel(mask.tolist() if getattr(mask, "dtype", None) == np.dtype(object) else mask)
