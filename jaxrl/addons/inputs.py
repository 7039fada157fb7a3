"""How the add-ons' own networks take in observations and actions."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl._base import Action
from jaxrl.distributions import Sample
from jaxrl.networks import Network
from jaxrl.policies import Normalizers
from jaxrl.spaces import Space, encoding
from jaxrl.spaces.encoding import Features

CLIP = 5.0
"""Where ML-Agents clips a normalised observation."""


def body(width: int, depth: int, encoder: str) -> Network:
    """ML-Agents' `NetworkBody` without memory."""
    return Network((width,) * depth, "swish", encoder=encoder, initializer="mlagents")


def normalized(normalizers: Normalizers, features: Features) -> Features:
    pairs = zip(normalizers, features, strict=True)
    return tuple(part if normalize is None else normalize(part) for normalize, part in pairs)


def in_unit_range(space: Space, continuous: Array) -> Array:
    """The env's continuous actions [..., C] with their bounds at ±1. An axis that lacks a bound keeps its units."""
    _, _, low, high = encoding.action_scaling(space, None)
    is_scaled = encoding.is_fitted(low, high) & (low < high)
    low, high = np.where(is_scaled, low, -1), np.where(is_scaled, high, 1)
    center, half = (jnp.broadcast_to(array, continuous.shape) for array in ((high + low) / 2, (high - low) / 2))
    return (continuous - center) / half


def unit_action(space: Space, action: Action) -> Sample:
    """The env's `action` [..., *shape] as flat numbers `in_unit_range` and choices, whatever policy has taken it."""
    flat = encoding.encode_action(space, action, None)
    return flat._replace(continuous=in_unit_range(space, flat.continuous))
