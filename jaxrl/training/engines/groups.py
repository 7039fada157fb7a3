"""The engine of a sweep."""

from contextlib import ExitStack, nullcontext

import jax
import numpy as np

from jaxrl._base import PyTree
from jaxrl.core import State
from jaxrl.experience import Source
from jaxrl.training.engines.base import Collecting, Engine, Status
from jaxrl.training.engines.stepped import Stepped, step_together


class Groups(Engine):
    """Several engines of a sweep, used as one. The last group of runs is padded, and `size` drops the padding."""

    def __init__(self, engines: list[Engine], size: int) -> None:
        self._engines, self._size, self.names = engines, size, engines[0].names

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        if stepped := [engine for engine in self._engines if isinstance(engine, Stepped)]:
            step_together(stepped, updates, collecting)
            return
        for engine in self._engines:
            engine.advance(updates)
        self.copying_seconds = sum(engine.copying_seconds for engine in self._engines)

    def prepare(self) -> None:
        for engine in self._engines:
            engine.prepare()

    def read(self) -> Status:
        return self._joined([engine.read() for engine in self._engines])

    def fetch_state(self, copy: bool) -> State:
        return self._joined([engine.fetch_state(copy=False) for engine in self._engines])

    def clear_tally(self) -> None:
        for engine in self._engines:
            engine.clear_tally()

    def host_metrics(self) -> dict[str, np.ndarray]:
        by_run = [engine.host_metrics() for engine in self._engines]
        names = {name for metrics in by_run for name in metrics}
        return {name: np.array([metrics.get(name, np.nan) for metrics in by_run], np.float32) for name in names}

    def running_sources(self) -> list[Source]:
        return [source for engine in self._engines for source in engine.running_sources()]

    def close(self) -> None:
        with ExitStack() as closing:  # If one fails to close, the others are still closed.
            for engine in self._engines:
                closing.callback(engine.close)

    def _joined(self, trees: list[PyTree]) -> PyTree:
        join = np.stack if isinstance(self._engines[0], Stepped) else np.concatenate
        return jax.tree.map(lambda *leaves: join(leaves)[: self._size], *trees)
