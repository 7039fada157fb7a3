"""The ONNX graphs that Unity reads, which finds every tensor by its name."""

from collections.abc import Sequence

import numpy as np

from jaxrl.networks import Model
from jaxrl.policies import Policy

from ...description import Signature, TensorSpec
from ...formats import onnx_network
from ...formats.onnx_graph import Graph, Value, element_type
from ...verification import Inputs
from . import keys, legacy_keys

OPSET = 9
_FLOAT32, _INT64 = element_type("float32"), element_type("int64")


def signature(model: Model) -> Signature:
    """The inputs and the outputs, in the order of the current `forward`."""
    size, branches, memory = model.continuous_size, len(model.branches), model.network.memory_size
    inputs = [TensorSpec.batch(f"obs_{index}", *shape) for index, shape in enumerate(keys.observation_shapes(model))]
    outputs = [_constant("version_number"), _constant("memory_size")]
    if size:
        outputs += [TensorSpec.batch("continuous_actions", size), _constant("continuous_action_output_shape")]
        outputs.append(TensorSpec.batch("deterministic_continuous_actions", size))
    if branches:
        choices = TensorSpec.batch("discrete_actions", branches, dtype="int64")
        outputs += [choices, TensorSpec("discrete_action_output_shape", "float32", (1, branches))]
        outputs.append(choices._replace(name="deterministic_discrete_actions"))
    if memory:
        outputs.append(TensorSpec.batch("recurrent_out", 1, memory))
    return inputs + _masks_and_memory(model, "recurrent_in"), outputs


def build(graph: Graph, policy: Policy) -> list[Value]:
    model, constants = policy.model, keys.constants(policy.model)
    heads = _network(graph, policy, signature(model)[0])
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


def legacy_signature(model: Model) -> Signature:
    """For a `legacy_keys.joined` model. As in the original, a continuous action declares [B, C] and is [B, C, 1]."""
    shapes = keys.observation_shapes(model)
    inputs = [TensorSpec.batch("vector_observation", *shape) for shape in shapes if len(shape) == 1]
    inputs += [TensorSpec.batch(f"visual_observation_{k}", *shape) for k, shape in enumerate(shapes[len(inputs) :])]
    action = TensorSpec.batch("action", model.continuous_size + sum(model.branches))
    return inputs + _masks_and_memory(model, "memories"), [action, *map(_constant, legacy_keys.output_constants(model))]


def build_legacy(graph: Graph, policy: Policy) -> list[Value]:
    model = policy.model
    heads = _network(graph, policy, legacy_signature(model)[0])

    def log(probabilities: Value) -> Value:
        return graph("Log", graph("Add", probabilities, keys.DELTA))

    if model.continuous_size:
        action = graph("Unsqueeze", _sample(graph, model, heads), axes=[2])
    else:
        action = graph.join([log(graph("Softmax", log(x), axis=1)) for x in _probabilities(graph, model, heads)])
    return [action, *map(graph.constant, legacy_keys.output_constants(model).values())]


def in_pytorch(spec: TensorSpec) -> TensorSpec:
    """`spec` as the module has it: a memory has its batch axis second, and a legacy image its channels last."""
    if spec.name.startswith("visual"):
        return spec._replace(shape=("batch", *spec.shape[2:], spec.shape[1]))
    return spec._replace(shape=(1, "batch", spec.shape[2])) if len(spec.shape) == 3 else spec


def feeds(specs: Sequence[TensorSpec], inputs: Inputs) -> dict[str, np.ndarray]:
    """One step as either graph takes it."""
    memory = None if inputs.memory is None else inputs.memory[:, None]
    arrays = [*map(channels_first, inputs.features), inputs.mask, memory]
    given = (np.ascontiguousarray(array, np.float32) for array in arrays if array is not None)
    return {spec.name: array for spec, array in zip(specs, given, strict=True)}


def channels_first(features: np.ndarray) -> np.ndarray:
    return np.moveaxis(features, -1, 1)


def _constant(name: str) -> TensorSpec:
    return TensorSpec(name, "float32", (1,))


def _masks_and_memory(model: Model, memory_name: str) -> list[TensorSpec]:
    shapes = {"action_masks": [sum(model.branches)], memory_name: [1, model.network.memory_size]}
    return [TensorSpec.batch(name, *shape) for name, shape in shapes.items() if shape[-1]]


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
