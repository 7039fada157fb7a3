"""What each export target can hold. It needs no torch, so a builder can refuse a network before training."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl._base import UsageError, checks, settings
from jaxrl.core import rsl_rl_limits, sb3_limits
from jaxrl.networks import Model, custom
from jaxrl.networks.spec import ACTIVATIONS, SMALLEST_SIDE, USUAL_ACTIVATIONS
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.spaces import encoding


@dataclasses.dataclass(frozen=True)
class Limits:
    """The policies that a target library's own network can express exactly.

    Attributes:
        heads: the (std, squash) pairs of its continuous heads.
        action_range: the units of an unsquashed head, as in `Network`.
        stretches: whether a squashed action may stand for any bounds, and not only for [−1, 1].
        branches: the most discrete choices in one action.
        encoders: for images. With none, the observation is one vector.
        layers: the least and the most hidden layers.
        own_critic_widths: whether the critic's layers may differ from the actor's.
        clips: whether it can clip normalised observations. A normaliser that does not clip fits any target.
        partly_normalizes: whether such a normaliser may leave out some of the vectors.
        groups: whether the observation may be a Dict of vectors, of which the critic has its own choice.
        differences: a function that describes anything else in a policy that the target cannot hold.
        fields: those of `_RARE_FIELDS` that it can hold.
        onnx: overrides of these limits for its ONNX file, whose reader accepts any graph.
        off_policy: overrides for a policy that squashes its actions and has no state-value critic.
        network: the fields of `Network` that a builder picks for it.
        normalizer: the arguments of `Normalizer.create` that a builder picks for it.
    """

    heads: tuple[tuple[str, bool], ...]
    action_range: float | None = None
    stretches: bool = True
    branches: float = 1
    hybrid: bool = False
    masks: bool = False
    encoders: tuple[str, ...] = ()
    memory: bool = False
    activations: tuple[str, ...] = USUAL_ACTIVATIONS
    layers: tuple[int, float] = (0, math.inf)
    equal_widths: bool = False
    layer_norm: bool = False
    own_critic_widths: bool = True
    clips: bool = False
    partly_normalizes: bool = False
    teams: bool = False
    groups: bool = False
    differences: Callable[[Policy], Iterator[str]] | None = None
    fields: str = ""
    onnx: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    off_policy: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    network: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    normalizer: Mapping[str, Any] = dataclasses.field(default_factory=dict)


# Folded into a layer, a constant feature's tiny variance would multiply float32's rounding by 1e4.
UNCLIPPED = {"clip": math.inf, "epsilon": 1e-4}
_MLAGENTS = Limits(
    heads=(("free", False), ("state", False), ("free", True), ("state", True)),
    action_range=3.0,
    branches=math.inf,
    hybrid=True,
    masks=True,
    encoders=("simple", "match3", "fully_connected", "nature_cnn", "resnet"),
    memory=True,
    activations=("swish",),
    layers=(1, math.inf),
    equal_widths=True,
    own_critic_widths=False,
    clips=True,
    onnx={"activations": ACTIVATIONS, "equal_widths": False, "own_critic_widths": True},
    network={"activation": "swish", "action_range": 3.0},
    normalizer={"clip": 5.0},
)
_RSL_RL = Limits(
    heads=(("free", False),),
    branches=0,
    memory=True,
    activations=tuple(name for name in ACTIVATIONS if name != "gelu_tanh"),
    groups=True,
    differences=rsl_rl_limits.differences,
    fields="memory_cell memory_layers memory_first critic_memory_size actor_only",
    network={"activation": "elu", "action_range": None, "memory_first": True},
    normalizer=UNCLIPPED,
)
_OLD_RSL_RL = dataclasses.replace(_RSL_RL, fields="memory_cell memory_layers memory_first actor_only")
LIMITS: dict[str, Limits] = {
    "mlagents": _MLAGENTS,
    "mlagents-legacy": dataclasses.replace(
        _MLAGENTS, hybrid=False, encoders=("simple", "match3", "nature_cnn", "resnet")
    ),
    "mushroom": Limits(heads=(("free", False),), layer_norm=True, clips=True, network={"action_range": None}),
    "pytorchrl": Limits(
        heads=(("free", False), ("free", True), ("state", True), ("none", True)),
        action_range=1.0,
        activations=("relu", "tanh", "leaky_relu"),  # Its MLP asks PyTorch for a gain, and the others have none.
        layer_norm=True,
        own_critic_widths=False,
        network={"activation": "relu", "action_range": 1.0},
        normalizer=UNCLIPPED,
    ),
    "policies": Limits(
        heads=(("free", False), ("state", False), ("none", False), ("free", True), ("state", True)),
        stretches=False,
        branches=0,
        activations=("relu",),
        layers=(2, 2),
        equal_widths=True,
        network={"activation": "relu", "std": "state", "action_range": None},
        normalizer=UNCLIPPED,
    ),
    "maddpg": Limits(
        heads=(("none", True),),
        activations=("relu",),
        layers=(2, 2),
        equal_widths=True,
        teams=True,
        network={"activation": "relu"},
        normalizer=UNCLIPPED,
    ),
    "sb3": Limits(
        heads=(("free", False),),
        branches=math.inf,
        masks=True,
        encoders=("nature_cnn",),
        memory=True,
        activations=tuple(name for name in ACTIVATIONS if name != "gelu_tanh"),
        clips=True,
        partly_normalizes=True,
        differences=sb3_limits.differences,
        fields="memory_layers memory_first encoder_size encoder_activation",
        off_policy={"heads": (("state", True), ("free", True), ("none", True)), "memory": False},
        network={"memory_first": True, "encoder_activation": "relu"},
    ),
    "rsl_rl": _RSL_RL,
    "rsl_rl-4": _RSL_RL,
    "rsl_rl-3": _OLD_RSL_RL,
    "rsl_rl-2": dataclasses.replace(
        _OLD_RSL_RL, activations=("elu", "selu", "relu", "leaky_relu", "tanh", "sigmoid", "identity")
    ),
}
"""Every target but `torch`, which holds all that `Network` can describe."""

TARGETS = ("torch", *LIMITS)

# The fields of `Network` that the PyTorch modules and the ONNX writer know. Any other must be at its default.
_EXPORTED_FIELDS = (
    "hidden activation memory_size encoder shared_critic critic_hidden critic_only layer_norm batch_norm std "
    "initial_log_std squash action_range inverse_temperature initializer epsilons image_layout action_mask body"
)
# The torch target knows these too, and another only if its `Limits.fields` says so.
_RARE_FIELDS = "memory_cell memory_layers memory_first critic_memory_size encoder_size encoder_activation actor_only"


def network_defaults(target: str | None, *observation_spaces: spaces.Space) -> dict[str, Any]:
    """The fields of `Network` that a builder picks for `target`. The encoder suits the laid-out spaces."""
    limits = LIMITS.get(target or "torch")
    if limits is None:
        return {}
    leaves = [leaf for space in observation_spaces for leaf in spaces.leaves(space)]
    sides = [min(leaf.image_shape[:2]) for leaf in leaves if isinstance(leaf, spaces.Box) and leaf.is_image]
    fitting = [name for name in limits.encoders if sides and min(sides) >= SMALLEST_SIDE[name]]
    return {**limits.network, **({"encoder": fitting[0]} if fitting else {})}


def normalizer_settings(target: str | None) -> dict[str, Any]:
    """The arguments of `Normalizer.create` that a builder picks for `target`."""
    limits = LIMITS.get(target or "torch")
    return {} if limits is None else dict(limits.normalizer)


def members(policy: AnyPolicy) -> list[Policy]:
    """Each agent's policy, or `policy` alone."""
    return [policy] if isinstance(policy, Policy) else [policy[name] for name in policy]


def exported_part(policy: AnyPolicy, target: str = "torch") -> AnyPolicy:
    """`policy` itself or, if its critic sees more than its actor and `target` has no room for that, the actor alone."""
    if not any(member.model.critic_only for member in members(policy)) or (target in LIMITS and LIMITS[target].groups):
        return policy
    actors = tuple(member.actor_only() for member in members(policy))
    return actors[0] if isinstance(policy, Policy) else policy.replace(policies=actors)


def check(target: str, policy: AnyPolicy, onnx: bool = False) -> None:
    """Refuse a policy, or a multi-agent one, that `target` cannot hold. Its arrays may be mere shapes."""
    target = checks.choice("target", target, TARGETS)
    is_off_policy = all(sb3_limits.is_off_policy(member.model) for member in members(policy))
    policy = exported_part(policy, target)
    team = members(policy)
    for member in team:
        if member.model.network.body is not None and target != "torch":
            raise UsageError(
                f"{custom.name_of(member.model.network.body)} is your own flax module, which the {target} target "
                "cannot hold; use target='torch', or describe the network with jaxrl.Network."
            )
        if unknown := settings.changed_beyond(member.model.network, f"{_EXPORTED_FIELDS} {_RARE_FIELDS}"):
            raise UsageError(
                f"No target can hold a network with {unknown[0]} yet; leave that setting out to export it."
            )
        if member.model.network.memory_size and member is not policy:
            raise UsageError("No target holds a team with memory; export each agent's policy[name] on its own.")
    if target == "torch":
        return
    limits = dataclasses.replace(LIMITS[target], **LIMITS[target].off_policy) if is_off_policy else LIMITS[target]
    for_onnx = dataclasses.replace(limits, **limits.onnx)
    limits = for_onnx if onnx else limits
    if not isinstance(policy, Policy) and not limits.teams:
        raise UsageError(
            f"The {target} target holds one agent, and this policy has {len(team)}; export "
            f"policy[{next(iter(policy))!r}], or use target='maddpg' or target='torch'."
        )
    of_spaces = [found for member in team for found in _space_differences(limits, member.model)]
    if len({bool(member.model.branches) for member in team}) > 1:
        of_spaces.append("discrete and continuous agents in one team")
    if of_spaces:
        raise UsageError(f"The {target} target cannot hold {of_spaces[0]}; use target='torch', which holds any space.")
    of_network = dict.fromkeys(found for member in team for found in _network_differences(limits, member))
    if len({member.model.network.hidden for member in team}) > 1:
        of_network["agents of different widths"] = None
    if of_network:
        fits_onnx = limits.onnx and not any(
            found for member in team for found in _network_differences(for_onnx, member)
        )
        raise UsageError(
            f"The {target} target cannot hold {' or '.join(of_network)}; use target='torch', or build the agent "
            f"with target={target!r} and without that setting." + " Its .onnx file can hold it." * bool(fits_onnx)
        )


def _space_differences(limits: Limits, model: Model) -> Iterator[str]:
    observed, actions = model.observation_space, spaces.leaves(model.action_space)
    parts = observed.parts if limits.groups and isinstance(observed, spaces.Dict) else [observed]
    is_vector = all(isinstance(x, spaces.Box) and len(x.shape) == 1 and not x.is_pixels for x in parts)
    if not limits.encoders and not is_vector:
        yield f"the observations {spaces.describe(observed)} (it takes one vector that is not pixels)"
    if model.continuous_size and model.branches and not limits.hybrid:
        yield "hybrid actions"
    if len(model.branches) > limits.branches:
        yield f"{len(model.branches)} discrete branches (it has one)" if limits.branches else "discrete actions"
    if any(isinstance(leaf, spaces.Discrete) and any(leaf.start) for leaf in actions):
        yield "choices that do not count from zero"
    if any(isinstance(leaf, spaces.Box) and np.dtype(leaf.dtype).kind != "f" for leaf in actions):
        yield "a Box of whole-number actions"


def _network_differences(limits: Limits, policy: Policy) -> Iterator[str]:
    model, network = policy.model, policy.model.network
    if network.hidden and network.activation not in limits.activations:
        yield f"activation={network.activation!r} (it has {', '.join(map(repr, limits.activations))})"
    least, most = limits.layers
    if not least <= len(network.hidden) <= most or (limits.equal_widths and len(set(network.hidden)) > 1):
        yield f"hidden={network.hidden} (it has {least if least == most else 'one or more'} layers of equal width)"
    if model.streams and not limits.own_critic_widths and network.critic_hidden not in (None, network.hidden):
        yield f"critic_hidden={network.critic_hidden} (its critic is as wide as its actor)"
    idle = "" if network.memory_size else "memory_cell memory_layers memory_first"
    idle += "" if model.images else " encoder_size encoder_activation"
    for name in settings.changed_beyond(network, f"{_EXPORTED_FIELDS} {limits.fields} {idle}"):
        yield f"{name}={getattr(network, name)!r}"
    if network.layer_norm and not limits.layer_norm:
        yield "layer_norm=True"
    if network.memory_size and not limits.memory:
        yield f"memory_size={network.memory_size}"
    encoders = sorted({network.encoder_for(image.image_shape) for image in model.images})
    if len(encoders) > 1 or not set(encoders) <= set(limits.encoders):
        yield f"the image encoder {' beside '.join(encoders)} (it has one of {', '.join(limits.encoders)})"
    if limits.differences:
        yield from limits.differences(policy)
    if model.continuous_size:
        yield from _head_differences(limits, model)
    pairs = zip(spaces.leaves(model.observation_space), policy.normalizers, strict=True)
    clips = [
        each.clip if each else math.inf for leaf, each in pairs if isinstance(leaf, spaces.Box) and not leaf.is_image
    ]
    if math.isfinite(min(clips, default=math.inf)):
        if not limits.clips:
            yield f"a normaliser that clips at ±{min(clips):g}"
        elif math.inf in clips and not limits.partly_normalizes:
            yield "a clipping normaliser on only some of the vectors"


def _head_differences(limits: Limits, model: Model) -> Iterator[str]:
    network = model.network
    own = encoding.action_scaling(model.action_space, network.output_range)
    theirs = encoding.action_scaling(model.action_space, limits.action_range)
    if (network.std, network.squash) not in limits.heads:
        yield f"std={network.std!r} with squash={network.squash}"
    elif network.squash:
        if not limits.stretches and (own.center.any() or (own.scale != 1).any()):
            yield "squash=True with action bounds other than [−1, 1]"
    elif (
        isinstance(network.action_range, float) == (limits.action_range is None)
        and not encoding.is_bounded(*encoding.action_scaling(model.action_space, None)[2:]).all()
    ):
        yield f"action_range={network.action_range} with unbounded actions (it has {limits.action_range})"
    elif network.std == "state" and (own.scale != theirs.scale).any() and limits.action_range is not None:
        # Rescaling shifts log σ, but not the bounds that it is clipped to. Export warns of that for the env's units.
        yield f"action_range={network.action_range} with std='state' (it has {limits.action_range})"
