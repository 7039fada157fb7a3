"""Passes over a whole rollout: the critic's values and the samples' log-probabilities."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import Observation, PyTree, checks, trees
from jaxrl.backend import forms, sharding
from jaxrl.distributions import Hybrid
from jaxrl.experience import NextValues, Rollout, carried_over
from jaxrl.policies import Policy


class Values(NamedTuple):
    """The critic's values for a rollout.

    Attributes:
        now: [T, B, streams], at `obs`.
        next: [T, B, streams], at `next_obs`.
        memories: [T, B, M], a separate critic's memory before each step, or None.
        memory: [B, M], what it takes into the next rollout, or None.
    """

    now: Array
    next: Array
    memories: Array | None = None
    memory: Array | None = None


def log_probs(policy: Policy, rollout: Rollout) -> Array:
    """The log-probabilities [T, B, C + K] of the rollout's samples, each given the memory that it was drawn with."""

    def score(policy: Policy, steps: PyTree) -> Array:
        return policy.distribution(*steps[1:])[0].log_prob_columns(steps[0])

    return sharding.map_steps(score, policy, (rollout.sample, rollout.obs, rollout.mask, rollout.memory))


def distributions(policy: Policy, rollout: Rollout) -> Hybrid:
    """The policy's distribution [T, B] at each step, given the memory that the rollout recorded."""
    steps = rollout.obs, rollout.mask, rollout.memory
    return sharding.map_steps(lambda policy, steps: policy.distribution(*steps)[0], policy, steps)


def evaluate_critic(policy: Policy, rollout: Rollout, memory: Array | None, bootstrapped: Array) -> Values:
    """The critic's values before and after each step.

    `memory` [B, M] is the state of a separate recurrent critic, and None for any other critic.

    Next values are exact at the steps that are `bootstrapped` [T, B], and merely finite at the others.
    """

    def evaluate(policy: Policy, obs: Observation, *sequence: Array | None) -> tuple[Array, PyTree]:
        embedding, after = policy.model.embed(policy.params, "critic", policy.features(obs), *sequence)
        return policy.model.values(policy.params, embedding), after

    def evaluate_both(policy: Policy, steps: PyTree) -> tuple[Array, Array]:
        now, after = evaluate(policy, steps[0], steps[2])
        return now, evaluate(policy, steps[1], after)[0]

    def evaluate_in_turn(steps: PyTree, start: Array) -> tuple[Array, Array, Array]:
        now, after = evaluate(policy, steps[0], start, *steps[2:])
        return now, evaluate(policy, steps[1], after)[0], after

    obs, next_obs = rollout.obs, rollout.next_obs
    if isinstance(next_obs, NextValues):
        now = sharding.map_steps(lambda policy, steps: evaluate(policy, *steps)[0], policy, (obs, rollout.memory))
        return Values(now, next_obs.completed(now))
    if memory is None and rollout.memory is None:
        return Values(*forms.map_transitions(lambda *x: evaluate(*x)[0], policy, obs, next_obs, bootstrapped))
    if memory is None:
        return Values(*sharding.map_steps(evaluate_both, policy, (obs, next_obs, rollout.memory)))
    if (given := rollout.critic_memory) is not None:
        checks.shape("rollout.critic_memory", given, (len(rollout.valid), *memory.shape))
        now, then = sharding.map_steps(evaluate_both, policy, (obs, next_obs, given))
        return Values(now, then, given, memory)
    start = carried_over(rollout, memory)
    now, then, after = forms.map_sequences(evaluate_in_turn, (obs, next_obs, rollout.ended, rollout.valid), start)
    kept = trees.zero_rows(rollout.ended, after)
    return Values(now, then, jnp.concatenate([start[None], kept[:-1]]), kept[-1])


def trajectory_ends(rollout: Rollout, horizon: int | None) -> Array:
    """[T, B], where advantages stop flowing backwards: at breaks, and every `horizon` steps after one."""
    ends = rollout.breaks | ~jnp.concatenate([rollout.valid[1:], rollout.valid[-1:]])
    if horizon is None:
        return ends
    time = jnp.arange(1, len(ends) + 1)[:, None]
    last_end = jax.lax.cummax(jnp.where(ends, time, 0), axis=0)
    return (time - last_end) % horizon == 0
