"""What passes between an ML-Agents policy and its environment: actions, masks and each agent's memory."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ... import layers
from . import keys


class DecisionSteps(Protocol):
    """The fields that we read from ML-Agents' class of this name. A mask is true for a blocked choice."""

    obs: list[np.ndarray]
    action_mask: list[np.ndarray] | None


class ActionTuple(NamedTuple):
    """NumPy arrays [B, C] and [B, K], which a Unity environment takes. An absent part has width 0."""

    continuous: np.ndarray
    discrete: np.ndarray


class AgentAction(NamedTuple):
    """An unclipped sample. Its continuous part is [B, C], and each branch has a choice [B, 1]."""

    continuous_tensor: Tensor | None
    discrete_list: list[Tensor] | None

    def to_action_tuple(self, clip: bool = False) -> ActionTuple:
        """With `clip`, the continuous part is clipped to ±3 and divided by 3."""
        continuous = self.continuous_tensor
        if clip and continuous is not None:
            continuous = continuous.clamp(-keys.ACTION_RANGE, keys.ACTION_RANGE) / keys.ACTION_RANGE
        return _arrays(continuous, self.discrete_list, np.int32)


class ActionLogProbs(NamedTuple):
    """An action's log-probabilities, which are [B, C] and then [B] for each branch.

    `all_discrete_list` has those of all choices, [B, n] for each branch.
    """

    continuous_tensor: Tensor | None
    discrete_list: list[Tensor] | None
    all_discrete_list: list[Tensor] | None

    def flatten(self) -> Tensor:
        """Join them into [B, C + K], with the continuous columns first."""
        return torch.column_stack([x for x in (self.continuous_tensor, *(self.discrete_list or ())) if x is not None])

    def to_log_probs_tuple(self) -> ActionTuple:
        return _arrays(self.continuous_tensor, self.discrete_list, np.float32)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def _arrays(continuous: Any, discrete: list[Tensor] | None, discrete_dtype: type) -> ActionTuple:
    columns = torch.column_stack(discrete) if discrete else continuous[:, :0]
    numbers = columns[:, :0] if continuous is None else continuous
    return ActionTuple(to_numpy(numbers).astype(np.float32), to_numpy(columns).astype(discrete_dtype))


class PolicyBase(layers.TargetModule):
    """An actor that, like ML-Agents' policy object, keeps a memory of `m_size` numbers for each agent."""

    python_only = ("memory_dict",)

    def __init__(self, constants: dict[str, np.ndarray], m_size: int) -> None:
        super().__init__()
        for name, value in constants.items():
            self.register_parameter(name, torch.nn.Parameter(layers.tensor(value), requires_grad=False))
        self.m_size = m_size
        self.memory_dict: dict[Hashable, np.ndarray] = {}

    def save_memories(self, agent_ids: Sequence[Hashable], memory_matrix: np.ndarray | None) -> None:
        """Keep the `memory_out` [B, M] of `evaluate` for these agents' next step."""
        if memory_matrix is not None:
            self.memory_dict.update(zip(agent_ids, np.array(memory_matrix, np.float32), strict=True))

    def retrieve_memories(self, agent_ids: Sequence[Hashable]) -> np.ndarray:
        """These agents' memories [B, M]. A new agent has zeros."""
        new = np.zeros(self.m_size, np.float32)
        return np.reshape([self.memory_dict.get(agent, new) for agent in agent_ids], (len(agent_ids), self.m_size))

    def remove_memories(self, agent_ids: Sequence[Hashable]) -> None:
        """Forget agents whose episodes have ended."""
        for agent in agent_ids:
            self.memory_dict.pop(agent, None)

    def _inputs_from(
        self, steps: DecisionSteps, agent_ids: Sequence[Hashable]
    ) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
        """The observations, masks and memories as the actor takes them."""

        def on_device(array: np.ndarray) -> Tensor:
            return layers.tensor(array).to(self.get_parameter("version_number"))

        masks = None if steps.action_mask is None else 1 - on_device(np.concatenate(steps.action_mask, 1))
        memories = on_device(self.retrieve_memories(agent_ids))[None] if self.m_size else None
        return list(map(on_device, steps.obs)), masks, memories
