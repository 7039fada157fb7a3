"""Tasks with known answers, and small agents for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxrl
from jaxrl import maddpg

NAMES = ("c", "a", "b")  # JAX sorts the keys of a dict, so a mix-up shows.
SMALL = {"network": jaxrl.Network(hidden=(8,)), "buffer_size": 64, "batch_size": 8}
step = jax.jit(jaxrl.step)


class Clock(jaxrl.Env):
    """Every agent sees the time and gets `reward`, whatever it does."""

    reward: float = -1.0
    discrete: bool = False
    count: int = 3
    max_episode_steps: int = 25

    @property
    def agents(self):
        return NAMES[: self.count]

    @property
    def observation_space(self):
        return spaces.Dict([(name, spaces.Box(0, 25, (1,))) for name in self.agents])

    @property
    def action_space(self):
        space = spaces.Discrete(3) if self.discrete else spaces.Box(-1, 1, (1,))
        return spaces.Dict([(name, space) for name in self.agents])

    def reset(self, key):
        return jnp.zeros(1), dict.fromkeys(self.agents, jnp.zeros(1))

    def step(self, key, time, action):
        return time + 1, dict.fromkeys(self.agents, time + 1), dict.fromkeys(self.agents, self.reward), False, False


class Aim(jaxrl.Env):
    """One state. The reward is 1 at the action `best`, and falls with the square of the distance."""

    best: float = 0.5
    steepness: float = 1.0
    ends: float = 1.0
    bound: int | None = 2
    max_episode_steps: int = 5
    observation_space = spaces.Box(0, 1, (1,))

    @property
    def action_space(self):
        return spaces.Box(-(self.bound or np.inf), self.bound or np.inf, (1,))

    def reset(self, key):
        return (), jnp.ones(1)

    def step(self, key, state, action):
        return (), jnp.ones(1), 1 - self.steepness * (action[0] - self.best) ** 2, self.ends > 0, False


def on_clock(builder=maddpg.standard, env=None, **settings):
    """An agent whose every update runs one round, and whose episodes take five updates."""
    sizes = {"num_envs": 2, "rollout_length": 5, "update_period": 10, "target_period": 2}
    return builder(env or Clock(), **SMALL | sizes | settings)


@functools.cache
def started(builder=maddpg.standard):
    agent = on_clock(builder)
    return agent, jaxrl.init(agent, jax.random.key(0))


def advance(agent, state, updates, step=step):
    """The state and the metrics after that many updates."""
    for _ in range(updates):
        state, metrics = step(agent, state)
    return jax.device_get((state, metrics))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def zeros(shapes):
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def filled(shapes, seed=0):
    """Random NumPy arrays in place of a pytree's shapes, which spares compiling an initialiser."""
    draw = np.random.default_rng(seed).uniform
    return jax.tree.map(lambda leaf: draw(-1, 1, leaf.shape).astype(leaf.dtype), shapes)


def policy_of(agent, seed=0):
    """A policy for the agent's env, with random weights."""
    shapes = jax.eval_shape(agent.first_policies, jax.random.key(0))
    policies = tuple(own.replace(value_scale=1.0) for own in filled(shapes, seed))
    return jaxrl.MultiAgentPolicy(agent.env_spec.team.names, policies) if agent.env_spec.agents else policies[0]
