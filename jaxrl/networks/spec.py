"""`Network`, the description of an architecture that both JAX and PyTorch can build."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn

from jaxrl._base import UsageError, checks, records, settings
from jaxrl._base.settings import choice, count, flag, number, setting
from jaxrl.distributions import EXACT, Epsilons
from jaxrl.networks import custom
from jaxrl.spaces import images, masks
from jaxrl.spaces.encoding import FIT, ActionRange

USUAL_ACTIVATIONS = ("tanh", "relu", "swish", "elu", "gelu", "leaky_relu")
ACTIVATIONS = (*USUAL_ACTIVATIONS, "gelu_tanh", "selu", "sigmoid", "softplus", "mish", "identity")
INITIALIZERS = ("orthogonal", "mlagents", "torch")
STD_LAYERS = ("state", "softplus", "tanh", "linear")
"""The kinds of σ that a layer computes from the embedding."""
STD_KINDS = ("free", *STD_LAYERS, "none")
MEMORY_STATES = {"lstm": 2, "gru": 1}
"""How many vectors one layer of each cell carries from step to step."""
EPSILONS = {"none": EXACT, "mlagents": Epsilons(delta=1e-7), "policies": Epsilons(std=1e-4)}
LOG_STD_BOUNDS = (-20.0, 2.0)
TANH_LOG_STD_BOUNDS = (-5.0, 2.0)
SMALLEST_SOFTPLUS_STD, SMALLEST_LINEAR_STD = 1e-3, 1e-6
LAYER_NORM_EPSILON = 1e-5
BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.1

CONVOLUTIONS: dict[str, tuple[tuple[int, int, int], ...]] = {
    "simple": ((16, 8, 4), (32, 4, 2)),
    "nature_cnn": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "match3": ((35, 3, 1), (144, 3, 1)),
    "small": ((16, 3, 1),),
    "fully_connected": (),
}
"""Channels, kernel and stride of each unpadded convolution of the plain image encoders."""
RESNET_CHANNELS = (16, 32, 32)
SMALLEST_SIDE = {"simple": 20, "nature_cnn": 36, "match3": 5, "small": 3, "fully_connected": 1, "resnet": 15}
ENCODERS = ("auto", *SMALLEST_SIDE)
_MODULES = "a flax.linen module, an NNX module or a function of `rngs` that makes one"
WIDEST, DEEPEST = 2**16, 256


def _widths(name: str, widths: object) -> tuple[int, ...]:
    if not isinstance(widths, tuple | list):
        raise UsageError(f"{name}={widths!r} must list the layers' widths, such as [64, 64].")
    return tuple(checks.count(f"{name}[{index}]", width) for index, width in enumerate(widths))


def _keys(name: str, keys: object) -> tuple[str, ...]:
    if not isinstance(keys, tuple | list) or not all(isinstance(key, str) for key in keys):
        raise UsageError(f"{name}={keys!r} must list keys of the observation, such as ['privileged_state'].")
    return tuple(keys)


def _action_range(name: str, value: object) -> ActionRange:
    return checks.choice(name, value, [FIT]) if isinstance(value, str) else checks.number(name, value, above=True)


def _body(name: str, body: object) -> nn.Module:
    if (module := custom.as_linen(body)) is None:
        raise UsageError(f"{name}={body!r} must be {_MODULES}.")
    return module


@records.register("network")
@settings.documented
@dataclass(frozen=True, repr=False)
class Network:
    """A policy's architecture: image encoders, then an MLP, then an optional memory, then the heads.

    For example, `Network(hidden=(256, 256), activation="relu")`. A field that you leave out takes the default of the
    algorithm or the export target, so `Network(memory_size=64)` adds memory and changes nothing else.
    """

    hidden: tuple[int, ...] = setting((64, 64), _widths, "the widths of the MLP's hidden layers.", limit=WIDEST)
    activation: str = choice(
        "tanh",
        ACTIVATIONS,
        "tanh, relu, swish, elu, gelu (exact), gelu_tanh (flax's approximation), leaky_relu (slope 0.01), selu, "
        "sigmoid, softplus, mish or identity.",
    )
    memory_size: int = count(
        0,
        "the total size of the recurrent state, such as an LSTM's h and c together. 0 means no memory.",
        minimum=0,
        limit=WIDEST,
    )
    encoder: str = choice(
        "auto",
        ENCODERS,
        "the image encoder: simple, nature_cnn, match3, resnet, fully_connected, small (one 3×3 convolution) or auto. "
        "auto takes the first of nature_cnn, simple, small and fully_connected that the image is large enough for.",
    )
    shared_critic: bool | None = flag(
        None, "whether the critic shares the actor's body. None shares it if there is memory or an image."
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None, _widths, "the widths of a separate critic, if they are not `hidden`.", limit=WIDEST
    )
    layer_norm: bool = flag(False, "apply layer norm before the activation in every MLP layer but the last.")
    batch_norm: bool = flag(
        False, "apply batch norm to the MLP's input (MADDPG only). The policy's normaliser holds its statistics."
    )
    std: str = choice(
        "free",
        STD_KINDS,
        'how the standard deviation σ of continuous actions is computed. "free" learns one vector, and "none" has no '
        'noise. The others use a layer with the output x: "state" takes log σ = x clipped to [−20, 2], "tanh" takes '
        'log σ = tanh(x) stretched over [−5, 2], "softplus" takes σ = softplus(x) + 0.001, and "linear" takes '
        "σ = max(x, 1e-6).",
    )
    initial_log_std: float = number(0.0, 'the first value of log σ, if `std` is "free" or "linear".', low=-math.inf)
    squash: bool = flag(False, "pass continuous outputs through tanh, and stretch them over the action bounds.")
    action_range: ActionRange = setting(
        None,
        _action_range,
        "map outputs in [−action_range, action_range] to the action bounds. None leaves them in the env's units, or "
        'means 1 with `squash`. "fit" means 2 for the axes that have both bounds, and None for the others. Actions '
        "are always clipped to the bounds. `ppo.standard` fits the range unless you give one.",
    )
    inverse_temperature: float = number(1.0, "a fixed factor on the logits.", above=True)
    initializer: str = choice(
        "orthogonal", INITIALIZERS, 'how the weights start: "orthogonal", "mlagents" or "torch" (PyTorch\'s default).'
    )
    epsilons: str = choice(
        "none", EPSILONS, 'add the small constants of another library to log-probabilities: "mlagents" or "policies".'
    )
    body: nn.Module | None = setting(
        None,
        _body,
        "your own Linen or NNX module in place of the encoders and the MLP. It maps encoded observations [B, ...], in "
        "the structure of their space, to features [B, E]. Only the torch target exports it.",
    )
    critic_only: tuple[str, ...] | None = setting(
        None,
        _keys,
        "the keys of a Dict observation that only the critic sees, which then has its own body. None means the key "
        '"privileged_state" if there is one, as in MuJoCo Playground.',
    )
    image_layout: images.Layouts | None = setting(
        None,
        images.checked,
        'the axes of an image, such as "chw" or "thwc" (h height, w width, c channels, t stacked frames), or "flat" '
        "if it is not an image. Give a dict by key for several images. Builders infer it from the shapes unless you "
        'give it. None reads three axes as "hwc".',
    )
    action_mask: masks.MaskSource = setting(
        None,
        masks.checked_source,
        'where the env gives its mask: "obs.KEY", "info.KEY" or "env.METHOD". Builders look for it unless you give it. '
        'None takes only `info["action_mask"]` or a JAX env\'s `action_mask`, and False ignores every mask.',
    )
    memory_cell: str = choice("lstm", MEMORY_STATES, 'the recurrent cell: "lstm" or "gru".')
    memory_layers: int = count(1, "how many recurrent layers are stacked. They share `memory_size` evenly.", limit=16)
    memory_first: bool = flag(False, "put the memory before the MLP, as Stable-Baselines3 and rsl_rl do.")
    critic_memory_size: int | None = count(
        None,
        "the memory size of a separate critic. None means `memory_size`, and 0 means no memory.",
        minimum=0,
        limit=WIDEST,
    )
    encoder_size: int | None = count(
        None, "the output size of each image encoder. None means `hidden[0]`.", limit=WIDEST
    )
    encoder_activation: str = choice("leaky_relu", ACTIVATIONS, "the activation of every image encoder but resnet.")
    actor_only: tuple[str, ...] = setting(
        (), _keys, "the keys of a Dict observation that only the actor sees. The critic then has its own body."
    )

    def __new__(cls, *args: object, **kwargs: object) -> "Network":
        names = [field.name for field in dataclasses.fields(cls)]
        checks.known_settings("Network", kwargs, names)
        network = super().__new__(cls)
        vars(network)["_given"] = (*names[: len(args)], *kwargs)
        return network

    def __post_init__(self) -> None:
        vars(self).update(settings.checked(self))
        states = MEMORY_STATES[self.memory_cell] * self.memory_layers
        for name in ("memory_size", "critic_memory_size"):
            if (size := getattr(self, name) or 0) % states:
                rule = (
                    "even, to hold both LSTM states"
                    if self.memory_layers == 1
                    else f"a multiple of {states}, to hold the states of {self.memory_layers} layers"
                )
                raise UsageError(f"{name}={size} must be {rule}; try {size + -size % states}.")
        if self.critic_memory_size and not self.memory_size:
            raise UsageError(
                f"critic_memory_size={self.critic_memory_size} needs an actor with memory; set memory_size too."
            )
        if self.shared_critic and (own := self.critic_settings):
            raise UsageError(f"{own[0]} needs a critic with its own body; leave it out or set shared_critic=False.")

    @property
    def critic_settings(self) -> list[str]:
        """The fields that set the critic's body apart from the actor's."""
        sizes = [name for name in ("critic_hidden", "critic_memory_size") if getattr(self, name) is not None]
        return sizes + ["actor_only"] * bool(self.actor_only)

    @property
    def of_critic(self) -> "Network":
        """This network with a separate critic's sizes in place of the actor's."""
        hidden = self.hidden if self.critic_hidden is None else self.critic_hidden
        memory_size = self.memory_size if self.critic_memory_size is None else self.critic_memory_size
        return dataclasses.replace(self, hidden=hidden, memory_size=memory_size, critic_memory_size=None)

    @property
    def memory_names(self) -> list[str]:
        """The names of the recurrent layers among a body's parameters: `lstm`, `lstm_1`, … or `gru`, `gru_1`, …"""
        names = [self.memory_cell, *(f"{self.memory_cell}_{k}" for k in range(1, self.memory_layers))]
        return names if self.memory_size else []

    def with_defaults(self, **defaults: Any) -> "Network":
        """This network, with `defaults` in the fields that were not given when it was made."""
        return Network(**defaults | given_fields(self))

    def inheriting(self, source: "Network", free: Collection[str] = (), dropped: Collection[str] = ()) -> "Network":
        """The network for `init_from`: `source` without its `dropped` fields. Only `free` fields may differ from it."""
        inherited = {name: value for name, value in records.fields(source).items() if name not in dropped}
        network = self.with_defaults(**inherited)
        for name, value in inherited.items():
            if getattr(network, name) != value and name not in free:
                raise UsageError(
                    f"The network has {name}={getattr(network, name)!r}, but init_from has {value!r}; leave it out."
                )
        return network

    @property
    def output_range(self) -> ActionRange:
        """The half-width of the continuous outputs, after any squash, that is stretched over the action bounds."""
        return 1.0 if self.squash else self.action_range

    def encoder_for(self, shape: tuple[int, ...]) -> str:
        """The encoder of an image of `shape` (height, width, channels)."""
        side = min(shape[:2])
        fitting = [name for name in ("nature_cnn", "simple", "small", "fully_connected") if side >= SMALLEST_SIDE[name]]
        if self.encoder == "auto":
            return fitting[0]
        if side < SMALLEST_SIDE[self.encoder]:
            raise UsageError(
                f"An image of shape {shape} (height, width, channels) is too small for encoder={self.encoder!r}, "
                f"which needs sides of {SMALLEST_SIDE[self.encoder]}; try encoder={fitting[0]!r}."
            )
        return self.encoder

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if field.name in ("hidden", "activation") or getattr(self, field.name) != field.default
        ]
        return f"Network({', '.join(shown)})"


def given_fields(network: Network) -> dict[str, Any]:
    """The fields that were given when `network` was made, and neither left at a default nor worked out."""
    return {name: getattr(network, name) for name in vars(network)["_given"]}


def with_inferred(network: Network, inferred: Mapping[str, object]) -> Network:
    """`network` with fields that were worked out for one env. They count as not given, so another env gets its own."""
    changed = dataclasses.replace(network, **inferred)  # type: ignore[arg-type]
    vars(changed)["_given"] = tuple(name for name in given_fields(network) if name not in inferred)
    return changed


def as_network(name: str, network: object) -> Network:
    """A builder's `network=` argument: a `Network`, or a user's flax module as the body of one."""
    if isinstance(network, Network):
        return network
    if isinstance(network, type) and issubclass(network, nn.Module):
        raise UsageError(f"{name} is the class {network.__name__}; give an instance, as in {network.__name__}().")
    if (body := custom.as_linen(network)) is None:
        raise UsageError(f"{name}={network!r} must be a jaxrl.Network or {_MODULES}.")
    return Network(body=body)
