"""Learning from one behaviour's trajectories as they come."""

import concurrent.futures
import functools
from typing import Any

import jax
import numpy as np

from jaxrl._base import Metrics, PyTree, keys
from jaxrl.backend import compiler, memory
from jaxrl.config import limits
from jaxrl.core import State, stepping
from jaxrl.experience import Rollout
from jaxrl.experience.unity import trajectories
from jaxrl.experience.unity.player import Row
from jaxrl.training.engines.base import canonical, has_small_updates, jitted
from jaxrl.unity.agents import LiveAgent


class Learner:
    """An agent, its state, and the rows that it has not learned from yet.

    `learn` only starts the updates, so that they run while the game takes its step. `finish` waits for them.
    """

    def __init__(self, agent: LiveAgent, seed: int) -> None:
        self.agent, self._coefficients = agent, jax.device_put(canonical(agent))
        limits.check_memory(self._coefficients, 1)
        self.state = stepping.init(self._coefficients, keys.from_seed(seed))
        self._column: list[Row | None] = []
        self._valid = 0
        self._programs: dict[int, concurrent.futures.Future[jax.stages.Compiled]] = {}
        self._started: list[Metrics] = []

    def add(self, rows: list[Row]) -> None:
        trajectories.append(self._column, rows, self.agent.rows_per_sequence)
        self._valid += len(rows)
        if not self._programs:  # The first update compiles while the game fills the buffer.
            self._program(self.agent.length_for(0), rows[0])

    @property
    def is_learning(self) -> bool:
        return bool(self._started)

    def learn(self) -> None:
        """Start the updates that are due."""
        while self.agent.is_due(len(self._column), self._valid):
            length = self.agent.length_for(len(self._column))
            taken, self._column = self._column[:length], self._column[length:]
            rows = [row for row in taken if row is not None]
            program, self._valid = self._program(length, rows[0]).result(), self._valid - len(rows)
            rollout = trajectories.as_rollout(self.agent.env_spec, [taken], length)
            self.state, metrics = program(self._coefficients, self.state, rollout)
            self._started.append(metrics)

    def finish(self) -> list[dict[str, float]]:
        """The metrics of each update that has been started and has made a gradient step."""
        finished = [{name: float(np.asarray(value)) for name, value in each.items()} for each in self._started]
        self._started = []
        if finished and finished[-1]["has_fault"]:
            self.state.fault.raise_if_found(f"The last checkpoint of {self.agent.env_spec.name} is kept.")
        return [metrics for metrics in finished if metrics["gradient_steps"]]

    def _program(self, length: int, example: Row) -> concurrent.futures.Future[jax.stages.Compiled]:
        """The update for rollouts of `length` rows like the `example`, which compiles in another thread."""
        if length not in self._programs:
            one = trajectories.as_rollout(self.agent.env_spec, [[example]], 1)
            shapes = jax.tree.map(lambda row: jax.ShapeDtypeStruct((length, *row.shape[1:]), row.dtype), one)
            with compiler.without_garbage_collection():
                lowered = jitted(_update, has_small_updates(self.agent)).lower(self._coefficients, self.state, shapes)
            self._programs[length] = _compiling().submit(_compiled, lowered)
        return self._programs[length]


def _update(agent: Any, state: State, rollout: Rollout) -> tuple[PyTree, Metrics]:
    after, metrics = stepping.update(agent, state, rollout)
    made = agent.gradient_steps_of(after) - agent.gradient_steps_of(state)
    return after, metrics | {"gradient_steps": made, "has_fault": after.fault.found}


def _compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    memory.check_program(compiled := lowered.compile())
    return compiled


@functools.cache
def _compiling() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(1)
