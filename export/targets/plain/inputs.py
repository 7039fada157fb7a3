"""Modules that turn each leaf of a raw observation into the features that the MLP takes."""

import numpy as np
import torch
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl.networks import Model
from jaxrl.normalizer import Normalizer

from ... import layers


class VectorInput(nn.Module):
    """Turns a discrete observation, or a Box that is not an image, into features [..., D]."""

    __constants__ = ("rank", "size", "pixels")

    def __init__(self, leaf: spaces.Leaf, normalizer: Normalizer | None) -> None:
        super().__init__()
        self.shape = list(leaf.shape) or [0]  # TorchScript cannot type an empty list.
        self.rank, self.size = len(leaf.shape), leaf.size
        self.pixels = isinstance(leaf, spaces.Box) and leaf.is_pixels
        self.one_hot = OneHot(leaf) if isinstance(leaf, spaces.Discrete) and not leaf.binary else None
        self.normalizer = None if normalizer is None else Normalize(normalizer)
        layers.cache_submodules(self, "normalizer")

    def forward(self, obs: Tensor) -> Tensor:
        if self.rank == 0:
            obs = obs.unsqueeze(-1)
        else:
            fits = obs.size(-1) == self.size if self.rank == 1 else list(obs.shape[-self.rank :]) == self.shape
            if not fits:
                raise ValueError(f"obs has shape {list(obs.shape)}, but the space needs a batch of {self.shape}.")
        if self.rank > 1:
            obs = obs.flatten(-self.rank)
        if self.one_hot is not None:
            obs = self.one_hot.forward(obs)
        values = obs.float() / 255.0 if self.pixels else obs.float()
        if self.normalizer is not None:
            values = self.normalizer.forward(values)
        return values


class ImageInput(nn.Module):
    """Turns an image [..., *shape] of any layout into features [..., D]."""

    def __init__(self, leaf: spaces.Box, encoder: nn.Module) -> None:
        super().__init__()
        self.shape, self.pixels, self.encoder = list(leaf.shape), leaf.is_pixels, encoder
        self.rank, self.order, self.planes = len(leaf.shape), *channels_first(leaf)

    def forward(self, obs: Tensor) -> Tensor:
        if list(obs.shape[-self.rank :]) != self.shape:
            raise ValueError(f"obs has shape {list(obs.shape)}, but the space needs a batch of {self.shape}.")
        images = obs.float() / 255.0 if self.pixels else obs.float()
        images = images.reshape([-1] + self.shape).permute(self.order)  # noqa: RUF005
        features = self.encoder(images.reshape(self.planes))
        return features.reshape(list(obs.shape[: -self.rank]) + [features.shape[-1]])  # noqa: RUF005


def channels_first(leaf: spaces.Box) -> tuple[list[int], list[int]]:
    """Return the permutation, and then the reshape, that turn a batch of images into [B, C, H, W]."""
    (rows, columns, *others), (height, width, channels) = leaf.image_order, leaf.image_shape
    return [0, *(1 + axis for axis in (*others, rows, columns))], [-1, channels, height, width]


class ObservedMask(nn.Module):
    """Reads the action mask [..., N] in the observation, and combines it with any `mask` argument."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        leaves, self.width = spaces.leaves(model.actor_space), sum(model.branches)
        self.indices, self.ranks = list(model.mask_leaves), [len(leaves[index].shape) for index in model.mask_leaves]

    def forward(self, obs: list[Tensor], mask: Tensor | None) -> Tensor:
        parts: list[Tensor] = []
        for position, index in enumerate(self.indices):
            parts.append(obs[index].unsqueeze(-1).flatten(-self.ranks[position] - 1) != 0)
        allowed = torch.cat(parts, -1)[..., -self.width :]
        if mask is None:
            return allowed
        if mask.shape != allowed.shape:
            raise ValueError(f"mask has shape {list(mask.shape)}, but {list(allowed.shape)} is needed.")
        return allowed & (mask != 0)


class OneHot(nn.Module):
    fixed_columns: Tensor
    fixed_values: Tensor

    def __init__(self, leaf: spaces.Discrete) -> None:
        super().__init__()
        columns, values = one_hot_table(leaf)
        layers.register_constants(self, columns=columns, values=values)

    def forward(self, choices: Tensor) -> Tensor:
        return choices.long().index_select(-1, self.fixed_columns) == self.fixed_values


def one_hot_table(leaf: spaces.Discrete) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each one-hot feature, the column of the observation and the value for which it is 1."""
    values = [start + np.arange(size, dtype=np.int64) for start, size in zip(leaf.start, leaf.sizes, strict=True)]
    return np.repeat(np.arange(leaf.size, dtype=np.int64), leaf.sizes), np.concatenate(values)


class Normalize(nn.Module):
    """An observation normaliser. Its statistics are buffers, and stay fixed even in training mode."""

    __constants__ = ("clip",)
    mean: Tensor
    variance: Tensor

    def __init__(self, normalizer: Normalizer) -> None:
        super().__init__()
        self.epsilon, self.clip = float(normalizer.epsilon), float(normalizer.clip)
        self.register_buffer("mean", torch.zeros(normalizer.mean.shape))
        self.register_buffer("variance", torch.ones(normalizer.mean.shape))
        layers.register_constants(self, std=np.ones(normalizer.mean.shape, np.float32))

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.fixed_std = (self.variance + self.epsilon).clamp(min=1e-30).sqrt()

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).div_(self.fixed_std).clamp_(-self.clip, self.clip)


class Affine(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))

    def forward(self, values: Tensor) -> Tensor:
        return values * self.weight + self.bias
