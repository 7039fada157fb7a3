"""The spaces and the network that an ML-Agents state_dict implies, since the file has no configuration."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError, checks
from jaxrl.networks import EXTRINSIC, Model, Network
from jaxrl.networks.spec import CONVOLUTIONS

from ... import description, weights
from ...weights import StateDict
from . import keys

Shape = tuple[int, ...]

_UNSUPPORTED = {
    "attention over observations of variable length": ("rsa.", "self_attn.", "x_self_encoder.", "embedding_norm"),
    "a hypernetwork for goal signals": ("hypernet",),
}


class Layout(NamedTuple):
    """Where a release keeps each part of its actor, and whether its image shapes are `channels_first`."""

    vectors: str
    images: str
    mlp: str
    continuous: str
    discrete: str
    channels_first: bool


CURRENT = Layout("processors", "processors", "_body_endoder", keys.CONTINUOUS, keys.DISCRETE, True)
LEGACY = Layout("vector_processors", "visual_processors", "linear_encoder", "distribution", "distribution", False)


class Sizes(NamedTuple):
    """What the keys and the shapes of an actor's state_dict say. `inputs` are those of its first hidden layer."""

    inputs: int
    hidden_units: int
    num_layers: int
    memory_size: int
    normalize: bool
    encoders: tuple[str, ...]
    continuous_size: int
    branches: tuple[int, ...]
    has_conditional_sigma: bool

    def in_words(self) -> dict[str, str]:
        """Each size as someone who has written a trainer file knows it."""
        return {
            "vectors": f"{self.inputs - len(self.encoders) * self.hidden_units} numbers in its vector observations",
            "images": f"visual observations with vis_encode_type: {', '.join(self.encoders)}"
            if self.encoders
            else "no visual observations",
            "width": f"hidden_units: {self.hidden_units}",
            "depth": f"num_layers: {self.num_layers}",
            "memory": f"memory_size: {self.memory_size}" if self.memory_size else "no memory",
            "normalize": f"normalize: {str(self.normalize).lower()}",
            "continuous": f"{self.continuous_size} continuous actions"
            + (f" of {'SAC' if self.has_conditional_sigma else 'PPO'}" if self.continuous_size else ""),
            "discrete": f"the discrete branches {list(self.branches)}" if self.branches else "no discrete actions",
        }


def sizes_of(actor: StateDict, layout: Layout) -> Sizes:
    """Measure an actor, and refuse one with layers that we do not have."""
    for feature, marks in _UNSUPPORTED.items():
        if key := next((key for key in actor for mark in marks if mark in key), None):
            raise UsageError(f"its key {key!r} belongs to {feature}, which jaxrl's networks do not have")
    width, inputs = weights.shape_of(actor, f"network_body.{layout.mlp}.seq_layers.0.weight", 2)
    depth = len(list(_outputs(actor, f"network_body.{layout.mlp}.seq_layers", step=2)))
    branches = tuple(_outputs(actor, f"{layout.discrete}.branches", step=1))
    is_continuous = not branches or bool(weights.unprefixed(actor, f"{layout.continuous}.mu"))
    has_memory = bool(weights.unprefixed(actor, "network_body.lstm"))
    return Sizes(
        inputs=inputs,
        hidden_units=width,
        num_layers=depth,
        continuous_size=weights.shape_of(actor, f"{layout.continuous}.mu.weight", 2)[0] if is_continuous else 0,
        memory_size=2 * weights.shape_of(actor, "network_body.lstm.lstm.weight_hh_l0", 2)[1] if has_memory else 0,
        normalize=any(".normalizer." in key for key in actor),
        encoders=tuple(_encoders(weights.unprefixed(actor, f"network_body.{layout.images}"))),
        branches=branches,
        has_conditional_sigma=bool(weights.unprefixed(actor, f"{layout.continuous}.log_sigma")),
    )


def model_of(actor: StateDict, layout: Layout, streams: tuple[str, ...], hint: object, squashing: object) -> Model:
    """Work out the spaces and the network of an actor.

    `hint` is the user's observation_shapes and `squashing` is their action_squashing. Either may be None.
    """
    sizes = sizes_of(actor, layout)
    size, branches = sizes.continuous_size, sizes.branches
    if squashing is None and sizes.has_conditional_sigma:
        warnings.warn(
            "This actor has a conditional σ, which ML-Agents' PPO never builds. It is read as unsquashed; if it is "
            "SAC's, give the hint action_squashing='tanh'.",
            stacklevel=2,
        )

    processors = weights.unprefixed(actor, f"network_body.{layout.images}")
    shapes = _vector_shapes(actor, layout, sizes.inputs) if hint is None else _checked(hint, layout, processors)
    if (images := sum(len(shape) == 3 for shape in shapes)) != len(sizes.encoders):
        raise UsageError(f"it encodes {len(sizes.encoders)} images, and observation_shapes has {images}")
    if (given := sum(shape[0] if len(shape) == 1 else sizes.hidden_units for shape in shapes)) != sizes.inputs:
        first = f"network_body.{layout.mlp}.seq_layers.0.weight"
        raise UsageError(f"{first!r} takes {sizes.inputs} features, and its observations give {given}")

    network = Network(
        hidden=(sizes.hidden_units,) * sizes.num_layers,
        activation="swish",
        memory_size=sizes.memory_size,
        encoder=next(iter(sizes.encoders), "simple"),
        shared_critic=bool(streams and weights.unprefixed(actor, keys.VALUE_HEADS)),
        std="state" if sizes.has_conditional_sigma else "free",
        squash=checks.choice("action_squashing", squashing or "none", ("none", "tanh")) == "tanh" and bool(size),
        action_range=keys.ACTION_RANGE,
        initializer="mlagents",
        epsilons="mlagents",
    )
    observed = [
        spaces.Box(shape) if len(shape) == 1 else spaces.Box(shape, low=(0.0,), high=(1.0,)) for shape in shapes
    ]
    actions: list[spaces.Space] = [spaces.Box((size,), low=(-1.0,), high=(1.0,))] if size else []
    if branches:
        actions.append(spaces.Discrete(branches, (0,) * len(branches), (len(branches),) if len(branches) > 1 else ()))
    description.check_limits(
        {"layers": sizes.num_layers, "parts of spaces": len(shapes), "discrete branches": len(branches)}
    )
    return Model(_one_or_tuple(observed), _one_or_tuple(actions), network, streams)


def streams_of(actor: StateDict, critic: StateDict) -> tuple[str, ...]:
    """The critic's reward streams, the environment's first. There are none if a `Policy` cannot hold this critic."""
    names = dict.fromkeys(key.split(".")[0] for key in weights.unprefixed(critic, keys.VALUE_HEADS))
    if critic and not names:
        raise UsageError(f"the key '{keys.VALUE_HEADS}.{EXTRINSIC}.weight' of its critic is missing")
    if EXTRINSIC not in names:
        return ()
    if has_own_statistics(critic, actor):
        warnings.warn(
            "The critic has observation statistics of its own, so only the actor is read. ML-Agents leaves it so "
            "before release 0.28, and in a run that started from a file without a critic.",
            stacklevel=2,
        )
        return ()
    return (EXTRINSIC, *(name for name in names if name != EXTRINSIC))


def has_own_statistics(critic: StateDict, actor: StateDict) -> bool:
    """This compares the counts, since the mean and the variance of a sensor that always reads zero never move."""
    counts = [key for key in critic if key.endswith(".normalizer.normalization_steps") and key in actor]
    return any(not np.array_equal(actor[key].ravel(), critic[key].ravel()) for key in counts)


def warn_if_sensors_are_joined(model: Model, actor: StateDict, modules: Sequence[str]) -> None:
    """Warn if `model`, which was read without a hint, may have one vector in place of several.

    `modules` are the names of the actor's submodules, if the file has them.
    """
    sensors = sum(bool(re.fullmatch(r"network_body\.observation_encoder\.processors\.\d+", name)) for name in modules)
    if sensors == 1 or any(".normalizer." in key for key in actor):
        return
    ((size,),) = weights.feature_shapes(model)
    warnings.warn(
        f"This checkpoint does not say how its {size} inputs divide among its {f'{sensors} ' if sensors else ''}"
        "sensors, so they are read as one vector. A file for Unity needs one input for each sensor; give the hint "
        "observation_shapes=[(size,), ...] with their sizes in Unity's order.",
        stacklevel=2,
    )


def _outputs(state: StateDict, prefix: str, step: int) -> Iterator[int]:
    """How many outputs each of the numbered layers under `prefix` has."""
    for index in itertools.count(0, step):
        if not any(f"{prefix}.{index}.{name}" in state for name in ("weight", "bias")):
            return
        yield weights.shape_of(state, f"{prefix}.{index}.weight", 2)[0]


def _encoders(processors: StateDict) -> list[str]:
    """The kind of each image encoder."""
    by_channels = {layers[0][0]: kind for kind, layers in CONVOLUTIONS.items() if layers and kind != "small"}
    kinds = []
    for index in dict.fromkeys(key.split(".")[0] for key in processors if ".normalizer." not in key):
        own = weights.unprefixed(processors, index)
        first = own.get("conv_layers.0.weight")
        if weights.unprefixed(own, "sequential"):
            kinds.append("resnet")
        elif weights.unprefixed(own, "conv_layers"):
            kinds.append(by_channels.get(0 if first is None or not first.ndim else len(first), "simple"))
        else:
            kinds.append("fully_connected")
    return kinds


def _vector_shapes(actor: StateDict, layout: Layout, inputs: int) -> list[Shape]:
    """The normalisers give the vectors' sizes. Without any, the input is read as one vector, which acts the same."""
    pattern = re.compile(rf"network_body\.{layout.vectors}\.(\d{{1,4}})\.normalizer\.")
    indices = {int(found[1]) for found in map(pattern.match, actor) if found}
    means = (f"network_body.{layout.vectors}.{k}.normalizer.running_mean" for k in range(max(indices, default=-1) + 1))
    return [weights.shape_of(actor, key, 1) for key in means] or [(inputs,)]


def _checked(shapes: object, layout: Layout, processors: StateDict) -> list[Shape]:
    """Check the hint observation_shapes, and put the channels of its images last."""
    if not isinstance(shapes, list | tuple) or not shapes or not all(isinstance(x, list | tuple) for x in shapes):
        raise UsageError(f"observation_shapes={shapes!r} must list a shape for each observation, such as [(8,)]")
    shapes = [tuple(checks.count("a size in observation_shapes", size) for size in shape) for shape in shapes]
    if odd := [shape for shape in shapes if len(shape) not in (1, 3)]:
        raise UsageError(f"observation_shapes has {odd[0]}, which is neither a vector nor an image")
    if not layout.channels_first:
        return shapes
    return [_channels_last(shape, weights.unprefixed(processors, str(index))) for index, shape in enumerate(shapes)]


def _channels_last(shape: Shape, encoder: StateDict) -> Shape:
    """Move the channels last, unless the first convolution shows that they are there, as before release 1.0."""
    kernel = encoder.get("conv_layers.0.weight", encoder.get("sequential.0.weight"))
    if kernel is not None and kernel.shape[1:2] == shape[-1:] != shape[:1]:
        return shape
    return (*shape[1:], shape[0])


def _one_or_tuple(parts: Sequence[spaces.Space]) -> spaces.Space:
    return parts[0] if len(parts) == 1 else spaces.Tuple(tuple(parts))
