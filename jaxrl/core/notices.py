"""Warnings about an agent that would train, but probably not as its user meant."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxrl import spaces
from jaxrl._base import settings
from jaxrl.networks import Model, Network
from jaxrl.spaces import encoding, masks


def warn_of_network(name: str, models: Sequence[Model], defaults: Mapping[str, object]) -> None:
    """Warn of fields that have no effect, of unscaled images and of action bounds that are far from 0.

    `models` are those of the agents in the env `name`. `defaults` are the algorithm's defaults for the network.
    """
    network, usual = models[0].network, settings.defaults(Network) | dict(defaults)
    reasons = [dict(_unused_fields(model)) for model in models]
    for field, reason in reasons[0].items():
        if all(field in each for each in reasons) and getattr(network, field) != usual[field]:
            warn_of_no_effect(f"network.{field}", getattr(network, field), reason)
    for model in models:
        for message in (*_unscaled_images(name, model), *_far_bounds(name, model)):
            warnings.warn(message, stacklevel=2)


def warn_of_no_effect(setting: str, value: object, reason: str) -> None:
    warnings.warn(f"{setting}={value!r} has no effect, since {reason}; leave it out.", stacklevel=2)


def warn_of_unused_mask(name: str, model: Model) -> None:
    """Warn if the observation seems to hold a mask that the policy ignores, as in some stored runs."""
    found = masks.find_in_observation(model.observation_space, model.action_space)
    if found and model.network.action_mask is None:
        warnings.warn(
            f"{found} of {name} looks like an action mask, but this policy does not obey it, and may take forbidden "
            f"actions. Start a run with network.action_mask={found!r}, or with False if it is not a mask.",
            stacklevel=2,
        )


def _unused_fields(model: Model) -> Iterator[tuple[str, str]]:
    network = model.network
    if network.body is not None:
        for field in ("encoder", "encoder_size", "encoder_activation", "layer_norm", "memory_first"):
            yield field, "your own module takes the place of the encoders and the MLP"
    elif not model.images:
        for field in ("encoder", "encoder_size", "encoder_activation"):
            yield field, "no part of the observation is read as an image (network.image_layout can name one)"
    elif network.encoder == "resnet":
        yield "encoder_activation", "resnet has its own activations"
    if not network.memory_size:
        for field in ("memory_cell", "memory_layers", "memory_first", "critic_memory_size"):
            yield field, "network.memory_size is 0"
    if not model.branches:
        yield "inverse_temperature", "there are no discrete actions"
    if not model.continuous_size:
        for field in ("initial_log_std", "squash", "action_range"):
            yield field, "there are no continuous actions"
    elif network.squash:
        yield "action_range", "squash=True stretches [-1, 1] over the bounds"
    if model.continuous_size and network.std not in ("free", "linear"):
        yield "initial_log_std", f"std is {network.std!r}"


def _unscaled_images(name: str, model: Model) -> Iterator[str]:
    for path, leaf in spaces.by_path(model.observation_space).items() if model.network.body is None else ():
        if isinstance(leaf, spaces.Box) and leaf.is_image and leaf.high == (255,) and not leaf.is_pixels:
            yield (
                f"The image {spaces.label('obs', path)} of {name} goes up to 255, but only uint8 is divided by 255, "
                f"and it is {leaf.dtype}. Such large inputs slow learning; declare it as uint8, or scale it to [0, 1]."
            )


def _far_bounds(name: str, model: Model) -> Iterator[str]:
    _, _, low, high = encoding.action_scaling(model.action_space, None)
    if model.network.output_range is None and (far := np.flatnonzero(((low > 2) | (high < -2)) & (low < high))).size:
        yield (
            f"An action of {name} lies in [{low[far[0]]:g}, {high[far[0]]:g}], but the network's outputs start "
            "near 0 and are only clipped, so nearly all actions will be at one bound; train a new network with "
            "action_range='fit'."
        )
