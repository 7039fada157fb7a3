"""Dense and convolution layers, and their activations."""

import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.networks.weights import parameter, starting_weights

_MOST_FUSED_MULTIPLICATIONS = 1024

ACTIVATE: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "elu": jax.nn.elu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "leaky_relu": jax.nn.leaky_relu,
}


def add_bias(values: Array, bias: Array) -> Array:
    """`values` [..., D] plus `bias` [D]."""
    return values + jnp.broadcast_to(bias, values.shape)


def affine(rows: Array, kernel: Array, bias: Array) -> Array:
    """`rows` [B, in] @ `kernel` [in, out] + `bias` [out], in the form that is fastest for these sizes on a CPU.

    A tiny product is written out, since calling the matrix library would take longer. A narrow one is taken
    transposed, since vector registers are filled along the last axis; the barriers keep XLA from turning it back.
    """
    if jax.default_backend() == "cpu":
        is_float32 = jax.default_matmul_precision.value in (None, "highest")
        if is_float32 and len(rows) * kernel.size <= _MOST_FUSED_MULTIPLICATIONS:
            return add_bias((rows[:, :, None] * kernel[None]).sum(1), bias)
        if len(rows) >= 64 and 1 < kernel.shape[1] <= kernel.shape[0] // 8:
            barrier = jax.lax.optimization_barrier
            return barrier(jnp.einsum("oi,bi->ob", barrier(kernel.T), rows) + bias[:, None]).T
    return add_bias(rows @ kernel, bias)


class Dense(nn.Module):
    """[..., *inputs] to [..., features], over the last `rank` axes. The kernel is [*inputs, features]."""

    features: int
    scheme: str
    role: str = "hidden"
    rank: int = 1

    @nn.compact
    def __call__(self, values: Array) -> Array:
        batch, inputs = values.shape[: -self.rank], values.shape[-self.rank :]
        fan_in = math.prod(inputs)
        kernel_init, bias_init = starting_weights(self.scheme, self.role, fan_in)
        kernel = parameter(self, "kernel", kernel_init, (*inputs, self.features)).reshape(fan_in, self.features)
        bias = parameter(self, "bias", bias_init, (self.features,))
        return affine(values.reshape(-1, fan_in), kernel, bias).reshape(*batch, self.features)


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
        kernel_init, bias_init = starting_weights(self.scheme, "convolution", math.prod(shape[:-1]))
        kernel = parameter(self, "kernel", kernel_init, shape)
        bias = parameter(self, "bias", bias_init, (self.features,))
        if self.padding:
            images = jnp.pad(images, [(0, 0), (self.padding,) * 2, (self.padding,) * 2, (0, 0)])
        convolve = convolve_by_product if jax.default_backend() == "cpu" else convolve_natively
        return add_bias(convolve(images, kernel, self.stride), bias)


def convolve_natively(images: Array, kernel: Array, stride: int) -> Array:
    """An unpadded convolution of `images` [B, H, W, in] with `kernel` [size, size, in, out]."""
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (stride, stride), "VALID", dimension_numbers=layout)


def convolve_by_product(images: Array, kernel: Array, stride: int) -> Array:
    """`convolve_natively` as one matrix product: on a CPU, XLA's own gradient is ten times slower inside a loop."""
    size, features = kernel.shape[0], kernel.shape[-1]
    batch, span = images.shape[0], size // stride
    rows, columns = ((side - size) // stride + 1 for side in images.shape[1:3])
    # Fold each stride × stride block into the channels, which leaves a span × span kernel of stride 1.
    height, width = rows + span - 1, columns + span - 1
    blocks = images[:, : height * stride, : width * stride].reshape(batch, height, stride, width, -1)
    blocks = blocks.swapaxes(2, 3).reshape(batch, height, width, -1)
    kernel = kernel.reshape(span, stride, span, -1, features).swapaxes(1, 2).reshape(-1, features)
    shifted = [blocks[:, y : y + rows, x : x + columns] for y in range(span) for x in range(span)]
    patches = jnp.concatenate(shifted, axis=-1).reshape(-1, kernel.shape[0])
    return (patches @ kernel).reshape(batch, rows, columns, features)
