"""The agents that act in an env. A single-agent env has a team of one."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrl._base import PyTree, UsageError
from jaxrl.networks import Model, Network
from jaxrl.policies import adapt
from jaxrl.policies.multiagent import AnyPolicy, MultiAgentPolicy
from jaxrl.policies.policy import Policy
from jaxrl.spaces import Space


class Team(NamedTuple):
    """Converts between an env's values, which are dicts by agent if there are several, and lists over the agents.

    Attributes:
        agents: the keys of those dicts; empty for a single-agent env.
    """

    agents: tuple[str, ...]
    observation_space: Space
    action_space: Space

    @property
    def names(self) -> tuple[str, ...]:
        return self.agents or ("agent_0",)

    def split(self, value: PyTree) -> list[PyTree]:
        """A space, an observation, an action or a policy of the env, as a list over its agents."""
        return [value[name] for name in self.agents] if self.agents else [value]

    def join(self, values: Sequence[PyTree]) -> PyTree:
        """The inverse of `split`, for observations and actions."""
        return dict(zip(self.agents, values, strict=True)) if self.agents else values[0]

    def models(self, network: Network, streams: tuple[str, ...] = ()) -> tuple[Model, ...]:
        """`network` fitted to each agent's spaces."""
        pairs = zip(self.split(self.observation_space), self.split(self.action_space), strict=True)
        return tuple(Model(*pair, network, streams) for pair in pairs)

    def policy(self, policies: Sequence[Policy]) -> AnyPolicy:
        """The policy that acts in the env, from that of each agent."""
        return MultiAgentPolicy(self.agents, tuple(policies)) if self.agents else policies[0]

    def fit(self, policy: AnyPolicy, name: str) -> AnyPolicy:
        """`policy` with this env's spaces, if it fits them. `name` is for the error.

        One `Policy` serves every agent. Agents are matched by name, or else by position, as a file may hold no names.
        """
        if not isinstance(policy, MultiAgentPolicy) or (len(policy) > 1 and not self.agents):
            policies = [policy] * len(self.names)
        elif len(policy) != len(self.names):
            raise UsageError(
                f"{name} has the agents {list(policy)}, but the env has {list(self.agents)}; use one for this env."
            )
        else:
            policies = self.split(policy) if set(policy) == set(self.agents) else list(policy.policies)
        labels = [f"{name} for {agent}" for agent in self.agents] or [name]
        spaces = self.split(self.observation_space), self.split(self.action_space)
        return self.policy(list(map(adapt.fit_to_spaces, policies, *spaces, labels)))
