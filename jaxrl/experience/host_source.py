"""Experience from envs that run in Python: a loop around a session's steps."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Observation, PyTree, UsageError, keys
from jaxrl.envs.host import values
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.host.sessions import Session
from jaxrl.experience.rollout import Rollout
from jaxrl.experience.source import Actor, Collector, Source
from jaxrl.policies import AnyPolicy, Noise, numpy_actor

_MOST_EVALUATION_ENVS = 10


class HostSource(Source[HostEnv]):
    is_traceable = False

    @property
    def fixed_num_envs(self) -> int | None:
        return self.env.source.num_envs if self.env.is_prebuilt else None

    def open(self, num_envs: int) -> HostEnv:
        env = dataclasses.replace(self.env)
        env.running(num_envs)
        return env

    def close(self) -> None:
        self.env.close()

    def collect(self, actor: Actor, collector: Collector, shape: tuple[int, int]) -> tuple[Collector, Rollout]:
        """Running envs cannot be rewound, so any state but the latest one starts new episodes."""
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
        explore = numpy_actor.explorer(actor, noise) or _jitted_explorer(actor, noise)
        rows = []
        metrics: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(shape, np.nan, np.float32))
        for time in range(shape[0]):
            action, sample, next_memory = explore(view.obs, view.mask, memory, time)
            next_view, outcome, valid = running.session.step(action)
            rows.append((view.obs, action, *outcome[:4], sample, view.mask, valid, memory))
            if outcome.episode_metrics:
                for name, row in outcome.episode_metrics.items():
                    metrics[name][time] = row
            if next_memory is not None:
                memory = np.where(valid[:, None], next_memory, memory)
                memory[outcome.terminated | outcome.truncated] = 0
            view = next_view
        running.view, running.continues = view, np.asarray(next_key).tobytes()
        columns = jax.tree.map(lambda *steps: np.array(steps), *rows)
        rollout = Rollout(*columns).replace(
            restarted=np.full(shape[1], restarted), episode_metrics=dict(metrics) or None
        )
        running.has_warned = running.has_warned or values.warn_of_far_values(self.spec, rollout.obs)
        return Collector(next_key, None, jax.tree.map(jnp.asarray, memory)), rollout

    def evaluate(
        self, policy: AnyPolicy, episodes: int, seed: int, sample: bool, max_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each env plays one episode a round. Taking the first episodes to end would favour the short ones."""
        count = self.fixed_num_envs or min(episodes, _MOST_EVALUATION_ENVS)
        rounds: list[np.ndarray] = []
        ended = np.ones(count, bool)
        with contextlib.closing(self.env.open(count)) as session:
            while len(rounds) * count < episodes and ended.all():
                returns, ended = play(policy, session, count, seed + len(rounds) * count, sample, max_steps)
                rounds.append(returns)
        return np.concatenate(rounds)[:episodes], ended


def play(
    policy: AnyPolicy,
    session: Session,
    count: int,
    seed: int,
    sample: bool,
    max_steps: int,
    before_step: Callable[[], None] = lambda: None,
) -> tuple[np.ndarray, np.ndarray]:
    """One episode in each of the session's `count` envs: the returns [count], and which episodes ended."""
    view, key = session.reset(seed), keys.from_seed(seed)
    memory: PyTree = policy.initial_memory(count)
    returns, ended = np.zeros(count), np.zeros(count, bool)
    for time in range(max_steps):
        before_step()
        action, after = policy.act(view.obs, jax.random.fold_in(key, time) if sample else None, view.mask, memory)
        view, outcome, valid = session.step(action)
        memory = jax.tree.map(functools.partial(np.where, valid[:, None]), after, memory)
        returns += np.where(ended | ~valid, 0.0, outcome.reward.reshape(count, -1).sum(-1))
        ended |= outcome.terminated | outcome.truncated
        if ended.all():
            break
    return returns, ended


@functools.partial(jax.jit, static_argnames="shape")
def _draw(actor: Actor, key: Array, shape: tuple[int, int]) -> tuple[Array, Array, Noise]:
    next_key, (noise_key, seed_key) = keys.advance(key, 2)
    return next_key, jax.random.bits(seed_key, (), jnp.uint32) >> 2, actor.draw_noise(noise_key, shape)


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
