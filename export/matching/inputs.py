"""Matching what a module does to an observation before its first layer to an image layout or to normalisers."""

import math

import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.normalizer import Normalizer
from jaxrl.policies.policy import Normalizers
from jaxrl.spaces import encoding

from .. import folding, probing, weights
from .chains import ROWS, Chain, agree, probes

COUNT = 10**6
"""The number of observations that a module's statistics count as. It matters only for further training."""

_FAR = 2.0**16


def image_layout(chain: Chain) -> str | None:
    """Work out `Network.image_layout` from what the first layer receives."""
    first, space = chain.layers[0], chain.space
    if first.kind != "conv2d":
        return spaces.FLAT if any(isinstance(x, spaces.Box) and x.is_image for x in spaces.leaves(space)) else None
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
        raise UsageError(f"it starts with a convolution, and {spaces.describe(space)} is not one image")
    return "hw" if len(space.shape) == 2 else "chw" if first.input.shape[1:] == space.shape else "hwc"


def image_gain(chain: Chain, space: spaces.Box) -> float:
    """Return the factor by which the module's first convolution sees a brighter image than a `Network` does."""
    obs = [probing.draw(space, None, 2, np.random.default_rng(0))]
    ours, theirs = _features(space, obs)[0].transpose(0, 3, 1, 2), chain.first_input(obs)
    gain = float(np.abs(theirs).sum() / np.abs(ours).sum())
    if not agree(theirs, gain * ours):
        raise UsageError(f"it does more to the image than scale it, before {chain.layers[0]}")
    return 1.0 if math.isclose(gain, 1, rel_tol=1e-6) else gain


def normalizers(chain: Chain, space: spaces.Space) -> Normalizers:
    """Find the normaliser, if any, that the module applies to each vector before it concatenates them in order."""
    leaves = spaces.leaves(space)
    sizes = [encoding.feature_shape(leaf)[0] for leaf in leaves]
    if chain.layers[0].input.shape[1:] != (sum(sizes),):
        found = list(chain.layers[0].input.shape[1:])
        raise UsageError(f"{chain.layers[0]} takes {found} numbers, and the observation has {sum(sizes)}")
    spans = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    found_ones = tuple(_fitted(chain, leaves, index, span) for index, span in enumerate(spans))

    random, obs = np.random.default_rng(0), []
    for leaf, normalizer in zip(leaves, found_ones, strict=True):
        values = probing.draw(leaf, None, ROWS, random)
        if isinstance(leaf, spaces.Box):
            values = probes((ROWS, leaf.size), 1e4, random)
            if normalizer is not None:
                values = (normalizer.mean + folding.std_of(normalizer) * values) * _unit(leaf)
            values = np.clip(values, *leaf.bounds()).astype(leaf.dtype).reshape(ROWS, *leaf.shape)
        obs.append(values)
    pairs = zip(found_ones, _features(space, obs), strict=True)
    ours = [
        x if each is None else np.clip((x - each.mean) / folding.std_of(each), -each.clip, each.clip)
        for each, x in pairs
    ]
    if not agree(chain.first_input(obs), np.concatenate(ours, -1), 1e-3):
        raise UsageError(
            f"it does more to the observation than standardise, clip and join it, before {chain.layers[0]}"
        )
    return found_ones


def _fitted(chain: Chain, leaves: tuple[spaces.Leaf, ...], index: int, span: slice) -> Normalizer | None:
    """Fit clip((x − mean) / std) to the `span` of the first layer's input that comes from the leaf `index`."""
    if not isinstance(leaf := leaves[index], spaces.Box):
        return None
    obs = probing.draw_all(chain.space, None, 2, np.random.default_rng(0))

    def seen(*rows: np.ndarray | float, clamps: bool = False) -> np.ndarray:
        obs[index] = np.array([np.broadcast_to(row, leaf.size) for row in rows]).reshape(2, *leaf.shape)
        return chain.first_input(obs, clamps)[:, span]

    low, high = seen(-_FAR, _FAR)
    if not (np.isfinite(high - low) & (high > low)).all():
        return None
    std, mean = 2 * _FAR / (high - low), np.zeros(leaf.size, np.float32)
    for _ in range(2):  # The second step makes up for the rounding of the first.
        mean = (mean - std * seen(mean, mean)[0]).astype(np.float32)
    clip = float(seen(mean, mean + 1e9 * std, clamps=True)[1].max())
    clip, mean, std = clip if clip < 1e8 else math.inf, mean / np.float32(_unit(leaf)), std / _unit(leaf)
    if not clip > 0 or (math.isinf(clip) and not mean.any() and np.allclose(std, 1, rtol=1e-6, atol=0)):
        return None
    epsilon = 1e-8 if std.min() > 1e-4 else 0.0
    return weights.normalizer(mean, std**2 - epsilon, COUNT, epsilon, clip)


def _features(space: spaces.Space, obs: list[np.ndarray]) -> list[np.ndarray]:
    return list(map(np.asarray, encoding.encode_observation(space, spaces.join(space, obs))))


def _unit(leaf: spaces.Box) -> int:
    """Return what a `Network` divides the leaf by before it normalises."""
    return 255 if leaf.is_pixels else 1
