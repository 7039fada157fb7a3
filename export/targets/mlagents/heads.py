"""ML-Agents' action heads as PyTorch modules, with the small constants that it adds inside logarithms."""

import math

import torch
from torch import Tensor, nn

from jaxrl.policies import Policy

from ... import layers
from . import keys


class Gaussian(nn.Module):
    """What both kinds of σ share. `forward` maps an encoding [B, E] to the mean and log σ [B, C]."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.tanh_squash, self.action_range = policy.model.network.squash, keys.ACTION_RANGE
        self.delta = keys.DELTA
        self.mu = layers.linear(policy.params["action"]["mean"])

    def draw(self, mean: Tensor, log_std: Tensor) -> Tensor:
        """A sample, before any squash."""
        return mean + torch.randn_like(mean) * log_std.exp()

    def bounded(self, draw: Tensor) -> Tensor:
        """The env's action, in [−1, 1]."""
        if self.tanh_squash:
            return draw.tanh()
        return draw.clamp(-self.action_range, self.action_range) / self.action_range

    def log_prob(self, mean: Tensor, log_std: Tensor, draw: Tensor) -> Tensor:
        """The log-density [B, C] of the action that `draw` stands for."""
        std, delta = log_std.exp(), self.delta
        density = -((draw - mean) ** 2) / (2 * std**2 + delta) - (std + delta).log() - 0.5 * math.log(2 * math.pi)
        return density - layers.tanh_log_det_jacobian(draw) if self.tanh_squash else density

    def entropy(self, variance: Tensor) -> Tensor:
        """The entropy [B] before any squash, as the mean over the dimensions."""
        return 0.5 * (2 * math.pi * math.e * variance + self.delta).log().mean(1)


class FreeGaussian(Gaussian):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.log_sigma = nn.Parameter(torch.zeros(1, policy.model.continuous_size))

    def forward(self, encoding: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mu(encoding)
        return mean, self.log_sigma.expand_as(mean)


class ConditionalGaussian(Gaussian):
    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.log_sigma = layers.ClampedLinear(policy.params["action"]["log_std"])

    def forward(self, encoding: Tensor) -> tuple[Tensor, Tensor]:
        return self.mu(encoding), self.log_sigma(encoding)


def gaussian(policy: Policy) -> Gaussian:
    return (ConditionalGaussian if policy.model.network.std == "state" else FreeGaussian)(policy)


class Branches(nn.Module):
    """One layer of logits for each discrete choice."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.sizes, self.forbidden, self.delta = list(policy.model.branches), keys.FORBIDDEN, keys.DELTA
        width = len(policy.params["action"]["logits"]["kernel"])
        self.branches = nn.ModuleList(nn.Linear(width, size) for size in self.sizes)

    def scores(self, encoding: Tensor) -> Tensor:
        """The logits [B, N], before any mask."""
        return torch.cat([branch(encoding) for branch in self.branches], 1)

    def forward(self, encoding: Tensor, masks: Tensor | None) -> list[Tensor]:
        """Each branch's probabilities [B, n]. `masks` [B, N] is nonzero for allowed, and None allows everything."""
        scores = self.scores(encoding)
        if masks is not None:
            if masks.shape[-1] != scores.shape[-1]:
                raise ValueError(f"masks has shape {list(masks.shape)}, but {list(scores.shape)} is needed.")
            scores = scores.masked_fill(masks == 0, self.forbidden)
        return [branch.softmax(1) for branch in scores.split(self.sizes, 1)]

    def log(self, probabilities: Tensor) -> Tensor:
        return (probabilities + self.delta).log()

    def entropy(self, branches: list[Tensor]) -> Tensor:
        """The entropy [B], as the sum over the branches."""
        joined = torch.cat(branches, 1)
        return -(joined * self.log(joined)).sum(1)
