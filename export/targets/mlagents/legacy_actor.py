"""The actor and critic of release 0.22, with its methods and state_dict. They take a `legacy_keys.joined` policy."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxrl.policies import Policy

from ... import weights
from . import bodies, heads, legacy_keys
from .decisions import DecisionSteps, PolicyBase, to_numpy


class NetworkBody(nn.Module):
    def __init__(self, policy: Policy, part: str) -> None:
        super().__init__()
        self.shapes = list(map(list, weights.feature_shapes(policy.model)))
        self.vectors, processors = int(len(self.shapes[0]) == 1), bodies.processors(policy, part)
        self.visual_processors = nn.ModuleList(processors[self.vectors :])
        self.vector_processors = nn.ModuleList(processors[: self.vectors])
        self.linear_encoder = bodies.LinearEncoder(policy, part)
        self.lstm = bodies.Memory(policy, part) if policy.model.network.memory_size else None

    def forward(
        self,
        vec_inputs: list[Tensor],
        vis_inputs: list[Tensor],
        memories: Tensor | None = None,
        sequence_length: int = 1,
    ) -> tuple[Tensor, Tensor | None]:
        """Map a list of one vector [B, D], and images [B, H, W, C], to the encoding [B, E] and the next memory."""
        inputs = (vec_inputs if self.vectors > 0 else vec_inputs[:0]) + vis_inputs
        bodies.check_shapes(inputs, self.shapes)
        parts: list[Tensor] = []
        for normalize in self.vector_processors:
            parts.append(normalize.forward(inputs[0]))
        for encode in self.visual_processors:
            parts.append(encode.forward(inputs[len(parts)].permute(0, 3, 1, 2)))
        encoding = self.linear_encoder.forward(torch.cat(parts, 1))
        if self.lstm is not None:
            encoding, memories = self.lstm.forward(encoding, memories, sequence_length)
        return encoding, memories


class ValueNetwork(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network_body, self.value_heads = NetworkBody(policy, "critic"), bodies.ValueHeads(policy)

    def forward(
        self,
        vec_inputs: list[Tensor],
        vis_inputs: list[Tensor],
        memories: Tensor | None = None,
        sequence_length: int = 1,
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Values [B] by reward stream, and the critic's next memory."""
        encoding, memories = self.network_body.forward(vec_inputs, vis_inputs, memories, sequence_length)
        return self.value_heads.forward(encoding), memories


class SeparateActorCritic(PolicyBase):
    """`forward` takes the actor's memory [1, B, M]. The policy's methods take [1, B, 2M], the critic's half last."""

    scripted = ("get_action_out", "heads", "sample_actions")
    if TYPE_CHECKING:
        version_number: Tensor
        is_continuous_int: Tensor
        act_size_vector: Tensor

    def __init__(self, policy: Policy) -> None:
        self.memory_size = policy.model.network.memory_size
        super().__init__(legacy_keys.constants(policy.model), 2 * self.memory_size)
        self.network_body = NetworkBody(policy, "actor")
        self.distribution: Any = heads.Branches(policy) if policy.model.branches else heads.gaussian(policy)
        self.critic = ValueNetwork(policy)

    def forward(
        self,
        vec_inputs: list[Tensor],
        vis_inputs: list[Tensor],
        masks: Tensor | None = None,
        memories: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the action, the version, the memory's size, whether the action is continuous, and its size.

        A continuous action is a sample [B, C, 1], and a discrete one is the log-probabilities [B, N].
        """
        action = self._action_out(self.network_body.forward(vec_inputs, vis_inputs, memories, 1)[0], masks)
        if hasattr(self.distribution, "mu"):
            action = action.unsqueeze(-1)
        memory_size = torch.full_like(self.version_number, self.memory_size)
        return action, self.version_number, memory_size, self.is_continuous_int, self.act_size_vector

    def get_action_out(
        self, inputs: Tensor, masks: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """Return a sample [B, C], the log-probabilities [B, N], and a second draw of whichever is not None.

        `inputs` is an encoding from `network_body`.
        """
        first, second = self._action_out(inputs, masks), self._action_out(inputs, masks)
        if hasattr(self.distribution, "mu"):
            return first, None, second
        else:
            return None, first, second

    def heads(
        self, vec_inputs: list[Tensor], vis_inputs: list[Tensor], memories: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and log σ [B, C], before any squash or clip, and the logits [B, N], before any mask."""
        encoding, _ = self.network_body.forward(vec_inputs, vis_inputs, memories, 1)
        mean = log_std = scores = encoding[:, :0]
        if hasattr(self.distribution, "mu"):
            mean, log_std = self.distribution.forward(encoding)
        else:
            scores = self.distribution.scores(encoding)
        return mean, log_std, scores

    def sample_actions(
        self,
        vec_obs: list[Tensor],
        vis_obs: list[Tensor],
        masks: Tensor | None = None,
        memories: Tensor | None = None,
        seq_len: int = 1,
        all_log_probs: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """Return the actions, the env's actions, their log-probabilities, the entropy and the next memory.

        With `all_log_probs`, the log-probabilities are those of all choices.
        """
        if memories is None or self.memory_size == 0:
            encoding, memories = self.network_body.forward(vec_obs, vis_obs, memories, seq_len)
        else:
            encoding, own = self.network_body.forward(vec_obs, vis_obs, memories[..., : self.memory_size], seq_len)
            _, critics = self.critic.forward(vec_obs, vis_obs, memories[..., self.memory_size :], seq_len)
            assert own is not None and critics is not None
            memories = torch.cat([own, critics], -1)
        if hasattr(self.distribution, "mu"):
            mean, log_std = self.distribution.forward(encoding)
            draw = self.distribution.draw(mean, log_std)
            clipped, log_probs = self.distribution.bounded(draw), self.distribution.log_prob(mean, log_std, draw)
            actions = clipped if self.distribution.tanh_squash else draw
            entropy = self.distribution.entropy(log_std.exp())  # This release has σ where the variance belongs.
        else:
            branches = self._probabilities(encoding, masks)
            # Sample before δ is added, since δ would give a masked choice a nonzero probability.
            choices = [branch.multinomial(1) for branch in self.distribution.forward(encoding, masks)]
            if not all_log_probs:
                kept = [branch.gather(1, choices[k]) for k, branch in enumerate(branches)]
            else:
                kept = branches
            actions = clipped = torch.cat(choices, 1)
            log_probs, entropy = self.distribution.log(torch.cat(kept, 1)), self.distribution.entropy(branches)
        return actions, clipped, log_probs, entropy, memories

    @torch.no_grad()
    def evaluate(
        self, decision_requests: DecisionSteps, global_agent_ids: Sequence[Hashable]
    ) -> dict[str, np.ndarray | float]:
        """Act on `DecisionSteps`.

        The result has `pre_action`, `action`, `log_probs`, `entropy`, `learning_rate` and any `memory_out`.
        """
        obs, masks, memories = self._inputs_from(decision_requests, global_agent_ids)
        vectors, images = ([each for each in obs if each.ndim == rank] for rank in (2, 4))
        *stats, memories = self.sample_actions([torch.cat(vectors, 1)] if vectors else [], images, masks, memories)
        names = ("pre_action", "action", "log_probs", "entropy")
        result: dict[str, np.ndarray | float] = dict(zip(names, map(to_numpy, stats), strict=True))
        return result | {"learning_rate": 0.0} | ({} if memories is None else {"memory_out": to_numpy(memories[0])})

    def _action_out(self, encoding: Tensor, masks: Tensor | None) -> Tensor:
        if hasattr(self.distribution, "mu"):
            mean, log_std = self.distribution.forward(encoding)
            return self.distribution.bounded(self.distribution.draw(mean, log_std))
        else:
            return self.distribution.log(torch.cat(self._probabilities(encoding, masks), 1))

    def _probabilities(self, encoding: Tensor, masks: Tensor | None) -> list[Tensor]:
        """This release computes softmax(log(p + δ)) of the probabilities p."""
        return [self.distribution.log(branch).softmax(1) for branch in self.distribution.forward(encoding, masks)]
