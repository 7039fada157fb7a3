"""The operations that layers spend their time on. They are plain, unless a trainer has chosen faster forms."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


def add_bias(values: Array, bias: Array) -> Array:
    """`values` [..., D] plus `bias` [D]."""
    return values + jnp.broadcast_to(bias, values.shape)


def affine(rows: Array, kernel: Array, bias: Array) -> Array:
    """`rows` [B, in] @ `kernel` [in, out] + `bias` [out]."""
    return add_bias(rows @ kernel, bias)


def convolve(images: Array, kernel: Array, stride: int) -> Array:
    """An unpadded convolution of `images` [B, H, W, in] with `kernel` [size, size, in, out]."""
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (stride, stride), "VALID", dimension_numbers=layout)


class Operations(NamedTuple):
    """Any other form of an operation must equal the plain one to rounding."""

    affine: Callable[[Array, Array, Array], Array] = affine
    convolve: Callable[[Array, Array, int], Array] = convolve
    tanh: Callable[[Array], Array] = jnp.tanh


in_use = jax.make_user_context(Operations())
"""Layers call `in_use.value`, and `with in_use(others):` changes it. `jit` traces anew for another value."""
