"""The part of the original's `MADDPG` class that acts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxrl._base import UsageError
from jaxrl.networks.spec import BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM

from ... import layers
from ...weights import StateDict
from ..vector import Perceptron


class InputNorm(nn.BatchNorm1d):
    """A batch norm that uses and tracks the batch's statistics only while it is `learning`, whatever `train` says."""

    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, size: int) -> None:
        super().__init__(size, BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM)
        self.learning = False

    def forward(self, values: Tensor) -> Tensor:
        if self.learning:
            self.num_batches_tracked.add_(1)
        return functional.batch_norm(
            values, self.running_mean, self.running_var, self.weight, self.bias, self.learning, self.momentum, self.eps
        )


class Agent(nn.Module):
    """One agent's `policy` and `target_policy`. A whole batch shares its Ornstein-Uhlenbeck `noise` [A]."""

    noise: Tensor

    def __init__(self, state: StateDict, discrete: bool) -> None:
        super().__init__()
        self.discrete_action, self.scale = discrete, 0.1
        self.policy, self.target_policy = (
            Perceptron(state, InputNorm(len(state["in_fn.weight"])), squash=not discrete) for _ in range(2)
        )
        self.register_buffer("noise", torch.zeros(len(state["fc3.bias"])), persistent=False)

    def forward(self, obs: Tensor, explore: bool = False) -> Tensor:
        return self.step(obs, explore)

    def step(self, obs: Tensor, explore: bool = False) -> Tensor:
        """Return actions [B, A], as numbers in [−1, 1] or as one-hot rows. If logits tie, the first wins."""
        output = self.policy(obs)
        if self.discrete_action:
            scores = output + layers.gumbel(output) if explore else output
            return torch.zeros_like(output).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)
        if explore:
            self.noise.add_(0.2 * torch.randn_like(self.noise) - 0.15 * self.noise)
            output = (output + self.scale * self.noise).clamp(-1.0, 1.0)
        return output

    def scale_noise(self, scale: float) -> None:
        self.scale = scale

    def reset_noise(self) -> None:
        self.noise.zero_()


class MADDPG(layers.TargetModule):
    """All the `agents`. A new module is ready to act, as it is after `prep_rollouts`."""

    scripted = ("step", "scale_noise", "reset_noise")
    python_only = ("policies", "target_policies")

    def __init__(self, states: Sequence[StateDict], discrete: bool) -> None:
        super().__init__()
        self.nagents, self.discrete_action = len(states), discrete
        self.agents: Any = nn.ModuleList(Agent(state, discrete) for state in states)

    @property
    def policies(self) -> list[Perceptron]:
        return [agent.policy for agent in self.agents]

    @property
    def target_policies(self) -> list[Perceptron]:
        return [agent.target_policy for agent in self.agents]

    def forward(self, observations: list[Tensor], explore: bool = False) -> list[Tensor]:
        return self.step(observations, explore)

    def step(self, observations: list[Tensor], explore: bool = False) -> list[Tensor]:
        """Return each agent's actions [B, A] for its observations [B, O]."""
        if len(observations) != self.nagents:
            raise ValueError(f"Got {len(observations)} observations; pass one for each of the {self.nagents} agents.")
        actions: list[Tensor] = []
        for index, agent in enumerate(self.agents):
            actions.append(agent.step(observations[index], explore))
        return actions

    def scale_noise(self, scale: float) -> None:
        for agent in self.agents:
            agent.scale_noise(scale)

    def reset_noise(self) -> None:
        for agent in self.agents:
            agent.reset_noise()

    def prep_training(self, device: str = "gpu") -> None:
        """Move to "cpu" or "gpu", and normalise by each batch, which also moves the running statistics."""
        self._prepare(device, learning=True)

    def prep_rollouts(self, device: str = "cpu") -> None:
        """Move to "cpu" or "gpu", and normalise by the running statistics."""
        self._prepare(device, learning=False)

    def _prepare(self, device: str, learning: bool) -> None:
        if device not in ("cpu", "gpu"):
            raise UsageError(f"device={device!r} must be 'cpu' or 'gpu'; use .to(device) for any other.")
        self.to("cuda" if device == "gpu" else "cpu").train(learning)
        for norm in self.modules():
            if isinstance(norm, InputNorm):
                norm.learning = learning
