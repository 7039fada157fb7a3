"""The four functions that drive any agent: `init`, `collect`, `update` and `step`."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Metrics, UsageError, keys, x64
from jaxrl._base.counter import Counter
from jaxrl.backend import compiler, forms, trace_cache
from jaxrl.core.agent import Agent, State
from jaxrl.core.faults import Fault
from jaxrl.envs.jax.batched import Outcome
from jaxrl.experience import Actor, Collector, Critic, EpisodeTotals, NextValues, Rollout, presence
from jaxrl.experience import rollout as rollouts
from jaxrl.experience.episodes import env_metrics
from jaxrl.spaces import branches, encoding

_State = TypeVar("_State", bound=State)


def check_is_agent(agent: object) -> None:
    if not isinstance(agent, Agent):
        raise UsageError(f"agent={agent!r} is not an agent; build one, for example with ppo.standard('CartPole-v1').")


def _check_is_single(state: State) -> None:
    if state.key.ndim != 1:
        raise UsageError(f"This state is a stack of {len(state.key)}; step it with jax.vmap(jaxrl.step, (None, 0)).")


@x64.off
def state_shapes(agent: Agent[_State]) -> _State:
    """The state of `agent` with shapes in place of arrays."""
    return _init.eval_shape(agent, jax.ShapeDtypeStruct((2,), jnp.uint32))


def blank_rollout(agent: Agent, state: State) -> Rollout:
    """Zeros shaped like a host env's rollout, so that `update` can be compiled before the first one is collected."""
    spec, width = agent.env_spec, agent.num_envs

    def one_step(actor: Actor, critic: Critic | None) -> Rollout:
        row, memory = rollouts.blank(spec, (width,)), actor.initial_memory(width)
        mask = jnp.ones((width, sum(branches(spec.action_space))), bool) if spec.masked else None
        _, sample, _ = actor.explore(row.obs, mask, memory, actor.draw_noise(jax.random.key(0), (width,)))
        if critic is not None:
            outcome = Outcome(row.reward, row.next_obs, row.terminated, row.truncated)
            row = row.replace(next_obs=critic(outcome, memory, True))
        if presence.is_allowed(actor):
            row = row.replace(present=row.reward > 0, next_present=row.reward > 0)
        return row.replace(sample=sample, mask=mask, next_mask=mask, valid=row.terminated, memory=memory)

    shapes = jax.eval_shape(one_step, agent.actor(state), _critic(agent, state))
    rollout = jax.tree.map(lambda row: np.zeros((agent.rollout_length, *row.shape), row.dtype), shapes)
    return rollout.replace(restarted=np.zeros(width, bool))


@x64.off
def init(agent: Agent[_State], key: Array) -> _State:
    """Return the first training state of `agent`, with new weights and a new episode in every env.

    `key` is a JAX key, as in `state = jaxrl.init(agent, jax.random.key(0))`.
    """
    check_is_agent(agent)
    if isinstance(key, int):
        raise UsageError(f"key={key} is a seed; pass jax.random.key({key}).")
    agent.check_memory(1)
    arguments = agent, keys.store(key)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
        return _init(*arguments)
    return compiled_init()(*arguments)


@functools.cache
def compiled_init(batched: bool = False) -> jax.stages.Wrapped:
    """`init` for a stored key, or for a stack of agents and keys. Compiler options need an outermost `jit`."""
    function = jax.jit(jax.vmap(_init)) if batched else _init
    return jax.jit(trace_cache.cached(function.eval_shape)(function), compiler_options=compiler.for_one_call())


@jax.jit
def _init(agent: Agent, stored_key: Array) -> State:
    return forms.safe_under_vmap(_first_state)(agent, stored_key)


def _first_state(agent: Agent, stored_key: Array) -> State:
    own_key, weight_key, env_key = jax.random.split(keys.wrap(stored_key), 3)
    collector_key, reset_keys = keys.advance(keys.store(env_key), agent.num_envs)
    state = agent.create_state(
        weight_key,
        key=keys.store(own_key),
        steps=Counter.of(0),
        updates=Counter.of(0),
        collector=Collector(collector_key, agent.source.first_episodes(reset_keys), None),
        episodes=EpisodeTotals.create(agent.env_spec, agent.num_envs),
        fault=Fault.none(),
    )
    state = state.replace(collector=state.collector.replace(memory=agent.actor(state).initial_memory(agent.num_envs)))
    # A weakly typed leaf would change type in the first step, and everything would compile twice.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, state)


def _critic(agent: Agent, state: State) -> Critic | None:
    return None if agent.keeps_next_obs else agent.next_value_critic(state)


@x64.off
def collect(agent: Agent[_State], state: _State) -> tuple[_State, Rollout]:
    """Take `rollout_length` steps in each env, and return the new state and the `Rollout`.

    With a host env, such as a Gymnasium env, call this outside `jit`.
    """
    _check_is_single(state)
    return _collect(agent, state, None)


@x64.off
def collect_for_update(agent: Agent[_State], state: _State) -> tuple[_State, Rollout]:
    """`collect` for a rollout that goes straight to `update`, and so need not hold large frames twice."""
    _check_is_single(state)
    return _collect(agent, state, _critic(agent, state))


def _collect(agent: Agent[_State], state: _State, critic: Critic | None) -> tuple[_State, Rollout]:
    shape = agent.rollout_length, agent.num_envs
    with forms.for_training(agent.precision):
        collector, rollout = agent.source.collect(agent.actor(state), state.collector, shape, critic)
    return state.replace(collector=collector), rollout


@x64.off
def update(agent: Agent[_State], state: _State, rollout: Rollout) -> tuple[_State, Metrics]:
    """Learn from `rollout` [T, num_envs, ...], and return the new state and a dict of float32 scalar metrics."""
    _check_is_single(state)
    if not isinstance(rollout, Rollout):
        raise UsageError(f"rollout is a {type(rollout).__name__}; pass a jaxrl.Rollout, as `collect` gives.")
    narrow = functools.partial(encoding.without_wide_integers, agent.env_spec.observation_space)
    next_obs = rollout.next_obs if isinstance(rollout.next_obs, NextValues) else narrow(rollout.next_obs)
    # A host env's own metrics come and go, so they stay out of the compiled update.
    plain = rollout.replace(obs=narrow(rollout.obs), next_obs=next_obs, episode_metrics=None)
    state, metrics = _update(agent, state, plain)
    return state, metrics | {name: jnp.float32(total) / count for name, (total, count) in env_metrics(rollout).items()}


@jax.jit
def _update(agent: Agent, state: State, rollout: Rollout) -> tuple[State, Metrics]:
    rollout = rollouts.checked(rollout, agent.env_spec, agent.num_envs)
    next_key, (learn_key,) = keys.advance(state.key)
    episodes, episode_metrics = state.episodes.update(agent.env_spec, rollout)
    with forms.for_training(agent.precision):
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


def step(agent: Agent[_State], state: _State) -> tuple[_State, Metrics]:
    """Collect one rollout and learn from it. Return the new state and the metrics.

    With a JAX env, `jax.jit(jaxrl.step)` is one compiled program that never calls back into Python.
    """
    return update(agent, *collect_for_update(agent, state))
