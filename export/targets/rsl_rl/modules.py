"""The module that rsl_rl deploys: one vector of observations in, and the mean action out."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from ... import layers, weights
from . import statistics


class Side(nn.Module):
    """The "actor" or the "critic": its normaliser, any recurrent layers, and its MLP."""

    fixed_mean: Tensor
    fixed_divisor: Tensor

    def __init__(self, policy: Policy, side: str) -> None:
        super().__init__()
        network, body = policy.model.body(side).network, policy.params[side]
        last = policy.params["action"]["mean"] if side == "actor" else policy.params["value"]
        mean, divisor, _ = statistics.of_policy(policy, side)
        layers.register_constants(self, mean=mean.astype(np.float32), divisor=divisor.astype(np.float32))
        self.rnn = layers.memory(network, body) if network.memory_size else None
        self.mlp = layers.mlp(body, network.activation, last)
        state = weights.lstm("rnn", body) | weights.mlp("mlp", body, last)
        self.load_state_dict({key: layers.tensor(array) for key, array in state.items()})

    def forward(self, obs: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        values = (obs - self.fixed_mean) / self.fixed_divisor
        if self.rnn is not None:
            values, memory = self.rnn.forward(values, memory)
        return self.mlp(values), memory


class Deployed(layers.TargetModule):
    """The deployed actor. As in the original, it stores one robot's memory. Unlike the original, it clips actions."""

    scripted: ClassVar[tuple[str, ...]] = ("step", "reset")
    fixed_low: Tensor
    fixed_high: Tensor
    fixed_memory: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.actor = Side(policy, "actor")
        _, _, low, high = encoding.action_scaling(policy.model.action_space, None)
        memory = np.zeros((1, policy.model.network.memory_size), np.float32)
        layers.register_constants(self, low=low, high=high, memory=memory)

    def forward(self, x: Tensor) -> Tensor:
        """Return the action [B, A] for `x` [B, O]. With memory, B must be 1."""
        action, memory = self.step(x, self.fixed_memory if self.fixed_memory.numel() else None)
        if memory is not None:
            self.fixed_memory = memory.detach()
        return action

    def step(self, x: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Like `forward`, but for any batch, with a `memory` [B, M] that the caller stores."""
        mean, memory = self.actor.forward(x, memory)
        return torch.clamp(mean, self.fixed_low, self.fixed_high), memory

    def reset(self) -> None:
        """Start an episode."""
        self.fixed_memory = torch.zeros_like(self.fixed_memory)
