"""One gradient step of every critic and then of every actor, on one minibatch."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxrl._base import checks
from jaxrl._base.types import Metrics, Params
from jaxrl.core.optimizer import Optimizer
from jaxrl.experience.rollout import Rollout
from jaxrl.maddpg.batches import Batch, pick, reorder
from jaxrl.maddpg.networks import Output, track_statistics
from jaxrl.policies.policy import Normalizers, Policy
from jaxrl.spaces.encoding import Features

if TYPE_CHECKING:
    from jaxrl.maddpg.core import MADDPG


class TrainState(struct.PyTreeNode):
    """One network in training. A discriminator has no `target`, and only an actor has `normalizers`."""

    params: Params
    target: Any
    opt_state: Any
    normalizers: Normalizers = ()

    def gradient_step(
        self, optimizer: Optimizer, loss: Callable[[Params], tuple[Array, Metrics]]
    ) -> tuple["TrainState", Any]:
        """One step on `loss`, and the metrics that it gave before the step."""
        grads, metrics = jax.grad(loss, has_aux=True)(self.params)
        params, opt_state, _ = optimizer.step(self.params, grads, self.opt_state)
        return self.replace(params=params, opt_state=opt_state), metrics

    def with_target_moved(self, tau: Any) -> "TrainState":
        """θ′ ← (1 − τ)·θ′ + τ·θ."""
        return self.replace(target=optax.incremental_update(self.params, self.target, tau))


class TrainStates(NamedTuple):
    """An actor and a critic for each agent, or one of each if they are shared."""

    actors: tuple[TrainState, ...]
    critics: tuple[TrainState, ...]
    discriminators: tuple[TrainState, ...] = ()

    def with_targets_moved(self, tau: Array) -> "TrainStates":
        return self._replace(
            actors=tuple(actor.with_target_moved(tau) for actor in self.actors),
            critics=tuple(critic.with_target_moved(tau) for critic in self.critics),
        )


class Draws(NamedTuple):
    """The chance in one gradient step.

    Attributes:
        orders: int [P, N], where slot s holds agent `orders[p, s]`; None keeps the natural order.
        gumbel: for each agent, the noise [B, N] on its logits.
    """

    orders: Array | None
    gumbel: Sequence[Array]


def gradient_step(
    agent: "MADDPG", learners: TrainStates, batch: Batch, draws: Draws, steps: Sequence[Rollout] = ()
) -> tuple[TrainStates, dict[str, list[Array]]]:
    """The new learners, and each metric for each network that was stepped.

    `agent` has numbers for coefficients. `steps` is the batch as each agent's loss terms see it.
    """
    targets = agent.policies([actor.replace(params=actor.target) for actor in learners.actors])
    next_action = [Output.in_training(*pair).greedy() for pair in zip(targets, batch.next_obs, strict=True)]
    stepped = [
        _train_critic(agent, index, critic, batch, next_action, draws.orders)
        for index, critic in enumerate(learners.critics)
    ]
    critics = tuple(critic for critic, _ in stepped)
    train_actors = _train_shared_actor if agent.shared else _train_own_actors
    actors, actor_metrics = train_actors(agent, learners.actors, critics, batch.obs, draws.gumbel, steps)
    metrics: dict[str, list[Array]] = {}
    for own in [*(own for _, own in stepped), *actor_metrics]:
        for name, value in own.items():
            metrics.setdefault(name, []).append(value)
    return learners._replace(actors=actors, critics=critics), metrics


def _train_critic(
    agent: "MADDPG", index: int, critic: TrainState, batch: Batch, next_action: Sequence[Array], orders: Array | None
) -> tuple[TrainState, Metrics]:
    """Minimise mean (Q(x) − y)², with y = r + γ·(1 − terminated)·Q′(x′). With `orders` the metrics are [P, ...]."""
    judge, optimizer = agent.critic(index), agent.critic_optimizer

    def loss(params: Params, order: Array | None) -> tuple[Array, Metrics]:
        obs, action, reward, next_obs, terminated, next_actions = reorder((*batch, next_action), order)
        next_value = judge(critic.target, next_obs, next_actions)
        target = reward[index] + agent.gamma * jnp.where(terminated[index], 0.0, next_value)
        value = judge(params, obs, action)
        error = jnp.mean((value - target) ** 2)
        return error, {"critic_loss": error, "q_value": value, "q_target": target}

    def mean_loss(params: Params) -> tuple[Array, Metrics]:
        errors, metrics = jax.vmap(loss, in_axes=(None, 0))(params, orders)
        return errors.mean(), metrics

    def step(critic: TrainState, order: Array | None) -> tuple[TrainState, Metrics]:
        return critic.gradient_step(optimizer, lambda params: loss(params, order))

    if orders is None or not agent.centralized[index]:
        return step(critic, None)
    return jax.lax.scan(step, critic, orders) if agent.stepwise else critic.gradient_step(optimizer, mean_loss)


def _train_own_actors(
    agent: "MADDPG",
    actors: Sequence[TrainState],
    critics: Sequence[TrainState],
    obs: Sequence[Features],
    gumbel: Sequence[Array],
    steps: Sequence[Rollout],
) -> tuple[tuple[TrainState, ...], list[Metrics]]:
    """Each actor answers the greedy actions that the others' current policies take, before any of them has moved."""
    policies = agent.policies(actors)
    greedy = [Output.in_training(*pair).greedy() for pair in zip(policies, obs, strict=True)]

    def train(index: int) -> tuple[TrainState, Metrics]:
        def loss(params: Params) -> tuple[Array, Metrics]:
            policy = policies[index].replace(params=params)
            output = Output.in_training(policy, obs[index])
            actions = [*greedy[:index], output.relaxed(gumbel[index], hard=True), *greedy[index + 1 :]]
            value = agent.critic(index)(critics[index].params, obs, actions)
            return _actor_loss(agent, output, value, _loss_terms(agent, index, policy, output, steps))

        actor, metrics = actors[index].gradient_step(agent.actor_optimizer, loss)
        return _having_seen(agent, actor, [obs[index]]), metrics

    trained, metrics = zip(*map(train, range(len(actors))), strict=True)
    return trained, list(metrics)


def _train_shared_actor(
    agent: "MADDPG",
    actors: Sequence[TrainState],
    critics: Sequence[TrainState],
    obs: Sequence[Features],
    gumbel: Sequence[Array],
    steps: Sequence[Rollout],
) -> tuple[tuple[TrainState, ...], list[Metrics]]:
    """One step for each slot in turn. The policy fills all slots, and only that slot's discrete choices are soft.

    The metrics are [N].
    """
    slots, model = range(len(obs)), agent.models[0]

    def step(actor: TrainState, slot: Array) -> tuple[TrainState, Metrics]:
        own_obs = pick(obs, slot)

        def loss(params: Params) -> tuple[Array, Metrics]:
            policy = Policy(model, params, actor.normalizers)
            output = Output.in_training(policy, own_obs)
            action = output.relaxed(pick(gumbel, slot), hard=False)
            if agent.centralized[0]:
                stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *obs)
                greedy = jax.vmap(lambda features: Output.in_training(policy, features).greedy())(stacked)
                seen = obs, [jnp.where(slot == k, action, greedy[k]) for k in slots]
            else:
                seen = [own_obs], [action]
            by_slot = [functools.partial(_loss_terms, agent, k, policy, output, steps) for k in slots]
            terms = jax.lax.switch(slot, by_slot) if agent.addons else {}
            return _actor_loss(agent, output, agent.critic(0)(critics[0].params, *seen), terms)

        trained, metrics = actor.gradient_step(agent.actor_optimizer, loss)
        # The k-th other agent is agent k below `slot`, and agent k + 1 from there on.
        others = [pick(obs[k : k + 2], (slot <= k).astype(jnp.int32)) for k in slots[:-1] if agent.centralized[0]]
        return _having_seen(agent, trained, [own_obs, *others]), metrics

    actor, metrics = jax.lax.scan(step, actors[0], jnp.arange(len(obs)))
    return (actor,), [metrics]


def _actor_loss(agent: "MADDPG", output: Output, value: Array, terms: Metrics) -> tuple[Array, Metrics]:
    loss = agent.output_penalty * jnp.mean(output.raw() ** 2) + output.overshoot() - value.mean()
    return loss + sum(terms.values()), {"actor_loss": loss, **terms}


def _loss_terms(agent: "MADDPG", index: int, policy: Policy, output: Output, steps: Sequence[Rollout]) -> Metrics:
    terms = {}
    for name, term in agent.loss_terms(index).items():
        rows = steps[index]
        state = term.init(jax.random.key(0), policy.model, rows.valid.size)  # The builder has seen that it is empty.
        _, prepared = term.prepare(state, policy.model, rows)
        distribution = jax.tree.map(lambda array: array[None], output.distribution)
        terms[f"{name}/loss"] = term.loss(policy, rows, distribution, prepared)
        checks.shape(f"The loss of {name!r}", terms[f"{name}/loss"], ())
    return terms


def _having_seen(agent: "MADDPG", actor: TrainState, passes: Sequence[Features]) -> TrainState:
    """`actor` with batch norm's running statistics moved by each of `passes` in turn."""
    for features in passes if agent.network.batch_norm else ():
        actor = actor.replace(normalizers=track_statistics(actor.normalizers, features))
    return actor
