"""Which parts of an observation are images, and in which order their axes come.

A layout has a letter for each axis: one "h" for the height, one "w" for the width, and "c" for channels or "t" for
stacked frames. A network sees all "c" and "t" axes together as its channels. "flat" means that a Box is not an image.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from flax.core import FrozenDict
from flax.traverse_util import flatten_dict

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.spaces import FLAT, Box, Space

Layouts = str | Mapping[str, str]
"""One layout for every Box with that many axes, or layouts by the dotted path of a part, such as "camera.left"."""

_MOST_COLOURS = 4  # Grey, colour, colour with depth, or the usual stack of four grey frames.
_SMALLEST_FRAME = 20
_SMALLEST_BOARD = 5


class Guess(NamedTuple):
    """The likeliest layout, and a `rival` that the shape fits about as well, if there is one."""

    layout: str
    rival: str | None = None


def checked(name: str, layouts: object) -> Layouts:
    """A user's `image_layout` in lower case, with the keys of nested dicts joined by dots."""
    if isinstance(layouts, Mapping):
        paths = {".".join(map(str, path)): layout for path, layout in flatten_dict(dict(layouts)).items()}
        return FrozenDict({path: checked(f"{name}.{path}", layout) for path, layout in paths.items()})
    layout = layouts.strip().lower() if isinstance(layouts, str) else ""
    if layout != FLAT and not spaces.is_layout(layout):
        raise UsageError(
            f"{name}={layouts!r} must have a letter for each axis (h height, w width, c channels, t stacked frames), "
            f"such as 'chw' or 'thwc', or be {FLAT!r}."
        )
    return layout


def candidates(space: Space) -> dict[str, Box]:
    """The Boxes of `space` that have several axes, by path."""
    return {path: x for path, x in spaces.by_path(space).items() if isinstance(x, Box) and len(x.shape) > 1}


def chosen(layouts: Layouts | None, path: str, box: Box) -> str | None:
    """What `layouts` says about one Box, or None if it says nothing that fits its axes."""
    layout = layouts.get(path) if isinstance(layouts, Mapping) else layouts
    return layout if layout == FLAT or (layout and len(layout) == len(box.shape)) else None


def laid_out(space: Space, layouts: Layouts | None) -> Space:
    """`space` with `layouts`. A Box that they leave open is an "hwc" image if it has three axes, and else flat."""

    def lay_out(path: str, leaf: spaces.Leaf) -> spaces.Leaf:
        if not isinstance(leaf, Box):
            return leaf
        plain, layout = dataclasses.replace(leaf, layout=None), chosen(layouts, path, leaf)
        return plain if layout in (None, plain.axes) else dataclasses.replace(leaf, layout=layout)

    return spaces.replace_leaves(space, map(lay_out, spaces.paths(space), spaces.leaves(space)))


def guess(box: Box) -> Guess:
    """The layout that a Box of this shape, dtype and bounds usually has.

    >>> [guess(Box(shape, "uint8", (0,), (255,))).layout for shape in [(4, 84, 84), (8, 8, 111), (4, 128)]]
    ['chw', 'hwc', 'flat']
    """
    shape = box.shape
    if len(shape) == 2:  # Tables of numbers and stacks of vectors have two axes too.
        is_picture = box.low == (0,) and box.high in ((1,), (255,))
        return Guess("hw" if is_picture and min(shape) >= _SMALLEST_FRAME else FLAT)
    if len(shape) == 3:
        return _guess_planes(*shape)
    if len(shape) == 4:
        frame, last = _guess_planes(*shape[1:]), min(shape[:2]) > max(shape[2:])
        found = Guess("hwct") if last else Guess(f"t{frame.layout}", frame.rival and f"t{frame.rival}")
        if min(dataclasses.replace(box, layout=found.layout).image_shape[:2]) >= _SMALLEST_BOARD:
            return found
    return Guess(FLAT)


def guessed(space: Space) -> Layouts:
    """The likeliest layout of each Box of `space` that has several axes."""
    return FrozenDict({path: guess(box).layout for path, box in candidates(space).items()})


def _guess_planes(first: int, middle: int, last: int) -> Guess:
    """Few planes are colours or frames. Otherwise the height and the width are the two sizes that are most alike."""
    skew = abs(math.log(first / middle)) - abs(math.log(middle / last))
    if last <= _MOST_COLOURS:
        if middle == last and last > 1:
            return Guess("chw") if first < last else Guess("hwc", "chw")
        return Guess("hwc", "chw" if first <= _MOST_COLOURS < middle else None)
    if first == middle:
        return Guess("hwc", "chw" if middle == last else None)
    if first <= _MOST_COLOURS and (skew > 0 or middle > 2 * _MOST_COLOURS):
        return Guess("chw")
    if middle == last or skew > math.log(2):
        return Guess("chw")
    return Guess("hwc", "chw" if skew > -math.log(1.25) else None)
