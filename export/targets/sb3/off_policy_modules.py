"""Stable-Baselines3's policies of SAC and TD3, with their state_dicts and methods. The actors can be scripted.

As in the originals, the networks take and give actions [B, C] within [−1, 1]. Unlike those, they take raw observations.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.networks import EXTRINSIC
from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from ... import layers, q_networks
from . import modules
from .units import Units


class Observer(nn.Module):
    """The base of the actors and critics. Each has its own features extractor, with the sizes of `body`."""

    def __init__(self, policy: Policy, in_file: Units, body: Params) -> None:
        super().__init__()
        space = policy.model.observation_space
        self.preprocess, self.keys = modules.preprocessing(policy, in_file), list(spaces.paths(space))
        self.features_extractor = modules.extractor(space, body)

    def _features(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        parts: list[Tensor] = []
        for index, preprocess in enumerate(self.preprocess):
            parts.append(preprocess(modules.part(obs, self.keys[index])))
        return self.features_extractor(parts)


class SACActor(Observer):
    def __init__(self, policy: Policy, in_file: Units) -> None:
        body, head = policy.params["actor"], policy.params["action"]
        super().__init__(policy, in_file, body)
        self.latent_pi = layers.mlp(body, policy.model.network.activation)
        self.mu, self.log_std = layers.linear(head["mean"]), layers.ClampedLinear(head["log_std"])

    def get_action_dist_params(self, obs: Tensor | dict[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the mean and log σ [B, C] before the squash, and an empty dict of further arguments."""
        latent = self.latent_pi(self._features(obs))
        further: dict[str, Tensor] = {}
        return self.mu(latent), self.log_std(latent), further

    def forward(self, obs: Tensor | dict[str, Tensor], deterministic: bool = False) -> Tensor:
        mean, log_std, _ = self.get_action_dist_params(obs)
        return torch.tanh(mean if deterministic else mean + log_std.exp() * torch.randn_like(mean))

    def action_log_prob(self, obs: Tensor | dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return sampled actions [B, C] and their log-probabilities [B]."""
        mean, log_std, _ = self.get_action_dist_params(obs)
        noise = torch.randn_like(mean)
        draw = mean + log_std.exp() * noise
        return draw.tanh(), (layers.normal_log_density(noise, log_std) - layers.tanh_log_det_jacobian(draw)).sum(1)


class TD3Actor(Observer):
    def __init__(self, policy: Policy, in_file: Units) -> None:
        super().__init__(policy, in_file, policy.params["actor"])
        self.mu = layers.mlp(policy.params["actor"], policy.model.network.activation)
        self.mu.extend([layers.linear(policy.params["action"]["mean"]), nn.Tanh()])

    def forward(self, obs: Tensor | dict[str, Tensor], deterministic: bool = True) -> Tensor:
        return self.mu(self._features(obs))


class ContinuousCritic(Observer):
    def __init__(self, policy: Policy, in_file: Units, ensemble: Params) -> None:
        super().__init__(policy, in_file, ensemble["encoder"])
        self.q_networks = [
            layers.mlp(member["body"], policy.model.network.activation, member["values"][EXTRINSIC])
            for member in q_networks.members(ensemble)
        ]
        for index, network in enumerate(self.q_networks):
            self.add_module(f"qf{index}", network)

    def forward(self, obs: Tensor | dict[str, Tensor], actions: Tensor) -> tuple[Tensor, ...]:
        """Return the values [B, 1] of each Q-network."""
        inputs = torch.cat([self._features(obs), actions], 1)
        return tuple(network(inputs) for network in self.q_networks)

    def q1_forward(self, obs: Tensor | dict[str, Tensor], actions: Tensor) -> Tensor:
        return self.q_networks[0](torch.cat([self._features(obs).detach(), actions], 1))


class OffPolicy(layers.TargetModule):
    """`SACPolicy` or `TD3Policy`. `policy` must have Q-networks, and be in the original's `Units`."""

    python_only = ("actor_target", "critic", "critic_target")

    def __init__(self, policy: Policy, in_file: Units) -> None:
        super().__init__()
        model, q_function = policy.model, policy.q_function
        assert q_function is not None
        is_deterministic = model.network.std == "none"
        self.actor = (TD3Actor if is_deterministic else SACActor)(policy, in_file)
        if is_deterministic:
            self.actor_target = TD3Actor(policy, in_file)
        self.critic, self.critic_target = (ContinuousCritic(policy, in_file, q_function.params) for _ in range(2))
        self.first_rank = len(spaces.leaves(model.observation_space)[0].shape)
        self.action_shape = [-1, *spaces.leaves(model.action_space)[0].shape]
        layers.register_constants(self, **encoding.action_scaling(model.action_space, 1.0)._asdict())

    def forward(self, obs: Tensor | dict[str, Tensor], deterministic: bool = False) -> Tensor:
        return self.actor(obs, deterministic)

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the env's action in NumPy for one observation or a batch, and `state` unchanged."""
        center, scale, low, high = map(self.get_buffer, ("fixed_center", "fixed_scale", "fixed_low", "fixed_high"))
        obs, is_single = modules.as_batch(observation, self.actor.keys, self.first_rank, center.device)
        actions = (center + scale * self(obs, deterministic)).clamp(low, high).reshape(self.action_shape)
        return (actions[0] if is_single else actions).cpu().numpy(), state
