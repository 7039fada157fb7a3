"""The one ONNX writer: a policy's network, from its description. Targets add their inputs and outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.networks.spec import CONVOLUTIONS, LAYER_NORM_EPSILON, LOG_STD_BOUNDS, RESNET_CHANNELS
from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from .. import weights
from ..folding import std_of
from .onnx_graph import HEAD_PREFIX, Graph, Value


class Heads(NamedTuple):
    """`mean` [B, C], `log_std` [B, C] or [1, C], `scores` [B, N] and the next `memory` [1, B, M].

    One that the network lacks is the empty name, which is how ONNX writes an absent tensor.
    """

    mean: Value = ""
    log_std: Value = ""
    scores: Value = ""
    memory: Value = ""


def network(graph: Graph, policy: Policy, features: Sequence[Value], memory: Value | None, agent: int = 0) -> Heads:
    """Add the actor. `features` are encoded vectors [B, D] and images [B, C, H, W]; `memory` is [B, ..., M]."""
    spec, body, action = policy.model.network, policy.params["actor"], policy.params["action"]
    parts = []
    for index, leaf in enumerate(spaces.leaves(policy.model.observation_space)):
        value, normalizer = features[index], policy.normalizers[index]
        if f"encoder_{index}" in body:
            value = _encoder(graph, spec.encoder_for(encoding.feature_shape(leaf)), body[f"encoder_{index}"], value)
        elif normalizer is not None:
            value = graph("Div", graph("Sub", value, normalizer.mean), std_of(normalizer))
            value = value if math.isinf(normalizer.clip) else graph.clip(value, -normalizer.clip, normalizer.clip)
        parts.append(value)
    value = graph.join(parts)
    if spec.batch_norm:
        value = graph("Add", graph("Mul", value, body["input_scale"]), body["input_shift"])
    for k in range(len(spec.hidden)):
        value = _dense(graph, body[f"dense_{k}"], value)
        if f"norm_{k}" in body:
            norm = body[f"norm_{k}"]
            value = graph("LayerNormalization", value, norm["scale"], norm["bias"], epsilon=LAYER_NORM_EPSILON)
        value = _activate(graph, spec.activation, value)
    if memory is not None:
        value, memory = _lstm(graph, body["lstm"], value, memory)

    heads = {}
    if "mean" in action:
        heads["mean"] = _dense(graph, action["mean"], value)
    if "log_std" in action:
        free = spec.std == "free"
        log_std = graph.constant(action["log_std"][None]) if free else _dense(graph, action["log_std"], value)
        heads["log_std"] = log_std if free else graph.clip(log_std, *LOG_STD_BOUNDS)
    if "logits" in action:
        scores = _dense(graph, action["logits"], value)
        heads["scores"] = scores if spec.inverse_temperature == 1 else graph("Mul", scores, spec.inverse_temperature)
    named = {name: graph("Identity", value, name=f"{HEAD_PREFIX}{agent}/{name}") for name, value in heads.items()}
    return Heads(**named, memory=memory or "")


def head_outputs(results: Mapping[str, np.ndarray], agent: int = 0) -> dict[str, np.ndarray]:
    """The heads of one agent, among the results of `onnx_graph.reload`."""
    prefix = f"{HEAD_PREFIX}{agent}/"
    return {name.removeprefix(prefix): array for name, array in results.items() if name.startswith(prefix)}


def masked_branches(graph: Graph, scores: Value, mask: Value, sizes: Sequence[int], forbidden: float) -> list[Value]:
    """Each branch of `scores` [B, N], with `forbidden` where `mask`, which holds ones and zeros, has a zero."""
    masked = graph("Add", graph("Mul", scores, mask), graph("Mul", graph("Sub", 1.0, mask), forbidden))
    return graph.split(masked, sizes)


def greedy(graph: Graph, branches: Sequence[Value]) -> Value:
    """The best choices, int64 [B, K]."""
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
    return graph({"tanh": "Tanh", "relu": "Relu", "elu": "Elu"}[activation], value)


def _encoder(graph: Graph, kind: str, params: Params, value: Value) -> Value:
    """Images [B, C, H, W] to [B, features]."""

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
        value = _activate(graph, "leaky_relu", convolve(k, value, stride))
    last = weights.on_flat_image(params["dense"])
    value = _dense(graph, last, graph.reshape(value, -1, len(last["kernel"])))
    return _activate(graph, "relu" if kind == "resnet" else "leaky_relu", value)


def _lstm(graph: Graph, params: Params, value: Value, memory: Value) -> tuple[Value, Value]:
    size = len(params["kernel_hh"])

    def gates(name: str) -> np.ndarray:
        i, f, g, o = np.split(params[name].T, 4)
        return np.concatenate([i, o, f, g])[None]  # ONNX's order.

    biases = np.concatenate([gates("bias_ih"), gates("bias_hh")], axis=1)
    state = graph.split(graph.reshape(memory, 1, -1, 2 * size), [size, size], axis=2)
    step = graph.reshape(value, 1, -1, len(params["kernel_ih"]))
    inputs: list[Value | np.ndarray] = [step, gates("kernel_ih"), gates("kernel_hh"), biases, "", *state]
    _, hidden, cell = graph.node("LSTM", inputs, ["lstm_y", "lstm_h", "lstm_c"], hidden_size=size)
    return graph.reshape(hidden, -1, size), graph.join([hidden, cell], axis=2)
