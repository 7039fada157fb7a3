"""The tasks of the learning benchmark, and the returns that other PPO implementations have published for them."""

from typing import NamedTuple


class Task(NamedTuple):
    """Seeds 0 to `seeds` − 1 are each scored over `episodes`. `published` maps a source to its return."""

    seeds: int
    episodes: int
    published: dict[str, float]


TASKS = {
    "CartPole-v1": Task(5, 100, {"CleanRL": 490, "SB3 zoo": 500}),
    "Acrobot-v1": Task(5, 100, {"CleanRL": -86, "SB3 zoo": -74}),
    "MountainCar-v0": Task(5, 100, {"CleanRL": -200, "SB3 zoo": -110}),
    "MountainCarContinuous-v0": Task(5, 100, {}),
    "Pendulum-v1": Task(5, 100, {"SB3 zoo": -172}),
    "LunarLander-v3": Task(3, 100, {"SB3 zoo": 242}),
    "HalfCheetah-v5": Task(3, 20, {"CleanRL": 1443, "SB3 zoo": 5819}),
    "Hopper-v5": Task(3, 20, {"CleanRL": 2383, "SB3 zoo": 2410}),
    "Walker2d-v5": Task(3, 20, {"CleanRL": 2288, "SB3 zoo": 3479}),
    "gymnax:Breakout-MinAtar": Task(5, 100, {"gymnax": 28}),
    "playground:CartpoleBalance": Task(3, 100, {}),
}
