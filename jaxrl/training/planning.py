"""How a run or a sweep is laid out on the devices."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxrl._base import keys
from jaxrl._base.errors import UsageError
from jaxrl.backend import compiler, sharding
from jaxrl.core import agent as agents
from jaxrl.core.agent import Agent
from jaxrl.training import engines
from jaxrl.training.grid import Grid, stack
from jaxrl.training.snapshot import Snapshot

_CPU_GROUP_BYTES = 2**24  # Of the runs that one core takes at a time. More would fall out of the cache.
_MOST_BYTES_COPIED = 16 * 2**20


def first_state(agent: Agent, seed: int) -> Any:
    """A run's first state. The program that makes it compiles while the updates are traced."""
    agent.check_memory(1)
    if not agent.on_host:
        any_key = jax.ShapeDtypeStruct((2,), np.uint32)
        with (
            compiler.without_garbage_collection(),
            compiler.compile_in_background(agents.compiled_init().lower(agent, any_key)),
        ):
            shapes = agents.state_shapes(agent)
            engines.Compiled.lower_ahead(agent, shapes, devices_for(agent, shapes))
    return agents.init(agent, keys.from_seed(seed))


def first_states(agent: Agent, grid: Grid) -> Any:
    """Each run's first state, stacked on the host. They are made in groups, so that few are ever there twice."""
    stacked, shapes = grid.stacked(agent), agents.state_shapes(grid.agents(agent)[0])
    by_seed = np.array([keys.store(keys.from_seed(seed)) for seed in grid.seeds])
    states = jax.tree.map(lambda leaf: np.empty((len(grid), *leaf.shape), leaf.dtype), shapes)
    for index in _groups(len(grid), runs_per_device(len(grid), _bytes(shapes), _MOST_BYTES_COPIED)):
        made = agents.compiled_init(batched=True)(_rows(stacked, index), by_seed[index % len(by_seed)])
        for whole, part in zip(jax.tree.leaves(states), jax.tree.leaves(made), strict=True):
            whole[index] = part
    return states


def make_engine(snapshot: Snapshot) -> engines.Engine:
    agent, state, tally = snapshot.agent, snapshot.state, snapshot.tally
    if agent.on_host and jax.process_count() > 1:
        raise UsageError(f"{agent.env_spec.name} runs on the host, so it cannot be spread over several processes.")
    if snapshot.grid is None and agent.on_host:
        return engines.OnHost(agent, state, tally)
    if snapshot.grid is None:
        return engines.Compiled(agent, state, tally, devices_for(agent, state))
    members, size = snapshot.grid.agents(agent), len(snapshot.grid)
    agent = members[0]
    if agent.on_host:
        return engines.Groups([engines.OnHost(members[k], *_rows((state, tally), k)) for k in range(size)], size)
    count = jax.device_count() if jax.process_count() > 1 else min(jax.device_count(), size)
    stacked, state_bytes = stack(members), _bytes(agents.state_shapes(agent))
    names = engines.metric_names(*_rows((stacked, state), 0))
    room = _CPU_GROUP_BYTES if jax.default_backend() == "cpu" else sharding.memory_bytes() // 2
    group = count * runs_per_device(math.ceil(size / count), state_bytes + agent.working_bytes(), room)
    offload = jax.default_backend() != "cpu" and size * state_bytes / count > sharding.memory_bytes() / 4
    vectorized = functools.partial(engines.Vectorized, names=names, count=count, offload=offload)
    return engines.Groups([vectorized(*_rows((stacked, state, tally), index)) for index in _groups(size, group)], size)


def is_small(state: Any) -> bool:
    """Whether a copy of `state` costs neither time nor memory worth a thought."""
    return _bytes(state) <= _MOST_BYTES_COPIED


def runs_per_device(runs: int, bytes_each: int, room: int) -> int:
    """How many of a device's `runs` go into one group, so that a group fits the `room` and the groups are even."""
    return math.ceil(runs / math.ceil(runs / max(room // bytes_each, 1)))


def devices_for(agent: Agent, state: Any) -> int:
    """The most devices among which both the envs and a minibatch divide."""
    rows, most = agent.rows_per_gradient_step(), jax.device_count()
    if jax.process_count() > 1:
        return most
    if jax.default_backend() == "cpu":
        # A core needs enough rows to pay for an exchange of gradients, and room for a state of its own.
        least_rows = 1024 if _bytes(jax.eval_shape(agent.policy, state)) < 200_000 else 128
        most = min(most, max(rows // least_rows, 1), max(16 * _MOST_BYTES_COPIED // _bytes(state), 1))
    return max(count for count in range(1, most + 1) if agent.num_envs % count == 0 and rows % count == 0)


def _groups(size: int, group: int) -> list[np.ndarray]:
    """range(`size`) in parts of `group`. The last repeats its last run, so that all share one program."""
    return [np.minimum(np.arange(start, start + group), size - 1) for start in range(0, size, group)]


def _rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
