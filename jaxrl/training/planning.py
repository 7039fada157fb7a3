"""How a run or a sweep is laid out on the devices."""

import functools
import math

import jax
import numpy as np

from jaxrl._base import UsageError, keys, trees
from jaxrl.backend import compiler, memory
from jaxrl.backend.memory import size_in_bytes
from jaxrl.core import Agent, State, stepping
from jaxrl.training import engines
from jaxrl.training.grid import Grid, stack
from jaxrl.training.snapshot import Snapshot

_MOST_BYTES_COPIED = 16 * 2**20


def first_state(agent: Agent, seed: int) -> State:
    """A run's first state. The program that makes it compiles while the updates are traced."""
    agent.check_memory(1)
    if agent.source.is_traceable:
        any_key = jax.ShapeDtypeStruct((2,), np.uint32)
        with (
            compiler.without_garbage_collection(),
            compiler.compile_in_background(stepping.compiled_init().lower(agent, any_key)),
        ):
            shapes = stepping.state_shapes(agent)
            engines.Compiled.lower_ahead(agent, shapes, devices_for(agent, shapes))
    return stepping.init(agent, keys.from_seed(seed))


def first_states(agent: Agent, grid: Grid) -> State:
    """Each run's first state, stacked on the host. They are made in groups to limit the peak memory."""
    stacked, shapes = grid.stacked(agent), stepping.state_shapes(grid.agents(agent)[0])
    by_seed = np.array([keys.store(keys.from_seed(seed)) for seed in grid.seeds])
    states = jax.tree.map(lambda leaf: np.empty((len(grid), *leaf.shape), leaf.dtype), shapes)
    for index in _groups(len(grid), runs_per_device(len(grid), size_in_bytes(shapes), _MOST_BYTES_COPIED)):
        made = stepping.compiled_init(batched=True)(trees.take(stacked, index), by_seed[index % len(by_seed)])
        for whole, part in zip(jax.tree.leaves(states), jax.tree.leaves(made), strict=True):
            whole[index] = part
    return states


def make_engine(snapshot: Snapshot) -> engines.Engine:
    agent, state, tally = snapshot.agent, snapshot.state, snapshot.tally
    is_traceable = agent.source.is_traceable
    if not is_traceable and jax.process_count() > 1:
        raise UsageError(f"{agent.env_spec.name} runs on the host, so it cannot be spread over several processes.")
    if snapshot.grid is None:
        if not is_traceable:
            return engines.Stepped(agent, state, tally)
        return engines.Compiled(agent, state, tally, devices_for(agent, state))
    members, size = snapshot.grid.agents(agent), len(snapshot.grid)
    agent = members[0]
    if not is_traceable:
        return engines.Groups([engines.Stepped(members[k], *trees.take((state, tally), k)) for k in range(size)], size)
    count = jax.device_count() if jax.process_count() > 1 else min(jax.device_count(), size)
    stacked, state_bytes = stack(members), size_in_bytes(stepping.state_shapes(agent))
    names = engines.metric_names(*trees.take((stacked, state), 0))
    group = count * runs_per_device(math.ceil(size / count), state_bytes + agent.working_bytes(), memory.group_bytes())
    offload = memory.should_offload(size * state_bytes / count)
    vectorized = functools.partial(engines.Vectorized, names=names, count=count, offload=offload)
    return engines.Groups(
        [vectorized(*trees.take((stacked, state, tally), index)) for index in _groups(size, group)], size
    )


def is_small(state: State) -> bool:
    """Whether `state` is small enough to copy after every chunk."""
    return size_in_bytes(state) <= _MOST_BYTES_COPIED


def runs_per_device(runs: int, bytes_each: int, room: int) -> int:
    """How many of a device's `runs` go into one group, so that a group fits the `room` and the groups are even."""
    return math.ceil(runs / math.ceil(runs / max(room // bytes_each, 1)))


def devices_for(agent: Agent, state: State) -> int:
    """The largest useful number of devices that divides both the envs and a minibatch evenly."""
    rows, most = agent.rows_per_gradient_step(), jax.device_count()
    if jax.process_count() > 1:
        return most
    policy_bytes = size_in_bytes(jax.eval_shape(agent.policy, state))
    rows_per_exchange = rows * agent.steps_per_row() // agent.exchanges_per_gradient_step()
    state_bytes = size_in_bytes(state)
    most = int(min(most, memory.useful_devices(rows_per_exchange, policy_bytes, state_bytes + _frame_bytes(agent))))
    return max(count for count in range(1, most + 1) if agent.num_envs % count == 0 and rows % count == 0)


def _frame_bytes(agent: Agent) -> int:
    """Each device has a copy of the rollout, which matters only if that holds images."""
    models = agent.env_spec.team.models(agent.network)
    return agent.rollout_bytes() if any(model.images for model in models) else 0


def _groups(size: int, group: int) -> list[np.ndarray]:
    """range(`size`) in parts of `group`. The last repeats its last run, so that all share one program."""
    return [np.minimum(np.arange(start, start + group), size - 1) for start in range(0, size, group)]
