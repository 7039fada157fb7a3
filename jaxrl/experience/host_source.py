"""Experience from envs that run in Python: a loop around a session's steps."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Observation, PyTree, UsageError, keys
from jaxrl.backend.memory import aligned_empty
from jaxrl.envs.host import values
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.experience import host_evaluation, presence
from jaxrl.experience.next_values import Critic
from jaxrl.experience.rollout import Rollout, is_large
from jaxrl.experience.source import Actor, Collector, Scores, Source, Trial
from jaxrl.policies import AnyPolicy, Noise, numpy_actor


class HostSource(Source[HostEnv]):
    is_traceable = False

    @property
    def fixed_num_envs(self) -> int | None:
        return self.env.source.num_envs if self.env.is_prebuilt else None

    @property
    def time_limit(self) -> int | None:
        registered = gymnasium.registry.get(self.env.source) if isinstance(self.env.source, str) else None
        return self.env.options.get("max_episode_steps") or getattr(registered, "max_episode_steps", None)

    def open(self, num_envs: int) -> HostEnv:
        env = dataclasses.replace(self.env)
        env.running(num_envs)
        return env

    def close(self) -> None:
        self.env.close()

    def collect(
        self, actor: Actor, collector: Collector, shape: tuple[int, int], critic: Critic | None = None
    ) -> tuple[Collector, Rollout]:
        """Collect a rollout. Running envs cannot be rewound, so any state but the latest starts new episodes."""
        if isinstance(collector.key, jax.core.Tracer):
            raise UsageError(
                f"{self.spec.name} runs on the host and cannot be stepped under jit; call jaxrl.step or jaxrl.collect "
                "without it (they compile what they can), or use jaxrl.train."
            )
        running = self.env.running(shape[1])
        next_key, seed, noise = _draw(actor, collector.key, shape)
        restarted = running.continues != np.asarray(collector.key).tobytes()
        running.continues = None  # If a step raises, the envs are somewhere that no state describes.
        view = running.session.reset(int(seed)) if restarted or running.view is None else running.view
        memory = jax.tree.map(np.zeros_like if restarted else np.asarray, collector.memory)
        explore = _numpy_explorer(actor, noise) or _jitted_explorer(actor, noise)
        rows, obs, next_obs = [], self._column(shape), self._column(shape) if critic is None else []
        metrics: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(shape, np.nan, np.float32))
        attendance, allows_absence = [], presence.is_allowed(actor)
        for time in range(shape[0]):
            action, sample, next_memory = explore(view.obs, view.mask, memory, time)
            next_view, outcome, valid = running.session.step(action)
            next_mask = next_view.mask if outcome.next_mask is None else outcome.next_mask
            rows.append((action, outcome.reward, *outcome[2:4], sample, view.mask, valid, memory, next_mask))
            obs.append(view.obs)
            if critic is None:
                next_obs.append(outcome.next_obs)
            else:
                plain = outcome._replace(episode_metrics=None, next_mask=None)
                next_obs.append(jax.tree.map(np.asarray, critic(plain, next_memory, time == shape[0] - 1)))
            if outcome.episode_metrics:
                for name, row in outcome.episode_metrics.items():
                    metrics[name][time] = row
            if outcome.present is not None and allows_absence:
                attendance.append({"present": outcome.present, "next_present": outcome.next_present})
                next_memory = presence.forget(next_memory, outcome, self.spec.agents)
            elif outcome.present is not None:
                presence.check_all_stayed(self.spec, outcome)
            if next_memory is not None:
                memory = np.where(valid[:, None], next_memory, memory)
                memory[outcome.terminated | outcome.truncated] = 0
            view = next_view
        running.view, running.continues = view, np.asarray(next_key).tobytes()
        action, reward, *others, next_mask = map(_over_time, zip(*rows, strict=True))
        rollout = Rollout(_over_time(obs), action, reward, _over_time(next_obs), *others).replace(
            restarted=np.full(shape[1], restarted), episode_metrics=dict(metrics) or None, next_mask=next_mask
        )
        rollout = rollout.replace(**_over_time(attendance)) if attendance else rollout
        running.has_warned = running.has_warned or values.warn_of_far_values(self.spec, rollout.obs)
        return Collector(next_key, None, jax.tree.map(jnp.asarray, memory)), rollout

    def evaluate(self, policy: AnyPolicy, trial: Trial) -> Scores:
        return host_evaluation.evaluate(self.env, policy, trial)

    def _column(self, shape: tuple[int, int]) -> "list[PyTree] | _Frames":
        return _Frames(shape[0]) if is_large(self.spec, shape) else []


class _Frames:
    """Large observations of T steps, written straight into `arrays` [T, B, ...] that JAX on a CPU need not copy."""

    def __init__(self, length: int) -> None:
        self._length, self._time = length, 0
        self.arrays: Observation = None

    def append(self, obs: Observation) -> None:
        if not self._time:
            self.arrays = jax.tree.map(lambda row: aligned_empty((self._length, *row.shape), row.dtype), obs)
        for array, row in zip(jax.tree.leaves(self.arrays), jax.tree.leaves(obs), strict=True):
            array[self._time] = row
        self._time += 1


def _over_time(steps: Sequence[PyTree] | _Frames) -> PyTree:
    """One field of T steps as arrays [T, B, ...]. The short cuts save a light env a few percent."""
    if isinstance(steps, _Frames):
        return steps.arrays
    first = steps[0]
    if first is None:
        return None
    if not isinstance(first, np.ndarray):
        return jax.tree.map(lambda *leaves: _over_time(leaves), *steps)
    return np.concatenate(steps).reshape(len(steps), *first.shape) if first.size else np.array(steps)


@functools.partial(jax.jit, static_argnames="shape")
def _draw(actor: Actor, key: Array, shape: tuple[int, int]) -> tuple[Array, Array, Noise]:
    next_key, (noise_key, seed_key) = keys.advance(key, 2)
    return next_key, jax.random.bits(seed_key, (), jnp.uint32) >> 2, actor.draw_noise(noise_key, shape)


def _numpy_explorer(actor: Actor, noise: Noise) -> numpy_actor.Explore | None:
    """A NumPy explorer, or None. An actor with `as_policy` acts through that policy, and drops its raw samples."""
    if not hasattr(actor, "as_policy"):
        return numpy_actor.explorer(actor, noise)
    if (explore := numpy_actor.explorer(actor.as_policy(), noise)) is None:
        return None

    def without_sample(*inputs: PyTree) -> PyTree:
        return explore(*inputs)[0], None, None

    return without_sample


def _jitted_explorer(actor: Actor, noise: Noise) -> numpy_actor.Explore:
    """`actor.explore` at one time of `noise`, with NumPy results. The actor is flattened once, not at every step."""
    leaves, structure = jax.tree.flatten((actor, noise))
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    return lambda *inputs: jax.tree.map(np.asarray, _explore(structure, leaves, *inputs))


@functools.partial(jax.jit, static_argnums=0)
def _explore(
    structure: PyTree, leaves: list[Array], obs: Observation, mask: Array | None, memory: Array | None, time: Array
) -> PyTree:
    actor, noise = jax.tree.unflatten(structure, leaves)
    return actor.explore(obs, mask, memory, jax.tree.map(lambda array: array[time], noise))
