"""The modules of the `torch` target. They take observations and return actions in the structure of their spaces."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from jaxrl import spaces
from jaxrl._base import Action, Observation, UsageError
from jaxrl.policies import AnyPolicy, MultiAgentPolicy, Policy

from ... import layers
from ...formats import pt2
from ...layers import TargetModule
from .actor import Actor


class StructuredPolicy(TargetModule):
    """Converts between nested observations or actions and flat lists of tensors, in Python and in TorchScript."""

    python_only = ("observation_space", "action_space")

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        # Generated code looks names up by position, so a user's text never becomes code.
        self.names = ["", *sorted({*_names(observation_space), *_names(action_space)})]
        self.takes_one, self.gives_one = (isinstance(x, spaces.Leaf) for x in (observation_space, action_space))

    def _split(self, obs: Observation) -> list[Tensor]:
        return [obs] if self.takes_one else spaces.split(self.observation_space, obs)

    def _join(self, actions: list[Tensor]) -> Action:
        return actions[0] if self.gives_one else spaces.join(self.action_space, actions)

    def _method(self, name: str, parameters: str, *body: str) -> str:
        """Return the source of a method that unpacks `obs` into the list `leaves` and then runs `body`."""
        lines = ["leaves: List[Tensor] = []", *self._unpacking(self.observation_space, "obs"), *body]
        head = f"def {name}(self, obs: {_type(self.observation_space)}{parameters}):"
        return "\n    ".join([head, *lines]) + "\n"

    def _packing(self) -> list[str]:
        """Return source lines that pack the list `actions` into the nested `action`."""
        lines: list[str] = []
        positions = iter(range(len(spaces.leaves(self.action_space))))

        def pack(space: spaces.Space, name: str) -> str:
            if isinstance(space, spaces.Leaf):
                lines.append(f"{name} = actions[{next(positions)}]")
                return name
            parts = [pack(part, f"{name}_{index}") for index, part in enumerate(space.parts)]
            if isinstance(space, spaces.Tuple):
                lines.append(f"{name} = ({', '.join(parts)},)")
            else:
                lines.append(f"{name}: {_type(space)} = {{}}")
                lines.extend(f"{name}[{self._name(key)}] = {part}" for key, part in zip(space.keys, parts, strict=True))
            return name

        pack(self.action_space, "action")
        return lines

    def _unpacking(self, space: spaces.Space, name: str) -> Iterator[str]:
        if isinstance(space, spaces.Leaf):
            yield f"leaves.append({name})"
            return
        for index, part in enumerate(space.parts):
            item = f"{name}_{index}"
            yield f"{item} = {name}[{self._name(space.keys[index]) if isinstance(space, spaces.Dict) else index}]"
            if _is_mixed(space):
                yield f"assert isinstance({item}, {_type(part)})"
            yield from self._unpacking(part, item)

    def _name(self, key: str) -> str:
        return f"self.names[{self.names.index(key)}]"


class SingleAgentPolicy(StructuredPolicy):
    """The policy of one agent. Its weights are in `actor`."""

    scripted: ClassVar[tuple[str, ...]] = ("_act", "_heads")

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy.model.observation_space, policy.model.action_space)
        self.memory_size = policy.model.network.memory_size
        self.actor = Actor(policy)
        layers.cache_submodules(self, "actor")

    def heads(self, obs: Observation, memory: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean and log σ [B, C] before any squash or scaling, and the logits [B, N] before any mask."""
        return self.actor.heads(self._split(obs), memory)

    def _act(
        self, obs: list[Tensor], memory: Tensor | None, mask: Tensor | None, draw: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        return self.actor.act(obs, memory, mask, draw)

    def _heads(self, obs: list[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return self.actor.heads(obs, memory)

    def script_source(self) -> str:
        recurrent = self.memory_size > 0
        parameters = ", memory: Optional[Tensor]" * recurrent + ", mask: Optional[Tensor] = None"
        ending = ["assert after is not None", "return action, after"] if recurrent else ["return action"]
        source = self._method("heads", ", memory: Optional[Tensor] = None", "return self._heads(leaves, memory)")
        for name, draw in [("forward", False), ("sample", True)]:
            call = f"actions, after = self._act(leaves, {'memory' if recurrent else None}, mask, {draw})"
            source += self._method(name, parameters, call, *self._packing(), *ending)
        return source


class FeedForwardPolicy(SingleAgentPolicy):
    """A policy without memory."""

    def forward(self, obs: Observation, mask: Tensor | None = None) -> Action:
        """Return the deterministic action for `obs` [B, ...]. `mask` [B, N] is nonzero for the allowed choices."""
        return self._join(self.actor.act(self._split(obs), None, mask, False)[0])

    def sample(self, obs: Observation, mask: Tensor | None = None) -> Action:
        """Like `forward`, but sample the action."""
        return self._join(self.actor.act(self._split(obs), None, mask, True)[0])


class RecurrentPolicy(SingleAgentPolicy):
    """A policy with memory [B, M]. Pass zeros or None at the start of an episode."""

    scripted = (*SingleAgentPolicy.scripted, "initial_memory")
    fixed_zero: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        layers.register_constants(self, zero=np.zeros(1, np.float32))  # It tells `initial_memory` the device.

    def initial_memory(self, batch: int) -> Tensor:
        return self.fixed_zero.new_zeros(batch, self.memory_size)

    def forward(
        self, obs: Observation, memory: Tensor | None, mask: Tensor | None = None
    ) -> tuple[Action, Tensor | None]:
        """Return the deterministic action for `obs` [B, ...], and the next memory.

        `mask` [B, N] is nonzero for the allowed choices.
        """
        actions, memory = self.actor.act(self._split(obs), memory, mask, False)
        return self._join(actions), memory

    def sample(
        self, obs: Observation, memory: Tensor | None, mask: Tensor | None = None
    ) -> tuple[Action, Tensor | None]:
        """Like `forward`, but sample the action."""
        actions, memory = self.actor.act(self._split(obs), memory, mask, True)
        return self._join(actions), memory


class TeamPolicy(StructuredPolicy):
    """Several agents, with observations and actions in dicts by name."""

    scripted = ("_act",)

    def __init__(self, team: MultiAgentPolicy) -> None:
        models = [policy.model for policy in team.policies]
        super().__init__(_observed(team), spaces.Dict(team.agents, tuple(model.action_space for model in models)))
        self.agents = list(team)
        self.actors: Any = nn.ModuleList(map(Actor, team.policies))
        self.counts = [len(spaces.leaves(model.observation_space)) for model in models]

    def forward(self, obs: Observation, mask: dict[str, Tensor] | None = None) -> Action:
        """Return each agent's deterministic action. `mask` has an entry [B, N] for any agent that needs one."""
        return self._join(self._act(self._split(obs), mask, False))

    def sample(self, obs: Observation, mask: dict[str, Tensor] | None = None) -> Action:
        """Like `forward`, but sample the actions."""
        return self._join(self._act(self._split(obs), mask, True))

    def _act(self, obs: list[Tensor], mask: dict[str, Tensor] | None, draw: bool) -> list[Tensor]:
        if mask is not None:
            for name in mask:
                if name not in self.agents:
                    raise ValueError(f"mask has the key {name}, but the agents are {self.agents}.")
        actions: list[Tensor] = []
        for index, actor in enumerate(self.actors):
            own: Tensor | None = None
            if mask is not None:
                own = mask.get(self.agents[index])
            actions += actor.act(obs[: self.counts[index]], None, own, draw)[0]
            obs = obs[self.counts[index] :]
        return actions

    def script_source(self) -> str:
        mask = ", mask: Optional[Dict[str, Tensor]] = None"
        return "".join(
            self._method(name, mask, f"actions = self._act(leaves, mask, {draw})", *self._packing(), "return action")
            for name, draw in [("forward", False), ("sample", True)]
        )


def check_scriptable(policy: AnyPolicy) -> None:
    """Refuse an observation space with one `Dict[str, Any]` inside another, since TorchScript cannot infer its type."""

    def nests(space: spaces.Space, inside: bool) -> bool:
        parts = () if isinstance(space, spaces.Leaf) else space.parts
        return (inside and _is_mixed(space)) or any(nests(part, inside or _is_mixed(space)) for part in parts)

    if nests(_observed(policy), False):
        raise UsageError(
            "TorchScript has no type for a Dict that mixes tensors and containers inside another such Dict; flatten "
            "the observation space, or export to .pt2 or .onnx."
        )


def check_traceable(policy: AnyPolicy) -> None:
    pt2.check_keys(_names(_observed(policy)))


def _observed(policy: AnyPolicy) -> spaces.Space:
    if isinstance(policy, Policy):
        return policy.model.observation_space
    return spaces.Dict(tuple(policy), tuple(policy[name].model.observation_space for name in policy))


def _type(space: spaces.Space) -> str:
    """Return the TorchScript type of a value of `space`."""
    if isinstance(space, spaces.Leaf):
        return "Tensor"
    parts = list(map(_type, space.parts))
    if isinstance(space, spaces.Tuple):
        return f"Tuple[{', '.join(parts)}]"
    return f"Dict[str, {parts[0]}]" if len(set(parts)) == 1 else "Dict[str, Any]"


def _is_mixed(space: spaces.Space) -> bool:
    return _type(space) == "Dict[str, Any]"


def _names(space: spaces.Space) -> Iterator[str]:
    if not isinstance(space, spaces.Leaf):
        yield from space.keys if isinstance(space, spaces.Dict) else ()
        for part in space.parts:
            yield from _names(part)
