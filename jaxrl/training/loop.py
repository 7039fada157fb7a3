"""The loop around compiled chunks: log points, checkpoints, faults and signals."""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl import checks
from jaxrl.errors import NonFiniteError, UsageError
from jaxrl.training import devices, planning, signals
from jaxrl.training.engines import Engine, Reading
from jaxrl.training.folder import Folder
from jaxrl.training.progress import Progress
from jaxrl.training.snapshot import Snapshot

_LOG_POINTS = 100
_CHUNK_SECONDS = 0.5
_MOST_SAVING_SHARE = 0.01
_MOST_BYTES_KEPT = 16 * 2**20


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `train` that change what is shown and stored, but never what is learned."""

    progress: bool
    log_every: int | None
    checkpoint_seconds: float | None
    callback: Callable[[dict[str, Any]], Any] | None

    def __post_init__(self) -> None:
        if self.log_every is not None:
            checks.count("log_every", self.log_every)
        if self.checkpoint_seconds is not None:
            checks.number("checkpoint_seconds", self.checkpoint_seconds)
        if self.callback is not None and not callable(self.callback):
            raise UsageError(f"callback={self.callback!r} must be a function of a dict of metrics.")


class Loop:
    """Takes a snapshot to its goal. Chunks are sized by the clock, which has no effect on any result."""

    def __init__(self, snapshot: Snapshot, folder: Folder | None, options: Options) -> None:
        self._snapshot, self._folder, self._options = snapshot, folder, options
        self._goal, self._per_update = snapshot.goal or 0, snapshot.agent.steps_per_update
        every = self._goal / _LOG_POINTS if options.log_every is None else options.log_every
        self._updates_per_point = max(math.ceil(every / self._per_update), 1)
        self._is_small = sum(leaf.nbytes for leaf in jax.tree.leaves(snapshot.state)) <= _MOST_BYTES_KEPT
        self._saved_at, self._saving_took = time.monotonic(), 0.0
        self._failed: set[int] = set()

    def run(self) -> Snapshot:
        snapshot = self._snapshot
        start = int(_counts(snapshot.state.steps).min())
        self._save(snapshot)
        if start >= self._goal:
            return snapshot
        progress = Progress(
            snapshot.agent.env_spec.name, start, self._goal, self._options.progress and devices.is_writer()
        )
        with contextlib.closing(progress):
            progress.compiling()
            with contextlib.closing(planning.make_engine(snapshot)) as engine:
                if not self._is_small:
                    snapshot.state = None  # The engine has its own copy, and a replay buffer is too large for two.
                engine.advance(0)
                progress.compiled()
                with signals.deferred() as received:
                    number = self._train(engine, progress, received)
                    self._save(self._snapshot)
        if number:
            steps = int(_counts(self._snapshot.state.steps).min())
            saved = f" The run is saved in {self._folder.path}, and can be resumed." if self._folder else ""
            signals.pass_on(number, f"Stopped after {steps:,} steps.{saved}")
        return self._snapshot

    def _train(self, engine: Engine, progress: Progress, received: list[int]) -> int:
        """Chunk after chunk, until the goal or a signal, whose number is the result. It leaves a fresh snapshot."""
        history, seconds, reading = self._snapshot.history, self._snapshot.seconds, engine.read()
        chunk, number = 1, 0
        mark = (_counts(reading.steps), seconds)
        while (left := self._updates_left(reading)) and not number:
            updates = min(
                chunk, left, self._updates_per_point - int(_counts(reading.updates).max()) % self._updates_per_point
            )
            began = time.monotonic()
            try:
                engine.advance(updates)
                reading = engine.read()
                self._check(reading)
            except Exception:
                if self._is_small:
                    self._save(self._snapshot)
                raise
            took = time.monotonic() - began
            seconds, steps, row = seconds + took, _counts(reading.steps), None
            if not self._updates_left(reading) or _counts(reading.updates).max() % self._updates_per_point == 0:
                row = reading.tally.summary(engine.names) | {"steps": steps, "seconds": np.full(steps.shape, seconds)}
                row["steps_per_second"] = np.float32((steps - mark[0]) / (seconds - mark[1]))
                history.rows.append(row)
                engine.clear_tally()
                mark = (steps, seconds)
            progress.show(int(steps.min()), row)
            fitting = min(max(int(updates * _CHUNK_SECONDS / took), 1), 4 * chunk, 2**30)
            chunk, is_due, number = devices.agree(fitting, self._is_due(), max(received, default=0))
            if self._is_small or is_due or number or not self._updates_left(reading):
                self._snapshot = dataclasses.replace(
                    self._snapshot,
                    state=engine.fetch_state(),
                    tally=None if row else reading.tally,
                    seconds=seconds,
                )
            if is_due:
                self._save(self._snapshot)
            if row:
                self._report(row)
        return number

    def _updates_left(self, reading: Reading) -> int:
        return max(-(-(self._goal - int(_counts(reading.steps).min())) // self._per_update), 0)

    def _check(self, reading: Reading) -> None:
        """Raise for a run that is no longer finite. A sweep goes on while any of its runs is."""
        advice = f"The last good checkpoint is in {self._folder.path}." if self._folder else ""
        if self._snapshot.grid is None:
            reading.fault.raise_if_found(advice)
            return
        failed = set(np.flatnonzero(reading.fault.found).tolist())
        for index in sorted(failed - self._failed):
            try:
                jax.tree.map(lambda leaf, k=index: leaf[k], reading.fault).raise_if_found()
            except NonFiniteError as error:
                if len(failed) == len(self._snapshot.grid):
                    raise NonFiniteError(f"Every run of the sweep has failed. Run {index}: {error} {advice}") from None
                warnings.warn(f"Run {index} of the sweep has failed, and the others go on. {error}", stacklevel=2)
        self._failed = failed

    def _is_due(self) -> bool:
        interval = self._options.checkpoint_seconds
        interval = max(30.0, self._saving_took / _MOST_SAVING_SHARE) if interval is None else interval
        return self._folder is not None and time.monotonic() - self._saved_at >= interval

    def _save(self, snapshot: Snapshot) -> None:
        if self._folder is not None and devices.is_writer():
            began = time.monotonic()
            self._folder.write(snapshot.to_checkpoint(), snapshot.history)
            self._saving_took = time.monotonic() - began
        self._saved_at = time.monotonic()

    def _report(self, row: dict[str, Any]) -> None:
        if not devices.is_writer():
            return
        if self._folder is not None:
            self._folder.write_metrics(self._snapshot.history)
        if self._options.callback is not None:
            self._options.callback({name: value if np.ndim(value) else value.item() for name, value in row.items()})


def _counts(counter: Any) -> np.ndarray:
    """A `Counter`, or a stack of them, as int64."""
    words = np.asarray(counter.words, np.int64)
    return np.asarray(words[..., 0] * 2**32 + words[..., 1])
