"""Drawing learning curves."""

import functools
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl._base import extras


class Curve(NamedTuple):
    """One line of a plot. It has `steps` [points] and `values` [points] for each of its seeds."""

    label: str
    steps: Sequence[np.ndarray]
    values: Sequence[np.ndarray]

    def spread(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps [P], and the lower quartile, the median and the upper quartile over the seeds [3, P].

        Each seed counts from its first finite value to its last, and is interpolated in between.
        """
        seeds = [(x[np.isfinite(y)], y[np.isfinite(y)]) for x, y in zip(self.steps, self.values, strict=True)]
        steps = np.unique(np.concatenate([x for x, _ in seeds]))
        rows = [np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in seeds if len(x)]
        return steps, np.nanquantile(rows, [0.25, 0.5, 0.75], axis=0) if rows else np.zeros((3, 0))


def draw(curves: Sequence[Curve], metric: str, goal: int | None = None, unit: str = "seeds") -> Any:
    """Draw on a matplotlib figure made without pyplot, so that it needs no screen and is garbage-collected."""
    figure = _figure_class()(figsize=(7, 3.8), layout="constrained")
    axes, lines = figure.subplots(), []
    for index, curve in enumerate(curves):
        steps, (low, middle, high) = curve.spread()
        style = {"linestyle": ["-", "--", ":", "-."][index // 10 % 4], "marker": "o" if len(steps) < 12 else None}
        lines += axes.plot(steps, middle, color=f"C{index}", markersize=4, **style)
        if len(curve.values) > 1:
            axes.fill_between(steps, low, high, color=f"C{index}", alpha=0.2, linewidth=0)
    axes.set_xlim(0, goal)
    axes.set_xlabel("env steps")
    axes.xaxis.set_major_formatter(lambda steps, _: _short(steps))
    axes.set_ylabel(metric, parse_math=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    labels = [f"{label} ({len(values)} {unit})" if len(values) > 1 else label for label, _, values in curves]
    if len(curves) == 1:
        axes.set_title(labels[0], parse_math=False)
    else:
        columns = 1 if max(map(len, labels)) > 45 else 2
        figure.set_figheight(3.8 + 0.2 * len(curves) / columns)
        for text in figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False).get_texts():
            text.set_parse_math(False)
    return figure


def _as_png(figure: Any) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=96)
    return picture.getvalue()


def _short(steps: float) -> str:
    for size, unit in [(1e9, "G"), (1e6, "M"), (1e3, "k")]:
        if steps >= size:
            return f"{steps / size:g}{unit}"
    return f"{steps:g}"


@functools.cache
def _figure_class() -> type:
    """A `Figure` that displays itself in a notebook. A plain one does so only after pyplot has been used."""
    base = extras.require("matplotlib.figure", "plot", "Plotting").Figure
    return type("Figure", (base,), {"_repr_png_": _as_png})
