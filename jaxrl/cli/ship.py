"""`jaxrl export`, and the `--export` of `train`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl import checks, targets
from jaxrl.cli import process, scalars, sources
from jaxrl.cli.sources import Source
from jaxrl.errors import UsageError
from jaxrl.policy import Policy


def run(source: str, file: str, target: str | None, format: str | None, index: str | None, hints: list[str]) -> None:
    with process.plain_warnings():
        process.use_compile_cache()
        if path_of(file).resolve() == path_of(source, "SOURCE").resolve():
            raise UsageError(f"{file} is the source, which would be lost; name another file.")
        found = sources.from_flags(source, index, hints)
        target = _target(file, target or getattr(found[0].agent, "target", None))
        check(found[0].policy, file, target, format)
        save(found, file, target, format)


def check(policy: Any, file: str, target: str | None, format: str | None = None) -> None:
    """Make every refusal that needs no weights. `policy` may hold mere shapes."""
    path, target = path_of(file), _target(file, target)
    check_writable(path.parent, str(path))
    for name, part in _parts(policy, target).items():
        sources.export_package().check(part, _named(path, name), target, format)


def save(found: list[Source], file: str, target: str | None = None, format: str | None = None) -> None:
    """One file for each run and, where the target holds one agent, for each agent: policy-0-agent_1.pt."""
    with process.unwinding_on_sigterm():
        for source in found:
            chosen = _target(file, target or getattr(source.agent, "target", None))
            for name, part in _parts(source.policy, chosen).items():
                whole = source.run if name is None and source.agent is not None else part
                print(sources.export_package().save(whole, _named(path_of(file), source.member, name), chosen, format))


def path_of(text: str, name: str = "FILE") -> Path:
    return Path(os.path.expanduser(scalars.text(name, text)))


def check_writable(folder: Path, name: str) -> None:
    """Refuse a folder that can be neither written to nor made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UsageError(f"{name} cannot be written, since {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{name} cannot be written: there is no permission to write in {nearest}.")


def _target(file: str, target: str | None) -> str:
    return checks.choice("target", target or ("mushroom" if file.lower().endswith(".msh") else "torch"), targets.TARGETS)


def _parts(policy: Any, target: str) -> Mapping[Any, Any]:
    """What goes into each file, by agent name; None is the name of the whole."""
    if isinstance(policy, Policy) or (target in targets.LIMITS and targets.LIMITS[target].teams):
        return {None: policy}
    return {name: policy[name] for name in policy}


def _named(path: Path, *labels: object) -> Path:
    """`path` with the labels before its suffix. An agent's name stays text, and cannot lead to another folder."""
    words = [re.sub(r"[^\w.-]", lambda found: f"%{ord(found[0]):02X}", str(label)) for label in labels if label is not None]
    return path.with_name("-".join([path.stem, *words]) + path.suffix) if words else path
