"""From Unity's messages to spaces and arrays. An error is a clause, to which the caller adds where it happened."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError, extras
from jaxrl.envs.unity.messages import Message
from jaxrl.spaces import Box, Leaf, Space, images

_PNG, _SPATIAL = 1, 2
_PNG_START = b"\x89PNG\r\n\x1a\n"


def action_space(brain: Message, bound: float = math.inf) -> Space:
    """A Box within ±`bound`, the discrete branches, or a Tuple of both. Unity does not declare bounds."""
    size, branches = brain.actions.continuous_size, tuple(brain.actions.branches)
    if not size and not brain.actions.branch_count:  # Before protocol 1.3.
        size, branches = (sum(brain.old_sizes[:1]), ()) if brain.old_is_continuous else (0, tuple(brain.old_sizes))
    if size < 0 or min(branches, default=size) < 1:
        raise UsageError(f"it declares {size} continuous actions and the branches {list(branches)}")
    parts: list[Leaf] = [Box((size,), low=(-bound,), high=(bound,))] if size else []
    parts += [spaces.Discrete(branches, (0,) * len(branches), (len(branches),), "int32")] if branches else []
    return _joined(parts)


def action(message: Message, space: Space) -> list[np.ndarray] | None:
    """An array for each leaf of `space`, or None if the message is empty."""
    size, count = spaces.continuous_size(space), len(spaces.branches(space))
    parts = message.continuous, message.discrete
    if not any(parts):
        parts = message.joined[:size], message.joined[size:]
    if not any(parts):
        return None
    if tuple(map(len, parts)) != (size, count):
        raise UsageError(
            f"an action has {len(parts[0])} continuous and {len(parts[1])} discrete entries, but {size} and {count} "
            "are declared"
        )
    return [np.array(part, np.float32) for part in parts if part]


def observation_space(agent: Message) -> Space:
    """A Box for each sensor, in a Tuple if there are several. Images are floats, and a PNG's are in [0, 1]."""
    if not agent.observations:
        raise UsageError("its agent has no observations")
    return _joined([_sensor(each) for each in agent.observations])


def observation(agent: Message, space: Space) -> list[np.ndarray]:
    """A float32 array for each leaf of `space`."""
    return [batch[0] for batch in observations([agent], space)]


def observations(agents: Sequence[Message], space: Space) -> list[np.ndarray]:
    """A float32 array [n, ...] for each leaf of `space`, from n agents."""
    boxes: Sequence[Any] = spaces.leaves(space)
    expected, rows = [list(box.shape) for box in boxes], [agent.observations[:] for agent in agents]
    for row in rows:
        if (shapes := [each.shape[:] for each in row]) != expected:
            raise UsageError(
                f"its observations change from the shapes {[box.shape for box in boxes]} to {list(map(tuple, shapes))}"
            )
    return list(map(_batch, zip(*rows, strict=True), boxes))


def masks(agents: Sequence[Message], width: int) -> np.ndarray:
    """[n, `width`], true for the allowed choices. An agent that sends no mask may choose any."""
    allowed = np.ones((len(agents), width), bool)
    for row, agent in enumerate(agents):
        if blocked := agent.blocked[:]:
            if len(blocked) != width:
                raise UsageError(f"an action mask has {len(blocked)} entries, but {width} choices are declared")
            allowed[row] = np.logical_not(blocked)
    return allowed


def _joined(parts: Sequence[Leaf]) -> Space:
    return parts[0] if len(parts) == 1 else spaces.Tuple(tuple(parts))


def _sensor(message: Message) -> Box:
    """Unity's packages before 3.0 put an image's channels last, and the oldest do not say which axes are spatial."""
    shape, is_png = tuple(message.shape), message.compression == _PNG
    if min(shape, default=0) < 1 or (is_png and len(shape) != 3):
        raise UsageError(f"it has {'an image' if is_png else 'an observation'} of shape {shape}")
    if len(shape) != 3:
        return Box(shape)
    is_spatial = [kind == _SPATIAL for kind in message.axis_properties]
    if sum(is_spatial) == 2:
        layout = "hwc" if is_spatial[0] else "chw"
    elif is_png and shape[:2] != shape[1:]:
        layout = "hwc" if _open(message.png).size[::-1] == shape[:2] else "chw"
    else:
        layout = images.guess(Box(shape)).layout
    return Box(shape, low=(0.0,), high=(1.0,), layout=layout) if is_png else Box(shape, layout=layout)


def _batch(sensors: Sequence[Message], box: Box) -> np.ndarray:
    """[n, ...], from one sensor of n agents."""
    if box.is_image:
        return np.stack([_image(each, box) for each in sensors])
    return _floats(sensors, box.shape)


def _image(message: Message, box: Box) -> np.ndarray:
    if message.compression != _PNG:
        return _floats([message], box.shape)[0]
    pixels = _pixels(message.png, list(message.channel_mapping), box.image_shape)
    return pixels.transpose(np.argsort(box.image_order))


def _floats(sensors: Sequence[Message], shape: tuple[int, ...]) -> np.ndarray:
    packed = [each.floats.packed for each in sensors]
    if wrong := set(map(len, packed)) - {4 * math.prod(shape)}:
        raise UsageError(f"an observation of shape {shape} has {min(wrong) // 4} numbers")
    return np.frombuffer(bytearray().join(packed), "<f4").reshape(len(sensors), *shape)


def _pixels(data: bytes, mapping: list[int], shape: tuple[int, int, int]) -> np.ndarray:
    """[H, W, C] in [0, 1], from RGB files back to back. `mapping` has each of their channels' place, or −1."""
    if not mapping:
        mapping = [0, 0, 0] if shape[2] == 1 else list(range(shape[2]))
    if {place for place in mapping if place >= 0} != set(range(shape[2])):
        raise UsageError(f"the channel mapping {mapping[:12]} does not give an image's {shape[2]} channels")
    planes: list[np.ndarray] = []
    while len(planes) < len(mapping):
        if not data:
            raise UsageError(f"an image needs {len(mapping)} channels, and its PNG data has {len(planes)}")
        decoded, data = _first_file(data, shape[:2])
        planes += list(np.moveaxis(decoded, -1, 0))
    sources = ([planes[k] for k, place in enumerate(mapping) if place == channel] for channel in range(shape[2]))
    return np.stack([np.mean(each, 0, dtype=np.float32) for each in sources], -1) / np.float32(255)


def _first_file(data: bytes, size: tuple[int, int]) -> tuple[np.ndarray, bytes]:
    """Its pixels [H, W, 3], and the files after it."""
    with _open(data) as image:
        if image.size[::-1] != size:
            raise UsageError(f"an image of height and width {size} has a PNG of {image.size[::-1]}")
        stream = image.fp
        try:
            pixels = np.asarray(image.convert("RGB"))
        except (OSError, SyntaxError, ValueError):
            raise UsageError("a PNG is damaged") from None
        start = data.find(_PNG_START, stream.tell())
    return pixels, data[start:] if start > 0 else b""


def _open(data: bytes) -> Any:
    """Only the header is read."""
    image = extras.require("PIL.Image", "unity", "Reading Unity's images")
    try:
        return image.open(io.BytesIO(data), formats=["PNG"])
    except (OSError, ValueError, image.DecompressionBombError):
        raise UsageError("a PNG is damaged") from None
