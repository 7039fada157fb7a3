"""One gradient step of every critic and then of every actor, on one minibatch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import losses
from jaxrl._base import Metrics, Params, PyTree, Scalar
from jaxrl.backend.stacking import map_alike
from jaxrl.core import LossTerm, Optimizer, TrainState, TrainStates
from jaxrl.core.addon import term_loss
from jaxrl.experience import Minibatch, Transitions
from jaxrl.experience.transitions import Index, pick, put, reorder
from jaxrl.maddpg.actors import Output
from jaxrl.networks import Model, QNetwork
from jaxrl.networks.batch_norm import track_statistics
from jaxrl.policies import Policy
from jaxrl.spaces.encoding import Features

_Stepped = tuple[TrainState, Metrics]


class Draws(NamedTuple):
    """The random numbers of one gradient step.

    Attributes:
        orders: int [P, N], where slot s holds agent `orders[p, s]`; None keeps the natural order.
        gumbel: for each agent, the noise [B, N] on its logits.
    """

    orders: Array | None
    gumbel: Sequence[Array]


class _Terms(NamedTuple):
    """One agent's loss terms, and its part of the minibatch if it has any."""

    by_name: dict[str, LossTerm]
    rows: PyTree

    def loss(self, policy: Policy, output: Output) -> tuple[Array, Metrics]:
        """Their sum, and their metrics."""
        total, metrics = jnp.zeros(()), dict[str, Array]()
        for name, term in self.by_name.items():
            distribution, embedding = jax.tree.map(lambda array: array[None], (output.distribution, output.embedding))
            rows = self.rows.replace(embedding=embedding)
            # The builder has checked that this state is empty.
            state = term.init(jax.random.key(0), policy.model, rows.valid.size)
            _, prepared = term.prepare(state, policy.model, rows)
            loss, own = term_loss(name, term, policy, rows, distribution, prepared, state)
            total, metrics = total + loss, metrics | own
        return total, metrics


@dataclass(frozen=True, eq=False)
class MinibatchStep:
    """The networks and the coefficients of a step. The fields are explained in `maddpg.standard`."""

    models: Sequence[Model]
    q_networks: Sequence[QNetwork]
    centralized: Sequence[bool]
    shared: bool
    stepwise: bool
    gamma: Array
    output_penalty: Array
    actor_optimizer: Optimizer
    critic_optimizer: Optimizer
    loss_terms: Sequence[dict[str, LossTerm]]

    def __call__(
        self, learners: TrainStates, batch: Transitions, draws: Draws, for_terms: Sequence[Minibatch] = ()
    ) -> tuple[TrainStates, dict[str, list[Array]]]:
        """The new networks, and each metric as a list with one entry per network. `for_terms` feeds the loss terms."""
        next_action = _greedy(learners.policies(self.models, target=True), batch.next_obs)
        critics = self._critics(learners.critics, batch, next_action, draws.orders)
        learners = learners._replace(critics=tuple(critic for critic, _ in critics))
        terms = [_Terms(own, for_terms[k] if own else None) for k, own in enumerate(self.loss_terms)]
        actors = (self._shared_actor if self.shared else self._own_actors)(learners, batch.obs, draws.gumbel, terms)
        metrics: dict[str, list[Array]] = {}
        for _, own in critics + actors:
            for name, value in own.items():
                metrics.setdefault(name, []).append(value)
        return learners._replace(actors=tuple(actor for actor, _ in actors)), metrics

    @property
    def _critic_kinds(self) -> list[object]:
        """A key per critic, equal for critics that compute the same function and so can be traced once."""
        return [q if self.centralized[k] else self.models[k] for k, q in enumerate(self.q_networks)]

    def _critics(
        self, critics: Sequence[TrainState], batch: Transitions, next_action: Sequence[Array], orders: Array | None
    ) -> list[_Stepped]:
        fields, agents = (*batch, next_action), range(len(critics))

        def train(like: int, agent: Index, critic: TrainState, own: PyTree) -> _Stepped:
            if self.centralized[like]:
                return self._critic(self.q_networks[like], agent, critic, fields, orders)
            return self._critic(self.q_networks[like], like, critic, [[x] * len(self.models) for x in own], None)

        own = [None if self.centralized[k] else [field[k] for field in fields] for k in agents]
        return map_alike(train, self._critic_kinds[: len(critics)], agents, critics, own)

    def _critic(
        self, q: QNetwork, agent: Index, critic: TrainState, fields: Sequence[PyTree], orders: Array | None
    ) -> _Stepped:
        """Minimise mean (Q(x) − y)², with y = r + γ·(1 − terminated)·Q′(x′). With `orders` the metrics are [P, ...].

        `fields` are those of `Transitions`, and then the next actions.
        """
        optimizer = self.critic_optimizer

        def loss(params: Params, order: Array | None) -> tuple[Array, Metrics]:
            obs, action, reward, next_obs, terminated, next_actions = reorder(fields, order)
            next_value = q(critic.target, next_obs, next_actions)
            target = losses.td_target(pick(reward, agent), next_value, pick(terminated, agent), self.gamma)
            value = q(params, obs, action)
            error = jnp.mean((value - target) ** 2)
            return error, {"critic_loss": error, "q_value": value, "q_target": target}

        def mean_loss(params: Params) -> tuple[Array, Metrics]:
            errors, metrics = jax.vmap(loss, in_axes=(None, 0))(params, orders)
            return errors.mean(), metrics

        def step(critic: TrainState, order: Array | None) -> _Stepped:
            return critic.gradient_step(optimizer, lambda params: loss(params, order))

        if orders is None:
            return step(critic, None)
        return jax.lax.scan(step, critic, orders) if self.stepwise else critic.gradient_step(optimizer, mean_loss)

    def _own_actors(
        self, learners: TrainStates, obs: Sequence[Features], gumbel: Sequence[Array], terms: Sequence[_Terms]
    ) -> list[_Stepped]:
        """Each actor responds to the greedy actions of the others' current policies, before any of them has moved."""
        greedy, count = _greedy(learners.policies(self.models), obs), len(self.models)

        def train(
            like: int, agent: Index, actor: TrainState, critic: Params, own_obs: Features, noise: Array, terms: _Terms
        ) -> _Stepped:
            def loss(params: Params) -> tuple[Array, Metrics]:
                policy = Policy(self.models[like], params, actor.normalizers)
                output = Output.in_training(policy, own_obs)
                action = output.relaxed(noise, hard=True)
                if self.centralized[like]:
                    seen = obs, put(greedy, agent, action)
                else:
                    seen = [own_obs] * count, [action] * count
                return self._actor_loss(output, self.q_networks[like](critic, *seen), *terms.loss(policy, output))

            trained, metrics = actor.gradient_step(self.actor_optimizer, loss)
            return self._with_statistics(trained, [own_obs]), metrics

        kinds, critics = list(zip(self.models, self._critic_kinds, strict=True)), [x.params for x in learners.critics]
        return map_alike(train, kinds, range(count), learners.actors, critics, obs, gumbel, terms)

    def _shared_actor(
        self, learners: TrainStates, obs: Sequence[Features], gumbel: Sequence[Array], terms: Sequence[_Terms]
    ) -> list[_Stepped]:
        """One step for each slot in turn, with metrics [N]. Only that slot's discrete choices are soft."""
        slots, sees_all = range(len(obs)), self.centralized[0]

        def step(actor: TrainState, slot: Array) -> _Stepped:
            own_obs = pick(obs, slot)

            def loss(params: Params) -> tuple[Array, Metrics]:
                policy = Policy(self.models[0], params, actor.normalizers)
                output = Output.in_training(policy, own_obs)
                action = output.relaxed(pick(gumbel, slot), hard=False)
                if sees_all:
                    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *obs)
                    greedy = jax.vmap(lambda features: Output.in_training(policy, features).greedy())(stacked)
                    seen = obs, [jnp.where(slot == k, action, greedy[k]) for k in slots]
                else:
                    seen = [own_obs], [action]
                by_slot = [functools.partial(own.loss, policy, output) for own in terms]
                added: PyTree = jax.lax.switch(slot, by_slot) if terms[0].by_name else (0.0, {})
                return self._actor_loss(output, self.q_networks[0](learners.critics[0].params, *seen), *added)

            trained, metrics = actor.gradient_step(self.actor_optimizer, loss)
            # The k-th other agent is agent k below `slot`, and agent k + 1 from there on.
            others = [pick(obs[k : k + 2], (slot <= k).astype(jnp.int32)) for k in slots[:-1] if sees_all]
            return self._with_statistics(trained, [own_obs, *others]), metrics

        return [jax.lax.scan(step, learners.actors[0], jnp.arange(len(obs)))]

    def _actor_loss(self, output: Output, value: Array, terms: Scalar, metrics: Metrics) -> tuple[Array, Metrics]:
        loss = self.output_penalty * jnp.mean(output.raw() ** 2) + output.overshoot() - value.mean()
        return loss + terms, {"actor_loss": loss, **metrics}

    def _with_statistics(self, actor: TrainState, passes: Sequence[Features]) -> TrainState:
        """`actor` with batch norm's running statistics moved by each of `passes` in turn."""
        for features in passes if self.models[0].network.batch_norm else ():
            actor = actor.replace(normalizers=track_statistics(actor.normalizers, features))  # type: ignore[arg-type]
        return actor


def _greedy(policies: Sequence[Policy], obs: Sequence[Features]) -> list[Array]:
    models = [policy.model for policy in policies]
    return map_alike(lambda _, policy, own: Output.in_training(policy, own).greedy(), models, policies, obs)
