"""The settings of PPO for several agents, and the one-agent PPO that they give for each group."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from jaxrl._base import PyTree, UsageError, records, trees
from jaxrl._base.settings import choice, flag
from jaxrl.core import Agent, addon, targets
from jaxrl.networks import Network
from jaxrl.networks.spec import given_fields
from jaxrl.policies import MultiAgentPolicy, Policy
from jaxrl.policies.groups import Groups
from jaxrl.ppo import warm_start
from jaxrl.ppo.central_critic import CentralPPO, view_space, without_critic
from jaxrl.ppo.standard_recipe import StandardPPO

_OF_THE_CRITIC = ["critic_hidden", "critic_memory_size", "shared_critic"]


class MultiAgentSettings(StandardPPO):
    num_envs: int = 16
    critic: str = choice(
        "central",
        ("central", "own"),
        '"central" gives the critic the observations of all agents (MAPPO), and "own" only those of its agent (IPPO).',
    )
    shared: bool = flag(
        True,
        "let agents share an actor and a critic if they have equal spaces and their names agree up to the last "
        "underscore, like agent_0 and agent_1. False gives each agent its own networks.",
    )

    @property
    def groups(self) -> Groups:
        return Groups.of(self.env_spec.team, self.shared)

    @property
    def is_central(self) -> bool:
        return self.critic == "central" and len(self.env_spec.agents) > 1

    @property
    def keeps_next_obs(self) -> bool:
        return True

    @property
    def reading(self) -> str:
        shared = [f"{', '.join(names)} share their networks" for names in self.groups.names if len(names) > 1]
        return "; ".join([super().reading.removesuffix("."), *shared]) + "."

    def learners(self) -> list[StandardPPO]:
        """A one-agent PPO for each group. Each of the group's agents in each env counts as one env of that PPO."""
        team, groups = self.env_spec.team, self.groups
        fields = {name: x for name, x in records.fields(self).items() if name in StandardPPO.__dataclass_fields__}
        fields["env"] = None
        if self.is_central:
            fields["view_space"] = view_space(team.models(self.network))
        starts = [None] * len(team.names) if self.init_from is None else team.split(self.init_from)
        observed, acted, learners = team.split(team.observation_space), team.split(team.action_space), []
        for (first, *others), names in zip(groups.members, groups.names, strict=True):
            spec = dataclasses.replace(
                self.env_spec, observation_space=observed[first], action_space=acted[first], agents=()
            )
            fields |= {"env_spec": spec, "num_envs": self.num_envs * (1 + len(others)), "init_from": starts[first]}
            learner = (CentralPPO if self.is_central else StandardPPO)(**fields)
            learners.append(learner if self._shares_addons else _with_own_addons(learner, names[0]))
        return learners

    @property
    def _shares_addons(self) -> bool:
        """Whether one set-up of the add-ons, in the builder, serves all groups."""
        is_alike = len(set(self.env_spec.team.models(self.network))) == 1
        return is_alike and not trees.instances(self.addons, MultiAgentPolicy)

    def rows_per_gradient_step(self) -> int:
        return math.gcd(*(learner.rows_per_gradient_step() for learner in self.learners()))

    def steps_per_row(self) -> int:
        return self.steps_per_sequence(self.rollout_length)

    def working_bytes(self) -> int:
        views = 3 * len(self.env_spec.agents) * self.rollout_bytes() if self.is_central else 0
        return views + sum(learner.working_bytes() for learner in self.learners())

    def completed(self) -> Self:
        agent, inherited = Agent.completed(self), None
        agent = agent.replace(init_from=trees.map_instances(warm_start.without_q_networks, agent.init_from, Policy))
        agent = agent._with_a_separate_critic() if agent.is_central else agent
        if agent.init_from is not None:
            inherited, free = agent.network, ["action_mask", *_OF_THE_CRITIC * agent.is_central]
            for policy in agent.env_spec.team.split(agent.init_from):
                inherited = inherited.inheriting(policy.model.network, free)
        agent = agent.with_network(self.recipe.network, inherited, self.recipe.fits_actions)
        if not agent._shares_addons:
            return agent
        return agent.replace(addons={name: own.set_up(agent.model, name) for name, own in agent.addons.items()})

    def _with_a_separate_critic(self) -> Self:
        """Drop any critic of `init_from`. It has seen only one agent, so the central critic starts from scratch."""
        if self.network.shared_critic:
            raise UsageError(
                "A central critic sees more than the actor, so it has its own body; leave shared_critic out, or set "
                "critic='own'."
            )
        actors = trees.map_instances(without_critic, self.init_from, Policy)
        fields: dict[str, Any] = given_fields(self.network) | {"shared_critic": False}
        return self.replace(network=Network(**fields), init_from=actors)

    def check(self) -> None:
        addon.check_teams(self.addons, self.env_spec.team.names)
        for name, own in self.addons.items():
            for team in trees.instances(own, MultiAgentPolicy):
                self._check_can_share(f"addons[{name!r}]", team)
        if isinstance(self.init_from, MultiAgentPolicy):
            self._check_can_share("init_from", self.init_from)
        for learner in {(x.env_spec, x.num_envs): x for x in self.learners()}.values():
            learner.replace(target=None).check()
            if self.target is not None:
                policy = jax.eval_shape(type(learner).first_policy, learner, jax.random.key(0))
                targets.check(self.target, without_critic(policy) if self.is_central else policy)

    def _check_can_share(self, what: str, team: MultiAgentPolicy) -> None:
        for first, *others in self.groups.names:
            for other in others:
                if not _are_equal(*(team[name] if name in team.agents else None for name in (first, other))):
                    raise UsageError(
                        f"{first} and {other} share their networks, but {what} does not have the same policy for both; "
                        f"set shared=False, or give one for all, such as policy[{team.agents[0]!r}]."
                    )


def _with_own_addons(learner: StandardPPO, agent: str) -> StandardPPO:
    """`learner` with the add-ons of `agent`, set up for its model."""
    addons = addon.for_agent(learner.addons, agent)
    model = learner.replace(addons=addons).model
    return learner.replace(addons={name: own.set_up(model, name) for name, own in addons.items()})


def _are_equal(first: PyTree, second: PyTree) -> bool:
    structures: list[PyTree] = [jax.tree.structure(tree) for tree in (first, second)]
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return structures[0] == structures[1] and all(x is y or np.array_equal(x, y, equal_nan=True) for x, y in pairs)
