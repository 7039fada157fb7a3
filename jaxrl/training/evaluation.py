"""Scoring a policy over whole episodes."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import checks, keys
from jaxrl._base.errors import UsageError
from jaxrl.envs import registry
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.host.sessions import Session
from jaxrl.envs.jax import batched
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.policies import adapt, multiagent
from jaxrl.training import video as videos

_MOST_HOST_ENVS = 10
_MOST_STEPS = 2**31 - 1  # Compiled code counts them in int32.


def evaluate(
    policy: Any,
    env: Any,
    episodes: int = 20,
    seed: int = 0,
    *,
    sample: bool = False,
    max_steps: int = 100_000,
    video: str | os.PathLike[str] | None = None,
) -> np.ndarray:
    """The raw, undiscounted returns [episodes] of `policy` in `env`; with several agents, the team's sums.

    Args:
        env: anything that `jaxrl.envs.make` takes. Episode k of a host env is reset with `seed + k`.
        sample: draw actions instead of taking the deterministic ones.
        max_steps: an episode that has not ended by then is an error.
        video: an .mp4 or .gif file for one episode with `seed`, cut at 2,000 steps. A built-in env is drawn by its
            original in Gymnasium or mpe2.
    """
    episodes, seed = checks.count("episodes", episodes), checks.count("seed", seed, minimum=0)
    sample, max_steps = checks.flag("sample", sample), min(checks.count("max_steps", max_steps), _MOST_STEPS)
    env = registry.make(env)
    spec = registry.describe(env)
    fit = multiagent.fit_to_agents if spec.agents else adapt.fit_to_spaces
    policy = fit(policy, spec.observation_space, spec.action_space, "the policy")
    if video is not None:
        with videos.filming(env, video) as (session, shoot):
            _play(policy, session, 1, seed, sample, videos.MOST_FRAMES, shoot)
    if isinstance(env, HostEnv):
        returns, ended = _on_host(policy, env, episodes, seed, sample, max_steps)
    else:
        returns, ended = _in_jax(policy, env, spec, episodes, sample, keys.from_seed(seed), max_steps)
    if not np.all(ended):
        raise UsageError(f"An episode of {spec.name} did not end in {max_steps:,} steps; give the env a time limit.")
    return np.asarray(returns)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _in_jax(
    policy: Any, env: Env, spec: EnvSpec, count: int, sample: bool, key: Array, max_steps: int
) -> tuple[Array, Array]:
    """One episode in each of `count` envs: the returns [count], and which episodes ended."""
    reset_key, key = jax.random.split(key)

    def goes_on(carry: tuple[Any, ...]) -> Array:
        time, *_, ended = carry
        return (time < max_steps) & ~ended.all()

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        time, now, memory, returns, ended = carry
        action_key, env_key = jax.random.split(jax.random.fold_in(key, time))
        action, memory = policy.act(now.obs, action_key if sample else None, now.mask, memory)
        then, outcome = batched.advance_many(env, spec, jax.random.split(env_key, count), now, action, now)
        returns += jnp.where(ended, 0.0, outcome.reward.reshape(count, -1).sum(-1))
        return time + 1, then, memory, returns, ended | outcome.terminated | outcome.truncated

    first = batched.start_many(env, spec, jax.random.split(reset_key, count))
    start = 0, first, policy.initial_memory(count), jnp.zeros(count, jnp.float32), jnp.zeros(count, bool)
    *_, returns, ended = jax.lax.while_loop(goes_on, step, start)
    return returns, ended


def _on_host(policy: Any, env: HostEnv, episodes: int, seed: int, sample: bool, max_steps: int) -> tuple[Any, Any]:
    """Each env plays one episode a round. Taking the first episodes to end would favour the short ones."""
    count = env.source.num_envs if env.is_prebuilt else min(episodes, _MOST_HOST_ENVS)
    rounds: list[np.ndarray] = []
    ended = np.ones(count, bool)
    with contextlib.closing(env.open(count)) as session:
        while len(rounds) * count < episodes and ended.all():
            returns, ended = _play(policy, session, count, seed + len(rounds) * count, sample, max_steps)
            rounds.append(returns)
    return np.concatenate(rounds)[:episodes], ended


def _play(
    policy: Any,
    session: Session,
    count: int,
    seed: int,
    sample: bool,
    max_steps: int,
    before_step: Callable[[], None] = lambda: None,
) -> tuple[np.ndarray, np.ndarray]:
    """One episode in each of the session's `count` envs: the returns [count], and which episodes ended."""
    view, memory, key = session.reset(seed), policy.initial_memory(count), keys.from_seed(seed)
    returns, ended = np.zeros(count), np.zeros(count, bool)
    for time in range(max_steps):
        before_step()
        action, memory = policy.act(view.obs, jax.random.fold_in(key, time) if sample else None, view.mask, memory)
        view, outcome, _ = session.step(action)
        returns += np.where(ended, 0.0, outcome.reward.reshape(count, -1).sum(-1))
        ended |= outcome.terminated | outcome.truncated
        if ended.all():
            break
    return returns, ended
