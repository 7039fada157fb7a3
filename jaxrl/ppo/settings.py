"""The settings of all PPO recipes, with their defaults and their checks."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import advantages, losses, schedules, spaces
from jaxrl._base import UsageError, checks, records
from jaxrl._base.settings import count, setting
from jaxrl.backend import memory
from jaxrl.core import MOST_EPOCHS, MOST_ROWS, Agent, LossTerm, RewardSignal, notices, static, targets
from jaxrl.core.builders import ALGORITHMS
from jaxrl.experience import Critic
from jaxrl.experience.rollout import is_large
from jaxrl.networks import EXTRINSIC, Model
from jaxrl.policies import Policy, create_normalizers, is_normalized
from jaxrl.ppo import warm_start
from jaxrl.ppo.objectives import PolicyLoss
from jaxrl.ppo.state import PPOState
from jaxrl.schedules import Coefficient, coefficient

UNCLIPPED = "unclipped"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The fixed choices in which the originals differ.

    Attributes:
        network: the recipe's defaults for the fields of `Network`.
        fits_actions: unless the user gives an `action_range`, the outputs are stretched over any finite bounds.
        ratio_per_column: clip one ratio for each action column, and average the Gaussian's entropy over them.
        standardize_minibatches: standardise advantages in each minibatch instead of once for the rollout.
        counts_first: the normalisers and the schedules are updated with a rollout before learning from it, not after.
        joins_episodes: a stream with `ignore_done` runs on into the next episode, not into the final observation.
        normalizer: the arguments of `Normalizer.create`.
    """

    network: Mapping[str, object] = dataclasses.field(default_factory=dict)
    fits_actions: bool = False
    ratio_per_column: bool = False
    standardize_minibatches: bool = False
    counts_first: bool = False
    joins_episodes: bool = True
    advantage_epsilon: float = 1e-8
    adam_epsilon: float = 1e-8
    normalizer: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def _normalization(name: str, value: object) -> bool | str:
    is_unclipped = isinstance(value, str) and value.strip().lower() == UNCLIPPED
    return UNCLIPPED if is_unclipped else checks.flag(name, value)


def _may_read_next_obs(addon: RewardSignal | LossTerm) -> bool:
    """Whether an add-on may read `next_obs`. A user's always may, even if it is a subclass of one of ours."""
    return not records.is_registered(addon) or getattr(addon, "_reads_next_obs", True)


class PPOSettings(Agent[PPOState]):
    recipe: ClassVar[Recipe]

    num_epochs: int = count(4, "the number of passes over each rollout.", limit=MOST_EPOCHS)
    num_minibatches: int | None = count(
        None,
        "the number of minibatches in each epoch. It must divide the rollout's samples, or its sequences.",
        limit=MOST_ROWS,
    )
    learning_rate: Coefficient = coefficient(
        3e-4, "Adam's learning rate. Like any coefficient, it can be a `jaxrl.schedules.Linear`."
    )
    gamma: Coefficient = coefficient(0.99, "the discount factor.", high=1)
    gae_lambda: Coefficient = coefficient(0.95, "the λ of generalised advantage estimation (GAE).", high=1)
    clip_range: Coefficient = coefficient(0.2, "PPO's ε: the probability ratio is clipped to [1 − ε, 1 + ε].")
    value_clip_range: Coefficient | None = coefficient(
        None, "clip a value to within this distance of its old estimate. None turns clipping off."
    )
    entropy_coefficient: Coefficient = coefficient(0.01, "the weight of the entropy bonus.")
    normalize_observations: bool | str = setting(
        False,
        _normalization,
        'standardise observations with a running mean and variance, and clip the result. "unclipped" skips the clip, '
        "so that every export target can hold the policy.",
        static=True,
    )
    sequence_length: int | None = count(
        None, "the length of backpropagation through time. None means the whole rollout.", limit=MOST_ROWS
    )
    policy_loss: PolicyLoss = setting(
        losses.clipped_policy_loss,
        checks.function_of("log_prob", "old_log_prob", "advantages", "clip_range", "mask"),
        "the surrogate loss, a function of (log_prob, old_log_prob, advantages, clip_range, mask). The four arrays "
        "have one shape and cover the whole minibatch. It returns a scalar, or a scalar and a dict of metrics.",
        static=True,
    )
    advantage_estimator: Callable[..., tuple[Array, Array]] = setting(
        advantages.gae,
        checks.function_of("rewards", "values", "next_values", "terminated", "truncated", "gamma", "gae_lambda"),
        "a function from (rewards, values, next_values, terminated, truncated, gamma, gae_lambda) to advantages and "
        "value targets, all [T, B]. It is used for the env's reward, and add-ons always use GAE.",
        static=True,
    )

    # These have no effect at their defaults. A recipe that offers one declares it as a setting.
    batch_size: Any = static(default=None)
    time_horizon: int | None = static(default=None)
    normalize_rewards: bool = static(default=False)
    normalize_advantages: bool = static(default=True)
    value_coefficient: Coefficient = 0.5
    max_grad_norm: float | None = None
    target_kl: float | None = None
    reward_strength: float = 1.0

    @property
    def model(self) -> Model:
        return self.env_spec.team.models(self.network, (EXTRINSIC, *self.reward_signals))[0]

    def active_streams(self) -> Array:
        """[streams], false for a stream of strength 0, which then has no effect on any loss."""
        return jnp.array([self.reward_strength, *(signal.strength for signal in self.reward_signals.values())]) != 0

    def steps_per_sequence(self, rollout_length: int) -> int:
        return min(self.sequence_length or rollout_length, rollout_length) if self.network.memory_size else 1

    def minibatch_size(self, rollout_length: int) -> int:
        """How many sequences make a minibatch."""
        length, parts = self.steps_per_sequence(rollout_length), self.num_minibatches
        total = self.num_envs * -(-rollout_length // length)
        if parts is None:
            return min(max(self.batch_size // length, 1), total)
        if total % parts:
            divisors = [n for n in range(1, min(total, 2 * parts) + 1) if total % n == 0]
            nearest = sorted(sorted(divisors, key=lambda n: abs(n - parts))[:2])
            raise UsageError(
                f"num_minibatches={parts} does not divide the {total} "
                f"{'sequences' if self.network.memory_size else 'samples'} of {self.num_envs} "
                f"{'agents in all envs' if self.env is None else 'envs'} × "
                f"{rollout_length} steps; try {' or '.join(map(str, nearest))}."
            )
        return total // parts

    def rows_per_gradient_step(self) -> int:
        return 1 if isinstance(self.batch_size, schedules.Schedule) else self.minibatch_size(self.rollout_length)

    @property
    def reads_terminal_values(self) -> bool:
        """Whether values after a termination are needed: by a stream that ignores it, or by a user's estimator."""
        bootstraps = not self.recipe.joins_episodes and any(x.ignore_done for x in self.reward_signals.values())
        return bootstraps or self.advantage_estimator is not advantages.gae

    @property
    def keeps_next_obs(self) -> bool:
        """Large images are dropped if only the critic would read them, and it can do so while the envs step."""
        if not is_large(self.env_spec, (self.rollout_length, self.num_envs)) or not (model := self.model).images:
            return True
        has_other_readers = type(self) not in ALGORITHMS.values() or any(map(_may_read_next_obs, self.addons.values()))
        has_own_memory = self.network.of_critic.memory_size and not model.shared_critic
        has_statistics = self.normalize_observations and any(map(is_normalized, spaces.leaves(model.observation_space)))
        return bool(has_other_readers or has_own_memory or (has_statistics and self.recipe.counts_first))

    def next_value_critic(self, state: PPOState) -> Critic:
        return Critic(Policy(self.model, state.params, state.normalizers), self.reads_terminal_values)

    def working_bytes(self) -> int:
        observed = sum(part.size for part in jax.eval_shape(self.model.blank_features))
        activations = 2 * (sum(self.network.hidden) + 4 * self.network.memory_size)
        others = 4 * self.steps_per_update * (activations + 1024 * len(self.reward_signals) + 32)
        if not self.model.images:
            return 16 * self.steps_per_update * observed + others
        at_once = max(min(self.steps_per_update * observed, memory.block_size()), self.num_envs * observed)
        return self.rollout_bytes() + 4 * 36 * at_once + others

    def first_policy(self, key: Array) -> Policy:
        """New weights and statistics, or those of `init_from` where it has them."""
        model, options = self.model, {**self.recipe.normalizer, **targets.normalizer_settings(self.target)}
        options |= targets.UNCLIPPED if self.normalize_observations == UNCLIPPED else {}
        normalizers = create_normalizers(model.observation_space, **options)
        fresh = Policy(
            model, model.init(key), normalizers if self.normalize_observations else (None,) * len(normalizers)
        )
        source = self.init_from
        return warm_start.from_policy(fresh, source, self.reward_strength) if isinstance(source, Policy) else fresh

    def completed(self) -> Self:
        """Fill in the network's unset fields from `init_from`, then the target, then the recipe's defaults."""
        if (spec := self.env_spec).agents:
            raise UsageError(
                f"{spec.name} has {len(spec.agents)} agents, and this PPO trains one; use maddpg, or ppo.multiagent "
                "(--algo mappo)."
            )
        agent, inherited = super().completed(), None
        if isinstance(agent.init_from, Policy):
            source = warm_start.without_q_networks(agent.init_from)
            agent = agent.replace(init_from=source)
            inherited = agent.network.inheriting(source.model.network, free=["action_mask"])
        agent = agent.with_network(self.recipe.network, inherited, self.recipe.fits_actions)
        return agent.replace(addons={name: addon.set_up(agent.model, name) for name, addon in agent.addons.items()})

    def check(self) -> None:
        self.check_rate_is_used("learning_rate")
        if (self.num_minibatches is None) == (self.batch_size is None):
            raise UsageError(
                f"num_minibatches={self.num_minibatches} and batch_size={self.batch_size}: give exactly one."
            )
        if self.model.continuous_size and self.network.std == "none":
            raise UsageError("PPO needs a policy that samples, but the network has std='none'; use 'free' or 'state'.")
        if self.network.batch_norm and self.init_from is None:
            raise UsageError("batch_norm is for MADDPG; in PPO use normalize_observations=True.")
        samples = self.rows_per_gradient_step() * self.steps_per_sequence(self.rollout_length)
        if samples == 1 and self.normalize_advantages and self.recipe.standardize_minibatches:
            raise UsageError(
                "A minibatch of one sample has a standardised advantage of zero, so nothing would be learned; use "
                "fewer minibatches or normalize_advantages=False."
            )
        self.model.check_body()
        if not self.network.memory_size and self.sequence_length not in (None, type(self).sequence_length):
            notices.warn_of_no_effect("sequence_length", self.sequence_length, "network.memory_size is 0")
        if self.normalize_observations and not any(map(is_normalized, spaces.leaves(self.model.observation_space))):
            notices.warn_of_no_effect(
                "normalize_observations", self.normalize_observations, "images and choices are never normalised"
            )
        if self.target is not None:
            targets.check(self.target, jax.eval_shape(type(self).first_policy, self, jax.random.key(0)))
