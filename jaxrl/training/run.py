"""What training returns: a run, or a sweep of them."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import records
from jaxrl.agent import Agent
from jaxrl.counter import Counter
from jaxrl.errors import UsageError
from jaxrl.faults import Fault
from jaxrl.records import CustomPartError
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.folder import Folder
from jaxrl.training.history import History
from jaxrl.training.snapshot import Snapshot


class Run:
    """An agent with a state. `train` and `load` return one, and `Run(agent, state)` wraps a loop of your own."""

    def __init__(self, agent: Agent, state: Any) -> None:
        if not isinstance(agent, Agent) or not hasattr(state, "fault"):
            raise UsageError("Run takes an agent and its state, as in Run(agent, jaxrl.init(agent, key)).")
        self._snapshot = Snapshot(agent, state)

    @classmethod
    def _of(cls, snapshot: Snapshot) -> "Run":
        run = cls.__new__(cls)
        run._snapshot = dataclasses.replace(snapshot, state=jax.tree.map(jnp.asarray, snapshot.state))
        return run

    @property
    def agent(self) -> Any:
        """The agent, with the horizons that training filled in."""
        return self._snapshot.agent

    @property
    def state(self) -> Any:
        return self._snapshot.state

    @property
    def policy(self) -> Any:
        self.state.fault.raise_if_found()
        return self._snapshot.policy()

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric as an array with one entry for each log point."""
        return self._snapshot.history.columns()

    @property
    def steps(self) -> int:
        """How many env transitions have been learned from."""
        return int(self.state.steps)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the run to the folder `path`, from which `load` and `train(resume=True)` read it."""
        self.state.fault.raise_if_found("It is not saved.")
        _save(self._snapshot, path, overwrite)

    def __repr__(self) -> str:
        returns = self.metrics["episode_return"]
        score = f", episode_return={returns[-1]:.4g}" if len(returns) else ""
        return f"Run({self._title()}, steps={self.steps:,}{score})"

    def _title(self) -> str:
        return f"{self.agent.algorithm} on {self.agent.env_spec.name}"


class _PartialRun(Run):
    """A stored run whose agent has the user's own code in it. Its policy and its metrics are there all the same."""

    def __init__(self, checkpoint: Checkpoint, reason: str, member: int | None = None) -> None:
        self._checkpoint, self._reason, self._member = checkpoint, reason, member

    @property
    def _snapshot(self) -> Snapshot:  # type: ignore[override]
        raise CustomPartError(self._reason)

    @property
    def policy(self) -> Any:
        Fault(**self._own(self._checkpoint.section("state/fault"))).raise_if_found()
        try:
            return self._own(records.decode(self._checkpoint.description["policy"], self._checkpoint.arrays))
        except CustomPartError:
            raise CustomPartError(self._reason) from None

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        return _member_history(History(self._checkpoint.section("metrics")), self._member).columns()

    @property
    def steps(self) -> int:
        return int(Counter(**self._own(self._checkpoint.section("state/steps"))))

    def _own(self, tree: Any) -> Any:
        return tree if self._member is None else _row(tree, self._member)

    def _title(self) -> str:
        return f"{self._checkpoint.description['algorithm']} without its agent"


class Sweep(Sequence[Run]):
    """The runs of a sweep. `runs[i]` is a whole `Run`, which can be saved, resumed and exported alone.

    Attributes:
        settings: for each run, its seed and its value of each list.
        metrics: each metric as [runs, log points].
    """

    def __init__(self, source: Snapshot | _PartialRun) -> None:
        self._source = source
        if isinstance(source, Snapshot):
            grid, columns = source.grid, source.history.columns()
        else:
            grid, columns = (
                records.decode(source._checkpoint.description["sweep"], source._checkpoint.arrays),
                source.metrics,
            )
        self._grid: Any = grid
        self.settings: list[dict[str, Any]] = self._grid.settings()
        self.metrics = {name: column.reshape(-1, len(self.settings)).T for name, column in columns.items()}

    def __len__(self) -> int:
        return len(self.settings)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> list[Run]: ...
    def __getitem__(self, index: int | slice) -> Run | list[Run]:
        chosen, source = range(len(self))[index], self._source
        if isinstance(chosen, range):
            return [self[k] for k in chosen]
        if not isinstance(source, Snapshot):
            return _PartialRun(source._checkpoint, source._reason, chosen)
        state, tally = _row((source.state, source.tally), chosen)
        alone = functools.partial(dataclasses.replace, source, grid=None, state=state, tally=tally)
        agent, history = self._grid.agents(source.agent)[chosen], _member_history(source.history, chosen)
        return Run._of(alone(agent=agent, seed=self.settings[chosen]["seed"], history=history))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write all runs to the folder `path`, from which `load` and `sweep(resume=True)` read them."""
        _save(self._source if isinstance(self._source, Snapshot) else self._source._snapshot, path, overwrite)

    def __repr__(self) -> str:
        axes = [f"{len(values)} {name}" for name, values in self._grid.lists] + [f"{len(self._grid.seeds)} seeds"]
        return f"Sweep({self[0]._title()}, {' × '.join(axes)}, steps={self[0].steps:,})"


def load(path: str | os.PathLike[str], agent: Agent | None = None) -> Any:
    """The `Run`, or the `Sweep`, in the folder `path`. Loading never runs code from it.

    If the agent has an env, an add-on, an optimiser or a module of your own, the metrics and a built-in network's
    policy load alone. Pass the `agent` to get its state as well.
    """
    checkpoint = Folder(path).read()
    is_sweep = checkpoint.description["sweep"] is not None
    try:
        snapshot = Snapshot.from_checkpoint(checkpoint, agent)
    except CustomPartError as error:
        partial = _PartialRun(checkpoint, str(error))
        return Sweep(partial) if is_sweep else partial
    return Sweep(snapshot) if is_sweep else Run._of(snapshot)


def _save(snapshot: Snapshot, path: str | os.PathLike[str], overwrite: bool) -> None:
    folder = Folder(path)
    with folder.writing():
        if not overwrite:
            folder.refuse_if_used("pass overwrite=True")
        folder.write(snapshot.to_checkpoint(), snapshot.history)


def _row(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _member_history(history: History, member: int | None) -> History:
    return (
        history
        if member is None or not history.rows
        else History({n: c[:, member] for n, c in history.columns().items()})
    )
