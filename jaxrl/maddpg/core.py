"""MADDPG (Lowe et al. 2017, arXiv 1706.02275): replay, and the rounds of updates that the steps collected call for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import schedules
from jaxrl._base.counter import Counter
from jaxrl._base.errors import UsageError
from jaxrl._base.types import Metrics
from jaxrl.backend import sharding
from jaxrl.core.addon import LossTerm
from jaxrl.core.agent import Agent, State, UpdateResult, static
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.training_parts import Trained, TrainingParts
from jaxrl.distributions import split_branches
from jaxrl.experience import shuffle
from jaxrl.experience.replay import Replay
from jaxrl.experience.rollout import Rollout
from jaxrl.maddpg import networks, updates
from jaxrl.maddpg.batches import Batch, Team, agent_names
from jaxrl.maddpg.exploration import NoisyActor
from jaxrl.maddpg.networks import QNetwork
from jaxrl.maddpg.updates import Draws, TrainState, TrainStates
from jaxrl.networks.model import Model
from jaxrl.networks.spec import Network
from jaxrl.policies.multiagent import MultiAgentPolicy, for_agent, teams_in
from jaxrl.policies.policy import Policy


class MADDPGState(State, kw_only=True):
    """The state of MADDPG and of GASIL.

    Attributes:
        replay: raw transitions, as a `Rollout` of its first six fields.
        backlog: the env steps since the last multiple of `update_period`.
        rounds: how many rounds of updates have run.
        report: the metrics of the last update that ran any round; zeros until then.
        best: GASIL's `BestEpisodes`, one for each discriminator.
    """

    learners: TrainStates
    replay: Replay
    backlog: Array
    rounds: Counter
    report: Metrics
    best: tuple[Any, ...] = ()


class _Progress(NamedTuple):
    learners: TrainStates
    rounds: Counter
    totals: Metrics


class MADDPG(Agent, kw_only=True):
    """The settings that `maddpg.standard` explains. `critics` has "maddpg" or "ddpg" for each agent."""

    algorithm = "maddpg"
    own_metrics: ClassVar[tuple[str, ...]] = ()  # A subclass's. If one is not finite, it is blamed before the losses.

    network: Network = static()
    critics: tuple[str, ...] = static()
    shared: bool = static()
    permutations: int = static()
    stepwise: bool = static()
    buffer_size: int = static()
    batch_size: int = static()
    update_period: int = static()
    gradient_steps: int = static()
    target_period: int = static()
    optimizer: Any = static()
    target: str | None = static()
    learning_rate: Any
    critic_learning_rate: Any
    gamma: Any
    tau: Any
    noise_scale: Any
    output_penalty: Any
    max_grad_norm: Any
    addons: dict[str, Any]
    init_from: Any

    @property
    def names(self) -> tuple[str, ...]:
        return agent_names(self.env_spec)

    @property
    def centralized(self) -> tuple[bool, ...]:
        return tuple(kind == "maddpg" for kind in self.critics)

    @property
    def team(self) -> Team:
        return Team(self.env_spec, self.network)

    @property
    def models(self) -> tuple[Model, ...]:
        return self.team.models

    @property
    def actor_optimizer(self) -> Optimizer:
        return Optimizer(self.learning_rate, self.max_grad_norm, custom=self.optimizer)

    @property
    def critic_optimizer(self) -> Optimizer:
        rate = self.learning_rate if self.critic_learning_rate is None else self.critic_learning_rate
        return self.actor_optimizer._replace(learning_rate=rate)

    def critic(self, index: int) -> QNetwork:
        """The critic of agent `index`, which is always built in, also where the actors have a body of your own."""
        hidden = self.network.hidden if self.network.critic_hidden is None else self.network.critic_hidden
        seen = tuple(range(len(self.names))) if self.centralized[index] else (index,)
        return QNetwork(dataclasses.replace(self.network, hidden=hidden, body=None), self.models, seen)

    def policies(self, actors: Sequence[TrainState]) -> tuple[Policy, ...]:
        """Each agent's policy. A shared actor serves them all."""
        pairs = zip(self.models, list(actors) * (len(self.names) // len(actors)), strict=True)
        return tuple(Policy(model, actor.params, actor.normalizers) for model, actor in pairs)

    def loss_terms(self, index: int) -> dict[str, LossTerm]:
        """The add-ons of agent `index`. A multi-agent policy in one stands for that agent's own, if it has one."""
        agent = self.names[index]
        return {
            name: for_agent(addon, agent).set_up(self.models[index], name)
            for name, addon in self.addons.items()
            if all(agent in team for team in teams_in(addon))
        }

    def rows_per_gradient_step(self) -> int:
        return self.batch_size

    def working_bytes(self) -> int:
        models = self.models
        observed = sum(part.size for model in models for part in jax.eval_shape(model.blank_features))
        per_network = observed * (32 if any(model.images for model in models) else 1) + 2 * sum(self.network.hidden)
        passes = len(models) * (4 + 2 * self.permutations)
        return 4 * (self.batch_size * passes * per_network + self.steps_per_update * (4 * observed + 32))

    def check_memory(self, copies: int) -> None:
        self._check_fits("buffer_size", self._row_bytes, copies)

    @property
    def _row_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(self.team.blank_transition)))

    def _check_fits(self, setting: str, bytes_each: int, copies: int) -> None:
        """Refuse a `setting` that counts things of `bytes_each`. A sweep's runs are shared out among the devices."""
        count, room = getattr(self, setting), sharding.memory_bytes() * min(copies, jax.device_count())
        if (needed := copies * count * bytes_each) > room:
            runs = f" for {copies} runs" if copies > 1 else ""
            raise UsageError(
                f"{setting}={count:,} takes {needed / 1e9:,.1f} GB{runs}, but there are {room / 1e9:,.1f} GB of "
                f"memory; try {setting}={count * room // (2 * needed)} or less."
            )

    def first_policies(self, key: Array) -> list[Policy]:
        """The policy of each actor, new or from `init_from`."""
        models = self.models[:1] if self.shared else self.models
        if self.init_from is not None:
            return self.team.by_agent(self.init_from)[: len(models)]
        return list(map(networks.first_policy, models, jax.random.split(key, len(models))))

    def create_state(self, weight_key: Array, **common: Any) -> MADDPGState:
        agent, (actor_key, critic_key) = schedules.evaluate(self, 0), jax.random.split(weight_key)

        def learner(params: Any, optimizer: Optimizer, normalizers: Any = ()) -> TrainState:
            # Donation fails if two leaves are one array.
            return TrainState(params, jax.tree.map(jnp.copy, params), optimizer.init(params), normalizers)

        actors = [learner(p.params, agent.actor_optimizer, p.normalizers) for p in self.first_policies(actor_key)]
        critics = [
            learner(self.critic(index).init(key), agent.critic_optimizer)
            for index, key in enumerate(jax.random.split(critic_key, len(actors)))
        ]
        names = ["critic_loss", "actor_loss", "q_value", "q_target", *(f"{name}/loss" for name in self.addons)]
        return MADDPGState(
            **common,
            learners=TrainStates(tuple(actors), tuple(critics)),
            replay=Replay.create(self.team.blank_transition(), self.buffer_size),
            backlog=jnp.zeros((), jnp.int32),
            rounds=Counter.of(0),
            report={name: jnp.zeros((), jnp.float32) for name in (*names, *self.own_metrics)},
        )

    def policy(self, state: MADDPGState) -> Policy | MultiAgentPolicy:
        policies = self.policies(state.learners.actors)
        return MultiAgentPolicy(self.names, policies) if self.env_spec.agents else policies[0]

    def training_parts(self, state: MADDPGState) -> TrainingParts:
        actors, critics, _ = state.learners
        parts = super().training_parts(state)
        return parts._replace(
            actors=tuple(Trained(x.params, self.actor_optimizer, x.opt_state, x.target) for x in actors),
            q_networks=tuple(Trained(x.params, self.critic_optimizer, x.opt_state, x.target) for x in critics),
            target_policies=self.policies([actor.replace(params=actor.target) for actor in actors]),
        )

    def actor(self, state: MADDPGState) -> NoisyActor:
        scale = schedules.value_at(self.noise_scale, state.steps.as_float())
        return NoisyActor(self.env_spec.agents, self.policies(state.learners.actors), scale)

    def learn(self, state: MADDPGState, rollout: Rollout, key: Array) -> UpdateResult:
        """Store the rollout, and run a round for each multiple of `update_period` that the step count has passed."""
        if rollout.mask is not None:
            raise UsageError("MADDPG cannot learn with action masks; leave rollout.mask out, or use PPO.")
        agent = schedules.evaluate(self, state.steps.as_float())
        state = agent.remember(state, rollout)
        due, backlog = jnp.divmod(state.backlog + rollout.valid.sum(dtype=jnp.int32), self.update_period)
        due = jnp.where(state.replay.size >= self.batch_size, due, 0)

        def run_round(number: Array, progress: _Progress) -> _Progress:
            learners, metrics = agent.train_networks(state, progress.learners, jax.random.fold_in(key, number))
            rounds = progress.rounds.add(1)
            tau = jnp.where(rounds.words[1] % self.target_period == 0, agent.tau, 0.0)
            totals = jax.tree.map(jnp.add, progress.totals, metrics)
            return sharding.replicate(_Progress(learners.with_targets_moved(tau), rounds, totals))

        start = _Progress(state.learners, state.rounds, jax.tree.map(jnp.zeros_like, state.report))
        learners, rounds, totals = jax.lax.fori_loop(0, due, run_round, start)
        report = {name: jnp.where(due > 0, totals[name] / jnp.maximum(due, 1), state.report[name]) for name in totals}
        state = state.replace(learners=learners, backlog=backlog, rounds=rounds, report=report)

        metrics = report | {"replay_size": state.replay.size}
        if any(model.continuous_size for model in self.models):
            metrics["noise_scale"] = agent.noise_scale
        blamed = [*self.own_metrics, *(f"{name}/loss" for name in self.addons), "critic_loss", "actor_loss"]
        weights = [learner.params for group in learners for learner in group]
        return UpdateResult(state, metrics, {name: report[name] for name in blamed} | {"weights": weights})

    def remember(self, state: MADDPGState, rollout: Rollout) -> MADDPGState:
        """`state` with the real steps of `rollout` [T, B, ...] in replay."""
        kept = Rollout(
            rollout.obs, rollout.action, rollout.reward, rollout.next_obs, rollout.terminated, rollout.truncated
        )
        # Each device keeps the whole buffer, so that a sample needs no communication.
        rows, valid = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), sharding.replicate((kept, rollout.valid)))
        return state.replace(replay=sharding.replicate(state.replay.add(rows, valid)))

    def train_networks(self, state: MADDPGState, learners: TrainStates, key: Array) -> tuple[TrainStates, Metrics]:
        """The gradient steps of one round, each on a fresh minibatch, and their mean metrics."""

        def step(learners: TrainStates, key: Array) -> tuple[TrainStates, Metrics]:
            sample_key, order_key, gumbel_key = jax.random.split(key, 3)
            rows = sharding.split(state.replay.sample(sample_key, self.batch_size))
            batch, reward_metrics = self.reshape_rewards(state, learners, self.team.batch(rows))
            widths = [sum(model.branches) for model in self.models]
            gumbel = sharding.split(jax.random.gumbel(gumbel_key, (self.batch_size, sum(widths)), jnp.float32))
            draws = Draws(self.draw_orders(order_key), split_branches(gumbel, widths))
            sequences = self.team.sequences(rows) if self.addons else ()
            learners, metrics = updates.gradient_step(self, learners, batch, draws, sequences)
            means = {name: jnp.stack([value.mean() for value in values]).mean() for name, values in metrics.items()}
            return learners, means | reward_metrics

        if self.gradient_steps == 1:
            return step(learners, key)
        learners, metrics = jax.lax.scan(step, learners, jax.random.split(key, self.gradient_steps))
        return learners, jax.tree.map(jnp.mean, metrics)

    def reshape_rewards(self, state: MADDPGState, learners: TrainStates, batch: Batch) -> tuple[Batch, Metrics]:
        """`batch` with the rewards that the critics learn from."""
        return batch, {}

    def draw_orders(self, key: Array) -> Array | None:
        """Random orders [P, N] of the agents, or None without `permutations`."""
        return shuffle.permutations(key, self.permutations, len(self.names)) if self.permutations else None
