"""Converting a policy's weights between our preprocessing and Stable-Baselines3's. They differ in three ways.

- We divide every uint8 observation by 255, and it divides only images.
- It moves an image's channels to the front before it flattens the image.
- It has one logit for each MultiBinary action where we have two, except in MaskablePPO.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrl import spaces
from jaxrl._base import Params, PyTree
from jaxrl.core import sb3_limits
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy
from jaxrl.spaces import Box, Leaf, Space, encoding

from ... import folding


class Units(NamedTuple):
    """How a Stable-Baselines3 policy takes its inputs and gives its outputs.

    Attributes:
        space: its observation space, after any images are transposed.
        normalize_images: whether it divides images by 255.
        bernoulli: whether it has one logit for each binary action.
    """

    space: Space
    normalize_images: bool
    bernoulli: bool

    @classmethod
    def of(cls, model: Model) -> "Units":
        """Return the units in which a policy of `model` is written."""
        seen = (
            transposed(x, (2, 0, 1)) if sb3_limits.is_transposed(x) else x
            for x in spaces.leaves(model.observation_space)
        )
        bernoulli = has_bits(model.action_space) and not is_maskable(model)
        return cls(spaces.replace_leaves(model.observation_space, seen), sb3_limits.normalizes_images(model), bernoulli)

    def divides(self, leaf: Leaf) -> bool:
        return self.normalize_images and sb3_limits.is_picture(leaf)

    def theirs(self, policy: Policy) -> Policy:
        """Convert the weights and statistics to Stable-Baselines3's units. The result cannot act in JAX."""
        if self.bernoulli:
            logits = {name: x[..., 1::2] - x[..., ::2] for name, x in policy.params["action"]["logits"].items()}
            policy = policy.replace(params=policy.params | {"action": {"logits": logits}})
        return self._converted(policy, outwards=True)

    def ours(self, policy: Policy) -> Policy:
        """Convert them back to our units."""
        if self.bernoulli:
            layer = policy.params["action"]["logits"]
            logits = {name: np.stack([0 * x, x], -1).reshape(*x.shape[:-1], -1) for name, x in layer.items()}
            policy = policy.replace(params=policy.params | {"action": {"logits": logits}})
        return self._converted(policy, outwards=False)

    def _converted(self, policy: Policy, outwards: bool) -> Policy:
        leaves, seen = spaces.leaves(policy.model.observation_space), spaces.leaves(self.space)
        is_raw = [isinstance(leaf, Box) and leaf.is_pixels and not self.divides(leaf) for leaf in leaves]
        # The new input of each leaf is this many times the old one.
        factors = [255.0 ** ((1 if outwards else -1) * raw) for raw in is_raw]

        def rewired(_: str, body: Params) -> Callable[[Params], Params]:
            rows: list[np.ndarray] = []
            scales = []
            for index, (leaf, normalizer) in enumerate(zip(leaves, policy.normalizers, strict=True)):
                encoder = body.get(f"encoder_{index}")
                order = np.arange(len(encoder["dense"]["bias"]) if encoder else encoding.feature_shape(leaf)[0])
                if not encoder and leaf.shape != seen[index].shape:
                    order = order.reshape(leaf.shape).transpose(2, 0, 1).ravel()
                rows.append(sum(map(len, rows)) + (order if outwards else np.argsort(order)))
                scales.append(np.full(len(order), 1.0 if encoder or normalizer else factors[index]))
            order, scale = np.concatenate(rows), np.concatenate(scales)[:, None]
            return lambda layer: layer | {"kernel": (layer["kernel"][order] / scale).astype(np.float32)}

        first_kernels = {(f"encoder_{index}", "conv_0", "kernel"): factor for index, factor in enumerate(factors)}

        def on_new_pixels(path: PyTree, array: np.ndarray) -> np.ndarray:
            factor = first_kernels.get(tuple(getattr(entry, "key", None) for entry in path[-3:]))  # type: ignore[arg-type]
            return array if factor is None else array / np.float32(factor)

        changed = jax.tree.map_with_path(on_new_pixels, folding.with_first_layers(policy, rewired))
        return changed.replace(normalizers=tuple(map(_rescaled, policy.normalizers, factors)))


def is_maskable(model: Model) -> bool:
    """Whether the policy is written for MaskablePPO, which cannot have memory."""
    return bool(model.branches and model.network.action_mask and not model.network.memory_size)


def has_bits(space: Space) -> bool:
    return isinstance(space, spaces.Discrete) and space.binary


def transposed(leaf: Leaf, axes: tuple[int, int, int]) -> Box:
    """Reorder the axes of a Box of pixels."""
    assert isinstance(leaf, Box)
    return dataclasses.replace(leaf, shape=tuple(leaf.shape[axis] for axis in axes), layout=None)


def _rescaled(normalizer: Normalizer | None, factor: float) -> Normalizer | None:
    if normalizer is None:
        return None
    mean, variance = normalizer.mean * np.float32(factor), normalizer.variance * np.float32(factor**2)
    return normalizer.replace(mean=mean, variance=variance, epsilon=normalizer.epsilon * factor**2)
