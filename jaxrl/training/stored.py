"""What a checkpoint gives without its agent, which may have the user's own code in it."""

import dataclasses
import functools
from typing import NoReturn

import numpy as np

from jaxrl._base import Json, PyTree, records, trees
from jaxrl._base.counter import Counter
from jaxrl._base.records import CustomPartError
from jaxrl.core import Fault
from jaxrl.policies import AnyPolicy
from jaxrl.training import checkpoint as checkpoints
from jaxrl.training.best import Best
from jaxrl.training.checkpoint import Checkpoint
from jaxrl.training.grid import Grid
from jaxrl.training.history import History


@dataclasses.dataclass
class Stored:
    """Stands in for a `Snapshot` whose agent cannot be rebuilt.

    Attributes:
        reason: the message of the error that is raised by whatever needs the agent.
        run: picks one run of a sweep.
    """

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

    def settings(self) -> Json:
        return self.checkpoint.description["settings"]

    @functools.cached_property
    def grid(self) -> Grid | None:
        """The sweep's grid. A swept value that is the user's own object is shown by position, such as "env[0]"."""
        description, arrays = self.checkpoint
        if self.run is not None:
            return None
        if (sweep := description["sweep"]) is not None:
            with checkpoints.interpreting():
                lists = [
                    [name, [f"{name}[{k}]" if _is_custom(value, arrays) else value for k, value in enumerate(values)]]
                    for name, values in sweep["lists"]
                ]
            description = description | {"sweep": sweep | {"lists": lists}}
        return Grid.from_checkpoint(Checkpoint(description, arrays))

    @functools.cached_property
    def history(self) -> History:
        history = History(self.checkpoint.section("metrics"))
        return history if self.run is None else history.of_run(self.run)

    @property
    def steps(self) -> Counter:
        return self._own(Counter(self._state["steps/words"]))

    @property
    def fault(self) -> Fault:
        return self._own(Fault(self._state["fault/name"], self._state["fault/place"]))

    def policy(self) -> AnyPolicy:
        return self._own(self._policies())

    @property
    def best(self) -> Best | None:
        return self._own(Best.from_checkpoint(self.checkpoint, self._policies))

    @property
    def _state(self) -> dict[str, PyTree]:
        return self.checkpoint.section("state")

    def _policies(self) -> AnyPolicy:
        try:
            with checkpoints.interpreting():
                policy = records.decode(self.checkpoint.description["policy"], self.checkpoint.arrays)
                if not isinstance(policy, AnyPolicy):
                    raise TypeError(f"the policy is a {type(policy).__name__}")
                return policy
        except CustomPartError as error:  # `reason` may name another part, such as the env, which a policy can spare.
            raise CustomPartError(f"{error}; to load it all, use jaxrl.load(path, agent=agent).") from None

    def _own(self, tree: PyTree) -> PyTree:
        return tree if self.run is None else trees.take(tree, self.run)


def _is_custom(data: Json, arrays: dict[str, np.ndarray]) -> bool:
    try:
        records.decode(data, arrays)
    except CustomPartError:
        return True
    return False
