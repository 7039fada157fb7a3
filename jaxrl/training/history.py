"""Metrics: summed on the device between log points, and kept on the host with one row for each."""

import csv
import io
from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxrl.experience import Rollout
from jaxrl.experience.episodes import ENV_METRICS, env_metrics

_COUNTS = ("episodes", "empty_masks")
_FIRST = ("steps", "episode_return", "episode_length", "episodes", "steps_per_second", "seconds")


def _is_per_episode(name: str) -> bool:
    return name.partition("/")[0] in ("episode_return", "episode_length", ENV_METRICS)


class Tally(struct.PyTreeNode):
    """The metrics of the updates since the last log point, in the order of their sorted names.

    Attributes:
        sums: [..., K]; those that describe episodes are weighted by how many ended.
        latest: [..., K], from the last update.
        updates: [...], how many are summed.
    """

    sums: Array
    latest: Array
    updates: Array

    @classmethod
    def empty(cls, width: int, batch: tuple[int, ...] = ()) -> "Tally":
        sums, latest = np.zeros((2, *batch, width), np.float32)
        return cls(sums, latest, np.zeros(batch, np.int32))  # type: ignore[arg-type]

    @classmethod
    def continued(cls, tally: "Tally | None", width: int, batch: tuple[int, ...] = ()) -> "Tally":
        """A resumed run's `tally`, or an empty one if the user's env or add-on now has other metrics."""
        return tally if tally is not None and tally.sums.shape[-1] == width else cls.empty(width, batch)

    def add(self, metrics: Mapping[str, Array]) -> "Tally":
        names, ended = sorted(metrics), metrics["episodes"]
        latest = jnp.stack([metrics[name] for name in names])
        per_episode = np.array([_is_per_episode(name) for name in names])
        weighted = jnp.where(per_episode, jnp.where(ended > 0, latest * ended, 0.0), latest)
        return Tally(self.sums + weighted, latest, self.updates + 1)

    def summary(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Totals of counts and means of the rest. Episode metrics keep their last value while no episode ends."""
        columns = {name: (np.asarray(self.sums[..., k]), self.latest[..., k]) for k, name in enumerate(sorted(names))}
        ended, row = columns["episodes"][0], {}
        for name, (total, latest) in columns.items():
            if _is_per_episode(name):
                row[name] = np.where(ended > 0, total / np.maximum(ended, 1), latest)
            else:
                row[name] = total if name in _COUNTS else total / np.maximum(self.updates, 1).astype(np.float32)
        return row


class HostTally:
    """A host env's own metrics since the last log point. Their names are known only once an episode has given them."""

    def __init__(self) -> None:
        self._totals: dict[str, np.ndarray] = {}

    def add(self, rollout: Rollout) -> None:
        for name, total_and_count in env_metrics(rollout).items():
            self._totals[name] = self._totals.get(name, 0.0) + np.array(total_and_count, np.float64)

    def summary(self) -> dict[str, np.ndarray]:
        """The mean of each metric that has ever been given, or NaN."""
        return {name: np.array(x[0] / x[1] if x[1] else np.nan, np.float32) for name, x in self._totals.items()}

    def clear(self) -> None:
        self._totals = dict.fromkeys(self._totals, np.zeros(2))


class History:
    """One row for each log point. A row maps a name to a scalar, or in a sweep to [runs]."""

    def __init__(self, columns: Mapping[str, np.ndarray] | None = None) -> None:
        columns = columns or {}
        self.rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def columns(self) -> dict[str, np.ndarray]:
        """Each metric as [points] or [points, runs]."""
        if not self.rows:
            return {"steps": np.zeros(0, np.int64), "episode_return": np.zeros(0, np.float32)}
        return {name: np.array([_cell(row, name) for row in self.rows]) for name in self.names()}

    def of_run(self, index: int) -> "History":
        """The history of one run of a sweep."""
        history = History()
        history.rows = [{name: values[index] for name, values in row.items()} for row in self.rows]
        return history

    def to_csv(self, start: int = 0) -> str:
        """The rows from `start` on, below a header if that is 0. A sweep has a line for each run, numbered in `run`."""
        text, names = io.StringIO(), self.names()
        writer = csv.writer(text, lineterminator="\n")
        is_sweep = bool(self.rows) and np.ndim(self.rows[0]["steps"]) > 0
        if start == 0:
            writer.writerow(map(_as_text, ["run", *names] if is_sweep else names))
        for row in self.rows[start:]:
            cells = [np.atleast_1d(_cell(row, name)).astype(str) for name in names]
            for run, line in enumerate(zip(*cells, strict=True)):
                writer.writerow([run, *line] if is_sweep else line)
        return text.getvalue()

    def names(self) -> list[str]:
        """The metrics' names. The first row has those from before any resume, and the last has any added since."""
        names = {*self.rows[0], *self.rows[-1]} if self.rows else set(_FIRST[:2])
        return [name for name in _FIRST if name in names] + sorted(names - set(_FIRST))


def _as_text(name: str) -> str:
    """`name`, so that a spreadsheet does not run it as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name


def _cell(row: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    return row[name] if name in row else np.full(np.shape(row["steps"]), np.nan, np.float32)
