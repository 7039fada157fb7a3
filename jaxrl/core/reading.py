"""How an env is read: which parts are images, where its mask is, and how outputs map to its action bounds.

These are three fields of the `Network`. A builder infers, once, those that the user has not given. They are then stored
with the network in the run, in the policy and in every exported file.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flax.core import FrozenDict

from jaxrl import spaces
from jaxrl._base import UsageError, suggest
from jaxrl.core import targets
from jaxrl.envs import EnvSpec
from jaxrl.networks import Model, Network
from jaxrl.networks.spec import SMALLEST_SIDE, given_fields, with_inferred
from jaxrl.policies import Team
from jaxrl.spaces import FLAT, Box, Space, encoding, images, masks

FIELDS = ("image_layout", "action_mask", "action_range")


def read(
    given: Network, defaults: Mapping[str, Any], target: str | None, team: Team, fits_actions: bool
) -> tuple[Network, dict[str, Any]]:
    """Return the user's network with defaults, image layouts and action range filled in, and those defaults."""
    own, observed = given_fields(given), team.split(team.observation_space)
    layouts = None
    if own.get("image_layout", "open") is not None:
        wants_images = own.get("encoder", "auto") not in ("auto", defaults.get("encoder"))
        layouts = _image_layout(given.with_defaults(**defaults), wants_images, observed)
    for_target = targets.network_defaults(target, *(images.laid_out(space, layouts) for space in observed))
    defaults = {**defaults, **for_target}
    network = dataclasses.replace(given.with_defaults(**defaults), image_layout=layouts)
    inferred: dict[str, object] = {"image_layout": layouts}
    inferred |= {"encoder": network.encoder} if "encoder" in for_target else {}
    inferred = {name: value for name, value in inferred.items() if name not in own}
    # Export can rescale a free log σ exactly for a target that acts in the env's units, but not a clipped one.
    is_left_to_target = "action_range" in for_target and network.std == "state"
    if fits_actions and "action_range" not in own and network.output_range is None and not is_left_to_target:
        inferred["action_range"] = _fitted_action_range(team.action_space)
    return with_inferred(network, inferred), defaults


def with_found_mask(network: Network, team: Team, offered: masks.MaskSource) -> Network:
    """`network` with the mask that the actor observes under a usual name, or else the one that the env `offered`."""
    # Keep what `init_from` was trained with.
    if network.action_mask is False or masks.key_in("obs", network.action_mask):
        return network
    found = (masks.find_in_observation(model.actor_space, model.action_space) for model in team.models(network))
    source = next(filter(None, found), offered)
    if isinstance(source, str) and source != network.action_mask and source.rpartition(".")[2] in masks.LOOSE_NAMES:
        warnings.warn(
            f"{source} has the size of an action mask, and is obeyed as one. Set network.action_mask={source!r} if it "
            "is one, or False if it is something else.",
            stacklevel=2,
        )
    return with_inferred(network, {"action_mask": source})


def _image_layout(network: Network, wants_images: bool, observed: Sequence[Space]) -> images.Layouts | None:
    """The layout of every Box of several axes in the agents' spaces `observed`, or None if none needs one.

    What `network` gives is kept, and the rest is guessed. `wants_images` says that the user has chosen an encoder.
    """
    boxes = [pair for space in observed for pair in images.candidates(space).items()]
    _check_is_used(network.image_layout, boxes)
    wants_images = wants_images and all(images.guess(box).layout == FLAT for _, box in boxes)
    found: dict[str, str] = {}
    for path, box in boxes:
        layout = images.chosen(network.image_layout, path, box) or _guessed(network, wants_images, path, box)
        if found.setdefault(path, layout) != layout:
            raise UsageError(
                f"{spaces.label('obs', path)} is {found[path]!r} for one agent and {layout!r} for another; give them "
                "one layout with a wrapper, or set network.image_layout."
            )
    if all(found[path] == box.axes for path, box in boxes):
        return None
    return found.popitem()[1] if len(set(found.values())) == 1 else FrozenDict(found)


def _guessed(network: Network, wants_images: bool, path: str, box: Box) -> str:
    if network.body is not None:  # A user's module gets the array in its declared shape.
        return box.axes
    layout, rival = images.guess(box)
    if len(box.shape) != 3:
        if wants_images:
            return {2: "hw", 4: "thwc"}.get(len(box.shape), FLAT)
        image = images.laid_out(box, layout)
        assert isinstance(image, Box)
        smallest = SMALLEST_SIDE.get(network.encoder, 1)
        if not (image.is_image and network.hidden and min(image.image_shape[:2]) >= smallest) or network.batch_norm:
            return FLAT
    if rival:
        warnings.warn(
            f"{spaces.label('obs', path)} has the shape {box.shape}, which fits both {layout!r} and {rival!r} "
            f"(h height, w width, c channels). It is read as {layout!r}; set network.image_layout to say which it is, "
            f"or to {FLAT!r} if it is not an image.",
            stacklevel=2,
        )
    return layout


def _check_is_used(layouts: images.Layouts | None, boxes: list[tuple[str, Box]]) -> None:
    shapes = ", ".join(f"{spaces.label('obs', path)} {box.shape}" for path, box in boxes)
    has = f"it has {shapes}" if boxes else "it has no Box of several axes"
    if isinstance(layouts, str):
        if layouts != FLAT and not any(images.chosen(layouts, *pair) for pair in boxes):
            raise UsageError(f"image_layout={layouts!r} fits no part of the observation; {has}.")
        return
    for key, layout in (layouts or {}).items():
        if key not in dict(boxes):
            hint = suggest(key, dict(boxes)) if any(path for path, _ in boxes) else f"{has}."
            raise UsageError(f"image_layout names {key!r}, which is no part with several axes; {hint}")
        if not images.chosen(layouts, key, dict(boxes)[key]):
            raise UsageError(
                f"image_layout gives {key!r} the layout {layout!r}, but it needs a letter for each axis; {has}."
            )


def _fitted_action_range(space: Space) -> encoding.ActionRange:
    """The `action_range` under which outputs near 0 explore within all finite bounds. None if they do already."""
    center, _, low, high = encoding.action_scaling(space, encoding.FIT)
    is_fitted = encoding.is_fitted(low, high)
    if not center.any() and ((high[is_fitted] >= 1) & (high[is_fitted] <= encoding.FITTED_RANGE)).all():
        return None
    return encoding.FITTED_RANGE if is_fitted.all() else encoding.FIT


def describe(spec: EnvSpec, network: Network) -> str:
    """One line that says how the env is read. What several agents have in common is said once."""
    parts = [part for model in spec.team.models(network) for part in _observation(model)]
    parts += [_mask(spec, network)] if spaces.branches(spec.action_space) else []
    parts += [part for model in spec.team.models(network) for part in _actions(model)]
    return f"Reading {spec.name}: {'; '.join(dict.fromkeys(parts))}."


def _observation(model: Model) -> Iterator[str]:
    if not model.images:
        yield f"obs is {sum(encoding.feature_shape(x)[0] for x in spaces.leaves(model.observation_space))} numbers"
    for path, box in images.candidates(model.observation_space).items():
        name = f"{spaces.label('obs', path)} {box.shape}"
        if not box.is_image:
            yield f"{name} is flattened"
        elif model.network.body is not None:
            yield f"{name} reaches your module as {box.image_shape}"
        else:
            height, width, channels = box.image_shape
            yield f"{name} is an image of {height}×{width} with {channels} channel{'s' * (channels > 1)} ({box.axes})"


def _mask(spec: EnvSpec, network: Network) -> str:
    source: Any = network.action_mask
    is_observed = masks.key_in("obs", source) is not None
    sources = [source] * is_observed + ["the env" if is_observed or not source else source] * spec.masked
    return f"the action mask comes from {' and '.join(sources)}" if sources else "there is no action mask"


def _actions(model: Model) -> Iterator[str]:
    if not model.continuous_size:
        return
    half_width = model.network.output_range
    _, _, low, high = encoding.action_scaling(model.action_space, half_width)
    is_same = (low == low[0]).all() and (high == high[0]).all()
    bounds = f"[{low[0]:g}, {high[0]:g}]" if is_same else "their bounds"
    if half_width is None:
        yield "actions are the outputs" + (f", clipped to {bounds}" if np.isfinite([low, high]).any() else "")
        return
    if half_width == encoding.FIT:
        half_width, bounds = encoding.FITTED_RANGE, "the axes that have both bounds"
    yield f"actions are the outputs, with [-{half_width:g}, {half_width:g}] stretched over {bounds}"
