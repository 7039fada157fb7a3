"""Host envs written in the ways that users write them. It imports nothing of ours, so any release can step them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class Showing(gymnasium.Env):
    """Shows `show(time)`, or else a draw from its space, and pays `pay(action)`. Episodes last `length` steps."""

    def __init__(self, observed=None, acted=None, show=None, pay=None, length=4):
        self.observation_space, self.action_space = observed or Box(-1, 1, (2,)), acted or Discrete(3)
        self.show, self.pay, self.length, self.time = show, pay, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observe(), self.info()

    def step(self, action):
        self.time += 1
        reward = 1.0 if self.pay is None else self.pay(action)
        return self.observe(), reward, False, self.time == self.length, self.info()

    def observe(self):
        return self.observation_space.sample() if self.show is None else self.show(self.time)

    def info(self):
        return {}


class Turns(Showing):
    """Allows only the action `time % 3`, and says so where `convention` has it. It counts what it is refused."""

    def __init__(self, convention):
        self.place, _, self.key = convention.partition(".")
        plain = Box(0, 9, (1,))
        super().__init__(Dict({"observation": plain, self.key: MultiBinary(3)}) if self.place == "obs" else plain)
        if self.place == "env":
            setattr(self, self.key, self.allowed)

    def allowed(self):
        return np.int8(np.arange(3) == self.time % 3)

    def step(self, action):
        is_allowed = self.allowed()[action]
        obs, _, *rest = super().step(action)
        return obs, float(is_allowed), *rest

    def observe(self):
        plain = np.float32([self.time])
        return {"observation": plain, self.key: self.allowed()} if self.place == "obs" else plain

    def info(self):
        return {self.key: self.allowed()} if self.place == "info" else {}


class Everything(Showing):
    """Has each thing that format 1 read in another way: frames first, both kinds of mask, and far action bounds."""

    def __init__(self):
        observed = {"frames": Box(0, 255, (2, 5, 6), np.uint8), "grey": Box(0, 255, (20, 20), np.uint8)}
        observed |= {"action_mask": MultiBinary(3), "count": Box(0, 2**40, (1,), np.int64)}
        super().__init__(Dict(observed), Dict(gear=Discrete(3), heat=Box(15, 30, (1,))))

    def observe(self):
        return super().observe() | {"action_mask": np.int8([0, 1, 0]), "count": np.int64([self.time])}

    def action_masks(self):
        return [False, True, True]


gymnasium.register("Everything-v0", Everything)
gymnasium.register(
    "Counter-v0", lambda: Showing(Box(0, 2**40, (1,), np.int64), Box(-1, 1, (1,)), lambda t: np.int64([t]))
)
