"""The arguments of `train` that change what is shown and stored, but never what is learned."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jaxrl._base import UsageError, checks
from jaxrl.core import Agent
from jaxrl.training import tensorboard

_LOG_POINTS = 100
Callback = Callable[[dict[str, Any]], object]


@dataclasses.dataclass(frozen=True)
class Options:
    """`train` explains each."""

    progress: bool
    log_every: int | None
    eval_every: int | None
    checkpoint_seconds: float | None
    tensorboard: bool
    callback: Callback | None

    def check(self, agent: Agent, has_folder: bool) -> None:
        for name in ("log_every", "eval_every"):
            if getattr(self, name) is not None:
                checks.count(name, getattr(self, name))
        if self.checkpoint_seconds is not None:
            checks.number("checkpoint_seconds", self.checkpoint_seconds)
        if self.callback is not None and not callable(self.callback):
            raise UsageError(f"callback={self.callback!r} must be a function of a dict of metrics.")
        if self.eval_every and agent.source.fixed_num_envs:
            raise UsageError("eval_every needs envs of its own; pass an id or a callable in place of the vector env.")
        if checks.flag("tensorboard", self.tensorboard):
            if not has_folder:
                raise UsageError("tensorboard=True writes into the run's folder; give `out`.")
            tensorboard.writer_class()

    def updates_per_point(self, goal: int, steps_per_update: int) -> int:
        every = self.log_every or min(goal / _LOG_POINTS, self.eval_every or goal)
        return max(math.ceil(every / steps_per_update), 1)
