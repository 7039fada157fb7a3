"""From an embedding to an action distribution, or to values."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.distributions import Gaussian, Hybrid, MultiCategorical, SquashedGaussian
from jaxrl.losses import clamp
from jaxrl.networks import spec
from jaxrl.networks.initializers import Initializer, initializers_for, parameter
from jaxrl.networks.layers import Dense
from jaxrl.networks.operations import add_bias
from jaxrl.networks.spec import EPSILONS, STD_LAYERS, Network


class ActionHead(nn.Module):
    """An embedding [..., E] and a mask [..., N] to a distribution over C numbers and K `branches`.

    Its parameters are the layers `mean` and `logits` (all branches joined), and `log_std`: a vector or a layer.
    """

    network: Network
    continuous_size: int
    branches: tuple[int, ...]

    @nn.compact
    def __call__(self, embedding: Array, mask: Array | None = None) -> Hybrid:
        network, epsilons = self.network, EPSILONS[self.network.epsilons]
        continuous = discrete = None
        if self.continuous_size:
            mean = Dense(self.continuous_size, network.initializer, "mean", name="mean")(embedding)
            continuous = (SquashedGaussian if network.squash else Gaussian)(mean, self._log_std(embedding), epsilons)
        if self.branches:
            logits = Dense(sum(self.branches), network.initializer, "logits", name="logits")(embedding)
            discrete = MultiCategorical(logits * network.inverse_temperature, self.branches, mask, epsilons)
        return Hybrid(continuous, discrete)

    def _log_std(self, embedding: Array) -> Array:
        network, size = self.network, self.continuous_size
        if network.std in STD_LAYERS:
            # A linear σ would start at its floor, where it has no gradient.
            start = math.exp(network.initial_log_std) if network.std == "linear" else None
            layer = Dense(size, network.initializer, "mean", first_bias=start, name="log_std")
            return as_log_std(network.std, layer(embedding))
        if network.std == "free":
            return parameter(self, "log_std", nn.initializers.constant(network.initial_log_std), (size,))
        return jnp.zeros(size, jnp.float32)


def as_log_std(kind: str, output: Array) -> Array:
    if kind == "softplus":
        return jnp.log(jax.nn.softplus(output) + spec.SMALLEST_SOFTPLUS_STD)
    if kind == "linear":
        return jnp.log(jnp.maximum(output, spec.SMALLEST_LINEAR_STD))
    if kind == "tanh":
        low, high = spec.TANH_LOG_STD_BOUNDS
        return (high + low) / 2 + (high - low) / 2 * jnp.tanh(output)
    return clamp(output, *spec.LOG_STD_BOUNDS)


class ValueHead(nn.Module):
    """An embedding [..., E] to one value for each reward stream, [..., streams]."""

    streams: int
    scheme: str

    @nn.compact
    def __call__(self, embedding: Array) -> Array:
        width = embedding.shape[-1]
        kernel_init, bias_init = map(_by_column, initializers_for(self.scheme, "value", width))
        kernel = parameter(self, "kernel", kernel_init, (width, self.streams))
        return add_bias(embedding @ kernel, parameter(self, "bias", bias_init, (self.streams,)))


def _by_column(initializer: Initializer) -> Initializer:
    """Each stream starts as a head of its own would, whatever the others are."""

    def initialize(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
        columns = [initializer(jax.random.fold_in(key, k), (*shape[:-1], 1), dtype) for k in range(shape[-1])]
        return jnp.concatenate(columns, axis=-1)

    return initialize
