"""The policies in a SOURCE, which is a run folder or any checkpoint that `export.load` reads."""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jaxrl
from jaxrl._base import UsageError
from jaxrl._base.records import CustomPartError
from jaxrl.config import paths, scalars
from jaxrl.config.layers import Layer
from jaxrl.config.scalars import Scalar, interpret
from jaxrl.core import Agent
from jaxrl.envs import AnyEnv
from jaxrl.policies import AnyPolicy
from jaxrl.training.folder import Folder
from jaxrl.training.run import Run, Sweep
from jaxrl.training.watching import OwnEnv


class Source(NamedTuple):
    """A policy, and where it came from.

    Attributes:
        run: the run, if the policy came from a run folder.
        member: the run's index, if all runs of a sweep were loaded.
        is_last: whether it is the run's last policy, to which the run's optimiser belongs.
    """

    policy: AnyPolicy
    run: Run | None = None
    member: int | None = None
    is_last: bool = True

    @property
    def agent(self) -> Agent | None:
        """The run's agent, unless the user's own code is part of it."""
        try:
            return None if self.run is None else self.run.agent
        except CustomPartError:
            return None

    @property
    def env(self) -> AnyEnv | OwnEnv | None:
        """The run's env, or only its stored description if the user's own code is part of the agent."""
        if self.run is None:
            return None
        return OwnEnv(self.run._source.settings()["env"]) if self.agent is None else self.agent.env

    @property
    def label(self) -> str:
        """The start of a line about this policy."""
        return "" if self.member is None else f"Run {self.member}: "


@functools.cache
def export_package() -> ModuleType:
    """Our `export` package, even where a user's own export.py or export/ would be imported in its place."""
    ours = importlib.machinery.PathFinder.find_spec("export", [str(Path(jaxrl.__file__).parents[1])])
    if ours is None or ours.origin is None:
        raise UsageError("The package `export` is missing beside jaxrl; install jaxrl-bridge again.")
    first = importlib.util.find_spec("export")
    if first is not None and first.origin == ours.origin:
        return importlib.import_module("export")
    spec: Any = importlib.util.spec_from_file_location("_jaxrl_export", ours.origin)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def from_flags(source: str, member: str | None, best: bool, hints: Layer) -> list[Source]:
    """`load`, for SOURCE, `--run`, `--best` and `--set`."""
    number = None if member is None else scalars.count("run", Scalar(member), minimum=0)
    return load(source, number, best, hints)


def load(source: str, index: int | None, best: bool, hints: Layer) -> list[Source]:
    """One policy, or those of a sweep unless `index` picks one of its runs."""
    path = paths.of("SOURCE", source)
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist; give a run folder or a checkpoint.")
    folder = _run_folder(path)
    if folder is not None and hints:
        raise UsageError(f"{path} is a run folder, which needs no hints; leave out {', '.join(hints)}.")
    if folder is None and best:
        raise UsageError(f"{path} holds one policy, and --best picks from a run folder; leave it out.")
    loaded = jaxrl.load(folder) if folder else export_package().load(path, **_hints(hints))
    if not isinstance(loaded, Sweep):
        if index is not None:
            raise UsageError(f"There is no run {index} to pick: {path} holds no sweep.")
        return [of_run(loaded, best) if isinstance(loaded, Run) else Source(loaded)]
    if index is None:
        return members(loaded, best)
    if index >= len(loaded):
        raise UsageError(f"There is no run {index} to pick: {path} holds runs 0 to {len(loaded) - 1}.")
    return [of_run(loaded[index], best)]


def one_policy(source: str, index: int | None, hints: Layer) -> AnyPolicy:
    """The policy of a checkpoint, of a run, or of the run `index` of a sweep."""
    found = load(source, index, False, hints)
    if len(found) > 1:
        raise UsageError(f"{source} holds a sweep of {len(found)} runs; pick one with {{path: {source}, run: 0}}.")
    return found[0].policy


def of_run(run: Run, best: bool = False, member: int | None = None) -> Source:
    if best and "eval_return" not in run.metrics:
        raise UsageError("The run has no best policy, since it was trained without --eval-every; leave --best out.")
    return Source(run.best_policy if best else run.policy, run, member, not best)


def members(sweep: Sweep, best: bool = False) -> list[Source]:
    """The runs of `sweep` that have stayed finite."""
    found = []
    for index, run in enumerate(sweep):
        try:
            found.append(of_run(run, best, index))
        except jaxrl.NonFiniteError as error:
            print(f"Run {index} is left out. {error}", file=sys.stderr)
    if not found:
        raise jaxrl.NonFiniteError("No run of the sweep has stayed finite.")
    return found


def _run_folder(path: Path) -> Path | None:
    """A run is named by its folder, or by its checkpoint in there. Brax's checkpoints are folders too."""
    if path.is_dir():
        if Folder(path).has_checkpoint:
            return path
        orbax = importlib.import_module(".formats.orbax", export_package().__name__)
        return None if orbax.find(path) else path
    return path.parent if path.name == Folder(path.parent).latest.name else None


def _hints(hints: Layer) -> Layer:
    if "path" in hints:
        raise UsageError("There is no hint 'path'; give the file as SOURCE.")
    # For a hint, "none" is a word, as in action_squashing=none.
    return {
        name: "none" if isinstance(value, Scalar) and value.lower() == "none" else interpret(value)
        for name, value in hints.items()
    }
