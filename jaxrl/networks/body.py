"""From features to an embedding: image encoders, the MLP and the memory."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.networks import custom
from jaxrl.networks.encoders import ImageEncoder
from jaxrl.networks.initializers import parameter
from jaxrl.networks.layers import ACTIVATE, Dense
from jaxrl.networks.memory import CELLS
from jaxrl.networks.operations import add_bias
from jaxrl.networks.spec import LAYER_NORM_EPSILON, Network
from jaxrl.spaces import encoding
from jaxrl.spaces.encoding import Features


class Body(nn.Module):
    """The part of `network` below its heads, for observations of `space`.

    Its parameters are `encoder_i` for an image that is leaf i of the space, `input_scale` and `input_shift`,
    `dense_k` and `norm_k` for layer k, and `Network.memory_names`.
    """

    network: Network
    space: spaces.Space

    @nn.compact
    def __call__(
        self, features: Features, memory: Array | None = None, ended: Array | None = None, valid: Array | None = None
    ) -> tuple[Array, Array | None]:
        """The embedding [..., E] and the new memory, or None. `Recurrent` explains the other arguments."""
        network = self.network
        if network.body is not None:
            return self._remember(self._custom(network.body, features), memory, ended, valid)
        if not network.memory_first:
            return self._remember(self._mlp(self._joined(features)), memory, ended, valid)
        values, memory = self._remember(self._joined(features), memory, ended, valid)
        return self._mlp(values), memory

    def _remember(
        self, values: Array, memory: Array | None, ended: Array | None, valid: Array | None
    ) -> tuple[Array, Array | None]:
        """The memory holds the state of each layer in turn."""
        network, states = self.network, []
        if not network.memory_size:
            return values, None
        if memory is None:
            batch = values.shape[:-1] if ended is None else values.shape[1:-1]
            memory = jnp.zeros((*batch, network.memory_size), jnp.float32)
        for name, state in zip(network.memory_names, jnp.split(memory, network.memory_layers, -1), strict=True):
            layer = CELLS[network.memory_cell](state.shape[-1], network.initializer, name=name)
            values, after = layer(values, state, ended, valid)
            states.append(after)
        return values, jnp.concatenate(states, axis=-1)

    def _joined(self, features: Features) -> Array:
        network, parts = self.network, list(features)
        for index, leaf in enumerate(spaces.leaves(self.space)):
            if isinstance(leaf, spaces.Box) and leaf.is_image:
                kind, width = network.encoder_for(leaf.image_shape), network.encoder_size or network.hidden[0]
                encode = ImageEncoder(
                    kind, width, network.initializer, network.encoder_activation, name=f"encoder_{index}"
                )
                parts[index] = encode(parts[index])
        values = jnp.concatenate(parts, axis=-1)
        if network.batch_norm:
            scale = parameter(self, "input_scale", nn.initializers.ones, values.shape[-1:])
            shift = parameter(self, "input_shift", nn.initializers.zeros, values.shape[-1:])
            values = add_bias(values * jnp.broadcast_to(scale, values.shape), shift)
        return values

    def _mlp(self, values: Array) -> Array:
        network = self.network
        for index, width in enumerate(network.hidden):
            values = Dense(width, network.initializer, name=f"dense_{index}")(values)
            if network.layer_norm and index < len(network.hidden) - 1:
                values = nn.LayerNorm(LAYER_NORM_EPSILON, use_fast_variance=False, name=f"norm_{index}")(values)
            values = ACTIVATE[network.activation](values)
        return values

    def _custom(self, module: nn.Module, features: Features) -> Array:
        """A user's module sees exactly one batch axis."""
        shapes = [encoding.feature_shape(leaf) for leaf in spaces.leaves(self.space)]
        batch = features[0].shape[: -len(shapes[0])]
        rows = [part.reshape(-1, *shape) for part, shape in zip(features, shapes, strict=True)]
        return custom.call(module, spaces.join(self.space, rows), len(rows[0])).reshape(*batch, -1)
