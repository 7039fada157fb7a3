"""A PettingZoo parallel env as one Gymnasium env with Dict spaces and a vector of rewards."""

import re
import sys
from collections.abc import Callable, Hashable
from typing import Any

import gymnasium
import numpy as np

from jaxrl._base import Action, Observation, PyTree, UsageError
from jaxrl.envs.host import modules
from jaxrl.envs.host.infos import PRESENCE

PREFIX = "pettingzoo:"
_PACKAGES = ("mpe2", "pettingzoo.sisl", "pettingzoo.butterfly", "pettingzoo.atari", "pettingzoo.classic")
_HINT = "name the module that has parallel_env, such as pettingzoo:mpe2.simple_spread_v4."


class AllAgents(gymnasium.Env):
    """All agents as one env, whose episode lasts until the last agent has left.

    An absent agent repeats its last observation and gets no reward.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.agents = env, tuple(map(str, env.possible_agents))
        self.name = str(getattr(env, "metadata", {}).get("name", type(env.unwrapped).__name__))
        self._ids = dict(zip(self.agents, env.possible_agents, strict=True))
        self.observation_space = gymnasium.spaces.Dict([(n, env.observation_space(k)) for n, k in self._ids.items()])
        self.action_space = gymnasium.spaces.Dict([(name, env.action_space(k)) for name, k in self._ids.items()])
        self._shown: dict[str, Observation] = {}
        self._live: set[Hashable] = set()
        self._has_list = False

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Observation, dict[str, PyTree]]:
        obs, infos = self.env.reset(seed=seed, options=options)
        self._has_list = bool(getattr(self.env, "agents", None))
        self._shown = {name: _blank(self.env.observation_space(k)) for name, k in self._ids.items() if k not in obs}
        self._live = self._listed()
        self._check(self._live.difference(obs), "has no observation after a reset; give it one")
        return self._observed(obs), self._info(infos)

    def step(self, action: Action) -> tuple[Observation, PyTree, bool, bool, dict[str, PyTree]]:
        acted, listed = self._live, self._listed()
        obs, rewards, terminations, truncations, infos = self.env.step(
            {key: action[name] for name, key in self._ids.items() if key in listed}
        )
        terminated = {key for key in acted if terminations.get(key)}
        truncated = {key for key in acted - terminated if truncations.get(key)}
        # Some envs go on listing an agent that has left, and some never show it again.
        ended = {key for key in self._ids.values() if terminations.get(key) or truncations.get(key)}
        self._live = self._listed().intersection(obs) - ended
        self._check(acted - self._live - ended, "is gone without being terminated or truncated; say which")
        self._check(acted.difference(rewards), "acted and got no reward; give it one, also as it leaves")
        reward = np.array([rewards[key] if key in acted else 0 for key in self._ids.values()], np.float32)
        presence = np.array([[key in group for key in self._ids.values()] for group in (acted, self._live | truncated)])
        is_over, is_cut = not self._live, bool(truncated)
        info = self._info(infos) | {PRESENCE: presence}
        return self._observed(obs), reward, is_over and not is_cut, is_over and is_cut, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _listed(self) -> set[Hashable]:
        listed = set(self.env.agents if self._has_list else self._ids.values())
        if unknown := listed.difference(self._ids.values()):
            raise UsageError(f"{self.name} has the agent {unknown.pop()!r}, so list it in `possible_agents` too.")
        return listed

    def _check(self, culprits: set[Hashable], fault: str) -> None:
        if culprits:
            raise UsageError(f"In {self.name}, the agent {min(map(str, culprits))} {fault}.")

    def _observed(self, obs: dict[Hashable, PyTree]) -> dict[str, PyTree]:
        self._shown = {name: obs[key] if key in obs else self._shown[name] for name, key in self._ids.items()}
        return self._shown

    def _info(self, infos: dict[Hashable, dict[str, PyTree]]) -> dict[str, PyTree]:
        """The mask of each agent that acts next, by name, if any of them has one."""
        given = {name: infos.get(key) or {} for name, key in self._ids.items() if key in self._live}
        masks = {name: given.get(name, {}).get("action_mask") for name in self.agents}
        return {"action_mask": None if all(mask is None for mask in masks.values()) else masks}


def _blank(space: gymnasium.Space) -> Observation:
    """A value of `space` that stands in for an agent which has not been seen yet."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(map(_blank, space))
    zeros = np.zeros(space.shape or (), space.dtype)
    if isinstance(space, gymnasium.spaces.Box):
        return zeros.clip(space.low, space.high)
    return zeros + getattr(space, "start", 0)


def is_pettingzoo(env: object) -> bool:
    """Whether `env` is a live PettingZoo env of either kind. Nothing is imported to find out.

    One that is a Gymnasium env as well, as the single-agent wrapper of PettingZoo's tutorials is, counts as that.
    """
    if isinstance(env, gymnasium.Env):
        return False
    package = sys.modules.get("pettingzoo")
    return package is not None and isinstance(env, package.ParallelEnv | package.AECEnv)


def adapted(env: Any) -> Any:
    """A PettingZoo env as a Gymnasium one. Anything else is left as it is."""
    if not is_pettingzoo(env):
        return env
    if isinstance(env, sys.modules["pettingzoo"].AECEnv):
        raise UsageError(f"{env} is turn-based, but all agents must act at once; use its parallel_env, if it has one.")
    return AllAgents(env)


def find(name: str) -> str:
    """The id in full for `pettingzoo:module`, once the module is imported. A bare name is sought in the packages."""
    module = name.removeprefix(PREFIX).replace("/", ".")
    if not re.fullmatch(r"\w+(\.\w+)*", module):
        raise UsageError(f"Unknown env {name!r}; {_HINT}")
    for candidate in (module, f"pettingzoo.{module}", *(f"{package}.{module}" for package in _PACKAGES)):
        found = modules.imported(candidate, name)
        if hasattr(found, "parallel_env"):
            return PREFIX + candidate
        if hasattr(found, "env"):
            raise UsageError(f"{name} is turn-based, but all agents must act at once; use an env with a parallel_env.")
    raise UsageError(f"Unknown env {name!r}; install pettingzoo and the env's package, and {_HINT}")


def is_known(env_id: str) -> bool:
    """Whether `pettingzoo:module` names a module of PettingZoo or of mpe2."""
    return env_id.removeprefix(PREFIX).rpartition(".")[0] in _PACKAGES


def constructor(full_id: str) -> Callable[..., object]:
    """The `parallel_env` of an id from `find`. An id may come from a file, so only the known packages are imported."""
    module = full_id.removeprefix(PREFIX)
    if is_known(full_id):
        module = find(full_id).removeprefix(PREFIX)
    if not hasattr(sys.modules.get(module), "parallel_env"):
        raise UsageError(f"The env {full_id!r} is in a module that is not imported; import {module} first.")
    return sys.modules[module].parallel_env
