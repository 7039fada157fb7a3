"""Vector envs as sessions: Gymnasium's in each of its autoreset modes, SuperSuit's and Stable-Baselines3's."""

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from jaxrl import spaces
from jaxrl._base import Action, Observation, UsageError, x64
from jaxrl.envs.host import infos, stacking, values, worker
from jaxrl.envs.host.infos import Info
from jaxrl.envs.host.sessions import View
from jaxrl.envs.jax.batched import Outcome
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import masks

Infos = Mapping[str, Any] | Sequence[Info]
"""The `info` of a vector env: arrays over the envs by key, or one dict for each env."""
_Step = tuple[Observation, Any, Any, Any, Infos]


def is_vector_env(env: object) -> bool:
    return isinstance(env, VectorEnv) or _is_baselines(env)


def _is_baselines(env: object) -> bool:
    """Whether `env` is a `VecEnv` of Stable-Baselines3. It does not import that package."""
    module = sys.modules.get("stable_baselines3.common.vec_env")
    return module is not None and isinstance(env, module.VecEnv)


class GymnasiumDriver:
    """How to call a vector env of Gymnasium's."""

    final_key = "final_obs"

    def __init__(self, env: Any) -> None:
        self.env, self.name = env, env.spec.id if getattr(env, "spec", None) else type(env.unwrapped).__name__

    @property
    def spaces(self) -> tuple[object, object]:
        """The observation space and the action space of one env."""
        return self.env.single_observation_space, self.env.single_action_space

    @property
    def mode(self) -> AutoresetMode:
        """The attribute comes first: in Gymnasium 1.3 all vector envs of a class share one `metadata`."""
        env = self.env
        mode = getattr(env, "autoreset_mode", None) or getattr(env.unwrapped, "autoreset_mode", None)
        return AutoresetMode(mode or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))

    def reset(self, seed: int | None) -> tuple[Observation, Infos]:
        return self.env.reset(seed=seed)

    def step(self, action: Action) -> _Step:
        return self.env.step(action)

    def has_method(self, name: str) -> bool:
        inner = self.env.unwrapped
        if hasattr(inner, "envs"):
            return worker.has_method(inner.envs[0], name)
        if hasattr(inner, "call"):  # Its envs are out of sight, and Taxi's `action_mask` takes a state.
            return name != "action_mask" and all(inner.call("has_wrapper_attr", name))
        return worker.has_method(inner, name)

    def call(self, name: str) -> Sequence[object]:
        """What the method `name` gives for each env."""
        inner = self.env.unwrapped
        return inner.call(name) if hasattr(inner, "call") else getattr(inner, name)()


class SuperSuitDriver(GymnasiumDriver):
    """Each agent of a PettingZoo env is one env. It subclasses Gymnasium's vector env, but follows an older one."""

    final_key = "terminal_observation"
    mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self.env, self.name = env, str(env.metadata.get("name", type(env).__name__))

    @property
    def spaces(self) -> tuple[object, object]:
        return self.env.observation_space, self.env.action_space


class BaselinesDriver(SuperSuitDriver):
    """A `VecEnv` of Stable-Baselines3. It has one flag for both kinds of ending, and keeps a reset's `info` apart."""

    def __init__(self, env: Any) -> None:
        self.env, self.name = env, type(env).__name__

    def reset(self, seed: int | None) -> tuple[Observation, Infos]:
        self.env.seed(seed)
        return self.env.reset(), self.env.unwrapped.reset_infos

    def step(self, action: Action) -> _Step:
        obs, reward, ended, rows = self.env.step(action)
        truncated = np.array([info.get("TimeLimit.truncated", False) for info in rows], bool)
        firsts = self.env.unwrapped.reset_infos
        rows = [
            {**firsts[b], self.final_key: info[self.final_key], "final_info": info} if ended[b] else info
            for b, info in enumerate(rows)
        ]
        return obs, reward, ended & ~truncated, ended & truncated, rows

    def has_method(self, name: str) -> bool:
        if hasattr(inner := self.env.unwrapped, "envs"):
            return worker.has_method(inner.envs[0], name)
        return name != "action_mask" and self.env.has_attr(name)

    def call(self, name: str) -> Sequence[object]:
        return self.env.env_method(name)


def driver_of(env: Any) -> GymnasiumDriver:
    if not _is_baselines(env):
        return GymnasiumDriver(env) if hasattr(env, "single_observation_space") else SuperSuitDriver(env)
    if isinstance(vars(env).get("venv"), VectorEnv):
        return driver_of(env.venv)
    if isinstance(env.unwrapped, VectorEnv):
        raise UsageError(
            f"Under {type(env).__name__}, SuperSuit's envs no longer tell a time limit from a true end; pass the "
            "vector env that base_class='gymnasium' gives."
        )
    return BaselinesDriver(env)


def row_of(batch: Infos | None, index: int, keys: Sequence[str] | None = None) -> dict[str, Any]:
    """The `info` of one env, with only the `keys` if they are given."""
    if not isinstance(batch, Mapping):
        return dict((batch and batch[index]) or {})
    row = {}
    for key in (key for key in keys or batch if key in batch and not str(key).startswith("_")):
        if f"_{key}" not in batch or batch[f"_{key}"][index]:
            row[key] = row_of(batch[key], index) if isinstance(batch[key], Mapping) else _entry(batch[key], index)
    return row


def _entry(column: Any, index: int) -> object:
    return column[index] if isinstance(column, np.ndarray | list | tuple) else column


class Vectorized:
    """A vector env as a session. Under next-step resets, the padding steps are marked invalid."""

    def __init__(self, env: Any, spec: EnvSpec, mask_source: masks.MaskSource, owned: bool) -> None:
        self._driver, self._spec, self._owned, self._count = driver_of(env), spec, owned, env.num_envs
        self._mode, self._reader = self._driver.mode, infos.MaskReader(spec, mask_source)
        self._acted_on = values.ActedOn(spec, mask_source)
        self._to_device = stacking.converter(spec.observation_space, self._count, spec.name)
        self._one_to_device = stacking.stacker(spec.observation_space, 1, spec.name)
        self._to_env = stacking.in_own_dtypes(spec.action_space)
        self._ended, self._all = np.zeros(self._count, bool), np.broadcast_to(True, self._count)

    @x64.as_the_user_set_it
    def reset(self, seed: int) -> View:
        obs, info = self._driver.reset(seed)
        self._ended = np.zeros_like(self._ended)
        if self._reader.method and not self._driver.has_method(self._reader.method):
            self._reader.read(None)
        return self._view(self._to_device(obs), self._masks(info, self._all), self._all)

    @x64.as_the_user_set_it
    def step(self, action: Action) -> tuple[View, Outcome, np.ndarray]:
        obs, reward, terminated, truncated, info = self._driver.step(self._to_env(action))
        obs = next_obs = self._to_device(obs)
        valid = ~self._ended if self._mode is AutoresetMode.NEXT_STEP else self._all
        reward = self._for_each(reward, np.float32, "reward")
        terminated = self._for_each(terminated, bool, "terminated flag") & valid
        truncated = self._for_each(truncated, bool, "truncated flag") & valid
        self._ended = ended = terminated | truncated
        if not ended.any():
            view = self._view(obs, self._masks(info, self._all), self._all)
            return view, Outcome(reward, obs, terminated, truncated), valid

        last = self._last_infos(info, ended)
        acts = self._all if self._mode is AutoresetMode.SAME_STEP else ~ended
        mask = self._masks(info, acts)
        if self._mode is AutoresetMode.SAME_STEP:
            next_obs = self._with_final_observations(obs, last)
            finals = {b: row.get("final_info") for b, row in last.items()}
        else:
            finals = {b: row for b, row in enumerate([] if mask is None else self._mask_infos(info)) if ended[b]}
        next_mask = self._reader.with_finals(mask, finals)
        if self._mode is AutoresetMode.DISABLED:
            obs, info = self._driver.env.reset(options={"reset_mask": ended.copy()})
            obs, acts = self._to_device(obs), self._all
            mask = None if mask is None else np.where(ended[:, None], self._masks(info, ended), mask)  # type: ignore[arg-type]
        metrics = infos.episode_metrics(
            {b: row | (row.get("final_info") or {}) for b, row in last.items()}, self._count
        )
        return self._view(obs, mask, acts), Outcome(reward, next_obs, terminated, truncated, metrics, next_mask), valid

    def close(self) -> None:
        if self._owned:
            self._driver.env.close()

    def _for_each(self, given: Any, dtype: type, what: str) -> np.ndarray:
        return values.one_for_each(given, dtype, (self._count,), f"The {what} of {self._spec.name}")

    def _last_infos(self, info: Infos, ended: np.ndarray) -> dict[int, dict[str, Any]]:
        keys = (*self._reader.wanted, "final_info")
        rows = {b: row_of(info, b, keys) if info else {} for b in np.flatnonzero(ended).tolist()}
        if isinstance(info, Mapping) and (key := self._driver.final_key) in info:
            return {b: row | {key: info[key][b]} for b, row in rows.items()}
        return rows

    def _with_final_observations(self, obs: Observation, last: Mapping[int, Mapping[str, Any]]) -> Observation:
        """SuperSuit gives none for an agent that ends before the others. What it shows is then its last one."""
        next_obs, space, key = copy.deepcopy(obs), self._spec.observation_space, self._driver.final_key
        for b, row in last.items():
            if key in row:
                finals = spaces.split(space, self._one_to_device([row[key]]))
                for batch, final in zip(spaces.split(space, next_obs), finals, strict=True):
                    batch[b] = final[0]
            elif not isinstance(self._driver, SuperSuitDriver):
                raise UsageError(f'{self._spec.name} resets in the same step but gives no info["{key}"]; add it.')
        return next_obs

    def _masks(self, info: Infos, acts: np.ndarray) -> np.ndarray | None:
        """[B, N]. Everything is allowed to an env whose action does not count, since it is about to be reset."""
        reader = self._reader
        if reader.key is None:
            for b in range(self._count) if info else ():
                reader.read(row_of(info, b, masks.NAMES))
            return None
        rows = [row if acts[b] else {reader.key: None} for b, row in enumerate(self._mask_infos(info))]
        return np.array(list(map(reader.read, rows)))

    def _mask_infos(self, info: Infos) -> list[dict[str, Any]]:
        """For each env, an `info` that has any mask that it gives."""
        key, method = str(self._reader.key), self._reader.method
        if method:
            return [{key: mask} for mask in self._driver.call(method)]
        return [row_of(info, b, [key]) for b in range(self._count)]

    def _view(self, obs: Observation, mask: np.ndarray | None, acts: np.ndarray) -> View:
        if self._acted_on.has_checks:
            self._acted_on.check(spaces.map_leaves(lambda _, x: x[acts], self._spec.observation_space, obs))
        return View(obs, mask)
