"""Building the ONNX graphs that Unity reads, and running them for verification."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxrl.distributions import split_branches
from jaxrl.networks import Model
from jaxrl.policies import Policy

from ...description import TensorSpec
from ...formats import onnx_network
from ...formats.onnx_graph import Graph, Session, Value, element_type
from ...verification import Inputs, Outputs, in_env_units
from . import keys, legacy_keys, signatures

_FLOAT32, _INT64 = element_type("float32"), element_type("int64")


def build(graph: Graph, policy: Policy) -> list[Value]:
    """Add the current graph's nodes, and return the value of each of its outputs."""
    model, constants = policy.model, keys.constants(policy.model)
    heads = _network(graph, policy, signatures.current(model)[0])
    values = [graph.constant(constants[name]) for name in ("version_number", "memory_size_vector")]
    if model.continuous_size:
        values += [_sample(graph, model, heads), graph.constant(constants["continuous_act_size_vector"])]
        values.append(_bounded(graph, model, heads.mean))
    if model.branches:
        branches = _probabilities(graph, model, heads)
        # Multinomial takes logits. Without δ a forbidden choice gets −∞, and is never drawn.
        draws = [graph("Multinomial", graph("Log", branch), dtype=_INT64, sample_size=1) for branch in branches]
        values += [graph.join(draws), graph.constant(constants["discrete_act_size_vector"])]
        values.append(onnx_network.greedy(graph, branches))
    if model.network.memory_size:
        values.append(graph("Transpose", heads.memory, perm=[1, 0, 2]))
    return values


def build_legacy(graph: Graph, policy: Policy) -> list[Value]:
    """Do the same for the legacy graph, from a `legacy_keys.joined` policy."""
    model = policy.model
    heads = _network(graph, policy, signatures.legacy(model)[0])

    def log(probabilities: Value) -> Value:
        return graph("Log", graph("Add", probabilities, keys.DELTA))

    if model.continuous_size:
        action = graph("Unsqueeze", _sample(graph, model, heads), axes=[2])
    else:
        action = graph.join([log(graph("Softmax", log(x), axis=1)) for x in _probabilities(graph, model, heads)])
    return [action, *map(graph.constant, legacy_keys.output_constants(model).values())]


def run(session: Session, model: Model, inputs: Inputs) -> Outputs:
    """Run one step of the current graph."""
    results = session(_feeds(signatures.current(model)[0], inputs))
    after = results["recurrent_out"][:, 0] if "recurrent_out" in results else None
    return Outputs(*deterministic(model, results), **onnx_network.head_outputs(results), memory=after)


def run_legacy(session: Session, model: Model, inputs: Inputs) -> Outputs:
    """Run one step of the legacy graph."""
    specs = signatures.legacy(legacy_keys.joined_model(model))[0]
    results = session(_feeds(specs, inputs._replace(features=legacy_keys.join_features(inputs.features))))
    return Outputs(*legacy_deterministic(model, results["action"]), **onnx_network.head_outputs(results))


def deterministic(model: Model, results: Mapping[str, ArrayLike]) -> tuple[ArrayLike | None, ArrayLike | None]:
    """The continuous action in the env's units and the choices, from the current outputs by name."""
    numbers, choices = (results.get(f"deterministic_{kind}_actions") for kind in ("continuous", "discrete"))
    return None if numbers is None else in_env_units(model, numbers, 1.0), choices


def legacy_deterministic(model: Model, action: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The same from the legacy output `action`, once its noise has been taken out."""
    if model.continuous_size:
        return in_env_units(model, action[..., 0], 1.0), None
    return None, np.stack([branch.argmax(1) for branch in split_branches(action, model.branches)], 1)


def channels_first(features: np.ndarray) -> np.ndarray:
    return np.moveaxis(features, -1, 1)


def _feeds(specs: Sequence[TensorSpec], inputs: Inputs) -> dict[str, np.ndarray]:
    """The inputs of one step by name, for either graph."""
    memory = None if inputs.memory is None else inputs.memory[:, None]
    arrays = [*map(channels_first, inputs.features), inputs.mask, memory]
    given = (np.ascontiguousarray(array, np.float32) for array in arrays if array is not None)
    return {spec.name: array for spec, array in zip(specs, given, strict=True)}


def _network(graph: Graph, policy: Policy, inputs: list[TensorSpec]) -> onnx_network.Heads:
    names = [spec.name for spec in inputs]
    return onnx_network.network(graph, policy, names, names[-1] if policy.model.network.memory_size else None)


def _sample(graph: Graph, model: Model, heads: onnx_network.Heads) -> Value:
    noise = graph("Mul", graph("RandomNormalLike", heads.mean, dtype=_FLOAT32), graph("Exp", heads.log_std))
    return _bounded(graph, model, graph("Add", heads.mean, noise))


def _bounded(graph: Graph, model: Model, draw: Value) -> Value:
    if model.network.squash:
        return graph("Tanh", draw)
    return graph("Div", graph.clip(draw, -keys.ACTION_RANGE, keys.ACTION_RANGE), keys.ACTION_RANGE)


def _probabilities(graph: Graph, model: Model, heads: onnx_network.Heads) -> list[Value]:
    branches = onnx_network.masked_branches(graph, heads.scores, "action_masks", model.branches, keys.FORBIDDEN)
    return [graph("Softmax", branch, axis=1) for branch in branches]
