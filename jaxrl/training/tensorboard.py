"""A run's metrics as TensorBoard event files."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._base import extras
from jaxrl.training.history import History

_MOST_RUNS = 64  # TensorBoard gets at most this many runs of a sweep. Each takes an open file and a thread.


def writer_class() -> Any:
    return extras.require("tensorboard.summary", "tensorboard", "Writing TensorBoard files").Writer


class Events:
    """Writes event files. It starts from scratch, to drop points that a killed run logged after its checkpoint."""

    def __init__(self, path: Path, runs: int | None) -> None:
        for old in path.rglob("events.out.tfevents.*"):
            old.unlink()
        folders = [path] if runs is None else [path / f"run_{k}" for k in range(min(runs, _MOST_RUNS))]
        self._writers, self._rows_written = [writer_class()(str(folder)) for folder in folders], 0

    def write(self, history: History) -> None:
        for index, writer in enumerate(self._writers):
            for row in history.rows[self._rows_written :]:
                values = {name: np.ravel(value)[index] for name, value in row.items()}
                for name in (name for name in values if name != "steps" and np.isfinite(values[name])):
                    writer.add_scalar(name, float(values[name]), int(values["steps"]))
            writer.flush()
        self._rows_written = len(history.rows)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
