"""The ONNX graph from raw observations to the env's deterministic actions."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl.core import targets
from jaxrl.networks import Model
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.spaces import encoding

from ...description import Signature, TensorSpec
from ...formats import onnx_network
from ...formats.onnx_graph import Graph, Session, Value, path_part
from ...tracing import own_body
from ...verification import Inputs, Outputs, from_actions
from .inputs import channels_first, one_hot_table


class _AgentSpecs(NamedTuple):
    """The inputs and outputs of one agent. `memory` and `mask` have one entry or none."""

    obs: list[TensorSpec]
    action: list[TensorSpec]
    memory: list[TensorSpec]
    mask: list[TensorSpec]


def signature(policy: AnyPolicy) -> Signature:
    """Return the inputs and outputs. Parts of a space are named by their path, as in `obs.position` or `action.0`."""
    inputs, outputs = [], []
    for own in _agent_specs(policy):
        inputs += own.obs + own.memory + own.mask
        outputs += own.action + [spec._replace(name="next_memory") for spec in own.memory]
    return inputs, outputs


def build(graph: Graph, policy: AnyPolicy) -> list[Value]:
    values: list[Value] = []
    for agent, (member, own) in enumerate(zip(targets.members(policy), _agent_specs(policy), strict=True)):
        model = member.model
        leaves = spaces.leaves(model.observation_space)
        features = [_encode(graph, leaf, spec.name) for leaf, spec in zip(leaves, own.obs, strict=True)]
        body = None if model.network.body is None else functools.partial(own_body.add_to_graph, graph, member)
        heads = onnx_network.network(graph, member, features, own.memory[0].name if own.memory else None, agent, body)
        choices = _choose(graph, model, own, heads.scores) if own.mask else ""
        values += _decode(graph, model, heads.mean, choices)
        if own.memory:
            values.append(graph.reshape(heads.memory, -1, model.network.memory_size))
    return values


def _choose(graph: Graph, model: Model, own: _AgentSpecs, scores: Value) -> Value:
    """Add the best allowed choices [B, K]. As in JAX, a logit that is NaN counts as the best."""
    allowed = graph.cast(graph.optional_input(own.mask[0].name, np.ones((1, sum(model.branches)))), "bool")
    if model.mask_leaves:
        leaves, width = spaces.leaves(model.observation_space), sum(model.branches)
        parts = [graph.reshape(graph.cast(own.obs[k].name, "bool"), -1, leaves[k].size) for k in model.mask_leaves]
        earlier = sum(leaves[k].size for k in model.mask_leaves) - width
        allowed = graph("And", allowed, graph.split(graph.join(parts), [earlier, width] if earlier else [width])[-1])
    scores = graph("Where", allowed, graph("Where", graph("IsNaN", scores), math.inf, scores), -1e30)
    return onnx_network.greedy(graph, graph.split(scores, model.branches))


def run(session: Session, policy: AnyPolicy, team: list[Inputs]) -> list[Outputs]:
    agents = _agent_specs(policy)
    feeds: dict[str, np.ndarray] = {}
    for own, inputs in zip(agents, team, strict=True):
        arrays = [*inputs.obs, *(array for array in (inputs.memory, inputs.mask) if array is not None)]
        pairs = zip(own.obs + own.memory + own.mask * (inputs.mask is not None), arrays, strict=True)
        feeds |= {spec.name: np.asarray(array, spec.dtype) for spec, array in pairs}
    results = session(feeds)
    return [
        Outputs(
            **from_actions(member.model.action_space, [results[spec.name] for spec in own.action]),
            **onnx_network.head_outputs(results, agent),
            memory=results.get("next_memory"),
        )
        for agent, (member, own) in enumerate(zip(targets.members(policy), agents, strict=True))
    ]


def _agent_specs(policy: AnyPolicy) -> list[_AgentSpecs]:
    def of(model: Model, agent: str) -> _AgentSpecs:
        memory, choices = model.network.memory_size, sum(model.branches)
        return _AgentSpecs(
            list(_leaf_specs(model.observation_space, f"obs{agent}")),
            list(_leaf_specs(model.action_space, f"action{agent}")),
            [TensorSpec.batch("memory", memory)] if memory else [],
            [TensorSpec(f"mask{agent}", "float32", ("mask_batch", choices))] if choices else [],
        )

    if isinstance(policy, Policy):
        return [of(policy.model, "")]
    return [of(policy[name].model, path_part(name)) for name in policy]


def _leaf_specs(space: spaces.Space, name: str) -> Iterator[TensorSpec]:
    if isinstance(space, spaces.Leaf):
        yield TensorSpec.batch(name, *space.shape, dtype=space.dtype)
        return
    for index, part in enumerate(space.parts):
        key = space.keys[index] if isinstance(space, spaces.Dict) else str(index)
        yield from _leaf_specs(part, name + path_part(key))


def _encode(graph: Graph, leaf: spaces.Leaf, value: Value) -> Value:
    if isinstance(leaf, spaces.Discrete) and not leaf.binary:
        columns, values = one_hot_table(leaf)
        choices = graph("Gather", graph.reshape(graph.cast(value, "int64"), -1, leaf.size), columns, axis=1)
        return graph.cast(graph("Equal", choices, values), "float32")
    value = value if leaf.dtype == "float32" else graph.cast(value, "float32")
    if isinstance(leaf, spaces.Box) and leaf.is_pixels:
        value = graph("Div", value, 255.0)
    if isinstance(leaf, spaces.Box) and leaf.is_image:
        order, shape = channels_first(leaf)
        value = value if order == sorted(order) else graph("Transpose", value, perm=order)
        return value if len(order) == len(shape) else graph.reshape(value, *shape)
    return value if len(leaf.shape) == 1 else graph.reshape(value, -1, leaf.size)


def _decode(graph: Graph, model: Model, numbers: Value, choices: Value) -> Iterator[Value]:
    network, leaves = model.network, spaces.leaves(model.action_space)
    if numbers:
        center, scale, low, high = encoding.action_scaling(model.action_space, network.output_range)
        numbers = graph("Tanh", numbers) if network.squash else numbers
        if network.output_range is not None:
            numbers = graph("Add", graph("Mul", numbers, scale), center)
        numbers = graph("Min", graph("Max", numbers, low), high)
    parts = {
        kind: iter(graph.split(joined, [leaf.size for leaf in leaves if isinstance(leaf, kind)]))
        for kind, joined in [(spaces.Box, numbers), (spaces.Discrete, choices)]
    }
    for leaf in leaves:
        value = next(parts[type(leaf)])
        if isinstance(leaf, spaces.Discrete):
            value = graph("Add", value, np.array(leaf.start, np.int64)) if any(leaf.start) else value
        elif np.dtype(leaf.dtype).kind != "f":
            value = graph("Round", value)
        yield graph.cast(graph.reshape(value, -1, *leaf.shape), leaf.dtype)
