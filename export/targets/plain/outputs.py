"""Modules that turn the network's embedding into each leaf of the env's action."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl.networks.spec import STD_LAYERS
from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from ... import layers


class Continuous(nn.Module):
    """Turns an embedding into continuous actions [..., C], which are squashed, scaled and clipped for the env."""

    __constants__ = ("squash", "stretch", "same_bounds", "low", "high")
    fixed_center: Tensor
    fixed_scale: Tensor
    fixed_low: Tensor
    fixed_high: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        network, action = policy.model.network, policy.params["action"]
        self.squash, self.stretch = network.squash, network.output_range is not None
        self.mean = layers.linear(action["mean"])
        self.log_std_layer = layers.LogStd(action["log_std"], network.std) if network.std in STD_LAYERS else None
        self.log_std = nn.Parameter(torch.zeros(len(action["log_std"]))) if network.std == "free" else None
        scaling = encoding.action_scaling(policy.model.action_space, network.output_range)
        self.low, self.high = float(scaling.low[0]), float(scaling.high[0])
        self.same_bounds = bool((scaling.low == self.low).all() and (scaling.high == self.high).all())
        layers.register_constants(self, **scaling._asdict())

    def log_std_at(self, embedding: Tensor) -> Tensor:
        if self.log_std_layer is not None:
            return self.log_std_layer(embedding)
        if self.log_std is not None:
            return self.log_std
        return embedding.new_full([1], -math.inf)

    def forward(self, embedding: Tensor, draw: bool) -> Tensor:
        values = self.mean(embedding)
        if draw:
            values = values + self.log_std_at(embedding).exp() * torch.randn_like(values)
        if self.squash:
            values = torch.tanh(values)
        if self.stretch:
            values = torch.addcmul(self.fixed_center, self.fixed_scale, values)
        if self.same_bounds:
            return values.clamp(self.low, self.high)
        return torch.clamp(values, self.fixed_low, self.fixed_high)


class Discrete(nn.Module):
    """Turns an embedding into choices [..., K] counted from zero, or [...] if K is 1.

    A branch whose mask allows nothing gives its first choice, or a uniform sample.
    """

    __constants__ = ("count", "inverse_temperature")

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.sizes, self.inverse_temperature = list(policy.model.branches), policy.model.network.inverse_temperature
        self.count, self.logits = len(self.sizes), layers.linear(policy.params["action"]["logits"])

    def scores(self, embedding: Tensor) -> Tensor:
        logits = self.logits(embedding)
        return logits if self.inverse_temperature == 1.0 else logits * self.inverse_temperature

    def forward(self, embedding: Tensor, mask: Tensor | None, draw: bool) -> Tensor:
        scores = self.scores(embedding)
        if mask is not None:
            if mask.shape != scores.shape:
                raise ValueError(f"mask has shape {list(mask.shape)}, but {list(scores.shape)} is needed.")
            allowed = mask != 0
            has_choice = [part.any(-1, keepdim=True).expand_as(part) for part in allowed.split(self.sizes, -1)]
            scores = torch.where(allowed, scores, torch.cat(has_choice, -1).float() * -1e30)
        if draw:
            scores = scores + layers.gumbel(scores)
        if self.count == 1:
            return scores.argmax(-1)
        return torch.stack([part.argmax(-1) for part in scores.split(self.sizes, -1)], -1)


class Output(nn.Module):
    """Picks out one leaf of the action, in the env's shape and dtype. It is `alone` if no other leaf is of its kind."""

    __constants__ = ("alone", "flat", "rank", "is_box", "rounds", "converts", "shifts")
    fixed_start: Tensor

    def __init__(self, leaf: spaces.Leaf, first: int, alone: bool) -> None:
        super().__init__()
        self.first, self.size, self.alone = first, leaf.size, alone
        self.shape, self.rank = list(leaf.shape) or [0], len(leaf.shape)
        self.is_box, self.dtype = isinstance(leaf, spaces.Box), getattr(torch, leaf.dtype)
        self.flat = alone and not self.is_box and leaf.size == 1  # A single choice comes without a last axis.
        self.rounds = self.is_box and np.dtype(leaf.dtype).kind != "f"
        self.converts = leaf.dtype != ("float32" if self.is_box else "int64")
        start = leaf.start if isinstance(leaf, spaces.Discrete) else (0,)
        self.shifts = any(start)
        layers.register_constants(self, start=np.array(start[0] if self.flat else start, np.int64))

    def forward(self, numbers: Tensor, choices: Tensor) -> Tensor:
        values = numbers if self.is_box else choices
        if not self.alone:
            values = values.narrow(-1, self.first, self.size)
        if self.rounds:
            values = values.round()
        if self.shifts:
            values = values + self.fixed_start
        if self.flat and self.rank > 0:
            values = values.unsqueeze(-1).unflatten(-1, self.shape)
        elif not self.flat and self.rank != 1:
            values = values.squeeze(-1) if self.rank == 0 else values.unflatten(-1, self.shape)
        return values.to(self.dtype) if self.converts else values
