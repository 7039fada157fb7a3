"""`DeterministicContinuousPolicy` and `GaussianPolicy`. Any leading axes are a batch."""

import functools
from typing import ClassVar

import torch
from torch import Tensor

from jaxrl import spaces
from jaxrl.networks import Model
from jaxrl.networks.spec import EPSILONS, LOG_STD_BOUNDS

from ... import layers
from ...weights import StateDict
from ..vector import Perceptron


class ContinuousPolicy(layers.TargetModule):
    """An observation is a tensor [B, O], or in Python a dict that has one under "obs_vec"."""

    scripted: ClassVar[tuple[str, ...]] = ("_output",)
    python_only = ("act_space", "device", "optim")

    def __init__(self, model: Model, state: StateDict) -> None:
        super().__init__()
        self.act_space = spaces.to_gymnasium(model.action_space)
        self.network = Perceptron(state)

    @property
    def device(self) -> torch.device:
        return self.network.fc1.weight.device

    @functools.cached_property
    def optim(self) -> torch.optim.Adam:
        """A new Adam. It is made on first use, since PyTorch takes seconds to create its first optimiser."""
        return torch.optim.Adam(self.parameters())

    def forward(self, obs: Tensor) -> Tensor:
        return self._output(obs)

    def script_source(self) -> str:
        return "def forward(self, obs: Tensor):\n    return self._output(obs)\n"

    def _output(self, obs: Tensor) -> Tensor:
        if not isinstance(obs, Tensor):
            obs = obs["obs_vec"]
        return self.network(obs)


class DeterministicContinuousPolicy(ContinuousPolicy):
    """`policy(obs)` returns the action [B, A], which is not bounded."""

    def act(self, obs: Tensor, *_: object, **__: object) -> Tensor:
        return self(obs)

    def script_source(self) -> str:
        return f"""{super().script_source()}
def act(self, obs: Tensor, sample: bool = False, return_log_pi: bool = False):
    return self._output(obs)
"""


class GaussianPolicy(ContinuousPolicy):
    """`policy(obs)` returns what the original calls logits [B, 2A]: the mean, and then log σ before it is clipped."""

    scripted = (
        *ContinuousPolicy.scripted,
        "act",
        "act_from_logits",
        "get_action",
        "get_action_and_log_prob",
        "get_log_prob_from_obs_action_pairs",
        "log_prob_density",
        "squash_action",
        "_mean_and_log_std",
    )

    def __init__(self, model: Model, state: StateDict) -> None:
        super().__init__(model, state)
        self.action_squashing = "tanh" if model.network.squash else "none"
        self.epsilon, self.bounds = EPSILONS["policies"].std, LOG_STD_BOUNDS

    def act(self, obs: Tensor, sample: bool, return_log_pi: bool) -> Tensor | tuple[Tensor, Tensor]:
        return self.act_from_logits(self._output(obs), sample, return_log_pi)

    def act_from_logits(self, logits: Tensor, sample: bool, return_log_pi: bool) -> Tensor | tuple[Tensor, Tensor]:
        if return_log_pi:
            return self.get_action_and_log_prob(logits, sample)
        return self.get_action(logits, sample)

    def get_action(self, logits: Tensor, sample: bool) -> Tensor:
        mean, log_std = self._mean_and_log_std(logits)
        return self.squash_action(_draw(mean, log_std, sample))

    def get_action_and_log_prob(self, logits: Tensor, sample: bool) -> tuple[Tensor, Tensor]:
        """Return [B, A] and [B, 1]. Unlike the original, it samples only if `sample` is true."""
        mean, log_std = self._mean_and_log_std(logits)
        draw = _draw(mean, log_std, sample)
        return self.squash_action(draw), self.log_prob_density(draw, mean, log_std)

    def get_log_prob_from_obs_action_pairs(self, action: Tensor, obs: Tensor) -> Tensor:
        mean, log_std = self._mean_and_log_std(self._output(obs))
        draw = layers.unsquash(action) if self.action_squashing == "tanh" else action
        return self.log_prob_density(draw, mean, log_std)

    def log_prob_density(self, action: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
        """Return the log-probability [B, 1] of an `action` [B, A] from before the squash."""
        density = layers.normal_log_density((action - mean) / (log_std.exp() + self.epsilon), log_std)
        if self.action_squashing == "tanh":
            density = density - layers.tanh_log_det_jacobian(action)
        return density.sum(-1, keepdim=True)

    def squash_action(self, action: Tensor) -> Tensor:
        return action.tanh() if self.action_squashing == "tanh" else action

    @staticmethod
    def get_mean_logstd_from_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
        return _split(logits, LOG_STD_BOUNDS)

    def script_source(self) -> str:
        return f"""{super().script_source()}
def get_mean_logstd_from_logits(self, logits: Tensor):
    return self._mean_and_log_std(logits)
"""

    def _mean_and_log_std(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return _split(logits, self.bounds)


def _split(logits: Tensor, bounds: tuple[float, float]) -> tuple[Tensor, Tensor]:
    mean, log_std = logits.chunk(2, -1)
    return mean, log_std.clamp(bounds[0], bounds[1])


def _draw(mean: Tensor, log_std: Tensor, sample: bool) -> Tensor:
    return mean + log_std.exp() * torch.randn_like(mean) if sample else mean
