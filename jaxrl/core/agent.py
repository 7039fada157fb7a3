"""What every algorithm has in common: an agent and its state."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from flax import struct
from jax import Array

from jaxrl import schedules
from jaxrl._base import Metrics, PyTree, UsageError, records, settings
from jaxrl._base.counter import Counter
from jaxrl._base.settings import choice, count, setting
from jaxrl.backend import forms
from jaxrl.core import notices, reading
from jaxrl.core.addon import LossTerm, RewardSignal, checked_addons
from jaxrl.core.faults import Fault
from jaxrl.core.optimizer import CustomOptimizer, checked_optimizer, has_own_rate
from jaxrl.core.targets import TARGETS
from jaxrl.core.training_parts import TrainingParts
from jaxrl.envs import AnyEnv, EnvSpec, registry
from jaxrl.experience import Actor, Collector, Critic, EpisodeTotals, Rollout, Source, source_of
from jaxrl.experience.rollout import observation_bytes
from jaxrl.networks import Network
from jaxrl.networks.spec import as_network, given_fields
from jaxrl.policies import AnyPolicy

static = functools.partial(struct.field, pytree_node=False)

MOST_ROWS = 2**24
MOST_EPOCHS = 2**16


class State(struct.PyTreeNode, kw_only=True):
    """Everything that changes in training, as arrays. An algorithm's state adds its weights and optimisers.

    Attributes:
        steps: the env transitions trained on so far. `int(state.steps)` is exact at any size.
        updates: calls of `update` so far.
        fault: the first NaN or infinity, if there has been one.
    """

    key: Array
    steps: Counter
    updates: Counter
    collector: Collector
    episodes: EpisodeTotals
    fault: Fault


_State = TypeVar("_State", bound=State)


class UpdateResult(NamedTuple):
    """The result of `Agent.learn`. `watched` names the pytrees that must stay finite, likeliest cause first."""

    state: State
    metrics: Metrics
    watched: Mapping[str, PyTree]


class Agent(struct.PyTreeNode, Generic[_State], kw_only=True):
    """An algorithm, its settings and its env. Sizes are static and coefficients are leaves.

    A subclass declares its settings as fields, and `builders.builder` makes its public function from them.
    """

    algorithm: ClassVar[str]

    env: AnyEnv
    env_spec: EnvSpec = static()
    num_envs: int = count(4, "the number of parallel envs.", limit=MOST_ROWS)
    rollout_length: int = count(128, "the number of steps that each env takes between two updates.", limit=MOST_ROWS)
    network: Network = setting(None, as_network, "a `jaxrl.Network`, or your own flax module as its body.", static=True)
    addons: dict[str, RewardSignal | LossTerm] = setting(
        None, checked_addons, 'add-ons by name, such as `{"prior": AttractionKL([run.policy])}`.'
    )
    optimizer: CustomOptimizer | None = setting(
        None,
        checked_optimizer,
        "an optax optimiser to use instead of Adam, or a function from the learning rate to one, such as `optax.sgd`.",
        static=True,
    )
    init_from: AnyPolicy | None = setting(
        None, lambda _, policy: policy, "a trained policy to start from. Its network, weights and statistics are used."
    )
    target: str | None = choice(
        None,
        TARGETS,
        'the export target that you plan to use, such as "sb3". The network\'s defaults then suit that target, '
        "and a setting that it cannot hold raises an error before training.",
    )
    precision: str = choice(
        "float32",
        forms.PRECISIONS,
        'the precision of matrix products: "float32", "tf32" or "bfloat16". Weights are always float32.',
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        settings.inherit_declarations(cls)
        super().__init_subclass__(**{"repr": False, "kw_only": True, **kwargs})

    def __repr__(self) -> str:
        return f"Agent({self.algorithm} on {self.env_spec.name}, {self.num_envs} envs × {self.rollout_length} steps)"

    @property
    def source(self) -> Source:
        return source_of(self.env, self.env_spec)

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_length

    @property
    def reward_signals(self) -> dict[str, RewardSignal]:
        return {name: addon for name, addon in sorted(self.addons.items()) if isinstance(addon, RewardSignal)}

    @property
    def loss_terms(self) -> dict[str, LossTerm]:
        return {name: addon for name, addon in sorted(self.addons.items()) if isinstance(addon, LossTerm)}

    @property
    def reading(self) -> str:
        """One line on which parts of the env are images, where its mask comes from and how actions are scaled."""
        return reading.describe(self.env_spec, self.network)

    def completed(self) -> Self:
        """This agent with its unset settings filled in. The builder calls this after checking each setting."""
        fitted = None if self.init_from is None else self.env_spec.team.fit(self.init_from, "init_from")
        return self.replace(network=self.network or Network(), addons=self.addons or {}, init_from=fitted)

    def with_network(
        self, defaults: Mapping[str, Any], inherited: Network | None = None, fits_actions: bool = False
    ) -> Self:
        """This agent with every field of its network filled in, including those that say how the env is read.

        Args:
            defaults: the algorithm's defaults. The user's and the target's values take precedence.
            inherited: the network with the fields of `init_from`, if there is one. Only the mask is then looked up
                again.
            fits_actions: stretch the outputs over the action bounds, unless the user or the target has a range.
        """
        team = self.env_spec.team
        if inherited is None:
            network, defaults = reading.read(self.network, defaults, self.target, team, fits_actions)
        else:
            network, defaults = inherited, records.fields(inherited)
        if "action_mask" not in given_fields(self.network):
            network = reading.with_found_mask(network, team, registry.offered_mask(self.env, network.action_mask))
        notices.warn_of_network(self.env_spec.name, team.models(network), defaults)
        return self.with_reading(network)

    def with_reading(self, network: Network) -> Self:
        """This agent with `network`, and with an env that takes its mask from `network.action_mask`."""
        env, spec = registry.with_mask(self.env, self.env_spec, network.action_mask)
        for model in spec.team.models(network):
            notices.warn_of_unused_mask(spec.name, model)
        return self.replace(env=env, env_spec=spec, network=network)

    def check(self) -> None:
        """Refuse settings that do not go together. The builder calls it last."""

    def check_rate_is_used(self, rate: str, optimizer: str = "optimizer") -> None:
        """Refuse a value for the setting `rate` beside an optimiser that has a learning rate of its own."""
        value, default = getattr(self, rate), settings.defaults(type(self))[rate]
        default = schedules.fill_horizons(default, getattr(value, "horizon", math.inf))
        if has_own_rate(getattr(self, optimizer)) and value != default:
            raise UsageError(
                f"{optimizer} already has a learning rate, so {rate} would be ignored; leave {rate} out, or pass a "
                f"function of it, such as {optimizer}=optax.adamw."
            )

    def create_state(self, weight_key: Array, **common: PyTree) -> _State:
        """The algorithm's first state. `common` has the fields of `State`, with no memory in the collector yet."""
        raise NotImplementedError

    def policy(self, state: _State) -> AnyPolicy:
        """The policy that `state` holds."""
        raise NotImplementedError

    def actor(self, state: _State) -> Actor:
        """The object that chooses the actions during collection."""
        raise NotImplementedError

    @property
    def keeps_next_obs(self) -> bool:
        """Whether `step` keeps `next_obs`. If not, its rollout holds the `NextValues` of `next_value_critic`."""
        return True

    def next_value_critic(self, state: _State) -> Critic:
        """The critic that evaluates next observations during collection, if the agent does not keep them."""
        raise NotImplementedError

    def learn(self, state: _State, rollout: Rollout, key: Array) -> UpdateResult:
        """Learn from a checked `rollout`, which `state.steps` and `state.updates` do not count yet."""
        raise NotImplementedError

    def training_parts(self, state: _State) -> TrainingParts:
        """The critics, optimiser states and counts in `state`, for export to another library's checkpoint."""
        return TrainingParts(records.fields(self), steps=int(state.steps), updates=int(state.updates))

    def with_horizon(self, steps: int) -> Self:
        """This agent, with each schedule that has no horizon stretched over `steps`."""
        return schedules.fill_horizons(self, steps)

    def rows_per_gradient_step(self) -> int:
        """The size of the axis that devices can share in a gradient step. 1 keeps a run on one device."""
        return 1

    def steps_per_row(self) -> int:
        """The env steps in one of those rows. It is used to judge whether another CPU core would help."""
        return 1

    def exchanges_per_gradient_step(self) -> int:
        """How often the devices that share a gradient step wait for each other."""
        return 1

    def rollout_bytes(self) -> int:
        """The size of the observations in one rollout."""
        return self.steps_per_update * observation_bytes(self.env_spec) * (2 if self.keeps_next_obs else 1)

    def working_bytes(self) -> int:
        """A generous estimate of the memory that one step needs in addition to the state."""
        raise NotImplementedError

    def check_memory(self, copies: int) -> None:
        """Refuse, before anything is allocated, if `copies` states cannot fit."""
