"""Gymnasium's spaces as frozen, hashable records that can be static under `jit` and stored as JSON."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from jaxrl._base import PyTree, UsageError, records

FLAT = "flat"


@records.register("box")
@dataclass(frozen=True)
class Box:
    """Numbers of any shape and dtype. `low` and `high` are flat, and have one entry if all are equal.

    `layout` says what each axis of an image is, as `spaces.images` explains. None is "hwc" for three axes, else flat.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: tuple[float, ...] = (-math.inf,)
    high: tuple[float, ...] = (math.inf,)
    layout: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, FLAT) and not (is_layout(self.layout) and len(self.axes) == len(self.shape)):
            raise UsageError(f"{self.layout!r} is not a layout for a Box of shape {self.shape}.")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> str:
        """The layout, also where it is not given."""
        return self.layout or ("hwc" if len(self.shape) == 3 else FLAT)

    @property
    def is_image(self) -> bool:
        return self.axes != FLAT

    @property
    def image_order(self) -> tuple[int, ...]:
        """The positions of an image's height, of its width, and of the axes that make up its channels."""
        return self.axes.index("h"), self.axes.index("w"), *(k for k, axis in enumerate(self.axes) if axis in "ct")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The height, the width and the channels of an image, as a network sees it."""
        height, width, *others = (self.shape[axis] for axis in self.image_order)
        return height, width, math.prod(others)

    @property
    def is_pixels(self) -> bool:
        """Bytes over their whole range, which a network sees divided by 255."""
        return self.dtype == "uint8" and self.high == (255,)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Low and high, float32 [size] each, rounded inwards so that a clipped value is inside the space."""
        low, high = (np.broadcast_to(np.array(bound, np.float64), self.size) for bound in (self.low, self.high))
        if np.dtype(self.dtype).kind in "iu":  # JAX holds whole numbers in 32 bits.
            low, high = np.maximum(low, -(2.0**31)), np.minimum(high, 2.0**31 - 1)
        with np.errstate(over="ignore"):
            low32, high32 = low.astype(np.float32), high.astype(np.float32)
            low32 = np.where(low32 < low, np.nextafter(low32, np.float32(np.inf)), low32)
            return low32, np.where(high32 > high, np.nextafter(high32, np.float32(-np.inf)), high32)


@records.register("discrete")
@dataclass(frozen=True)
class Discrete:
    """Whole numbers: Discrete, MultiDiscrete or MultiBinary. Flat entry k has `sizes[k]` values from `start[k]` on."""

    sizes: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"
    binary: bool = False

    @property
    def size(self) -> int:
        return len(self.sizes)


@records.register("dict_space")
@dataclass(frozen=True)
class Dict:
    """Named parts, in the space's own order."""

    keys: tuple[str, ...]
    parts: tuple["Space", ...]

    def __getitem__(self, key: str) -> "Space":
        return self.parts[self.keys.index(key)]


@records.register("tuple_space")
@dataclass(frozen=True)
class Tuple:
    """Parts by position."""

    parts: tuple["Space", ...]


Leaf = Box | Discrete
Space = Box | Discrete | Dict | Tuple


def is_layout(letters: object) -> bool:
    """Whether `letters` are one "h", one "w", and any number of "c" and "t"."""
    return isinstance(letters, str) and re.sub("[ct]", "", letters) in ("hw", "wh")


def from_gymnasium(space: object, name: str = "space") -> Space:
    """The record for a Gymnasium space. `name` says which space it is in an error."""
    kinds = gymnasium.spaces
    if isinstance(space, Space):
        return space
    if isinstance(space, kinds.Box) and space.low.size:
        return Box(_whole(space.shape), space.dtype.name, _bound(space.low), _bound(space.high))
    if isinstance(space, kinds.Discrete | kinds.MultiDiscrete) and np.size(space.start):
        sizes, start = _whole(space.n if isinstance(space, kinds.Discrete) else space.nvec), _whole(space.start)
        if min(start) < -(2**31) or max(map(sum, zip(start, sizes, strict=True))) > 2**31:
            raise UsageError(f"The {name} has values that do not fit JAX's 32 bits; let a wrapper count from zero.")
        return Discrete(sizes, start, _whole(space.shape), np.dtype(space.dtype).name)
    if isinstance(space, kinds.MultiBinary):
        size = math.prod(space.shape)
        return Discrete((2,) * size, (0,) * size, _whole(space.shape), "int8", binary=True)
    if isinstance(space, kinds.Dict) and len(space) and all(isinstance(key, str) for key in space.spaces):
        parts = [from_gymnasium(part, f"{name}[{key!r}]") for key, part in space.spaces.items()]
        return Dict(tuple(space.spaces), tuple(parts))
    if isinstance(space, kinds.Tuple) and len(space):
        return Tuple(tuple(from_gymnasium(part, f"{name}[{index}]") for index, part in enumerate(space.spaces)))
    raise UsageError(
        f"The {name} is {' '.join(repr(space).split())[:80]}, which is not supported; use a non-empty Box, Discrete, "
        "MultiDiscrete or MultiBinary, or a Dict or Tuple of them (a Gymnasium wrapper can convert or drop it)."
    )


def to_gymnasium(space: Space) -> gymnasium.Space:
    """The inverse of `from_gymnasium`."""
    kinds = gymnasium.spaces
    if isinstance(space, Dict):
        return kinds.Dict([(key, to_gymnasium(part)) for key, part in zip(space.keys, space.parts, strict=True)])
    if isinstance(space, Tuple):
        return kinds.Tuple([to_gymnasium(part) for part in space.parts])
    dtype: Any = np.dtype(space.dtype).type
    if isinstance(space, Box):
        low, high = (np.resize(np.array(bound, dtype), space.shape) for bound in (space.low, space.high))
        return kinds.Box(low, high, space.shape, dtype)
    if space.binary:
        return kinds.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    if not space.shape:
        return kinds.Discrete(space.sizes[0], start=space.start[0], dtype=dtype)
    return kinds.MultiDiscrete(np.reshape(space.sizes, space.shape), dtype, start=np.reshape(space.start, space.shape))


def describe(space: Space) -> str:
    """One short line for a message or a repr."""
    text = " ".join(repr(to_gymnasium(space)).split())
    return text if len(text) <= 160 else text[:157] + "..."


def leaves(space: Space) -> tuple[Leaf, ...]:
    """The Box and Discrete parts of `space`, depth first, in its own order."""
    if isinstance(space, Leaf):
        return (space,)
    return tuple(leaf for part in space.parts for leaf in leaves(part))


def paths(space: Space) -> tuple[str, ...]:
    """For each of `leaves(space)`, the keys and positions that lead to it, joined by dots. A lone leaf has ""."""
    if isinstance(space, Leaf):
        return ("",)
    pairs = zip(getattr(space, "keys", range(len(space.parts))), space.parts, strict=True)
    return tuple(f"{key}.{path}" if path else str(key) for key, part in pairs for path in paths(part))


def by_path(space: Space) -> dict[str, Leaf]:
    return dict(zip(paths(space), leaves(space), strict=True))


def label(name: str, path: str) -> str:
    """What a message calls the part at `path` of the value `name`, such as "obs.camera"."""
    return f"{name}.{path}" if path else name


def replace_leaves(space: Space, new: Iterable[Leaf]) -> Space:
    """`space` with the `new` leaves in place of its own."""
    remaining = iter(new)
    if isinstance(space, Leaf):
        return next(remaining)
    return dataclasses.replace(space, parts=tuple(replace_leaves(part, remaining) for part in space.parts))


def split(space: Space, value: PyTree) -> list[PyTree]:
    """The arrays of `value`, one for each of `leaves(space)`."""
    if isinstance(space, Leaf):
        if isinstance(value, Mapping):
            raise UsageError(f"Got a dict with keys {list(value)} for {describe(space)}; pass one array.")
        return [value]
    if isinstance(space, Dict):
        if not isinstance(value, Mapping) or any(key not in value for key in space.keys):
            found = f"keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise UsageError(f"Got {found} for a Dict space; pass a dict with keys {list(space.keys)}.")
        value = [value[key] for key in space.keys]
    elif not isinstance(value, tuple | list) or len(value) != len(space.parts):
        raise UsageError(f"Got a {type(value).__name__} for a Tuple space; pass a tuple of {len(space.parts)} parts.")
    return [array for part, item in zip(space.parts, value, strict=True) for array in split(part, item)]


def join(space: Space, arrays: Iterable[PyTree]) -> PyTree:
    """The inverse of `split`: one array for each leaf, put in the structure of `space`."""
    remaining = iter(arrays)
    if isinstance(space, Leaf):
        return next(remaining)
    parts = [join(part, remaining) for part in space.parts]
    return dict(zip(space.keys, parts, strict=True)) if isinstance(space, Dict) else tuple(parts)


def map_leaves(function: Callable[..., PyTree], space: Space, *values: PyTree) -> PyTree:
    """`function(leaf, *arrays)` for each leaf of `space`, in the structure of `space`."""
    return join(space, map(function, leaves(space), *(split(space, value) for value in values)))


def continuous_size(space: Space) -> int:
    """C: how many numbers the Box parts of `space` hold."""
    return sum(leaf.size for leaf in leaves(space) if isinstance(leaf, Box))


def branches(space: Space) -> tuple[int, ...]:
    """The sizes of the K discrete choices in `space`. Their sum N is the width of an action mask."""
    return tuple(size for leaf in leaves(space) if isinstance(leaf, Discrete) for size in leaf.sizes)


def _whole(values: Any) -> tuple[int, ...]:
    return tuple(int(value) for value in np.ravel(values))


def _bound(array: np.ndarray) -> tuple[float, ...]:
    flat = array.ravel()
    return tuple((flat[:1] if (flat == flat[0]).all() else flat).tolist())
