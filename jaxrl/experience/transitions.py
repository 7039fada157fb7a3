"""From rows of replay, which are as the env gave them, to what the networks of each agent take."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import Action, Observation, PyTree
from jaxrl.backend.stacking import unstack
from jaxrl.experience.rollout import Minibatch, Rollout
from jaxrl.networks import Model
from jaxrl.policies import Team
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features

Pairs = tuple[Sequence[Features], Sequence[Array]]
"""Each agent's encoded observations, and each agent's actions."""

Index = int | Array
"""An agent's place in its team. It is traced where one computation serves several agents."""


class Transitions(NamedTuple):
    """B transitions. Each field has an entry for each agent: encoded observations, actions [B, A], and the rest [B]."""

    obs: Sequence[Features]
    action: Sequence[Array]
    reward: Sequence[Array]
    next_obs: Sequence[Features]
    terminated: Sequence[Array]


def encode(team: Team, models: Sequence[Model], obs: Observation, action: Action) -> Pairs:
    """Each agent's encoded observation [B, ...] and action [B, A], from the env's."""
    return list(map(Model.encode, models, team.split(obs))), list(map(encode_action, models, team.split(action)))


def by_agent(team: Team, models: Sequence[Model], rows: Rollout) -> Transitions:
    """`rows` [B, ...] of replay, as each agent's networks take them."""
    rewards = unstack(rows.reward.reshape(len(rows.reward), -1).T)
    next_obs = list(map(Model.encode, models, team.split(rows.next_obs)))
    return Transitions(
        *encode(team, models, rows.obs, rows.action), rewards, next_obs, [rows.terminated] * len(rewards)
    )


def minibatches(team: Team, models: Sequence[Model], rows: Rollout) -> list[Minibatch]:
    """Each agent's own part of `rows` [B, ...] as a loss term takes it: B sequences of one step."""
    rows = jax.tree.map(lambda array: array[None], rows)
    flags, valid = (rows.terminated, rows.truncated), jnp.ones_like(rows.terminated)
    rewards = jnp.moveaxis(rows.reward.reshape(*valid.shape, -1), -1, 0)
    parts = zip(models, *map(team.split, (rows.obs, rows.action, rows.next_obs)), rewards, strict=True)
    return [
        Minibatch(obs, action, reward, next_obs, *flags, model.to_sample(action), valid=valid)
        for model, obs, action, next_obs, reward in parts
    ]


def encode_action(model: Model, action: Action) -> Array:
    """The env's `action` [B, ...] as a Q-network takes it, [B, A]."""
    continuous, discrete = encoding.encode_action(model.action_space, action, model.network.output_range)
    return jnp.concatenate([continuous, encoding.one_hot(discrete, model.branches)], axis=-1)


def pick(by_agent: Sequence[PyTree], agent: Index) -> PyTree:
    """`by_agent[agent]`. The entries are pytrees of equal shapes."""
    if isinstance(agent, int):
        return by_agent[agent]
    return jax.tree.map(lambda *arrays: jax.lax.select_n(agent, *arrays), *by_agent)


def put(by_agent: Sequence[Array], agent: Index, value: Array) -> list[Array]:
    """`by_agent` with `value` in place of the entry of `agent`, which has its shape."""
    if isinstance(agent, int):
        return [*by_agent[:agent], value, *by_agent[agent + 1 :]]
    pairs = zip(unstack(agent == jnp.arange(len(by_agent))), by_agent, strict=True)
    return [jnp.where(is_own, value, old) if old.shape == value.shape else old for is_own, old in pairs]


def reorder(fields: Sequence[PyTree], order: Array | None) -> Sequence[PyTree]:
    """Each of `fields`, which has an entry for each agent, with that of agent `order[s]` in slot s."""
    return fields if order is None else tuple([pick(by_agent, agent) for agent in order] for by_agent in fields)
