"""`plot`: runs, sweeps and their folders as one picture."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl import checks, files
from jaxrl.errors import UsageError, suggest
from jaxrl.training import figures
from jaxrl.training.figures import Curve

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


class Trace(NamedTuple):
    """One run's `metrics`. Runs that differ only in their seed have the same `settings` and `point` of a sweep."""

    title: str
    settings: Any
    point: Mapping[str, Any]
    metrics: Mapping[str, np.ndarray]


def save(figure: Any, out: str | os.PathLike[str]) -> None:
    path = Path(out).expanduser()
    kind = checks.choice("picture format", path.suffix.removeprefix("."), _FORMATS)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_path(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=150)


def curves(named: list[tuple[str | None, Trace]], metric: str) -> Iterator[Curve]:
    """One curve for the traces that have the same name, or else the same settings."""
    groups: dict[str, list[tuple[str | None, Trace]]] = {}
    for name, trace in named:
        if not len(trace.metrics["steps"]):
            raise UsageError(f"{name or trace.title} has no metrics yet; they are kept by train and sweep.")
        if metric not in trace.metrics:
            raise UsageError(f"{name or trace.title} has no metric {metric!r}; {suggest(metric, trace.metrics)}")
        groups.setdefault(json.dumps([name or trace.settings, trace.point], default=repr), []).append((name, trace))
    for group in groups.values():
        name, first = group[0]
        parts = [name] if name else [] if first.point and _all_alike(named) else [first.title]
        parts += [
            f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}" for key, value in first.point.items()
        ]
        yield Curve(", ".join(parts), *([trace.metrics[key] for _, trace in group] for key in ("steps", metric)))


def _all_alike(named: list[tuple[str | None, Trace]]) -> bool:
    return len({trace.title for _, trace in named}) == 1 and len({repr(trace.point) for _, trace in named}) > 1


def draw(named: list[tuple[str | None, Trace]], metric: str, out: str | os.PathLike[str] | None) -> Any:
    figure = figures.draw(list(curves(named, metric)), metric)
    if out is not None:
        save(figure, out)
    return figure
