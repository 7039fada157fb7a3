"""Which runs share a curve, what the curve is called, and the file that the picture goes to."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import Json, PathLike, UsageError, checks, files, suggest
from jaxrl.training import figures
from jaxrl.training.figures import Curve

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


class Trace(NamedTuple):
    """One run's `metrics`. Runs that differ only in their seed have the same `settings` and `point` of a sweep."""

    title: str
    settings: Json
    point: Mapping[str, object]
    metrics: Mapping[str, np.ndarray]


def draw(named: list[tuple[str | None, Trace]], metric: str, out: PathLike | None) -> Any:
    """A figure with one curve for the traces that have the same name, or else the same settings."""
    groups: dict[str, list[tuple[str | None, Trace]]] = {}
    for name, trace in named:
        if not len(trace.metrics["steps"]):
            raise UsageError(f"{name or trace.title} has no metrics yet; they are kept by train and sweep.")
        if metric not in trace.metrics:
            raise UsageError(f"{name or trace.title} has no metric {metric!r}; {suggest(metric, trace.metrics)}")
        key = json.dumps([name or trace.settings, trace.point], default=repr, sort_keys=True)
        groups.setdefault(key, []).append((name, trace))
    firsts, curves = [group[0] for group in groups.values()], []
    for group in groups.values():
        steps, values = ([trace.metrics[key] for _, trace in group] for key in ("steps", metric))
        curves.append(Curve(_label(*group[0], firsts), steps, values))
    figure = figures.draw(curves, metric)
    if out is not None:
        _save(figure, Path(out).expanduser())
    return figure


def _label(name: str | None, trace: Trace, firsts: list[tuple[str | None, Trace]]) -> str:
    """A curve's name or title, plus the settings that tell it from curves of that name. `firsts` has all curves."""
    namesakes = [other for label, other in firsts if label == name and other.title == trace.title]
    apart = {
        key: value
        for key, value in trace.settings.items()
        if not name and any(other.settings.get(key) != value for other in namesakes)
    } | dict(trace.point)
    title = name or ("" if apart and len(namesakes) == len(firsts) > 1 else trace.title)
    return ", ".join(filter(None, [title, *(f"{key}={_text(value)}" for key, value in apart.items())]))


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else textwrap.shorten(str(value), 60, placeholder="…")


def _save(figure: Any, path: Path) -> None:
    kind = checks.choice("picture format", path.suffix.removeprefix("."), _FORMATS)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_path(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=150)
