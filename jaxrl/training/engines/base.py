"""The base class of the engines, which run many updates between two visits of the training loop."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import jax
import numpy as np

from jaxrl._base import PyTree
from jaxrl._base.counter import Counter
from jaxrl.backend import compiler, devices, trace_cache
from jaxrl.core import Agent, Fault, State, stepping
from jaxrl.experience import Source
from jaxrl.training.history import Tally

jitted_step = jax.jit(stepping.step)
Collecting = Callable[[], AbstractContextManager[None]]


class Status(NamedTuple):
    """What the loop reads on the host between chunks of updates. In a sweep it has a leading axis of runs."""

    steps: Counter
    updates: Counter
    fault: Fault
    tally: Tally


class Engine:
    """Runs updates on a state and a tally of metrics. It owns both, and `advance` reuses their buffers.

    Attributes:
        copying_seconds: what the last `advance` spent on moving states, which is the same for any number of updates.
    """

    agent: Agent
    state: State
    tally: Tally
    names: list[str]
    copying_seconds = 0.0

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        """Start `updates` updates. Host envs step inside `collecting()`, while the state is safe to save."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Compile, and open any envs."""
        self.advance(0)

    def read(self) -> Status:
        """Wait for the updates to finish, and return the status."""
        return devices.fetch(Status(self.state.steps, self.state.updates, self.state.fault, self.tally))

    def fetch_state(self, copy: bool) -> State:
        return devices.fetch(self.state, copy)

    def clear_tally(self) -> None:
        self.tally = Tally.empty(len(self.names), np.shape(self.tally.updates))

    def host_metrics(self) -> dict[str, np.ndarray]:
        """The means of the episode metrics that host envs have reported since the tally was cleared."""
        return {}

    def running_sources(self) -> list[Source]:
        """The source of each run, if the engine has opened envs of its own."""
        return []

    def close(self) -> None:
        """Close any envs that the engine has opened."""


def canonical(agent: Agent) -> Agent:
    """Make all leaves arrays, so that an agent from a file, a builder or `replace` uses the same compiled program."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.dtypes.result_type(leaf)), agent)


@trace_cache.cached_json
def metric_names(agent: Agent, state: State) -> list[str]:
    if not agent.source.is_traceable:
        return sorted(jax.eval_shape(stepping.update, agent, state, stepping.blank_rollout(agent, state))[1])
    return sorted(jitted_step.eval_shape(agent, state)[1])


def has_small_updates(agent: Agent) -> bool:
    return agent.steps_per_update <= 4096 and agent.working_bytes() <= 2**23


@functools.cache
def jitted(function: Callable[..., PyTree], is_small: bool, **options: PyTree) -> jax.stages.Wrapped:
    """`function(agent, state, ...)` compiled for training, with the state donated."""
    return jax.jit(function, donate_argnums=1, compiler_options=compiler.for_training(is_small), **options)
