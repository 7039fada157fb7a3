"""Tuned settings that `jaxrl train` starts from: by env id in a YAML file for each algorithm, or by kind of env."""

import sys
from collections.abc import Collection
from importlib import resources
from typing import Any, NamedTuple

import yaml

from jaxrl import maddpg, ppo, sac, spaces, td3  # Importing an algorithm registers its builders.
from jaxrl._base import UsageError, checks, records, settings, suggest
from jaxrl.core import Agent, builders
from jaxrl.envs import EnvSpec, registry
from jaxrl.experience import source_of
from jaxrl.networks import Network
from jaxrl.policies import is_normalized
from jaxrl.spaces import images

__all__ = ["Preset", "load"]

_KINDS = "kinds"
# With memory, minibatches are made of sequences, whose number a preset cannot know. `init_from` may bring memory.
_DECIDE_THE_SIZES = ("rollout_length", "sequence_length", "network.memory_size", "init_from")


class Preset(NamedTuple):
    """An agent and the number of steps that it was tuned for. Train it with `jaxrl.train(*preset)`."""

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


def has_kinds(algorithm: str) -> bool:
    return algorithm in _table(_KINDS)


def for_kind(
    algorithm: str, spec: EnvSpec, changed: Collection[str] = (), num_envs: int | None = None
) -> tuple[str, dict[str, Any]]:
    """The kind of an env, and the preset for that kind, in the form that `find` returns.

    The preset is compatible with any settings that the algorithm's defaults are compatible with.

    `changed` also names the fields of a network, as "network.hidden". `num_envs` is None unless the user gives it.
    """
    observed = spec.observation_space
    leaves = spaces.leaves(images.laid_out(observed, images.guessed(observed)))
    if any(isinstance(leaf, spaces.Box) and leaf.is_image for leaf in leaves):
        kind = "pixels"
    else:
        kind = "continuous control" if spaces.continuous_size(spec.action_space) else "discrete actions"
    preset, defaults = _table(_KINDS)[algorithm][kind], settings.defaults(builders.ALGORITHMS[algorithm])
    dropped = {"network"} if "init_from" in changed or "target" in changed else set()
    # New statistics would change what the weights of `init_from` see. Bytes, such as a console's RAM, are scaled
    # already, and normalising one that never changes would blow its rounding up past the tolerance of an export.
    vectors = [leaf for leaf in leaves if isinstance(leaf, spaces.Box) and is_normalized(leaf)]
    if "init_from" in changed or not vectors or any(leaf.is_pixels for leaf in vectors):
        dropped.add("normalize_observations")
    if any(name in changed for name in _DECIDE_THE_SIZES):
        dropped |= {"rollout_length", "num_minibatches"}
    if num_envs is not None and "rollout_length" in preset:
        # About as many steps in an update, in multiples of the default length: what divides that divides these.
        unit, steps = defaults["rollout_length"], preset["rollout_length"] * defaults["num_envs"]
        preset["rollout_length"] = unit * max(steps // (unit * num_envs), 1)
    return kind, {name: value for name, value in preset.items() if name not in dropped}


def load(algorithm: str, env_id: str, **changes: object) -> Preset:
    """The agent and the steps that `jaxrl train` would use. `changes` override the preset's settings.

    An env without a preset of its own gets the one for its kind, and a notice says which. For such an env, `env_id` may
    be anything that `jaxrl.envs.make` takes.

    >>> load("ppo", "CartPole-v1", num_envs=8)
    Preset(agent=Agent(ppo on CartPole-v1, 8 envs × 32 steps), steps=100000)
    """
    algorithm, implied = builders.resolve(algorithm)
    changes = implied | changes
    changed = [name for name, value in changes.items() if value is not None]
    preset = records.decode(find(algorithm, str(env_id), changed), {})
    if not preset and not has_kinds(algorithm):
        raise UsageError(f"There is no {algorithm} preset for {env_id!r}; {suggest(env_id, _table(algorithm))}")
    env = registry.make(env_id, **preset.pop("env", {}))
    if not preset:
        changed += ["network.memory_size"] if getattr(changes.get("network"), "memory_size", 0) else []
        num_envs = checks.count("num_envs", changes["num_envs"]) if "num_envs" in changed else None
        spec = registry.describe(env)
        kind, preset = for_kind(algorithm, spec, changed, source_of(env, spec).fixed_num_envs or num_envs)
        print(f"{spec.name} has no {algorithm} preset of its own, so it gets the one for {kind}.", file=sys.stderr)
    steps = preset.pop("steps")
    preset |= {name: Network(**value) for name, value in preset.items() if name.endswith("network")}
    return Preset(builders.build(builders.ALGORITHMS[algorithm], env, preset | changes), steps)


def _table(name: str) -> dict[str, Any]:
    file = resources.files(__name__) / f"{name}.yaml"
    return yaml.safe_load(file.read_text("utf-8")) if file.is_file() else {}
