"""Many copies of a JAX env, with fixed dtypes, a time limit and automatic resets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl import checks, encoding, spaces
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.errors import UsageError


class Episode(struct.PyTreeNode):
    """Where an episode stands: the env's own `state`, its `obs`, its `mask` [N] or None, and the steps `elapsed`."""

    state: Any
    obs: Any
    mask: Array | None
    elapsed: Array


class Outcome(NamedTuple):
    """What one step gave. `next_obs` is the true one, also where the episode ended."""

    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any


def start(env: Env, spec: EnvSpec, key: Array) -> Episode:
    """A new episode of one env."""
    result = env.reset(key)
    if not isinstance(result, tuple) or len(result) != 2:
        raise UsageError(f"{spec.name}.reset must return (state, obs).")
    state = jax.tree.map(_strongly_typed, result[0])
    return Episode(state, _observation(spec, result[1]), _mask(env, spec, state), jnp.zeros((), jnp.int32))


def advance(env: Env, spec: EnvSpec, key: Array, episode: Episode, action: Any) -> tuple[Episode, Outcome]:
    """One step of one env, without a reset."""
    result = env.step(key, episode.state, action)
    if not isinstance(result, tuple) or len(result) != 5:
        raise UsageError(f"{spec.name}.step must return (state, obs, reward, terminated, truncated).")
    state, obs, reward, terminated, truncated = result
    state, obs, elapsed = _same_types(spec, episode.state, state), _observation(spec, obs), episode.elapsed + 1
    reward = jnp.asarray([reward[name] for name in spec.agents] if spec.agents else reward, jnp.float32)
    checks.shape(f"The reward of {spec.name}", reward, spec.reward_shape)
    checks.shape(f"The terminated flag of {spec.name}", terminated, ())
    checks.shape(f"The truncated flag of {spec.name}", truncated, ())
    if env.max_episode_steps is not None:
        truncated = jnp.logical_or(truncated, elapsed >= env.max_episode_steps)
    outcome = Outcome(reward, obs, jnp.asarray(terminated, bool), jnp.asarray(truncated, bool))
    return Episode(state, obs, _mask(env, spec, state), elapsed), outcome


def start_many(env: Env, spec: EnvSpec, keys: Array) -> Episode:
    """A new episode for each of `keys` [B]."""
    return jax.vmap(lambda key: start(env, spec, key))(keys)


def advance_many(
    env: Env, spec: EnvSpec, keys: Array, episodes: Episode, actions: Any, fresh: Episode
) -> tuple[Episode, Outcome]:
    """One step of B envs. Each one whose episode ends goes on with its row of `fresh`."""
    episodes, outcome = jax.vmap(lambda *row: advance(env, spec, *row))(keys, episodes, actions)
    return select_rows(outcome.terminated | outcome.truncated, fresh, episodes), outcome


def select_rows(condition: Array, chosen: Any, other: Any) -> Any:
    """For pytrees of arrays [B, ...]: the rows of `chosen` where `condition` [B] holds, and else those of `other`."""

    def select(yes: Array, no: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, no.ndim)), yes, no)

    return jax.tree.map(select, chosen, other)


def describe(env: Env, name: str) -> EnvSpec:
    """The spec of `env`. Tracing one reset and one step here finds its mistakes before anything compiles."""
    for attribute in ("observation_space", "action_space"):
        if getattr(env, attribute, None) is None:
            raise UsageError(f"{name} has no {attribute}; set it to a Gymnasium space.")
    if env.max_episode_steps is not None and not isinstance(env.max_episode_steps, jax.core.Tracer):
        checks.count("max_episode_steps", env.max_episode_steps)
    observation_space = spaces.from_gymnasium(env.observation_space, f"observation space of {name}")
    action_space = spaces.from_gymnasium(env.action_space, f"action space of {name}")
    spec = EnvSpec(name, observation_space, action_space, agents=tuple(env.agents))

    def trial() -> Episode:
        key = jax.random.key(0)
        zeros = [jnp.zeros(leaf.shape, encoding.device_dtype(leaf)) for leaf in spaces.leaves(action_space)]
        return advance(env, spec, key, start(env, spec, key), spaces.join(action_space, zeros))[0]

    return EnvSpec(name, observation_space, action_space, jax.eval_shape(trial).mask is not None, spec.agents)


def _strongly_typed(value: Any) -> Array:
    array = jnp.asarray(value)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _same_types(spec: EnvSpec, old: Any, new: Any) -> Any:
    """`new` in the dtypes of `old`, which a loop needs. A cast that would drop information is refused."""
    if jax.tree.structure(old) != jax.tree.structure(new):
        raise UsageError(f"{spec.name}.step returns a state of another structure than reset does; make them alike.")

    def cast(path: Any, before: Array, value: Any) -> Array:
        after = _strongly_typed(value)
        same = after.dtype == before.dtype
        if after.shape != before.shape or not (same or jnp.can_cast(after.dtype, before.dtype, "same_kind")):
            raise UsageError(
                f"state{jax.tree_util.keystr(path)} of {spec.name} is {before.dtype}{list(before.shape)} after reset "
                f"but {after.dtype}{list(after.shape)} after step; make them alike."
            )
        return after if same else after.astype(before.dtype)

    return jax.tree.map_with_path(cast, old, new)


def _observation(spec: EnvSpec, obs: Any) -> Any:
    def cast(leaf: spaces.Leaf, value: Any) -> Array:
        array, dtype = jnp.asarray(value), encoding.device_dtype(leaf)
        checks.shape(f"The observation of {spec.name}", array, leaf.shape)
        return array.astype(dtype)

    return spaces.map_leaves(cast, spec.observation_space, obs)


def _mask(env: Env, spec: EnvSpec, state: Any) -> Array | None:
    mask = env.action_mask(state)
    if mask is None:
        return None
    checks.shape(f"The action mask of {spec.name}", mask, (sum(spaces.branches(spec.action_space)),))
    return jnp.asarray(mask) != 0
