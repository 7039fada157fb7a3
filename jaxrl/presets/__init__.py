"""Tuned settings that `jaxrl train` starts from: one YAML file for each algorithm, keyed by env id."""

from collections.abc import Collection
from importlib import resources
from typing import Any, NamedTuple

import yaml

from jaxrl import maddpg, ppo  # Importing an algorithm registers its builders.
from jaxrl._base import UsageError, checks, records, suggest
from jaxrl.core import Agent, builders
from jaxrl.envs import registry
from jaxrl.networks import Network

__all__ = ["Preset", "load"]


class Preset(NamedTuple):
    """An agent and the steps that it was tuned for, in the order that `train` takes them."""

    agent: Agent
    steps: int


def find(algorithm: str, env_id: str, changed: Collection[str] = ()) -> dict[str, Any]:
    """The preset as plain data, in the form of a settings file; empty if there is none.

    `changed` names the settings that the user gives. `init_from` and `target` each bring a network of their own.

    >>> find("ppo", "gymnasium:CartPole-v1") == find("ppo", "CartPole-v1") != {}
    True
    """
    preset = _table(algorithm).get(env_id.removeprefix("gymnasium:"), {})
    if "init_from" in changed or "target" in changed:
        preset.pop("network", None)
    return preset


def load(algorithm: str, env_id: str, **changes: object) -> Preset:
    """What `jaxrl train` would train. `changes` are arguments of the builder that replace the preset's.

    >>> load("ppo", "CartPole-v1", num_envs=8)
    Preset(agent=Agent(ppo on CartPole-v1, 8 envs × 32 steps), steps=100000)
    """
    algorithm = checks.choice("algorithm", algorithm, builders.ALGORITHMS)
    changed = [name for name, value in changes.items() if value is not None]
    settings = records.decode(find(algorithm, str(env_id), changed), {})
    if not settings:
        raise UsageError(f"There is no {algorithm} preset for {env_id!r}; {suggest(env_id, _table(algorithm))}")
    steps, env = settings.pop("steps"), registry.make(env_id, **settings.pop("env", {}))
    settings |= {name: Network(**value) for name, value in settings.items() if name.endswith("network")}
    return Preset(builders.build(builders.ALGORITHMS[algorithm], env, settings | changes), steps)


def _table(algorithm: str) -> dict[str, Any]:
    file = resources.files(__name__) / f"{algorithm}.yaml"
    return yaml.safe_load(file.read_text("utf-8")) if file.is_file() else {}
