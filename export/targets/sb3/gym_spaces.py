"""Reading and writing pickled spaces of Gymnasium and the older Gym, without unpickling either package's classes."""

from typing import Any

import gymnasium
import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.spaces import Space

from ... import description
from ...formats import pickle_writer
from ...formats.pickle_writer import Call
from ...formats.pickles import Array, Record

_ARGUMENTS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "seed", "start", "dtype"),
    "MultiDiscrete": ("nvec", "dtype"),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
}
"""The arguments that `write` passes to each class. They are also the names of its attributes."""


def write(space: Space) -> Call:
    """Describe `space` as a call of Gymnasium's constructor. Unlike the attributes, that works in every release."""
    arguments: tuple[object, ...]
    if isinstance(space, spaces.Dict):
        kind, arguments = "Dict", (tuple(zip(space.keys, map(write, space.parts), strict=True)),)
    elif isinstance(space, spaces.Box):
        sides = [np.array(side, space.dtype) for side in (space.low, space.high)]
        is_uniform = all(side.size == 1 for side in sides) and space.dtype != "bool"
        bounds = [side.item() if is_uniform else pickle_writer.shaped(np.resize(side, space.shape)) for side in sides]
        kind, arguments = "Box", (*bounds, space.shape, space.dtype)
    elif isinstance(space, spaces.Discrete) and space.binary:
        kind, arguments = "MultiBinary", (space.size if len(space.shape) == 1 else space.shape,)
    elif isinstance(space, spaces.Discrete) and space.shape:
        kind, arguments = "MultiDiscrete", (pickle_writer.shaped(np.array(space.sizes)), space.dtype)
    else:
        assert isinstance(space, spaces.Discrete)
        kind, arguments = "Discrete", (*space.sizes, *(() if space.dtype == "int64" else (None, 0, space.dtype)))
    return Call(f"gymnasium.spaces.{kind}", arguments)


def read(stored: object, name: str) -> Space:
    """Convert a pickled space to ours. Errors call it `name`."""
    kind, fields = _opened(stored, name)
    if kind != "Dict":
        return _leaves({name: stored})[0]
    parts = dict(fields["spaces"])
    description.check_limits({"parts of spaces": len(parts)})
    if not parts or not all(isinstance(key, str) for key in parts):
        raise UsageError(f"its {name} is a Dict that is empty, or whose keys are not strings")
    return spaces.Dict(tuple(parts), _leaves({f"{name}[{key!r}]": part for key, part in parts.items()}))


def _opened(stored: object, name: str) -> tuple[str, dict[str, Any]]:
    """Return the class name and the attributes of a pickled space."""
    full = getattr(stored, "name", "missing" if stored is None else type(stored).__name__)
    kind = full.rpartition(".")[2]
    if (
        not isinstance(stored, Record)
        or not full.startswith(("gym.spaces.", "gymnasium.spaces."))
        or kind not in _ARGUMENTS
    ):
        raise UsageError(f"its {name} is {full}, and loading never runs code; it reads {', '.join(_ARGUMENTS)} spaces")
    fields = stored.state or dict(zip(_ARGUMENTS[kind], stored.arguments, strict=False))
    return kind, {key.lstrip("_"): x.values if isinstance(x, Array) else x for key, x in fields.items()}


def _leaves(stored: dict[str, object]) -> tuple[spaces.Leaf, ...]:
    opened = {name: _opened(part, name) for name, part in stored.items()}
    shapes = [x["n"] if kind == "MultiBinary" else x.get("shape") or () for kind, x in opened.values()]
    sizes = [np.abs(np.array([float(size) for size in np.ravel(shape)])).prod() for shape in shapes]
    description.check_limits({"numbers in its spaces": int(min(sum(sizes), 1e30))})
    return tuple(_leaf(*pair, name) for name, pair in opened.items())


def _leaf(kind: str, fields: dict[str, Any], name: str) -> spaces.Leaf:
    dtype = fields.get("dtype", "int64")
    dtype, kinds = np.dtype(getattr(dtype, "numeric", dtype)).type, gymnasium.spaces
    space: gymnasium.Space
    if np.any(fields.get("start", 0)):
        raise UsageError(
            f"its {name} does not count from zero, which Stable-Baselines3 ignores; shift it with a wrapper"
        )
    match kind:
        case "Box":
            low, high = (np.broadcast_to(fields[side], fields["shape"]).astype(dtype) for side in ("low", "high"))
            space = kinds.Box(low, high, low.shape, dtype)
        case "Discrete":
            space = kinds.Discrete(int(fields["n"]), dtype=dtype)
        case "MultiDiscrete":
            space = kinds.MultiDiscrete(fields["nvec"], dtype)
        case "MultiBinary":
            space = kinds.MultiBinary(fields["n"])
        case _:
            raise UsageError(f"its {name} is a nested Dict, which no stock policy takes")
    return spaces.leaves(spaces.from_gymnasium(space, name))[0]
