"""What training returns: a run, or a sweep of them."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import jax
import numpy as np

from jaxrl._base import PathLike, PyTree, UsageError, extras, x64
from jaxrl._base.records import CustomPartError
from jaxrl.core import Agent, State
from jaxrl.core.stepping import check_is_agent, state_shapes
from jaxrl.policies import AnyPolicy
from jaxrl.training import plots
from jaxrl.training.folder import Folder
from jaxrl.training.plots import Trace
from jaxrl.training.snapshot import Snapshot
from jaxrl.training.stored import Stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class _Results:
    """What a run and a sweep have in common."""

    _source: Snapshot | Stored

    @x64.off
    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write everything to the folder `path`, for `load` and for training with `resume=True`."""
        snapshot, folder = self._source.whole(), Folder(path)
        if snapshot.grid is None:
            snapshot.state.fault.raise_if_found("It is not saved.")
            _check_belongs(snapshot.agent, snapshot.state)
        with folder.writing():
            if not overwrite:
                folder.refuse_if_used("pass overwrite=True")
            folder.write(snapshot.to_checkpoint(), snapshot.history)

    def plot(self, metric: str = "episode_return", out: PathLike | None = None) -> "Figure":
        """Draw the learning curve. This is `jaxrl.plot(self, metric, out)`."""
        return plot(self, metric, out)

    def to_frame(self) -> "DataFrame":
        """The metrics as a pandas data frame with a row for each log point, and in a sweep for each run."""
        pandas, source = extras.require("pandas", "plot", "A data frame"), self._source
        if source.grid is None:
            return pandas.DataFrame(source.history.columns())
        columns = {name: column.T.ravel() for name, column in source.history.columns().items()}
        runs = pandas.DataFrame(source.grid.settings()).rename_axis("run").reset_index()
        runs = runs.loc[runs.index.repeat(len(source.history.rows))].reset_index(drop=True)
        # A swept setting stands in place of the metric of that name.
        return runs.join(pandas.DataFrame({name: column for name, column in columns.items() if name not in runs}))

    def _traces(self, title: str | None = None) -> Iterator[Trace]:
        source, settings = self._source, self._source.settings()
        if source.grid is None:
            yield Trace(title or source.title, settings, {}, source.history.columns())
            return
        for index, point in enumerate(source.grid.settings()):
            del point["seed"]
            yield Trace(title or source.title, settings, point, source.history.of_run(index).columns())


class Run(_Results):
    """An agent and its training state.

    `train` and `load` return one. To save or export from a training loop of your own, make one with `Run(agent,
    state)`.
    """

    def __init__(self, agent: Agent, state: State) -> None:
        if not isinstance(agent, Agent) or not hasattr(state, "fault"):
            raise UsageError("Run takes an agent and its state, as in Run(agent, jaxrl.init(agent, key)).")
        if np.ndim(state.key) != 1:
            raise UsageError("This state is a stack of several; take one with jax.tree.map(lambda x: x[0], states).")
        self._source = Snapshot(agent, state)

    @classmethod
    def _of(cls, source: Snapshot | Stored) -> "Run":
        run = cls.__new__(cls)
        if isinstance(source, Snapshot):
            source = dataclasses.replace(source, state=jax.device_put(source.state))
        run._source = source
        return run

    @property
    def agent(self) -> Agent:
        """The agent that was trained. Schedules that had no horizon now span the run."""
        return self._source.whole().agent

    @property
    def state(self) -> PyTree:
        """The training state. Pass it to `jaxrl.step` to continue in a loop of your own."""
        return self._source.whole().state

    @property
    def policy(self) -> AnyPolicy:
        """The latest policy."""
        self._source.fault.raise_if_found()
        return self._source.policy()

    @property
    def best_policy(self) -> AnyPolicy:
        """The policy with the highest `eval_return`, in a run that was trained with `eval_every`."""
        if (best := self._source.best) is None:
            raise UsageError("This run has not been evaluated, so it has no best policy; train with eval_every.")
        if np.isnan(best.score) and np.isnan(self.metrics["eval_return"]).all():
            self._source.fault.raise_if_found()  # A run of a sweep that failed before its first evaluation.
            raise UsageError("Every evaluation of this run has failed, so it has no best policy; use its last one.")
        return jax.device_put(best.policy)

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric as an array with one entry for each log point."""
        return self._source.history.columns()

    @property
    def steps(self) -> int:
        """The number of env transitions trained on so far."""
        return int(self._source.steps)

    def __repr__(self) -> str:
        returns = self.metrics["episode_return"]
        score = f", episode_return={returns[-1]:.4g}" if len(returns) else ""
        return f"Run({self._source.title}, steps={self.steps:,}{score})"


class Sweep(_Results, Sequence[Run]):
    """The runs of a sweep. `runs[i]` is a whole `Run`, which can be saved, resumed and exported alone.

    Attributes:
        settings: a dict for each run, with its seed and its swept values.
        metrics: each metric as an array [runs, log points].
    """

    def __init__(self, source: Snapshot | Stored) -> None:
        assert source.grid is not None
        self._source, self._grid = source, source.grid
        self.settings: list[dict[str, Any]] = self._grid.settings()
        self.metrics = {name: column.reshape(-1, len(self)).T for name, column in source.history.columns().items()}

    def __len__(self) -> int:
        return len(self.settings)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> list[Run]: ...
    def __getitem__(self, index: int | slice) -> Run | list[Run]:
        chosen = range(len(self))[index]
        return [self[k] for k in chosen] if isinstance(chosen, range) else Run._of(self._source.of_run(chosen))

    def __repr__(self) -> str:
        axes = [f"{len(values)} {name}" for name, values in self._grid.lists] + [f"{len(self._grid.seeds)} seeds"]
        return f"Sweep({self._source.title}, {' × '.join(axes)}, steps={self[0].steps:,})"


@x64.off
def load(path: PathLike, agent: Agent | None = None) -> Run | Sweep:
    """Load the `Run` or the `Sweep` in the folder `path`. Loading never runs code from the folder.

    Your own code is never stored. If the agent used your own env, add-on, optimiser or module, pass the same `agent` to
    load the full state. Without it you get the metrics, and the policy if its network is a built-in one.
    """
    if agent is not None:
        check_is_agent(agent)
    checkpoint = Folder(path).read()
    try:
        return _results(Snapshot.from_checkpoint(checkpoint, agent))
    except CustomPartError as error:
        return _results(Stored(checkpoint, str(error)))


def plot(runs: object, metric: str = "episode_return", out: PathLike | None = None) -> "Figure":
    """Draw `metric` against steps, and return the matplotlib figure.

    Runs that differ only in their seed are drawn as one line, their median, with a band between the quartiles.

    Args:
        runs: a run, a sweep or a run folder. Give a list to draw several, or a dict to label them, as in `{"ours":
            sweep, "baseline": "runs/ppo"}`.
        out: a .png, .svg, .pdf or .jpg file to write.
    """
    named: list[tuple[str | None, Trace]] = []
    for label, group in runs.items() if isinstance(runs, Mapping) else [(None, runs)]:
        for item in group if isinstance(group, list | tuple) else [group]:
            if isinstance(item, str | os.PathLike):
                traces = _results(Stored(Folder(item).read()))._traces(os.fspath(item))
            elif isinstance(item, _Results):
                traces = item._traces()
            else:
                raise UsageError(f"{item!r} cannot be plotted; give a run, a sweep or the folder of either.")
            named += [(None if label is None else str(label), trace) for trace in traces]
    if not named:
        raise UsageError("There is nothing to plot; give at least one run.")
    return plots.draw(named, metric, out)


def _results(source: Snapshot | Stored) -> Run | Sweep:
    return Run._of(source) if source.grid is None else Sweep(source)


def _check_belongs(agent: Agent, state: State) -> None:
    """Refuse a state that came from another agent, since the checkpoint could never be loaded."""

    def forms(tree: PyTree) -> set[tuple[str, tuple[int, ...], str]]:
        leaves = jax.tree.leaves_with_path(tree)
        return {
            (jax.tree_util.keystr(path), np.shape(leaf), str(getattr(leaf, "dtype", None))) for path, leaf in leaves
        }

    if differences := forms(state) ^ forms(state_shapes(agent)):
        raise UsageError(
            f"state{min(differences)[0]} is not as this agent's init makes it; pass the agent that the state came from."
        )
