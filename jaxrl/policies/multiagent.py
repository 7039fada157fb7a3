"""Several agents' policies as one."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxrl._base import Action, AnyArray, Observation, UsageError, checks, records, suggest
from jaxrl.distributions import split_branches
from jaxrl.policies.policy import Policy

_ByName = Mapping[str, AnyArray]


class UnknownAgentError(UsageError, KeyError):
    """There is no agent of this name. It is also a `KeyError`, as a dict would raise."""

    __str__ = UsageError.__str__


@records.register("multi_agent_policy")
class MultiAgentPolicy(struct.PyTreeNode):
    """A `Policy` for each agent. `policy["agent_0"]` is one agent's, and iterating gives the names. It is a pytree.

    Attributes:
        agents: the names, in the env's order.
        policies: one for each name. Each sees only its own agent's observation.
    """

    agents: tuple[str, ...] = struct.field(pytree_node=False)
    policies: tuple[Policy, ...]

    def __post_init__(self) -> None:
        # A list would make it another kind of pytree. JAX also rebuilds it around placeholders, which pass as they are.
        vars(self).update(agents=tuple(self.agents))
        if isinstance(self.policies, list | tuple):
            vars(self).update(policies=tuple(self.policies))
            if not len(set(self.agents)) == len(self.agents) == len(self.policies):
                raise UsageError(
                    f"There are {len(self.policies)} policies for the agents {list(self.agents)}; give each policy "
                    "a name of its own."
                )

    def __getitem__(self, name: str) -> Policy:
        if name not in self.agents:
            raise UnknownAgentError(f"There is no agent {name!r}; {suggest(name, self.agents)}")
        return self.policies[self.agents.index(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.agents)

    def __len__(self) -> int:
        return len(self.agents)

    def act(
        self,
        obs: Mapping[str, Observation],
        key: Array | None = None,
        mask: AnyArray | _ByName | None = None,
        memory: _ByName | None = None,
    ) -> tuple[dict[str, Action], dict[str, Array] | None]:
        """Return each agent's action and next memory, as dicts by name. The memory is None if no agent has one.

        Args:
            obs: raw observations [B, ...] by name.
            key: a JAX key to sample the actions with. Without one they are deterministic.
            mask: [B, N] with all agents' discrete branches joined in their order, or such an array by name.
            memory: [B, M] by name.
        """
        if not isinstance(obs, Mapping) or any(name not in obs for name in self.agents):
            found = f"keys {list(obs)}" if isinstance(obs, Mapping) else f"a {type(obs).__name__}"
            raise UsageError(f"Got {found} as observations; pass a dict with keys {list(self.agents)}.")
        keys = [None] * len(self) if key is None else jax.random.split(key, len(self))
        masks, memories = self._by_name("mask", self._split_mask(mask)), self._by_name("memory", memory)
        results = {
            name: self[name].act(obs[name], own_key, masks.get(name), memories.get(name))
            for name, own_key in zip(self.agents, keys, strict=True)
        }
        actions = {name: action for name, (action, _) in results.items()}
        return actions, {name: after for name, (_, after) in results.items() if after is not None} or None

    def initial_memory(self, batch: int) -> dict[str, Array] | None:
        """Zeros [batch, M] for each agent that has memory, or None."""
        memories = {name: self[name].initial_memory(batch) for name in self}
        return {name: memory for name, memory in memories.items() if memory is not None} or None

    def _split_mask(self, mask: AnyArray | _ByName | None) -> _ByName | None:
        if mask is None or isinstance(mask, Mapping):
            return mask
        widths = [sum(policy.model.branches) for policy in self.policies]
        joined = jnp.asarray(mask)
        checks.shape("mask", joined, (*joined.shape[:-1], sum(widths)))
        return {name: part for name, part in zip(self, split_branches(joined, widths), strict=True) if part.shape[-1]}

    def _by_name(self, argument: str, values: _ByName | None) -> _ByName:
        if not isinstance(values, Mapping | None) or not set(values or ()) <= set(self.agents):
            raise UsageError(f"{argument} must be a dict with keys among {list(self.agents)}.")
        return values or {}

    def __repr__(self) -> str:
        return f"MultiAgentPolicy({', '.join(self.agents)})"


AnyPolicy = Policy | MultiAgentPolicy
