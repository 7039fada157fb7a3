"""Looking for an action mask beside the observation of a host env that has just been reset."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import masks

# These are never used as masks, only reported. They may be lists of actions, need an argument or be out of date.
_HINTS = (*masks.NAMES, "get_action_mask", "valid_action_mask", "legal_actions", "valid_actions", "legal_moves")


def find(spec: EnvSpec, info: Mapping[str, Any], by_method: Mapping[str, Callable[[], object]]) -> dict[str, Any]:
    """The fields of a `HostEnv` for the first mask that the env offers, in its `info` or by a method."""
    if info.get("action_mask") is not None:
        masks.flatten(spec.action_space, info["action_mask"], f"The action mask of {spec.name}")
        return {"spec": dataclasses.replace(spec, masked=True)}
    given = [key for key in (*masks.NAMES, *masks.LOOSE_NAMES) if info.get(key) is not None]
    offers = {f"env.{name}": method for name, method in by_method.items()}
    offers |= {f"info.{key}": functools.partial(info.get, key) for key in given}
    for source, get in offers.items() if spaces.branches(spec.action_space) else ():
        try:
            masks.flatten(spec.action_space, get(), f"The action mask {source} of {spec.name}")
        except Exception as error:
            if source.partition(".")[2] in masks.LOOSE_NAMES:
                continue
            fault = str(error) if isinstance(error, UsageError) else f"{source} of {spec.name} raised {error!r}; fix it"
            # The user may yet choose another source, or none, so this is raised only when the mask is taken.
            return {"spec": spec, "mask": source, "mask_fault": fault}
        return {"spec": spec, "mask": source}
    return {"spec": spec}


def hint(spec: EnvSpec, env: gymnasium.Env, info: Mapping[str, Any]) -> str:
    """Where `env` has something that looks like a mask but is not read as one. Empty if it has nothing of the kind."""
    if not spaces.branches(spec.action_space) or masks.find_in_observation(spec.observation_space, spec.action_space):
        return ""
    inner = getattr(env.unwrapped, "observation_space", None)
    if isinstance(inner, gymnasium.spaces.Dict) and set(inner) & set(masks.NAMES):
        return "its observation, before a wrapper flattens or drops it"
    keys = getattr(spec.observation_space, "keys", ())
    found = [f"obs.{name}" for name in _HINTS if name in keys]
    found += [f"info.{name}" for name in _HINTS if info.get(name) is not None]
    found += [f"env.{name}" for name in _HINTS if name in {*dir(env), *dir(env.unwrapped)}]
    return found[0] if found else ""
