"""From a rollout to the batch that PPO learns from: its rewards, targets and advantages, for each stream."""

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxrl._base import checks, keys
from jaxrl._base.errors import UsageError
from jaxrl._base.types import Metrics
from jaxrl.advantages import explained_variance, gae, non_episodic_gae, standardize
from jaxrl.experience.rollout import Rollout
from jaxrl.losses import masked_mean
from jaxrl.networks.model import EXTRINSIC
from jaxrl.ppo import estimation
from jaxrl.ppo.batch import Batch

if TYPE_CHECKING:
    from jaxrl.ppo.core import PPO, PPOState


def completed(agent: "PPO", state: "PPOState", rollout: Rollout) -> Rollout:
    """`rollout` with its raw samples, and their log-probabilities [T, B, columns] under the policy that acted."""
    model, batch = agent.model, rollout.valid.shape
    if agent.network.memory_size:
        if rollout.memory is None:
            raise UsageError("This policy has memory; fill rollout.memory [T, B, M] with what `act` was given.")
        checks.shape("rollout.memory", rollout.memory, (*batch, agent.network.memory_size))
    if rollout.sample is None:
        rollout = rollout.replace(sample=model.to_sample(rollout.action))
    if rollout.log_prob is None:
        return rollout.replace(log_prob=estimation.score_samples(agent.policy(state), rollout))
    columns = model.continuous_size + len(model.branches)
    if rollout.log_prob.shape == batch and (columns == 1 or not agent.recipe.ratio_per_column):
        return rollout.replace(log_prob=rollout.log_prob[..., None])
    checks.shape("rollout.log_prob", rollout.log_prob, (*batch, columns))
    return rollout


def estimate(agent: "PPO", state: "PPOState", rollout: Rollout) -> tuple["PPOState", Batch, Metrics]:
    """The targets [T, B] of a `completed` rollout. `agent` has numbers for coefficients."""
    model, signals, valid = agent.model, agent.reward_signals, rollout.valid
    scaler = None if state.reward_scaler is None else state.reward_scaler.update(rollout, agent.gamma)
    rewards = {EXTRINSIC: agent.reward_strength * (rollout.reward if scaler is None else scaler(rollout.reward))}
    for name, signal in signals.items():
        rewards[name] = signal.strength * signal.reward(keys.wrap_all(state.addons[name]), model, rollout)
        checks.shape(f"The reward of {name!r}", rewards[name], valid.shape)

    past_the_end = not agent.recipe.joins_episodes and any(signal.ignore_done for signal in signals.values())
    bootstrapped = valid & (~rollout.terminated | past_the_end)
    values = estimation.evaluate_critic(agent.policy(state), rollout, state.critic_memory, bootstrapped)
    ends, estimates = estimation.trajectory_ends(rollout, agent.time_horizon), []
    streams = [(agent.gamma, False), *((signal.gamma, signal.ignore_done) for signal in signals.values())]
    for column, (reward, (gamma, ignore_done)) in enumerate(zip(rewards.values(), streams, strict=True)):
        steps = reward, values.now[..., column], values.next[..., column]
        if ignore_done and agent.recipe.joins_episodes:
            estimates.append(non_episodic_gae(*steps, rollout.terminated, ends, gamma, agent.gae_lambda, valid))
        else:
            estimates.append(gae(*steps, rollout.terminated & (not ignore_done), ends, gamma, agent.gae_lambda))
    by_stream, returns = (jnp.stack(arrays, -1) for arrays in zip(*estimates, strict=True))
    active = jnp.broadcast_to(agent.active_streams(), by_stream.shape)
    advantages = jnp.where(active, by_stream, 0.0).sum(-1) / jnp.maximum(active.sum(-1), 1)
    if agent.normalize_advantages and not agent.recipe.standardize_minibatches:
        advantages = standardize(advantages, valid, agent.recipe.advantage_epsilon)

    addons, prepared = dict(state.addons), {}
    for name, term in agent.loss_terms.items():
        own, prepared[name] = term.prepare(keys.wrap_all(addons[name]), model, rollout)
        addons[name] = keys.unwrap_all(own)
    old_log_prob = rollout.log_prob if agent.recipe.ratio_per_column else rollout.log_prob.sum(-1, keepdims=True)
    batch = Batch(rollout, old_log_prob, values.now, returns, advantages, values.memories, prepared)
    metrics = {f"{name}/reward": masked_mean(rewards[name], valid) for name in signals}
    metrics["explained_variance"] = explained_variance(values.now[..., 0], returns[..., 0], valid)
    return state.replace(reward_scaler=scaler, critic_memory=values.memory, addons=addons), batch, metrics
