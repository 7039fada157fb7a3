"""Small envs of images and of costly resets, and a way to have small rollouts treated as large ones."""

import contextlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import jaxrl
from jaxrl.backend import memory
from jaxrl.experience import rollout

SHAPE = (4, 4, 2)
SPACE = Dict({"frame": Box(0, 255, SHAPE, np.uint8), "time": Box(0, 9, (1,))})


class Static(jaxrl.Env):
    """Every frame is new noise. Episodes end at random in either way, or in both. The time `spoiled` shows as NaN."""

    spoiled: float = -1.0
    observation_space, action_space = SPACE, Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), {"frame": jax.random.bits(key, SHAPE, jnp.uint8), "time": jnp.zeros(1)}

    def step(self, key, time, action):
        frame = jax.random.bits(key, SHAPE, jnp.uint8)
        obs = {"frame": frame, "time": jnp.where(time + 1 == self.spoiled, jnp.nan, time + 1)}
        return time + 1, obs, action * frame[0, 0, 0] / 255, frame[1, 0, 0] < 50, (frame[2, 0, 0] < 70) | (time[0] > 2)


class HostStatic(gymnasium.Env):
    observation_space, action_space = SPACE, Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.time, frame = self.time + 1, self.np_random.integers(0, 256, SHAPE, np.uint8)
        obs = {"frame": frame, "time": np.float32([self.time])}
        return obs, action * (frame[0, 0, 0] / 255), frame[1, 0, 0] < 50, frame[2, 0, 0] < 70 or self.time > 3, {}


class Settling(jaxrl.Env):
    """Its reset runs a long loop. It shows the number that its episode began with, and ends at random."""

    expensive_reset: bool | None = None
    ending: float = 0.3
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, key):
        start = jax.lax.fori_loop(0, 2000, lambda _, x: jnp.minimum(x, 1.0), jax.random.uniform(key, (1,)))
        return start, start

    def step(self, key, start, action):
        return start, start, action * start[0], jax.random.uniform(key) < self.ending, False


@contextlib.contextmanager
def as_large(block_size=40):
    """Any rollout is large, and a block has one frame. Traces do not know these limits, so none is kept."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollout, "_LARGE_BYTES", 0)
        patch.setattr(memory, "block_size", lambda: block_size)
        yield
    jax.clear_caches()
