"""The engines of a JAX env, whose updates are compiled whole: for one run, and for many under `vmap`."""

import time
from contextlib import nullcontext

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl._base import Metrics, PyTree
from jaxrl.backend import devices, forms, memory, sharding, trace_cache
from jaxrl.core import Agent, State, stepping
from jaxrl.training.engines.base import (
    Collecting,
    Engine,
    canonical,
    has_small_updates,
    jitted,
    jitted_step,
    metric_names,
)
from jaxrl.training.history import Tally

RUNS = "runs"


@trace_cache.cached(lambda agent, state, tally, updates: (state, tally))
def run_updates(agent: Agent, state: State, tally: Tally, updates: Array) -> tuple[State, Tally]:
    def update(carry: tuple[PyTree, State, Tally]) -> tuple[PyTree, State, Tally]:
        state, metrics = jitted_step(agent, carry[1])
        return carry[0] + 1, sharding.replicate(state), sharding.replicate(carry[2].add(metrics))

    if not forms.loops_over_updates():
        return update((0, state, tally))[1:]
    # The count is an argument, so that chunks of any length, in any run, share one program.
    return jax.lax.while_loop(lambda carry: (carry[0] < updates) & ~carry[1].fault.found, update, (0, state, tally))[1:]


def _calls(updates: int) -> list[np.int32]:
    """The count for each call of `run_updates` or `run_many`. Where they do not loop, a call makes one update."""
    return [np.int32(updates)] if forms.loops_over_updates() else [np.int32(1)] * updates


class Compiled(Engine):
    """One run of a JAX env, spread over `count` devices."""

    def __init__(self, agent: Agent, state: State, tally: Tally | None, count: int) -> None:
        self._mesh, self._run = devices.mesh(count, sharding.ENVS), self._program(agent)
        self.agent, self.state = devices.place((canonical(agent), state), self._mesh, PartitionSpec())
        with jax.set_mesh(self._mesh):
            self.names = metric_names(self.agent, self.state)
        self.tally = devices.place(Tally.continued(tally, len(self.names)), self._mesh, PartitionSpec())

    @classmethod
    def lower_ahead(cls, agent: Agent, shapes: State, count: int) -> None:
        """Trace and lower the updates into JAX's cache, while the first state, of these `shapes`, is being made."""
        mesh = devices.mesh(count, sharding.ENVS)
        whole = jax.NamedSharding(mesh, PartitionSpec())

        def placed(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), tree)

        with jax.set_mesh(mesh):
            arguments = placed((canonical(agent), shapes))
            cls._program(agent).lower(*arguments, placed(Tally.empty(len(metric_names(*arguments)))), np.int32(0))

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        with jax.set_mesh(self._mesh):
            for count in _calls(updates):
                self.state, self.tally = self._run(self.agent, self.state, self.tally, count)

    def prepare(self) -> None:
        with jax.set_mesh(self._mesh):
            program = self._run.lower(self.agent, self.state, self.tally, np.int32(1)).compile()
        memory.check_program(program, len(self._mesh.local_devices))
        self.advance(0)

    def clear_tally(self) -> None:
        self.tally = devices.place(Tally.empty(len(self.names)), self._mesh, PartitionSpec())

    @staticmethod
    def _program(agent: Agent) -> jax.stages.Wrapped:
        return jitted(run_updates, has_small_updates(agent), out_shardings=PartitionSpec())


def _step_many(stacked: Agent, states: State) -> tuple[State, Metrics]:
    return forms.map_runs(stepping.update, stacked, *jax.vmap(stepping.collect_for_update)(stacked, states))


def run_many(stacked: Agent, states: State, tallies: Tally, updates: Array, mesh: Mesh) -> tuple[State, Tally]:
    def on_one_device(stacked: Agent, states: State, tallies: Tally, updates: Array) -> tuple[State, Tally]:
        def update(_: Array, carry: tuple[State, Tally]) -> tuple[State, Tally]:
            states, metrics = _step_many(stacked, carry[0])
            return states, jax.vmap(Tally.add)(carry[1], metrics)

        if not forms.loops_over_updates():
            return update(updates, (states, tallies))
        return jax.lax.fori_loop(0, updates, update, (states, tallies))

    runs = PartitionSpec(RUNS)
    mapped = sharding.shard_map(on_one_device, (runs, runs, runs, PartitionSpec()), runs, mesh)
    cached = trace_cache.cached(lambda stacked, states, tallies, updates: (states, tallies))
    return cached(mapped)(stacked, states, tallies, updates)


class Vectorized(Engine):
    """Runs of a JAX env under `vmap`, divided among `count` devices. `offload` keeps idle states in host memory."""

    def __init__(
        self, stacked: Agent, states: State, tallies: Tally | None, names: list[str], count: int, offload: bool
    ) -> None:
        self._mesh, self._offload, self.names = devices.mesh(count, RUNS), offload, names
        self._run = jitted(run_many, has_small_updates(stacked), static_argnums=4)
        self.agent, self.state = self._place(stacked), states if offload else self._place(states)
        self.tally = self._place(Tally.continued(tallies, len(names), states.key.shape[:1]))

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        began = time.monotonic()
        states = self._placed_states()
        placing = time.monotonic() - began
        for count in _calls(updates):
            states, self.tally = self._run(self.agent, states, self.tally, count, self._mesh)
        self.state = states
        if self._offload:
            jax.block_until_ready(states)
            began = time.monotonic()
            self.state = devices.fetch(states)
            self.copying_seconds = placing + time.monotonic() - began

    def prepare(self) -> None:
        program = self._run.lower(self.agent, self._placed_states(), self.tally, np.int32(1), self._mesh).compile()
        memory.check_program(program, len(self._mesh.local_devices))
        if forms.loops_over_updates():
            self.advance(0)

    def clear_tally(self) -> None:
        self.tally = self._place(Tally.empty(len(self.names), self.tally.updates.shape))

    def _placed_states(self) -> State:
        return jax.block_until_ready(self._place(self.state)) if self._offload else self.state

    def _place(self, tree: PyTree) -> PyTree:
        return devices.place(tree, self._mesh, PartitionSpec(RUNS))
