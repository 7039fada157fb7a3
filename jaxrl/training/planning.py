"""How a run or a sweep is laid out on the devices."""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxrl import agent as agents
from jaxrl import keys, sharding
from jaxrl.agent import Agent
from jaxrl.errors import UsageError
from jaxrl.training import engines
from jaxrl.training.grid import Grid, stack
from jaxrl.training.snapshot import Snapshot

_CPU_GROUP_BYTES = 2**24  # Of the runs that one core takes at a time. More would fall out of the cache.
_MOST_BYTES_COPIED = 16 * 2**20


def first_state(agent: Agent, seed: int) -> Any:
    """A run's first state, made while its updates compile."""
    agent.check_memory(1)
    if not agent.on_host:
        shapes = agents.state_shapes(agent)
        engines.Compiled.compile_ahead(agent, shapes, devices_for(agent, shapes))
    return agents.init(agent, keys.from_seed(seed))


def first_states(agent: Agent, grid: Grid) -> Any:
    """Each run's first state, stacked on the host. They are made one by one, exactly as for a run alone."""
    pairs = zip(grid.agents(agent), grid.settings(), strict=True)
    return stack([jax.device_get(agents.init(member, keys.from_seed(each["seed"]))) for member, each in pairs])


def make_engine(snapshot: Snapshot) -> engines.Engine:
    agent, state, tally = snapshot.agent, snapshot.state, snapshot.tally
    if agent.on_host and jax.process_count() > 1:
        raise UsageError(f"{agent.env_spec.name} runs on the host, so it cannot be spread over several processes.")
    if snapshot.grid is None:
        return (
            engines.OnHost(agent, state, tally)
            if agent.on_host
            else engines.Compiled(agent, state, tally, devices_for(agent, state))
        )
    members, size = snapshot.grid.agents(agent), len(snapshot.grid)
    agent = members[0]

    def rows(tree: Any, index: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[index], tree)

    if agent.on_host:
        return engines.Groups([engines.OnHost(members[k], rows(state, k), rows(tally, k)) for k in range(size)], size)
    count = jax.device_count() if jax.process_count() > 1 else min(jax.device_count(), size)
    stacked, state_bytes = stack(members), _bytes(agents.state_shapes(agent))
    names = engines.metric_names(rows(stacked, 0), rows(state, 0))
    room = _CPU_GROUP_BYTES if jax.default_backend() == "cpu" else sharding.memory_bytes() // 2
    group = count * runs_per_device(math.ceil(size / count), state_bytes + agent.working_bytes(), room)
    offload = jax.default_backend() != "cpu" and size * state_bytes / count > sharding.memory_bytes() / 4
    indices = [np.minimum(np.arange(start, start + group), size - 1) for start in range(0, size, group)]
    parts = [rows((stacked, state, tally), index) for index in indices]
    vectorized = functools.partial(engines.Vectorized, names=names, count=count, offload=offload)
    return engines.Groups([vectorized(*part) for part in parts], size)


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


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
