"""Where a run's time has gone, in the form of ML-Agents' `timers.json`."""

import collections
import time
from collections.abc import Mapping

import jaxrl
from jaxrl.config.layers import Layer


class Timers:
    """Each `lap` counts the time since the one before it."""

    def __init__(self) -> None:
        self._started_on = time.time()
        self.started = self._last = time.monotonic()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._counts: collections.Counter[str] = collections.Counter()

    def lap(self, name: str) -> None:
        now = time.monotonic()
        self._seconds[name], self._last = self._seconds[name] + now - self._last, now
        self._counts[name] += 1

    def report(self, histories: Mapping[str, Mapping[str, list[tuple[int, float]]]]) -> Layer:
        """`histories` has the summaries of each behaviour, which become ML-Agents' gauges."""
        gauges = {}
        for behavior, history in histories.items():
            for tag, points in history.items():
                name = f"{behavior}.{tag}.mean".replace("/", ".").replace(" ", "")
                values = [value for _, value in points]
                gauges[name] = {"value": values[-1], "min": min(values), "max": max(values), "count": len(values)}
        total = time.monotonic() - self.started
        times = {"start_time_seconds": str(int(self._started_on)), "end_time_seconds": str(int(time.time()))}
        return {
            "name": "root",
            "gauges": gauges,
            "metadata": {"timer_format_version": "0.1.0", "jaxrl_version": jaxrl.__version__, **times},
            "total": total,
            "count": 1,
            "self": total - sum(self._seconds.values()),
            "children": {x: {"total": y, "count": self._counts[x], "self": y} for x, y in self._seconds.items()},
        }
