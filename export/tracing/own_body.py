"""Tracing a user's own flax body, which takes the place of the MLP in the torch target."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.networks import custom
from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from ..formats.onnx_graph import Graph, Value
from . import function, onnx_nodes, torch_module, trees
from .program import Program


def program(policy: Policy) -> Program:
    """Trace the body from concatenated features [B, D] to the embedding [B, E]. Images are flattened channels first."""
    space, module = policy.model.observation_space, policy.model.network.body
    shapes = list(map(encoding.feature_shape, spaces.leaves(space)))
    edges = np.cumsum(list(map(math.prod, shapes)))
    assert module is not None

    def embed(params: Params, joined: jax.Array) -> jax.Array:
        rows = joined.shape[0]
        parts = [
            part if len(shape) == 1 else part.reshape(rows, shape[2], *shape[:2]).transpose(0, 2, 3, 1)
            for part, shape in zip(jnp.split(joined, edges[:-1], axis=1), shapes, strict=True)
        ]
        return jnp.asarray(module.apply({"params": params}, spaces.join(space, parts)), jnp.float32).reshape(rows, -1)

    embed.__name__ = custom.name_of(module)
    params = policy.params["actor"].get("custom", {})
    return function.trace(function.Function(embed, params, np.zeros((2, edges[-1]), np.float32)))


def module(policy: Policy) -> torch_module.TracedModule:
    return torch_module.build(program(policy))


def add_to_graph(graph: Graph, policy: Policy, joined: Value) -> Value:
    return onnx_nodes.add(graph, program(policy), [joined], prefix="body.")[0]


def state_dict(params: Mapping[str, Params]) -> dict[str, np.ndarray]:
    """Return the state_dict of `module` for an actor's or a critic's parameters. A built-in body gives an empty one."""
    own = params.get("custom", {})
    keys = torch_module.parameter_keys(list(trees.paths(own)))
    return {
        key: np.asarray(x, function.stored_dtype(x.dtype)) for key, x in zip(keys, jax.tree.leaves(own), strict=True)
    }
