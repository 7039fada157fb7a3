"""Host envs that behave as real simulators do at their worst. Other processes import this module, so it has no JAX."""

import ctypes
import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Steady(gymnasium.Env):
    """It has CartPole's spaces, and pays `reward` at each of the `length` steps of an episode."""

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Discrete(2)

    def __init__(self, length=5, reward=1.0):
        self.length, self.reward = length, reward

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(4, self.time % 7, np.float32), self.reward, self.time == self.length, False, {}


def licensed(seats, shares_its_world=False):
    """A class of `Steady` envs of which only `seats` can be open, or whose instances all drive one world."""

    class Licensed(Steady):
        now_open, most_open, world = 0, 0, {}

        def __init__(self, **options):
            if Licensed.now_open >= seats:
                raise ConnectionError("No licence is left.")
            Licensed.now_open += 1
            Licensed.most_open = max(Licensed.most_open, Licensed.now_open)
            if shares_its_world:
                self.__dict__ = Licensed.world
            super().__init__(**options)

        def close(self):
            Licensed.now_open -= 1

    return Licensed


class Hanging(Steady):
    """From its step number `at` on, it hangs in the method `where`. It leaves its process's id in the file `hung`."""

    def __init__(self, where, at, hung, how="in Python"):
        super().__init__()
        self.where, self.left, self.hung, self.how = where, at, hung, how

    def reset(self, *, seed=None, options=None):
        self.hang("reset")
        return super().reset()

    def step(self, action):
        self.left -= 1
        self.hang("step")
        return super().step(action)

    def close(self):
        self.hang("close")

    def hang(self, method):
        if method not in self.where or self.left > 0:
            return
        with Path(self.hung).open("a") as file:
            print(os.getpid(), file=file)
        if self.how == "in C":
            lock, library = ctypes.create_string_buffer(128), ctypes.CDLL(None)
            library.pthread_mutex_init(lock, None)
            library.pthread_mutex_lock(lock)
            library.pthread_mutex_lock(lock)  # No signal ends this wait.
        time.sleep(10**6)


def chosen():
    """What `simulated` has put here."""
    return Steady()


def simulated(monkeypatch, make):
    """An id for the envs that `make` returns. It is always the same, so that all tests share one compiled update."""
    monkeypatch.setattr(sys.modules[__name__], "chosen", make)
    return "Simulator-v0"


gymnasium.register("Simulator-v0", lambda: chosen())
gymnasium.register("Steady-v0", Steady)
gymnasium.register("Hanging-v0", Hanging)
