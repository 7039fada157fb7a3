"""Forms of the layers' operations that a CPU computes faster than the plain ones."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier as barrier

from jaxrl.networks.operations import Operations, add_bias

_MOST_FUSED_MULTIPLICATIONS = 1024
_TANH_LIMIT = 7.9
# The minimax fit of tanh(x) / x on [0, 8.2] as a ratio of two quartics in x², highest power first.
_TANH_NUMERATOR = (1.49033e-08, 2.1683256e-05, 0.0035595316, 0.13434541, 1.0)
_TANH_DENOMINATOR = (8.396451e-07, 0.00033910546, 0.02611919, 0.4676787, 1.0)


def affine(rows: Array, kernel: Array, bias: Array) -> Array:
    """`rows` [B, in] @ `kernel` [in, out] + `bias` [out].

    A tiny product is written out, since calling the matrix library would take longer. A narrow one is taken
    transposed, since vector registers are filled along the last axis. Barriers keep XLA from turning a transpose back.
    """
    is_float32 = jax.default_matmul_precision.value in (None, "highest")
    if is_float32 and len(rows) * kernel.size <= _MOST_FUSED_MULTIPLICATIONS:
        return add_bias((rows[:, :, None] * kernel[None]).sum(1), bias)
    if len(rows) >= 64 and 1 < kernel.shape[1] <= kernel.shape[0] // 8:
        return add_bias(barrier(jnp.einsum("oi,bi->ob", barrier(kernel.T), rows)).T, bias)
    is_long_column = kernel.shape[1] == 1 and len(kernel) >= 256  # Its gradient is not worth a transposed copy.
    return add_bias(_tall_product(rows, kernel) if len(rows) >= 256 and not is_long_column else rows @ kernel, bias)


@jax.custom_jvp
def _tall_product(rows: Array, kernel: Array) -> Array:
    """`rows @ kernel`, with a gradient that transposes `rows` first. Otherwise XLA uses its slower matrix library."""
    return rows @ kernel


_tall_product.defjvps(
    lambda tangent, _, rows, kernel: tangent @ kernel,
    lambda tangent, _, rows, kernel: jnp.einsum("ib,io->bo", barrier(rows.T), tangent),
)


@jax.custom_jvp
@jax.jit
def rational_tanh(values: Array) -> Array:
    """tanh with a relative error below 4e-7. XLA's own is as accurate, and takes 1.5 times as long."""
    values = jnp.where(values < -_TANH_LIMIT, -_TANH_LIMIT, values)
    values = jnp.where(values > _TANH_LIMIT, _TANH_LIMIT, values)
    square = values * values
    above, below = (jnp.full_like(values, terms[0]) for terms in (_TANH_NUMERATOR, _TANH_DENOMINATOR))
    for upper, lower in zip(_TANH_NUMERATOR[1:], _TANH_DENOMINATOR[1:], strict=True):
        above, below = above * square + upper, below * square + lower
    return values * above / below


rational_tanh.defjvps(lambda tangent, result, _: tangent * (1 - result * result))


def convolve_by_product(images: Array, kernel: Array, stride: int) -> Array:
    """A convolution as one matrix product: XLA's own gradient is ten times slower inside a loop."""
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


OPERATIONS = Operations(affine, convolve_by_product, rational_tanh)
