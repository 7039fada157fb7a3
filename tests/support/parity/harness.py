"""What lets a recording go through the functions that training calls."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import jaxrl
from jaxrl import spaces
from jaxrl._base import records


class StandIn(jaxrl.Env):
    """An env with given spaces and nothing else, for an agent whose rollouts come from elsewhere."""

    observed: Any = struct.field(pytree_node=False)
    acted: Any = struct.field(pytree_node=False)

    observation_space = property(lambda self: spaces.to_gymnasium(self.observed))
    action_space = property(lambda self: spaces.to_gymnasium(self.acted))

    def reset(self, key):
        return (), self._blank()

    def step(self, key, state, action):
        return (), self._blank(), 0.0, False, False

    def _blank(self):
        return spaces.join(self.observed, [np.zeros(leaf.shape, leaf.dtype) for leaf in spaces.leaves(self.observed)])


def choices(*sizes):
    return spaces.Discrete(sizes, (0,) * len(sizes), (len(sizes),))


def dense(arrays, name):
    """A PyTorch linear layer as one of ours."""
    return {"kernel": arrays[f"{name}.weight"].T, "bias": arrays[f"{name}.bias"]}


def check_tree(case, actual, expected, **flags):
    """Compare two pytrees of one structure, leaf by leaf."""
    jax.tree.map_with_path(
        lambda path, *pair: case.check(*pair, label=jax.tree_util.keystr(path), **flags), actual, expected
    )


def _reordered(own, recorded):
    """Our minibatches `own` [epochs, minibatches, size], padded with −1, filled with the `recorded` rows in turn.

    Schedules and early stopping leave us room for more epochs than were run.
    """
    assert len(recorded) <= len(own)
    slots, recorded = own.reshape(len(own), -1), jnp.asarray(recorded, jnp.int32)
    recorded = jnp.pad(recorded, [(0, len(own) - len(recorded)), (0, 0)], mode="edge")
    rows = jnp.take_along_axis(recorded, jnp.cumsum(slots >= 0, 1) - 1, 1, mode="clip")
    return jnp.where(slots >= 0, rows, -1).reshape(own.shape)


def watched(agent, orders):
    """`agent` with recorded row `orders` [epochs, rows] by phase, and a dict that its update fills.

    The dict gets the "batch" of targets, and under each phase's name its metrics [epochs, minibatches].
    """
    seen = {}

    def keep(name, value):
        jax.debug.callback(functools.partial(seen.__setitem__, name), value)

    class Watched(type(agent)):
        def estimate(self, *args):
            state, batch, metrics = super().estimate(*args)
            keep("batch", batch)
            return state, batch, metrics

        def phases(self, *args):
            phases = super().phases(*args)
            for name, order in orders.items():
                phases[name] = phases[name]._replace(order=_reordered(phases[name].order, order))
            return phases

        def optimize(self, state, name, *args):
            state, metrics = super().optimize(state, name, *args)
            keep(name, metrics)
            return state, metrics

    return Watched(**records.fields(agent)), seen
