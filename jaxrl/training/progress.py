"""The progress bar, as plain text that works in a terminal, a notebook and a log file."""

import sys
from collections.abc import Mapping

import numpy as np
from tqdm import tqdm


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class Progress:
    """Counts one run's steps. A sweep shows the mean return of its runs, and the speed of all together."""

    def __init__(self, name: str, start: int, goal: int, shown: bool) -> None:
        stream = sys.stdout if in_notebook() else sys.stderr  # A notebook paints standard error red.
        self._bar = tqdm(
            desc=name,
            initial=start,
            total=max(goal, start),
            file=stream,
            disable=not shown,
            unit_scale=True,
            mininterval=0.2 if in_notebook() or stream.isatty() else 10.0,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps [{elapsed}<{remaining}{postfix}]",
        )

    def compiling(self) -> None:
        self._bar.set_postfix_str("compiling")

    def compiled(self) -> None:
        self._bar.set_postfix_str("", refresh=False)
        self._bar.unpause()

    def show(self, steps: int, row: Mapping[str, np.ndarray] | None) -> None:
        if row is not None:
            returns = np.ravel(row["episode_return"])
            returns, speed = returns[np.isfinite(returns)], np.sum(row["steps_per_second"])
            score = f"return {returns.mean():.4g}, " if returns.size else ""
            self._bar.set_postfix_str(f"{score}{tqdm.format_sizeof(speed)} steps/s", refresh=False)
        self._bar.update(min(steps, self._bar.total) - self._bar.n)

    def close(self) -> None:
        self._bar.close()
