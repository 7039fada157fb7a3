"""An LSTM with PyTorch's layout: gates in the order i, f, g, o, and two biases."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import loops
from jaxrl.networks.initializers import Initializer, parameter, uniform
from jaxrl.networks.operations import add_bias


class LSTM(nn.Module):
    """One layer with a memory [..., M] that holds h and then c. Its output is h, [..., M / 2]."""

    memory_size: int
    scheme: str

    @nn.compact
    def __call__(
        self, inputs: Array, memory: Array, ended: Array | None = None, valid: Array | None = None
    ) -> tuple[Array, Array]:
        """The output and the memory after each step.

        Without `ended` this is one step: `inputs` [..., D] and `memory` [..., M]. With `ended` [T, B] it is a
        sequence: `inputs` [T, B, D] from `memory` [B, M], which is cleared after each step that ended an episode
        and passes unchanged through each step that is not `valid` [T, B].
        """
        size, width = self.memory_size // 2, inputs.shape[-1]
        kernel_ih = parameter(self, "kernel_ih", self._kernel_init(width), (width, 4 * size))
        kernel_hh = parameter(self, "kernel_hh", self._kernel_init(size), (size, 4 * size))
        bias_ih = parameter(self, "bias_ih", self._bias_init(), (4 * size,))
        bias_hh = parameter(self, "bias_hh", self._bias_init(), (4 * size,))
        driven = add_bias(inputs @ kernel_ih, bias_ih + bias_hh)

        def cell(memory: Array, driven: Array) -> Array:
            i, f, g, o = jnp.split(driven + memory[..., :size] @ kernel_hh, 4, axis=-1)
            c = jax.nn.sigmoid(f) * memory[..., size:] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return jnp.concatenate([jax.nn.sigmoid(o) * jnp.tanh(c), c], axis=-1)

        def step(memory: Array, row: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
            driven, ended, valid = row
            after = cell(memory, driven) if valid is None else jnp.where(valid[:, None], cell(memory, driven), memory)
            return jnp.where(ended[:, None], 0.0, after), after

        after = cell(memory, driven) if ended is None else loops.network_scan(step, memory, (driven, ended, valid))[1]
        return after[..., :size], after

    def _kernel_init(self, fan_in: int) -> Initializer:
        size = self.memory_size // 2
        if self.scheme == "orthogonal":
            return nn.initializers.orthogonal()
        return uniform(math.sqrt(6 / (fan_in + size)) if self.scheme == "mlagents" else size**-0.5)

    def _bias_init(self) -> Initializer:
        size = self.memory_size // 2
        if self.scheme == "torch":
            return uniform(size**-0.5)
        # Both biases have it, so the forget gate starts at 2 as in ML-Agents, or at the customary 1.
        forget = 1.0 if self.scheme == "mlagents" else 0.5
        return lambda _, shape, dtype: jnp.zeros(shape, dtype).at[size : 2 * size].set(forget)
