"""`jaxrl export`, and the `--export` of `train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxrl._base import UsageError, checks
from jaxrl.cli import process
from jaxrl.config import layers, paths, sources
from jaxrl.config.sources import Source
from jaxrl.core import Agent, targets
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.training.folder import Folder


class Request(NamedTuple):
    """The command line, as text."""

    source: str
    file: str
    target: str | None
    format: str | None
    member: str | None
    best: bool
    hints: tuple[str, ...]


def run(request: Request) -> None:
    path = paths.to_write("FILE", request.file)
    if path.resolve() == paths.of("SOURCE", request.source).resolve():
        raise UsageError(f"{path} is the source, which would be lost; name another file.")
    for file in (path, path.resolve()):
        folder = Folder(file.parent)
        if folder.has_checkpoint and file in (folder.latest, folder.previous, folder.settings, folder.metrics):
            raise UsageError(f"{path} is a file of the run in {folder.path}, and would be lost; name another file.")
    hints = layers.nest(map(layers.assignment, request.hints))
    save(sources.from_flags(request.source, request.member, request.best, hints), path, request.target, request.format)


def check(policy: AnyPolicy, agent: Agent | None, path: Path) -> None:
    """Raise every error of the export that does not depend on the weights. `policy` may hold only shapes."""
    target = _target(path, None, agent)
    for name, part in _parts(policy, target).items():
        sources.export_package().check(part, paths.labelled(path, name), target)


def save(found: list[Source], path: Path, target: str | None = None, format: str | None = None) -> None:
    """Write one file for each run. If the target holds one agent, write one per agent, as in policy-0-agent_1.pt."""
    with process.unwinding_on_sigterm():
        for source in found:
            chosen = _target(path, target, source.agent)
            for name, part in _parts(source.policy, chosen).items():
                whole = source.run if name is None and source.is_last and source.agent is not None else part
                print(sources.export_package().save(whole, paths.labelled(path, source.member, name), chosen, format))


def _target(path: Path, given: str | None, agent: Agent | None) -> str:
    """The target that was given, or else the one that the agent was built for, or else the one for the suffix."""
    implied = {".msh": "mushroom", ".zip": "sb3"}.get(path.suffix.lower(), "torch")
    return checks.choice("target", given or getattr(agent, "target", None) or implied, targets.TARGETS)


def _parts(policy: AnyPolicy, target: str) -> Mapping[str | None, AnyPolicy]:
    """The policy for each file, by agent name. The key is None if one file holds the whole policy."""
    if isinstance(policy, Policy) or (target in targets.LIMITS and targets.LIMITS[target].teams):
        return {None: policy}
    return {name: policy[name] for name in policy}
