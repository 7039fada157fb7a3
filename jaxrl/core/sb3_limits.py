"""How Stable-Baselines3 (SB3) reads an observation, and the policies that its stock networks cannot hold."""

from collections.abc import Iterator

import numpy as np

from jaxrl import spaces
from jaxrl.networks import Model
from jaxrl.policies import Policy
from jaxrl.spaces import Box, Leaf


def is_picture(leaf: Leaf) -> bool:
    """Whether SB3 treats `leaf` as an image, which it divides by 255 unless `normalize_images=False`."""
    return isinstance(leaf, Box) and leaf.is_pixels and leaf.low == (0,) and len(leaf.shape) == 3


def is_transposed(leaf: Leaf) -> bool:
    """Whether SB3 moves the last axis of `leaf` to the front before the policy sees it."""
    return is_picture(leaf) and bool(np.argmin(leaf.shape))


def normalizes_images(model: Model) -> bool:
    """The value of `normalize_images`. Without it, any Box of three axes can be an image."""
    return all(map(is_picture, model.images))


def is_off_policy(model: Model) -> bool:
    """Whether the policy exports as SB3's SAC or TD3, which squash their actions and have no state-value critic."""
    return bool(model.continuous_size and model.network.squash and not model.streams)


def differences(policy: Policy) -> Iterator[str]:
    """What `policy` has that no stock policy does, beyond the fields of `targets.Limits`."""
    model, network = policy.model, policy.model.network
    observed, acted = model.observation_space, model.action_space
    if not all(
        isinstance(part, Leaf) for part in (observed.parts if isinstance(observed, spaces.Dict) else [observed])
    ):
        yield "observations in a Tuple or a nested Dict"
    if not isinstance(acted, Leaf):
        yield "actions in a Dict or a Tuple"
    for leaf in (*spaces.leaves(observed), *spaces.leaves(acted)):
        if isinstance(leaf, spaces.Discrete) and (any(leaf.start) or (len(leaf.shape) > 1 and not leaf.binary)):
            yield f"{spaces.describe(leaf)} (its choices count from zero, along one axis)"
    if network.memory_size and network.hidden and not network.memory_first and not is_off_policy(model):
        yield "memory_first=False"
    if network.critic_hidden and not network.hidden and network.activation == "gelu_tanh":
        yield "activation='gelu_tanh' in its critic"
    if model.images and network.encoder_activation != "relu":
        yield f"encoder_activation={network.encoder_activation!r} (it has 'relu')"
    if model.images and not network.encoder_size and (network.critic_hidden or network.hidden)[0] != network.hidden[0]:
        yield "image encoders of two widths (give encoder_size)"
    for (path, leaf), normalizer in zip(spaces.by_path(observed).items(), policy.normalizers, strict=True):
        if not isinstance(leaf, Box):
            continue
        name = f"{spaces.label('obs', path)} {leaf.shape}"
        layout = "hwc" if is_transposed(leaf) else "chw"
        is_convolved = path and (is_picture(leaf) if normalizes_images(model) else len(leaf.shape) == 3)
        if not leaf.shape:
            yield f"{name}, a Box without an axis"
        elif (leaf.is_image or is_convolved) and leaf.axes.replace("t", "c") != layout:
            yield f"{name} of {leaf.dtype} read as {leaf.axes!r} (it reads an image of three axes as {layout!r})"
        elif normalizer is not None and is_picture(leaf) and np.isfinite(normalizer.clip):
            yield f"a clipping normaliser on the pixels {name}"
