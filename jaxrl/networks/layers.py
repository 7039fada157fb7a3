"""Dense and convolution layers, and their activations."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import Params, PyTree
from jaxrl.networks.initializers import initializers_for, parameter
from jaxrl.networks.operations import add_bias, in_use

ACTIVATE: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda values: in_use.value.tanh(values),
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "elu": jax.nn.elu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "leaky_relu": jax.nn.leaky_relu,
    "gelu_tanh": jax.nn.gelu,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "mish": jax.nn.mish,
    "identity": lambda values: values,
}


def apply(module: nn.Module, params: Params, *inputs: PyTree) -> PyTree:
    """Call a module that has only parameters."""
    return module.apply({"params": params}, *inputs)


class Dense(nn.Module):
    """[..., *inputs] to [..., features], over the last `rank` axes. The kernel is [*inputs, features]."""

    features: int
    scheme: str
    role: str = "hidden"
    rank: int = 1
    first_bias: float | None = None

    @nn.compact
    def __call__(self, values: Array) -> Array:
        batch, inputs = values.shape[: -self.rank], values.shape[-self.rank :]
        fan_in = math.prod(inputs)
        kernel_init, bias_init = initializers_for(self.scheme, self.role, fan_in)
        bias_init = bias_init if self.first_bias is None else nn.initializers.constant(self.first_bias)
        kernel = parameter(self, "kernel", kernel_init, (*inputs, self.features)).reshape(fan_in, self.features)
        bias = parameter(self, "bias", bias_init, (self.features,))
        return in_use.value.affine(values.reshape(-1, fan_in), kernel, bias).reshape(*batch, self.features)


class Convolution(nn.Module):
    """[B, H, W, in] to [B, H′, W′, features]. The kernel is [size, size, in, features]; `stride` divides `size`."""

    features: int
    size: int
    scheme: str
    stride: int = 1
    padding: int = 0

    @nn.compact
    def __call__(self, images: Array) -> Array:
        shape = (self.size, self.size, images.shape[-1], self.features)
        kernel_init, bias_init = initializers_for(self.scheme, "convolution", math.prod(shape[:-1]))
        kernel = parameter(self, "kernel", kernel_init, shape)
        bias = parameter(self, "bias", bias_init, (self.features,))
        if self.padding:
            images = jnp.pad(images, [(0, 0), (self.padding,) * 2, (self.padding,) * 2, (0, 0)])
        return add_bias(in_use.value.convolve(images, kernel, self.stride), bias)
