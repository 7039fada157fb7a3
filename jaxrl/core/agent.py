"""What every algorithm has in common: an agent, its state, and the four functions that drive them."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl import schedules
from jaxrl._base import keys, records
from jaxrl._base.counter import Counter
from jaxrl._base.errors import UsageError
from jaxrl._base.types import Metrics
from jaxrl.backend import compiler, trace_cache
from jaxrl.core.faults import Fault
from jaxrl.core.training_parts import TrainingParts
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.envs.protocol import Env, EnvSpec
from jaxrl.experience import collection
from jaxrl.experience import rollout as rollouts
from jaxrl.experience.collection import Actor, Collector
from jaxrl.experience.episodes import EpisodeTotals
from jaxrl.experience.rollout import Rollout

static = functools.partial(struct.field, pytree_node=False)

PRECISIONS = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}
"""How matrix products are computed. Weights, sums and everything else stay float32."""


class State(struct.PyTreeNode, kw_only=True):
    """Everything that changes in training, as arrays. An algorithm's state adds its weights and optimisers.

    Attributes:
        steps: env transitions learned from so far; `int(state.steps)` is exact at any size.
        updates: calls of `update` so far.
        fault: the first NaN or infinity, if there has been one.
    """

    key: Array
    steps: Counter
    updates: Counter
    collector: Collector
    episodes: EpisodeTotals
    fault: Fault


class UpdateResult(NamedTuple):
    """The result of `Agent.learn`. `watched` names the pytrees that must stay finite, likeliest cause first."""

    state: Any
    metrics: Metrics
    watched: Mapping[str, Any]


class Agent(struct.PyTreeNode, kw_only=True):
    """An algorithm, its settings and its env. Sizes are static and coefficients are leaves.

    An agent has a field for each argument of its builder, under the same name.
    """

    algorithm: ClassVar[str]

    env: Env | HostEnv
    env_spec: EnvSpec = static()
    num_envs: int = static()
    rollout_length: int = static()
    precision: str = static()

    @property
    def on_host(self) -> bool:
        return isinstance(self.env, HostEnv)

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_length

    def __repr__(self) -> str:
        return f"Agent({self.algorithm} on {self.env_spec.name}, {self.num_envs} envs × {self.rollout_length} steps)"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**{"repr": False, **kwargs})

    def create_state(self, weight_key: Array, **common: Any) -> Any:
        """The algorithm's first state. `common` has the fields of `State`, with no memory in the collector yet."""
        raise NotImplementedError

    def policy(self, state: Any) -> Any:
        """The policy that `state` holds."""
        raise NotImplementedError

    def actor(self, state: Any) -> Actor:
        """What acts while collecting."""
        return self.policy(state)

    def learn(self, state: Any, rollout: Rollout, key: Array) -> UpdateResult:
        """Learn from a checked `rollout`, which `state.steps` and `state.updates` do not count yet."""
        raise NotImplementedError

    def training_parts(self, state: Any) -> TrainingParts:
        """What `state` holds beside the policy, for a checkpoint of another library that has room for it."""
        return TrainingParts(records.fields(self), int(state.steps), int(state.updates))

    def with_horizon(self, steps: int) -> Self:
        """This agent, with each open schedule spread over a run of `steps`."""
        return schedules.fill_horizons(self, steps)

    def rows_per_gradient_step(self) -> int:
        """The size of the axis that devices can share in a gradient step. 1 keeps a run on one device."""
        return 1

    def working_bytes(self) -> int:
        """A generous guess at the memory that one step needs beside the state."""
        raise NotImplementedError

    def check_memory(self, copies: int) -> None:
        """Refuse, before anything is allocated, if `copies` states cannot fit."""


_State = TypeVar("_State", bound=State)


def check_is_agent(agent: Any) -> None:
    if not isinstance(agent, Agent):
        raise UsageError(f"agent={agent!r} is not an agent; build one, for example with ppo.standard('CartPole-v1').")


def _check_is_single(state: State) -> None:
    if state.key.ndim != 1:
        raise UsageError(f"This state is a stack of {len(state.key)}; step it with jax.vmap(jaxrl.step, (None, 0)).")


def state_shapes(agent: Agent) -> Any:
    """The state of `agent` with shapes in place of arrays."""
    return _init.eval_shape(agent, jax.ShapeDtypeStruct((2,), jnp.uint32))


def blank_rollout(agent: Agent, state: State) -> Rollout:
    """Zeros in the shapes of what `collect` gives for a host env, with which `update` can be compiled beforehand."""
    return collection.blank_on_host(agent.env_spec, agent.actor(state), (agent.rollout_length, agent.num_envs))


def init(agent: Agent, key: Array) -> Any:
    """The first state of `agent`: new weights, and new episodes in every env."""
    check_is_agent(agent)
    if isinstance(key, int):
        raise UsageError(f"key={key} is a seed; pass jax.random.key({key}).")
    agent.check_memory(1)
    arguments = agent, keys.store(key)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
        return _init(*arguments)
    return compiled_init()(*arguments)


@functools.cache
def compiled_init(batched: bool = False) -> Any:
    """`init` of a stored key, or of a stack of agents and keys. Only an outermost `jit` takes its options."""
    function = jax.jit(jax.vmap(_init)) if batched else _init
    return jax.jit(trace_cache.cached(function.eval_shape)(function), compiler_options=compiler.for_one_call())


@jax.jit
def _init(agent: Agent, stored_key: Array) -> State:
    own_key, weight_key, env_key = jax.random.split(keys.wrap(stored_key), 3)
    state = agent.create_state(
        weight_key,
        key=keys.store(own_key),
        steps=Counter.of(0),
        updates=Counter.of(0),
        collector=collection.init(agent.env, agent.env_spec, agent.num_envs, None, env_key),
        episodes=EpisodeTotals.create(agent.env_spec, agent.num_envs),
        fault=Fault.none(),
    )
    state = state.replace(collector=state.collector.replace(memory=agent.actor(state).initial_memory(agent.num_envs)))
    # A weakly typed leaf would change type in the first step, and everything would compile twice.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, state)


def collect(agent: Agent, state: _State) -> tuple[_State, Rollout]:
    """Act for `rollout_length` steps in each env. For a host env, call it outside `jit`."""
    _check_is_single(state)
    if isinstance(agent.env, HostEnv):
        shape = (agent.rollout_length, agent.num_envs)
        with jax.default_matmul_precision(PRECISIONS[agent.precision]):
            collector, rollout = collection.collect_on_host(agent.env, agent.actor(state), state.collector, shape)
    else:
        collector, rollout = _collect_in_jax(agent, state)
    return state.replace(collector=collector), rollout


@jax.jit
def _collect_in_jax(agent: Any, state: State) -> tuple[Collector, Rollout]:
    shape = (agent.rollout_length, agent.num_envs)
    with jax.default_matmul_precision(PRECISIONS[agent.precision]):
        return collection.collect_in_jax(agent.env, agent.env_spec, agent.actor(state), state.collector, shape)


def update(agent: Agent, state: _State, rollout: Rollout) -> tuple[_State, Metrics]:
    """Learn from `rollout` [T, num_envs, ...]. The metrics are float32 scalars."""
    _check_is_single(state)
    return _update(agent, state, rollout)


@jax.jit
def _update(agent: Agent, state: Any, rollout: Rollout) -> tuple[Any, Metrics]:
    rollout = rollouts.checked(rollout, agent.env_spec, agent.num_envs)
    next_key, (learn_key,) = keys.advance(state.key)
    episodes, episode_metrics = state.episodes.update(agent.env_spec, rollout)
    with jax.default_matmul_precision(PRECISIONS[agent.precision]):
        learned = agent.learn(state, rollout, learn_key)
    updates = state.updates.add(1)
    state = learned.state.replace(
        key=next_key,
        steps=state.steps.add(rollout.valid.sum()),
        updates=updates,
        episodes=episodes,
        fault=state.fault.watch(updates.words[1], rollout, learned.watched),
    )
    return state, {name: jnp.asarray(value, jnp.float32) for name, value in (episode_metrics | learned.metrics).items()}


def step(agent: Agent, state: _State) -> tuple[_State, Metrics]:
    """`collect`, then `update`. For a JAX env, `jax.jit(step)` is one program that never calls the host."""
    return update(agent, *collect(agent, state))
