"""`Session`, the interface of running host envs, and its forms for single envs in this process or in workers."""

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxrl._base import Action, Observation, UsageError, x64
from jaxrl.envs.host import infos, stacking, values
from jaxrl.envs.host.worker import MaskInInfo, Worker
from jaxrl.envs.jax.batched import Outcome
from jaxrl.envs.protocol import EnvSpec
from jaxrl.spaces import masks

_INFO = (dict, Mapping, type(None))  # The usual type comes first, since this is asked at every step.


class View(NamedTuple):
    """The current observations `obs` [B, ...] of B envs, and their `mask` [B, N] or None."""

    obs: Observation
    mask: np.ndarray | None


class Session(Protocol):
    """B running envs. All arrays are NumPy, batch first, and never changed afterwards."""

    def reset(self, seed: int) -> View:
        """Start a new episode everywhere. Env b gets `seed + b`."""

    def step(self, action: Action) -> tuple[View, Outcome, np.ndarray]:
        """What to act on next, what happened, and which rows [B] are real transitions."""

    def close(self) -> None: ...


def checked_reset(name: str, result: Any) -> tuple[Observation, infos.Info]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], _INFO)):
        raise UsageError(f"{name}.reset must return (obs, info), with a dict for info.")
    return result


def _malformed(name: str) -> UsageError:
    return UsageError(f"{name}.step must return (obs, reward, terminated, truncated, info), with a dict for info.")


class InProcess:
    """Single envs, stepped in turn. This is about twice as fast as Gymnasium's `SyncVectorEnv` on a light env.

    What an env returns is copied before the next one runs, since all instances may write into one buffer.
    """

    def __init__(self, envs: Sequence[Any], spec: EnvSpec, mask_source: masks.MaskSource = None) -> None:
        self._spec, self._reader = spec, infos.MaskReader(spec, mask_source)
        self._envs, self._acted_on = self._with_masks(envs), values.ActedOn(spec, mask_source)
        self._steps: list[Any] = [getattr(env, "step", None) for env in self._envs]
        self._rows = stacking.unstacker(spec.action_space)
        self._stack = stacking.stacker(spec.observation_space, len(envs), spec.name)
        self._reward_shape, self._reward_name = (len(envs), *spec.reward_shape), f"The reward of {spec.name}"
        self._all, self._none = np.broadcast_to(True, len(envs)), np.broadcast_to(False, len(envs))

    @x64.as_the_user_set_it
    def reset(self, seed: int) -> View:
        rows: list[Any] = [None] * len(self._envs)
        return self._restarted({b: seed + b for b in range(len(rows))}, rows, rows.copy())

    @x64.as_the_user_set_it
    def step(self, action: Action) -> tuple[View, Outcome, np.ndarray]:
        rows, rewards, last, attendance, is_team = [], [], {}, [], bool(self._spec.agents)
        allowed: list[np.ndarray | None] = [None] * len(self._envs)
        reader, is_masked = self._reader, self._reader.key is not None
        for b, result in enumerate(self._step_each(self._rows(action))):
            try:
                obs, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                raise _malformed(self._spec.name) from None
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated, truncated = values.flags(self._spec.name, terminated, truncated)
            if not isinstance(info, _INFO):
                raise _malformed(self._spec.name)
            if reward is None:
                raise UsageError(f"{self._reward_name} is None; return 0 for a step that earns nothing.")
            rows.append(obs.copy() if type(obs) is np.ndarray else stacking.snapshot(obs))
            rewards.append(reward if type(reward) is float else stacking.snapshot(reward))
            if is_team and info:
                attendance.append(info[infos.PRESENCE])
            if terminated or truncated:
                last[b] = terminated, truncated, info and dict(info)
            elif info or is_masked:
                allowed[b] = reader.read(info)
        obs = self._stack(rows)
        reward = values.one_for_each(rewards, np.float32, self._reward_shape, self._reward_name)
        present = np.stack(attendance, 1) if is_team else ()
        if not last:
            return (
                self._view(obs, allowed),
                Outcome(reward, obs, self._none, self._none, None, None, *present),
                self._all,
            )
        ends, cuts, last_infos = np.zeros(len(rows), bool), np.zeros(len(rows), bool), {}
        for b, ending in last.items():
            ends[b], cuts[b], last_infos[b] = ending
        view, metrics = (
            self._restarted(dict.fromkeys(last), rows, allowed),
            infos.episode_metrics(last_infos, len(rows)),
        )
        next_mask = reader.with_finals(view.mask, last_infos)
        return view, Outcome(reward, obs, ends, cuts, metrics, next_mask, *present), self._all

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # One that raises does not keep the others open.
            for env in self._envs:
                closing.callback(env.close)

    def _with_masks(self, envs: Sequence[Any]) -> Sequence[Any]:
        return [MaskInInfo(env, self._reader.method) for env in envs] if self._reader.method else envs

    def _step_each(self, actions: Sequence[Action]) -> Iterable[Any]:
        return map(operator.call, self._steps, actions)

    def _reset_each(self, seeds: Mapping[int, int | None]) -> Iterable[Any]:
        return (self._envs[b].reset(seed=seed) for b, seed in seeds.items())

    def _restarted(self, seeds: Mapping[int, int | None], rows: list[Any], allowed: list[np.ndarray | None]) -> View:
        """Reset the envs in `seeds`, replace their entries of `rows` and `allowed`, and return the view of all envs."""
        for b, result in zip(seeds, self._reset_each(seeds), strict=True):
            obs, info = checked_reset(self._spec.name, result)
            rows[b], allowed[b] = stacking.snapshot(obs), self._reader.read(info)
        return self._view(self._stack(rows), allowed)

    def _view(self, obs: Observation, allowed: list[np.ndarray | None]) -> View:
        if self._acted_on.has_checks:
            self._acted_on.check(obs)
        return View(obs, None if self._reader.key is None else np.array(allowed))


class InSubprocesses(InProcess):
    """Single envs that step at the same time, each in its own process."""

    def __init__(self, make: bytes, count: int, spec: EnvSpec, mask_source: masks.MaskSource) -> None:
        super().__init__(range(count), spec, mask_source)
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

    def _with_masks(self, envs: Sequence[Any]) -> Sequence[Any]:
        return envs  # The workers see to that.

    def _start(self) -> None:
        wishes = self._make, self._reader.method, self._reader.wanted
        try:
            self._workers.extend(Worker(f"env {b} of {self._spec.name}", *wishes) for b in self._envs)
            for worker in self._workers:
                worker.receive()
        except BaseException:
            self.close()
            raise

    def _step_each(self, actions: Sequence[Action]) -> Iterable[Any]:
        return self._call("step", dict(enumerate(actions)))

    def _reset_each(self, seeds: Mapping[int, int | None]) -> Iterable[Any]:
        return self._call("reset", seeds)

    def _call(self, method: str, arguments: Mapping[int, object]) -> list[Any]:
        self._awaiting = True
        for b, argument in arguments.items():
            self._workers[b].send(method, argument)
        results = [self._workers[b].receive() for b in arguments]
        self._awaiting = False
        return results
