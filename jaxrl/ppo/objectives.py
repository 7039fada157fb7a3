"""What PPO minimises on a minibatch: the actor's loss, the critic's, or both at once."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl import losses
from jaxrl._base import Metrics, Params, PyTree, keys, records
from jaxrl.backend import forms
from jaxrl.core import LossTerm, addon
from jaxrl.distributions import Hybrid
from jaxrl.experience import Minibatch
from jaxrl.losses import masked_mean
from jaxrl.policies import Policy
from jaxrl.ppo.batch import Batch

PolicyLoss = Callable[[Array, Array, Array, Array, Array], Array | tuple[Array, Metrics]]

ADDONS = "addons"
"""The key, beside those of a policy's parameters, under which an optimiser sees those of the loss terms."""


class Objective(NamedTuple):
    """PPO's losses as functions of parameters and a minibatch. The fields are the settings of the same names.

    Attributes:
        policy: gives the model and the normalisers.
        active_streams: [streams], whether each value head is trained.
        term_states: what each loss term's `init` returned, as its `prepare` has left it.
        critic: takes the place of `policy` for a critic that sees `Batch.critic_obs`.
    """

    policy: Policy
    policy_loss: PolicyLoss
    clip_range: Array
    entropy_coefficient: Array
    value_coefficient: Array
    value_clip_range: Array | None
    ratio_per_column: bool
    active_streams: Array
    terms: Mapping[str, LossTerm]
    term_states: Mapping[str, PyTree]
    critic: Policy | None = None

    @property
    def is_mean(self) -> bool:
        """Whether the actor's loss is known to be a mean over steps. Only then is a minibatch taken in parts."""
        return self.policy_loss is losses.clipped_policy_loss and not self.terms

    def embed(self, params: Params, name: str, batch: Batch) -> Array:
        """The embedding [L, n, E] of the "actor" or the "critic", with memory replayed from each sequence's start."""
        steps, policy, obs = batch.steps, self.policy, batch.steps.obs
        if name == "critic" and self.critic is not None:
            policy, obs = self.critic, batch.critic_obs
        memory = steps.memory if name == "actor" or batch.critic_memory is None else batch.critic_memory
        start = None if memory is None else memory[0]

        def embed(sequences: PyTree, start: Array | None) -> Array:
            return policy.model.embed(params, name, policy.features(sequences[0]), start, *sequences[1:])[0]

        return forms.map_sequences(embed, (obs, steps.ended, steps.valid), start)

    def actor_loss(self, params: Params, batch: Batch, embedding: Array | None = None) -> tuple[Array, Metrics]:
        """The policy loss, less the entropy bonus, plus the loss terms."""
        steps, valid = batch.steps, batch.steps.valid
        embedding = self.embed(params, "actor", batch) if embedding is None else embedding
        distribution = self.policy.model.distribution(params, embedding, steps.mask)
        log_prob = distribution.log_prob_columns(steps.sample)
        log_prob = log_prob if self.ratio_per_column else log_prob.sum(-1, keepdims=True)
        policy_loss, own_metrics = self._policy_loss(log_prob, batch)
        entropy = masked_mean(distribution.entropy(average_continuous=self.ratio_per_column), valid)
        log_ratio = log_prob - batch.old_log_prob
        ratio = losses.probability_ratio(log_ratio)
        metrics = {f"policy_loss/{name}": value for name, value in own_metrics.items()} | {
            "policy_loss": policy_loss,
            "entropy": entropy,
            # Schulman's estimator of KL(old ‖ new), which is never negative.
            "approx_kl": masked_mean((ratio - 1 - log_ratio).sum(-1), valid),
            "clip_fraction": masked_mean(abs(ratio - 1) > self.clip_range, valid),
        }
        loss = policy_loss - self.entropy_coefficient * entropy
        for name in self.terms:
            term, term_metrics = self._term(name, params, batch, embedding, distribution)
            loss, metrics = loss + term, metrics | term_metrics
        return loss, metrics

    def critic_loss(self, params: Params, batch: Batch, embedding: Array | None = None) -> tuple[Array, Metrics]:
        """The mean squared error over the active streams, clipped if there is a `value_clip_range`."""
        values = self.policy.model.values(
            params, self.embed(params, "critic", batch) if embedding is None else embedding
        )
        counted = batch.steps.valid
        if len(self.active_streams) > 1:
            counted = counted[..., None] & jnp.broadcast_to(self.active_streams, values.shape)
        loss = losses.clipped_value_loss(values, batch.old_values, batch.returns, self.value_clip_range, counted)
        return loss, {"value_loss": loss}

    def joint_loss(self, params: Params, batch: Batch) -> tuple[Array, Metrics]:
        """The actor's loss plus `value_coefficient` times the critic's. A shared body runs once."""
        embedding = self.embed(params, "actor", batch)
        actor, actor_metrics = self.actor_loss(params, batch, embedding)
        critic, critic_metrics = self.critic_loss(params, batch, embedding if self.policy.model.shared_critic else None)
        return actor + self.value_coefficient * critic, actor_metrics | critic_metrics

    def _policy_loss(self, log_prob: Array, batch: Batch) -> tuple[Array, Metrics]:
        """The policy loss for `log_prob` [L, n, columns].

        A user's function gets arrays [L·n], or [L·n, columns] if each column has its own ratio.
        """
        if self.policy_loss is losses.clipped_policy_loss:  # It broadcasts by itself, which takes fewer kernels.
            return losses.clipped_policy_loss(
                log_prob, batch.old_log_prob, batch.advantages, self.clip_range, batch.steps.valid
            ), {}
        shape = (-1, log_prob.shape[-1]) if self.ratio_per_column else (-1,)
        arrays = log_prob, batch.old_log_prob, batch.advantages[..., None], batch.steps.valid[..., None]
        new, old, advantages, mask = (jnp.broadcast_to(array, log_prob.shape).reshape(shape) for array in arrays)
        return addon.loss_and_metrics(
            "What policy_loss returns", self.policy_loss(new, old, advantages, self.clip_range, mask)
        )

    def _term(
        self, name: str, params: Params, batch: Batch, embedding: Array, distribution: Hybrid
    ) -> tuple[Array, Metrics]:
        minibatch = Minibatch(
            **records.fields(batch.steps),
            embedding=embedding,
            old_log_prob=batch.old_log_prob.sum(-1),
            old_distribution=batch.old_distribution,
            advantages=batch.advantages,
            returns=batch.returns[..., 0],
            old_values=batch.old_values[..., 0],
        )
        trained, own = params.get(ADDONS, {}), None
        if name in trained:
            own = addon.with_params(keys.wrap_all(self.term_states[name]), trained[name])
        policy = self.policy.replace(params={part: params[part] for part in self.policy.params})
        return addon.term_loss(name, self.terms[name], policy, minibatch, distribution, batch.prepared[name], own)
