"""PPO and SAC for a live game.

A rollout here is a single column, in which the trajectories of all agents lie end to end. Every row brings its own
memories and log-probabilities, so nothing in the state needs to follow one agent.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import Metrics, Observation, Params, UsageError, checks, records
from jaxrl.config import assembly
from jaxrl.config.layers import Layer
from jaxrl.core import OffPolicyState, TrainStates, actor_critic, builders, static
from jaxrl.core.actor_critic.q_ensemble import QEnsemble
from jaxrl.core.addon import checked_addons
from jaxrl.envs.unity.env import UnityEnv
from jaxrl.experience import shuffle
from jaxrl.losses import masked_mean
from jaxrl.networks.spec import as_network, given_fields
from jaxrl.policies import Policy
from jaxrl.ppo.batch import Batch, cut_order
from jaxrl.ppo.mlagents_recipe import MLAgentsPPO
from jaxrl.ppo.phase import Phase
from jaxrl.ppo.state import PPOState
from jaxrl.sac.agent import SAC
from jaxrl.sac.step import SoftStep
from jaxrl.schedules import current

_SET_BY_THE_GAME = ("num_envs", "rollout_length", "num_minibatches", "time_horizon", "target", "init_from")
_MAY_HAVE_NO_EFFECT = r"(network\.encoder|normalize_observations|target_entropy_share)=.* has no effect"


class _ValueMemory(struct.PyTreeNode):
    policy: Policy

    def __call__(self, obs: Observation, memory: Array | None) -> Any:
        return self.policy.model.embed(self.policy.params, "critic", self.policy.features(obs), memory)[1]


class _QMemory(struct.PyTreeNode):
    policy: Policy
    params: Params
    critics: QEnsemble = static()

    def __call__(self, obs: Observation, memory: Array | None) -> Any:
        return self.critics.embed(self.params, self.policy.features(obs), memory)[1]


class LivePPO(MLAgentsPPO):
    """Like ML-Agents, it learns from all that has come once that is more than `rollout_length` rows.

    Attributes:
        learned: the fields of the state that a checkpoint keeps.
    """

    learned: ClassVar[tuple[str, ...]] = ("params", "normalizers", "phases", "addons")

    @property
    def rows_per_sequence(self) -> int:
        return (self.sequence_length or 1) if self.network.memory_size else 1

    def is_due(self, rows: int, valid: int) -> bool:
        return valid > self.rollout_length

    def length_for(self, rows: int) -> int:
        """The rollout's length for so many `rows`. It has room to spare, and doubles, so that few sizes compile."""
        unit = 16 * self.rows_per_sequence
        length = -(-self.rollout_length * 5 // (4 * unit)) * unit
        return length << (max(rows - 1, 0) // length).bit_length()

    def acting(self, state: PPOState) -> tuple[Policy, _ValueMemory | None]:
        """The policy, and the critic if that has a memory of its own."""
        policy = Policy(self.model, state.params, state.normalizers)
        return policy, None if state.critic_memory is None else _ValueMemory(policy)

    def gradient_steps_of(self, state: PPOState) -> Array:
        return state.phases["policy"].steps.words[1]

    def phases(self, state: PPOState, batch: Batch, rollout_length: int, key: Array) -> dict[str, Phase]:
        """Minibatches are filled with the sequences that hold a valid row. Those of pure filler are skipped."""
        size, is_used = self.minibatch_size(rollout_length), batch.steps.valid.any(0)
        orders = shuffle.permutations(key, self.num_epochs, batch.size)
        orders = jnp.take_along_axis(orders, jnp.argsort(~is_used[orders], axis=1, stable=True), axis=1)
        count = jnp.where(is_used.sum() < size, is_used.sum(), is_used.sum() // size * size)
        orders = jnp.where(jnp.arange(batch.size)[None] < count, orders, -1)
        phase = super().phases(state, batch, rollout_length, key)["policy"]
        return {"policy": phase._replace(order=cut_order(orders, size, keep_remainder=False), has_gaps=True)}

    def optimize(self, state: PPOState, name: str, phase: Phase, batch: Batch) -> tuple[PPOState, Metrics]:
        state, metrics = super().optimize(state, name, phase, batch)
        return state, metrics | {"policy_loss_size": abs(metrics["policy_loss"])}

    def final_metrics(self, before: PPOState, after: PPOState, batch: Batch) -> Metrics:
        values = {
            f"{stream}/value_estimate": masked_mean(batch.old_values[..., k], batch.steps.valid)
            for k, stream in enumerate(self.model.streams)
        }
        return values | {name: current(getattr(self, name)) for name in ("clip_range", "entropy_coefficient")}


@dataclass(frozen=True)
class _ReportingStep(SoftStep):
    """Also reports each critic's loss, each stream's value and each kind of temperature, as ML-Agents plots them."""

    def step_critics(
        self, learners: TrainStates, batch: actor_critic.Batch, next_values: Array, weight: float
    ) -> tuple[TrainStates, Metrics]:
        model, valid = self.critics.model, batch.steps.valid
        values = self._value(learners.critics[0].params, batch)(batch.continuous, batch.choices)
        errors = weight * ((values - (batch.rewards + batch.discounts * next_values)[None]) ** 2).mean(-1)
        own = {f"q{k + 1}_loss": masked_mean(error, valid) for k, error in enumerate(errors)}
        own |= {f"{x}/value": masked_mean(values[..., k].mean(0), valid) for k, x in enumerate(self.critics.streams)}
        if learners.temperature is not None:
            kinds = jnp.split(jnp.exp(learners.temperature.params), [min(model.continuous_size, 1)])
            names = "continuous_temperature", "discrete_temperature"
            own |= {name: kind.mean() for name, kind in zip(names, kinds, strict=True) if kind.size}
        learners, metrics = super().step_critics(learners, batch, next_values, weight)
        return learners, metrics | own


class LiveSAC(SAC):
    """It stores `rollout_length` rows at a time. Like ML-Agents, it acts by its policy from the start."""

    learned: ClassVar[tuple[str, ...]] = ("learners", "rounds", "reward_scaler")

    @property
    def rows_per_sequence(self) -> int:
        return self.steps_per_sequence

    @property
    def traces_its_metrics(self) -> bool:
        return True

    def is_due(self, rows: int, valid: int) -> bool:
        return rows >= self.rollout_length

    def length_for(self, rows: int) -> int:
        return self.rollout_length

    def acting(self, state: OffPolicyState) -> tuple[Policy, _QMemory | None]:
        """The policy, and the critics if they have a memory."""
        (policy,), (critic,) = state.learners.policies(self.models), state.learners.critics
        if state.critic_memory is None:
            return policy, None
        return policy, _QMemory(policy, {"encoder": critic.params["encoder"]}, self.q_ensemble)

    def gradient_steps_of(self, state: OffPolicyState) -> Array:
        return state.rounds.words[1]

    def minibatch_step(self) -> SoftStep:
        return _ReportingStep(**records.fields(super().minibatch_step()))

    def train_round(self, state: OffPolicyState, learners: TrainStates, draws: Any) -> tuple[TrainStates, Metrics]:
        learners, metrics = super().train_round(state, learners, draws)
        return learners, metrics | {"learning_rate": current(self.learning_rate)}


LiveAgent = LivePPO | LiveSAC


def build(env: UnityEnv, layer: Layer, overrides: Mapping[str, Any]) -> LiveAgent:
    """The agent for a trainer file's `layer`. The user's `overrides` are keywords of its builder."""
    cls: Any = LivePPO if layer["algorithm"] == MLAgentsPPO.algorithm else LiveSAC
    given = assembly.arguments_of(cls, layer)
    if cls is LiveSAC:  # Replay is allocated at once, so it is made no larger than the run can fill.
        least = max(given["batch_size"], given["learning_starts"])
        given["buffer_size"] = min(given["buffer_size"], max(2 * layer["steps"], least))
    if fixed := [name for name in overrides if name in _SET_BY_THE_GAME]:
        raise UsageError(f"settings cannot hold {fixed[0]}, which follows from the trainer file and the game.")
    checks.known_settings(cls.algorithm, overrides, cls.__dataclass_fields__)
    merged = {
        "addons": given.get("addons", {}) | checked_addons("addons", overrides.get("addons", {})),
        "network": as_network("network", overrides.get("network", given["network"])).with_defaults(
            **given_fields(given["network"])
        ),
    }
    with warnings.catch_warnings():
        # A trainer file is written without a look at the game, and most name an image encoder that nothing needs.
        warnings.filterwarnings("ignore", _MAY_HAVE_NO_EFFECT)
        agent = builders.build(cls, env, given | dict(overrides) | merged | {"target": "mlagents"})
    return agent.with_horizon(layer["steps"])
