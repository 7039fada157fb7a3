"""Checks on arguments. Each returns the value in its canonical type, or raises a `UsageError` that quotes it."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import numpy as np

from jaxrl._base.errors import UnknownSettingError, UsageError, suggest

# Settings of Stable-Baselines3 and CleanRL, for which the nearest spelling among ours is missing or wrong.
_OUR_NAMES = {
    "lr": ("learning_rate",),
    "num_steps": ("rollout_length",),
    "ent_coef": ("entropy_coefficient", "temperature"),
    "vf_coef": ("value_coefficient",),
    "clip_coef": ("clip_range",),
    "clip_range_vf": ("value_clip_range",),
    "net_arch": ("network", "hidden"),
    "policy_kwargs": ("network",),
    "norm_obs": ("normalize_observations",),
    "norm_reward": ("normalize_rewards",),
    "train_freq": ("update_period",),
}


def _scalar(value: object) -> Any:
    """`value` as a Python scalar, if it is an array of no dimensions."""
    return value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0 else value


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number of at least `minimum`. A float such as `5e5` counts as one."""
    value = _scalar(value)
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < minimum:
        raise UsageError(f"{name}={value!r} must be a whole number of at least {minimum}.")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf, *, above: bool = False) -> Any:
    """A finite float in [low, high], or in (low, high] with `above`. A traced value passes unchecked."""
    if isinstance(value, jax.core.Tracer):
        return value
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= 3.4e38:
        raise UsageError(f"{name}={value!r} must be a finite number.")
    if not low <= value <= high or (above and value == low):
        lower = f"above {low:g}" if above else f"at least {low:g}"
        raise UsageError(f"{name}={value!r} must be {lower}" + (f" and at most {high:g}." if high < math.inf else "."))
    return float(value)


def flag(name: str, value: object) -> bool:
    """A real boolean. Values that are merely truthy, such as 1 or "no", are refused."""
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name}={value!r} must be true or false.")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """One of the lower-case `choices`, in any letter case."""
    if not isinstance(value, str) or value.strip().lower() not in choices:
        raise UsageError(f"Unknown {name} {value!r}; {suggest(value, choices)}")
    return value.strip().lower()


def function_of(*arguments: str) -> Callable[[str, Any], Callable[..., Any]]:
    """A check for a function that is called with these `arguments`, by position."""

    def check(name: str, function: Any) -> Callable[..., Any]:
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise UsageError(
                f"{name} must be a function that takes {len(arguments)} positional arguments: {error}. "
                f"It is called with ({', '.join(arguments)})."
            ) from error
        return function

    return check


def known_settings(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse the first of the `given` keywords that `owner` does not have."""
    for name in given:
        if name not in known:
            raise UnknownSettingError(f"{owner} has no setting {name!r}; {_our_name(name, known)}")


def _our_name(name: str, known: Collection[str]) -> str:
    if "num_minibatches" in known:  # Off-policy, these two mean something else.
        if name == "batch_size":
            return "give num_minibatches, which is num_envs × rollout_length ÷ batch_size."
        if name == "n_steps":
            return "did you mean 'rollout_length'?"
    meant = [ours for ours in _OUR_NAMES.get(name, ()) if ours in known]
    return f"did you mean {meant[0]!r}?" if meant else suggest(name, known)


def shape(name: str, array: Any, expected: tuple[int, ...]) -> None:
    """Refuse a shape that would broadcast by accident, such as [B, 1] in place of [B]."""
    if np.shape(array) != tuple(expected):
        raise UsageError(f"{name} has shape {np.shape(array)}, but {tuple(expected)} is needed.")
