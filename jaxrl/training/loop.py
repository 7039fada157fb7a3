"""The loop around compiled chunks: log points, evaluation, checkpoints, faults and signals."""

import contextlib
import dataclasses
import time
import warnings

import numpy as np

from jaxrl._base import NonFiniteError, trees
from jaxrl._base.counter import Counter
from jaxrl.backend import devices
from jaxrl.training import best, planning, signals
from jaxrl.training.engines import Engine, Status
from jaxrl.training.folder import Folder
from jaxrl.training.options import Options
from jaxrl.training.progress import Progress
from jaxrl.training.snapshot import Snapshot
from jaxrl.training.tensorboard import Events

_CHUNK_SECONDS = 0.5
_MOST_SAVING_SHARE = 0.01


class Loop:
    """Takes a snapshot to its goal. Chunks are sized by the clock, which has no effect on any result.

    A small state is copied after every chunk, so that it can be saved whatever goes wrong in the next. A large one,
    such as a replay buffer, exists only once: the snapshot borrows it from the engine between chunks.
    """

    def __init__(self, snapshot: Snapshot, folder: Folder | None, options: Options) -> None:
        self._snapshot, self._folder, self._options = snapshot, folder, options
        self._goal, self._per_update = snapshot.goal or 0, snapshot.agent.steps_per_update
        self._updates_per_point = options.updates_per_point(self._goal, self._per_update)
        self._is_small = planning.is_small(snapshot.state)
        self._saved_at, self._saving_took, self._is_saved = time.monotonic(), 0.0, False
        self._failed: set[int] = set()
        self._events: Events | None = None

    def run(self) -> Snapshot:
        snapshot, options = self._snapshot, self._options
        start = int(_counts(snapshot.state.steps).min())
        self._save()
        with contextlib.ExitStack() as stack:
            if self._folder and options.tensorboard and devices.is_writer():
                events = Events(self._folder.tensorboard, None if snapshot.grid is None else len(snapshot.grid))
                self._events = stack.enter_context(contextlib.closing(events))
                events.write(snapshot.history)
            if start >= self._goal:
                return snapshot
            shown = options.progress and devices.is_writer()
            progress = Progress(snapshot.agent.env_spec.name, start, self._goal, snapshot.history, shown)
            stack.callback(progress.close)
            engine = stack.enter_context(contextlib.closing(self._start_engine()))
            engine.prepare()
            progress.compiled()
            with signals.deferred() as received:
                try:
                    number = self._train(engine, progress, received)
                finally:
                    if snapshot.state is not None and not self._is_saved:
                        self._save()
        if number:
            way_on = "and can be resumed: repeat the same call or command, with resume."
            saved = f" The run is saved in {self._folder.path}, {way_on}" if self._folder else ""
            signals.pass_on(number, f"Stopped after {int(_counts(snapshot.state.steps).min()):,} steps.{saved}")
        return snapshot

    def _start_engine(self) -> Engine:
        given = dataclasses.replace(self._snapshot)
        self._snapshot.state = devices.fetch(given.state) if self._is_small else None
        return planning.make_engine(given)

    def _train(self, engine: Engine, progress: Progress, received: list[int]) -> int:
        """Chunk after chunk, until the goal or a signal, whose number is the result."""
        snapshot, status, chunk, number = self._snapshot, engine.read(), 1, 0
        mark = _counts(status.steps), snapshot.seconds
        while (left := self._updates_left(status)) and not number:
            updates = min(chunk, left, self._updates_per_point - self._updates_past_point(status))
            if not self._is_small:
                snapshot.state = None
            began = time.monotonic()
            engine.advance(updates)
            status = engine.read()
            self._check(status)
            took, steps = time.monotonic() - began, _counts(status.steps)
            fitting = min(max(int(updates * _CHUNK_SECONDS / took), 1), 4 * chunk, 2**30)
            chunk, is_due, number = devices.agree(fitting, self._is_due(), max(received, default=0))
            is_last = not self._updates_left(status)
            is_point = is_last or not self._updates_past_point(status)
            is_evaluated = is_point and self._is_evaluated(steps, is_last)
            is_needed = self._is_small or is_due or number or is_last or is_evaluated
            state = engine.fetch_state(copy=self._is_small) if is_needed else None
            seconds, rows, winner = snapshot.seconds + took, [], snapshot.best
            if is_point:
                rows.append(status.tally.summary(engine.names))
                speed = np.asarray((steps - mark[0]) / (seconds - mark[1]), np.float32)
                rows[0] |= {"steps": steps, "seconds": np.full(steps.shape, seconds), "steps_per_second": speed}
                if self._options.eval_every:
                    rows[0]["eval_return"] = np.full(steps.shape, np.nan, np.float32)
                if is_evaluated:
                    rows[0]["eval_return"], winner = best.evaluate_and_keep_best(snapshot.agents(), state, winner)
                engine.clear_tally()
                mark = steps, seconds
            # Nothing above has touched the snapshot, so an error there leaves it as it was after the last chunk.
            snapshot.state, snapshot.seconds, snapshot.best, state = state, seconds, winner, None
            snapshot.tally, self._is_saved = None if is_point else status.tally, False
            snapshot.history.rows += rows
            progress.show(int(steps.max()))
            if is_due:
                self._save()
            if is_point and devices.is_writer():
                self._report()
        return number

    def _updates_left(self, status: Status) -> int:
        """For the run that is furthest behind, among those that have not failed."""
        steps = _counts(status.steps).min(where=~status.fault.found, initial=self._goal)
        return -(-(self._goal - int(steps)) // self._per_update)

    def _updates_past_point(self, status: Status) -> int:
        return int(_counts(status.updates).max()) % self._updates_per_point

    def _is_evaluated(self, steps: np.ndarray, is_last: bool) -> bool:
        """Whether this log point is the last, or the first at or past a multiple of `eval_every`."""
        every, rows = self._options.eval_every, self._snapshot.history.rows
        return every is not None and (
            is_last or steps.max() // every > (np.max(rows[-1]["steps"]) // every if rows else 0)
        )

    def _check(self, status: Status) -> None:
        """Raise for a run that is no longer finite. A sweep goes on while any of its runs is."""
        advice = f"The last good checkpoint is in {self._folder.path}." if self._folder else ""
        if self._snapshot.grid is None:
            status.fault.raise_if_found(advice)
            return
        failed = set(np.flatnonzero(status.fault.found).tolist())
        for index in sorted(failed - self._failed):
            try:
                trees.take(status.fault, index).raise_if_found()
            except NonFiniteError as error:
                if len(failed) == len(self._snapshot.grid):
                    raise NonFiniteError(f"Every run of the sweep has failed. Run {index}: {error} {advice}") from None
                warnings.warn(f"Run {index} of the sweep has failed, and the others go on. {error}", stacklevel=2)
        self._failed = failed

    def _is_due(self) -> bool:
        interval = self._options.checkpoint_seconds
        interval = max(30.0, self._saving_took / _MOST_SAVING_SHARE) if interval is None else interval
        return self._folder is not None and time.monotonic() - self._saved_at >= interval

    def _save(self) -> None:
        began, self._is_saved = time.monotonic(), True  # A save that fails is not tried again on the way out.
        if self._folder is not None and devices.is_writer():
            self._folder.write(self._snapshot.to_checkpoint(), self._snapshot.history)
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - began

    def _report(self) -> None:
        history, callback = self._snapshot.history, self._options.callback
        if self._folder is not None:
            self._folder.write_metrics(history)
        if self._events is not None:
            self._events.write(history)
        if callback is not None:
            callback(
                {name: np.array(value) if value.ndim else value.item() for name, value in history.rows[-1].items()}
            )


def _counts(counter: Counter) -> np.ndarray:
    """A `Counter`, or a stack of them, as int64."""
    words = np.asarray(counter.words, np.int64)
    return np.asarray(words[..., 0] * 2**32 + words[..., 1])
