"""`GaussianTorchPolicy` and `BoltzmannTorchPolicy`, as modules. Methods that end in `_t` take and return tensors.

TorchScript keeps those methods, except any that return a distribution. Its `forward` takes only the states.
"""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, distributions, nn

from jaxrl._base import UsageError
from jaxrl.policies import Policy

from ... import layers, weights
from ..plain.inputs import Normalize


class TorchPolicy(layers.TargetModule):
    """`network` gives the mean or the logits, and `critic` the value. Any `normalizer` runs before both."""

    scripted: ClassVar[tuple[str, ...]] = ("draw_action_t", "log_prob_t", "entropy_t", "value_t", "_output")
    python_only = ("use_cuda", "_mu", "_logits")

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        params, activation = policy.params, policy.model.network.activation
        self.normalizer = None if policy.normalizers[0] is None else Normalize(policy.normalizers[0])
        self.network = layers.mlp(params["actor"], activation, weights.head(params))
        self.critic = layers.mlp(params["critic"], activation, params["value"])

    def forward(self, state: Tensor | np.ndarray, action: np.ndarray | None = None) -> Tensor | float:
        """Return the density of one NumPy state and action. Given only states [B, O], return the mean or the logits."""
        if action is None:
            return self._output(state if isinstance(state, Tensor) else self._tensor(state))
        return math.exp(self.log_prob_t(*(self._tensor(np.atleast_2d(each)) for each in (state, action))).item())

    def script_source(self) -> str:
        return "def forward(self, state: Tensor):\n    return self._output(state)\n"

    def draw_action(self, state: np.ndarray) -> np.ndarray:
        """Sample an action for one state [O], as float32 [A] or int64 [1]."""
        return self.draw_action_t(self._tensor(np.atleast_2d(state))).squeeze(0).cpu().numpy()

    def distribution(self, state: np.ndarray) -> distributions.Distribution:
        return self.distribution_t(self._tensor(state))

    def entropy(self, state: np.ndarray | None = None) -> float:
        return self.entropy_t(None if state is None else self._tensor(state)).item()

    def distribution_t(self, state: Tensor) -> distributions.Distribution:
        raise NotImplementedError

    def draw_action_t(self, state: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob_t(self, state: Tensor, action: Tensor) -> Tensor:
        """Return the log-probability [B, 1] of actions [B, A] or choices [B, 1]."""
        raise NotImplementedError

    def entropy_t(self, state: Tensor | None) -> Tensor:
        raise NotImplementedError

    def value_t(self, state: Tensor) -> Tensor:
        """Return the critic's value [B, 1]."""
        return self.critic(self._normalized(state))

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yield the network's parameters and then any log σ. As in the original, the critic's are not included."""
        if recurse:
            yield from self.network.parameters()
        yield from super().parameters(recurse=False)

    def get_weights(self) -> np.ndarray:
        """Return all `parameters` as one float32 vector."""
        return nn.utils.parameters_to_vector(self.parameters()).numpy(force=True)

    def set_weights(self, weights: np.ndarray) -> None:
        sizes = [parameter.numel() for parameter in self.parameters()]
        if np.shape(weights) != (sum(sizes),):
            raise UsageError(f"weights has shape {np.shape(weights)}, but {(sum(sizes),)} is needed.")
        with torch.no_grad():
            for parameter, part in zip(self.parameters(), self._tensor(weights).split(sizes), strict=True):
                parameter.copy_(part.view_as(parameter))

    def reset(self) -> None:
        """There is no memory to clear."""

    @property
    def use_cuda(self) -> bool:
        return next(self.parameters()).is_cuda

    @property
    def _mu(self) -> SimpleNamespace:
        """Lets code that was written for the original find the network at `_mu.model.network`."""
        return SimpleNamespace(model=SimpleNamespace(network=self.network))

    _logits = _mu

    def _output(self, state: Tensor) -> Tensor:
        return self.network(self._normalized(state))

    def _normalized(self, state: Tensor) -> Tensor:
        if self.normalizer is not None:
            state = self.normalizer(state)
        return state

    def _tensor(self, array: ArrayLike) -> Tensor:
        return layers.tensor(array).to(next(self.parameters()))


class GaussianTorchPolicy(TorchPolicy):
    scripted = (*TorchPolicy.scripted, "get_mean_and_chol")

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._log_sigma = nn.Parameter(torch.zeros(policy.model.continuous_size))

    def get_mean_and_chol(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean [B, A] and the Cholesky factor [A, A] of the covariance."""
        return self._output(state), torch.diag(self._log_sigma.exp())

    def distribution_t(self, state: Tensor) -> distributions.Distribution:
        mean, chol = self.get_mean_and_chol(state)
        return distributions.MultivariateNormal(mean, scale_tril=chol, validate_args=False)

    def draw_action_t(self, state: Tensor) -> Tensor:
        mean = self._output(state)
        return (mean + self._log_sigma.exp() * torch.randn_like(mean)).detach()

    def log_prob_t(self, state: Tensor, action: Tensor) -> Tensor:
        standardized = (action - self._output(state)) * (-self._log_sigma).exp()
        return layers.normal_log_density(standardized, self._log_sigma).sum(-1, keepdim=True)

    def entropy_t(self, state: Tensor | None = None) -> Tensor:
        return (self._log_sigma + 0.5 * math.log(2 * math.pi * math.e)).sum()


class BoltzmannTorchPolicy(TorchPolicy):
    scripted = (*TorchPolicy.scripted, "set_beta")

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.beta = policy.model.network.inverse_temperature

    def set_beta(self, beta: float) -> None:
        self.beta = float(beta)

    def distribution_t(self, state: Tensor) -> distributions.Distribution:
        return ColumnCategorical(logits=self._output(state))

    def draw_action_t(self, state: Tensor) -> Tensor:
        """Sample choices as int64 [B, 1]. The original returns [1, B]."""
        return torch.multinomial(self._output(state).softmax(-1), 1, True)

    def log_prob_t(self, state: Tensor, action: Tensor) -> Tensor:
        return self._output(state).log_softmax(-1).gather(-1, action.long().reshape(-1, 1))

    def entropy_t(self, state: Tensor | None) -> Tensor:
        if state is None:
            raise ValueError("A Boltzmann policy's entropy depends on the states; pass them.")
        log_probs = self._output(state).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1).mean()

    def _output(self, state: Tensor) -> Tensor:
        return self.beta * self.network(self._normalized(state))


class ColumnCategorical(distributions.Categorical):
    """A categorical distribution that also scores choices of shape [B, 1], as MushroomRL stores them."""

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.squeeze(-1) if value.shape == (*self.batch_shape, 1) else value)
