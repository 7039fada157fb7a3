"""What a checkpoint gives without its agent, which may have the user's own code in it."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax

from jaxrl import records
from jaxrl.counter import Counter
from jaxrl.faults import Fault
from jaxrl.records import CustomPartError
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.best import Best
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.grid import Grid
from jaxrl.training.history import History


@dataclasses.dataclass
class Stored:
    """It answers as a `Snapshot` does, and with `reason` where that takes the agent. `run` picks one of a sweep."""

    checkpoint: Checkpoint
    reason: str = ""
    run: int | None = None

    def whole(self) -> NoReturn:
        raise CustomPartError(self.reason)

    def of_run(self, index: int) -> "Stored":
        return dataclasses.replace(self, run=index)

    @property
    def title(self) -> str:
        return f"{self.checkpoint.description['algorithm']} without its agent"

    def settings(self) -> Any:
        return self.checkpoint.description["settings"]

    @functools.cached_property
    def grid(self) -> Grid | None:
        return Grid.from_checkpoint(self.checkpoint) if self.run is None else None

    @functools.cached_property
    def history(self) -> History:
        history = History(self.checkpoint.section("metrics"))
        return history if self.run is None else history.of_run(self.run)

    @property
    def steps(self) -> Counter:
        return self._own(Counter(**self.checkpoint.section("state/steps")))  # type: ignore[arg-type]

    @property
    def fault(self) -> Fault:
        return self._own(Fault(**self.checkpoint.section("state/fault")))  # type: ignore[arg-type]

    def policy(self) -> Any:
        return self._own(self._policies())

    @property
    def best(self) -> Best | None:
        return self._own(Best.from_checkpoint(self.checkpoint, self._policies))

    def _policies(self) -> Any:
        try:
            with checkpoints.interpreting():
                return records.decode(self.checkpoint.description["policy"], self.checkpoint.arrays)
        except CustomPartError:
            raise CustomPartError(self.reason) from None

    def _own(self, tree: Any) -> Any:
        return tree if self.run is None else jax.tree.map(lambda leaf: leaf[self.run], tree)
