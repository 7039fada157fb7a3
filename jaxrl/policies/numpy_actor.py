"""`Policy.explore` in NumPy for a small plain MLP.

Between two steps of a light host env, handing a few numbers to JAX and back takes longer than the env and the
network together. Any policy that is not covered here acts through `jit`.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.distributions import Sample
from jaxrl.policies.policy import Policy
from jaxrl.spaces import encoding

_MOST_PRODUCTS = 2**20  # Multiplications per env step of the whole batch, past which XLA is as quick.
_ACTIVATE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
    "swish": lambda values: values * (0.5 + 0.5 * np.tanh(0.5 * values)),
}


def explorer(policy: Any, noise: Any) -> Callable[..., Any] | None:
    """`explore(obs, mask, memory, time)` for `noise` [T, B, ...] from `draw_noise`; None if `policy` is not covered."""
    if not _is_covered(policy, noise):
        return None
    network, (normalizer,) = policy.model.network, policy.normalizers
    body, head, noise = jax.device_get((policy.params["actor"], policy.params["action"], noise))
    layers = [(body[f"dense_{k}"]["kernel"], body[f"dense_{k}"]["bias"]) for k in range(len(network.hidden))]
    activate = _ACTIVATE[network.activation]
    if normalizer is not None:
        mean, variance = jax.device_get((normalizer.mean, normalizer.variance))
        std = np.sqrt(np.maximum(variance + normalizer.epsilon, 1e-30))
    draw = _gaussian(policy, head, noise[0]) if policy.model.continuous_size else _categorical(policy, head, noise[1])

    def explore(obs: np.ndarray, mask: np.ndarray | None, memory: None, time: int) -> tuple[Any, Sample, None]:
        values = obs
        if normalizer is not None:
            values = np.minimum(np.maximum((values - mean) / std, -normalizer.clip), normalizer.clip)
        for kernel, bias in layers:
            values = activate(values.dot(kernel) + bias)
        return *draw(values, mask, time), None

    return explore


def _is_covered(policy: Any, noise: Any) -> bool:
    if type(policy) is not Policy:
        return False
    network, observed, acted = policy.model.network, policy.model.observation_space, policy.model.action_space
    plain = not (network.body or network.memory_size or network.layer_norm or network.batch_norm)
    vector = isinstance(observed, spaces.Box) and len(observed.shape) == 1 and observed.dtype in ("float32", "float64")
    one_choice = isinstance(acted, spaces.Discrete) and not acted.shape
    floats = isinstance(acted, spaces.Box) and acted.dtype in ("float32", "float64") and network.std == "free"
    products = noise[0].shape[1] * sum(leaf.size for leaf in jax.tree.leaves(policy.params["actor"]))
    return (
        plain and vector and (one_choice or floats) and network.activation in _ACTIVATE and products <= _MOST_PRODUCTS
    )


def _categorical(policy: Any, head: Any, gumbel: np.ndarray) -> Callable[..., tuple[np.ndarray, Sample]]:
    factor, (start,) = policy.model.network.inverse_temperature, policy.model.action_space.start
    kernel, offsets = head["logits"]["kernel"] * factor, head["logits"]["bias"] * factor + gumbel
    nothing = np.zeros((gumbel.shape[1], 0), np.float32)

    def draw(embedding: np.ndarray, mask: np.ndarray | None, time: int) -> tuple[np.ndarray, Sample]:
        scores = embedding.dot(kernel) + offsets[time]
        if mask is not None:
            scores = np.where(mask.any(-1, keepdims=True), np.where(mask, scores, -np.inf), gumbel[time])
        choice = scores.argmax(-1).astype(np.int32)
        return choice + start if start else choice, Sample(nothing, choice[:, None])  # type: ignore[arg-type]

    return draw


def _gaussian(policy: Any, head: Any, normal: np.ndarray) -> Callable[..., tuple[np.ndarray, Sample]]:
    network, space = policy.model.network, policy.model.action_space
    kernel, offsets = head["mean"]["kernel"], head["mean"]["bias"] + np.exp(head["log_std"]) * normal
    center, scale, low, high = encoding.action_scaling(space, network.output_range)
    nothing = np.zeros((normal.shape[1], 0), np.int32)

    def draw(embedding: np.ndarray, mask: None, time: int) -> tuple[np.ndarray, Sample]:
        sample = embedding.dot(kernel) + offsets[time]
        action = center + scale * (np.tanh(sample) if network.squash else sample)
        return np.minimum(np.maximum(action, low), high).reshape(-1, *space.shape), Sample(sample, nothing)  # type: ignore[arg-type]

    return draw
