"""What PPO minimises on a minibatch: the actor's loss, the critic's, or both at once."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from jaxrl import losses
from jaxrl._base import checks
from jaxrl._base.types import Metrics
from jaxrl.losses import masked_mean
from jaxrl.policies.policy import Policy
from jaxrl.ppo.batch import Batch

if TYPE_CHECKING:
    from jaxrl.ppo.core import PPO


def embed(policy: Policy, name: str, batch: Batch) -> Array:
    """The embedding [L, n, E] of the "actor" or the "critic", with memory replayed from each sequence's start."""
    steps = batch.steps
    memory = steps.memory if name == "actor" or batch.critic_memory is None else batch.critic_memory
    start = None if memory is None else memory[0]
    return policy.model.embed(policy.params, name, policy.features(steps.obs), start, steps.breaks)[0]


def actor_loss(agent: "PPO", policy: Policy, batch: Batch, embedding: Array | None = None) -> tuple[Array, Metrics]:
    """The clipped surrogate, less the entropy bonus, plus the loss terms. `agent` has numbers for coefficients."""
    recipe, steps, valid = agent.recipe, batch.steps, batch.steps.valid
    embedding = embed(policy, "actor", batch) if embedding is None else embedding
    distribution = policy.model.distribution(policy.params, embedding, steps.mask)
    log_prob = distribution.log_prob_columns(steps.sample)
    log_prob = log_prob if recipe.ratio_per_column else log_prob.sum(-1, keepdims=True)
    policy_loss = losses.clipped_policy_loss(log_prob, batch.old_log_prob, batch.advantages, agent.clip_range, valid)
    entropy = masked_mean(distribution.entropy(average_continuous=recipe.ratio_per_column), valid)
    terms = {
        f"{name}/loss": term.loss(policy, steps, distribution, batch.prepared[name])
        for name, term in agent.loss_terms.items()
    }
    for name in agent.loss_terms:
        checks.shape(f"The loss of {name!r}", terms[f"{name}/loss"], ())
    log_ratio = log_prob - batch.old_log_prob
    ratio = losses.probability_ratio(log_ratio)
    metrics = {
        "policy_loss": policy_loss,
        "entropy": entropy,
        # Schulman's estimator of KL(old ‖ new), which is never negative.
        "approx_kl": masked_mean((ratio - 1 - log_ratio).sum(-1), valid),
        "clip_fraction": masked_mean(abs(ratio - 1) > agent.clip_range, valid),
    }
    bonus: Any = agent.entropy_coefficient
    return policy_loss - bonus * entropy + sum(terms.values()), metrics | terms


def critic_loss(agent: "PPO", policy: Policy, batch: Batch, embedding: Array | None = None) -> tuple[Array, Metrics]:
    """The mean squared error over the streams that have a strength, clipped if the agent asks for it."""
    values = policy.model.values(policy.params, embed(policy, "critic", batch) if embedding is None else embedding)
    counted = batch.steps.valid
    if agent.reward_signals:
        counted = counted[..., None] & jnp.broadcast_to(agent.active_streams(), values.shape)
    loss = losses.clipped_value_loss(values, batch.old_values, batch.returns, agent.value_clip_range, counted)
    return loss, {"value_loss": loss}


def joint_loss(agent: "PPO", policy: Policy, batch: Batch) -> tuple[Array, Metrics]:
    """The actor's loss plus `value_coefficient` times the critic's. A shared body runs once."""
    embedding = embed(policy, "actor", batch)
    actor, actor_metrics = actor_loss(agent, policy, batch, embedding)
    critic, critic_metrics = critic_loss(agent, policy, batch, embedding if policy.model.shared_critic else None)
    return actor + agent.value_coefficient * critic, actor_metrics | critic_metrics
