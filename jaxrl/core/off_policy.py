"""What off-policy algorithms share: replay, the warm-up, the rhythm of updates, Q-networks and target networks.

An algorithm adds its losses in `gradient_step`, and its exploration in `actor`.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, PyTree, UsageError, settings, trees
from jaxrl._base.counter import Counter
from jaxrl._base.settings import count, number
from jaxrl.backend import forms, memory, sharding
from jaxrl.backend.stacking import map_alike
from jaxrl.core.agent import Agent, State, UpdateResult
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.train_state import TrainState, TrainStates
from jaxrl.core.training_parts import TrainingParts
from jaxrl.experience import BestEpisodes, Replay, RewardScaler, Rollout
from jaxrl.experience import rollout as rollouts
from jaxrl.networks import Model, QNetwork
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.schedules import Coefficient, coefficient

_LARGEST_COUNT = 2**30  # Compiled code counts in int32, and needs room to add a rollout to a count.


class OffPolicyState(State, kw_only=True):
    """The state of any off-policy algorithm.

    Attributes:
        replay: raw transitions. MADDPG's rows are a `Rollout` of its first six fields, and others' are `Sequences`.
        backlog: the env steps that have not yet earned a round of updates.
        rounds: how many rounds of updates have run.
        report: the metrics of the last update that ran any round; zeros until then.
        best: for self-imitation, the best episodes so far.
        reward_scaler: the statistics of `normalize_rewards`.
        critic_memory: [B, M], the critics' memory after the last stored step of each env.
    """

    learners: TrainStates
    replay: Replay
    backlog: Array
    rounds: Counter
    report: Metrics
    best: tuple[BestEpisodes, ...] = ()
    reward_scaler: RewardScaler | None = None
    critic_memory: Array | None = None


class OffPolicy(Agent[OffPolicyState]):
    """An actor and a Q-network for each agent of the env's team.

    Attributes:
        losses: the metrics of a round that must stay finite, likeliest cause first.
        diagnostics: its other metrics.
    """

    losses: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss")
    diagnostics: ClassVar[tuple[str, ...]] = ("q_value", "q_target")

    buffer_size: int = count(100_000, "the size of the replay buffer in transitions.")
    batch_size: int = count(
        256, "the number of transitions in a minibatch. Learning starts once replay holds this many."
    )
    update_period: int = count(None, "run one round of updates after this many env transitions.")
    gradient_steps: int = count(
        1, "the number of minibatches in a round. Each updates every critic, and then every actor."
    )
    target_period: int = count(1, "update the target networks once per this many rounds.")
    learning_rate: Coefficient = coefficient(
        3e-3, "Adam's learning rate. Like any coefficient, it can be a `jaxrl.schedules.Linear`."
    )
    critic_learning_rate: Coefficient | None = coefficient(
        None, "the critics' learning rate. None means `learning_rate`."
    )
    gamma: Coefficient = coefficient(None, "the discount factor.", high=1)
    tau: Coefficient = coefficient(
        0.01, "the step size of the target networks: θ′ ← (1 − τ)·θ′ + τ·θ. 1 is a hard update.", high=1
    )
    max_grad_norm: float | None = number(
        0.5, "clip each network's gradient to this norm. None turns clipping off.", above=True, optional=True
    )

    @property
    def models(self) -> tuple[Model, ...]:
        """Each agent's actor."""
        return self.env_spec.team.models(self.network)

    @property
    def warm_up_steps(self) -> int:
        """How many rows replay must hold before learning starts."""
        return self.batch_size

    @property
    def traces_its_metrics(self) -> bool:
        """Whether a round has metrics beyond `losses` and `diagnostics`, so that only tracing can list them."""
        return bool(self.addons)

    @property
    def rhythm(self) -> tuple[int, int]:
        """A pair (n, k): k rounds of updates are due after every n env transitions."""
        return self.update_period, 1

    @property
    def actor_optimizer(self) -> Optimizer:
        return Optimizer(self.learning_rate, self.max_grad_norm, custom=self.optimizer)

    @property
    def critic_optimizer(self) -> Optimizer:
        rate = self.learning_rate if self.critic_learning_rate is None else self.critic_learning_rate
        return self.actor_optimizer._replace(learning_rate=rate)

    def q_network(self, seen: tuple[int, ...]) -> QNetwork:
        """A Q-network on the agents that are `seen`. It is a built-in one, even if the actors have a user's body."""
        hidden = self.network.hidden if self.network.critic_hidden is None else self.network.critic_hidden
        return QNetwork(dataclasses.replace(self.network, hidden=hidden, body=None), self.models, seen)

    def q_networks(self) -> tuple[QNetwork, ...]:
        """The critics."""
        raise NotImplementedError

    def first_policies(self, key: Array) -> list[Policy]:
        """The policy of each actor, new or from `init_from`."""
        raise NotImplementedError

    def gradient_step(self, state: OffPolicyState, learners: TrainStates, key: Array) -> tuple[TrainStates, Metrics]:
        """Step the networks on one `sample`. `state` is from before this round, and coefficients are numbers."""
        raise NotImplementedError

    def sample(self, state: OffPolicyState, key: Array) -> Rollout:
        """A minibatch [batch_size, ...] from replay."""
        return sharding.split(state.replay.sample(key, self.batch_size))

    def check(self) -> None:
        names = settings.declared(type(self))
        for rate in (name for name in names if name.endswith("learning_rate")):
            self.check_rate_is_used(rate)
        if self.batch_size > self.buffer_size:
            raise UsageError(
                f"batch_size={self.batch_size} is more than buffer_size={self.buffer_size} can ever hold; make the "
                "buffer larger or the batch smaller."
            )
        self.check_memory(1)
        for name in (name for name, own in names.items() if own.limit):
            if (value := getattr(self, name) or 0) > _LARGEST_COUNT:
                raise UsageError(f"{name}={value:,} is too many to count; use {_LARGEST_COUNT:,} at most.")

    def check_memory(self, copies: int) -> None:
        self.check_fits("buffer_size", 1, copies)

    def check_fits(self, name: str, transitions_each: int, copies: int) -> None:
        """Refuse the setting `name` if the transitions that it counts would not fit in memory, in `copies` runs."""
        bytes_each = transitions_each * memory.size_in_bytes(jax.eval_shape(lambda: rollouts.blank(self.env_spec)))
        value, room = getattr(self, name), memory.room_for_runs(copies)
        if (needed := copies * value * bytes_each) > room:
            runs = f" for {copies} runs" if copies > 1 else ""
            raise UsageError(
                f"{name}={value:,} takes {needed / 1e9:,.1f} GB{runs}, but there are {room / 1e9:,.1f} GB of "
                f"memory; try {name}={value * room // (2 * needed)} or less."
            )

    def rows_per_gradient_step(self) -> int:
        return self.batch_size

    def create_state(self, weight_key: Array, **common: PyTree) -> OffPolicyState:
        agent = schedules.evaluate(self, 0)
        state, names = agent.first_state(weight_key, **common), (*self.losses, *self.diagnostics)
        if self.traces_its_metrics:
            draws = jax.eval_shape(agent.draw_round, state, weight_key)
            names = tuple(jax.eval_shape(agent.train_round, state, state.learners, draws)[1])
        return state.replace(report={name: jnp.zeros((), jnp.float32) for name in names})

    def first_state(self, weight_key: Array, **common: PyTree) -> OffPolicyState:
        """New networks and an empty replay, without a `report`."""
        (actor_key, critic_key), q_networks = jax.random.split(weight_key), self.q_networks()
        actors = (
            TrainState.create(x.params, self.actor_optimizer, x.normalizers) for x in self.first_policies(actor_key)
        )
        kinds, own_keys = [q.architecture for q in q_networks], list(jax.random.split(critic_key, len(q_networks)))
        weights = map_alike(lambda like, key: q_networks[like].init(key), kinds, own_keys)
        return OffPolicyState(
            **common,
            learners=TrainStates(tuple(actors), tuple(TrainState.create(x, self.critic_optimizer) for x in weights)),
            replay=Replay.create(rollouts.blank(self.env_spec), self.buffer_size),
            backlog=jnp.zeros((), jnp.int32),
            rounds=Counter.of(0),
            report={},
        )

    def policy(self, state: OffPolicyState) -> AnyPolicy:
        return self.env_spec.team.policy(state.learners.policies(self.models))

    def training_parts(self, state: OffPolicyState) -> TrainingParts:
        parts, learners = super().training_parts(state), state.learners
        return parts._replace(
            actors=tuple(actor.trained_by(self.actor_optimizer) for actor in learners.actors),
            q_networks=tuple(critic.trained_by(self.critic_optimizer) for critic in learners.critics),
            target_policies=learners.policies(self.models, target=True),
        )

    def learn(self, state: OffPolicyState, rollout: Rollout, key: Array) -> UpdateResult:
        """Store the rollout, and run the rounds that have become due."""
        agent = schedules.evaluate(self, state.steps.as_float())
        state = agent.store(state, rollout)
        period, each = self.rhythm
        periods, backlog = jnp.divmod(state.backlog + rollout.valid.sum(dtype=jnp.int32), period)
        due = jnp.where(state.replay.size >= self.warm_up_steps, each * periods, 0)
        whole, rest = divmod(rollout.valid.size, period)
        usual, most = each * whole, each * (whole + bool(rest))
        # One large draw before the loop costs far less than a small one in each round.
        draws = jax.vmap(lambda number: agent.draw_round(state, jax.random.fold_in(key, number)))(jnp.arange(most))

        def run_round(number: Array, carry: tuple[TrainStates, Counter, Metrics]) -> PyTree:
            learners, metrics = agent.train_round(state, carry[0], trees.take(draws, number))
            rounds, totals = carry[1].add(1), jax.tree.map(jnp.add, carry[2], metrics)
            tau = jnp.where(rounds.words[1] % self.target_period == 0, schedules.current(agent.tau), 0.0)
            return sharding.replicate((learners.with_targets_moved(tau), rounds, totals))

        start = state.learners, state.rounds, jax.tree.map(jnp.zeros_like, state.report)
        learners, rounds, totals = forms.repeat(due, usual, most, run_round, start)
        report = {name: jnp.where(due > 0, totals[name] / jnp.maximum(due, 1), state.report[name]) for name in totals}
        state = state.replace(learners=learners, backlog=backlog, rounds=rounds, report=report)
        # A bad add-on spoils the weights, and with them the later losses, so add-ons are named first.
        names = (*(f"{x}/{metric}" for x in self.addons for metric in ("reward", "loss")), *self.losses)
        watched: dict[str, PyTree] = {name: report[name] for name in names if name in report}
        watched["weights"] = [learner.params for learner in trees.instances(learners, TrainState)]
        return UpdateResult(state, report | {"replay_size": state.replay.size}, watched)

    def store(self, state: OffPolicyState, rollout: Rollout) -> OffPolicyState:
        """`state` with the valid steps of `rollout` [T, B, ...] in replay."""
        kept = Rollout(
            rollout.obs, rollout.action, rollout.reward, rollout.next_obs, rollout.terminated, rollout.truncated
        )
        # Each device keeps the whole buffer, so that a sample needs no communication.
        rows, valid = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), sharding.replicate((kept, rollout.valid)))
        return state.replace(replay=sharding.replicate(state.replay.add(rows, valid)))

    def draw_round(self, state: OffPolicyState, key: Array) -> PyTree:
        """The random numbers of one round, or a key for them."""
        return key

    def train_round(self, state: OffPolicyState, learners: TrainStates, draws: PyTree) -> tuple[TrainStates, Metrics]:
        """The gradient steps of one round on the `draws` of `draw_round`, and their mean metrics."""
        if self.gradient_steps == 1:
            return self.gradient_step(state, learners, draws)
        step_keys = jax.random.split(draws, self.gradient_steps)
        learners, metrics = jax.lax.scan(lambda *pair: self.gradient_step(state, *pair), learners, step_keys)
        return learners, jax.tree.map(jnp.mean, metrics)
