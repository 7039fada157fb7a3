"""The current actor and critic as PyTorch modules, with ML-Agents' methods and state_dict."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from jaxrl.policies import Policy

from ... import layers
from . import heads, keys, signatures
from .bodies import NetworkBody, ValueHeads
from .decisions import ActionLogProbs, AgentAction, DecisionSteps, PolicyBase, to_numpy

_SCRIPTED_FORWARD = """
def forward(self, inputs: List[Tensor], masks: Optional[Tensor] = None, memories: Optional[Tensor] = None):
    outputs = self._outputs(inputs, masks, memories)
    return {}
"""


class ActionModel(nn.Module):
    """It maps an encoding [B, E] to actions. With `deterministic` set, a call gives the likeliest one."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.clip_action, self.deterministic = not policy.model.network.squash, False
        self._continuous_distribution = heads.gaussian(policy) if policy.model.continuous_size else None
        self._discrete_distribution = heads.Branches(policy) if policy.model.branches else None

    def get_action_out(
        self, inputs: Tensor, masks: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """Return five actions, each of which is None if the actor has no such part.

        They are the drawn continuous and discrete actions, the one of those two if there is only one, and the
        deterministic continuous and discrete actions.
        """
        numbers: Tensor | None = None
        choices: Tensor | None = None
        mean_numbers: Tensor | None = None
        best_choices: Tensor | None = None
        if self._continuous_distribution is not None:
            mean, log_std = self._continuous_distribution.forward(inputs)
            numbers = self._continuous_distribution.bounded(self._continuous_distribution.draw(mean, log_std))
            mean_numbers = self._continuous_distribution.bounded(mean)
        if self._discrete_distribution is not None:
            branches = self._discrete_distribution.forward(inputs, masks)
            choices = torch.cat([branch.multinomial(1) for branch in branches], 1)
            best_choices = torch.stack([branch.argmax(1) for branch in branches], 1)
        alone = choices if numbers is None else numbers if choices is None else None
        return numbers, choices, alone, mean_numbers, best_choices

    def __call__(self, inputs: Tensor, masks: Tensor | None) -> tuple[AgentAction, ActionLogProbs, Tensor]:
        """Return a sample, its log-probabilities and the entropy [B].

        This is not called `forward`, since TorchScript would then try to compile it.
        """
        return self._sample_or_score(inputs, masks, None)

    def evaluate(self, inputs: Tensor, masks: Tensor | None, actions: AgentAction) -> tuple[ActionLogProbs, Tensor]:
        """The log-probabilities of an `AgentAction`, and the entropy [B]."""
        return self._sample_or_score(inputs, masks, actions)[1:]

    def _sample_or_score(
        self, encoding: Tensor, masks: Tensor | None, given: Any
    ) -> tuple[AgentAction, ActionLogProbs, Tensor]:
        """Score the `given` action, or draw one if that is None."""
        gaussian, discrete = self._continuous_distribution, self._discrete_distribution
        numbers = choices = densities = chosen = every = None
        entropy = encoding.new_zeros(len(encoding))
        if gaussian is not None:
            mean, log_std = gaussian(encoding)
            if given is not None:
                draw = layers.unsquash(given.continuous_tensor) if gaussian.tanh_squash else given.continuous_tensor
            else:
                draw = mean if self.deterministic else gaussian.draw(mean, log_std)
            numbers, densities = draw.tanh() if gaussian.tanh_squash else draw, gaussian.log_prob(mean, log_std, draw)
            entropy = entropy + gaussian.entropy((2 * log_std).exp())
        if discrete is not None:
            branches = discrete(encoding, masks)
            if given is not None:
                choices = [choice.reshape(-1, 1).long() for choice in given.discrete_list]
            else:
                choices = [x.argmax(1, keepdim=True) if self.deterministic else x.multinomial(1) for x in branches]
            every = list(map(discrete.log, branches))
            chosen = [branch.gather(1, choice)[:, 0] for branch, choice in zip(every, choices, strict=True)]
            entropy = entropy + discrete.entropy(branches)
        return AgentAction(numbers, choices), ActionLogProbs(densities, chosen, every), entropy


class SimpleActor(PolicyBase):
    """Observations are a list of vectors [B, D] and images [B, C, H, W], masks [B, N] and memories [1, B, M]."""

    scripted: ClassVar[tuple[str, ...]] = ("_outputs", "get_action_out", "heads")
    if TYPE_CHECKING:
        version_number: Tensor
        memory_size_vector: Tensor
        continuous_act_size_vector: Tensor
        discrete_act_size_vector: Tensor

    def __init__(self, policy: Policy) -> None:
        self.memory_size = policy.model.network.memory_size
        super().__init__(keys.constants(policy.model), self.memory_size)
        self.output_names = [spec.name for spec in signatures.current(policy.model)[1]]
        self.network_body = NetworkBody(policy, "actor")
        self.action_model = ActionModel(policy)

    def forward(
        self, inputs: list[Tensor], masks: Tensor | None = None, memories: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Take one step. The tuple holds the outputs of Unity's ONNX file, which `output_names` lists."""
        return tuple(self._outputs(inputs, masks, memories))

    def get_action_out(
        self, inputs: Tensor, masks: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """`action_model.get_action_out`, for an encoding from `network_body`."""
        return self.action_model.get_action_out(inputs, masks)

    def heads(self, inputs: list[Tensor], memories: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and log σ [B, C], before any squash or clip, and the logits [B, N], before any mask."""
        encoding, _ = self.network_body.forward(inputs, memories, 1)
        mean = log_std = scores = encoding[:, :0]
        if self.action_model._continuous_distribution is not None:
            mean, log_std = self.action_model._continuous_distribution.forward(encoding)
        if self.action_model._discrete_distribution is not None:
            scores = self.action_model._discrete_distribution.scores(encoding)
        return mean, log_std, scores

    def get_action_and_stats(
        self,
        inputs: list[Tensor],
        masks: Tensor | None = None,
        memories: Tensor | None = None,
        sequence_length: int = 1,
    ) -> tuple[AgentAction, dict[str, Any], Tensor | None]:
        """Return a sample, a dict with its `env_action`, `log_probs` and `entropy`, and the next memory."""
        encoding, memories = self.network_body(inputs, memories, sequence_length)
        action, log_probs, entropy = self.action_model(encoding, masks)
        env_action = action.to_action_tuple(self.action_model.clip_action)
        return action, {"env_action": env_action, "log_probs": log_probs, "entropy": entropy}, memories

    def get_stats(
        self,
        inputs: list[Tensor],
        actions: AgentAction,
        masks: Tensor | None = None,
        memories: Tensor | None = None,
        sequence_length: int = 1,
    ) -> dict[str, ActionLogProbs | Tensor]:
        """The `log_probs` of an `AgentAction`, and the `entropy`."""
        encoding, _ = self.network_body(inputs, memories, sequence_length)
        return dict(zip(("log_probs", "entropy"), self.action_model.evaluate(encoding, masks, actions), strict=True))

    @torch.no_grad()
    def evaluate(self, decision_requests: DecisionSteps, global_agent_ids: Sequence[Hashable]) -> dict[str, Any]:
        """Act on `DecisionSteps`, and return `action`, `env_action`, `log_probs`, `entropy` and any `memory_out`."""
        action, stats, memories = self.get_action_and_stats(*self._inputs_from(decision_requests, global_agent_ids))
        stats |= {"log_probs": stats["log_probs"].to_log_probs_tuple(), "entropy": to_numpy(stats["entropy"])}
        stats["action"] = action.to_action_tuple()
        return stats if memories is None else stats | {"memory_out": to_numpy(memories[0])}

    def _outputs(self, inputs: list[Tensor], masks: Tensor | None, memories: Tensor | None) -> list[Tensor]:
        encoding, memories = self.network_body.forward(inputs, memories, 1)
        numbers, choices, _, mean_numbers, best_choices = self.action_model.get_action_out(encoding, masks)
        outputs = [self.version_number, self.memory_size_vector]
        if numbers is not None and mean_numbers is not None:
            outputs += [numbers, self.continuous_act_size_vector, mean_numbers]
        if choices is not None and best_choices is not None:
            outputs += [choices, self.discrete_act_size_vector, best_choices]
        if self.memory_size > 0 and memories is not None:
            outputs.append(memories)
        return outputs

    def script_source(self) -> str:
        return _SCRIPTED_FORWARD.format(", ".join(f"outputs[{k}]" for k in range(len(self.output_names))))


class SharedActorCritic(SimpleActor):
    """An actor with value heads on its own body."""

    scripted = (*SimpleActor.scripted, "critic_pass")

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.value_heads = ValueHeads(policy)

    def critic_pass(
        self, inputs: list[Tensor], memories: Tensor | None = None, sequence_length: int = 1
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Values [B] by reward stream, and the next memory."""
        encoding, memories = self.network_body.forward(inputs, memories, sequence_length)
        return self.value_heads.forward(encoding), memories


def separate_critic(policy: Policy) -> nn.ModuleDict:
    """The modules of a `ValueNetwork`."""
    return nn.ModuleDict({"network_body": NetworkBody(policy, "critic"), "value_heads": ValueHeads(policy)})
