"""Where the new episodes of a JAX env come from during a rollout.

Compiled code steps all envs alike, so the plain way is to reset every env at every step and discard most of that. An
expensive reset, such as a pass of a physics engine, runs only where an episode ends, or else fills a small pool.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax import Array

from jaxrl._base import PyTree, trees
from jaxrl.backend import forms, sharding
from jaxrl.backend.memory import size_in_bytes
from jaxrl.envs import Env, EnvSpec
from jaxrl.envs.jax import batched
from jaxrl.envs.jax.batched import Episode

_MOST_BYTES_DRAWN_AHEAD = 32 * 2**20
_MOST_POOL_BYTES = 2**29
_STEPS_PER_POOLED_START = 16
_CHEAP_WORK, _CHEAP_WORK_PER_NUMBER = 20_000, 32
_LEAST_WORK, _PASSES_OF_A_WHILE = 16, 16


class Resets(NamedTuple):
    """How one rollout starts its episodes.

    Attributes:
        drawn: a pytree [T, B, ...] with a row for each step.
        restart: maps `carried`, one such row, `ended` [B] and B episodes to the next `carried` and the episodes to
            continue with.
        carried: what `restart` takes at the first step.
    """

    drawn: PyTree
    restart: Callable[[PyTree, PyTree, Array, Episode], tuple[PyTree, Episode]]
    carried: PyTree = None


def plan(env: Env, spec: EnvSpec, reset_keys: Array, episodes: Episode) -> Resets:
    """For a rollout with `reset_keys` [T, B] that goes on with B `episodes`."""
    if not is_expensive(env, spec):
        return _at_every_step(env, spec, reset_keys, size_in_bytes(episodes))
    if forms.skips_rows():
        return _where_needed(env, spec, reset_keys)
    return _from_a_pool(env, spec, reset_keys, size_in_bytes(episodes))


def is_expensive(env: Env, spec: EnvSpec) -> bool:
    """`env.expensive_reset`, or else whether a reset computes far more numbers than its result holds."""
    if env.expensive_reset is not None:
        return env.expensive_reset
    traced = jax.make_jaxpr(lambda env, key: batched.start(env, spec, key))(env, jax.random.key(0))
    return _work(traced.jaxpr) > _CHEAP_WORK + _CHEAP_WORK_PER_NUMBER * sum(x.size for x in traced.out_avals)


def _at_every_step(env: Env, spec: EnvSpec, reset_keys: Array, step_bytes: int) -> Resets:
    """Reset every env at every step. If the results fit in memory, they are all drawn before the loop."""
    start_many = functools.partial(batched.start_many, env, spec)
    ahead = len(reset_keys) * step_bytes <= _MOST_BYTES_DRAWN_AHEAD

    def restart(_: None, drawn: PyTree, ended: Array, episodes: Episode) -> tuple[None, Episode]:
        return None, trees.select_rows(ended, drawn if ahead else start_many(drawn), episodes)

    return Resets(jax.vmap(start_many)(sharding.split(reset_keys, 1)) if ahead else reset_keys, restart)


def _where_needed(env: Env, spec: EnvSpec, reset_keys: Array) -> Resets:
    """Reset only the envs that have ended. This starts the same episodes as `_at_every_step`."""

    def restart(_: None, keys: Array, ended: Array, episodes: Episode) -> tuple[None, Episode]:
        return None, forms.fill_rows(lambda env, keys: batched.start_many(env, spec, keys), env, keys, ended, episodes)

    return Resets(reset_keys, restart)


def _from_a_pool(env: Env, spec: EnvSpec, reset_keys: Array, step_bytes: int) -> Resets:
    """Take starts in turn from a pool that each rollout draws anew. None is reused before all have been used.

    With a pool for each env, a start from which the episode ends at once would come back more often than the others.
    """
    limit = env.max_episode_steps if isinstance(env.max_episode_steps, int) else math.inf
    wanted = math.ceil(len(reset_keys) / min(_STEPS_PER_POOLED_START, limit))
    pool_keys = reset_keys[: max(min(wanted, _MOST_POOL_BYTES // step_bytes), 1)]
    pool = jax.vmap(functools.partial(batched.start_many, env, spec))(sharding.split(pool_keys, 1))
    pool = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), sharding.replicate(pool))

    def restart(last: Array, _: None, ended: Array, episodes: Episode) -> tuple[Array, Episode]:
        places = (last + jnp.cumsum(ended, dtype=jnp.int32)) % pool_keys.size
        return places[-1], trees.select_rows(ended, trees.take(pool, places), episodes)

    return Resets(None, restart, jnp.int32(-1))


def _work(jaxpr: jax.extend.core.Jaxpr) -> int:
    """Roughly how many numbers a program computes."""
    total = 0
    for step in jaxpr.eqns:
        if inner := list(jax.extend.core.jaxprs_in_params(step.params)):
            passes = _PASSES_OF_A_WHILE if step.primitive.name == "while" else step.params.get("length", 1)
            total += passes * sum(map(_work, inner))
            continue
        read = () if step.primitive.name in ("gather", "dynamic_slice") else step.invars  # Of a table, little is read.
        total += max(_LEAST_WORK, *(getattr(x.aval, "size", 0) for x in (*read, *step.outvars)), 0)
    return total
