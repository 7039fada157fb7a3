"""From rows of replay, which are as the env gave them, to what the networks of each agent take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.envs.protocol import EnvSpec
from jaxrl.experience.rollout import Rollout
from jaxrl.networks.model import Model
from jaxrl.networks.spec import Network
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features


class Batch(NamedTuple):
    """B transitions. Each field has an entry for each agent: encoded observations, actions [B, A], and the rest [B]."""

    obs: Sequence[Features]
    action: Sequence[Array]
    reward: Sequence[Array]
    next_obs: Sequence[Features]
    terminated: Sequence[Array]


def agent_names(spec: EnvSpec) -> tuple[str, ...]:
    return spec.agents or ("agent_0",)


class Team(NamedTuple):
    """An env's agents, whose actors all have one `network`. A single-agent env is a team of one."""

    spec: EnvSpec
    network: Network

    @property
    def models(self) -> tuple[Model, ...]:
        observed, acted = self.by_agent(self.spec.observation_space), self.by_agent(self.spec.action_space)
        return tuple(Model(*pair, self.network, streams=()) for pair in zip(observed, acted, strict=True))

    def by_agent(self, value: Any) -> list[Any]:
        """A space, an observation, an action or a policy of the env, as a list over its agents."""
        return [value[name] for name in self.spec.agents] if self.spec.agents else [value]

    def blank_transition(self) -> Rollout:
        """One row of replay, as zeros."""
        spec, flag = self.spec, jnp.zeros((), bool)
        obs, action = (
            spaces.join(space, [jnp.zeros(leaf.shape, encoding.device_dtype(leaf)) for leaf in spaces.leaves(space)])
            for space in (spec.observation_space, spec.action_space)
        )
        return Rollout(obs, action, jnp.zeros(spec.reward_shape, jnp.float32), obs, flag, flag)

    def encode(self, obs: Any, action: Any) -> tuple[list[Features], list[Array]]:
        """Each agent's features [B, ...] and action [B, A], from the env's."""
        return self._features(obs), list(map(encode_action, self.models, self.by_agent(action)))

    def batch(self, rows: Rollout) -> Batch:
        """`rows` [B, ...] of replay, by agent."""
        rewards = list(rows.reward.reshape(len(rows.reward), -1).T)
        next_obs, terminated = self._features(rows.next_obs), [rows.terminated] * len(rewards)
        return Batch(*self.encode(rows.obs, rows.action), rewards, next_obs, terminated)

    def sequences(self, rows: Rollout) -> list[Rollout]:
        """Each agent's own part of `rows` [B, ...] as a loss term takes it: B sequences of one step."""
        rows = jax.tree.map(lambda array: array[None], rows.replace(valid=jnp.ones_like(rows.terminated)))
        rewards = jnp.moveaxis(rows.reward.reshape(*rows.valid.shape, -1), -1, 0)
        parts = zip(self.models, *map(self.by_agent, (rows.obs, rows.action, rows.next_obs)), rewards, strict=True)
        return [
            rows.replace(obs=obs, action=action, next_obs=next_obs, reward=reward, sample=model.to_sample(action))
            for model, obs, action, next_obs, reward in parts
        ]

    def _features(self, obs: Any) -> list[Features]:
        return list(map(encoding.encode_observation, self.by_agent(self.spec.observation_space), self.by_agent(obs)))


def encode_action(model: Model, action: Any) -> Array:
    """The env's `action` [B, ...] as a critic takes it, [B, A]."""
    continuous, discrete = encoding.encode_action(model.action_space, action, model.network.output_range)
    return jnp.concatenate([continuous, encoding.one_hot(discrete, model.branches)], axis=-1)


def pick(by_agent: Sequence[Any], agent: Array) -> Any:
    """`by_agent[agent]` for a traced index. The entries are pytrees of equal shapes."""
    return jax.tree.map(lambda *arrays: jax.lax.select_n(agent, *arrays), *by_agent)


def reorder(fields: tuple[Sequence[Any], ...], order: Array | None) -> tuple[Sequence[Any], ...]:
    """Each of `fields`, which has an entry for each agent, with that of agent `order[s]` in slot s."""
    return fields if order is None else tuple([pick(by_agent, agent) for agent in order] for by_agent in fields)
