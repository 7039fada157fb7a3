"""The engine of an env that is stepped from Python."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.backend import memory, trace_cache
from jaxrl.core import Agent, State, stepping
from jaxrl.experience import Rollout, Source
from jaxrl.training.engines.base import Collecting, Engine, canonical, has_small_updates, jitted, metric_names
from jaxrl.training.history import HostTally, Tally


@trace_cache.cached(lambda agent, state, rollout, tally: (state, tally))
def _learn(agent: Agent, state: State, rollout: Rollout, tally: Tally) -> tuple[State, Tally]:
    state, metrics = stepping.update(agent, state, rollout)
    return state, tally.add(metrics)


class Stepped(Engine):
    """One run whose source is stepped from Python. It opens envs of its own, and closes them."""

    def __init__(self, agent: Agent, state: State, tally: Tally | None) -> None:
        self.agent = jax.device_put(canonical(agent))
        state = jax.tree.map(lambda leaf: leaf if isinstance(leaf, Array) else jnp.array(leaf), state)
        self.state = jax.device_put(state, state.key.sharding)
        self.names = metric_names(self.agent, self.state)
        self.tally, self._is_open = Tally.continued(tally, len(self.names)), False
        self.host_tally, self.learn = HostTally(), jitted(_learn, has_small_updates(agent))

    def prepare(self) -> None:
        self.agent, self._is_open = self.agent.replace(env=self.agent.source.open(self.agent.num_envs)), True
        self.advance(0)
        blank = stepping.blank_rollout(self.agent, self.state)
        memory.check_program(self.learn.lower(self.agent, self.state, blank, self.tally).compile())

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        step_together([self], updates, collecting)

    def clear_tally(self) -> None:
        super().clear_tally()
        self.host_tally.clear()

    def host_metrics(self) -> dict[str, np.ndarray]:
        return self.host_tally.summary()

    def running_sources(self) -> list[Source]:
        return [self.agent.source]

    def close(self) -> None:
        if self._is_open:
            self.agent.source.close()


def step_together(engines: list[Stepped], updates: int, collecting: Collecting) -> None:
    """All runs collect before any learns, so that they have made the same updates whenever an env fails."""
    for engine in engines:
        # An array that is tied to its device and one that is not would each get a program of their own.
        engine.tally = jax.device_put(engine.tally, engine.state.key.sharding)
    for _ in range(updates):
        if not (engines := [engine for engine in engines if not np.asarray(engine.state.fault.name)[0]]):
            break
        with collecting():
            collected = [stepping.collect_for_update(engine.agent, engine.state) for engine in engines]
        for engine, (state, rollout) in zip(engines, collected, strict=True):
            engine.host_tally.add(rollout)
            engine.state, engine.tally = engine.learn(
                engine.agent, state, rollout.replace(episode_metrics=None), engine.tally
            )
        del collected, rollout  # Large frames must be gone before the next ones are collected.
