"""Recurrent layers with PyTorch's layout: its order of the gates, and two biases."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import loops
from jaxrl.networks.initializers import Initializer, parameter, uniform
from jaxrl.networks.operations import add_bias

Cell = Callable[[Array, Array], Array]
"""From the memory [..., M] and one step's projected inputs to the next memory."""


class Recurrent(nn.Module):
    """One layer with a memory [..., M] that starts with its output h. A subclass has the cell."""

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
        driven, cell = self._prepare(inputs)

        def step(memory: Array, row: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
            driven, ended, valid = row
            after = cell(memory, driven) if valid is None else jnp.where(valid[:, None], cell(memory, driven), memory)
            return jnp.where(ended[:, None], 0.0, after), after

        after = cell(memory, driven) if ended is None else loops.network_scan(step, memory, (driven, ended, valid))[1]
        return after[..., : self.size], after

    @property
    def size(self) -> int:
        """The width of h."""
        raise NotImplementedError

    def _prepare(self, inputs: Array) -> tuple[Array, Cell]:
        """The inputs' share of the gates, which is one product for all steps, and the cell that adds the memory's."""
        raise NotImplementedError

    def _weights(self, width: int, gates: int, bias_init: Initializer) -> list[Array]:
        size = self.size
        bias_init = uniform(size**-0.5) if self.scheme == "torch" else bias_init
        return [
            parameter(self, "kernel_ih", self._kernel_init(width), (width, gates * size)),
            parameter(self, "kernel_hh", self._kernel_init(size), (size, gates * size)),
            parameter(self, "bias_ih", bias_init, (gates * size,)),
            parameter(self, "bias_hh", bias_init, (gates * size,)),
        ]

    def _kernel_init(self, fan_in: int) -> Initializer:
        if self.scheme == "orthogonal":
            return nn.initializers.orthogonal()
        return uniform(math.sqrt(6 / (fan_in + self.size)) if self.scheme == "mlagents" else self.size**-0.5)


class LSTM(Recurrent):
    """The memory holds h and then c, and the gates are in the order i, f, g, o."""

    @property
    def size(self) -> int:
        return self.memory_size // 2

    def _prepare(self, inputs: Array) -> tuple[Array, Cell]:
        size = self.size
        # Both biases have it, so the forget gate starts at 2 as in ML-Agents, or at the customary 1.
        forget = 1.0 if self.scheme == "mlagents" else 0.5
        kernel_ih, kernel_hh, bias_ih, bias_hh = self._weights(
            inputs.shape[-1], 4, lambda _, shape, dtype: jnp.zeros(shape, dtype).at[size : 2 * size].set(forget)
        )

        def cell(memory: Array, driven: Array) -> Array:
            i, f, g, o = jnp.split(driven + memory[..., :size] @ kernel_hh, 4, axis=-1)
            c = jax.nn.sigmoid(f) * memory[..., size:] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return jnp.concatenate([jax.nn.sigmoid(o) * jnp.tanh(c), c], axis=-1)

        return add_bias(inputs @ kernel_ih, bias_ih + bias_hh), cell


class GRU(Recurrent):
    """The memory is h, and the gates are in the order r, z, n. The reset gate r applies after the product with h."""

    @property
    def size(self) -> int:
        return self.memory_size

    def _prepare(self, inputs: Array) -> tuple[Array, Cell]:
        kernel_ih, kernel_hh, bias_ih, bias_hh = self._weights(inputs.shape[-1], 3, nn.initializers.zeros)

        def cell(memory: Array, driven: Array) -> Array:
            r, z, n = jnp.split(driven, 3, axis=-1)
            own_r, own_z, own_n = jnp.split(add_bias(memory @ kernel_hh, bias_hh), 3, axis=-1)
            new = jnp.tanh(n + jax.nn.sigmoid(r + own_r) * own_n)
            return new + jax.nn.sigmoid(z + own_z) * (memory - new)

        return add_bias(inputs @ kernel_ih, bias_ih), cell


CELLS: dict[str, type[Recurrent]] = {"lstm": LSTM, "gru": GRU}
