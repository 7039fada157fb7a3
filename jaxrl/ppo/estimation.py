"""Passes over a whole rollout: the critic's values, the samples' log-probabilities and the scale of rewards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl.backend import sharding
from jaxrl.experience.rollout import Rollout, carried_over
from jaxrl.normalizer import Normalizer
from jaxrl.policies.policy import Policy


class RewardScaler(struct.PyTreeNode):
    """Divides rewards by the running standard deviation of the discounted return, and clips them to ±10.

    Attributes:
        discounted: [B], each env's discounted return so far. It is cleared when an episode ends in either way.
    """

    normalizer: Normalizer
    discounted: Array

    @classmethod
    def create(cls, num_envs: int) -> "RewardScaler":
        return cls(Normalizer.create(()), jnp.zeros(num_envs, jnp.float32))

    def update(self, rollout: Rollout, gamma: Array | float) -> "RewardScaler":
        def accumulate(discounted: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            discounted = gamma * discounted + row[0]
            return jnp.where(row[1], 0.0, discounted), discounted

        start = carried_over(rollout, self.discounted)
        discounted, history = jax.lax.scan(accumulate, start, (rollout.reward, rollout.breaks))
        return RewardScaler(self.normalizer.update(history, rollout.valid), discounted)

    def __call__(self, rewards: Array) -> Array:
        return jnp.clip(rewards / self.normalizer.std, -self.normalizer.clip, self.normalizer.clip)


class Values(NamedTuple):
    """The critic on a rollout.

    Attributes:
        now: [T, B, streams], at `obs`.
        next: [T, B, streams], at `next_obs`.
        memories: [T, B, M], a separate critic's memory before each step, or None.
        memory: [B, M], what it takes into the next rollout, or None.
    """

    now: Array
    next: Array
    memories: Array | None
    memory: Array | None


def score_samples(policy: Policy, rollout: Rollout) -> Array:
    """The log-probabilities [T, B, C + K] of the rollout's samples, each from the memory that it was drawn with."""

    def score(policy: Policy, steps: tuple[Any, ...]) -> Array:
        return policy.distribution(*steps[1:])[0].log_prob_columns(steps[0])

    return sharding.map_steps(score, policy, (rollout.sample, rollout.obs, rollout.mask, rollout.memory))


def evaluate_critic(policy: Policy, rollout: Rollout, memory: Array | None, bootstrapped: Array) -> Values:
    """`memory` [B, M] is where a separate critic with memory stands, and None for any other critic.

    Next values are right at the steps that are `bootstrapped` [T, B], and finite at the others.
    """

    def evaluate(policy: Policy, obs: Any, memory: Array | None, ended: Array | None = None) -> tuple[Array, Any]:
        embedding, after = policy.model.embed(policy.params, "critic", policy.features(obs), memory, ended)
        return policy.model.values(policy.params, embedding), after

    def value(policy: Policy, obs: Any) -> Array:
        return evaluate(policy, obs, None)[0]

    def evaluate_both(policy: Policy, steps: tuple[Any, Any, Array | None]) -> tuple[Array, Array]:
        now, after = evaluate(policy, steps[0], steps[2])
        return now, evaluate(policy, steps[1], after)[0]

    if jax.default_backend() == "cpu" and rollout.memory is None and memory is None:
        now = sharding.map_steps(value, policy, rollout.obs)
        return Values(now, _next_values(functools.partial(value, policy), now, rollout, bootstrapped), None, None)
    if memory is None:
        steps = rollout.obs, rollout.next_obs, rollout.memory
        now, then = sharding.map_steps(evaluate_both, policy, steps)
        return Values(now, then, None, None)
    start = carried_over(rollout, memory)
    now, after = evaluate(policy, rollout.obs, start, rollout.breaks)
    kept = jnp.where(rollout.breaks[..., None], 0.0, after)
    memories = jnp.concatenate([start[None], kept[:-1]])
    return Values(now, evaluate(policy, rollout.next_obs, after)[0], memories, kept[-1])


def _next_values(critic: Callable[[Any], Array], now: Array, rollout: Rollout, wanted: Array) -> Array:
    """[T, B, streams]. Most are the values `now` of the row below, so the `critic` sees only the rest, B at a time.

    That saves a CPU a pass over the rollout. An accelerator would lose more in a loop of unknown length.
    """
    (length, width), pending = wanted.shape, jnp.zeros_like(wanted[:-1])
    for obs, next_obs in zip(jax.tree.leaves(rollout.obs), jax.tree.leaves(rollout.next_obs), strict=True):
        pending |= (obs[1:] != next_obs[:-1]).any(range(2, obs.ndim))
    pending = wanted & jnp.concatenate([pending, jnp.ones((1, width), bool)])

    def fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values, pending = carry
        time = pending.argmax(0)
        found = critic(jax.tree.map(lambda leaf: leaf[time, jnp.arange(width)], rollout.next_obs))
        chosen = pending & (jnp.arange(length)[:, None] == time[None])
        return jnp.where(chosen[..., None], found[None], values), pending & ~chosen

    return jax.lax.while_loop(lambda carry: carry[1].any(), fill, (jnp.roll(now, -1, 0), pending))[0]


def trajectory_ends(rollout: Rollout, horizon: int | None) -> Array:
    """[T, B], where advantages stop flowing backwards: at breaks, and every `horizon` steps after one."""
    ends = rollout.breaks | ~jnp.concatenate([rollout.valid[1:], rollout.valid[-1:]])
    if horizon is None:
        return ends
    time = jnp.arange(1, len(ends) + 1)[:, None]
    last_end = jax.lax.cummax(jnp.where(ends, time, 0), axis=0)
    return (time - last_end) % horizon == 0
