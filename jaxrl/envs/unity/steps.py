"""What a running game says at each step, for all its builds together."""

from typing import NamedTuple

import numpy as np

from jaxrl.spaces import Space


class Behavior(NamedTuple):
    """The agents that share a `name`, whatever their team. Continuous actions lie within [−1, 1]."""

    name: str
    observation_space: Space
    action_space: Space


class Reports(NamedTuple):
    """What n agents of one behaviour report.

    Attributes:
        agents: a number for each, which no agent of another build has. It lasts across episodes.
        obs: float32 [n, ...] for each leaf of the observation space.
        reward: [n], each agent's own, summed since its last report.
        group_reward: [n], likewise.
        grouped: [n], whether the agent belongs to a group.
        interrupted: [n], whether a step limit has ended the episode.
        mask: [n, N], true for the allowed choices. None without discrete actions.
    """

    agents: list[int]
    obs: list[np.ndarray]
    reward: np.ndarray
    group_reward: np.ndarray
    grouped: np.ndarray
    interrupted: np.ndarray
    mask: np.ndarray | None


class Actions(NamedTuple):
    """For n decisions, in their order: `continuous` [n, C] and `discrete` [n, K]. Either size may be 0."""

    continuous: np.ndarray
    discrete: np.ndarray


class Stat(NamedTuple):
    """A number from the game's `StatsRecorder`. `aggregation` is "mean", "latest", "sum" or "histogram"."""

    tag: str
    value: float
    aggregation: str


class Step(NamedTuple):
    """One step of every build. A behaviour is listed only where it has reports.

    Attributes:
        endings: the agents whose episodes have ended. They come first, since one agent may be in both.
        decisions: the agents that wait for an action.
        is_reset: whether the game was reset or restarted, which drops the episodes under way without endings.
    """

    endings: dict[str, Reports]
    decisions: dict[str, Reports]
    stats: list[Stat]
    is_reset: bool = False


class Sampler(NamedTuple):
    """How Unity draws an environment parameter.

    Attributes:
        kind: "constant", "uniform", "gaussian" or "multirangeuniform".
        values: the value; the least and the most; the mean and the deviation; or the ends of each interval in turn.
    """

    kind: str
    values: tuple[float, ...]
    seed: int = 0
