"""`OnPolicyActor` and `OffPolicyActor`, without memory: `rhs` passes through, and `done` is not used.

TorchScript cannot return a distribution, so there the methods give its parameters in a dict instead.
"""

import collections
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.policies import Policy

from ... import layers, weights
from . import heads

Hidden = dict[str, Tensor]

_SOURCE = """
def forward(self, obs: Tensor):
    return self._act(obs, True, None)[1]

def get_action(self, obs: Tensor, rhs: Dict[str, Tensor], done: Tensor, deterministic: bool = False):
    action, clipped, log_prob, entropy, parameters = self._act(obs, deterministic, None)
    return action, clipped, log_prob, rhs, entropy, parameters

def evaluate_actions(self, obs: Tensor, rhs: Dict[str, Tensor], done: Tensor, action: Tensor):
    return self._evaluate(obs, action)
"""


class MLP(nn.Module):
    def __init__(self, body: Params, activation: str) -> None:
        super().__init__()
        self.feature_extractor = layers.mlp(body, activation)

    def forward(self, values: Tensor) -> Tensor:
        return self.feature_extractor(values.flatten(1))


class Bounds(nn.Module):
    low: Tensor
    high: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("low", torch.zeros(size))
        self.register_buffer("high", torch.zeros(size))


class Scale(Bounds):
    def forward(self, action: Tensor) -> Tensor:
        width = self.high - self.low
        return 2 * (action - self.low) / (width + (width == 0)) - 1


class Unscale(Bounds):
    def forward(self, output: Tensor) -> Tensor:
        return self.low + (output + 1) * (self.high - self.low) / 2


class Actor(layers.TargetModule):
    """What both actors share. `actor(obs)` returns the deterministic clipped action, which the original does not do."""

    scripted: ClassVar[tuple[str, ...]] = ("actor_initial_states", "_act", "_evaluate")
    python_only = ("device", "input_space", "action_space")

    def __init__(self, policy: Policy, extractor: str, head: heads.Head, hidden_names: list[str]) -> None:
        super().__init__()
        model, size = policy.model, policy.model.continuous_size
        self.input_space, self.action_space = map(spaces.to_gymnasium, (model.observation_space, model.action_space))
        self.is_recurrent, self.recurrent_hidden_state_size = None, len(weights.head(policy.params)["kernel"])
        self.hidden_names = hidden_names
        self.scale = Scale(size) if size else None
        self.unscale = Unscale(size) if size else None
        body = MLP(policy.params["actor"], model.network.activation)
        self.policy_net: Any = _named_sequential(**{extractor: body}, dist=head)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, obs: Tensor) -> Tensor:
        return self._act(obs, True, None)[1]

    def actor_initial_states(self, obs: Tensor) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Return `obs`, a dict `rhs` of zeros [B, F], and `done` as zeros [B, 1]."""
        rows, size = obs.shape[0], self.recurrent_hidden_state_size
        rhs = {name: torch.zeros(rows, size, device=obs.device) for name in self.hidden_names}
        return obs, rhs, torch.zeros(rows, 1, device=obs.device)

    def get_action(self, obs: Tensor, rhs: Hidden, done: Tensor, deterministic: bool = False) -> tuple[object, ...]:
        """Return the env's action, its clipped form, its log-probability [B, 1], `rhs`, the entropy and `dist`."""
        noise = getattr(self.policy_net.dist, "noise", None)
        offset = None if deterministic or noise is None else noise.sample().to(obs.device)
        action, clipped, log_prob, entropy, parameters = self._act(obs, deterministic, offset)
        if offset is not None:
            parameters = {"action": (parameters["action"] + offset).clamp(-1, 1)}
        return action, clipped, log_prob, rhs, entropy, self.policy_net.dist.distribution(parameters)

    def evaluate_actions(
        self, obs: Tensor, rhs: Hidden, done: Tensor, action: Tensor
    ) -> tuple[Tensor | None, Tensor | None, heads.Dist]:
        """Return the log-probability [B, 1] of the env's `action`, the entropy and `dist`.

        As in the original, a squashed head scores the action as if it came from before the tanh.
        """
        log_prob, entropy, parameters = self._evaluate(obs, action)
        return log_prob, entropy, self.policy_net.dist.distribution(parameters)

    def _act(
        self, obs: Tensor, deterministic: bool, offset: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, dict[str, Tensor]]:
        parameters = self.policy_net.dist(self.policy_net[0](obs))
        draw = self.policy_net.dist.draw(parameters, deterministic)
        log_prob, entropy = self.policy_net.dist.score(parameters, draw)
        action, clipped = self.policy_net.dist.actions(draw if offset is None else draw + offset)
        if self.unscale is not None:
            action, clipped = self.unscale(action), self.unscale(clipped)
        return action, clipped, log_prob, entropy, parameters

    def _evaluate(self, obs: Tensor, action: Tensor) -> tuple[Tensor | None, Tensor | None, dict[str, Tensor]]:
        if self.scale is not None:
            action = self.scale(action)
        parameters = self.policy_net.dist(self.policy_net[0](obs))
        log_prob, entropy = self.policy_net.dist.score(parameters, action)
        return log_prob, entropy, parameters


class OnPolicyActor(Actor):
    """A categorical or a Gaussian head, and a state-value critic."""

    scripted = (*Actor.scripted, "_value")

    def __init__(self, policy: Policy) -> None:
        params = policy.params
        head = (heads.Categorical if policy.model.branches else heads.Gaussian)(params["action"])
        super().__init__(policy, "feature_extractor", head, ["policy", "value_net1"])
        self.shared_policy_value_network = "critic" not in params
        extractor = MLP(params.get("critic", {}), policy.model.network.activation)
        self.value_net1 = _named_sequential(feature_extractor=extractor, predictor=layers.linear(params["value"]))

    def get_value(self, obs: Tensor, rhs: Hidden, done: Tensor) -> dict[str, Tensor | Hidden]:
        """Return the value [B, 1] of `obs` under "value_net1". It never reuses features from an earlier call."""
        return {"value_net1": self._value(obs), "rhs": rhs}

    def _value(self, obs: Tensor) -> Tensor:
        return self.value_net1(self.policy_net[0](obs) if self.shared_policy_value_network else obs)

    def script_source(self) -> str:
        return f"""{_SOURCE}
def get_value(self, obs: Tensor, rhs: Dict[str, Tensor], done: Tensor):
    return {{"value_net1": self._value(obs)}}
"""


class OffPolicyActor(Actor):
    """A squashed or a deterministic head, and two Q-networks with the sizes of `critic`."""

    scripted = (*Actor.scripted, "_scores")

    def __init__(self, policy: Policy, critic: Params) -> None:
        network = policy.model.network
        head = (heads.Deterministic if network.std == "none" else heads.SquashedGaussian)(policy.params["action"])
        super().__init__(policy, "common_feature_extractor", head, ["rhs_act", "rhs_q1", "rhs_q2"])
        self.num_critics = 2
        self.q1, self.q2 = (
            _named_sequential(
                common_feature_extractor=MLP(critic["body"], network.activation),
                predictor=layers.linear(critic["value"]),
            )
            for _ in range(self.num_critics)
        )

    def get_q_scores(self, obs: Tensor, rhs: Hidden, done: Tensor, actions: Tensor) -> dict[str, Tensor | Hidden]:
        """Return the values [B, 1] of `actions`, which are in the env's units, under "q1" and "q2"."""
        return {**self._scores(obs, actions), "rhs": rhs}

    def _scores(self, obs: Tensor, actions: Tensor) -> dict[str, Tensor]:
        joined = torch.cat([obs, actions], -1)
        return {"q1": self.q1(joined), "q2": self.q2(joined)}

    def script_source(self) -> str:
        return f"""{_SOURCE}
def get_q_scores(self, obs: Tensor, rhs: Dict[str, Tensor], done: Tensor, actions: Tensor):
    return self._scores(obs, actions)
"""


def _named_sequential(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(collections.OrderedDict(parts))
