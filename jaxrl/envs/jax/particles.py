"""The particle tasks of Lowe et al. 2017 (arXiv 1706.02275), with the observations, actions and rewards of `mpe2`."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from jaxrl._base import AnyArray, records
from jaxrl._base.settings import count, number
from jaxrl.backend.stacking import unstack
from jaxrl.envs.protocol import Env, StepResult

_DT, _DAMPING, _STIFFNESS, _MARGIN = 0.1, 0.25, 100.0, 1e-3
_MOST_OF_A_KIND = 64
_MOVES = 5  # Stay, left, right, down, up.


class World(NamedTuple):
    """The `position` and `velocity` [N, 2] of the agents that move, the `landmarks` [L, 2], and which is the `goal`."""

    position: Array
    velocity: Array
    landmarks: Array
    goal: Array


class _Particles(Env):
    """Discs that push themselves about a plane. A continuous action has a strength in [0, 1] for each choice."""

    max_episode_steps: int = 25
    continuous_actions: bool = False

    def _sizes(self) -> dict[str, tuple[int, int]]:
        """The size of each agent's observation and its number of choices, by name."""
        raise NotImplementedError

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(self._sizes())

    @property
    def observation_space(self) -> spaces.Dict:
        return spaces.Dict([(name, spaces.Box(-np.inf, np.inf, (size,))) for name, (size, _) in self._sizes().items()])

    @property
    def action_space(self) -> spaces.Dict:
        def space(size: int) -> spaces.Space:
            return spaces.Box(0, 1, (size,)) if self.continuous_actions else spaces.Discrete(size)

        return spaces.Dict([(name, space(size)) for name, (_, size) in self._sizes().items()])

    def _strengths(self, action: Array, size: int) -> Array:
        return jnp.clip(action, 0, 1) if self.continuous_actions else jax.nn.one_hot(action, size, dtype=jnp.float32)

    def _thrust(self, action: dict[str, Array], names: tuple[str, ...]) -> Array:
        """[N, 2], each axis in [−1, 1]."""
        strengths = self._strengths(jnp.stack([action[name] for name in names]), _MOVES)
        return strengths[:, 2::2] - strengths[:, 1::2]

    def _by_name(self, rows: Iterable[Array]) -> dict[str, Array]:
        return dict(zip(self.agents, rows, strict=True))


def _scatter(key: Array, movers: int, landmarks: int, reach: float = 1.0) -> World:
    """Agents at rest in [−1, 1]², and landmarks within `reach`."""
    draws = jax.random.uniform(key, (movers + landmarks + 1, 2), jnp.float32, -1, 1)
    goal = jnp.clip((draws[-1, 0] + 1) / 2 * landmarks, 0, max(landmarks - 1, 0)).astype(jnp.int32)
    return World(draws[:movers], jnp.zeros((movers, 2), jnp.float32), reach * draws[movers:-1], goal)


def _offsets(origins: Array, others: Array) -> Array:
    """[N, M, 2], from each of `origins` [N, 2] to each of `others` [M, 2]."""
    return others[None] - origins[:, None]


def _distances(origins: Array, others: Array) -> Array:
    return jnp.linalg.norm(_offsets(origins, others), axis=-1)


def _contact(position: Array, others: Array, touching: AnyArray | float) -> Array:
    """The force [N, 2] with which `others` [M, 2] repel discs that come nearer than `touching` [N, M]."""
    distance = _distances(position, others)
    depth = jax.nn.softplus((touching - distance) / _MARGIN) * _MARGIN
    # A disc is no distance from itself, and its zero offset gives no force.
    return -_STIFFNESS * (_offsets(position, others) * (depth / jnp.maximum(distance, 1e-12))[..., None]).sum(1)


def _move(world: World, force: Array) -> World:
    """The position moves by the velocity from before the `force` [N, 2]."""
    velocity = world.velocity * (1 - _DAMPING) + force * _DT
    return world._replace(position=world.position + world.velocity * _DT, velocity=velocity)


def _others(count: int) -> np.ndarray:
    """[N, N − 1], for each of N agents the indices of the rest."""
    return np.array([[k for k in range(count) if k != own] for own in range(count)], np.int32)


def _surroundings(world: World) -> Array:
    """[N, 2·(1 + L + N)]: each agent's velocity and position, and the offsets of the landmarks and the other agents."""
    count = len(world.position)
    parts = [_offsets(world.position, world.landmarks), world.position[_others(count)] - world.position[:, None]]
    return jnp.concatenate([world.velocity, world.position, *(part.reshape(count, -1) for part in parts)], axis=1)


@records.register("simple_spread")
class SimpleSpread(_Particles):
    """`num_agents` agents must cover as many landmarks without bumping into each other.

    An agent gets −1 for each one that it touches, weighted by `local_ratio`. The rest of its reward is minus the sum,
    over the landmarks, of the distance to the nearest agent.
    """

    num_agents: int = count(3, "the number of agents, and of landmarks.", limit=_MOST_OF_A_KIND)
    local_ratio: float = number(0.5, "the weight of an agent's own collisions in its reward.", high=1)

    def _sizes(self) -> dict[str, tuple[int, int]]:
        return {f"agent_{k}": (6 * self.num_agents, _MOVES) for k in range(self.num_agents)}

    def reset(self, key: Array) -> tuple[World, dict[str, Array]]:
        world = _scatter(key, self.num_agents, self.num_agents)
        return world, self._observe(world)

    def step(self, key: Array, state: World, action: dict[str, Array]) -> StepResult:
        touching = 0.3
        world = _move(state, 5 * self._thrust(action, self.agents) + _contact(state.position, state.position, touching))
        bumps = (_distances(world.position, world.position) < touching).sum(1) - 1
        uncovered = _distances(world.landmarks, world.position).min(1).sum()
        reward = -self.local_ratio * bumps - (1 - self.local_ratio) * uncovered
        return world, self._observe(world), self._by_name(reward), False, False

    def _observe(self, world: World) -> dict[str, Array]:
        # The zeros are the others' messages: these agents are silent.
        return self._by_name(unstack(jnp.pad(_surroundings(world), [(0, 0), (0, 2 * (self.num_agents - 1))])))


@records.register("simple_speaker_listener")
class SimpleSpeakerListener(_Particles):
    """A speaker sees which of three landmarks is the goal, and must tell a listener, who moves there.

    Both get minus the squared distance between the listener and the goal.
    """

    def _sizes(self) -> dict[str, tuple[int, int]]:
        return {"speaker_0": (3, 3), "listener_0": (11, _MOVES)}

    def reset(self, key: Array) -> tuple[World, dict[str, Array]]:
        world = _scatter(key, 1, 3)
        return world, self._observe(world, jnp.zeros(3, jnp.float32))

    def step(self, key: Array, state: World, action: dict[str, Array]) -> StepResult:
        world = _move(state, 5 * self._thrust(action, ("listener_0",)))
        reward = -((world.position[0] - world.landmarks[world.goal]) ** 2).sum()
        obs = self._observe(world, self._strengths(action["speaker_0"], 3))
        return world, obs, self._by_name([reward, reward]), False, False

    def _observe(self, world: World, message: Array) -> dict[str, Array]:
        colour = 0.15 + 0.5 * jax.nn.one_hot(world.goal, 3, dtype=jnp.float32)
        heard = jnp.concatenate([world.velocity[0], _offsets(world.position, world.landmarks).ravel(), message])
        return self._by_name([colour, heard])


@records.register("simple_tag")
class SimpleTag(_Particles):
    """`num_adversaries` chase `num_good` faster agents around `num_obstacles`.

    Each touch pays every adversary 10 and costs the agent that was caught 10. Agents also pay for leaving the arena.
    """

    num_good: int = count(1, "the number of prey.", limit=_MOST_OF_A_KIND)
    num_adversaries: int = count(3, "the number of predators.", limit=_MOST_OF_A_KIND)
    num_obstacles: int = count(2, "the number of landmarks that block the way.", minimum=0, limit=_MOST_OF_A_KIND)

    def _sizes(self) -> dict[str, tuple[int, int]]:
        good, adversaries = self.num_good, self.num_adversaries
        size = 2 * (1 + self.num_obstacles + adversaries + 2 * good)
        chasers = {f"adversary_{k}": (size, _MOVES) for k in range(adversaries)}
        return chasers | {f"agent_{k}": (size - 2, _MOVES) for k in range(good)}

    def reset(self, key: Array) -> tuple[World, dict[str, Array]]:
        world = _scatter(key, len(self.agents), self.num_obstacles, reach=0.9)
        return world, self._observe(world)

    def step(self, key: Array, state: World, action: dict[str, Array]) -> StepResult:
        radius, power, top_speed = self._by_kind(0.075, 0.05), self._by_kind(3, 4), self._by_kind(1, 1.3)
        force = power * self._thrust(action, self.agents) + _contact(state.position, state.position, radius + radius.T)
        world = _move(state, force + _contact(state.position, state.landmarks, radius + 0.2))
        speed = jnp.linalg.norm(world.velocity, axis=-1, keepdims=True)
        world = world._replace(velocity=world.velocity * top_speed / jnp.maximum(speed, top_speed))

        chasers, prey = jnp.split(world.position, [self.num_adversaries])
        caught = 10.0 * (_distances(prey, chasers) < 0.125).sum(1)
        out = abs(prey)
        fine = jnp.where(out < 1, 10 * jnp.maximum(out - 0.9, 0), jnp.minimum(jnp.exp(2 * out - 2), 10)).sum(1)
        rewards = [*[caught.sum()] * self.num_adversaries, *(-caught - fine)]
        return world, self._observe(world), self._by_name(rewards), False, False

    def _by_kind(self, adversary: float, good: float) -> np.ndarray:
        """[N, 1], the value for each agent's kind."""
        return np.array([[adversary]] * self.num_adversaries + [[good]] * self.num_good, np.float32)

    def _observe(self, world: World) -> dict[str, Array]:
        chasers, prey = jnp.split(_surroundings(world), [self.num_adversaries])
        velocities = world.velocity[self.num_adversaries :]
        chasers = jnp.hstack([chasers, jnp.tile(velocities.reshape(1, -1), (len(chasers), 1))])
        prey = jnp.hstack([prey, velocities[_others(len(prey))].reshape(len(prey), -1)])
        return self._by_name([*unstack(chasers), *unstack(prey)])
