"""From a rollout to value targets and advantages, for each stream of reward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl.normalizer import Normalizer
from jaxrl.policy import Policy
from jaxrl.rollout import Rollout, carried_over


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


def evaluate_critic(policy: Policy, rollout: Rollout, memory: Array | None) -> Values:
    """`memory` [B, M] is where a separate critic with memory stands, and None for any other critic."""
    model, params = policy.model, policy.params
    features, memories = policy.features(rollout.obs), None
    if memory is None:
        embedding, after = model.embed(params, "critic", features, rollout.memory)
    else:
        start = carried_over(rollout, memory)
        embedding, after = model.embed(params, "critic", features, start, rollout.breaks)
        kept = jnp.where(rollout.breaks[..., None], 0.0, after)  # type: ignore[arg-type]
        memories, memory = jnp.concatenate([start[None], kept[:-1]]), kept[-1]
    next_embedding, _ = model.embed(params, "critic", policy.features(rollout.next_obs), after)
    return Values(model.values(params, embedding), model.values(params, next_embedding), memories, memory)


def trajectory_ends(rollout: Rollout, horizon: int | None) -> Array:
    """[T, B], where advantages stop flowing backwards: at breaks, and every `horizon` steps after one."""
    ends = rollout.breaks | ~jnp.concatenate([rollout.valid[1:], rollout.valid[-1:]])
    if horizon is None:
        return ends
    time = jnp.arange(1, len(ends) + 1)[:, None]
    last_end = jax.lax.cummax(jnp.where(ends, time, 0), axis=0)
    return (time - last_end) % horizon == 0
