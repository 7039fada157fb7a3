"""Progress: a bar as plain text, which works in a terminal, a notebook and a log file, and a notebook's live curve."""

import importlib.util
import sys
import time

import numpy as np
from tqdm import tqdm

from jaxrl.core import Agent
from jaxrl.training import figures
from jaxrl.training.history import History

_MOST_DRAWING_SHARE = 0.05


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class Notices:
    """Prints messages for the user without breaking the progress bar."""

    def __init__(self, shown: bool) -> None:
        self._shown, self._topics = shown, set[str]()

    def once(self, topic: str, text: str) -> None:
        if self._shown and topic not in self._topics:
            self._topics.add(topic)
            tqdm.write(text, sys.stderr)


class Progress:
    """Counts one run's steps. A sweep shows the mean return of its runs, and the speed of all together."""

    def __init__(self, agent: Agent, start: int, goal: int, history: History, shown: bool) -> None:
        name = agent.env_spec.name
        stream = sys.stdout if in_notebook() else sys.stderr  # A notebook paints standard error red.
        self._history, self._rows_shown, self._goal = history, len(history.rows), goal
        is_drawn = shown and in_notebook() and importlib.util.find_spec("matplotlib") is not None
        self._curve = _LiveCurve(name, goal, history) if is_drawn else None
        if shown:
            print(agent.reading, file=stream)
        self._bar = tqdm(
            desc=name,
            initial=start,
            total=goal,
            file=stream,
            disable=not shown,
            unit_scale=True,
            ncols=100 if in_notebook() else None,
            mininterval=0.2 if in_notebook() or stream.isatty() else 10.0,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps [{elapsed}<{remaining}{postfix}]",
            postfix="compiling",
        )

    def compiled(self) -> None:
        self._bar.set_postfix_str("", refresh=False)
        self._bar.unpause()

    def show(self, steps: int) -> None:
        if self._rows_shown < len(self._history.rows):
            self._rows_shown, row = len(self._history.rows), self._history.rows[-1]
            returns = np.ravel(row["episode_return"])
            returns, speed = returns[np.isfinite(returns)], np.sum(row["steps_per_second"])
            score = f"return {returns.mean():.4g}, " if returns.size else ""
            self._bar.set_postfix_str(f"{score}{tqdm.format_sizeof(speed)} steps/s", refresh=False)
            if self._curve is not None and time.monotonic() >= self._curve.due:
                self._curve.draw()
        self._bar.update(min(steps, self._goal) - self._bar.n)

    def close(self) -> None:
        self._bar.close()
        if self._curve is not None:
            self._curve.draw()


class _LiveCurve:
    """The return so far, as a picture that replaces itself."""

    def __init__(self, name: str, goal: int, history: History) -> None:
        self._name, self._goal, self._history, self.due = name, goal, history, 0.0
        self._handle = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self) -> None:
        began, columns = time.monotonic(), self._history.columns()
        if len(columns["steps"]):
            by_run = (np.atleast_2d(columns[name].T) for name in ("steps", "episode_return"))
            curve = figures.Curve(self._name, *map(list, by_run))
            self._handle.update(
                figures.draw([curve], "episode_return", max(self._goal, columns["steps"].max()), "runs")
            )
        self.due = began + max((time.monotonic() - began) / _MOST_DRAWING_SHARE, 1.0)
