"""The closed vocabulary that describes a network to both frameworks."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn

from jaxrl._base import checks, records
from jaxrl._base.errors import UsageError
from jaxrl.distributions import EXACT, Epsilons

ACTIVATIONS = ("tanh", "relu", "swish", "elu", "gelu", "leaky_relu")
INITIALIZERS = ("orthogonal", "mlagents", "torch")
STD_KINDS = ("free", "state", "none")
EPSILONS = {"none": EXACT, "mlagents": Epsilons(delta=1e-7), "policies": Epsilons(std=1e-4)}
LOG_STD_BOUNDS = (-20.0, 2.0)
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


@records.register("network")
@dataclass(frozen=True, repr=False)
class Network:
    """A policy's architecture: image encoders, then an MLP, then an optional LSTM, then the heads.

    A field that you leave out takes the default of the recipe or export target that gets the network, so
    `Network(memory_size=64)` adds memory and changes nothing else.

    Attributes:
        hidden: the MLP's widths. An image encoder gives `hidden[0]` features.
        activation: tanh, relu, swish, elu, gelu (the exact one) or leaky_relu (slope 0.01).
        memory_size: the width of the memory, which holds the LSTM's h and then its c; 0 for none.
        encoder: for images: simple, nature_cnn, match3, resnet, fully_connected, small (one 3×3 convolution), or
            auto, which takes the first of nature_cnn, simple, small and fully_connected that the image fits.
        shared_critic: whether the value heads sit on the actor's body. None shares with memory or images.
        critic_hidden: the widths of a separate critic, if they are not `hidden`.
        critic_only: the keys of a Dict observation that the actor does not see. None means "privileged_state" where
            there is one, as in MuJoCo Playground. The critic then has its own body, and sees everything.
        layer_norm: normalise before the activation in every MLP layer but the last.
        batch_norm: a learned scale and shift on the MLP's input, which with the policy's normaliser is the acting
            half of an input batch norm.
        std: "free" (one learned vector), "state" (a layer, with log σ clipped to [−20, 2]) or "none" (deterministic).
        initial_log_std: where a free log σ starts.
        squash: pass continuous outputs through tanh, and stretch them over the action bounds.
        action_range: stretch outputs in [−range, range] over the action bounds. None leaves them in the env's units
            (or means 1 with `squash`). Actions are clipped to the bounds either way.
        inverse_temperature: a fixed factor on the logits.
        initializer: "orthogonal", "mlagents" or "torch" (PyTorch's default).
        epsilons: whose small constants the log-probabilities have: "none", "mlagents" or "policies".
        body: your own flax module in place of the encoders and the MLP. It maps encoded observations [B, ...], in
            the structure of their space, to features [B, E]. It trains, but cannot be exported.
    """

    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    memory_size: int = 0
    encoder: str = "auto"
    shared_critic: bool | None = None
    critic_hidden: tuple[int, ...] | None = None
    layer_norm: bool = False
    batch_norm: bool = False
    std: str = "free"
    initial_log_std: float = 0.0
    squash: bool = False
    action_range: float | None = None
    inverse_temperature: float = 1.0
    initializer: str = "orthogonal"
    epsilons: str = "none"
    body: nn.Module | None = None
    critic_only: tuple[str, ...] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Network":
        names = [field.name for field in dataclasses.fields(cls)]
        checks.known_settings("Network", kwargs, names)
        network = super().__new__(cls)
        vars(network)["_given"] = (*names[: len(args)], *kwargs)
        return network

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "hidden": _widths("hidden", self.hidden),
            "activation": checks.choice("activation", self.activation, ACTIVATIONS),
            "memory_size": checks.count("memory_size", self.memory_size, minimum=0),
            "encoder": checks.choice("encoder", self.encoder, ("auto", *SMALLEST_SIDE)),
            "std": checks.choice("std", self.std, STD_KINDS),
            "initial_log_std": checks.number("initial_log_std", self.initial_log_std, -math.inf),
            "inverse_temperature": checks.number("inverse_temperature", self.inverse_temperature, above=True),
            "initializer": checks.choice("initializer", self.initializer, INITIALIZERS),
            "epsilons": checks.choice("epsilons", self.epsilons, EPSILONS),
            **{name: checks.flag(name, getattr(self, name)) for name in ("layer_norm", "batch_norm", "squash")},
        }
        if self.shared_critic is not None:
            checked["shared_critic"] = checks.flag("shared_critic", self.shared_critic)
        if self.critic_hidden is not None:
            checked["critic_hidden"] = _widths("critic_hidden", self.critic_hidden)
        if self.critic_only is not None:
            checked["critic_only"] = _keys("critic_only", self.critic_only)
        if self.action_range is not None:
            checked["action_range"] = checks.number("action_range", self.action_range, above=True)
        vars(self).update(checked)
        if self.memory_size % 2:
            raise UsageError(
                f"memory_size={self.memory_size} must be even, to hold both LSTM states; try {self.memory_size + 1}."
            )
        if self.shared_critic and self.critic_hidden is not None:
            raise UsageError("critic_hidden needs a critic with its own body; leave it out or set shared_critic=False.")
        if self.body is not None and not isinstance(self.body, nn.Module):
            raise UsageError(f"body={self.body!r} must be a flax.linen module.")

    def with_defaults(self, **defaults: Any) -> "Network":
        """This network, with `defaults` in the fields that were not given when it was made."""
        return Network(**{**defaults, **{name: getattr(self, name) for name in vars(self)["_given"]}})

    @property
    def output_range(self) -> float | None:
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


def as_network(network: Any) -> Network:
    """A builder's `network=` argument: a `Network`, a user's flax module, or None for the defaults."""
    if network is None or isinstance(network, nn.Module):
        return Network() if network is None else Network(body=network)
    if not isinstance(network, Network):
        raise UsageError(f"network={network!r} must be a jaxrl.Network or a flax.linen module.")
    return network


def _widths(name: str, widths: Any) -> tuple[int, ...]:
    if not isinstance(widths, tuple | list):
        raise UsageError(f"{name}={widths!r} must list the layers' widths, such as [64, 64].")
    return tuple(checks.count(f"{name}[{index}]", width) for index, width in enumerate(widths))


def _keys(name: str, keys: Any) -> tuple[str, ...]:
    if not isinstance(keys, tuple | list) or not all(isinstance(key, str) for key in keys):
        raise UsageError(f"{name}={keys!r} must list keys of the observation, such as ['privileged_state'].")
    return tuple(keys)
