"""PyTorchRL's four action heads. All work in units in which the action bounds are [−1, 1]."""

import math

import torch
from torch import Tensor, distributions, nn

from jaxrl._base import Params

from ... import layers

Dist = distributions.Distribution | Tensor
"""What the original returns as `dist`. For a deterministic head it is the action."""


class Head(nn.Module):
    """Maps features [B, F] to the parameters of a distribution by name, [B, A] each."""

    def draw(self, parameters: dict[str, Tensor], deterministic: bool) -> Tensor:
        """Return a sample or the mode, before any squash."""
        raise NotImplementedError

    def score(self, parameters: dict[str, Tensor], draw: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return the log-probability [B, 1] of `draw`, and the mean entropy."""
        return None, None

    def actions(self, draw: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action, and the action clipped to the bounds."""
        return draw, draw.clamp(-1.0, 1.0)

    def distribution(self, parameters: dict[str, Tensor]) -> Dist:
        """Return the distribution object. TorchScript cannot call this."""
        return distributions.Normal(parameters["mean"], parameters["log_std"].exp())


class Categorical(Head):
    def __init__(self, action: Params) -> None:
        super().__init__()
        self.linear = layers.linear(action["logits"])

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"logits": self.linear(features)}

    def draw(self, parameters: dict[str, Tensor], deterministic: bool) -> Tensor:
        logits = parameters["logits"]
        return logits.argmax(-1, keepdim=True) if deterministic else torch.multinomial(logits.softmax(-1), 1, True)

    def score(self, parameters: dict[str, Tensor], draw: Tensor) -> tuple[Tensor | None, Tensor | None]:
        log_probs = parameters["logits"].log_softmax(-1)
        return log_probs.gather(-1, draw.long().reshape(-1, 1)), -(log_probs.exp() * log_probs).sum(-1).mean()

    def actions(self, draw: Tensor) -> tuple[Tensor, Tensor]:
        return draw, draw

    def distribution(self, parameters: dict[str, Tensor]) -> Dist:
        return distributions.Categorical(logits=parameters["logits"])


class Gaussian(Head):
    def __init__(self, action: Params) -> None:
        super().__init__()
        self.mean = layers.linear(action["mean"])
        self.log_std = nn.Parameter(torch.zeros(1, len(action["log_std"])))

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        mean = self.mean(features)
        return {"mean": mean, "log_std": torch.zeros_like(mean) + self.log_std}

    def draw(self, parameters: dict[str, Tensor], deterministic: bool) -> Tensor:
        return parameters["mean"] if deterministic else _sample(parameters).detach()

    def score(self, parameters: dict[str, Tensor], draw: Tensor) -> tuple[Tensor | None, Tensor | None]:
        entropy = parameters["log_std"] + 0.5 * math.log(2 * math.pi * math.e)
        return _log_density(parameters, draw).sum(-1, keepdim=True), entropy.sum(-1).mean()


class SquashedGaussian(Head):
    def __init__(self, action: Params) -> None:
        super().__init__()
        self.mean, self.log_std = layers.linear(action["mean"]), layers.ClampedLinear(action["log_std"])

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"mean": self.mean(features), "log_std": self.log_std(features)}

    def draw(self, parameters: dict[str, Tensor], deterministic: bool) -> Tensor:
        return parameters["mean"] if deterministic else _sample(parameters)

    def score(self, parameters: dict[str, Tensor], draw: Tensor) -> tuple[Tensor | None, Tensor | None]:
        log_prob = (_log_density(parameters, draw) - layers.tanh_log_det_jacobian(draw)).sum(-1, keepdim=True)
        return log_prob, -log_prob.mean()

    def actions(self, draw: Tensor) -> tuple[Tensor, Tensor]:
        action = draw.tanh()
        return action, action


class NoNoise:
    def sample(self) -> Tensor:
        return torch.zeros(())

    def reset(self) -> None:
        """There is no state."""


class Deterministic(Head):
    """A deterministic head. In Python it explores with `noise`, which can be any of the original's noise objects."""

    __jit_ignored_attributes__ = ("noise",)

    def __init__(self, action: Params) -> None:
        super().__init__()
        self.action_output, self.noise = layers.linear(action["mean"]), NoNoise()

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        return {"action": self.action_output(features).tanh()}

    def draw(self, parameters: dict[str, Tensor], deterministic: bool) -> Tensor:
        return parameters["action"]

    def distribution(self, parameters: dict[str, Tensor]) -> Dist:
        return parameters["action"]


def _sample(parameters: dict[str, Tensor]) -> Tensor:
    return parameters["mean"] + parameters["log_std"].exp() * torch.randn_like(parameters["mean"])


def _log_density(parameters: dict[str, Tensor], draw: Tensor) -> Tensor:
    log_std = parameters["log_std"]
    return layers.normal_log_density((draw - parameters["mean"]) * (-log_std).exp(), log_std)
