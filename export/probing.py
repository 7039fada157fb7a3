"""Observations and masks on which to compare two forms of a policy. They are drawn, or the user gives them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from jaxrl import spaces
from jaxrl._base import Observation, UsageError
from jaxrl.core import targets
from jaxrl.distributions import split_branches
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer
from jaxrl.policies import AnyPolicy, Normalizers, Policy
from jaxrl.spaces import encoding

from .folding import std_of


def draw_all(
    space: spaces.Space, normalizers: Normalizers | None, rows: int, random: np.random.Generator
) -> list[np.ndarray]:
    """Draw one array [rows, ...] for each leaf of `space`."""
    leaves = spaces.leaves(space)
    pairs = zip(leaves, normalizers or [None] * len(leaves), strict=True)
    return [draw(leaf, normalizer, rows, random) for leaf, normalizer in pairs]


def draw(leaf: spaces.Leaf, normalizer: Normalizer | None, rows: int, random: np.random.Generator) -> np.ndarray:
    """Draw observations [rows, ...] like those that the normaliser has seen.

    Without one, spread them over the space.
    """
    shape = (rows, leaf.size)
    if isinstance(leaf, spaces.Discrete):
        values: np.ndarray = random.integers(0, leaf.sizes, shape) + leaf.start
    else:
        low, high = (bound.astype(np.float64) for bound in leaf.bounds())
        narrow = high - low <= 1e3  # Wider bounds are no guide to typical values.
        spread = np.where(narrow, low, 0) + np.where(narrow, high - low, 0) * random.random(shape)
        values = np.where(narrow, spread, np.clip(0, low, high) + random.standard_normal(shape))
        if normalizer is not None:
            scores = random.standard_normal(shape)
            if np.isfinite(normalizer.clip):
                scores[-1] *= 2 * normalizer.clip
            values = (normalizer.mean + std_of(normalizer) * scores) * (255 if leaf.is_pixels else 1)
        values = np.clip(values if np.dtype(leaf.dtype).kind == "f" else values.round(), low, high)
    return values.astype(leaf.dtype).reshape(rows, *leaf.shape)


def given(policy: AnyPolicy, observations: Observation | None) -> list[list[np.ndarray] | None]:
    """Split the user's observations into one array [B, ...] for each agent and leaf.

    Without any, each agent gets None.
    """
    if observations is None:
        return [None] * len(targets.members(policy))
    if isinstance(policy, Policy):
        return [_checked_batch(policy.model.observation_space, observations)]
    if not isinstance(observations, Mapping) or set(observations) != set(policy):
        raise UsageError(f"observations must be a dict with the keys {list(policy)}.")
    return [_checked_batch(policy[name].model.observation_space, observations[name]) for name in policy]


def draw_mask(model: Model, rows: int, random: np.random.Generator, within: ArrayLike | None = None) -> np.ndarray:
    """Draw a bool mask [rows, N] that allows at least one choice in each branch, among those that `within` allows."""
    within = np.ones((rows, sum(model.branches)), bool) if within is None else np.asarray(within)
    scores = [random.random(part.shape) * part for part in split_branches(within, model.branches)]
    return np.concatenate([(x > 0.4) | (x == x.max(-1, keepdims=True)) for x in scores], -1) & within


def observed_mask(model: Model, rows: int, random: np.random.Generator) -> list[np.ndarray]:
    """Draw a mask, and return it as the leaves [rows, ...] of the observation that hold it."""
    if not (leaves := [spaces.leaves(model.observation_space)[index] for index in model.mask_leaves]):
        return []
    sizes = [leaf.size for leaf in leaves]
    frames = [draw_mask(model, rows, random) for _ in range(sum(sizes) // sum(model.branches))]
    parts = split_branches(np.concatenate(frames, -1), sizes)
    return [part.reshape(rows, *leaf.shape).astype(leaf.dtype) for leaf, part in zip(leaves, parts, strict=True)]


def _checked_batch(space: spaces.Space, obs: Observation) -> list[np.ndarray]:
    parts = spaces.split(space, obs)
    try:
        arrays = [np.asarray(part, leaf.dtype) for leaf, part in zip(spaces.leaves(space), parts, strict=True)]
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"observations must be arrays of numbers, [B, ...], of {spaces.describe(space)}.") from error
    if len(encoding.batch_shape(space, spaces.join(space, arrays), "observations")) != 1:
        raise UsageError(f"observations must be one batch, [B, ...], of {spaces.describe(space)}.")
    if not all(np.isfinite(array).all() for array in arrays):
        raise UsageError("The observations hold a NaN or an infinity; pass only finite ones.")
    return arrays
