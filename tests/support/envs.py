"""Envs whose every transition is known beforehand, in JAX and on the host. Worker processes import this module."""

import os
import signal

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

SPACES = {
    "vector": Box(np.float32([0, -5]), np.float32([1, 5])),
    "scalar": Box(-1, 1, ()),
    "matrix64": Box(0.1, 0.3, (2, 3), np.float64),
    "half": Box(-0.1, 0.1, (2,), np.float16),
    "unbounded": Box(-np.inf, np.inf, (2,)),
    "one_bound": Box(np.float32([3, -np.inf]), np.float32([np.inf, -3])),
    "fixed": Box(2, 2, (1,)),
    "whole": Box(-3, 7, (2,), np.int64),
    "pixels": Box(0, 255, (3, 4, 1), np.uint8),
    "flags": Box(0, 1, (2,), np.bool_),
    "choice": Discrete(3, start=-1),
    "choices": MultiDiscrete([[2, 3], [4, 1]], start=[[5, -3], [0, 9]]),
    "small_choices": MultiDiscrete([200, 2], np.uint8),
    "bits": MultiBinary(3),
    "bit_grid": MultiBinary((2, 2)),
    "named": Dict([("z", Discrete(2, start=4)), ("a", Box(-2, 2, (1,)))]),
    "ordered": Tuple([Box(1, 2, (2,)), Tuple([Discrete(3), MultiBinary(2)])]),
}
EVERYTHING = Dict(list(SPACES.items()))


class Echo(gymnasium.Env):
    """Shows the action that it was given, which must lie in its space. Episodes last three steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return first_of(self.observation_space), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.time += 1
        return action, 0.0, False, self.time == 3, {}


def first_of(space):
    space.seed(0)
    return space.sample()


class Clock(gymnasium.Env):
    """Shows the step count, in an array that it reuses, and allows only the action `count % 3`."""

    observation_space = Box(0, 100, (1,))
    action_space = Discrete(3)

    def __init__(self, rewards=(1, 1, 1), terminates=False, truncates=True, masked=True):
        self.rewards, self.terminates, self.truncates, self.masked = rewards, terminates, truncates, masked
        self.obs = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.obs[0] = 0
        return self.obs, self.info()

    def step(self, action):
        time = int(self.obs[0])
        assert not self.masked or action == time % 3, f"action {action} is forbidden at step {time}"
        self.obs[0] += 1
        last = time + 1 == len(self.rewards)
        obs = self.obs.copy() if last else self.obs  # Gymnasium's same-step reset keeps this one without a copy.
        return obs, self.rewards[time], last and self.terminates, last and self.truncates, self.info()

    def info(self):
        return {"action_mask": np.int8(np.arange(3) == self.obs[0] % 3)} if self.masked else {}


class Fragile(Clock):
    """Calls `fail` in its step number `at`. It leaves a file in `folder` when it is closed."""

    def __init__(self, at=None, fail=None, folder=None):
        super().__init__(masked=False)
        self.left, self.fail, self.folder = at, fail, folder

    def step(self, action):
        print("An env may print.")
        if self.left is not None:
            self.left -= 1
            if not self.left:
                self.fail()
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, reward, terminated, truncated, {"cannot be sent": (line for line in ())}

    def close(self):
        if self.folder is not None:
            (self.folder / f"closed {os.getpid()} {id(self)}").touch()


def fragile_if_asked():
    """The failure comes from a variable, so that one compiled agent serves for all kinds and for the resume."""
    failures = {"raise": lambda: int("x"), "exit": lambda: os._exit(3), "kill": lambda: signal.raise_signal(9)}
    return Fragile(7, failures[os.environ["FAILURE"]]) if "FAILURE" in os.environ else Fragile()


gymnasium.register("Clock-v0", Clock)
