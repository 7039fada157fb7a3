"""PPO (Schulman et al. 2017, arXiv 1707.06347): the one update that all recipes share."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl import schedules
from jaxrl._base import keys
from jaxrl._base.errors import UsageError
from jaxrl._base.types import Metrics, Params
from jaxrl.core.addon import LossTerm, RewardSignal
from jaxrl.core.agent import Agent, State, UpdateResult, static
from jaxrl.core.optimizer import Optimizer
from jaxrl.core.training_parts import Trained, TrainingParts
from jaxrl.distributions import split_branches
from jaxrl.experience.rollout import Rollout
from jaxrl.networks.model import EXTRINSIC, Model
from jaxrl.networks.spec import Network
from jaxrl.policies.policy import Normalizers, Policy, update_normalizers
from jaxrl.ppo import objectives, preparation
from jaxrl.ppo.batch import Batch, shuffled_order
from jaxrl.ppo.estimation import RewardScaler
from jaxrl.ppo.phase import Phase, PhaseState, average, run_phase
from jaxrl.ppo.starting import first_policy


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The fixed choices in which the originals differ.

    Attributes:
        network: the recipe's defaults for the fields of `Network`.
        ratio_per_column: clip one ratio for each action column, and average the Gaussian's entropy over them.
        standardize_minibatches: standardise advantages in each minibatch instead of once for the rollout.
        counts_first: the normalisers and the schedules take in a rollout before it is learned from, not after.
        joins_episodes: a stream with `ignore_done` runs on into the next episode, not into the final observation.
        normalizer: the arguments of `Normalizer.create`.
    """

    network: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ratio_per_column: bool = False
    standardize_minibatches: bool = False
    counts_first: bool = False
    joins_episodes: bool = True
    advantage_epsilon: float = 1e-8
    adam_epsilon: float = 1e-8
    normalizer: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class ParamGroup(NamedTuple):
    """The parts of the parameters that one phase trains, and its optimiser."""

    parts: tuple[str, ...]
    optimizer: Optimizer

    def select(self, params: Params) -> Params:
        return {part: params[part] for part in self.parts if part in params}


class PPOState(State, kw_only=True):
    """The state of any PPO recipe.

    Attributes:
        phases: each phase's optimiser state and counts, by name.
        critic_memory: [B, M], for a separate critic with memory.
        addons: each add-on's own state, by name.
    """

    params: Params
    normalizers: Normalizers
    phases: dict[str, PhaseState]
    reward_scaler: RewardScaler | None
    critic_memory: Array | None
    addons: dict[str, Any]


class PPO(Agent, kw_only=True):
    """The settings of all recipes, which their builders explain. One that a builder lacks stays at its default."""

    recipe: ClassVar[Recipe]

    network: Network = static()
    num_epochs: Any = static()
    num_minibatches: int | None = static()
    batch_size: Any = static(default=None)
    sequence_length: int | None = static(default=None)
    time_horizon: int | None = static(default=None)
    normalize_observations: bool = static(default=False)
    normalize_rewards: bool = static(default=False)
    normalize_advantages: bool = static(default=True)
    optimizer: Any = static(default=None)
    target: str | None = static(default=None)
    learning_rate: Any
    gamma: Any
    gae_lambda: Any
    clip_range: Any
    entropy_coefficient: Any
    value_coefficient: Any = 0.5
    value_clip_range: Any = None
    max_grad_norm: Any = None
    target_kl: Any = None
    reward_strength: Any = 1.0
    addons: dict[str, Any] = struct.field(default_factory=dict)
    init_from: Policy | None = None

    @property
    def reward_signals(self) -> dict[str, RewardSignal]:
        return {name: addon for name, addon in sorted(self.addons.items()) if isinstance(addon, RewardSignal)}

    @property
    def loss_terms(self) -> dict[str, LossTerm]:
        return {name: addon for name, addon in sorted(self.addons.items()) if isinstance(addon, LossTerm)}

    @property
    def model(self) -> Model:
        spec = self.env_spec
        return Model(spec.observation_space, spec.action_space, self.network, (EXTRINSIC, *self.reward_signals))

    def active_streams(self) -> Array:
        """[streams], false for a stream of no strength, which then leaves no trace in any loss."""
        return jnp.stack([self.reward_strength, *(signal.strength for signal in self.reward_signals.values())]) != 0

    def steps_per_sequence(self, rollout_length: int) -> int:
        return min(self.sequence_length or rollout_length, rollout_length) if self.network.memory_size else 1

    def minibatch_size(self, rollout_length: int) -> int:
        """How many sequences make a minibatch."""
        length = self.steps_per_sequence(rollout_length)
        count = self.num_envs * -(-rollout_length // length)
        if self.num_minibatches is None:
            return min(max(self.batch_size // length, 1), count)
        if count % self.num_minibatches:
            divisors = [n for n in range(1, min(count, 2 * self.num_minibatches) + 1) if count % n == 0]
            nearest = sorted(sorted(divisors, key=lambda n: abs(n - self.num_minibatches))[:2])  # type: ignore[operator]
            raise UsageError(
                f"num_minibatches={self.num_minibatches} does not divide the {count} "
                f"{'sequences' if self.network.memory_size else 'samples'} of {self.num_envs} envs × "
                f"{rollout_length} steps; try {' or '.join(map(str, nearest))}."
            )
        return count // self.num_minibatches

    def rows_per_gradient_step(self) -> int:
        return 1 if isinstance(self.batch_size, schedules.Schedule) else self.minibatch_size(self.rollout_length)

    def working_bytes(self) -> int:
        observed = sum(part.size for part in jax.eval_shape(self.model.blank_features))
        convolved = 32 * observed if self.model.images else 0
        activations = 2 * (sum(self.network.hidden) + 4 * self.network.memory_size) + convolved
        return 4 * self.steps_per_update * (4 * observed + activations + 1024 * len(self.reward_signals) + 32)

    def param_groups(self) -> dict[str, ParamGroup]:
        """What each phase trains. By default there is one, for everything."""
        optimizer = Optimizer(self.learning_rate, self.max_grad_norm, self.recipe.adam_epsilon, self.optimizer)
        return {"policy": ParamGroup(("actor", "action", "critic", "value"), optimizer)}

    def phases(
        self, state: PPOState, policy: Policy, batch: Batch, rollout_length: int, key: Array
    ) -> dict[str, Phase]:
        """The phases in the order that they run. The one named "policy" gives the reward signals their minibatches."""

        def loss(params: Params, minibatch: Batch, _: Array) -> tuple[Array, Metrics]:
            return objectives.joint_loss(self, policy.replace(params=params), minibatch)

        order = shuffled_order(key, batch.size, self.num_epochs, self.minibatch_size(rollout_length))
        epsilon = (
            self.recipe.advantage_epsilon if self.normalize_advantages and self.recipe.standardize_minibatches else None
        )
        return {"policy": Phase(loss, order, is_mean=not self.loss_terms, standardize=epsilon, max_kl=self.target_kl)}

    def at(self, state: PPOState, steps: Array) -> "PPO":
        """This agent with its schedules read at `steps`."""
        return schedules.evaluate(self, steps)

    def review(self, before: Policy, after: Policy, batch: Batch) -> Metrics:
        """Further metrics, once all phases have run."""
        return {}

    def create_state(self, weight_key: Array, **common: Any) -> PPOState:
        model, network, policy = self.model, self.network, first_policy(self, weight_key)
        params, normalizers = policy.params, policy.normalizers
        param_groups = schedules.evaluate(self, 0).param_groups()
        has_own_memory = network.memory_size and not model.shared_critic
        return PPOState(
            **common,
            params=params,
            normalizers=normalizers,
            phases={
                name: PhaseState.create(each.optimizer, each.select(params)) for name, each in param_groups.items()
            },
            reward_scaler=RewardScaler.create(self.num_envs) if self.normalize_rewards else None,
            critic_memory=jnp.zeros((self.num_envs, network.memory_size), jnp.float32) if has_own_memory else None,
            addons={
                name: keys.unwrap_all(addon.init(jax.random.fold_in(weight_key, 100 + index), model, self.num_envs))
                for index, (name, addon) in enumerate(sorted(self.addons.items()))
            },
        )

    def policy(self, state: PPOState) -> Policy:
        scale = 1.0 if state.reward_scaler is None else state.reward_scaler.normalizer.std
        return Policy(
            self.model, state.params, state.normalizers, scale / (self.reward_strength + (self.reward_strength == 0))
        )

    def training_parts(self, state: PPOState) -> TrainingParts:
        groups = {
            name: Trained(group.select(state.params), group.optimizer, state.phases[name].opt_state)
            for name, group in self.param_groups().items()
        }
        parts, actor = super().training_parts(state), state.phases["policy"]
        return parts._replace(
            gradient_steps=int(actor.steps),
            epochs=int(actor.epochs),
            policy_groups=(groups.pop("policy"), *groups.values()),
            addon_states=state.addons,
        )

    def learn(self, state: PPOState, rollout: Rollout, key: Array) -> UpdateResult:
        """Estimate advantages, run the phases, train the reward signals, and move the normalisers."""
        rollout = preparation.completed(self, state, rollout)
        normalizers = state.normalizers
        if self.normalize_observations:
            normalizers = update_normalizers(normalizers, self.env_spec.observation_space, rollout.obs, rollout.valid)
        steps = state.steps
        if self.recipe.counts_first:
            state, steps = state.replace(normalizers=normalizers), steps.add(rollout.valid.sum())
        agent = self.at(state, steps.as_float())

        state, batch, metrics = agent.estimate(state, rollout)
        batch = batch.in_sequences(self.steps_per_sequence(len(rollout.valid)))
        before = agent.policy(state)
        phases = agent.phases(state, before, batch, len(rollout.valid), key)
        for name, phase in phases.items():
            state, by_minibatch = agent.optimize(state, name, phase, batch)
            metrics |= {metric: value for metric, value in average(by_minibatch).items() if metric != "loss"}
        state, signal_metrics = agent.update_signals(state, batch, phases["policy"])
        metrics |= signal_metrics | agent.review(before, agent.policy(state), batch)
        if not hasattr(self.optimizer, "update"):
            metrics["learning_rate"] = agent.learning_rate
        if rollout.mask is not None:
            empty = jnp.stack([~branch.any(-1) for branch in split_branches(rollout.mask, self.model.branches)])
            metrics["empty_masks"] = (empty.any(0) & rollout.valid).sum()

        watched: dict[str, Any] = {name: metrics[name] for name in metrics if name.endswith("/reward")}
        # A bad term spoils the weights, and with them every later minibatch's losses, so terms are named first.
        watched |= {name: metrics[name] for name in sorted(metrics, key=_blame_order) if name.endswith("loss")}
        watched |= {"gradient": metrics["grad_norm"], "weights": state.params, "observation statistics": normalizers}
        return UpdateResult(state.replace(normalizers=normalizers), metrics, watched)

    def estimate(self, state: PPOState, rollout: Rollout) -> tuple[PPOState, Batch, Metrics]:
        """The targets [T, B] of a rollout that has its samples and log-probabilities."""
        return preparation.estimate(self, state, rollout)

    def optimize(self, state: PPOState, name: str, phase: Phase, batch: Batch) -> tuple[PPOState, Metrics]:
        """Run one phase. The metrics are [epochs, minibatches]."""
        group, params = self.param_groups()[name], state.params
        params, own, metrics = run_phase(
            phase, group.optimizer, params, group.select(params), state.phases[name], batch
        )
        return state.replace(params=params, phases=state.phases | {name: own}), metrics

    def update_signals(self, state: PPOState, batch: Batch, phase: Phase) -> tuple[PPOState, Metrics]:
        """One step of each reward signal on each minibatch of `phase`, even if the policy stopped early."""
        if not self.reward_signals:
            return state, {}

        def step(states: dict[str, Any], indices: Array) -> tuple[dict[str, Any], Metrics]:
            minibatch, stepped, metrics = batch.take(indices).steps, {}, {"visited": indices[0] >= 0}
            for name, signal in self.reward_signals.items():
                after, own = signal.update(keys.wrap_all(states[name]), self.model, minibatch)
                stepped[name] = keys.unwrap_all(after)
                metrics |= {f"{name}/{metric}": value * metrics["visited"] for metric, value in own.items()}
            if phase.has_gaps:
                stepped = jax.tree.map(lambda *pair: jnp.where(metrics["visited"], *pair), stepped, states)
            return stepped, metrics

        states = {name: state.addons[name] for name in self.reward_signals}
        states, metrics = jax.lax.scan(step, states, phase.order.reshape(-1, phase.order.shape[-1]))
        return state.replace(addons=state.addons | states), average(metrics)


def _blame_order(name: str) -> tuple[bool, bool]:
    return not name.endswith("/loss"), name != "value_loss"
