"""The parts of a gradient step that SAC and TD3 have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import Metrics, Params, PyTree, keys
from jaxrl.core import addon
from jaxrl.core.actor_critic.batch import Batch
from jaxrl.core.actor_critic.q_ensemble import QEnsemble
from jaxrl.core.addon import LossTerm
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.train_state import TrainStates
from jaxrl.distributions import Hybrid
from jaxrl.losses import masked_mean
from jaxrl.policies import Policy

Value = Callable[[Array, Array | None], Array]
"""From `continuous` actions and `choices` to each critic's value [critics, L, n, streams], as `QEnsemble` has them."""


def term_params(terms: Mapping[str, LossTerm], states: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The parameters of those loss terms that have some."""
    return {name: addon.params_of(name, states[name]) for name, term in terms.items() if addon.has_params(term)}


@dataclass(frozen=True)
class MinibatchStep:
    """The networks and the coefficients of one update. An algorithm adds its targets and its actor's loss.

    Attributes:
        active: [streams], false for a reward signal of strength 0, which then has no effect on any loss.
    """

    critics: QEnsemble
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer
    terms: Mapping[str, LossTerm]
    active: Array

    def next_distribution(self, actor: Params, batch: Batch) -> Hybrid:
        """The action distribution of `actor` at each next observation."""
        model = self.critics.model
        embedding = batch.next_embedded(lambda *inputs: model.embed(actor, "actor", *inputs), batch.memory)
        return model.distribution(actor, embedding, batch.steps.next_mask)

    def next_values(self, learners: TrainStates, batch: Batch, continuous: Array, choices: Array | None) -> Array:
        """[L, n, streams], the minimum over the target networks of an action's value at each next observation."""
        target = learners.critics[0].target
        embedding = batch.next_embedded(lambda *inputs: self.critics.embed(target, *inputs), batch.critic_memory)
        return self.critics(target, embedding, continuous, choices).min(0)

    def step_critics(
        self, learners: TrainStates, batch: Batch, next_values: Array, weight: float
    ) -> tuple[TrainStates, Metrics]:
        """One step on `weight` times the mean squared error, summed over the critics and the streams."""
        valid, targets = batch.steps.valid, batch.rewards + batch.discounts * next_values

        def loss(params: Params) -> tuple[Array, Metrics]:
            values = self._value(params, batch)(batch.continuous, batch.choices)
            total = weight * masked_mean(self.total(((values - targets[None]) ** 2).sum(0)), valid)
            return total, {"critic_loss": total, "q_value": masked_mean(values[..., 0].mean(0), valid)}

        critics, metrics = learners.critics[0].gradient_step(self.critic_optimizer, loss)
        return learners._replace(critics=(critics,)), metrics | {"q_target": masked_mean(targets[..., 0], valid)}

    def step_actor(
        self, learners: TrainStates, batch: Batch, objective: Callable[[Hybrid, Value], tuple[Array, PyTree]]
    ) -> tuple[TrainStates, Metrics, PyTree]:
        """One step on the mean of the losses [L, n] that `objective` gives, and on the loss terms.

        The last result is whatever else `objective` returns.
        """
        model, (actor,), states, prepared = self.critics.model, learners.actors, keys.wrap_all(learners.addons), {}
        for name, term in self.terms.items():
            states[name], prepared[name] = addon.prepare(name, term, states[name], model, batch.steps)
        value, trained = self._value(learners.critics[0].params, batch), term_params(self.terms, states)

        def loss(params: Params, trained: dict[str, PyTree]) -> tuple[Array, tuple[Metrics, PyTree]]:
            embedding = batch.embedded(lambda *inputs: model.embed(params, "actor", *inputs), batch.memory)
            distribution = model.distribution(params, embedding, batch.steps.mask)
            losses, rest = objective(distribution, value)
            metrics = {"actor_loss": (total := masked_mean(losses, batch.steps.valid))}
            seen = Policy(model, params, actor.normalizers), batch.steps.replace(embedding=embedding), distribution
            for name, term in self.terms.items():
                own = addon.with_params(states[name], trained[name]) if name in trained else None
                term_loss, term_metrics = addon.term_loss(name, term, *seen, prepared[name], own)
                total, metrics = total + term_loss, metrics | term_metrics
            return total, (metrics, rest)

        (grads, term_grads), (metrics, rest) = jax.grad(loss, (0, 1), has_aux=True)(actor.params, trained)
        if trained:
            trained, opt_state, _ = self.actor_optimizer.step(trained, term_grads, learners.term_optimizer)
            states |= {name: addon.with_params(states[name], own) for name, own in trained.items()}
            learners = learners._replace(term_optimizer=opt_state)
        actor = actor.with_gradient_applied(self.actor_optimizer, grads)
        return learners._replace(actors=(actor,), addons=keys.unwrap_all(states)), metrics, rest

    def total(self, by_stream: Array) -> Array:
        """[...], the sum of `by_stream` [..., streams] over the active streams."""
        return jnp.where(jnp.broadcast_to(self.active, by_stream.shape), by_stream, 0.0).sum(-1)

    def _value(self, params: Params, batch: Batch) -> Value:
        embedding = batch.embedded(lambda *inputs: self.critics.embed(params, *inputs), batch.critic_memory)
        return lambda continuous, choices: self.critics(params, embedding, continuous, choices)
