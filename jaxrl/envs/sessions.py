"""Live Gymnasium envs behind one interface, whichever way they reset."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from jaxrl import checks, encoding, spaces
from jaxrl.envs.batched import Outcome
from jaxrl.envs.protocol import EnvSpec
from jaxrl.errors import UsageError


class View(NamedTuple):
    """What B envs show now: `obs` [B, ...], and `mask` [B, N] or None."""

    obs: Any
    mask: np.ndarray | None


class Session(Protocol):
    """B running envs. All arrays are NumPy, batch first, and belong to the caller."""

    def reset(self, seed: int) -> View:
        """Start a new episode everywhere. Env b gets `seed + b`."""

    def step(self, action: Any) -> tuple[View, Outcome, np.ndarray]:
        """What to act on next, what happened, and which rows [B] are real transitions."""

    def close(self) -> None: ...


def _converter(space: spaces.Space, dtype_of: Callable[[spaces.Leaf], Any]) -> Callable[[Any], Any]:
    """A function that copies a batch of `space` into new arrays. The usual single array takes a short cut."""
    if isinstance(space, spaces.Leaf):
        dtype = dtype_of(space)
        return lambda batch: np.array(batch, dtype)
    return lambda batch: spaces.map_leaves(lambda leaf, array: np.array(array, dtype_of(leaf)), space, batch)


def read_mask(spec: EnvSpec, mask: Any) -> np.ndarray:
    """One env's `info["action_mask"]` as bool [N]. None allows everything."""
    width = sum(spaces.branches(spec.action_space))
    if mask is None:
        return np.ones(width, bool)
    flat = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
    if flat.size != width:
        raise UsageError(
            f"The action mask of {spec.name} has {flat.size} entries, but its discrete actions have {width} choices; "
            "give one entry for each, with the branches joined."
        )
    return flat != 0


def _first_view(spec: EnvSpec, obs: Any, mask: np.ndarray | None) -> View:
    """Shapes are checked after a reset only, which keeps the cost out of the steps."""
    for leaf, batch in zip(spaces.leaves(spec.observation_space), spaces.split(spec.observation_space, obs), strict=True):
        checks.shape(f"The observation of {spec.name}", batch[0], leaf.shape)
    return View(obs, mask)


def _late_mask(spec: EnvSpec) -> UsageError:
    return UsageError(f'{spec.name} gives info["action_mask"] in step but not in reset; give it in both.')


class InProcess:
    """Single envs, stepped in turn. This is about twice as fast as Gymnasium's `SyncVectorEnv` on a light env."""

    def __init__(self, envs: Sequence[gymnasium.Env], spec: EnvSpec) -> None:
        self._envs, self._spec = envs, spec
        self._to_device = _converter(spec.observation_space, encoding.device_dtype)
        self._to_env = _converter(spec.action_space, lambda leaf: leaf.dtype)
        self._plain_obs = isinstance(spec.observation_space, spaces.Leaf)
        self._plain_action = isinstance(spec.action_space, spaces.Leaf)
        self._all_valid = np.ones(len(envs), bool)

    def reset(self, seed: int) -> View:
        obs, infos = zip(*(env.reset(seed=seed + index) for index, env in enumerate(self._envs)), strict=True)
        return _first_view(self._spec, self._stack(obs), self._masks(infos))

    def step(self, action: Any) -> tuple[View, Outcome, np.ndarray]:
        results = [env.step(row) for env, row in zip(self._envs, self._rows(action), strict=True)]
        if len(results[0]) != 5:
            raise UsageError(f"{self._spec.name}.step must return (obs, reward, terminated, truncated, info).")
        rows, rewards, terminated, truncated, infos = zip(*results, strict=True)
        obs = next_obs = self._stack(rows)
        if any(terminated) or any(truncated):
            pairs = zip(self._envs, results, strict=True)
            after = [env.reset() if result[2] or result[3] else result[::4] for env, result in pairs]
            rows, infos = zip(*after, strict=True)
            obs = self._stack(rows)
        reward = np.array(rewards, np.float32).reshape(-1, *self._spec.reward_shape)
        outcome = Outcome(reward, next_obs, np.array(terminated, bool), np.array(truncated, bool))
        return View(obs, self._masks(infos)), outcome, self._all_valid

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _rows(self, action: Any) -> Any:
        action, space = self._to_env(action), self._spec.action_space
        if self._plain_action:
            return action.tolist() if isinstance(space, spaces.Discrete) and not space.shape else _rows(space, action)
        columns = map(_rows, spaces.leaves(space), spaces.split(space, action))
        return [spaces.join(space, row) for row in zip(*columns, strict=True)]

    def _stack(self, rows: Sequence[Any]) -> Any:
        if self._plain_obs:
            return self._to_device(rows)
        space = self._spec.observation_space
        return self._to_device(spaces.join(space, zip(*(spaces.split(space, row) for row in rows), strict=True)))

    def _masks(self, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if self._spec.masked:
            return np.array([read_mask(self._spec, info.get("action_mask")) for info in infos])
        if "action_mask" in infos[0]:
            raise _late_mask(self._spec)
        return None


def _rows(leaf: Any, batch: np.ndarray) -> list[Any]:
    """The rows of `batch`. A Box of no axes stays an array, as its space demands."""
    return [batch[index, ...] for index in range(len(batch))] if isinstance(leaf, spaces.Box) else list(batch)


class Vectorized:
    """A Gymnasium vector env in any autoreset mode. Under next-step resets, the filler steps are marked invalid."""

    def __init__(self, env: VectorEnv, spec: EnvSpec, owned: bool) -> None:
        self._env, self._spec, self._owned = env, spec, owned
        self._mode = autoreset_mode(env)
        self._to_device = _converter(spec.observation_space, encoding.device_dtype)
        self._to_env = _converter(spec.action_space, lambda leaf: leaf.dtype)
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self, seed: int) -> View:
        obs, info = self._env.reset(seed=seed)
        self._ended = np.zeros_like(self._ended)
        return _first_view(self._spec, self._to_device(obs), self._masks(info))

    def step(self, action: Any) -> tuple[View, Outcome, np.ndarray]:
        obs, reward, terminated, truncated, info = self._env.step(self._to_env(action))
        obs = next_obs = self._to_device(obs)
        mask = self._masks(info)
        valid = ~self._ended if self._mode is AutoresetMode.NEXT_STEP else np.ones_like(self._ended)
        terminated, truncated = np.array(terminated, bool) & valid, np.array(truncated, bool) & valid
        self._ended = ended = terminated | truncated
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            next_obs, space = copy.deepcopy(obs), self._spec.observation_space
            for index in np.flatnonzero(ended):
                finals = spaces.split(space, info["final_obs"][index])
                for batch, final in zip(spaces.split(space, next_obs), finals, strict=True):
                    batch[index] = final
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            obs, info = self._env.reset(options={"reset_mask": ended.copy()})
            obs = self._to_device(obs)
            mask = None if mask is None else np.where(ended[:, None], self._masks(info), mask)  # type: ignore[arg-type]
        return View(obs, mask), Outcome(np.array(reward, np.float32), next_obs, terminated, truncated), valid

    def close(self) -> None:
        if self._owned:
            self._env.close(terminate=True)

    def _masks(self, info: dict[str, Any]) -> np.ndarray | None:
        if not self._spec.masked:
            if "action_mask" in info:
                raise _late_mask(self._spec)
            return None
        given = info.get("_action_mask", np.full(len(self._ended), "action_mask" in info))
        return np.array([read_mask(self._spec, info["action_mask"][b] if has else None) for b, has in enumerate(given)])


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """The attribute comes first: in Gymnasium 1.3 all vector envs of a class share one `metadata`."""
    mode = getattr(env, "autoreset_mode", None) or getattr(env.unwrapped, "autoreset_mode", None)
    return AutoresetMode(mode or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
