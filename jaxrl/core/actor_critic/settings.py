"""The settings that SAC and TD3 share, with their defaults and their checks."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import optax
from jax import Array

from jaxrl import spaces
from jaxrl._base import UsageError
from jaxrl._base.settings import count, flag, number
from jaxrl.backend.memory import size_in_bytes
from jaxrl.core import notices, targets
from jaxrl.core.actor_critic.q_ensemble import QEnsemble
from jaxrl.core.addon import LossTerm, RewardSignal
from jaxrl.core.agent import MOST_EPOCHS, MOST_ROWS
from jaxrl.core.off_policy import OffPolicy
from jaxrl.core.optimizer import Optimizer
from jaxrl.experience import rollout as rollouts
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.networks.spec import given_fields
from jaxrl.policies import Policy, create_normalizers, is_normalized
from jaxrl.schedules import Coefficient, coefficient
from jaxrl.spaces import encoding

_USUAL_BUFFER_SIZE, _USUAL_BUFFER_BYTES = 1_000_000, 4 * 10**9


class ActorCriticSettings(OffPolicy):
    """A subclass sets `std` to the default `Network.std` of its actor."""

    std: ClassVar[str]

    num_envs: int = 1
    rollout_length: int = 20
    buffer_size: int = count(
        None, "the size of the replay buffer in transitions. None means a million, or as many as fit in 4 GB."
    )
    batch_size: int = count(256, "the number of transitions in a minibatch.")
    update_period: int = count(1, "take `gradient_steps` gradient steps after every `update_period` env transitions.")
    gradient_steps: int = count(1, "the number of gradient steps per `update_period`.", limit=MOST_EPOCHS)
    target_period: int = count(1, "update the target networks once per this many gradient steps of the actor.")
    learning_rate: Coefficient = 1e-3
    gamma: Coefficient = coefficient(0.99, "the discount factor.", high=1)
    tau: Coefficient = 0.005
    max_grad_norm: float | None = None
    learning_starts: int = count(
        1000,
        "the number of transitions to collect before learning starts. Until then actions are uniformly random, unless "
        "`init_from` is given.",
        minimum=0,
    )
    num_critics: int = count(
        None,
        "the number of Q-networks. The TD target uses the minimum of their values. None means 2, or as many as "
        "`init_from` has.",
        limit=64,
    )
    sequence_length: int | None = count(
        None, "the length of backpropagation through time. None means `rollout_length`.", limit=MOST_ROWS
    )
    normalize_observations: bool = flag(False, "standardise observations with a running mean and variance.")
    normalize_rewards: bool = flag(False, "divide rewards by the running standard deviation of the discounted return.")
    reward_strength: float = number(1.0, "a factor on the env's reward. At 0, the agent learns only from its add-ons.")

    @property
    def model(self) -> Model:
        return self.models[0]

    @property
    def actor_optimizer(self) -> Optimizer:
        """Adam layer by layer. Copying wide layers into one flat vector would cost more than it saves."""
        return super().actor_optimizer._replace(custom=self.optimizer or optax.adam)

    @property
    def q_ensemble(self) -> QEnsemble:
        return QEnsemble(self.model, self.num_critics, (EXTRINSIC, *self.reward_signals))

    @property
    def steps_per_sequence(self) -> int:
        length = self.rollout_length
        return min(self.sequence_length or length, length) if self.network.memory_size else 1

    def sequences_in(self, transitions: int) -> int:
        """The number of rows of replay that hold this many `transitions`."""
        return -(-transitions // self.steps_per_sequence)

    @property
    def warm_up_steps(self) -> int:
        return self.sequences_in(max(self.learning_starts, self.batch_size))

    def rows_per_gradient_step(self) -> int:
        return self.sequences_in(self.batch_size)

    def exchanges_per_gradient_step(self) -> int:
        return 3

    def working_bytes(self) -> int:
        observed = sum(part.size for part in jax.eval_shape(self.model.blank_features))
        widths = sum(self.network.hidden) + sum(self.network.of_critic.hidden) + 8 * self.network.memory_size
        per_row = observed * (64 if self.model.images else 4) + 4 * (1 + self.num_critics) * widths
        minibatches = self.gradient_steps * (self.steps_per_update // self.update_period + 1)
        per_row += minibatches * (1 + 2 * self.model.continuous_size)  # Their random numbers are drawn at once.
        return 4 * self.batch_size * (per_row + 1024 * len(self.reward_signals)) + 2 * self.rollout_bytes()

    def first_policy(self, key: Array) -> Policy:
        """New weights and statistics, or those of `init_from` where it has them."""
        model, source = self.model, self.init_from
        fresh = create_normalizers(model.observation_space, **targets.normalizer_settings(self.target))
        fresh = fresh if self.normalize_observations else (None,) * len(fresh)
        if not isinstance(source, Policy):
            return Policy(model, model.init(key), fresh)
        pairs = zip(source.normalizers, fresh, strict=True)
        params = {part: source.params[part] for part in ("actor", "action")}
        return Policy(model, params, tuple(new if given is None else given for given, new in pairs))

    def completed(self) -> Self:
        """Fill in the network's unset fields from `init_from`, then the target, then the algorithm's defaults."""
        self.check_spaces()
        agent = super().completed()
        if isinstance(agent.init_from, Policy):
            agent = agent.replace(init_from=(source := self.as_own_actor(agent.init_from)))
            free = ["action_mask", *(["critic_hidden"] if source.q_function is None else [])]
            agent = agent.with_network({}, agent.network.inheriting(source.model.network, free, ["shared_critic"]))
        else:
            # The head is the algorithm's, whatever a target would choose.
            head: Mapping[str, Any] = {"std": self.std, "squash": True} if self._is_continuous else {}
            agent = agent.replace(network=Network(**{**head, **given_fields(agent.network)}))
            agent = agent.with_network({"hidden": (256, 256), "activation": "relu", "initializer": "torch"})
        fitting = _USUAL_BUFFER_BYTES // size_in_bytes(jax.eval_shape(lambda: rollouts.blank(self.env_spec)))
        return agent.replace(
            num_critics=self._counted_critics(agent.init_from),
            addons={name: addon.set_up(agent.model, name) for name, addon in agent.addons.items()},
            buffer_size=self.buffer_size or max(min(_USUAL_BUFFER_SIZE, fitting), 1),
        )

    def _counted_critics(self, source: object) -> int:
        if not isinstance(source, Policy) or source.q_function is None:
            return self.num_critics or 2
        trained = len(source.q_function.params) - 1  # One entry is the encoder.
        if (wanted := self.num_critics or trained) < trained:
            warnings.warn(f"init_from has {trained} critics, and num_critics={wanted} keeps the first.", stacklevel=2)
        elif wanted > trained:
            warnings.warn(
                f"init_from has {trained} critics, and num_critics={wanted} adds untrained ones. Targets take the "
                "least value, so the return may fall at first.",
                stacklevel=2,
            )
        return wanted

    def as_own_actor(self, policy: Policy) -> Policy:
        """Check `policy` as a starting point, and drop its value heads, which this algorithm does not use."""
        if self._is_continuous and not policy.model.network.squash:
            raise UsageError(
                f"{self.title} squashes its actions with tanh, and init_from does not; start from a policy with "
                "squash=True, or clone this one with the add-on BehaviorCloning."
            )
        params = {part: policy.params[part] for part in ("actor", "action")}
        return policy.replace(model=dataclasses.replace(policy.model, streams=()), params=params)

    @property
    def title(self) -> str:
        return self.algorithm.upper()

    @property
    def _is_continuous(self) -> bool:
        return bool(spaces.continuous_size(self.env_spec.action_space))

    def check_spaces(self) -> None:
        spec = self.env_spec
        if spec.agents:
            raise UsageError(
                f"{spec.name} has {len(spec.agents)} agents, and {self.title} trains one; use mappo or maddpg."
            )
        if not encoding.is_bounded(*encoding.action_scaling(spec.action_space, None)[2:]).all():
            raise UsageError(
                f"{self.title} needs bounded actions, but those of {spec.name} are "
                f"{spaces.describe(spec.action_space)}; give the space finite bounds, or use PPO."
            )

    def check(self) -> None:
        super().check()
        if self.learning_starts > self.buffer_size:
            raise UsageError(
                f"learning_starts={self.learning_starts} is more than buffer_size={self.buffer_size} can ever hold; "
                "make the buffer larger or start sooner."
            )
        if self.rollout_length % self.steps_per_sequence:
            raise UsageError(
                f"sequence_length={self.sequence_length} does not divide rollout_length={self.rollout_length}; try "
                f"rollout_length={self.sequences_in(self.rollout_length) * self.steps_per_sequence}."
            )
        self._check_network()
        self._check_addons()
        if self.target is not None:
            targets.check(self.target, jax.eval_shape(type(self).first_policy, self, jax.random.key(0)))

    def _check_network(self) -> None:
        network, model = self.network, self.model
        if self._is_continuous and not network.squash:
            raise UsageError(f"{self.title} keeps its actions within their bounds with tanh; leave squash=False out.")
        if self._is_continuous and (network.std == "none") != (self.std == "none"):
            kind = "is deterministic" if self.std == "none" else "samples"
            raise UsageError(
                f"The actor of {self.title} {kind}, but the network has std={network.std!r}; leave it out."
            )
        if network.shared_critic:
            raise UsageError("A Q-network also sees the action, so it has its own body; leave shared_critic out.")
        if network.batch_norm:
            raise UsageError(f"batch_norm is for MADDPG; in {self.title} use normalize_observations=True.")
        model.check_body()
        if not network.memory_size and self.sequence_length is not None:
            notices.warn_of_no_effect("sequence_length", self.sequence_length, "network.memory_size is 0")
        if self.normalize_observations and not any(map(is_normalized, spaces.leaves(model.observation_space))):
            notices.warn_of_no_effect("normalize_observations", True, "images and choices are never normalised")

    def _check_addons(self) -> None:
        def state_bytes(addon: RewardSignal | LossTerm, num_envs: int) -> int:
            return size_in_bytes(jax.eval_shape(lambda key: addon.init(key, self.model, num_envs), jax.random.key(0)))

        for name, addon in self.addons.items():
            if state_bytes(addon, 1) != state_bytes(addon, 2):
                raise UsageError(
                    f"addons[{name!r}] keeps a state for each env, such as a behaviour's memory, but {self.title} "
                    "replays steps of all envs in any order; use one without, or use PPO."
                )
