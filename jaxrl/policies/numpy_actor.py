"""`Policy.explore` in NumPy for a small plain MLP.

Between two steps of a light host env, handing a few numbers to JAX and back takes longer than the env and the
network together. This module lists what it supports, and any other policy acts through `jit`.
"""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import Action, Observation, Params, settings
from jaxrl.distributions import Sample
from jaxrl.networks import Model, Network
from jaxrl.networks.spec import LOG_STD_BOUNDS
from jaxrl.normalizer import Normalizer
from jaxrl.policies.policy import Noise, Policy
from jaxrl.spaces import encoding

_MOST_PRODUCTS = 2**20  # Multiplications per env step of the whole batch, past which XLA is as quick.
_ACTIVATE: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
    "swish": lambda values: values * (0.5 + 0.5 * np.tanh(0.5 * values)),
    "elu": lambda values: np.maximum(values, 0) + np.expm1(np.minimum(values, 0)),
}


# The fields that are computed here or have no bearing on acting. Any other must be at its default.
_SUPPORTED_FIELDS: dict[type, str] = {
    Policy: "model params normalizers value_scale q_function",
    Model: "observation_space action_space network streams",
    Network: "hidden activation std squash action_range inverse_temperature "
    "encoder shared_critic critic_hidden critic_only initial_log_std initializer epsilons image_layout action_mask "
    "memory_cell memory_layers memory_first critic_memory_size encoder_size encoder_activation",
    Normalizer: "mean variance count rounding epsilon clip",
    spaces.Box: "shape dtype low high",
    spaces.Discrete: "sizes start dtype",
}

Explore = Callable[[Observation, np.ndarray | None, np.ndarray | None, int], tuple[Action, Sample, np.ndarray | None]]
"""`Policy.explore` with the time in place of the noise."""
_Draw = Callable[[np.ndarray, np.ndarray | None, int], tuple[np.ndarray, Sample]]


def explorer(policy: object, noise: Noise) -> Explore | None:
    """A NumPy `explore` that uses `noise` [T, B, ...] from `draw_noise`, or None if `policy` is not supported."""
    if not (isinstance(policy, Policy) and _is_supported(policy, noise[0].shape[1])):
        return None
    network, (normalizer,) = policy.model.network, policy.normalizers
    body, head, (normal, gumbel) = jax.device_get((policy.params["actor"], policy.params["action"], noise))
    dense = [body[f"dense_{k}"] for k in range(len(network.hidden))]
    # NumPy adds arrays of one shape twice as fast as it broadcasts.
    layers = [(layer["kernel"], np.tile(layer["bias"], (normal.shape[1], 1))) for layer in dense]
    activate = _ACTIVATE[network.activation]
    if normalizer is not None:
        mean, variance = jax.device_get((normalizer.mean, normalizer.variance))
        std = np.sqrt(np.maximum(variance + normalizer.epsilon, 1e-30))
    draw = _gaussian(policy, head, normal) if policy.model.continuous_size else _categorical(policy, head, gumbel)

    def explore(obs: np.ndarray, mask: np.ndarray | None, _: object, time: int) -> tuple[Action, Sample, None]:
        values = obs
        if normalizer is not None:
            values = np.minimum(np.maximum((values - mean) / std, -normalizer.clip), normalizer.clip)
        for kernel, bias in layers:
            values = activate(values.dot(kernel) + bias)
        return *draw(values, mask, time), None

    return explore


def _is_supported(policy: Policy, batch: int) -> bool:
    network, observed, acted = policy.model.network, policy.model.observation_space, policy.model.action_space
    parts = policy, policy.model, network, observed, acted, *filter(None, policy.normalizers)
    vector = isinstance(observed, spaces.Box) and len(observed.shape) == 1 and observed.dtype in ("float32", "float64")
    floats = isinstance(acted, spaces.Box) and acted.dtype in ("float32", "float64")
    return (
        all(type(x) in _SUPPORTED_FIELDS and not settings.changed_beyond(x, _SUPPORTED_FIELDS[type(x)]) for x in parts)
        and vector
        and ((floats and network.std in ("free", "state")) or isinstance(acted, spaces.Discrete))
        and network.activation in _ACTIVATE
        and batch * sum(leaf.size for leaf in jax.tree.leaves(policy.params["actor"])) <= _MOST_PRODUCTS
    )


def _categorical(policy: Policy, head: Params, gumbel: np.ndarray) -> _Draw:
    factor, (start,) = policy.model.network.inverse_temperature, cast(spaces.Discrete, policy.model.action_space).start
    kernel, offsets = head["logits"]["kernel"] * factor, head["logits"]["bias"] * factor + gumbel
    nothing = np.zeros((gumbel.shape[1], 0), np.float32)

    def draw(embedding: np.ndarray, mask: np.ndarray | None, time: int) -> tuple[np.ndarray, Sample]:
        scores = embedding.dot(kernel) + offsets[time]
        if mask is not None:
            scores = np.where(mask.any(-1, keepdims=True), np.where(mask, scores, -np.inf), gumbel[time])
        choice = scores.argmax(-1).astype(np.int32)
        return choice + start if start else choice, Sample(nothing, choice[:, None])  # type: ignore[arg-type]

    return draw


def _gaussian(policy: Policy, head: Params, normal: np.ndarray) -> _Draw:
    network, space = policy.model.network, cast(spaces.Box, policy.model.action_space)
    kernel, spread, is_free = head["mean"]["kernel"], head["log_std"], network.std == "free"
    offsets = head["mean"]["bias"] + (np.exp(spread) * normal if is_free else np.zeros_like(normal))
    center, scale, low, high = encoding.action_scaling(space, network.output_range)
    nothing = np.zeros((normal.shape[1], 0), np.int32)

    def draw(embedding: np.ndarray, mask: np.ndarray | None, time: int) -> tuple[np.ndarray, Sample]:
        sample = embedding.dot(kernel) + offsets[time]
        if not is_free:
            log_std = embedding.dot(spread["kernel"]) + spread["bias"]
            sample += np.exp(np.minimum(np.maximum(log_std, LOG_STD_BOUNDS[0]), LOG_STD_BOUNDS[1])) * normal[time]
        action = center + scale * (np.tanh(sample) if network.squash else sample)
        return np.minimum(np.maximum(action, low), high).reshape(-1, *space.shape), Sample(sample, nothing)  # type: ignore[arg-type]

    return draw
