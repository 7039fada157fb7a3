"""Finding the usual mistakes in a JAX env, by tracing it and by playing it at random."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl._base import Action, PyTree, UsageError, checks, keys, x64
from jaxrl.distributions import Branches, Sample
from jaxrl.envs import registry
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.jax import batched
from jaxrl.envs.jax.batched import Episode
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.spaces import encoding

_NUM_ENVS = 16
_SHORTEST_TIME_LIMIT = 50  # Tasks of a fixed length below this, such as bandits, are usually meant that way.


class _Seen(NamedTuple):
    """Whether something was wrong at one step, and one of the wrong values."""

    wrong: Array
    value: Array


@x64.off
def check(env: object, steps: int = 3000, seed: int = 0) -> list[str]:
    """Check a JAX `env` for common mistakes, and return one line for each that is found.

    It traces the env, and plays 16 copies of it with random actions for `steps` steps. It looks for wrong shapes,
    changing or lossy dtypes, Python control flow, randomness that does not come from the key, an ignored action, NaN,
    observations outside their space, masks that allow nothing, episodes that never end, and a time limit that is
    reported as `terminated`.

    >>> check("CartPole-v1", steps=100)
    []
    """
    steps, seed = checks.count("steps", steps), checks.count("seed", seed, minimum=0)
    env = registry.make(env)
    if isinstance(env, HostEnv):
        raise UsageError(f"{env.spec.name} runs on the host; use gymnasium.utils.env_checker.check_env for it.")
    if not isinstance(env, Env):
        raise UsageError(f"{env.spec.name} runs in Unity, and only an env in JAX can be checked.")
    try:
        spec = registry.describe(env)
    except UsageError as error:
        return [str(error)]  # Nothing more can be tried with an env that cannot be traced.
    key = keys.from_seed(seed)
    state = jax.eval_shape(lambda key: keys.wrap_all(batched.start(env, spec, key).state), key)
    action = jax.eval_shape(lambda key: _random_action(spec, key, None), key)
    return [
        *_dtypes(env, spec, key, state, action),
        *_dependencies(env, spec, key, state, action),
        *_play(env, spec, key, steps),
    ]


def _dtypes(env: Env, spec: EnvSpec, key: Array, state: PyTree, action: Action) -> Iterator[str]:
    """Report the casts that training would make silently."""

    def arrays(results: PyTree) -> PyTree:
        observed = [jnp.asarray(part) for part in spaces.split(spec.observation_space, results[1])]
        return jax.tree.map(jnp.asarray, results[0]), observed

    first = jax.eval_shape(lambda key: arrays(env.reset(key)), key)
    later = jax.eval_shape(lambda *inputs: arrays(env.step(*inputs)), key, state, action)
    for (path, old), new in zip(jax.tree.leaves_with_path(first[0]), jax.tree.leaves(later[0]), strict=True):
        if old.dtype != new.dtype and not new.weak_type:
            yield (
                f"state{jax.tree_util.keystr(path)} is {old.dtype} after reset but {new.dtype} after step, and is "
                "cast back; use one dtype in both."
            )
    for name, leaf, *found in zip(_names(spec), spaces.leaves(spec.observation_space), first[1], later[1], strict=True):
        if np.dtype(leaf.dtype).kind != "f" and any(jnp.issubdtype(each.dtype, jnp.floating) for each in found):
            yield f"{name} holds floats, which are cut to its space's {leaf.dtype}; use one dtype in both."


def _dependencies(env: Env, spec: EnvSpec, key: Array, state: PyTree, action: Action) -> Iterator[str]:
    """Report ignored keys and actions. They are read from the traced program, so luck cannot hide them."""
    calls: dict[str, tuple[Callable[..., PyTree], tuple[PyTree, ...]]] = {
        "reset": (env.reset, (key,)),
        "step": (env.step, (key, state, action)),
    }
    for name, (method, inputs) in calls.items():
        program = _program(method, inputs)
        if program != _program(method, inputs):
            yield (
                f"{name} differs from one trace to the next, so it uses NumPy's or Python's random numbers or a "
                "changing variable, which compiling freezes; draw from the key, and keep the rest in the state."
            )
        has_own_key = name == "step" and any(map(_is_key, jax.tree.leaves(state)))
        if "random_bits" in program[0] and not has_own_key and not _depends(method, inputs, 0):
            yield f"{name} draws random numbers but ignores its key, so they are always the same; draw from the key."
    if not _depends(env.step, calls["step"][1], 2) and spaces.branches(spec.action_space) != (1,):
        yield "step ignores its action, so there is nothing to learn."


def _program(method: Callable[..., PyTree], inputs: tuple[PyTree, ...]) -> tuple[str, list[bytes]]:
    """A new trace of `method`, as its text and its constants."""
    traced = jax.make_jaxpr(lambda *inputs: method(*inputs))(*inputs)
    constants = [jax.random.key_data(each) if keys.is_typed(each) else each for each in traced.consts]
    return re.sub("0x[0-9a-f]+", "", str(traced)), [np.asarray(each).tobytes() for each in constants]


def _depends(method: Callable[..., PyTree], inputs: tuple[PyTree, ...], index: int) -> bool:
    """Whether any result is computed from input `index`: `vmap` refuses to leave such a result unbatched."""
    axes = [0 if position == index else None for position in range(len(inputs))]

    def vary(*inputs: PyTree) -> PyTree:
        varied = jax.tree.map(lambda leaf: leaf[None], inputs[index])
        return jax.vmap(method, axes, None)(*inputs[:index], varied, *inputs[index + 1 :])

    try:
        jax.eval_shape(vary, *inputs)
    except ValueError:
        return True
    return False


def _is_key(leaf: Array) -> bool:
    return keys.is_typed(leaf) or (leaf.dtype == jnp.uint32 and leaf.shape[-1:] == (2,))


def _play(env: Env, spec: EnvSpec, key: Array, steps: int) -> Iterator[str]:
    def step(now: Episode, key: Array) -> tuple[Episode, PyTree]:
        action_keys, step_keys, reset_keys = jax.random.split(key, (3, _NUM_ENVS))
        actions = jax.vmap(lambda key, mask: _random_action(spec, key, mask))(action_keys, now.mask)
        fresh = batched.start_many(env, spec, reset_keys)
        then, outcome = batched.advance_many(env, spec, step_keys, now, actions, fresh)
        return then, (_inspect(spec, now, outcome), now.elapsed + 1, outcome.terminated, outcome.truncated)

    @jax.jit
    def play(key: Array) -> PyTree:
        start_key, play_key = jax.random.split(key)
        first = batched.start_many(env, spec, jax.random.split(start_key, _NUM_ENVS))
        return jax.lax.scan(step, first, jax.random.split(play_key, steps))[1]

    seen, elapsed, terminated, truncated = jax.device_get(play(key))
    for message, (wrong, values) in seen.items():
        if wrong.any():
            yield message.replace("<when>", f"({values[wrong.argmax()]:g}, first at step {wrong.argmax() + 1})")
    lengths = elapsed[terminated | truncated]
    if not lengths.size and env.max_episode_steps is None:
        yield f"No episode ended in {steps:,} steps; set max_episode_steps, or check with more steps."
    elif lengths.size and lengths.min() == lengths.max() >= _SHORTEST_TIME_LIMIT and terminated.sum() == lengths.size:
        yield (
            f"Every episode was terminated after exactly {lengths[0]} steps. If that is a time limit, leave it to "
            "max_episode_steps or `truncated`, so that the value is bootstrapped."
        )


def _inspect(spec: EnvSpec, now: Episode, outcome: batched.Outcome) -> dict[str, _Seen]:
    """For one step of all envs, what was seen of each mistake, by its message."""

    def seen(wrong: Array, values: Array) -> _Seen:
        return _Seen(wrong.any(), values.ravel()[wrong.argmax()])

    space = spec.observation_space
    found = {"The reward is not finite <when>.": seen(~jnp.isfinite(outcome.reward), outcome.reward)}
    parts = zip(spaces.split(space, now.obs), spaces.split(space, outcome.next_obs), strict=True)
    for name, leaf, pair in zip(_names(spec), spaces.leaves(space), parts, strict=True):
        values = jnp.concatenate(pair).reshape(-1, leaf.size).astype(jnp.float32)
        bounds = (
            (leaf.low, leaf.high) if isinstance(leaf, spaces.Box) else (leaf.start, np.add(leaf.start, leaf.sizes) - 1)
        )
        low, high = (np.array([bound], np.float32) for bound in bounds)
        finite = jnp.isfinite(values)
        found[f"{name} is not finite <when>."] = seen(~finite, values)
        outside = finite & ((values < low) | (values > high))
        found[f"{name} leaves {spaces.describe(leaf)} <when>; widen the space or clip it."] = seen(outside, values)
    if now.mask is not None:
        allowed = Branches(spaces.branches(spec.action_space)).reduce(jnp.sum, now.mask, False)
        found["The mask allows too few choices <when>; allow one in each branch."] = seen(allowed == 0, allowed)
    return found


def _random_action(spec: EnvSpec, key: Array, mask: Array | None) -> Action:
    """Uniform within the bounds, or within [−1, 1] without them, and among the choices that `mask` [N] allows."""
    space, (number_key, choice_key) = spec.action_space, jax.random.split(key)
    numbers = jax.random.uniform(number_key, (spaces.continuous_size(space),), minval=-1.0)
    choices = jnp.zeros(0, jnp.int32)
    if branches := spaces.branches(space):
        scores = jax.random.uniform(choice_key, (sum(branches),)) + (0 if mask is None else mask)
        choices = Branches(branches).reduce(jnp.argmax, scores, -np.inf)
    return encoding.decode_action(space, Sample(numbers, choices), 1.0)


def _names(spec: EnvSpec) -> list[str]:
    """How a user would write each leaf of the observation, such as `obs['image']`."""
    numbered = spaces.join(spec.observation_space, range(len(spaces.leaves(spec.observation_space))))
    paths = {number: path for path, number in jax.tree.leaves_with_path(numbered)}  # JAX sorts a dict's keys.
    return [f"obs{jax.tree_util.keystr(paths[number])}" for number in sorted(paths)]
