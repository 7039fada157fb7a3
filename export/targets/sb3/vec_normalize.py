"""The pickle of `VecNormalize`, which has the statistics of the observations and the scale of the rewards."""

import math
import warnings
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Normalizers, Policy
from jaxrl.spaces import Box, Leaf, Space

from ... import weights
from ...formats import pickle_writer, pickles
from ...formats.pickle_writer import Global
from ...formats.pickles import Array, Record
from ...formats.sb3_zip import Saved
from . import gym_spaces

_CLASS = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"
_STATISTICS = "stable_baselines3.common.running_mean_std.RunningMeanStd"
_DEFAULT = Normalizer.__dataclass_fields__
_SETTLED_COUNT = 1_000_000
"""The number of samples that a reward scale counts as when the true number is unknown."""


def write(policy: Policy, space: Space, gamma: float, steps: int) -> bytes | None:
    """Return the pickle of the policy's `VecNormalize`, or None if it needs none.

    `policy` must be in Stable-Baselines3's units, with the same clip in all its normalisers. `space` is the observation
    space of the env that will be wrapped.
    """
    scale = float(policy.value_scale)
    pairs = zip(spaces.by_path(space).items(), policy.normalizers, strict=True)
    used = {key: (leaf, normalizer) for (key, leaf), normalizer in pairs if normalizer is not None}
    if not used and scale == 1:
        return None
    epsilon = min((normalizer.epsilon for _, normalizer in used.values()), default=_DEFAULT["epsilon"].default)
    by_key = {
        key: _statistics(x.mean, x.variance.astype(np.float64) + (x.epsilon - epsilon), int(x.count), leaf.shape)
        for key, (leaf, x) in used.items()
    }
    is_dict = isinstance(space, spaces.Dict)
    state = {
        "observation_space": gym_spaces.write(space),
        "action_space": gym_spaces.write(policy.model.action_space),
        "norm_obs": bool(used),
        "norm_obs_keys": list(used) if is_dict else None,
        "obs_rms": by_key if is_dict else by_key.get(""),
        "clip_obs": min((normalizer.clip for _, normalizer in used.values()), default=_DEFAULT["clip"].default),
        "epsilon": epsilon,
        "norm_reward": scale != 1,
        "ret_rms": _statistics(0.0, max(scale**2 - epsilon, 0.0), steps or _SETTLED_COUNT, ()),
        "clip_reward": _DEFAULT["clip"].default,
        "gamma": gamma,
        "training": True,
    }
    return pickle_writer.dumps(Global(_CLASS, state))


def _statistics(mean: Any, variance: Any, count: int, shape: tuple[int, ...]) -> Global:
    mean, variance = (pickle_writer.shaped(np.asarray(array, np.float64).reshape(shape)) for array in (mean, variance))
    return Global(_STATISTICS, {"mean": mean, "var": variance, "count": float(count) or 1e-4})


def read(data: bytes, space: Space) -> tuple[Normalizers, float]:
    """Return a normaliser or None for each leaf of `space`, and the scale that the rewards were divided by."""
    try:
        stored = pickles.loads(data)
    except UsageError:
        raise
    except Exception as error:  # A malformed pickle can raise anything.
        raise UsageError("it is damaged or is not a pickle; give the file that VecNormalize.save wrote") from error
    if not isinstance(stored, Record) or stored.name != _CLASS:
        kind = getattr(stored, "name", type(stored).__name__)
        raise UsageError(f"it holds a {kind}, and loading never runs code; give the file of a plain VecNormalize")
    state, leaves = stored.state, spaces.by_path(space)
    by_key = state["obs_rms"] if state["norm_obs"] else {}
    by_key = by_key if isinstance(by_key, dict) else {"": by_key}
    by_key = {key: by_key[key] for key in (by_key and state.get("norm_obs_keys")) or by_key}
    if unknown := [key for key in by_key if key not in leaves]:
        raise _mismatch(f"statistics for {spaces.label('obs', unknown[0])}", space)
    normalizers = tuple(
        _normalizer(by_key[key], state, key, leaf) if key in by_key else None for key, leaf in leaves.items()
    )
    variance = float(_number(state["ret_rms"].state["var"])) + state["epsilon"] if state["norm_reward"] else 1.0
    if not 0 < variance < 1e60:
        raise UsageError(f"its variance of returns is {variance}")
    return normalizers, math.sqrt(variance)


def _normalizer(statistics: Record, state: dict[str, Any], key: str, leaf: Leaf) -> Normalizer:
    mean, variance, count = (_number(statistics.state[name]) for name in ("mean", "var", "count"))
    name, clip = spaces.label("obs", key), float(state["clip_obs"])
    # VecNormalize gives an image of bytes these bounds, so the file no longer says what the env gave.
    if isinstance(leaf, Box) and len(leaf.shape) == 3 and (leaf.is_image or leaf.is_pixels or leaf.high == (clip,)):
        raise UsageError(
            f"it normalises the image {name} pixel by pixel, which a jaxrl.Network cannot do; train with "
            "norm_obs=False, or leave the image out of norm_obs_keys"
        )
    if not isinstance(leaf, Box) or not mean.shape == variance.shape == leaf.shape:
        raise _mismatch(f"statistics of shape {mean.shape} for {name}", leaf)
    if not weights.is_finite(mean, variance):
        raise UsageError(f"its statistics of {name} hold a NaN or an infinity")
    return weights.normalizer(mean.ravel(), variance.ravel(), int(count), state["epsilon"], clip)


def _number(value: Array | float) -> np.ndarray:
    return np.asarray(value.values if isinstance(value, Array) else float(value), np.float64)


def _mismatch(what: str, space: Space) -> UsageError:
    return UsageError(
        f"it has {what}, but the agent observes {spaces.describe(space)}; give the file that was saved with it, "
        "and note that a wrapper around VecNormalize, such as VecFrameStack, is not read"
    )


def check_is_not_needed(saved: Saved, space: Space, is_off_policy: bool) -> None:
    """Refuse an agent whose zip shows that it was trained under `VecNormalize`, and warn if the zip cannot tell.

    The evidence is `_last_original_obs`. An on-policy agent stores it only under `VecNormalize`, but an off-policy
    agent always does.
    """
    way_out = "give the hint normalizer='vecnormalize.pkl', or normalizer=False if no observation was normalised"
    if saved.data.get("_last_original_obs") is None or not any(isinstance(x, Box) for x in spaces.leaves(space)):
        return
    if not is_off_policy or _looks_normalized(saved, space):
        raise UsageError(f"it was trained under VecNormalize, whose statistics are in a file of their own; {way_out}")
    warnings.warn(f"The zip does not show whether the agent was trained under VecNormalize; {way_out}.", stacklevel=2)


def _looks_normalized(saved: Saved, space: Space) -> bool:
    """Whether the last observation has another dtype than the raw one, or is the only one out of bounds."""
    if any(len(leaf.shape) > 2 for leaf in spaces.leaves(space)):  # A batch of images may be too large a pickle.
        return False
    both = [saved.attribute(name) for name in ("_last_obs", "_last_original_obs")]
    for key, leaf in spaces.by_path(space).items():
        last, raw = (getattr(obs.get(key) if isinstance(obs, dict) else obs, "values", None) for obs in both)
        if not (isinstance(leaf, Box) and isinstance(last, np.ndarray) and isinstance(raw, np.ndarray)):
            continue
        if last.dtype != raw.dtype or _is_within(leaf, raw) > _is_within(leaf, last):
            return True
    return False


def _is_within(box: Box, obs: np.ndarray) -> bool:
    rows = obs.reshape(-1, box.size)
    return bool(((box.low <= rows) & (rows <= box.high)).all())
