"""MAPPO (Yu et al. 2022, arXiv 2103.01955) and IPPO (de Witt et al. 2020, arXiv 2011.09533)."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl._base import Metrics, PyTree
from jaxrl.backend.stacking import map_alike
from jaxrl.core import Agent, State, TrainingParts, UpdateResult, builder, builders
from jaxrl.experience import Actor, Rollout
from jaxrl.experience import rollout as rollouts
from jaxrl.policies import AnyPolicy, Policy
from jaxrl.ppo import central_critic, team_experience
from jaxrl.ppo.multiagent_settings import MultiAgentSettings
from jaxrl.ppo.standard_recipe import StandardPPO
from jaxrl.ppo.state import PPOState

_COMMON: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(State))


class MultiAgentState(State, kw_only=True):
    """`groups` has the state of each group's PPO. Its fields that belong to the whole team are None."""

    groups: tuple[PPOState, ...]


class MultiAgentPPO(MultiAgentSettings):
    """Build a PPO agent for an env with several agents: MAPPO, or IPPO with `critic="own"`.

    Each agent learns from its own reward, and may leave an episode early or join it late. Agents that share their
    networks form a group, which is trained like one `ppo.standard` agent with more envs. One step is one transition of
    one env, for all of its agents.

    >>> multiagent("simple_tag", critic="own")
    Agent(mappo on simple_tag, 16 envs × 128 steps)
    """

    algorithm = "mappo"

    def create_state(self, weight_key: Array, **common: PyTree) -> MultiAgentState:  # type: ignore[override]
        def create(_: int, learner: StandardPPO, key: Array) -> PPOState:
            return learner.create_state(key, **_COMMON)

        return MultiAgentState(**common, groups=tuple(self._for_each_group(create, self.learners(), weight_key)))

    def policy(self, state: MultiAgentState) -> AnyPolicy:  # type: ignore[override]
        return self.env_spec.team.policy(self.groups.for_each_agent(self._policies(state)))

    def actor(self, state: MultiAgentState) -> Actor:  # type: ignore[override]
        policies = self._policies(state)
        return team_experience.TeamActor(self.groups, policies) if self.env_spec.agents else policies[0]

    def training_parts(self, state: MultiAgentState) -> TrainingParts:  # type: ignore[override]
        if self.env_spec.agents:
            return Agent.training_parts(self, state)  # type: ignore[misc]
        whole = state.groups[0].replace(steps=state.steps, updates=state.updates)
        return self.learners()[0].replace(env=self.env).training_parts(whole)

    def learn(self, state: MultiAgentState, rollout: Rollout, key: Array) -> UpdateResult:  # type: ignore[override]
        """Each group's PPO learns from the columns of its agents."""

        def learn(_: int, learner: StandardPPO, key: Array, own: PPOState, steps: Rollout) -> PyTree:
            after, metrics, watched = learner.learn(own.replace(steps=state.steps), steps, key)
            return after.replace(steps=None), metrics, list(watched.values()), _Names(tuple(watched))

        groups, learners = self.groups, self.learners()
        by_group = team_experience.rollouts_by_group(groups, [learner.model for learner in learners], rollout)
        if self.is_central:
            views = self._views(state, rollout, by_group)
            learners = [learner.replace(views=own) for learner, own in zip(learners, views, strict=True)]
        if rollout.present is not None:  # This zeroes what is left of an absent agent's rows.
            by_group = [
                rollouts.checked(own, x.env_spec, x.num_envs) for own, x in zip(by_group, learners, strict=True)
            ]
        results = self._for_each_group(learn, learners, key, state.groups, by_group)
        watched = collections.defaultdict(list)
        for *_, values, names in results:
            for name, value in zip(names.names, values, strict=True):
                watched[name].append(value)
        metrics = _over_groups([result[1] for result in results], [own.valid.sum() for own in by_group])
        return UpdateResult(state.replace(groups=tuple(result[0] for result in results)), metrics, watched)

    def _policies(self, state: MultiAgentState) -> tuple[Policy, ...]:
        return tuple(learner.actor(own) for learner, own in zip(self.learners(), state.groups, strict=True))

    def _views(self, state: MultiAgentState, rollout: Rollout, by_group: Sequence[Rollout]) -> list[PyTree]:
        """What each group's critic sees at `obs`, and at `next_obs`."""
        groups, policies = self.groups, self._policies(state)
        present = next_present = [own.valid for own in by_group]
        if rollout.present is not None:
            next_present = team_experience.numbers_by_group(groups, rollout.next_present)
        now = central_critic.views(groups, policies, [own.obs for own in by_group], present)
        then = central_critic.views(groups, policies, [own.next_obs for own in by_group], next_present)
        return list(zip(now, then, strict=True))

    @staticmethod
    def _for_each_group(function: Any, learners: Sequence[StandardPPO], key: Array, *columns: PyTree) -> list[PyTree]:
        """Call `function` for each group, tracing equal groups once.

        The first group gets `key` itself, so that a team of one learns exactly as in `ppo.standard`.
        """
        keys = [key, *(jax.random.split(jax.random.fold_in(key, 1), len(learners) - 1) if learners[1:] else ())]
        return map_alike(function, [None] * len(learners), learners, keys, *columns, is_large=True)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Names:
    """The order of a dict's keys, which JAX would sort."""

    names: tuple[str, ...]


def _over_groups(by_group: Sequence[Metrics], samples: Sequence[Array]) -> Metrics:
    """Average each metric over the groups that have it, weighted by their samples. `empty_masks` is summed."""
    if len(by_group) == 1:
        return by_group[0]
    metrics = {}
    for name in dict.fromkeys(name for own in by_group for name in own):
        pairs = [(own[name], count) for own, count in zip(by_group, samples, strict=True) if name in own]
        values, counts = map(jnp.array, zip(*pairs, strict=True))
        metrics[name] = (values if name == "empty_masks" else values * counts / jnp.maximum(counts.sum(), 1)).sum()
    return metrics


multiagent = builder(MultiAgentPPO, "multiagent")
builders.ALIASES["ippo"] = MultiAgentPPO.algorithm, {"critic": "own"}
