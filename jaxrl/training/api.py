"""`train` and `sweep`."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from jaxrl._base import PathLike, UsageError, checks, x64
from jaxrl.backend import devices, memory
from jaxrl.core import Agent, has_own_rate, stepping
from jaxrl.envs import registry, stored_ids
from jaxrl.schedules import Linear
from jaxrl.training import planning
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.folder import Folder
from jaxrl.training.grid import Grid
from jaxrl.training.loop import Callback, Loop
from jaxrl.training.run import Run, Sweep
from jaxrl.training.snapshot import Snapshot
from jaxrl.training.watching import Watching

_Result = TypeVar("_Result", Run, Sweep)


@x64.off
def train(
    agent: Agent,
    steps: int | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    *,
    progress: bool = True,
    log_every: int | None = None,
    eval_every: int | None = None,
    checkpoint_seconds: float | None = None,
    tensorboard: bool = False,
    callback: Callback | None = None,
    eval_env: object = None,
    eval_episodes: int | None = None,
    eval_max_steps: int | None = None,
) -> Run:
    """Train `agent` for `steps` env transitions, rounded up to whole updates, and return the `Run`.

    For example, `run = jaxrl.train(ppo.standard("CartPole-v1"), 200_000, out="run")`. On Ctrl-C or SIGTERM the run is
    saved before training stops. In a notebook, an interrupt returns the run so far.

    Args:
        steps: the total for the run, including steps made before a resume. A resume defaults to the run's original
            total.
        seed: the random seed. The default is 0, and a resume uses the run's own.
        out: a folder for the settings, `metrics.csv` and the checkpoint.
        resume: continue the run in `out`, or start one if there is none. With a JAX env on the same CPU cores, the
            result is bit-identical to a run that never stopped. The run keeps its options for logging, evaluation and
            saving, except those that you give again.
        progress: show a progress bar, and in a notebook a live learning curve.
        log_every: env steps between log points, rounded up to whole updates. The default gives at most 100 points.
        eval_every: env steps between evaluations of the deterministic policy. Each runs at the next log point, and
            updates the metric `eval_return` and `run.best_policy`. If an evaluation fails, training warns and
            continues.
        checkpoint_seconds: seconds between checkpoints. The default is 30, or more if saving would take over 1% of the
            time.
        tensorboard: also write the metrics as event files in `out`/tensorboard.
        callback: a function that is called at each log point with a dict of the metrics. Raise `StopTraining` in it to
            stop early and return the run. Any other exception propagates after the run is saved, and carries the run in
            its attribute `run`.
        eval_env: the env to evaluate in, as anything that `jaxrl.envs.make` takes. The default is the training env. If
            that is a host env and `num_envs` is 1, training and evaluation share the one instance, and training starts
            a new episode after each evaluation.
        eval_episodes: episodes per evaluation. The default is 10.
        eval_max_steps: an evaluation episode is stopped after this many steps. The default is 10,000, or the env's time
            limit if that is longer.

    Raises:
        FloatingPointError: if an observation, a reward or a loss is not finite. `out` keeps the last good state.
    """
    seed = None if seed is None else checks.count("seed", seed, minimum=0)

    def start(agent: Agent, steps: int) -> Snapshot:
        return Snapshot(agent, planning.first_state(agent, seed or 0), seed or 0)

    def reopen(checkpoint: Checkpoint) -> Snapshot:
        if checkpoint.description.get("sweep") is not None:
            raise UsageError(f"{out} holds a sweep; resume it with sweep, or save one of its runs on its own.")
        stored = Snapshot.from_checkpoint(checkpoint, agent)
        if None not in (seed, stored.seed) and seed != stored.seed:
            raise UsageError(f"The run in {out} has seed={stored.seed}, not {seed}; leave the seed out to resume it.")
        return stored

    watching = Watching(log_every, eval_every, eval_env, eval_episodes, eval_max_steps, checkpoint_seconds, tensorboard)
    return _drive(agent, steps, out, resume, watching, progress, callback, start, reopen, Run._of)


@x64.off
def sweep(
    agent: Agent,
    steps: int | None = None,
    seeds: Iterable[int] = (0,),
    out: PathLike | None = None,
    resume: bool = False,
    *,
    progress: bool = True,
    log_every: int | None = None,
    eval_every: int | None = None,
    checkpoint_seconds: float | None = None,
    tensorboard: bool = False,
    callback: Callback | None = None,
    eval_env: object = None,
    eval_episodes: int | None = None,
    eval_max_steps: int | None = None,
    **lists: Iterable[object],
) -> Sweep:
    """Train one run for each seed and each combination of settings, all in one compiled program.

    For example, `jaxrl.sweep(agent, 200_000, seeds=range(3), learning_rate=[1e-4, 1e-3])` trains six runs. The other
    arguments are those of `train`. `steps` counts per run, and the callback receives arrays [runs]. If a run produces a
    NaN or an infinity, it is reported and the others continue.

    Args:
        seeds: the seeds to train with. In the order of the runs, the seed varies fastest.
        **lists: a list of values for any coefficient. Use a dotted name for a setting of the env or of an add-on, as in
            `**{"env.gravity": [5, 10], "addons.curiosity.strength": [0, 1]}`. Sizes, such as `num_envs`, cannot be
            swept.
    """
    chosen_seeds = tuple(checks.count("seed", seed, minimum=0) for seed in _values("seeds", seeds))
    chosen = tuple((name, _values(name, values)) for name, values in lists.items())

    def start(agent: Agent, steps: int) -> Snapshot:
        grid = Grid(chosen_seeds, chosen, steps)
        grid.check(agent)
        if agent.source.fixed_num_envs and len(grid) > 1:
            raise UsageError("One vector env cannot serve several runs; pass an id or a callable that makes an env.")
        agent.check_memory(len(grid))
        return Snapshot(agent, planning.first_states(agent, grid), grid=grid)

    def reopen(checkpoint: Checkpoint) -> Snapshot:
        if checkpoint.description.get("sweep") is None:
            raise UsageError(f"{out} holds a single run; resume it with train.")
        return Snapshot.from_checkpoint(checkpoint, agent, Grid(chosen_seeds, chosen, horizon=0))

    watching = Watching(log_every, eval_every, eval_env, eval_episodes, eval_max_steps, checkpoint_seconds, tensorboard)
    return _drive(agent, steps, out, resume, watching, progress, callback, start, reopen, Sweep)


@memory.explaining_exhaustion()
def _drive(
    agent: Agent,
    steps: int | None,
    out: PathLike | None,
    resume: bool,
    watching: Watching,
    progress: bool,
    callback: Callback | None,
    start: Callable[[Agent, int], Snapshot],
    reopen: Callable[[Checkpoint], Snapshot],
    result: Callable[[Snapshot], _Result],
) -> _Result:
    stepping.check_is_agent(agent)
    stored_ids.check_is_registered(agent.env, "import it first, or make the env from {!r}")
    if callback is not None and not callable(callback):
        raise UsageError(f"callback={callback!r} must be a function of a dict of metrics.")
    if watching.eval_env is not None:
        watching = dataclasses.replace(watching, eval_env=registry.make(watching.eval_env))
    steps = None if steps is None else checks.count("steps", steps)
    if resume and out is None:
        raise UsageError("There is nothing to resume without a folder; give `out`.")
    folder = None if out is None else Folder(out)
    if not (resume and folder and folder.has_checkpoint):
        watching.check(agent, folder is not None)
        if steps is None:
            raise UsageError("steps is missing; say how many env transitions to train for, such as 200_000.")
    with folder.writing() if folder and devices.is_writer() else contextlib.nullcontext():
        if resume and folder and folder.has_checkpoint:
            snapshot = reopen(folder.read())
            watching = watching.resuming(snapshot.watching)
            watching.check(agent, has_folder=True)
            if snapshot.best is not None and not watching.scores_as(snapshot.watching):
                snapshot.best = snapshot.best.unscored()
            snapshot.goal = steps = checks.count("steps", steps or snapshot.goal)
            if snapshot.horizon is None:
                snapshot.agent, snapshot.horizon = snapshot.agent.with_horizon(steps), steps
            _notice_a_spent_rate(snapshot.agents()[0], steps)
        else:
            if folder:
                folder.refuse_if_used("resume it")
                if resume:
                    print(f"There is no run in {folder.path} yet, so a new one starts.", file=sys.stderr)
            assert steps is not None
            snapshot = start(agent.with_horizon(steps), steps)
            snapshot.goal = snapshot.horizon = steps
        devices.agree(0)  # Every process has read the folder before the first one writes to it.
        snapshot.watching = watching
        loop = Loop(snapshot, folder, progress, callback)
        try:
            loop.run()
        except BaseException as error:
            if error is loop.callback_error:
                vars(error).setdefault("run", result(snapshot))
            raise
        return result(snapshot)


def _notice_a_spent_rate(agent: Agent, steps: int) -> None:
    """Warn if a resumed run continues past the point where its learning rate has decayed to nothing."""
    rate = None if has_own_rate(agent.optimizer) else getattr(agent, "learning_rate", None)
    if isinstance(rate, Linear) and rate.end < 1e-6 * rate.start and steps > (rate.horizon or steps):
        print(
            f"The learning rate falls to {rate.end:g} at step {rate.horizon:,.0f}, so nothing is learned after it. To "
            "keep learning, start a new run from this one with init_from.",
            file=sys.stderr,
        )


def _values(name: str, values: object) -> tuple[object, ...]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise UsageError(
            f"{name}={values!r} must be a list of values, such as {'range(8)' if name == 'seeds' else [values]}."
        )
    listed = tuple(np.asarray(value).item() if getattr(value, "ndim", None) == 0 else value for value in values)
    if not listed:
        raise UsageError(f"{name} is empty; give at least one value.")
    return listed
