"""Teams whose agents come and go, and one agent dressed as a team."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import jaxrl


class Solo(jaxrl.Env):
    """A single-agent env as a team of one."""

    inner: jaxrl.Env
    agents = ("only",)

    @property
    def observation_space(self):
        return spaces.Dict({"only": self.inner.observation_space})

    @property
    def action_space(self):
        return spaces.Dict({"only": self.inner.action_space})

    @property
    def max_episode_steps(self):
        return self.inner.max_episode_steps

    def reset(self, key):
        state, obs = self.inner.reset(key)
        return state, {"only": obs}

    def step(self, key, state, action):
        state, obs, reward, *flags = self.inner.step(key, state, action["only"])
        return state, {"only": obs}, {"only": reward}, *flags


class Shifts(jaxrl.Env):
    """In an episode of 10 steps, "b" acts from the time `joins` until `leaves`, and is `padding` otherwise.

    Agent k sees the time plus 100·k, and earns 1 plus its action. Its choice 2 is forbidden at odd times.
    """

    joins: float = 0.0
    leaves: float = 3.0
    padding: float = 0.0
    agents = ("b", "a")  # JAX sorts the keys of a dict, so a mix-up shows.
    observation_space = spaces.Dict([(name, spaces.Box(-np.inf, np.inf, (1,))) for name in agents])
    action_space = spaces.Dict([(name, spaces.Discrete(3)) for name in agents])
    max_episode_steps = 10

    def reset(self, key):
        return jnp.zeros(()), self._observe(jnp.zeros(()))

    def step(self, key, time, action):
        reward = {"b": jnp.where(self.agents_present(time)[0], 1.0 + action["b"], self.padding), "a": 1.0 + action["a"]}
        return time + 1, self._observe(time + 1), reward, False, False

    def agents_present(self, time):
        return jnp.array([(self.joins <= time) & (time < self.leaves), True])

    def action_mask(self, time):
        return jnp.array([True, True, time % 2 == 0, True, True, True])

    def _observe(self, time):
        return {"b": jnp.where(self.agents_present(time)[0], time, self.padding)[None], "a": time[None] + 100}


class Secret(jaxrl.Env):
    """One step. "seer" sees a coin and "blind" does not. Both earn the coin's value, whatever they do."""

    as_image: bool = False
    agents = ("blind", "seer")
    action_space = spaces.Dict([(name, spaces.Discrete(2)) for name in agents])

    @property
    def observation_space(self):
        space = spaces.Box(0, 255, (3, 3, 1), np.uint8) if self.as_image else spaces.Box(0, 1, (1,))
        return spaces.Dict([(name, space) for name in self.agents])

    def reset(self, key):
        coin = jax.random.bernoulli(key).astype(jnp.float32)
        seen = jnp.full((3, 3, 1), 255 * coin) if self.as_image else coin[None]
        return coin, {"blind": 0 * seen, "seer": seen}

    def step(self, key, coin, action):
        return coin, self.reset(key)[1], dict.fromkeys(self.agents, coin), True, False


class Minefield(ParallelEnv):
    """Each walker sees which of three steps is safe. That earns 1, a mine ends its walk, and the third is masked.

    As PettingZoo asks, a walker that has left is in no later dict. "walker_2" joins after two steps, and all stop at 6.
    """

    metadata = {"name": "minefield"}
    possible_agents = ["walker_0", "walker_1", "walker_2"]
    _observed, _acted = spaces.Discrete(3, start=1), spaces.Discrete(3)

    def observation_space(self, agent):
        return self._observed

    def action_space(self, agent):
        return self._acted

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.time, self.agents = 0, self.possible_agents[:2]
        return self._draw(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents) and all(actions[name] != (self.safe[name] + 1) % 3 for name in actions)
        self.time += 1
        rewards = {name: float(action == self.safe[name]) for name, action in actions.items()}
        terminated = {name: not reward for name, reward in rewards.items()}
        if self.time == 2:
            rewards["walker_2"], terminated["walker_2"] = 0.0, False
        truncated = dict.fromkeys(rewards, self.time == 6)
        self.agents = [name for name in rewards if not terminated[name] and not truncated[name]]
        obs, infos = self._draw(rewards)
        return obs, rewards, terminated, truncated, infos

    def _draw(self, names):
        self.safe = {name: int(self.rng.integers(3)) for name in names}
        masks = {name: np.int8(np.arange(3) != (safe + 1) % 3) for name, safe in self.safe.items()}
        return {name: safe + 1 for name, safe in self.safe.items()}, {x: {"action_mask": masks[x]} for x in names}
