"""Running many updates at a time: one run or a group of runs, compiled or with a host env."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl._base.counter import Counter
from jaxrl.backend import compiler, devices, sharding, trace_cache
from jaxrl.core import agent as agents
from jaxrl.core.agent import Agent
from jaxrl.core.faults import Fault
from jaxrl.training.history import Tally

_RUNS = "runs"
_step = jax.jit(agents.step)


class Status(NamedTuple):
    """The little that the loop looks at between chunks, on the host. In a sweep it has a leading axis of runs."""

    steps: Counter
    updates: Counter
    fault: Fault
    tally: Tally


class Engine:
    """Takes over a state and a tally, whose buffers `advance` reuses for the next ones."""

    agent: Any
    state: Any
    tally: Any
    names: list[str]

    def advance(self, updates: int) -> None:
        """Start that many updates. With 0 it only compiles."""
        raise NotImplementedError

    def read(self) -> Status:
        """Wait for the updates."""
        return devices.fetch(Status(self.state.steps, self.state.updates, self.state.fault, self.tally))

    def fetch_state(self, copy: bool) -> Any:
        return devices.fetch(self.state, copy)

    def clear_tally(self) -> None:
        self.tally = Tally.empty(len(self.names), np.shape(self.tally.updates))

    def close(self) -> None:
        """Free what is not memory."""


def _canonical(agent: Agent) -> Agent:
    """Leaves as arrays, so that an agent from a file, a builder or `replace` finds the same compiled program."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.dtypes.result_type(leaf)), agent)


@trace_cache.cached_json
def metric_names(agent: Agent, state: Any) -> list[str]:
    if agent.on_host:
        return sorted(jax.eval_shape(agents.update, agent, state, agents.blank_rollout(agent, state))[1])
    return sorted(_step.eval_shape(agent, state)[1])


@trace_cache.cached(lambda agent, state, tally, updates: (state, tally))
def run_updates(agent: Agent, state: Any, tally: Tally, updates: Array) -> tuple[Any, Tally]:
    def update(carry: tuple[Any, Any, Tally]) -> tuple[Any, Any, Tally]:
        state, metrics = _step(agent, carry[1])
        return carry[0] + 1, sharding.replicate(state), sharding.replicate(carry[2].add(metrics))

    # The count is an argument, so that chunks of any length, in any run, share one program.
    return jax.lax.while_loop(lambda carry: (carry[0] < updates) & ~carry[1].fault.found, update, (0, state, tally))[1:]


def _has_small_updates(agent: Agent) -> bool:
    return agent.steps_per_update <= 4096 and agent.working_bytes() <= 2**23


@functools.cache
def _jitted(function: Callable[..., Any], is_small: bool, **options: Any) -> Any:
    """`function(agent, state, ...)` compiled for training, with the state donated."""
    return jax.jit(function, donate_argnums=1, compiler_options=compiler.for_training(is_small), **options)


class Compiled(Engine):
    """One run of a JAX env, spread over `count` devices."""

    def __init__(self, agent: Agent, state: Any, tally: Tally | None, count: int) -> None:
        self._mesh, self._run = devices.mesh(count, sharding.ENVS), self._program(agent)
        self.agent, self.state = devices.place((_canonical(agent), state), self._mesh, PartitionSpec())
        with jax.set_mesh(self._mesh):
            self.names = metric_names(self.agent, self.state)
        self.tally = devices.place(tally or Tally.empty(len(self.names)), self._mesh, PartitionSpec())

    @classmethod
    def lower_ahead(cls, agent: Agent, shapes: Any, count: int) -> None:
        """Trace and lower the updates, into JAX's own cache, for a state of these `shapes` that is yet to be made."""
        mesh = devices.mesh(count, sharding.ENVS)
        whole = jax.NamedSharding(mesh, PartitionSpec())

        def placed(tree: Any) -> Any:
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=whole), tree)

        with jax.set_mesh(mesh):
            arguments = placed((_canonical(agent), shapes))
            cls._program(agent).lower(*arguments, placed(Tally.empty(len(metric_names(*arguments)))), np.int32(0))

    def advance(self, updates: int) -> None:
        with jax.set_mesh(self._mesh):
            self.state, self.tally = self._run(self.agent, self.state, self.tally, np.int32(updates))

    def clear_tally(self) -> None:
        self.tally = devices.place(Tally.empty(len(self.names)), self._mesh, PartitionSpec())

    @staticmethod
    def _program(agent: Agent) -> Any:
        return _jitted(run_updates, _has_small_updates(agent), out_shardings=PartitionSpec())


def _step_many(stacked: Agent, states: Any) -> tuple[Any, agents.Metrics]:
    """A CPU multiplies one run's matrices faster than a batch of them, so it batches only the acting."""
    if jax.default_backend() != "cpu":
        return jax.vmap(_step)(stacked, states)
    return jax.lax.map(lambda run: agents.update(*run), (stacked, *jax.vmap(agents.collect)(stacked, states)))


def _run_many(stacked: Agent, states: Any, tallies: Tally, updates: Array, mesh: Mesh) -> tuple[Any, Tally]:
    def on_one_device(stacked: Agent, states: Any, tallies: Tally, updates: Array) -> tuple[Any, Tally]:
        def update(_: Array, carry: tuple[Any, Tally]) -> tuple[Any, Tally]:
            states, metrics = _step_many(stacked, carry[0])
            return states, jax.vmap(Tally.add)(carry[1], metrics)

        return jax.lax.fori_loop(0, updates, update, (states, tallies))

    runs = PartitionSpec(_RUNS)
    mapped = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(runs, runs, runs, PartitionSpec()), out_specs=runs, check_vma=False
    )
    kept = trace_cache.cached(lambda stacked, states, tallies, updates: (states, tallies))
    return kept(mapped)(stacked, states, tallies, updates)


class Vectorized(Engine):
    """Runs of a JAX env under `vmap`, shared out among `count` devices. With `offload` they rest in host memory."""

    def __init__(
        self, stacked: Agent, states: Any, tallies: Tally | None, names: list[str], count: int, offload: bool
    ) -> None:
        self._mesh, self._offload, self.names = devices.mesh(count, _RUNS), offload, names
        self._run = _jitted(_run_many, _has_small_updates(stacked), static_argnums=4)
        self.agent, self.state = self._place(stacked), states if offload else self._place(states)
        self.tally = self._place(tallies or Tally.empty(len(names), states.key.shape[:1]))

    def advance(self, updates: int) -> None:
        states = self._place(self.state) if self._offload else self.state
        states, self.tally = self._run(self.agent, states, self.tally, np.int32(updates), self._mesh)
        self.state = devices.fetch(states) if self._offload else states

    def clear_tally(self) -> None:
        self.tally = self._place(Tally.empty(len(self.names), self.tally.updates.shape))

    def _place(self, tree: Any) -> Any:
        return devices.place(tree, self._mesh, PartitionSpec(_RUNS))


@functools.partial(jax.jit, donate_argnums=1)
@trace_cache.cached(lambda agent, state, rollout, tally: (state, tally))
def _learn(agent: Agent, state: Any, rollout: Any, tally: Tally) -> tuple[Any, Tally]:
    state, metrics = agents.update(agent, state, rollout)
    return state, tally.add(metrics)


class OnHost(Engine):
    """One run of a host env. It opens envs of its own, and closes them."""

    def __init__(self, agent: Any, state: Any, tally: Tally | None) -> None:
        self.agent = jax.device_put(_canonical(agent)).replace(env=dataclasses.replace(agent.env))
        state = jax.tree.map(lambda leaf: leaf if isinstance(leaf, Array) else jnp.array(leaf), state)
        self.state = jax.device_put(state, state.key.sharding)
        self.names = metric_names(self.agent, self.state)
        self.tally = tally or Tally.empty(len(self.names))

    def advance(self, updates: int) -> None:
        # An array that is tied to its device and one that is not would each get a program of their own.
        self.tally = jax.device_put(self.tally, self.state.key.sharding)
        if not updates:
            self.agent.env.live(self.agent.num_envs)
            _learn.lower(self.agent, self.state, agents.blank_rollout(self.agent, self.state), self.tally).compile()
        for _ in range(updates):
            if np.asarray(self.state.fault.name)[0]:
                break
            state, rollout = agents.collect(self.agent, self.state)
            self.state, self.tally = _learn(self.agent, state, rollout, self.tally)

    def close(self) -> None:
        self.agent.env.close()


class Groups(Engine):
    """The engines of a sweep as one. The last group is padded to the size of the rest, and `size` drops the padding."""

    def __init__(self, engines: list[Engine], size: int) -> None:
        self._engines, self._size, self.names = engines, size, engines[0].names

    def advance(self, updates: int) -> None:
        for engine in self._engines:
            engine.advance(updates)

    def read(self) -> Status:
        return self._joined([engine.read() for engine in self._engines])

    def fetch_state(self, copy: bool) -> Any:
        return self._joined([engine.fetch_state(copy=False) for engine in self._engines])

    def clear_tally(self) -> None:
        for engine in self._engines:
            engine.clear_tally()

    def close(self) -> None:
        for engine in self._engines:
            engine.close()

    def _joined(self, trees: list[Any]) -> Any:
        join = np.stack if isinstance(self._engines[0], OnHost) else np.concatenate
        return jax.tree.map(lambda *leaves: join(leaves)[: self._size], *trees)
