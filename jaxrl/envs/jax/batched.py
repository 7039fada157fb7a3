"""Many copies of a JAX env, with fixed dtypes, a time limit and automatic resets."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, Observation, PyTree, UsageError, checks, keys, trees
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.spaces import encoding

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _in_float32(function: _Function) -> _Function:
    """Run an env's own matrix products in full float32, whatever precision the networks use."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return call  # type: ignore[return-value]


class Episode(struct.PyTreeNode):
    """Where an episode stands: the env's own `state`, its `obs`, its `mask` [N] or None, and the steps `elapsed`."""

    state: PyTree
    obs: Observation
    mask: Array | None
    elapsed: Array


class Outcome(NamedTuple):
    """What one step gave. `next_obs` is the true one, also where the episode ended.

    `episode_metrics` has the env's own numbers by name, with NaN where no episode ended, or is None. `next_mask`
    goes with `next_obs`. A host env leaves it out while no episode ends, since it is then what the env shows next.
    `present` and `next_present` [N] are those of a `Rollout`, or None if all agents are always there.
    """

    reward: PyTree
    next_obs: Observation
    terminated: PyTree
    truncated: PyTree
    episode_metrics: dict[str, PyTree] | None = None
    next_mask: PyTree = None
    present: PyTree = None
    next_present: PyTree = None


@_in_float32
def start(env: Env, spec: EnvSpec, key: Array) -> Episode:
    """A new episode of one env."""
    result = env.reset(key)
    if not isinstance(result, tuple) or len(result) != 2:
        raise UsageError(f"{spec.name}.reset must return (state, obs).")
    state = jax.tree.map(lambda leaf: _array(f"The state of {spec.name}", leaf), keys.unwrap_all(result[0]))
    return Episode(state, _observation(spec, result[1]), _mask(env, spec, state), jnp.zeros((), jnp.int32))


@_in_float32
def advance(env: Env, spec: EnvSpec, key: Array, episode: Episode, action: Action) -> tuple[Episode, Outcome]:
    """One step of one env, without a reset."""
    result = env.step(key, keys.wrap_all(episode.state), action)
    if not isinstance(result, tuple) or len(result) != 5:
        raise UsageError(f"{spec.name}.step must return (state, obs, reward, terminated, truncated).")
    state, obs, reward, terminated, truncated = result
    state = _same_types(spec, episode.state, keys.unwrap_all(state))
    obs, elapsed = _observation(spec, obs), episode.elapsed + 1
    if spec.agents:
        if not isinstance(reward, Mapping) or set(reward) != set(spec.agents):
            raise UsageError(f"The reward of {spec.name} must be a dict with the keys {list(spec.agents)}.")
        reward = [reward[name] for name in spec.agents]
    reward = _array(f"The reward of {spec.name}", reward, spec.reward_shape).astype(jnp.float32)
    terminated = _array(f"The terminated flag of {spec.name}", terminated, ()).astype(bool)
    truncated = _array(f"The truncated flag of {spec.name}", truncated, ()).astype(bool)
    if env.max_episode_steps is not None:
        truncated |= elapsed >= env.max_episode_steps
    metrics, mask = _episode_metrics(env, spec, state, terminated | truncated), _mask(env, spec, state)
    presence = [_present(env, spec, each) for each in (episode.state, state)]
    reward = reward if presence[0] is None else jnp.where(presence[0], reward, 0.0)
    return Episode(state, obs, mask, elapsed), Outcome(reward, obs, terminated, truncated, metrics, mask, *presence)


def start_many(env: Env, spec: EnvSpec, reset_keys: Array) -> Episode:
    """A new episode for each of `reset_keys` [B]."""
    return jax.vmap(lambda key: start(env, spec, key))(reset_keys)


def step_many(env: Env, spec: EnvSpec, step_keys: Array, episodes: Episode, actions: Action) -> tuple[Episode, Outcome]:
    """One step of B envs, without resets."""
    return jax.vmap(lambda *row: advance(env, spec, *row))(step_keys, episodes, actions)


def advance_many(
    env: Env, spec: EnvSpec, step_keys: Array, episodes: Episode, actions: Action, fresh: Episode
) -> tuple[Episode, Outcome]:
    """One step of B envs. Each one whose episode ends goes on with its row of `fresh`."""
    episodes, outcome = step_many(env, spec, step_keys, episodes, actions)
    return trees.select_rows(outcome.terminated | outcome.truncated, fresh, episodes), outcome


def describe(env: Env, name: str) -> EnvSpec:
    """The spec of `env`. Tracing one reset and one step here finds its mistakes before anything compiles."""
    for attribute in ("observation_space", "action_space"):
        if getattr(env, attribute, None) is None:
            raise UsageError(f"{name} has no {attribute}; set it to a Gymnasium space.")
    for method in ("reset", "step"):
        if getattr(type(env), method) is getattr(Env, method):
            raise UsageError(f"{name} has no {method} method; define it as jaxrl.Env describes.")
    if env.max_episode_steps is not None and not isinstance(env.max_episode_steps, jax.core.Tracer):
        checks.count("max_episode_steps", env.max_episode_steps)
    if env.expensive_reset is not None and not isinstance(env.expensive_reset, bool):
        raise UsageError(f"expensive_reset={env.expensive_reset!r} of {name} must be True, False or None.")
    observation_space = spaces.from_gymnasium(env.observation_space, f"observation space of {name}")
    action_space = spaces.from_gymnasium(env.action_space, f"action space of {name}")
    spec = EnvSpec(name, observation_space, action_space, masked=True, agents=tuple(env.agents))

    def trial() -> Episode:
        key = jax.random.key(0)
        return advance(env, spec, key, start(env, spec, key), encoding.zeros(action_space))[0]

    try:
        masked = jax.eval_shape(trial).mask is not None
    except jax.errors.JAXTypeError as error:
        raise UsageError(
            f"{name} treats a JAX array as a Python or NumPy value ({str(error).splitlines()[0].rstrip('.')}); use "
            "jax.numpy, and jnp.where in place of `if`."
        ) from error
    if masked:
        _refuse_additive_mask(env, spec)
    return EnvSpec(name, observation_space, action_space, masked, spec.agents)


def _refuse_additive_mask(env: Env, spec: EnvSpec) -> None:
    """Refuse a float mask that is meant to be added to the logits. Compiled code cannot raise, so check once here."""

    def first_mask(key: Array) -> Array:
        return jnp.asarray(env.action_mask(env.reset(key)[0]))

    if not jnp.issubdtype(jax.eval_shape(first_mask, jax.random.key(0)).dtype, jnp.floating):
        return
    mask = jax.jit(first_mask)(jax.random.key(0))
    if not isinstance(mask, jax.core.Tracer) and not (np.asarray(mask) > 0).any():
        raise UsageError(
            f"The action mask of {spec.name} is {mask.tolist()} after a reset, but a mask has 1 for an allowed choice "
            "and 0 for a forbidden one; turn one that is added to the logits into `mask == 0`."
        )


def _episode_metrics(env: Env, spec: EnvSpec, state: PyTree, ended: Array) -> dict[str, Array] | None:
    metrics = env.episode_metrics(keys.wrap_all(state))
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise UsageError(f"{spec.name}.episode_metrics must return a dict of numbers by name.")
    arrays = {name: _array(f"The metric {name!r} of {spec.name}", value, ()) for name, value in metrics.items()}
    return {name: jnp.where(ended, array.astype(jnp.float32), jnp.nan) for name, array in arrays.items()} or None


def _array(name: str, value: object, shape: tuple[int, ...] | None = None) -> Array:
    """What an env returned, as an array that is not weakly typed and has the `shape`, if one is given."""
    if value is None or isinstance(value, str | Mapping):
        raise UsageError(f"{name} holds a {type(value).__name__}, where a number or an array is needed.")
    array = jnp.asarray(value)
    checks.shape(name, array, array.shape if shape is None else shape)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _same_types(spec: EnvSpec, old: PyTree, new: PyTree) -> PyTree:
    """`new` in the dtypes of `old`, which a loop needs. A cast that would drop information is refused."""
    if jax.tree.structure(old) != jax.tree.structure(new):  # type: ignore[operator]
        raise UsageError(f"{spec.name}.step returns a state of another structure than reset does; make them alike.")

    def cast(path: jax.tree_util.KeyPath, before: Array, value: object) -> Array:
        after = _array(f"The state of {spec.name}", value)
        same = after.dtype == before.dtype
        if after.shape != before.shape or not (same or jnp.can_cast(after.dtype, before.dtype, "same_kind")):
            raise UsageError(
                f"state{jax.tree_util.keystr(path)} of {spec.name} is {before.dtype}{list(before.shape)} after reset "
                f"but {after.dtype}{list(after.shape)} after step; make them alike."
            )
        return after if same else after.astype(before.dtype)

    return jax.tree.map_with_path(cast, old, new)


def _observation(spec: EnvSpec, obs: Observation) -> Observation:
    def cast(leaf: spaces.Leaf, value: object) -> Array:
        return _array(f"The observation of {spec.name}", value, leaf.shape).astype(encoding.observed_dtype(leaf))

    return spaces.map_leaves(cast, spec.observation_space, obs)


def _present(env: Env, spec: EnvSpec, state: PyTree) -> Array | None:
    if (present := env.agents_present(keys.wrap_all(state))) is None:
        return None
    if not spec.agents:
        raise UsageError(f"{spec.name} has agents_present, but no agents; name them in `agents`, or leave it out.")
    return _array(f"What agents_present of {spec.name} returns", present, spec.reward_shape) != 0


def _mask(env: Env, spec: EnvSpec, state: PyTree) -> Array | None:
    mask = env.action_mask(keys.wrap_all(state)) if spec.masked else None
    if mask is None:
        return None
    return _array(f"The action mask of {spec.name}", mask, (sum(spaces.branches(spec.action_space)),)) != 0
