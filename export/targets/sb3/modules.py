"""Stable-Baselines3's actor-critic policies, with their state_dicts and methods. All can be scripted.

Unlike the originals they take raw observations: any `VecNormalize` is inside, and adds no key to the state_dict.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from jaxrl import spaces
from jaxrl._base import Params
from jaxrl.networks.spec import CONVOLUTIONS
from jaxrl.normalizer import Normalizer
from jaxrl.policies import Policy
from jaxrl.spaces import encoding

from ... import folding, layers, weights
from .units import Units

State = tuple[Tensor, Tensor]
"""An LSTM's h and c, [layers, B, H] each."""


class Preprocess(nn.Module):
    """Prepares one leaf [B, *shape] of a raw observation for the features extractor.

    An image may come as the env gives it, or already transposed to the shape of `seen`.
    """

    def __init__(self, leaf: spaces.Leaf, seen: spaces.Leaf, divides: bool, normalizer: Normalizer | None) -> None:
        super().__init__()
        self.shape, self.seen_shape = [-1, *leaf.shape], [-1, *seen.shape]
        self.divisor, self.clip = 255.0 if divides else 1.0, normalizer.clip if normalizer else math.inf
        self.has_choices = isinstance(leaf, spaces.Discrete) and not leaf.binary
        self.sizes = list(getattr(leaf, "sizes", [0]))
        mean, std = (normalizer.mean, folding.std_of(normalizer)) if normalizer else (0.0, 1.0)
        shape = leaf.shape if normalizer else ()
        layers.register_constants(
            self, mean=np.reshape(mean, shape).astype("f4"), std=np.reshape(std, shape).astype("f4")
        )

    def forward(self, obs: Tensor) -> Tensor:
        shape = [-1] + list(obs.shape[1:])  # noqa: RUF005
        if self.has_choices:
            columns = obs.long().reshape(-1, len(self.sizes))
            return torch.cat([functional.one_hot(columns[:, k], size) for k, size in enumerate(self.sizes)], 1).float()
        if shape != self.seen_shape:
            if shape != self.shape:
                raise ValueError(f"obs has shape {list(obs.shape)}, but the space needs {self.shape}.")
            obs = obs.permute(0, 3, 1, 2)
        return ((obs.float() - self.fixed_mean) / self.fixed_std).clamp(-self.clip, self.clip) / self.divisor  # type: ignore[operator]


def preprocessing(policy: Policy, in_file: Units) -> nn.ModuleList:
    """Make a `Preprocess` for each leaf of the observation."""
    space = policy.model.observation_space
    triples = zip(spaces.leaves(space), spaces.leaves(in_file.space), policy.normalizers, strict=True)
    return nn.ModuleList(Preprocess(x, seen, in_file.divides(x), each) for x, seen, each in triples)


class FlattenExtractor(nn.Module):
    def forward(self, parts: list[Tensor]) -> Tensor:
        return parts[0].reshape(len(parts[0]), -1)


class NatureCNN(nn.Module):
    def __init__(self, encoder: Params) -> None:
        super().__init__()
        self.cnn = nn.Sequential()
        for k, (channels, size, stride) in enumerate(CONVOLUTIONS["nature_cnn"]):
            self.cnn.extend([nn.Conv2d(encoder[f"conv_{k}"]["kernel"].shape[2], channels, size, stride), nn.ReLU()])
        self.linear = nn.Sequential(layers.linear(encoder["dense"]), nn.ReLU())

    def forward(self, parts: list[Tensor]) -> Tensor:
        return self.linear(self.cnn(parts[0]).flatten(1))


class CombinedExtractor(nn.Module):
    def __init__(self, extractors: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.extractors = nn.ModuleDict(list(extractors.items()))  # type: ignore[arg-type]

    def forward(self, parts: list[Tensor]) -> Tensor:
        features: list[Tensor] = []
        for module in self.extractors.values():
            features.append(module([parts[len(features)]]))
        return torch.cat(features, 1)


def extractor(space: spaces.Space, body: Params) -> nn.Module:
    encoders = {path: body.get(f"encoder_{index}") for index, path in enumerate(spaces.paths(space))}
    modules = {path: NatureCNN(encoder) if encoder else FlattenExtractor() for path, encoder in encoders.items()}
    return CombinedExtractor(modules) if isinstance(space, spaces.Dict) else modules[""]


class MlpExtractor(nn.Module):
    def __init__(self, params: Params, activation: str) -> None:
        super().__init__()
        self.policy_net, self.value_net = (layers.mlp(params[name], activation) for name in ("actor", "critic"))


class BasePolicy(layers.TargetModule):
    """What the two policies share. Parameters are in the original's order, and `policy` is in its `Units`."""

    def __init__(self, policy: Policy, in_file: Units, shares_extractor: bool) -> None:
        super().__init__()
        model, params, space = policy.model, policy.params, policy.model.observation_space
        self.preprocess = preprocessing(policy, in_file)
        self.keys, self.first_rank = list(spaces.paths(space)), len(spaces.leaves(space)[0].shape)
        self.log_std = nn.Parameter(torch.zeros(model.continuous_size)) if model.continuous_size else None
        self.features_extractor = self.pi_features_extractor = extractor(space, params["actor"])
        self.vf_features_extractor = self.features_extractor if shares_extractor else extractor(space, params["critic"])
        self.mlp_extractor = MlpExtractor(params, model.network.activation)
        self.action_net = layers.linear(weights.head(params))
        self.value_net = layers.linear(params["value"])
        self.branches, self.bernoulli = list(model.branches) or [0], in_file.bernoulli
        self.action_shape = [-1, *spaces.leaves(model.action_space)[0].shape]
        _, _, low, high = encoding.action_scaling(model.action_space, None)
        layers.register_constants(self, low=low, high=high)

    def _features(self, obs: Tensor | dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the actor's features and the critic's, [B, D] each."""
        parts: list[Tensor] = []
        for index, preprocess in enumerate(self.preprocess):
            parts.append(preprocess(part(obs, self.keys[index])))
        return self.pi_features_extractor(parts), self.vf_features_extractor(parts)

    def _heads(self, actor: Tensor, critic: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean [B, C] or the logits [B, N], and the value [B, 1]. A binary action gets two logits."""
        output = self.action_net(self.mlp_extractor.policy_net(actor))
        if self.bernoulli:
            output = torch.stack([torch.zeros_like(output), output], -1).flatten(1)
        return output, self.value_net(self.mlp_extractor.value_net(critic))

    def _log_probs(self, logits: Tensor, action_masks: Tensor | None) -> list[Tensor]:
        """Return the log-probabilities of the choices in each branch."""
        if action_masks is not None:
            logits = logits.masked_fill(action_masks.reshape(logits.shape) == 0, -1e8)
        return [branch.log_softmax(1) for branch in logits.split(self.branches, 1)]

    def _act(self, output: Tensor, deterministic: bool, action_masks: Tensor | None) -> Tensor:
        log_std = self.log_std
        if log_std is not None:
            actions = output if deterministic else output + log_std.exp() * torch.randn_like(output)
        else:
            branches = self._log_probs(output, action_masks)
            actions = torch.stack([(x if deterministic else x + layers.gumbel(x)).argmax(1) for x in branches], 1)
        return (actions.float() if self.bernoulli else actions).reshape(self.action_shape)

    def _score(self, output: Tensor, actions: Tensor, action_masks: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the log-probability [B] of `actions`, and the entropy [B]."""
        actions, log_std = actions.reshape(len(output), -1), self.log_std
        if log_std is not None:
            log_prob = layers.normal_log_density((actions - output) / log_std.exp(), log_std).sum(1)
            return log_prob, (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum().expand(len(output))
        branches = self._log_probs(output, action_masks)
        chosen = torch.cat([x.gather(1, actions[:, k : k + 1].long()) for k, x in enumerate(branches)], 1)
        joined = torch.cat(branches, 1)
        return chosen.sum(1), -(joined.exp() * joined).sum(1)

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the env's action and the next state, in NumPy, for one observation or a batch."""

        def tensor(array: Any) -> Tensor:
            return layers.tensor(array).to(self.value_net.weight.device)

        obs, is_single = as_batch(observation, self.keys, self.first_rank, self.value_net.weight.device)
        actor, critic = self._features(obs)
        if lstm := getattr(self, "lstm_actor", None):
            zeros = actor.new_zeros(lstm.num_layers, len(actor), lstm.hidden_size)
            hidden, cell = (zeros, zeros) if state is None else (tensor(x).float() for x in state)
            starts = actor.new_zeros(len(actor)) if episode_start is None else tensor(episode_start)
            (actor,), after = lstm(actor[None], _cleared((hidden, cell), starts.reshape(-1, 1) == 0))
            critic, state = actor, tuple(x.cpu().numpy() for x in after)
        masks = None if action_masks is None else tensor(action_masks)
        actions = self._act(self._heads(actor, critic)[0], deterministic, masks)
        if self.log_std is not None:
            actions = actions.reshape(len(actions), -1).clamp(self.fixed_low, self.fixed_high).reshape(actions.shape)  # type: ignore[arg-type]
        return (actions[0] if is_single else actions).cpu().numpy(), state


class ActorCriticPolicy(BasePolicy):
    """The policy of PPO and A2C. Given `action_masks` [B, N], it is also that of MaskablePPO."""

    scripted = ("evaluate_actions", "predict_values")

    def forward(
        self, obs: Tensor | dict[str, Tensor], deterministic: bool = False, action_masks: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the unclipped actions [B, ...], the values [B, 1] and the log-probabilities [B]."""
        output, values = self._outputs(obs)
        actions = self._act(output, deterministic, action_masks)
        return actions, values, self._score(output, actions, action_masks)[0]

    def evaluate_actions(
        self, obs: Tensor | dict[str, Tensor], actions: Tensor, action_masks: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values [B, 1], the log-probabilities [B] and the entropies [B]."""
        output, values = self._outputs(obs)
        log_prob, entropy = self._score(output, actions, action_masks)
        return values, log_prob, entropy

    def predict_values(self, obs: Tensor | dict[str, Tensor]) -> Tensor:
        return self._outputs(obs)[1]

    def _outputs(self, obs: Tensor | dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        actor, critic = self._features(obs)
        return self._heads(actor, critic)


class RecurrentActorCriticPolicy(BasePolicy):
    """The policy of RecurrentPPO. The rows of `obs` are S sequences, one after another.

    `lstm_states` has the actor's state and then the critic's, [layers, S, H] each. Where `episode_starts` [B] is
    nonzero, the states are cleared before that row.
    """

    scripted = ("evaluate_actions", "predict_values")

    def __init__(self, policy: Policy, in_file: Units, shares_extractor: bool) -> None:
        super().__init__(policy, in_file, shares_extractor)
        first, depth = policy.params["actor"]["lstm"], policy.model.network.memory_layers
        self.lstm_actor, self.lstm_critic = (
            nn.LSTM(len(first["kernel_ih"]), len(first["kernel_hh"]), depth) for _ in "ac"
        )

    def forward(
        self,
        obs: Tensor | dict[str, Tensor],
        lstm_states: tuple[State, State],
        episode_starts: Tensor,
        deterministic: bool = False,
        action_masks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, tuple[State, State]]:
        """Return the actions [B, ...], the values [B, 1], the log-probabilities [B] and the next states."""
        output, values, lstm_states = self._outputs(obs, lstm_states, episode_starts)
        actions = self._act(output, deterministic, action_masks)
        return actions, values, self._score(output, actions, action_masks)[0], lstm_states

    def evaluate_actions(
        self, obs: Tensor | dict[str, Tensor], actions: Tensor, lstm_states: tuple[State, State], episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values [B, 1], the log-probabilities [B] and the entropies [B]."""
        output, values, _ = self._outputs(obs, lstm_states, episode_starts)
        log_prob, entropy = self._score(output, actions, None)
        return values, log_prob, entropy

    def predict_values(self, obs: Tensor | dict[str, Tensor], lstm_states: State, episode_starts: Tensor) -> Tensor:
        return self._outputs(obs, (lstm_states, lstm_states), episode_starts)[1]

    def _outputs(
        self, obs: Tensor | dict[str, Tensor], lstm_states: tuple[State, State], episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, tuple[State, State]]:
        (actor, critic), (actor_state, critic_state) = self._features(obs), lstm_states
        sequences = actor_state[0].size(1)
        kept = (episode_starts == 0).reshape(sequences, -1, 1)
        actor, critic = actor.reshape(sequences, -1, actor.size(1)), critic.reshape(sequences, -1, critic.size(1))
        actor_steps: list[Tensor] = []
        critic_steps: list[Tensor] = []
        for t in range(kept.size(1)):
            step, actor_state = self.lstm_actor(actor[None, :, t], _cleared(actor_state, kept[:, t]))
            actor_steps.append(step[0])
            step, critic_state = self.lstm_critic(critic[None, :, t], _cleared(critic_state, kept[:, t]))
            critic_steps.append(step[0])
        output, values = self._heads(
            torch.stack(actor_steps, 1).flatten(0, 1), torch.stack(critic_steps, 1).flatten(0, 1)
        )
        return output, values, (actor_state, critic_state)


def as_batch(
    observation: Any, keys: list[str], first_rank: int, device: torch.device
) -> tuple[Tensor | dict[str, Tensor], bool]:
    """Convert the argument of `predict` to a batch of tensors, and say whether it was a single observation."""
    parts = {key: layers.tensor(observation[key] if key else observation).to(device) for key in keys}
    is_single = parts[keys[0]].ndim == first_rank
    parts = {key: x[None] if is_single else x for key, x in parts.items()}
    return parts.get("", parts), is_single


def part(obs: Tensor | dict[str, Tensor], key: str) -> Tensor:
    if isinstance(obs, Tensor):
        return obs
    else:  # TorchScript narrows the type only within a branch.
        return obs[key]


def _cleared(state: State, kept: Tensor) -> State:
    """Zero the state of the sequences that are not `kept` [S, 1]."""
    return state[0] * kept, state[1] * kept
