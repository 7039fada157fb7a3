"""A PettingZoo parallel env as one Gymnasium env with Dict spaces and a vector of rewards."""

import re
import sys
from collections.abc import Callable, Hashable
from typing import Any

import gymnasium
import numpy as np

from jaxrl._base import Action, Observation, PyTree, UsageError
from jaxrl.envs.host import modules

PREFIX = "pettingzoo:"
_PACKAGES = ("mpe2", "pettingzoo.sisl", "pettingzoo.butterfly", "pettingzoo.atari", "pettingzoo.classic")
_HINT = "name the module that has parallel_env, such as pettingzoo:mpe2.simple_spread_v4."


class AllAgents(gymnasium.Env):
    """Every agent acts at every step, and an episode ends for all of them at once."""

    def __init__(self, env: Any) -> None:
        self.env, self.agents = env, tuple(map(str, env.possible_agents))
        self.name = str(getattr(env, "metadata", {}).get("name", type(env.unwrapped).__name__))
        self._ids = dict(zip(self.agents, env.possible_agents, strict=True))
        self.observation_space = gymnasium.spaces.Dict([(n, env.observation_space(k)) for n, k in self._ids.items()])
        self.action_space = gymnasium.spaces.Dict([(name, env.action_space(k)) for name, k in self._ids.items()])

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Observation, dict[str, PyTree]]:
        obs, infos = self.env.reset(seed=seed, options=options)
        return self._by_name(obs), self._info(infos)

    def step(self, action: Action) -> tuple[Observation, PyTree, bool, bool, dict[str, PyTree]]:
        obs, rewards, terminations, truncations, infos = self.env.step({k: action[n] for n, k in self._ids.items()})
        terminated, truncated = self._by_name(terminations), self._by_name(truncations)
        gone = [name for name in self.agents if terminated[name] or truncated[name]]
        if 0 < len(gone) < len(self.agents):
            raise self._refusal(f"{gone[0]} left an episode of {self.name} before the others")
        reward, is_over = np.array(list(self._by_name(rewards).values()), np.float32), all(terminated.values())
        return self._by_name(obs), reward, is_over, bool(gone) and not is_over, self._info(infos)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _by_name(self, values: dict[Hashable, PyTree]) -> dict[str, PyTree]:
        for name, key in self._ids.items():
            if key not in values:
                raise self._refusal(f"{name} is absent from a step of {self.name}")
        return {name: values[key] for name, key in self._ids.items()}

    def _info(self, infos: dict[Hashable, dict[str, PyTree]]) -> dict[str, PyTree]:
        """Each agent's mask by name, if any of them has one."""
        masks = {name: (infos.get(key) or {}).get("action_mask") for name, key in self._ids.items()}
        return {"action_mask": None if all(mask is None for mask in masks.values()) else masks}

    def _refusal(self, what: str) -> UsageError:
        return UsageError(f"{what}; all agents must stay to the end, so wrap it, e.g. in SuperSuit's black_death_v3.")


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
