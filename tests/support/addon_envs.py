"""Tasks for the add-ons and the recipes."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxrl

FORBIDDEN = -100.0


class PictureRecall(jaxrl.Env):
    """Hybrid actions, a mask, a picture and a cue to remember, in episodes of three steps.

    The first picture is bright on the left or on the right. On the last step the door of that side pays ½, and the
    dial up to ½ for pointing there, so without memory the expected return is ½. Door 0 is allowed until then only.
    """

    observation_space = spaces.Dict(
        {"picture": spaces.Box(0, 255, (3, 4, 1), np.uint8), "time": spaces.Box(0, 3, (1,))}
    )
    action_space = spaces.Dict({"dial": spaces.Box(-1, 1, (1,)), "door": spaces.Discrete(3)})

    def reset(self, key):
        state = jax.random.rademacher(key, ()), jnp.int32(0)
        return state, _observe(jnp, *state)

    def step(self, key, state, action):
        cue, time = state
        return (cue, time + 1), _observe(jnp, cue, time + 1), _reward(jnp, cue, time, action), time == 2, False

    def action_mask(self, state):
        return _mask(jnp, state[1])


class HostPictureRecall(gymnasium.Env):
    """`PictureRecall` on the host."""

    observation_space, action_space = PictureRecall.observation_space, PictureRecall.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1, 1]), 0
        return _observe(np, self.cue, 0), {"action_mask": _mask(np, 0)}

    def step(self, action):
        reward, self.time = _reward(np, self.cue, self.time, action), self.time + 1
        return _observe(np, self.cue, self.time), reward, self.time == 3, False, {"action_mask": _mask(np, self.time)}


def _observe(xp, cue, time):
    bright = (xp.array([-1, -1, 1, 1]) == cue) & (time == 0)
    picture = xp.broadcast_to(255 * bright[None, :, None], (3, 4, 1))
    return {"picture": picture.astype(np.uint8), "time": xp.array([time], np.float32)}


def _mask(xp, time):
    return xp.array([time != 2, time == 2, time == 2])


def _reward(xp, cue, time, action):
    score = 0.5 * (action["door"] == 1 + (cue > 0)) + 0.5 * (1 - abs(action["dial"][0] - cue) / 2)
    return xp.where(_mask(xp, time)[action["door"]], score * (time == 2), FORBIDDEN)


class Corridor(jaxrl.Env):
    """Five cells. Reaching the last one pays 1 and ends the episode, which takes four steps at best."""

    observation_space = spaces.Discrete(5)
    action_space = spaces.Discrete(2)
    max_episode_steps = 20

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, cell, action):
        cell = jnp.maximum(cell + 2 * action - 1, 0)
        return cell, cell, 1.0 * (cell == 4), cell == 4, False
