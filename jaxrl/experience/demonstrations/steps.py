"""The record of an expert's steps, as the add-ons hold it."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, Observation, PathLike, PyTree, UsageError, checks, records, settings, x64
from jaxrl._base.parts import Part
from jaxrl.envs.unity.demo import TIMINGS
from jaxrl.experience.demonstrations import fitting, minari, playing, storage
from jaxrl.networks import Model
from jaxrl.policies import AnyPolicy, Policy


@records.register("demonstrations")
class Demonstrations(Part):
    """N steps of an expert, with the episodes one after another, for `BehaviorCloning` and `GAIL`.

    >>> Demonstrations(np.zeros((5, 3)), np.ones((5, 1)), ended=[0, 0, 1, 0, 1])
    Demonstrations(5 steps, 2 episode ends)

    Attributes:
        obs: raw observations [N, ...], in the structure of their space.
        action: the expert's action at each observation, [N, ...]. `GAIL(use_actions=False)` does not need it.
        ended: [N], true at the last step of an episode, whether it terminated or was truncated. None marks no ends.
        observation_space: the Gymnasium space that the observations were recorded in, if it is known.
        action_space: the Gymnasium space of the actions, if it is known. An env with other bounds or choices is then
            refused.
    """

    obs: Observation
    action: Action = None
    ended: Any = None
    _: KW_ONLY
    observation_space: Any = struct.field(pytree_node=False, default=None)
    action_space: Any = struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        obs, action = _arrays("obs", self.obs), None if self.action is None else _arrays("action", self.action)
        count = len(next(iter(jax.tree.leaves(obs)), ()))
        ended = np.zeros(count, bool) if self.ended is None else _array("ended", self.ended) != 0
        shapes = jax.tree.map(np.shape, {"obs": obs, "action": action, "ended": ended})
        if not count or ended.ndim != 1 or any(len(leaf) != count for leaf in jax.tree.leaves((obs, action, ended))):
            raise UsageError(
                f"The demonstrations have the shapes {shapes}; give each the same number of steps, at least one, on "
                "its first axis. Leave out the observation after an episode's last action."
            )
        vars(self).update(obs=obs, action=action, ended=ended)
        for name in ("observation_space", "action_space"):
            if (space := getattr(self, name)) is not None:
                vars(self)[name] = spaces.from_gymnasium(space, name)

    @classmethod
    @x64.off
    def from_policy(
        cls, policy: Policy, env: object, episodes: int = 25, seed: int = 0, *, sample: bool = False
    ) -> "Demonstrations":
        """Record whole episodes of `policy` in `env`, which is anything that `jaxrl.envs.make` takes.

        The policy acts deterministically, unless `sample` is true.
        """
        episodes, seed = checks.count("episodes", episodes), checks.count("seed", seed, minimum=0)
        return cls(**playing.play(policy, env, episodes, seed, checks.flag("sample", sample))._asdict())

    @classmethod
    def load(cls, source: Any, *, action_taken: str = "auto") -> "Demonstrations":
        """Load demonstrations from a file or a dataset. Nothing is downloaded, and no code from a file is run.

        Args:
            source: an .npz file, a .demo file or a folder of .demo files; or a Minari dataset, its folder, or
                "minari:" and its id.
            action_taken: whether the action in a record of a .demo file was taken "before" or "after" that record's
                observation. "auto" detects it from the file.
        """
        timing = checks.choice("action_taken", action_taken, TIMINGS)
        if not (is_minari := minari.recognizes(source)) and not isinstance(source, str | os.PathLike):
            raise UsageError(f"Cannot load demonstrations from a {type(source).__name__}; give a path or a dataset.")
        if timing != "auto" and (is_minari or storage.is_npz(Path(source))):
            raise UsageError(f"action_taken={timing!r} is only for .demo files; leave it out.")
        return cls(**(minari.read(source) if is_minari else storage.read(Path(source), timing))._asdict())

    def save(self, path: PathLike) -> None:
        """Write an .npz file, which `load` and the command read."""
        storage.write(Path(path), storage.Recording(**records.fields(self)))

    def fitted(self, model: Model, name: str, needs_actions: bool = True) -> "Demonstrations":
        """In the structure and the dtypes of the model's spaces, without what only the critic sees."""
        owner = f"the demonstrations of {name!r}"
        if needs_actions and self.action is None:
            raise UsageError(f"There are no actions in {owner}; give them, or use GAIL(use_actions=False).")
        obs = fitting.observations(self.obs, self.observation_space, model, owner)
        action = fitting.actions(self.action, self.action_space, model.action_space, owner) if needs_actions else None
        return Demonstrations(
            obs, action, self.ended, observation_space=model.actor_space, action_space=model.action_space
        )

    def rows(self, indices: Array) -> tuple[Observation, Action, Array]:
        """`obs`, `action` and `ended`, each [*indices.shape, ...]."""
        return jax.tree.map(lambda leaf: jnp.take(leaf, indices, 0, mode="clip"), (self.obs, self.action, self.ended))

    def __len__(self) -> int:
        return self.ended.shape[-1]

    def __repr__(self) -> str:
        ends = f", {self.ended.sum():,} episode ends" if isinstance(self.ended, np.ndarray) else ""
        return f"Demonstrations({np.size(self.ended):,} steps{ends})"


def declared() -> Any:
    """The setting `demonstrations` of an add-on."""
    meaning = "a `Demonstrations`, or anything that `Demonstrations.load` takes, such as a path."
    return settings.setting(MISSING, _checked, meaning)


def _checked(name: str, value: object) -> Demonstrations:
    if isinstance(value, Demonstrations):
        return value
    if isinstance(value, AnyPolicy):
        raise UsageError(f"{name} is a policy; record its episodes with Demonstrations.from_policy(policy, env).")
    if not (isinstance(value, str | os.PathLike) or minari.recognizes(value)):
        raise UsageError(
            f"{name} is a {type(value).__name__}; pass Demonstrations(obs, action, ended), a path or a Minari dataset."
        )
    return Demonstrations.load(value)


def _arrays(name: str, value: object) -> PyTree:
    """Dicts and tuples are the structure of a space, and anything else, such as a list of rows, is an array."""
    if isinstance(value, Mapping):
        return {str(key): _arrays(f"{name}.{key}", part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_arrays(f"{name}.{index}", part) for index, part in enumerate(value))
    return _array(name, value)


def _array(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UsageError(
            f"The demonstrations' {name} is not an array of numbers with a row for each step; join the episodes with "
            "np.concatenate, and give a Dict or a Tuple space as a dict or a tuple of such arrays."
        )
    if array.dtype.kind == "f" and not (is_finite := np.abs(array) <= np.finfo(np.float32).max).all():
        place = tuple(np.argwhere(~is_finite)[0])
        raise UsageError(f"The demonstrations' {name} holds {array[place]} at step {place[0]}; leave that step out.")
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
