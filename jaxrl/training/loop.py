"""The loop around compiled chunks: log points, evaluation, checkpoints, faults and signals."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl._base import NonFiniteError, StopTraining, trees, x64
from jaxrl._base.counter import Counter
from jaxrl.backend import devices
from jaxrl.training import planning, signals
from jaxrl.training.engines import Engine, Status
from jaxrl.training.evaluator import Evaluator
from jaxrl.training.folder import Folder
from jaxrl.training.progress import Notices, Progress
from jaxrl.training.snapshot import Snapshot
from jaxrl.training.tensorboard import Events

_CHUNK_SECONDS = 0.5
_MOST_SAVING_SHARE = 0.01
_MOST_COPYING_SHARE = 0.1
Callback = Callable[[dict[str, Any]], object]


class Loop:
    """Trains a snapshot to its goal, in chunks of updates. Their length follows the clock and changes no result.

    A small state is copied after every chunk, so that it can be saved whatever goes wrong in the next. A large one,
    such as a replay buffer, exists only once: the snapshot borrows it from the engine between chunks. The user's code
    (a host env, an evaluation, the callback) runs between updates, so if it raises or hangs, no update is lost.

    Attributes:
        callback_error: what the callback has raised, if that ended the run.
    """

    _engine: Engine

    def __init__(self, snapshot: Snapshot, folder: Folder | None, progress: bool, callback: Callback | None) -> None:
        self._snapshot, self._folder, self._watching = snapshot, folder, snapshot.watching
        self._shows_progress, self._callback = progress and devices.is_writer(), callback
        self._goal, self._per_update = snapshot.goal or 0, snapshot.agent.steps_per_update
        self._updates_per_point = self._watching.updates_per_point(self._goal, self._per_update)
        self._is_small = planning.is_small(snapshot.state)
        self._saved_at, self._saving_took, self._is_saved = time.monotonic(), 0.0, False
        self._failed: set[int] = set()
        self._events: Events | None = None
        self._notices, self._guard = Notices(devices.is_writer()), signals.Guard(self._rescue, self._farewell)
        self._is_in_users_code = False
        self.callback_error: BaseException | None = None

    def run(self) -> None:
        snapshot = self._snapshot
        start = int(_counts(snapshot.state.steps).min())
        self._save()
        with contextlib.ExitStack() as stack:
            if self._folder and self._watching.tensorboard and devices.is_writer():
                events = Events(self._folder.tensorboard, None if snapshot.grid is None else len(snapshot.grid))
                self._events = stack.enter_context(contextlib.closing(events))
                events.write(snapshot.history)
            if start >= self._goal:
                return
            progress = Progress(snapshot.agent, start, self._goal, snapshot.history, self._shows_progress)
            stack.callback(progress.close)
            self._start_engine()
            progress.compiled()
            with self._guard, contextlib.ExitStack() as ending:
                ending.callback(self._close_engine)
                ending.callback(self._rescue)
                with contextlib.suppress(signals.Interrupted):
                    self._train(progress)
        if self._guard.number:
            signals.pass_on(self._guard.number, self._farewell())

    def _start_engine(self) -> None:
        given = dataclasses.replace(self._snapshot)
        self._snapshot.state = devices.fetch(given.state) if self._is_small else None
        self._engine = planning.make_engine(given)
        del given  # A large state must not be held here too.
        try:
            self._engine.prepare()
        except BaseException:
            self._engine.close()
            raise

    def _close_engine(self) -> None:
        with contextlib.suppress(signals.Interrupted), self._guard.waiting():
            try:
                self._engine.close()
            except Exception as error:
                warnings.warn(f"An env could not be closed: {type(error).__name__}: {error}", stacklevel=2)

    def _train(self, progress: Progress) -> None:
        """Train chunk by chunk, until the goal is reached or a signal or the callback stops it."""
        snapshot, engine, guard, evaluator = self._snapshot, self._engine, self._guard, self._evaluator()
        status, chunk, is_stopped = engine.read(), 1, False
        mark = _counts(status.steps), snapshot.seconds
        while (left := self._updates_left(status)) and not is_stopped:
            updates = min(chunk, left, self._updates_per_point - self._updates_past_point(status))
            if not self._is_small:
                snapshot.state = None
            began = time.monotonic()
            engine.advance(updates, self._collecting)
            status = engine.read()
            self._check(status)
            took, steps = time.monotonic() - began, _counts(status.steps)
            fitting = min(updates_per_chunk(updates, took, engine.copying_seconds), 4 * chunk, 2**30)
            chunk, is_due, number = devices.agree(fitting, self._is_due(), guard.number)
            guard.number, is_stopped = max(guard.number, number), bool(number)
            is_last = not self._updates_left(status)
            is_point = is_last or not self._updates_past_point(status)
            is_evaluated = is_point and self._is_evaluated(steps, is_last)
            is_needed = self._is_small or is_due or number or is_last or is_evaluated
            state = engine.fetch_state(copy=self._is_small) if is_needed else None
            seconds, rows = snapshot.seconds + took, []
            if is_point:
                rows.append(status.tally.summary(engine.names) | engine.host_metrics())
                rows[0] |= evaluator.blank(steps.shape) if evaluator else {}
                speed = np.asarray((steps - mark[0]) / (seconds - mark[1]), np.float32)
                rows[0] |= {"steps": steps, "seconds": np.full(steps.shape, seconds), "steps_per_second": speed}
                engine.clear_tally()
                mark = steps, seconds
            # Nothing above has touched the snapshot, so an error there leaves it as it was after the last chunk.
            snapshot.state, snapshot.seconds, state = state, seconds, None
            snapshot.tally, self._is_saved = None if is_point else status.tally, False
            snapshot.history.rows += rows
            if evaluator and is_evaluated:
                # Compiled code cannot hang, so it is not interrupted even if it takes long.
                with contextlib.nullcontext() if evaluator.is_traceable else self._in_users_code():
                    metrics, winner = evaluator.evaluate(snapshot.state, snapshot.best)
                rows[0] |= metrics
                snapshot.best = winner
            progress.show(int(steps.max()))
            if is_due:
                self._save()
            if is_point:
                is_stopped = self._report() or is_stopped

    def _evaluator(self) -> Evaluator | None:
        if self._watching.eval_every is None:
            return None
        agents = self._snapshot.agents()
        sources = self._engine.running_sources() or [agent.source for agent in agents]
        return Evaluator(agents, sources, self._watching, self._notices)

    @contextlib.contextmanager
    def _in_users_code(self) -> Iterator[None]:
        self._is_in_users_code = True
        with self._guard.waiting():
            yield
        self._is_in_users_code = False  # After an error it stays true, for `_rescue`.

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        with self._in_users_code():
            if self._guard.number:
                raise signals.Interrupted
            yield

    @x64.off
    def _rescue(self) -> None:
        """Save the last finished update, if there is one. The guard also calls this while the user's code hangs."""
        snapshot = self._snapshot
        if self._is_in_users_code and jax.process_count() == 1:
            self._is_in_users_code, status = False, self._engine.read()
            if snapshot.state is None or (_counts(status.updates) != _counts(snapshot.state.updates)).any():
                snapshot.state, self._is_saved = self._engine.fetch_state(copy=self._is_small), False
                snapshot.tally = status.tally if np.any(status.tally.updates) else None
        if snapshot.state is not None and not self._is_saved:
            self._save()

    def _farewell(self) -> str:
        way_on = "and can be resumed: repeat the same call or command, with resume."
        saved = f" The run is saved in {self._folder.path}, {way_on}" if self._folder else ""
        state = self._snapshot.state
        return f"Stopped{'' if state is None else f' after {int(_counts(state.steps).min()):,} steps'}.{saved}"

    def _updates_left(self, status: Status) -> int:
        """The updates left for the run that is furthest behind, not counting runs that have failed."""
        steps = _counts(status.steps).min(where=~status.fault.found, initial=self._goal)
        return -(-(self._goal - int(steps)) // self._per_update)

    def _updates_past_point(self, status: Status) -> int:
        return int(_counts(status.updates).max()) % self._updates_per_point

    def _is_evaluated(self, steps: np.ndarray, is_last: bool) -> bool:
        """Whether this log point is the last, or the first at or past a multiple of `eval_every`."""
        every, rows = self._watching.eval_every, self._snapshot.history.rows
        return every is not None and (
            is_last or steps.max() // every > (np.max(rows[-1]["steps"]) // every if rows else 0)
        )

    def _check(self, status: Status) -> None:
        """Raise if the run has a NaN or an infinity. A sweep only warns, until all of its runs have failed."""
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
        interval = self._watching.checkpoint_seconds
        interval = max(30.0, self._saving_took / _MOST_SAVING_SHARE) if interval is None else interval
        return self._folder is not None and time.monotonic() - self._saved_at >= interval

    def _save(self) -> None:
        began, self._is_saved = time.monotonic(), True  # A save that fails is not tried again on the way out.
        if self._folder is not None and devices.is_writer():
            self._folder.write(self._snapshot.to_checkpoint(), self._snapshot.history)
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - began

    def _report(self) -> bool:
        """Write the latest log point and call the callback. Return whether it stopped the run, on every process."""
        history, is_stopped = self._snapshot.history, False
        if devices.is_writer():
            if self._folder is not None:
                self._folder.write_metrics(history)
            if self._events is not None:
                self._events.write(history)
            try:
                self._call_back(history.rows[-1])
            except BaseException as error:
                is_stopped = True
                self.callback_error = None if isinstance(error, StopTraining | signals.Interrupted) else error
        (is_stopped,) = map(bool, devices.agree(is_stopped))
        if is_stopped and self._snapshot.state is None:
            self._snapshot.state = self._engine.fetch_state(copy=False)
        if self.callback_error is not None:
            raise self.callback_error
        return is_stopped

    def _call_back(self, row: dict[str, np.ndarray]) -> None:
        if self._callback is None:
            return
        metrics = {name: np.array(value) if value.ndim else value.item() for name, value in row.items()}
        with self._in_users_code():
            answer = x64.as_the_user_set_it(self._callback)(metrics)
        # False stops Stable-Baselines3, but here it may be returned by accident.
        if answer is False or answer is np.False_:
            self._notices.once(
                "false", "The callback returned False, which is ignored; raise jaxrl.StopTraining to stop."
            )


def updates_per_chunk(updates: int, seconds: float, copying_seconds: float) -> int:
    """The length of the next chunk, given that the last took `seconds`, including a fixed `copying_seconds`."""
    wanted = max(_CHUNK_SECONDS, copying_seconds / _MOST_COPYING_SHARE)
    return max(int(updates * wanted / max(seconds - copying_seconds, 1e-6)), 1)


def _counts(counter: Counter) -> np.ndarray:
    """A `Counter`, or a stack of them, as int64."""
    words = np.asarray(counter.words, np.int64)
    return np.asarray(words[..., 0] * 2**32 + words[..., 1])
