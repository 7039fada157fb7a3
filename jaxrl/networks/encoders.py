"""Image encoders: ML-Agents' five, and a small one for boards such as MinAtar's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.networks.layers import ACTIVATE, Convolution, Dense
from jaxrl.networks.spec import CONVOLUTIONS, RESNET_CHANNELS


class ImageEncoder(nn.Module):
    """[..., H, W, C] to [..., features].

    Convolutions are named `conv_0`, `conv_1`, … in the order that they run. The kernel of `dense` is
    [H′, W′, C′, features], so that it says itself how the last image is flattened.
    """

    kind: str
    features: int
    scheme: str
    activation: str = "leaky_relu"

    @nn.compact
    def __call__(self, images: Array) -> Array:
        batch = images.shape[:-3]
        images = images.reshape(-1, *images.shape[-3:])
        dense = Dense(self.features, self.scheme, "image", rank=3, name="dense")
        if self.kind == "resnet":
            return jax.nn.relu(dense(self._resnet(images))).reshape(*batch, self.features)
        activate = ACTIVATE[self.activation]
        for index, (channels, size, stride) in enumerate(CONVOLUTIONS[self.kind]):
            images = activate(Convolution(channels, size, self.scheme, stride, name=f"conv_{index}")(images))
        return activate(dense(images)).reshape(*batch, self.features)

    def _resnet(self, images: Array) -> Array:
        for stage, channels in enumerate(RESNET_CHANNELS):
            layers = [Convolution(channels, 3, self.scheme, padding=1, name=f"conv_{5 * stage + k}") for k in range(5)]
            images = _max_pool(layers[0](images))
            for first, second in (layers[1:3], layers[3:5]):
                images = images + second(jax.nn.swish(first(jax.nn.swish(images))))
        return jax.nn.swish(images)


def _max_pool(images: Array) -> Array:
    """An unpadded 3×3 maximum of stride 2 over `images` [B, H, W, C], one axis at a time."""
    for axis in (1, 2):
        last = (images.shape[axis] - 3) // 2 * 2
        shifted = [jax.lax.slice_in_dim(images, start, start + last + 1, 2, axis) for start in range(3)]
        images = jnp.maximum(jnp.maximum(shifted[0], shifted[1]), shifted[2])
    return images
