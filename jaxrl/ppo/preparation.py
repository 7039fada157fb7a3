"""From a rollout to the batch that PPO learns from: its rewards, targets and advantages, for each stream."""

import jax.numpy as jnp
from jax import Array

from jaxrl._base import Metrics, Observation, PyTree, UsageError, checks, keys, trees
from jaxrl.advantages import explained_variance, gae, non_episodic_gae, standardize
from jaxrl.core import addon
from jaxrl.experience import NextValues, Rollout
from jaxrl.losses import masked_mean
from jaxrl.networks import EXTRINSIC
from jaxrl.policies import Policy
from jaxrl.ppo import estimation
from jaxrl.ppo.batch import Batch
from jaxrl.ppo.settings import PPOSettings
from jaxrl.ppo.state import PPOState
from jaxrl.schedules import current


def with_log_probs(policy: Policy, rollout: Rollout, per_column: bool) -> Rollout:
    """`rollout` with its raw samples, and their log-probabilities [T, B, columns] under the `policy` that acted."""
    model, batch = policy.model, rollout.valid.shape
    if memory_size := model.network.memory_size:
        if rollout.memory is None:
            raise UsageError("This policy has memory; fill rollout.memory [T, B, M] with what `act` was given.")
        checks.shape("rollout.memory", rollout.memory, (*batch, memory_size))
    if rollout.sample is None:
        rollout = rollout.replace(sample=model.to_sample(rollout.action))
    if rollout.log_prob is None:
        return rollout.replace(log_prob=estimation.log_probs(policy, rollout))
    columns = model.continuous_size + len(model.branches)
    if rollout.log_prob.shape == batch and (columns == 1 or not per_column):
        return rollout.replace(log_prob=rollout.log_prob[..., None])
    checks.shape("rollout.log_prob", rollout.log_prob, (*batch, columns))
    return rollout


def estimate(
    agent: PPOSettings,
    critic: Policy,
    state: PPOState,
    rollout: Rollout,
    views: tuple[Observation, Observation] | None = None,
) -> tuple[PPOState, Batch, Metrics]:
    """The targets [T, B] of a rollout `with_log_probs`. `agent` has numbers for coefficients.

    `views` are what the `critic` sees in place of `obs` and `next_obs`, if it sees something else.
    """
    model, signals, valid = agent.model, agent.reward_signals, rollout.valid
    gamma, gae_lambda = current(agent.gamma), current(agent.gae_lambda)
    scaler = None if state.reward_scaler is None else state.reward_scaler.update(rollout, gamma)
    rewards = {EXTRINSIC: agent.reward_strength * (rollout.reward if scaler is None else scaler(rollout.reward))}
    for name, signal in signals.items():
        rewards[name] = signal.strength * signal.reward(keys.wrap_all(state.addons[name]), model, rollout)
        checks.shape(f"The reward of {name!r}", rewards[name], valid.shape)

    bootstrapped = valid & (~rollout.terminated | agent.reads_terminal_values)
    seen = rollout if views is None else rollout.replace(obs=views[0], next_obs=views[1])
    values = estimation.evaluate_critic(critic, seen, state.critic_memory, bootstrapped)
    if isinstance(rollout.next_obs, NextValues):
        rollout = rollout.replace(next_obs=None)
    terminated, ends = rollout.terminated, estimation.trajectory_ends(rollout, agent.time_horizon)
    own, *others = [(reward, values.now[..., k], values.next[..., k]) for k, reward in enumerate(rewards.values())]
    estimated = agent.advantage_estimator(*own, terminated, ends & ~terminated, gamma, gae_lambda)
    estimates = [estimated if agent.advantage_estimator is gae else _checked_estimate(estimated, valid)]
    for steps, signal in zip(others, signals.values(), strict=True):
        if signal.ignore_done and agent.recipe.joins_episodes:
            estimates.append(non_episodic_gae(*steps, terminated, ends, signal.gamma, gae_lambda, valid))
        else:
            estimates.append(gae(*steps, terminated & (not signal.ignore_done), ends, signal.gamma, gae_lambda))
    by_stream, returns = (jnp.stack(arrays, -1) for arrays in zip(*estimates, strict=True))
    active = jnp.broadcast_to(agent.active_streams(), by_stream.shape)
    advantages = jnp.where(active, by_stream, 0.0).sum(-1) / jnp.maximum(active.sum(-1), 1)
    if agent.normalize_advantages and not agent.recipe.standardize_minibatches:
        advantages = standardize(advantages, valid, agent.recipe.advantage_epsilon)

    addons, prepared = dict(state.addons), {}
    for name, term in agent.loss_terms.items():
        after, prepared[name] = addon.prepare(name, term, keys.wrap_all(addons[name]), model, rollout)
        addons[name] = keys.unwrap_all(after)
    old_log_prob = rollout.log_prob if agent.recipe.ratio_per_column else rollout.log_prob.sum(-1, keepdims=True)
    batch = Batch(rollout, old_log_prob, values.now, returns, advantages, values.memories, prepared=prepared)
    batch = batch if views is None else batch.replace(critic_obs=views[0])
    metrics = {f"{name}/reward": masked_mean(rewards[name], valid) for name in signals}
    metrics["explained_variance"] = explained_variance(values.now[..., 0], returns[..., 0], valid)
    return state.replace(reward_scaler=scaler, critic_memory=values.memory, addons=addons), batch, metrics


def _checked_estimate(result: PyTree, valid: Array) -> tuple[Array, Array]:
    """Check what a user's estimator returned, and zero it at padding."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"advantage_estimator returned a {type(result).__name__}; return (advantages, returns).")
    for name, array in zip(("first", "second"), result, strict=True):
        checks.shape(f"The {name} array that advantage_estimator returns", array, valid.shape)
    return trees.zero_rows(~valid, tuple(jnp.asarray(array, jnp.float32) for array in result))
