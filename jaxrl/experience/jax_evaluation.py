"""Whole episodes of a policy in a JAX env, all side by side in one compiled loop."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import PyTree, keys
from jaxrl.envs import Env, EnvSpec
from jaxrl.envs.jax import batched
from jaxrl.experience import presence
from jaxrl.experience.source import Scores, Trial
from jaxrl.policies import AnyPolicy

_MOST_STEPS = 2**31 - 1  # Compiled code counts them in int32.


def evaluate(env: Env, spec: EnvSpec, policy: AnyPolicy, trial: Trial) -> Scores:
    key, max_steps = keys.from_seed(trial.seed), min(trial.max_steps, _MOST_STEPS)
    return Scores(*jax.device_get(_play(env, spec, policy, trial.episodes, trial.sample, key, max_steps)))


@functools.partial(jax.jit, static_argnames=("spec", "count", "sample"))
def _play(
    env: Env, spec: EnvSpec, policy: AnyPolicy, count: int, sample: bool, key: Array, max_steps: int
) -> tuple[Array, Array]:
    """One episode in each of `count` envs: the returns [count, N], and which episodes ended."""
    reset_key, key = jax.random.split(key)

    def goes_on(carry: PyTree) -> Array:
        time, *_, ended = carry
        return (time < max_steps) & ~ended.all()

    def step(carry: PyTree) -> PyTree:
        time, now, memory, returns, ended = carry
        action_key, env_key = jax.random.split(jax.random.fold_in(key, time))
        action, memory = policy.act(now.obs, action_key if sample else None, now.mask, memory)
        then, outcome = batched.advance_many(env, spec, jax.random.split(env_key, count), now, action, now)
        memory = presence.forget(memory, outcome, spec.agents)
        returns += jnp.where(ended[:, None], 0.0, outcome.reward.reshape(count, -1))
        return time + 1, then, memory, returns, ended | outcome.terminated | outcome.truncated

    first = batched.start_many(env, spec, jax.random.split(reset_key, count))
    returns = jnp.zeros((count, len(spec.team.names)), jnp.float32)
    start = 0, first, policy.initial_memory(count), returns, jnp.zeros(count, bool)
    *_, returns, ended = jax.lax.while_loop(goes_on, step, start)
    return returns, ended
