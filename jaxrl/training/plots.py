"""`plot`: runs, sweeps and their folders as one picture."""

import json
import os
import textwrap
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
    firsts = [group[0] for group in groups.values()]
    for (name, first), group in zip(firsts, groups.values(), strict=True):
        namesakes = [other for label, other in firsts if label == name and other.title == first.title]
        apart = {
            key: value
            for key, value in first.settings.items()
            if not name and any(other.settings.get(key) != value for other in namesakes)
        } | dict(first.point)
        title = name or ("" if apart and len(namesakes) == len(firsts) > 1 else first.title)
        label = ", ".join(filter(None, [title, *(f"{key}={_text(value)}" for key, value in apart.items())]))
        yield Curve(label, *([trace.metrics[key] for _, trace in group] for key in ("steps", metric)))


def _text(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else textwrap.shorten(str(value), 60, placeholder="…")


def draw(named: list[tuple[str | None, Trace]], metric: str, out: str | os.PathLike[str] | None) -> Any:
    figure = figures.draw(list(curves(named, metric)), metric)
    if out is not None:
        save(figure, out)
    return figure
