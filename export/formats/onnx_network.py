"""A policy's network as ONNX nodes. All targets share it, and each adds its own inputs and outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.networks.spec import (
    CONVOLUTIONS,
    LAYER_NORM_EPSILON,
    LOG_STD_BOUNDS,
    MEMORY_STATES,
    RESNET_CHANNELS,
    SMALLEST_LINEAR_STD,
    SMALLEST_SOFTPLUS_STD,
    TANH_LOG_STD_BOUNDS,
    Network,
)
from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from .. import weights
from ..folding import std_of
from .onnx_graph import HEAD_PREFIX, Graph, Value


class Heads(NamedTuple):
    """The network's outputs: `mean` [B, C], `log_std` [B, C] or [1, C], `scores` [B, N] and the next `memory`
    [1, B, M].

    An output that the network lacks is the empty string, which is how ONNX names an absent tensor.
    """

    mean: Value = ""
    log_std: Value = ""
    scores: Value = ""
    memory: Value = ""


def network(
    graph: Graph,
    policy: Policy,
    features: Sequence[Value],
    memory: Value | None,
    agent: int = 0,
    own_body: Callable[[Value], Value] | None = None,
) -> Heads:
    """Add the actor's nodes.

    `features` are encoded vectors [B, D] and images [B, C, H, W], and `memory` is [B, ..., M].

    If the policy has a user's own flax body, `own_body` adds its nodes, given the concatenated features.
    """
    spec, body, action = policy.model.network, policy.params["actor"], policy.params["action"]
    parts = []
    for index, leaf in enumerate(spaces.leaves(policy.model.observation_space)):
        value, normalizer = features[index], policy.normalizers[index]
        if f"encoder_{index}" in body:
            kind = spec.encoder_for(encoding.feature_shape(leaf))
            value = _encoder(graph, kind, spec.encoder_activation, body[f"encoder_{index}"], value)
        elif len(encoding.feature_shape(leaf)) > 1:  # An image for the user's own body.
            value = graph("Flatten", value)
        elif normalizer is not None:
            value = graph("Div", graph("Sub", value, normalizer.mean), std_of(normalizer))
            value = value if math.isinf(normalizer.clip) else graph.clip(value, -normalizer.clip, normalizer.clip)
        parts.append(value)
    value = graph.join(parts)
    if own_body is not None:
        value = own_body(value)
    if "input_scale" in body:
        value = graph("Add", graph("Mul", value, body["input_scale"]), body["input_shift"])
    if memory is not None and spec.memory_first:
        value, memory = _memory(graph, spec, body, value, memory)
    for k in range(len(spec.hidden) if own_body is None else 0):
        value = _dense(graph, body[f"dense_{k}"], value)
        if f"norm_{k}" in body:
            norm = body[f"norm_{k}"]
            value = graph("LayerNormalization", value, norm["scale"], norm["bias"], epsilon=LAYER_NORM_EPSILON)
        value = _activate(graph, spec.activation, value)
    if memory is not None and not spec.memory_first:
        value, memory = _memory(graph, spec, body, value, memory)

    heads = {}
    if "mean" in action:
        heads["mean"] = _dense(graph, action["mean"], value)
    if "log_std" in action:
        free = spec.std == "free"
        log_std = graph.constant(action["log_std"][None]) if free else _dense(graph, action["log_std"], value)
        heads["log_std"] = log_std if free else _as_log_std(graph, spec.std, log_std)
    if "logits" in action:
        scores = _dense(graph, action["logits"], value)
        heads["scores"] = scores if spec.inverse_temperature == 1 else graph("Mul", scores, spec.inverse_temperature)
    named = {name: graph("Identity", value, name=f"{HEAD_PREFIX}{agent}/{name}") for name, value in heads.items()}
    return Heads(**named, memory=memory or "")


def head_outputs(results: Mapping[str, np.ndarray], agent: int = 0) -> dict[str, np.ndarray]:
    """Pick the heads of one agent from the results of `onnx_graph.reload`."""
    prefix = f"{HEAD_PREFIX}{agent}/"
    return {name.removeprefix(prefix): array for name, array in results.items() if name.startswith(prefix)}


def masked_branches(graph: Graph, scores: Value, mask: Value, sizes: Sequence[int], forbidden: float) -> list[Value]:
    """Split `scores` [B, N] into branches, with the value `forbidden` wherever the float `mask` is 0 and not 1."""
    masked = graph("Add", graph("Mul", scores, mask), graph("Mul", graph("Sub", 1.0, mask), forbidden))
    return graph.split(masked, sizes)


def greedy(graph: Graph, branches: Sequence[Value]) -> Value:
    """Add the argmax of each branch, int64 [B, K]."""
    return graph.join([graph("ArgMax", branch, axis=1, keepdims=1) for branch in branches])


def _dense(graph: Graph, layer: Params, value: Value) -> Value:
    return graph("Gemm", value, layer["kernel"].T, layer["bias"], alpha=1.0, beta=1.0, transB=1)


def _activate(graph: Graph, activation: str, value: Value) -> Value:
    match activation:
        case "swish":
            return graph("Mul", value, graph("Sigmoid", value))
        case "gelu":
            gate = graph("Add", graph("Erf", graph("Div", value, math.sqrt(2))), 1.0)
            return graph("Mul", graph("Mul", value, gate), 0.5)
        case "leaky_relu":
            return graph("LeakyRelu", value, alpha=0.01)
        case "gelu_tanh":
            inner = graph("Mul", value, graph("Add", graph("Mul", graph("Mul", value, value), 0.044715), 1.0))
            gate = graph("Add", graph("Tanh", graph("Mul", inner, math.sqrt(2 / math.pi))), 1.0)
            return graph("Mul", graph("Mul", value, gate), 0.5)
        case "mish":
            return graph("Mul", value, graph("Tanh", graph("Softplus", value)))
    return graph(activation.capitalize(), value)


def _as_log_std(graph: Graph, kind: str, output: Value) -> Value:
    match kind:
        case "softplus":
            return graph("Log", graph("Add", graph("Softplus", output), SMALLEST_SOFTPLUS_STD))
        case "linear":
            return graph("Log", graph("Max", output, SMALLEST_LINEAR_STD))
        case "tanh":
            low, high = TANH_LOG_STD_BOUNDS
            return graph("Add", graph("Mul", graph("Tanh", output), (high - low) / 2), (high + low) / 2)
    return graph.clip(output, *LOG_STD_BOUNDS)


def _encoder(graph: Graph, kind: str, activation: str, params: Params, value: Value) -> Value:
    """Add an encoder from images [B, C, H, W] to features [B, F]."""

    def convolve(k: int, value: Value, stride: int = 1, padding: int = 0) -> Value:
        weight, bias = weights.convolution("conv", params[f"conv_{k}"]).values()
        return graph(
            "Conv", value, weight, bias, kernel_shape=weight.shape[2:], strides=[stride] * 2, pads=[padding] * 4
        )

    def activated(k: int, value: Value) -> Value:
        return convolve(k, _activate(graph, "swish", value), padding=1)

    if kind == "resnet":
        for first in range(0, 5 * len(RESNET_CHANNELS), 5):
            value = graph("MaxPool", convolve(first, value, padding=1), kernel_shape=[3, 3], strides=[2, 2])
            for k in (first + 1, first + 3):
                value = graph("Add", value, activated(k + 1, activated(k, value)))
        value = _activate(graph, "swish", value)
    for k, (_, _, stride) in enumerate(CONVOLUTIONS.get(kind, ())):
        value = _activate(graph, activation, convolve(k, value, stride))
    last = weights.on_flat_image(params["dense"])
    value = _dense(graph, last, graph.reshape(value, -1, len(last["kernel"])))
    return _activate(graph, "relu" if kind == "resnet" else activation, value)


def _memory(graph: Graph, spec: Network, body: Params, value: Value, memory: Value) -> tuple[Value, Value]:
    """Add the recurrent layers. Return the last one's output [B, H], and the next memory [1, B, M]."""
    count = MEMORY_STATES[spec.memory_cell]
    size = spec.memory_size // (count * spec.memory_layers)
    before = graph.split(graph.reshape(memory, 1, -1, spec.memory_size), [size] * (count * spec.memory_layers), axis=2)
    after: list[Value] = []
    for name in spec.memory_names:
        state = _cell(graph, spec.memory_cell, name, body[name], value, before[len(after) : len(after) + count])
        value, after = graph.reshape(state[0], -1, size), after + state
    return value, graph.join(after, axis=2)


def _cell(graph: Graph, cell: str, name: str, params: Params, value: Value, state: list[Value]) -> list[Value]:
    """Add one recurrent layer. Return its next h [1, B, H] and, for an LSTM, its next c."""
    order = [0, 3, 1, 2] if cell == "lstm" else [1, 0, 2]  # ONNX has the gates as i, o, f, g and as z, r, n.

    def gates(key: str) -> np.ndarray:
        parts = np.split(params[key].T, len(order))
        return np.concatenate([parts[k] for k in order])[None]

    biases = np.concatenate([gates("bias_ih"), gates("bias_hh")], axis=1)
    step = graph.reshape(value, 1, -1, len(params["kernel_ih"]))
    inputs: list[Value | np.ndarray] = [step, gates("kernel_ih"), gates("kernel_hh"), biases, "", *state]
    outputs = [f"{name}_{output}" for output in "yhc"[: 1 + len(state)]]
    options = {"linear_before_reset": 1} if cell == "gru" else {}
    return graph.node(cell.upper(), inputs, outputs, hidden_size=len(params["kernel_hh"]), **options)[1:]
