"""A layer's weights: how they start, and how a module asks for them."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers

Initializer = Callable[..., Array]

_ORTHOGONAL_GAIN = {"mean": 0.01, "logits": 0.01, "value": 1.0}
_MLAGENTS_GAIN = {"hidden": 1.0, "image": 1.41, "mean": 0.2, "logits": 0.1}


def parameter(module: nn.Module, name: str, initializer: Initializer, shape: tuple[int, ...]) -> Array:
    """`module.param` in float32. To check a shape, flax traces the initialiser at every use, so it gets a cheap one."""
    return module.param(name, initializer if module.is_initializing() else initializers.zeros, shape, jnp.float32)


def uniform(bound: float) -> Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -bound, bound)


def initializers_for(scheme: str, role: str, fan_in: int) -> tuple[Initializer, Initializer]:
    """The initialisers of a layer's kernel [..., out] and of its bias.

    Args:
        scheme: a `Network.initializer`.
        role: hidden, convolution, image (an encoder's dense layer), mean, logits or value.
        fan_in: how many inputs reach one output.
    """
    if scheme == "orthogonal":
        return initializers.orthogonal(_ORTHOGONAL_GAIN.get(role, math.sqrt(2))), initializers.zeros
    if scheme == "torch" or role == "convolution":
        return uniform(fan_in**-0.5), uniform(fan_in**-0.5)
    if role == "value":
        return initializers.glorot_uniform(), initializers.zeros
    return initializers.normal(_MLAGENTS_GAIN[role] / math.sqrt(fan_in)), initializers.zeros
