"""Live Gymnasium envs behind one interface, whichever way they reset."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, SupportsFloat

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from jaxrl import spaces
from jaxrl._base import Action, Observation, UsageError, checks
from jaxrl.envs.host import stacking
from jaxrl.envs.host.worker import Worker
from jaxrl.envs.jax.batched import Outcome
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import encoding

Info = dict[str, Any]


class View(NamedTuple):
    """What B envs show now: `obs` [B, ...], and `mask` [B, N] or None."""

    obs: Observation
    mask: np.ndarray | None


class Session(Protocol):
    """B running envs. All arrays are NumPy, batch first, and never changed afterwards."""

    def reset(self, seed: int) -> View:
        """Start a new episode everywhere. Env b gets `seed + b`."""

    def step(self, action: Action) -> tuple[View, Outcome, np.ndarray]:
        """What to act on next, what happened, and which rows [B] are real transitions."""

    def close(self) -> None: ...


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


def _check_shapes(spec: EnvSpec, obs: Observation, batch: tuple[int, ...] = ()) -> None:
    """This is done after a reset only, which keeps the cost out of the steps."""
    space = spec.observation_space
    for leaf, array in zip(spaces.leaves(space), spaces.split(space, obs), strict=True):
        checks.shape(f"The observation of {spec.name}", array, batch + leaf.shape)


def _late_mask(spec: EnvSpec) -> UsageError:
    return UsageError(f'{spec.name} gives info["action_mask"] in step but not in reset; give it in both.')


class InProcess:
    """Single envs, stepped in turn. This is about twice as fast as Gymnasium's `SyncVectorEnv` on a light env."""

    def __init__(self, envs: Sequence[Any], spec: EnvSpec) -> None:
        self._envs, self._spec = envs, spec
        self._rows, self._stack = stacking.unstacker(spec.action_space), stacking.stacker(spec.observation_space)
        self._reward_shape = (len(envs), *spec.reward_shape)
        self._all, self._none = np.broadcast_to(True, len(envs)), np.broadcast_to(False, len(envs))

    def reset(self, seed: int) -> View:
        obs, infos = zip(*self._reset_each({b: seed + b for b in range(len(self._envs))}), strict=True)
        for row in obs:
            _check_shapes(self._spec, row)
        return View(self._stack(obs), self._masks(infos))

    def step(self, action: Action) -> tuple[View, Outcome, np.ndarray]:
        results = self._step_each(self._rows(action))
        if len(results[0]) != 5:
            raise UsageError(f"{self._spec.name}.step must return (obs, reward, terminated, truncated, info).")
        rows, rewards, terminated, truncated, infos = zip(*results, strict=True)
        obs, reward = self._stack(rows), np.array(rewards, np.float32).reshape(self._reward_shape)
        if not (any(terminated) or any(truncated)):
            return View(obs, self._masks(infos)), Outcome(reward, obs, self._none, self._none), self._all
        outcome = Outcome(reward, obs, np.array(terminated, bool), np.array(truncated, bool))
        ended = {b: None for b, result in enumerate(results) if result[2] or result[3]}
        next_rows, next_infos = list(rows), list(infos)
        for b, first in zip(ended, self._reset_each(ended), strict=True):
            next_rows[b], next_infos[b] = first
        return View(self._stack(next_rows), self._masks(next_infos)), outcome, self._all

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # One that raises does not keep the others open.
            for env in self._envs:
                closing.callback(env.close)

    def _step_each(self, actions: Sequence[Action]) -> list[tuple[Observation, SupportsFloat, bool, bool, Info]]:
        return [env.step(action) for env, action in zip(self._envs, actions, strict=True)]

    def _reset_each(self, seeds: Mapping[int, int | None]) -> list[tuple[Observation, Info]]:
        return [self._envs[b].reset(seed=seed) for b, seed in seeds.items()]

    def _masks(self, infos: Sequence[Info]) -> np.ndarray | None:
        if self._spec.masked:
            return np.array([read_mask(self._spec, info.get("action_mask")) for info in infos])
        for info in infos:
            if "action_mask" in info:
                raise _late_mask(self._spec)
        return None


class InSubprocesses(InProcess):
    """Single envs that step at the same time, each in its own process."""

    def __init__(self, make: bytes, count: int, spec: EnvSpec) -> None:
        super().__init__(range(count), spec)
        self._make, self._awaiting = make, False
        self._workers: list[Worker] = []
        self._start()

    def reset(self, seed: int) -> View:
        if self._awaiting:  # An error or an interrupt has left a worker dead, or its reply unread.
            self.close()
            self._start()
        return super().reset(seed)

    def close(self) -> None:
        try:
            for worker in self._workers:
                worker.hang_up()
            for worker in self._workers:
                worker.close()
        finally:  # An interrupt ends the waiting, and leaves no worker.
            while self._workers:
                self._workers.pop().kill()

    def _start(self) -> None:
        try:
            self._workers.extend(Worker(self._make, f"env {b} of {self._spec.name}") for b in self._envs)
            for worker in self._workers:
                worker.receive()
        except BaseException:
            self.close()
            raise

    def _step_each(self, actions: Sequence[Action]) -> list[tuple[Observation, SupportsFloat, bool, bool, Info]]:
        return self._call("step", dict(enumerate(actions)))

    def _reset_each(self, seeds: Mapping[int, int | None]) -> list[tuple[Observation, Info]]:
        return self._call("reset", seeds)

    def _call(self, method: str, arguments: Mapping[int, object]) -> list[Any]:
        self._awaiting = True
        for b, argument in arguments.items():
            self._workers[b].send(method, argument)
        results = [self._workers[b].receive() for b in arguments]
        self._awaiting = False
        return results


class Vectorized:
    """A Gymnasium vector env in any autoreset mode. Under next-step resets, the filler steps are marked invalid."""

    def __init__(self, env: VectorEnv, spec: EnvSpec, owned: bool) -> None:
        self._env, self._spec, self._owned = env, spec, owned
        self._mode = autoreset_mode(env)
        self._to_device = stacking.converter(spec.observation_space, encoding.device_dtype)
        self._to_env = stacking.converter(spec.action_space, lambda leaf: leaf.dtype)
        self._ended, self._all = np.zeros(env.num_envs, bool), np.broadcast_to(True, env.num_envs)

    def reset(self, seed: int) -> View:
        obs, info = self._env.reset(seed=seed)
        self._ended = np.zeros_like(self._ended)
        _check_shapes(self._spec, obs, self._ended.shape)
        return View(self._to_device(obs), self._masks(info))

    def step(self, action: Action) -> tuple[View, Outcome, np.ndarray]:
        obs, reward, terminated, truncated, info = self._env.step(self._to_env(action))
        obs = next_obs = self._to_device(obs)
        mask = self._masks(info)
        valid = ~self._ended if self._mode is AutoresetMode.NEXT_STEP else self._all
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
            self._env.close()

    def _masks(self, info: Info) -> np.ndarray | None:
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
