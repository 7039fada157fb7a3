"""The grid of a sweep: the seed, the settings and the agent of each run."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._base import PyTree, UsageError, checks, records, settings
from jaxrl._base.parts import Part
from jaxrl.core import Agent, builders
from jaxrl.envs import registry
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.checkpoint import Checkpoint


@records.register("grid")
@dataclasses.dataclass(frozen=True)
class Grid:
    """The product of `lists` (name, values), in their order, with `seeds` varying fastest.

    A name is a setting, or a path into one such as `env.gravity` or `addons.curiosity.strength`.
    """

    seeds: tuple[int, ...]
    lists: tuple[tuple[str, tuple[Any, ...]], ...]
    horizon: int
    _agents: list[Agent] = dataclasses.field(default_factory=list, init=False, compare=False, repr=False)

    @staticmethod
    def from_checkpoint(checkpoint: Checkpoint, given: "Grid | None" = None) -> "Grid | None":
        """The grid of a stored sweep. Its size is checked against the state's before any run is listed.

        A `given` grid must have the stored seeds and lists. It supplies the user's own objects, which are not stored.
        """
        with checkpoints.interpreting():
            stored = checkpoint.description["sweep"]
            grid = records.decode(stored, checkpoint.arrays) if given is None else given._as_in(checkpoint)
            if checkpoint.arrays["state/key"].shape[:-1] != (() if grid is None else (len(grid),)):
                raise ValueError("the sweep and the state differ in size")
            return grid

    def _as_in(self, checkpoint: Checkpoint) -> "Grid":
        stored, arrays = checkpoint.description["sweep"], dict[str, np.ndarray]()
        grid = dataclasses.replace(self, horizon=stored["horizon"])
        own = records.encode(grid, arrays, "sweep")
        for part in ("seeds", "lists"):
            if stored[part] != own[part]:
                raise UsageError(
                    f"The stored sweep has {part} {stored[part]}, not {own[part]}; give the same to resume it."
                )
        if not all(np.array_equal(array, checkpoint.arrays[key], equal_nan=True) for key, array in arrays.items()):
            raise UsageError("The stored sweep has other arrays in its lists; give the same to resume it.")
        return grid

    def __len__(self) -> int:
        return len(self.seeds) * math.prod(len(values) for _, values in self.lists)

    def points(self) -> list[dict[str, Any]]:
        """Each combination of the lists, without the seeds."""
        names = [name for name, _ in self.lists]
        return [dict(zip(names, row, strict=True)) for row in itertools.product(*(values for _, values in self.lists))]

    def settings(self) -> list[dict[str, Any]]:
        """The seed and the swept values of each run."""
        return [point | {"seed": seed} for point in self.points() for seed in self.seeds]

    def agents(self, base: Agent) -> list[Agent]:
        """Each run's agent. Every value has been through its builder's checks."""
        if not self._agents:
            varied = [_vary(base, point).with_horizon(self.horizon) for point in self.points()]
            self._agents.extend(agent for agent in varied for _ in self.seeds)
        return self._agents

    def stacked(self, base: Agent) -> Agent:
        """One agent whose leaves have a leading axis of runs."""
        return stack(self.agents(base))

    def check(self, base: Agent) -> None:
        """Refuse a list whose values cannot share one compiled program."""
        agents = self.agents(base)[:: len(self.seeds)]
        reference, stride = _shapes(agents[0]), len(agents)
        for name, values in self.lists:
            stride //= len(values)
            for index, value in enumerate(values):
                if _shapes(agents[index * stride]) != reference:
                    raise UsageError(
                        f"{name} cannot be swept over {values[0]!r} and {value!r}: it is a size or changes the "
                        "program's form, and one sweep is one compiled program. Call sweep once for each value."
                    )


def stack(trees: list[PyTree]) -> PyTree:
    """Stack pytrees of one structure into NumPy arrays, in the dtypes that JAX uses. [0, 0.5] becomes float32."""
    return jax.tree.map(lambda *leaves: np.array(leaves, jax.dtypes.result_type(*leaves)), *trees)


def _shapes(agent: Agent) -> object:
    return jax.tree.structure(agent), [np.shape(leaf) for leaf in jax.tree.leaves(agent)]


def _vary(agent: Agent, point: Mapping[str, Any]) -> Agent:
    if not point:
        return agent
    fields, known = records.fields(agent), ["env", *settings.declared(type(agent))]
    given = {name: fields.pop(name) for name in known}
    for name, value in point.items():
        path = name.split(".")
        if path[0] == "env" and path[1:] and not agent.source.is_traceable:
            raise UsageError(f"{name} cannot be swept, since {agent.env_spec.name} runs on the host.")
        is_addon = path[0] not in given and path[0] in agent.addons
        given = _replace(given, ["addons"] * is_addon + path, value, agent.algorithm)
    del fields["env_spec"]
    return builders.build(type(agent), given.pop("env"), given, **fields)


def _replace(node: Any, path: list[str], value: object, owner: str) -> Any:
    if not path:
        return value
    is_record = records.is_record(node)
    fields = records.fields(node) if is_record else node if isinstance(node, Mapping) else {}
    checks.known_settings(owner, path[:1], fields)
    change = {path[0]: _replace(fields[path[0]], path[1:], value, path[0])}
    if owner == "env" and isinstance(node, Part):
        return registry.make(node, **change)
    return dataclasses.replace(node, **change) if is_record else {**node, **change}
