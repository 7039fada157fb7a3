"""Filling a `Rollout`: by `scan` for a JAX env, and by a Python loop for a host env."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl._base import keys
from jaxrl._base.errors import UsageError
from jaxrl.backend import packing, sharding
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.jax import batched
from jaxrl.envs.jax.batched import Episode
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.experience.rollout import Rollout
from jaxrl.policies import numpy_actor
from jaxrl.spaces import encoding

_MOST_BYTES_DRAWN_AHEAD = 32 * 2**20


class Actor(Protocol):
    """A pytree that explores, such as a `Policy`. Its memory is a pytree [B, ...] that is zero when episodes start."""

    def initial_memory(self, batch: int) -> Any: ...

    def draw_noise(self, key: Array, batch: tuple[int, ...]) -> Any: ...

    def explore(self, obs: Any, mask: Any, memory: Any, noise: Any) -> tuple[Any, Any, Any]:
        """The env's action, the raw sample and the next memory."""


class Collector(struct.PyTreeNode):
    """What collecting carries from one rollout to the next. `episodes` is None for a host env, which holds its own."""

    key: Array
    episodes: Episode | None
    memory: Any


def init(env: Env | HostEnv, spec: EnvSpec, num_envs: int, memory: Any, key: Array) -> Collector:
    stored, reset_keys = keys.advance(keys.store(key), num_envs)
    return Collector(stored, None if isinstance(env, HostEnv) else batched.start_many(env, spec, reset_keys), memory)


def collect_in_jax(
    env: Env, spec: EnvSpec, actor: Actor, collector: Collector, shape: tuple[int, int]
) -> tuple[Collector, Rollout]:
    """`shape` is (T, B). Random numbers are drawn before the loop, where one large draw costs far less than T."""
    next_key, fresh_keys = keys.advance(collector.key, 1 + 2 * shape[0] * shape[1])
    noise_key, (step_keys, reset_keys) = fresh_keys[0], fresh_keys[1:].reshape(2, *shape)
    start_many = functools.partial(batched.start_many, env, spec)
    episode_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(collector.episodes))
    ahead = shape[0] * episode_bytes <= _MOST_BYTES_DRAWN_AHEAD

    def step(carry: tuple[Episode, Any], drawn: tuple[Any, Array, Any]) -> tuple[tuple[Episode, Any], Any]:
        (now, memory), (noise, step_keys, reset) = carry, drawn
        action, sample, next_memory = actor.explore(now.obs, now.mask, memory, noise)
        then, outcome = batched.advance_many(env, spec, step_keys, now, action, reset if ahead else start_many(reset))
        row = Rollout(now.obs, action, *outcome, sample=sample, mask=now.mask, memory=memory)
        return (then, _forget(row.ended, next_memory)), packing.pack(row)

    resets = jax.vmap(start_many)(sharding.split(reset_keys, 1)) if ahead else reset_keys
    drawn = actor.draw_noise(noise_key, shape), step_keys, resets
    (episodes, memory), rows = jax.lax.scan(
        step, sharding.split((collector.episodes, collector.memory)), sharding.split(drawn, 1)
    )
    collector, rows = sharding.replicate((Collector(next_key, episodes, memory), rows))
    return collector, rows.unpack().replace(valid=jnp.ones(shape, bool))


def collect_on_host(
    env: HostEnv, actor: Actor, collector: Collector, shape: tuple[int, int]
) -> tuple[Collector, Rollout]:
    """`shape` is (T, B). Live envs cannot be rewound, so any state but the latest one starts new episodes."""
    if isinstance(collector.key, jax.core.Tracer):
        raise UsageError(
            f"{env.spec.name} runs on the host and cannot be stepped under jit; call jaxrl.step or jaxrl.collect "
            "without it (they compile what they can), or use jaxrl.train."
        )
    live = env.live(shape[1])
    next_key, seed, noise = _draw(actor, collector.key, shape)
    restarted = live.continues != np.asarray(collector.key).tobytes()
    live.continues = None  # If a step raises, the envs are somewhere that no state describes.
    view = live.session.reset(int(seed)) if restarted or live.view is None else live.view
    memory = jax.tree.map(np.zeros_like if restarted else np.asarray, collector.memory)
    explore = numpy_actor.explorer(actor, noise) or _jitted_explorer(actor, noise)
    rows = []
    for time in range(shape[0]):
        action, sample, next_memory = explore(view.obs, view.mask, memory, time)
        next_view, outcome, valid = live.session.step(action)
        rows.append((view.obs, action, *outcome, sample, view.mask, valid, memory))
        if next_memory is not None:
            next_memory = jax.tree.map(np.array, next_memory)
            for array in jax.tree.leaves(next_memory):
                array[outcome.terminated | outcome.truncated | ~valid] = 0
        view, memory = next_view, next_memory
    live.view, live.continues = view, np.asarray(next_key).tobytes()
    columns = jax.tree.map(lambda *steps: np.array(steps), *rows)
    rollout = Rollout(*columns).replace(restarted=np.full(shape[1], restarted))
    return Collector(next_key, None, jax.tree.map(jnp.asarray, memory)), rollout


def blank_on_host(spec: EnvSpec, actor: Actor, shape: tuple[int, int]) -> Rollout:
    """Zeros in the shapes and dtypes that `collect_on_host` gives."""

    def one_step(actor: Actor) -> Rollout:
        space, flags = spec.observation_space, jnp.zeros(shape[1], bool)
        obs = spaces.join(
            space, [jnp.zeros((shape[1], *x.shape), encoding.device_dtype(x)) for x in spaces.leaves(space)]
        )
        mask = jnp.ones((shape[1], sum(spaces.branches(spec.action_space))), bool) if spec.masked else None
        memory, reward = actor.initial_memory(shape[1]), jnp.zeros((shape[1], *spec.reward_shape), jnp.float32)
        action, sample, _ = actor.explore(obs, mask, memory, actor.draw_noise(jax.random.key(0), shape[1:]))
        return Rollout(obs, action, reward, obs, flags, flags, sample, mask, flags, memory)

    rollout = jax.tree.map(lambda row: np.zeros((shape[0], *row.shape), row.dtype), jax.eval_shape(one_step, actor))
    return rollout.replace(restarted=np.zeros(shape[1], bool))


def _forget(ended: Array, memory: Any) -> Any:
    return batched.select_rows(ended, jax.tree.map(jnp.zeros_like, memory), memory)


@functools.partial(jax.jit, static_argnames="shape")
def _draw(actor: Actor, key: Array, shape: tuple[int, int]) -> tuple[Array, Array, Any]:
    next_key, (noise_key, seed_key) = keys.advance(key, 2)
    return next_key, jax.random.bits(seed_key, (), jnp.uint32) >> 2, actor.draw_noise(noise_key, shape)


def _jitted_explorer(actor: Actor, noise: Any) -> Callable[..., Any]:
    """`actor.explore` at one time of `noise`, with NumPy results. The actor is flattened once, not at every step."""
    leaves, structure = jax.tree.flatten((actor, noise))
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    return lambda *inputs: jax.tree.map(np.asarray, _explore(structure, leaves, *inputs))


@functools.partial(jax.jit, static_argnums=0)
def _explore(structure: Any, leaves: list[Array], obs: Any, mask: Any, memory: Any, time: Array) -> Any:
    actor, noise = jax.tree.unflatten(structure, leaves)
    return actor.explore(obs, mask, memory, jax.tree.map(lambda array: array[time], noise))
