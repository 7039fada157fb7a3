"""From the rows of agents that take turns to trajectories, as ML-Agents cuts them, and from those to a `Rollout`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import Observation
from jaxrl.backend.memory import aligned_empty
from jaxrl.distributions import Sample
from jaxrl.envs import EnvSpec
from jaxrl.experience.rollout import Rollout
from jaxrl.experience.unity.player import Row

_SMALL = 1024  # Fields of up to so many numbers are stacked and then placed. Images are too large to copy twice.


@dataclasses.dataclass
class Episode:
    """The totals of one agent's episode. `group_reward` is None unless the agent is in a group."""

    length: int = 0
    reward: float = 0.0
    group_reward: float | None = None

    def add(self, row: Row) -> None:
        self.length, self.reward = self.length + 1, self.reward + row.reward
        if row.group_reward is not None:
            self.group_reward = (self.group_reward or 0.0) + row.group_reward


class Trajectory(NamedTuple):
    """Consecutive rows of one agent. If its episode ends with them, `episode` has the totals of the whole of it."""

    rows: list[Row]
    episode: Episode | None


class Cutter:
    """Holds each agent's rows back until there are `horizon` of them, or its episode ends."""

    def __init__(self, horizon: int) -> None:
        self._horizon = horizon
        self._open: dict[int, tuple[list[Row], Episode]] = {}

    def cut(self, rows: Iterable[Row], is_reset: bool = False) -> list[Trajectory]:
        """The trajectories that the `rows` of one step complete. A reset of the game drops the unfinished ones."""
        if is_reset:
            self._open.clear()
        completed = []
        for row in rows:
            held, episode = self._open.get(row.agent) or self._open.setdefault(row.agent, ([], Episode()))
            held.append(row)
            episode.add(row)
            if row.ended:
                completed.append(Trajectory(held, episode))
                del self._open[row.agent]
            elif len(held) >= self._horizon:
                completed.append(Trajectory(held, None))
                self._open[row.agent] = [], episode
        return completed


def append(column: list[Row | None], rows: list[Row], sequence_length: int) -> None:
    """Put a trajectory's `rows` at the end of `column`, which a policy with memory reads in sequences.

    Within a sequence, memory runs on from row to row until an episode ends. Where that would carry it from one
    trajectory into another, filler (None) takes up the rest of the sequence.
    """
    if column and not (rows[0].is_first and (column[-1] is None or column[-1].ended)):
        column += [None] * (-len(column) % sequence_length)
    column += rows


def as_rollout(spec: EnvSpec, columns: Sequence[Sequence[Row | None]], length: int) -> Rollout:
    """The B `columns` as a rollout [length, B, ...] of NumPy arrays. None is filler, as is all after a column's end."""
    valid = np.zeros((len(columns), length), bool)
    for flags, column in zip(valid, columns, strict=True):
        flags[: len(column)] = [row is not None for row in column]
    rows, (envs, times) = [row for column in columns for row in column if row is not None], np.nonzero(valid)

    def gathered(field: Callable[[Row], Any], dtype: type = np.float32) -> Any:
        """[length, B, ...], or None for a field that the rows do not have."""
        if (first := field(rows[0])) is None:
            return None
        array = aligned_empty((length, len(columns), *np.shape(first)), np.dtype(dtype))
        array[~valid.T] = 0
        if np.size(first) > _SMALL:
            for time, env, row in zip(times, envs, rows, strict=True):
                array[time, env] = field(row)
        else:
            array[times, envs] = np.array(list(map(field, rows)))
        return array

    def observations(field: Callable[[Row], tuple[np.ndarray, ...]]) -> Observation:
        def sensor(index: int) -> np.ndarray:
            return gathered(lambda row: field(row)[index])

        return spaces.join(spec.observation_space, map(sensor, range(len(rows[0].next_obs))))

    continuous, discrete = gathered(lambda x: x.decision.continuous), gathered(lambda x: x.decision.discrete, np.int32)
    raw, mask = gathered(lambda row: row.decision.sample), gathered(lambda row: row.decision.mask, bool)
    sample: Any = None if raw is None else Sample(raw, discrete)
    everything = None if mask is None else np.ones(mask.shape[2:], bool)  # An ending comes without a mask.
    return Rollout(
        obs=observations(lambda row: row.decision.obs),
        action=spaces.join(spec.action_space, [part for part in (continuous, discrete) if part.shape[-1]]),
        reward=gathered(lambda row: row.reward + (row.group_reward or 0.0)),
        next_obs=observations(lambda row: row.next_obs),
        terminated=gathered(lambda row: row.terminated, bool),
        truncated=gathered(lambda row: row.truncated, bool),
        sample=sample,
        mask=mask,
        next_mask=gathered(lambda row: everything if row.next_mask is None else row.next_mask, bool),
        valid=gathered(lambda _: True, bool),
        memory=gathered(lambda row: row.decision.memory),
        critic_memory=gathered(lambda row: row.decision.critic_memory),
        log_prob=gathered(lambda row: row.decision.log_prob),
    )
