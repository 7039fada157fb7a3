"""Everything about a run or a sweep at one moment, and how it becomes a checkpoint and comes back."""

import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxrl._base import records
from jaxrl._base.counter import Counter
from jaxrl._base.errors import UsageError
from jaxrl._base.records import CustomPartError
from jaxrl.core import agent as agents
from jaxrl.core import builders
from jaxrl.core.agent import Agent
from jaxrl.core.faults import Fault
from jaxrl.envs.host.host_env import HostEnv
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.best import Best
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.grid import Grid
from jaxrl.training.history import History, Tally


@dataclasses.dataclass
class Snapshot:
    """With a `grid`, the state, the tally and each row of the history have a leading axis of runs.

    Attributes:
        agent: for a sweep, the one that the grid varies.
        goal: the steps that training was asked for.
        horizon: the steps that open schedules were spread over, which a resume keeps.
        tally: the metrics since the last log point, if training stopped between two.
        seconds: spent training so far, without compiling.
        best: the winner of the periodic evaluations, if there have been any.
    """

    agent: Agent
    state: Any
    seed: int | None = None
    grid: Grid | None = None
    history: History = dataclasses.field(default_factory=History)
    goal: int | None = None
    horizon: int | None = None
    tally: Tally | None = None
    seconds: float = 0.0
    best: Best | None = None

    def whole(self) -> "Snapshot":
        return self

    def agents(self) -> list[Agent]:
        """The agent of each run."""
        return [self.agent] if self.grid is None else self.grid.agents(self.agent)

    def of_run(self, index: int) -> "Snapshot":
        """One run of a sweep, as if it had been trained alone."""
        assert self.grid is not None
        state, tally, best = jax.tree.map(lambda leaf: leaf[index], (self.state, self.tally, self.best))
        seed, history = self.grid.seeds[index % len(self.grid.seeds)], self.history.of_run(index)
        return Snapshot(
            self.agents()[index], state, seed, None, history, self.goal, self.horizon, tally, self.seconds, best
        )

    @property
    def title(self) -> str:
        return f"{self.agent.algorithm} on {self.agent.env_spec.name}"

    @property
    def steps(self) -> Counter:
        return self.state.steps

    @property
    def fault(self) -> Fault:
        return self.state.fault

    def settings(self, arrays: dict[str, np.ndarray] | None = None) -> Any:
        """The agent's settings as JSON data. Their arrays are added to `arrays`."""
        return records.encode(builders.settings_of(self.agent), {} if arrays is None else arrays, "settings")

    def policy(self) -> Any:
        if self.grid is None:
            return self.agent.policy(self.state)
        return _policies(self.grid.stacked(self.agent), self.state)

    def to_checkpoint(self) -> Checkpoint:
        arrays = checkpoints.flatten(self.state, "state") | checkpoints.flatten(self.tally, "tally")
        arrays |= checkpoints.flatten(self.best, "best")
        arrays |= {f"metrics/{name}": column for name, column in self.history.columns().items()}
        description = {
            "algorithm": self.agent.algorithm,
            "seed": self.seed,
            "sweep": records.encode(self.grid, arrays, "sweep"),
            "settings": self.settings(arrays),
            "policy": records.encode(self.policy(), arrays, "policy"),
            "goal": self.goal,
            "horizon": self.horizon,
            "seconds": self.seconds,
            "versions": _versions(),
        }
        return Checkpoint(description, arrays)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, agent: Agent | None, grid: Grid | None = None) -> "Snapshot":
        """`agent` must be the stored one, up to the horizons that training filled in. None rebuilds it."""
        (stored, arrays), grid = checkpoint, Grid.from_checkpoint(checkpoint, grid)
        with checkpoints.interpreting():
            agent = rebuild_agent(checkpoint) if agent is None else _matched(agent, checkpoint)
            snapshot = cls(agent, None, stored["seed"], grid, goal=stored["goal"], horizon=stored["horizon"])
            shapes = agents.state_shapes(snapshot.agents()[0])
            snapshot.state = checkpoints.restore(shapes, arrays, "state", () if grid is None else (len(grid),))
            snapshot.history, snapshot.seconds = History(checkpoint.section("metrics")), stored["seconds"]
            snapshot.tally = Tally(**checkpoint.section("tally")) if checkpoint.section("tally") else None  # type: ignore[arg-type]
            snapshot.best = Best.from_checkpoint(checkpoint, snapshot.policy)
        return snapshot


@jax.jit
def _policies(stacked: Agent, states: Any) -> Any:
    """Compiled, because that leaves out the arguments that it does not use, such as replay buffers."""
    return jax.vmap(lambda agent, state: agent.policy(state))(stacked, states)


def rebuild_agent(checkpoint: Checkpoint) -> Agent:
    """The stored agent. It raises `CustomPartError` if the user's own code is part of it."""
    stored, arrays = checkpoint
    builders.defaults_of(stored["algorithm"])
    try:
        settings = records.decode(stored["settings"], arrays)
    except CustomPartError as error:
        raise CustomPartError(f"{error}; to go on, use jaxrl.load(path, agent=agent).") from None
    # Builders import the module of a `module:id`, which a file must not be able to ask for.
    if isinstance(settings["env"], str):
        raise UsageError(f"The checkpoint names its env as {settings['env']!r}, which is not how runs are stored.")
    return builders.BUILDERS[stored["algorithm"]](**settings)


def _matched(agent: Agent, checkpoint: Checkpoint) -> Agent:
    stored, arrays = checkpoint
    agent = agent if stored["horizon"] is None else agent.with_horizon(stored["horizon"])
    if agent.algorithm != stored["algorithm"]:
        raise UsageError(f"The run was trained with {stored['algorithm']}, not with {agent.algorithm}.")
    settings = builders.settings_of(agent)
    if isinstance(agent.env, HostEnv) and "subprocesses" in stored["settings"]["env"]:
        # Where envs run changes nothing.
        settings["env"] = dataclasses.replace(agent.env, subprocesses=stored["settings"]["env"]["subprocesses"])
    given_arrays: dict[str, np.ndarray] = {}
    given = records.encode(settings, given_arrays, "settings")
    # A setting that a later release adds is absent from older runs, which had its default.
    before = records.encode(builders.defaults_of(agent.algorithm), {}, "settings") | stored["settings"]
    differences = list(_differences(before, given, ""))
    differences += [
        f"{key.removeprefix('settings/').replace('/', '.')} has other values"
        for key, array in given_arrays.items()
        if key in arrays and not np.array_equal(array, arrays[key], equal_nan=True)
    ]
    if differences:
        raise UsageError(
            f"The settings differ from the run's: {'; '.join(differences[:4])}. Use the run's own, or start a new "
            "run from its policy with init_from."
        )
    return agent


def _differences(stored: Any, given: Any, path: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict) and stored.get("type") == given.get("type"):
        for key in {**stored, **given}:
            yield from _differences(stored.get(key), given.get(key), f"{path}.{key}".lstrip("."))
    elif (
        isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given) and dict in map(type, stored)
    ):
        for index, pair in enumerate(zip(stored, given, strict=True)):
            yield from _differences(*pair, f"{path}.{index}")
    elif stored != given:
        was, now = (item.get("name", item.get("type")) if isinstance(item, dict) else item for item in (stored, given))
        yield f"{path} was {was!r} and is now {now!r}"


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("jaxrl-bridge", "jax", "jaxlib", "flax", "optax", "distrax", "gymnasium", "numpy"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions
