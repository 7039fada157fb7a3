"""Everything about a run or a sweep at one moment, and how it becomes a checkpoint and comes back."""

import dataclasses
import functools
import importlib.metadata
import platform
import warnings

import jax
import numpy as np

from jaxrl._base import Json, PyTree, UsageError, records, trees
from jaxrl._base.counter import Counter
from jaxrl._base.records import CustomPartError
from jaxrl.core import Agent, Fault, State, builders, reading, stepping
from jaxrl.envs import registry
from jaxrl.networks.spec import given_fields
from jaxrl.policies import AnyPolicy
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.best import Best
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.grid import Grid
from jaxrl.training.history import History, Tally
from jaxrl.training.watching import Watching


@dataclasses.dataclass
class Snapshot:
    """A run or a sweep at one moment.

    With a `grid`, the state, the tally and each row of the history have a leading axis of runs.

    Attributes:
        agent: for a sweep, the one that the grid varies.
        goal: the steps that training was asked for.
        horizon: the steps that schedules without a horizon were stretched over. A resume keeps it.
        tally: the metrics since the last log point, if training stopped between two.
        seconds: spent training so far, without compiling.
        best: the best policy of the periodic evaluations, if there have been any.
        watching: how it is logged, evaluated and saved.
    """

    agent: Agent
    state: PyTree
    seed: int | None = None
    grid: Grid | None = None
    history: History = dataclasses.field(default_factory=History)
    goal: int | None = None
    horizon: int | None = None
    tally: Tally | None = None
    seconds: float = 0.0
    best: Best | None = None
    watching: Watching = dataclasses.field(default_factory=Watching)

    def whole(self) -> "Snapshot":
        return self

    def agents(self) -> list[Agent]:
        """The agent of each run."""
        return [self.agent] if self.grid is None else self.grid.agents(self.agent)

    def of_run(self, index: int) -> "Snapshot":
        """One run of a sweep, as if it had been trained alone."""
        assert self.grid is not None
        state, tally, best = trees.take((self.state, self.tally, self.best), index)
        seed, history = self.grid.seeds[index % len(self.grid.seeds)], self.history.of_run(index)
        own = {"state": state, "seed": seed, "history": history, "tally": tally, "best": best}
        return dataclasses.replace(self, agent=self.agents()[index], grid=None, **own)

    @property
    def title(self) -> str:
        return f"{self.agent.algorithm} on {self.agent.env_spec.name}"

    @property
    def steps(self) -> Counter:
        return self.state.steps

    @property
    def fault(self) -> Fault:
        return self.state.fault

    def settings(self, arrays: dict[str, np.ndarray] | None = None) -> Json:
        """The agent's settings as JSON data. Their arrays are added to `arrays`."""
        return records.encode(builders.settings_of(self.agent), {} if arrays is None else arrays, "settings")

    def policy(self) -> AnyPolicy:
        if self.grid is None:
            return self.agent.policy(self.state)
        return _policies(self.grid.stacked(self.agent), self.state)

    def to_checkpoint(self) -> Checkpoint:
        arrays = checkpoints.flatten(self.state, "state") | checkpoints.flatten(self.tally, "tally")
        arrays |= checkpoints.flatten(self.best, "best")
        arrays |= {f"metrics/{name}": column for name, column in self.history.columns().items()}
        description = {
            "algorithm": self.agent.algorithm,
            "subclass": _subclass(self.agent),
            "seed": self.seed,
            "sweep": records.encode(self.grid, arrays, "sweep"),
            "settings": self.settings(arrays),
            "policy": records.encode(self.policy(), arrays, "policy"),
            "goal": self.goal,
            "horizon": self.horizon,
            "seconds": self.seconds,
            "watching": self.watching.encode(arrays),
            "versions": _versions(),
        }
        return Checkpoint(description, arrays)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, agent: Agent | None, grid: Grid | None = None) -> "Snapshot":
        """Restore a snapshot. `agent` must have the stored settings. If it is None, it is rebuilt from them."""
        (stored, arrays), grid = checkpoint, Grid.from_checkpoint(checkpoint, grid)
        with checkpoints.interpreting():
            agent = rebuild_agent(checkpoint) if agent is None else _matched(agent, checkpoint)
            snapshot = cls(agent, None, stored["seed"], grid, goal=stored["goal"], horizon=stored["horizon"])
            shapes = stepping.state_shapes(snapshot.agents()[0])
            snapshot.state = checkpoints.restore(shapes, arrays, "state", () if grid is None else (len(grid),))
            snapshot.history, snapshot.seconds = History(checkpoint.section("metrics")), stored["seconds"]
            snapshot.tally = Tally(**checkpoint.section("tally")) if checkpoint.section("tally") else None  # type: ignore[arg-type]
            snapshot.best = Best.from_checkpoint(checkpoint, snapshot.policy)
            snapshot.watching = Watching.from_checkpoint(checkpoint)
        return snapshot


@jax.jit
def _policies(stacked: Agent, states: State) -> AnyPolicy:
    """The policies of a sweep. Under `jit`, unused arguments such as replay buffers are not copied to the device."""
    return jax.vmap(lambda agent, state: agent.policy(state))(stacked, states)


def _subclass(agent: Agent) -> Json:
    """None for one of our agents. A user's subclass is described as their other objects are."""
    ours = builders.class_of(agent.algorithm)
    own = {name: value for name, value in records.fields(agent).items() if name not in ours.__dataclass_fields__}
    return None if type(agent) is ours else records.encode_custom(agent, own)


def rebuild_agent(checkpoint: Checkpoint) -> Agent:
    """The stored agent. It raises `CustomPartError` if the user's own code is part of it."""
    stored, arrays = checkpoint
    cls = builders.class_of(stored["algorithm"])
    try:
        _, given = records.decode([stored.get("subclass"), stored["settings"]], arrays)
    except CustomPartError as error:
        raise CustomPartError(f"{error}; to load it all, use jaxrl.load(path, agent=agent).") from None
    # Builders import the module of a `module:id`, which a file must not be able to ask for.
    if isinstance(given["env"], str):
        raise UsageError(f"The checkpoint names its env as {given['env']!r}, which is not how runs are stored.")
    return builders.build(cls, given.pop("env"), given)


def _matched(agent: Agent, checkpoint: Checkpoint) -> Agent:
    stored, arrays = checkpoint
    agent = agent if stored["horizon"] is None else agent.with_horizon(stored["horizon"])
    if agent.algorithm != stored["algorithm"]:
        raise UsageError(f"The run was trained with {stored['algorithm']}, not with {agent.algorithm}.")
    agent = _with_stored_reading(agent, stored["settings"]["network"])
    given_arrays: dict[str, np.ndarray] = {}
    given = records.encode(builders.settings_of(agent), given_arrays, "settings") | {"agent": _subclass(agent)}
    # Runs of format 1 may not say which class their agent had, and may have the target as it was typed.
    before = records.encode(builders.settings_of(agent, defaults=True), {}, "") | stored["settings"]
    before |= {"agent": stored.get("subclass", given["agent"]), "target": before["target"] and before["target"].lower()}
    differences = list(records.differences(before, given))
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


def _with_stored_reading(agent: Agent, network: Json) -> Agent:
    """Keep the image layout, mask and action range that the run was trained with, even if a new run would differ."""
    stored = {name: records.decode(network[name], {}) for name in (*reading.FIELDS, "encoder")}
    given = given_fields(agent.network)
    if agent.network.action_mask is False and stored["action_mask"] is None and not registry.has_usual_mask(agent.env):
        given.pop("action_mask", None)  # Both say that the run has no mask.
    kept = {name: x for name, x in stored.items() if name not in given and getattr(agent.network, name) != x}
    if "image_layout" in kept:
        warnings.warn(
            f"The run keeps the image_layout={kept['image_layout']!r} that it was trained with, though a new one would "
            f"get {agent.network.image_layout!r}. Start a new run to change it.",
            stacklevel=2,
        )
    return agent.with_reading(dataclasses.replace(agent.network, **kept)) if kept else agent


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("jaxrl-bridge", "jax", "jaxlib", "flax", "optax", "distrax", "gymnasium", "numpy"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions
