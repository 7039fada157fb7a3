"""Running many updates at a time: one run or a group of runs, compiled whole or stepped from Python."""

import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl._base import Metrics, PyTree
from jaxrl._base.counter import Counter
from jaxrl.backend import compiler, devices, forms, memory, sharding, trace_cache
from jaxrl.core import Agent, Fault, State, stepping
from jaxrl.experience import Rollout, Source
from jaxrl.training.history import HostTally, Tally

RUNS = "runs"
_step = jax.jit(stepping.step)
Collecting = Callable[[], AbstractContextManager[None]]


class Status(NamedTuple):
    """The little that the loop looks at between chunks, on the host. In a sweep it has a leading axis of runs."""

    steps: Counter
    updates: Counter
    fault: Fault
    tally: Tally


class Engine:
    """Takes over a state and a tally, whose buffers `advance` reuses for the next ones.

    Attributes:
        copying_seconds: what the last `advance` spent on moving states, which is the same for any number of updates.
    """

    agent: Agent
    state: State
    tally: Tally
    names: list[str]
    copying_seconds = 0.0

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        """Start that many updates. Envs on the host step within `collecting()`, where the state is between updates."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Compile, and open any envs."""
        self.advance(0)

    def read(self) -> Status:
        """Wait for the updates."""
        return devices.fetch(Status(self.state.steps, self.state.updates, self.state.fault, self.tally))

    def fetch_state(self, copy: bool) -> State:
        return devices.fetch(self.state, copy)

    def clear_tally(self) -> None:
        self.tally = Tally.empty(len(self.names), np.shape(self.tally.updates))

    def host_metrics(self) -> dict[str, np.ndarray]:
        """The means of what host envs have said about their episodes since the tally was cleared."""
        return {}

    def running_sources(self) -> list[Source]:
        """That of each run, if the engine has opened envs of its own."""
        return []

    def close(self) -> None:
        """Free what is not memory."""


def _canonical(agent: Agent) -> Agent:
    """Leaves as arrays, so that an agent from a file, a builder or `replace` finds the same compiled program."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.dtypes.result_type(leaf)), agent)


@trace_cache.cached_json
def metric_names(agent: Agent, state: State) -> list[str]:
    if not agent.source.is_traceable:
        return sorted(jax.eval_shape(stepping.update, agent, state, stepping.blank_rollout(agent, state))[1])
    return sorted(_step.eval_shape(agent, state)[1])


@trace_cache.cached(lambda agent, state, tally, updates: (state, tally))
def run_updates(agent: Agent, state: State, tally: Tally, updates: Array) -> tuple[State, Tally]:
    def update(carry: tuple[PyTree, State, Tally]) -> tuple[PyTree, State, Tally]:
        state, metrics = _step(agent, carry[1])
        return carry[0] + 1, sharding.replicate(state), sharding.replicate(carry[2].add(metrics))

    if not forms.loops_over_updates():
        return update((0, state, tally))[1:]
    # The count is an argument, so that chunks of any length, in any run, share one program.
    return jax.lax.while_loop(lambda carry: (carry[0] < updates) & ~carry[1].fault.found, update, (0, state, tally))[1:]


def _calls(updates: int) -> list[np.int32]:
    """The count for each call of `run_updates` or `run_many`. Where they do not loop, a call makes one update."""
    return [np.int32(updates)] if forms.loops_over_updates() else [np.int32(1)] * updates


def _has_small_updates(agent: Agent) -> bool:
    return agent.steps_per_update <= 4096 and agent.working_bytes() <= 2**23


@functools.cache
def _jitted(function: Callable[..., PyTree], is_small: bool, **options: PyTree) -> jax.stages.Wrapped:
    """`function(agent, state, ...)` compiled for training, with the state donated."""
    return jax.jit(function, donate_argnums=1, compiler_options=compiler.for_training(is_small), **options)


class Compiled(Engine):
    """One run of a JAX env, spread over the devices of `mesh`."""

    def __init__(self, agent: Agent, state: State, tally: Tally | None, mesh: Mesh) -> None:
        self._mesh, self._run = mesh, self._program(agent)
        self.agent, self.state = devices.place((_canonical(agent), state), self._mesh, PartitionSpec())
        with jax.set_mesh(self._mesh):
            self.names = metric_names(self.agent, self.state)
        self.tally = devices.place(Tally.continued(tally, len(self.names)), self._mesh, PartitionSpec())

    @classmethod
    def lower_ahead(cls, agent: Agent, shapes: State, mesh: Mesh) -> None:
        """Trace and lower the updates, into JAX's own cache, for a state of these `shapes` that is yet to be made."""
        whole = jax.NamedSharding(mesh, PartitionSpec())

        def placed(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), tree)

        with jax.set_mesh(mesh):
            arguments = placed((_canonical(agent), shapes))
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
        return _jitted(run_updates, _has_small_updates(agent), out_shardings=PartitionSpec())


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
    """Runs of a JAX env under `vmap`, shared out among `count` devices. With `offload` they rest in host memory."""

    def __init__(
        self, stacked: Agent, states: State, tallies: Tally | None, names: list[str], count: int, offload: bool
    ) -> None:
        self._mesh, self._offload, self.names = devices.mesh(count, RUNS), offload, names
        self._run = _jitted(run_many, _has_small_updates(stacked), static_argnums=4)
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


@trace_cache.cached(lambda agent, state, rollout, tally: (state, tally))
def _learn(agent: Agent, state: State, rollout: Rollout, tally: Tally) -> tuple[State, Tally]:
    state, metrics = stepping.update(agent, state, rollout)
    return state, tally.add(metrics)


class Stepped(Engine):
    """One run whose source is stepped from Python. It opens envs of its own, and closes them."""

    def __init__(self, agent: Agent, state: State, tally: Tally | None) -> None:
        self.agent = jax.device_put(_canonical(agent))
        state = jax.tree.map(lambda leaf: leaf if isinstance(leaf, Array) else jnp.array(leaf), state)
        self.state = jax.device_put(state, state.key.sharding)
        self.names = metric_names(self.agent, self.state)
        self.tally, self._is_open = Tally.continued(tally, len(self.names)), False
        self.host_tally, self.learn = HostTally(), _jitted(_learn, _has_small_updates(agent))

    def prepare(self) -> None:
        self.agent, self._is_open = self.agent.replace(env=self.agent.source.open(self.agent.num_envs)), True
        self.advance(0)
        blank = stepping.blank_rollout(self.agent, self.state)
        memory.check_program(self.learn.lower(self.agent, self.state, blank, self.tally).compile())

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        _step_together([self], updates, collecting)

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


def _step_together(engines: list[Stepped], updates: int, collecting: Collecting) -> None:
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


class Groups(Engine):
    """The engines of a sweep as one. The last group is padded to the size of the rest, and `size` drops the padding."""

    def __init__(self, engines: list[Engine], size: int) -> None:
        self._engines, self._size, self.names = engines, size, engines[0].names

    def advance(self, updates: int, collecting: Collecting = nullcontext) -> None:
        if stepped := [engine for engine in self._engines if isinstance(engine, Stepped)]:
            _step_together(stepped, updates, collecting)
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
        with ExitStack() as closing:  # One that raises does not keep the others open.
            for engine in self._engines:
                closing.callback(engine.close)

    def _joined(self, trees: list[PyTree]) -> PyTree:
        join = np.stack if isinstance(self._engines[0], Stepped) else np.concatenate
        return jax.tree.map(lambda *leaves: join(leaves)[: self._size], *trees)
