"""Warnings about wrappers that keep statistics which the policy never gets, or that change the env's rewards."""

import re
import warnings
from collections.abc import Iterator
from typing import Any, Literal

from gymnasium.vector import AsyncVectorEnv

from jaxrl import spaces
from jaxrl.spaces import encoding

Use = Literal["training", "evaluation", "export"]

_NORMALIZER = "NormalizeObservation"
_CLIPPER = "ClipAction"
_REWARDS = re.compile("(Clip|Normalize|Transform|Scale)d?Reward|gym_reward_lambda")  # The last is SuperSuit's.
_SCORES = ("RecordEpisodeStatistics", "Monitor", "VecMonitor")


def names(env: Any) -> tuple[str, ...]:
    """The names of the wrappers around `env` that change or record its observations and rewards, outermost first."""
    return tuple(name for name in _chain(env) if name in (_NORMALIZER, _CLIPPER, *_SCORES) or _REWARDS.match(name))


def _chain(env: Any) -> Iterator[str]:
    while env is not None:
        own = getattr(env, "__dict__", {})  # Wrappers pass other attributes on from what they wrap.
        if type(env).__name__ == "VecNormalize":
            yield from [_NORMALIZER] * bool(own["norm_obs"]) + ["NormalizeReward"] * bool(own["norm_reward"])
        elif type(env).__name__ != _CLIPPER or _hides_far_bounds(own["env"]):
            yield type(env).__name__
        if isinstance(env, AsyncVectorEnv):  # Its envs are in other processes, and print as <Outer<Inner<…>>>.
            yield from (name for name in re.findall(r"<(\w+)", env.call("__str__")[0]) if name != _CLIPPER)
        inner = [own.get("env"), own.get("venv"), *list(own.get("envs") or ())[:1]]
        env = next((each for each in inner if hasattr(each, "step")), None)


def _hides_far_bounds(clipped: Any) -> bool:
    """Whether outputs near 0, with noise of 1, would explore the actions of the `clipped` env badly."""
    space = spaces.from_gymnasium(vars(clipped).get("single_action_space", clipped.action_space))
    center, scale, _, _ = encoding.action_scaling(space, encoding.FIT)
    return bool(((abs(center) > 2) | (scale > 5) | (scale < 0.05)).any())


def warn(env_name: str, wrappers: tuple[str, ...], use: Use) -> None:
    """Say what is lost to this `use` of an env with `wrappers`, and what to do instead."""
    if _NORMALIZER in wrappers:
        warnings.warn(
            f"A wrapper normalises the observations of {env_name} (NormalizeObservation or VecNormalize), and its "
            "statistics stay inside it: they are lost to evaluation, a resumed run and any exported file. Remove it, "
            "and train with normalize_observations=True, which stores and exports them.",
            stacklevel=2,
        )
    if _CLIPPER in wrappers and use == "training":
        warnings.warn(
            f"{_CLIPPER} declares the actions of {env_name} unbounded, so the outputs are not fitted to its real "
            f"bounds, which are far from [-1, 1]. Remove {_CLIPPER}; actions are clipped to the bounds anyway.",
            stacklevel=2,
        )
    if not (changers := [k for k, name in enumerate(wrappers) if _REWARDS.match(name)]):
        return
    changer, inside = wrappers[changers[-1]], wrappers[changers[-1] :]
    if use == "evaluation":
        warnings.warn(
            f"{changer} changes the rewards of {env_name}, so evaluation does not give the env's own score. For that, "
            f"evaluate on the env without {changer}; in training, pass that one as eval_env.",
            stacklevel=2,
        )
    elif use == "training" and not set(inside) & set(_SCORES):
        instead = ", or use normalize_rewards=True in its place" if changer == "NormalizeReward" else ""
        warnings.warn(
            f"{changer} changes the rewards of {env_name}, so episode_return is not the env's own score. To log that "
            f"as env/score, put RecordEpisodeStatistics inside {changer}{instead}.",
            stacklevel=2,
        )
